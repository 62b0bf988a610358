"""The ways in which providers report usage, overflows and windows."""

import json

import pytest

from proxy.upstream.failures import classify, retry_delay_seconds
from proxy.wire.errors import read_error
from proxy.wire.formats.chat import CHAT
from proxy.wire.formats.messages import MESSAGES
from proxy.wire.formats.responses import RESPONSES
from proxy.wire.listings import listed_window
from proxy.wire.reply import Usage


def a(message, **fields):
    return {"error": {"message": message, **fields}}


def b(message, kind="invalid_request_error"):
    return {"type": "error", "error": {"type": kind, "message": message}}


MAXIMUM = "This model's maximum context length is 8192 tokens. However, "
OVERFLOWS = {
    "openai": (a("Input tokens exceed the configured limit of 8192 tokens. Your messages resulted in 9000 tokens."), 8192, 9000, False),
    "azure": (a(MAXIMUM + "your messages resulted in 9000 tokens."), 8192, 9000, False),
    "deepseek": (a(MAXIMUM + "you requested 9500 tokens (9000 in the messages, 500 in the completion)."), 8192, 9000, True),
    "responses": (a("Your input exceeds the context window of this model."), None, None, False),
    "responses, failed": ({"type": "response.failed", "response": a("Too much.", code="context_length_exceeded")}, None, None, False),
    "responses, flat event": ({"type": "error", "code": "context_length_exceeded", "message": "Too much."}, None, None, False),
    "anthropic": (b("prompt is too long: 9000 tokens > 8192 maximum"), 8192, 9000, False),
    "anthropic, older": (b("input length and `max_tokens` exceed context limit: 8000 + 500 > 8192"), 8192, None, True),
    "bedrock": ({"message": "Input is too long for requested model."}, None, None, False),
    "openrouter": (a(MAXIMUM + "you requested about 9500 tokens.", code=400), 8192, None, True),
    "gemini": ([a("The input token count (9000) exceeds the maximum number of tokens allowed (8192).")], 8192, 9000, False),
    "mistral": ({"object": "error", "message": "Prompt contains 9000 tokens, too large for model with 8192 maximum context length"}, 8192, 9000, False),
    "groq": (a("Please reduce the length of the messages or completion."), None, None, True),
    "xai": ({"error": "This model's maximum prompt length is 8192 but the request contains 9000 tokens."}, 8192, 9000, False),
    "moonshot": (a("Your request exceeded model token limit: 8192 (requested: 9500)"), 8192, None, True),
    "vllm": (a(MAXIMUM + "you requested 500 output tokens and your prompt contains at least 7693 input tokens."), 8192, None, True),
    "llama.cpp": (a("too big", type="exceed_context_size_error", n_ctx=8192, n_prompt_tokens=9000), 8192, 9000, False),
    "lm studio": ({"error": "The model is loaded with context length of only 8,192 tokens."}, 8192, None, False),
    "lm studio, kept": ({"error": "The number of tokens to keep is greater than the context length."}, None, None, False),
    "ollama": (a("the input is longer than the context length"), None, None, False),
    "ollama, by how much": (a("prompt too long; exceeded max context length by 808 tokens"), None, None, False),
    "vllm, in characters": (a(MAXIMUM + "you requested 0 output tokens and your prompt contains 76061 characters (more than 32768 characters)."), 8192, None, True),
    "dashscope": (a("Range of input length should be [1, 129024]", code="invalid_parameter_error"), 129_024, None, False),
    "z.ai": ({"code": "1261", "message": "Prompt too long"}, None, None, False),
    "z.ai, china": ({"code": "1261", "message": "Prompt exceeds max length"}, None, None, False),
    "z.ai, older": (a("tokens in request more than max tokens allowed"), None, None, False),
    "z.ai, finish reason": (a("model_context_window_exceeded"), None, None, False),
    "minimax": (a("invalid params, context window exceeds limit (2013)"), None, None, False),
    "ds4": (a("Prompt has 9000 tokens, but the configured context size is 8192 tokens"), 8192, 9000, False),
    "copilot": (a("prompt token count of 9000 exceeds the limit of 8192"), 8192, 9000, False),
    "together": (a("The input (9000 tokens) is longer than the model's context length (8192 tokens)."), 8192, 9000, False),
    "poolside": (a("Input length 9000 exceeds the maximum allowed input length of 8192 tokens."), 8192, 9000, False),
    "litellm": (a("Input length (9000) exceeds model's maximum context length (8192)."), 8192, 9000, False),
}  # fmt: skip


@pytest.mark.parametrize("provider", OVERFLOWS)
def test_overflows(provider):
    body, *expected = OVERFLOWS[provider]
    found = read_error(json.dumps(body).encode()).overflow
    assert [found.limit, found.sent, found.counts_reply] == expected and found.kind == "tokens"


TPM = "on tokens per min (TPM): Limit 30000, Requested 30636. The input or output tokens must be reduced."
OTHER_LIMITS = [
    (429, a(f"Request too large for gpt-4o in organization org-1 {TPM}", code="rate_limit_exceeded"), "tokens a minute", 30_000),
    (413, a("Request too large on tokens per minute (TPM): Limit 6,000, Requested 7,000, please reduce your message size"), "tokens a minute", 6000),
    (413, b("Request exceeds the maximum size", "request_too_large"), "bytes", None),
    (413, "<html><head><title>413 Request Entity Too Large</title></head><center>nginx/1.24.0</center></html>", "bytes", None),
    (400, [a("Request payload size exceeds the limit: 20971520 bytes.")], "bytes", 20_971_520),
    (413, a("Request body too large. The limit is 4.5 MB."), "bytes", 4_500_000),
    (400, a("Request contains 52 images, exceeding the maximum of 50 allowed per request"), "images", 50),
    (400, a("Too many images in request. Max is 10."), "images", 10),
    (400, a("Too many images in request: 11 images provided, but the model supports a maximum of 10 images."), "images", 10),
    (400, b("too many images and documents: 120 + 0 > 100"), "images", 100),
    (400, b("Too much media: 0 document pages + 107 images > 100"), "images", 100),
    (400, b("messages.84.content.1.image.source.base64.data: At least one of the image dimensions exceed max allowed size for many-image requests: 2000 pixels"), "images", 20),
    (400, {"object": "error", "message": "At most 5 image(s) may be provided in one request."}, "images", 5),
    (400, a("Image count 5 exceeds limit 4 per request."), "images", 4),
    (400, a("You can only include 10 image links. Please reduce the number accordingly."), "images", 10),
]  # fmt: skip


@pytest.mark.parametrize(("status", "body", "kind", "limit"), OTHER_LIMITS)
def test_limits_of_other_kinds(status, body, kind, limit):
    error = read_error((body if isinstance(body, str) else json.dumps(body)).encode())
    assert (error.overflow.kind, error.overflow.limit, classify(status, error)) == (kind, limit, "overflow")


@pytest.mark.parametrize(
    ("status", "body", "kind"),
    [
        (
            429,
            a("Limit 30000 tokens per min, Used 25000, Requested 9000. Reduce the length of the messages."),
            "rate_limit",
        ),
        (
            413,
            a("On tokens per minute: please reduce the length of the messages", code="rate_limit_exceeded"),
            "rate_limit",
        ),
        (400, {"message": "Too many tokens, please wait before trying again."}, "rate_limit"),
        (400, a("max_tokens is too large: 90000. " + MAXIMUM), "validation"),
        (400, b("max_tokens: 9 > 8, which is the maximum allowed number of output tokens"), "validation"),
        (429, a("Rate limit reached on requests per min (RPM): Limit 0, Requested 1."), "rate_limit"),
        (429, b("This request would exceed the rate limit of 30,000 input tokens per minute."), "rate_limit"),
        (429, a("No.", code="organization_spend_limit_exceeded"), "quota"),
        (400, b("Your credit balance is too low"), "quota"),
        (200, b("Overloaded", "overloaded_error"), "service"),
        (502, "<html>Bad gateway</html>", "service"),
        (504, "", "timeout"),
    ],
)
def test_what_is_not_an_overflow(status, body, kind):
    error = read_error((body if isinstance(body, str) else json.dumps(body)).encode())
    assert (error.overflow, classify(status, error)) == (None, kind)


@pytest.mark.parametrize(
    ("retries", "headers", "chance", "seconds"),
    [
        *[(retries, {}, 0.5, seconds) for retries, seconds in enumerate([1, 2, 4, None])],
        (2, {}, 0, 3),
        (0, {"retry-after": "7"}, 0, 7),
        (0, {"retry-after": "7", "retry-after-ms": "250"}, 0, 0.25),
        (0, {"retry-after": "Thu, 01 Jan 1970 00:00:30 GMT"}, 0, 20),
        (0, {"retry-after": "3600"}, 0, None),
        (0, {"retry-after": "soon"}, 0.5, 1),
        (0, {"x-should-retry": "false"}, 0, None),
    ],
)
def test_retry_delays(retries, headers, chance, seconds):
    assert retry_delay_seconds(retries, headers, 10, chance) == seconds


PLAIN = {"prompt_tokens": 1000, "completion_tokens": 50}
STOP = {"choices": [{"delta": {}, "finish_reason": "stop"}]}
STREAMS = {
    "openai": (
        [STOP, {"usage": PLAIN | {"prompt_tokens_details": {"cached_tokens": 900, "cache_write_tokens": 60}, "completion_tokens_details": {"reasoning_tokens": 30}}}],
        Usage(40, 900, 60, output_tokens=50, reasoning_tokens=30), None,
    ),
    "azure": ([{"choices": [], "model": "", "prompt_filter_results": []}, STOP, {"usage": PLAIN}], Usage(1000, output_tokens=50), None),
    "openrouter": ([STOP | {"usage": PLAIN | {"cost": 0.00014}}], Usage(1000, output_tokens=50), 140_000),
    "openrouter, own key": (
        [{"usage": PLAIN | {"cost": 0.0001, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.002}}}],
        Usage(1000, output_tokens=50), 2_100_000,
    ),
    "deepseek": ([{"usage": PLAIN | {"prompt_cache_hit_tokens": 700, "prompt_cache_miss_tokens": 300}}], Usage(300, 700, output_tokens=50), None),
    "gemini": (
        [{"usage": PLAIN | {"completion_tokens": 1}}, STOP | {"usage": PLAIN | {"total_tokens": 1250}}],
        Usage(1000, output_tokens=250, reasoning_tokens=200), None,
    ),
    "groq": ([STOP | {"x_groq": {"usage": PLAIN}}], Usage(1000, output_tokens=50), None),
    "xai": (
        [{"usage": PLAIN | {"total_tokens": 1080, "completion_tokens_details": {"reasoning_tokens": 30}, "cost_in_usd_ticks": 12_340}}],
        Usage(1000, output_tokens=80, reasoning_tokens=30), 1234,
    ),
    "moonshot": ([{"choices": [{"usage": PLAIN | {"cached_tokens": 10}}]}], Usage(990, 10, output_tokens=50), None),
    "nonsense": ([{"usage": {"prompt_tokens": 5, "completion_tokens": -1, "cached_tokens": 99, "cost": "free"}}], Usage(0, 5), None),
}  # fmt: skip


@pytest.mark.parametrize("provider", STREAMS)
def test_streamed_usage(provider):
    events, usage, cost_nanos = STREAMS[provider]
    reply = CHAT.read_events(events)
    assert (reply.usage, reply.cost_nanos) == (usage, cost_nanos)


def test_groqs_early_stop_is_an_error():
    assert CHAT.read_events([{"choices": [], "x_groq": {"error": "over capacity"}}]).error


def test_responses_usage_has_cache_writes_by_lifetime():
    details = {
        "cached_tokens": 500,
        "cache_write_tokens": 300,
        "cache_write_tokens_details": {"ttl_12h_tokens": 200},
    }
    whole = {
        "usage": {"input_tokens": 1000, "input_tokens_details": details},
        "output": [{"type": "web_search_call"}],
    }
    assert RESPONSES.read_reply(whole).usage == Usage(200, 500, 300, 200, web_searches=1)


def test_anthropics_counts_are_cumulative_and_leave_out_the_cache():
    start = {
        "input_tokens": 10,
        "cache_read_input_tokens": 800,
        "cache_creation_input_tokens": 90,
        "output_tokens": 1,
    }
    start["cache_creation"] = {"ephemeral_1h_input_tokens": 40}
    end = {
        "output_tokens": 25,
        "iterations": [{"type": "compaction", "input_tokens": 1000, "output_tokens": 100}],
    }
    deltas = [{"type": "message_delta", "usage": usage} for usage in ({"output_tokens": 20}, end)]
    reply = MESSAGES.read_events([{"type": "message_start", "message": {"usage": start}}, *deltas])
    assert reply.usage == Usage(1010, 800, 90, 40, output_tokens=125)


@pytest.mark.parametrize(
    ("page", "tokens"),
    [
        ({"default_generation_settings": {"n_ctx": 4096}}, 4096),
        ({"data": [{"id": "alias", "meta": {"n_ctx": 4096, "n_ctx_train": 8192}}]}, 4096),
        ({"data": [{"id": "m", "meta": {"n_ctx_train": 8192}}]}, None),
        ({"data": [{"id": "x", "max_model_len": 1}, {"id": "m", "max_model_len": 4096}]}, 4096),
        ({"data": [{"id": "m", "context_length": 4096}]}, 4096),
        ({"data": [{"id": "x", "aliases": ["m"], "max_context_length": 4096}]}, 4096),
        ({"data": [{"id": "m", "context_window": 4096}]}, 4096),
        ({"data": [{"id": "m", "max_input_tokens": 4096}]}, 4096),
        ({"models": [{"name": "m:latest", "context_length": 4096}]}, 4096),
        (
            {
                "models": [
                    {
                        "key": "m",
                        "max_context_length": 9,
                        "loaded_instances": [{"config": {"context_length": 4096}}],
                    }
                ]
            },
            4096,
        ),
        ({"models": [{"key": "m", "max_context_length": 8192, "loaded_instances": []}]}, None),
        ("<html>", None),
    ],
)
def test_listed_windows(page, tokens):
    listed = listed_window(page, "m")
    assert (listed and listed.tokens) == tokens
