"""Claude on Bedrock and Vertex: the model in the path, and Bedrock's binary stream."""

import json

import pytest
from aiohttp import web

from proxy.history.message import Message, Role, ToolCall, ToolResult
from proxy.simulator import Tool, clouds
from proxy.upstream.routing import parse_route
from proxy.wire.formats.claude_clouds import BEDROCK
from proxy.wire.reply import Usage
from proxy.wire.stream_tap import StreamTap
from tests.support.histories import assistant, prose, user

MODEL = "global.anthropic.claude-sonnet-4-5-20250929-v1:0"
ARN = "arn:aws:bedrock:us-east-1:000000000000:application-inference-profile/abc"
COUNTS = {"input_tokens": 5, "cache_read_input_tokens": 100_000, "cache_creation_input_tokens": 2000}
MESSAGE = {"type": "message", "model": "claude-sonnet-4-5-20250929", "usage": COUNTS | {"output_tokens": 40}}
EVENTS = [
    {"type": "message_start", "message": MESSAGE | {"usage": COUNTS | {"output_tokens": 1}}},
    *[{"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "a"}}] * 12,
    {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 40}},
    {"type": "message_stop"},
]
STREAM = b"".join(map(clouds.chunk_frame, EVENTS))


def body(turns=0):
    dialogue = [m for n in range(turns) for m in (assistant(prose(300, n)), user(f"And {n}?"))]
    return {"anthropic_version": "bedrock-2023-05-31", "max_tokens": 99, "messages": [user("Hi."), *dialogue]}


def answering(data, content_type):
    async def intercept(request, received):
        return web.Response(body=data, content_type=content_type)

    return intercept


@pytest.mark.parametrize(
    ("path", "vendor", "model", "stream"),
    [
        (f"/model/{MODEL}/invoke", "bedrock", MODEL, False),
        (f"/t/a/model/{MODEL.replace(':', '%3A')}/invoke-with-response-stream", "bedrock", MODEL, True),
        (f"/model/{ARN.replace('/', '%2F')}/invoke", "bedrock", ARN, False),
        (f"/bedrock/model/{ARN}/invoke", "bedrock", ARN, False),
        (
            "/v1/projects/p/locations/l/publishers/anthropic/models/c%401:streamRawPredict",
            "vertex",
            "c@1",
            True,
        ),
    ],
)
def test_the_model_comes_from_the_path(path, vendor, model, stream):
    route = parse_route(path)
    assert (route.wire.vendor.name, route.info.model, route.info.stream) == (vendor, model, stream)
    assert parse_route(route.wire.url_for_model(path, "anthropic.other")).info.model == "anthropic.other"


@pytest.mark.parametrize("path", ["/model/amazon.nova-pro-v1:0/invoke", f"/model/{MODEL}/converse"])
def test_another_schema_on_bedrock_is_not_taken_for_messages(path):
    route = parse_route(path)
    assert (route.wire, route.vendor.name, route.info.model) == (None, "bedrock", path.split("/")[2])


def test_the_stream_is_read_however_it_is_split():
    for cut in range(0, len(STREAM), 37):
        tap = StreamTap(BEDROCK)
        assert tap.feed(STREAM[:cut]) + tap.feed(STREAM[cut:]) == STREAM
        assert (tap.ended, tap.opening()) == (True, EVENTS[0])
        assert tap.reply().usage == Usage(5, 100_000, 2000, output_tokens=40)


@pytest.mark.parametrize(
    "damaged", [b"\0" * 40, b"\xff" * 40, STREAM[:30] + b"x" + STREAM[31:200], b"\0\0\0\x10" * 9]
)
def test_a_damaged_stream_passes_and_reports_nothing(damaged):
    tap = StreamTap(BEDROCK)
    assert tap.feed(damaged) == damaged
    assert (tap.reply().usage, tap.reply().closed) == (None, False)


@pytest.mark.parametrize(
    ("model", "verb", "data", "content_type"),
    [
        (MODEL, "invoke", json.dumps(MESSAGE).encode(), "application/json"),
        (MODEL, "invoke-with-response-stream", STREAM, clouds.EVENT_STREAM),
    ],
    ids=["whole", "streamed"],
)
async def test_cached_input_is_booked_and_the_reply_is_untouched(
    start_proxy, provider, model, verb, data, content_type
):
    provider.intercept = answering(data, content_type)
    proxy, sent = await start_proxy(), json.dumps(body(), indent=1).encode()
    reply = await proxy.post(sent, f"/model/{model}/{verb}")
    assert (provider.calls[0].raw, reply.data, reply.content_type) == (sent, data, content_type)
    (row,) = proxy.rows()
    assert (row.uncached_tokens, row.cache_read_tokens, row.cache_write_tokens) == (5, 100_000, 2000)
    assert (row.usage_source, row.cost_nanos) == (
        "reported",
        5 * 3000 + 100_000 * 300 + 2000 * 3750 + 40 * 15_000,
    )


def exception_frame(kind, message):
    headers = {":exception-type": kind, ":content-type": "application/json", ":message-type": "exception"}
    return clouds.frame(headers, {"message": message})


async def test_an_exception_in_the_stream_is_an_error(start_proxy, provider):
    stream = clouds.chunk_frame(EVENTS[0]) + exception_frame("throttlingException", "Too many tokens.")
    provider.intercept = answering(stream, clouds.EVENT_STREAM)
    proxy = await start_proxy()
    assert (await proxy.post(body(), f"/model/{MODEL}/invoke-with-response-stream")).data == stream
    assert [(row.outcome, row.error_class) for row in proxy.rows()] == [("error", "rate_limit")]


@pytest.mark.parametrize("in_stream", [False, True])
async def test_an_overflow_that_names_no_limit_is_compacted_and_resent(start_proxy, provider, in_stream):
    async def refuses_in_stream(request, received):
        frame = exception_frame("validationException", "Input is too long for requested model.")
        return web.Response(body=frame, content_type=clouds.EVENT_STREAM) if received.tokens > 5000 else None

    provider.window_tokens, provider.intercept = 5000, refuses_in_stream if in_stream else None
    proxy = await start_proxy(summarizer="none")
    reply = await proxy.post(body(14), f"/model/{MODEL}/invoke-with-response-stream")
    assert clouds.events_in(reply.data)[-1] == {"type": "message_stop"}
    assert provider.calls[0].tokens > 5000 > provider.calls[-1].tokens


@pytest.mark.parametrize("cloud", ["bedrock", "vertex"])
async def test_a_folded_turn_is_unfolded_on_request(start_proxy, provider, cloud):
    proxy = await start_proxy(threshold=5000, summarizer="none")
    client, history = await proxy.client("messages", cloud=cloud, stream=True), [Message(Role.USER, ("Go.",))]
    for number in range(21):
        command, output = (
            (f"cat {number}", prose(300, number)) if number < 20 else ("echo pleat:unfold 3", "ok")
        )
        call = ToolCall(f"c{number}", "bash", json.dumps({"command": command}))
        history += [
            Message(Role.ASSISTANT, calls=(call,)),
            Message(Role.TOOL, results=(ToolResult(call.id, output),)),
        ]
    for sent in (history[:-2], history):
        assert not (await client.send(sent, [Tool("bash")])).error
    assert [prose(300, 2).strip() in call.prompt.text for call in provider.calls] == [False, True]


async def test_a_refreshed_google_token_keeps_its_checkpoint(start_proxy, provider):
    proxy = await start_proxy(threshold=3000, summarizer="none", vertex_upstream=provider.url)
    path = "/v1/projects/p/locations/global/publishers/anthropic/models/claude-sonnet-4-5:rawPredict"
    sent = body(14) | {"anthropic_version": "vertex-2023-10-16"}
    replies = [await proxy.post(sent, path, {"authorization": f"Bearer ya29.made-up-{n}"}) for n in range(2)]
    assert [reply.headers["x-pleat-compaction"][:6] for reply in replies] == ["compac", "reused"]


async def test_another_makers_model_behind_an_arn_is_not_compacted(start_proxy, provider):
    provider.intercept = answering(b'{"usage": {"inputTokens": 5000, "outputTokens": 9}}', "application/json")
    proxy, sent = await start_proxy(threshold=2000), json.dumps({"messages": body(14)["messages"]}).encode()
    await proxy.post(sent, f"/model/{ARN}/invoke")
    assert [call.raw for call in provider.received] == [sent]
    assert proxy.rows()[0].uncached_tokens > 4000
