"""What replies of many shapes come to in the ledger."""

import asyncio
import json

import pytest
from aiohttp import web

from proxy.store import Scope
from tests.support.histories import user
from tests.support.proxy import KEY, eventually

SONNET, OPUS = "claude-sonnet-4-6", "claude-opus-4-6"  # $3 and $15; $5 and $25
IMAGE_USAGE = {
    "input_tokens": 300,
    "input_tokens_details": {"text_tokens": 100, "image_tokens": 200},
    "output_tokens": 4000,
}
IMAGE_NANOS = 100 * 5000 + 200 * 8000 + 4000 * 32_000  # on gpt-image-1.5
GPT_USAGE, GPT_NANOS = {"input_tokens": 1000, "output_tokens": 0}, 1_250_000


def sse(*events):
    return b"".join(b"data: %s\n\n" % json.dumps(event).encode() for event in events)


def anthropic(tokens, output=0, **more):
    return {"input_tokens": tokens, "output_tokens": output, "cache_read_input_tokens": 0, **more}


def streamed(first, last):
    return sse(
        {"type": "message_start", "message": {"model": SONNET, "usage": first}},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": last},
        {"type": "message_stop"},
    )


def response(*output, **more):
    return {"object": "response", "model": "gpt-5", "usage": GPT_USAGE, "output": output, **more}


def search(action):
    return {"type": "web_search_call", "status": "completed", "action": {"type": action}}


@pytest.fixture
def book(start_proxy, provider):
    async def one_call(path, model, reply, **settings):
        async def answer(request, received):
            if isinstance(reply, bytes):
                return web.Response(body=reply, content_type="text/event-stream")
            return web.json_response(reply)

        provider.intercept = answer
        proxy = await start_proxy(**settings)
        await proxy.post({"model": model, "messages": [user("Hi")], "input": "Hi"}, path)
        return proxy

    return one_call


CACHED = anthropic(10, 100, cache_read_input_tokens=100_000)
CACHED_NANOS = 10 * 3000 + 100 * 15_000 + 100_000 * 300
CASES = {
    "messages usage over chat": ("/v1/chat/completions", SONNET, {"usage": CACHED}, CACHED_NANOS, ""),
    "chat usage over messages": ("/v1/messages", SONNET, {"usage": {"prompt_tokens": 1000}}, 3_000_000, ""),
    "a message on a new route": ("/v9/think", SONNET, {"type": "message", "usage": CACHED}, CACHED_NANOS, ""),
    "its stream": ("/v9/think", SONNET, streamed(CACHED, {"output_tokens": 100}), CACHED_NANOS, ""),
    "a response's stream": (
        "/v9/think",
        "",
        sse({"type": "response.completed", "response": response()}),
        GPT_NANOS,
        "",
    ),
    "converse": (
        "/v9/think",
        SONNET,
        {"usage": {"inputTokens": 10, "outputTokens": 100, "cacheReadInputTokens": 100_000}},
        CACHED_NANOS,
        "",
    ),
    "gemini's images": (
        "/v9/think",
        "gemini-2.5-flash-image",
        {
            "usageMetadata": {
                "promptTokenCount": 10,
                "candidatesTokenCount": 1290,
                "candidatesTokensDetails": [{"modality": "IMAGE", "tokenCount": 1290}],
            }
        },
        10 * 300 + 1290 * 30_000,
        "",
    ),
    "zeros in the last delta": (
        "/v1/messages",
        SONNET,
        streamed(CACHED, anthropic(0, 100)),
        CACHED_NANOS,
        "",
    ),
    "a last delta that finds the cache": (
        "/v1/messages",
        SONNET,
        streamed(anthropic(100_000), anthropic(0, cache_read_input_tokens=100_000)),
        100_000 * 300,
        "",
    ),
    "mistral's cache": (
        "/v1/chat/completions",
        "gpt-5",
        {"usage": {"prompt_tokens": 1000, "num_cached_tokens": 1000}},
        125_000,
        "",
    ),
    "an image": ("/v1/images/generations", "gpt-image-1.5", {"usage": IMAGE_USAGE}, IMAGE_NANOS, ""),
    "an image from a text model": (
        "/v1/chat/completions",
        "gpt-5",
        {
            "usage": {
                "prompt_tokens": 8,
                "completion_tokens": 9,
                "completion_tokens_details": {"image_tokens": 9},
            }
        },
        100_000,
        "output_image_tokens",
    ),
    "a transcription by tokens": (
        "/v1/audio/transcriptions",
        "gpt-4o-transcribe",
        {"usage": {"input_tokens": 1000, "output_tokens": 0, "input_token_details": {"audio_tokens": 1000}}},
        6_000_000,
        "",
    ),
    "one by the minute": (
        "/v1/audio/transcriptions",
        "whisper-1",
        {"usage": {"type": "duration", "seconds": 59.5}},
        6_000_000,
        "",
    ),
    "only searches are billed": (
        "/v1/responses",
        "gpt-5",
        response(*map(search, ("search", "open_page", "find_in_page"))),
        GPT_NANOS + 10**7,
        "",
    ),
    "a file search": (
        "/v1/responses",
        "gpt-5",
        response({"type": "file_search_call"}),
        GPT_NANOS + 2_500_000,
        "",
    ),
    "the image tool, unmeasured": (
        "/v1/responses",
        "gpt-5",
        response({"type": "image_generation_call"}),
        GPT_NANOS,
        "image_generation",
    ),
    "the image tool, measured": (
        "/v1/responses",
        "gpt-5",
        response(
            {"type": "image_generation_call"},
            tools=[{"type": "image_generation", "model": "gpt-image-1.5"}],
            tool_usage={"image_gen": IMAGE_USAGE},
        ),
        GPT_NANOS + IMAGE_NANOS,
        "",
    ),
    "a container": (
        "/v1/responses",
        "gpt-5",
        response({"type": "code_interpreter_call"}),
        GPT_NANOS,
        "container",
    ),
    "a model that declined midway": (
        "/v1/messages",
        OPUS,
        {
            "model": SONNET,
            "usage": anthropic(
                1000,
                iterations=[
                    anthropic(1000, 10, type="message", model=OPUS),
                    anthropic(1000, type="fallback_message", model=SONNET),
                ],
            ),
        },
        3_000_000 + 5_250_000,
        "",
    ),
}


@pytest.mark.parametrize(("path", "model", "reply", "nanos", "omits"), CASES.values(), ids=CASES)
async def test_a_cost_is_right_or_marked(book, path, model, reply, nanos, omits):
    proxy = await book(path, model, reply)
    totals = proxy.read(lambda reader: reader.totals(Scope()))
    assert (totals.cost_nanos, totals.calls, totals.unpriced_calls) == (nanos, 1, bool(omits))
    assert proxy.rows()[0].cost_omits == omits


@pytest.mark.parametrize("stream", [False, True])
async def test_an_advisor_is_booked_at_its_own_model_and_meets_the_budget(book, stream):
    rounds = [anthropic(1000, type="message"), anthropic(100_000, type="advisor_message", model=OPUS)]
    usage = anthropic(1000, iterations=rounds)
    reply = streamed(anthropic(1000), usage) if stream else {"model": SONNET, "usage": usage}
    proxy = await book("/v1/messages", SONNET, reply, budgets={"cap": {"usd": "0.5"}})
    assert (await proxy.chat([user("Hi")])).status == 429
    call, extra, _ = proxy.rows()
    assert (call.request_model, call.cost_nanos, call.input_tokens) == (SONNET, 3_000_000, 1000)
    assert (extra.purpose, extra.request_model, extra.cost_nanos) == ("extra", OPUS, 500_000_000)
    assert (extra.conversation, extra.turn) == (call.conversation, call.turn)


@pytest.mark.parametrize(
    ("path", "output", "usage"),
    [
        (
            "chat/completions",
            sse({"choices": [{"delta": {"content": "Hi"}, "finish_reason": "stop"}]}),
            sse({"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 100_000}}),
        ),
        (
            "messages",
            sse(
                {"type": "message_start", "message": {"usage": anthropic(5)}}, {"type": "content_block_stop"}
            ),
            sse(
                {
                    "type": "message_delta",
                    "delta": {"stop_reason": "end_turn"},
                    "usage": {"output_tokens": 100_000},
                }
            ),
        ),
        (
            "responses",
            sse({"type": "response.output_text.done", "text": "Hi"}),
            sse(
                {
                    "type": "response.completed",
                    "response": response(usage={"input_tokens": 5, "output_tokens": 100_000}),
                }
            ),
        ),
    ],
    ids=["chat", "messages", "responses"],
)
async def test_the_usage_is_read_after_the_client_has_left(start_proxy, provider, path, output, usage):
    left = asyncio.Event()

    async def answer(request, received):
        stream = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await stream.prepare(request)
        await stream.write(output)
        await left.wait()
        await asyncio.sleep(0.1)
        await stream.write_eof(usage)
        return stream

    provider.intercept = answer
    proxy = await start_proxy()
    body = {"model": "gpt-5", "messages": [user("Hi")], "input": "Hi", "stream": True}
    async with proxy.http.post(f"{proxy.url}/{path}", json=body, headers=KEY) as reply:
        await reply.content.readexactly(len(output))
        reply.close()
    left.set()
    (row,) = await eventually(proxy.rows)
    assert (row.usage_source, row.output_tokens) == ("reported", 100_000)
