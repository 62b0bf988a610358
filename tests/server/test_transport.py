"""Bytes in and out: streams, encodings, breaks and other routes."""

import asyncio
import gzip
import json
import signal
import threading

import aiohttp
import brotli
import pytest
from aiohttp import web

from proxy.server.inbound import zstd
from tests.support.histories import agent_run, prose, user
from tests.support.proxy import KEY, eventually

HELLO = {"model": "gpt-4o", "messages": [user("Hi")]}
STREAMED = HELLO | {"stream": True, "stream_options": {"include_usage": True}}
USAGE = b'data: {"model":"gpt-4o","choices":[],"usage":{"prompt_tokens":11,"completion_tokens":7}}\n\n'
DONE = b"data: [DONE]\n\n"
CODECS = {"gzip": gzip.compress, "br": brotli.compress, "zstd": zstd.compress}


def delta(text, finish=None):
    event = {"model": "gpt-4o", "choices": [{"delta": {"content": text}, "finish_reason": finish}]}
    return b"data: %s\n\n" % json.dumps(event, ensure_ascii=False).encode()


def stream_from(provider, write):
    async def streaming(request, received):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        await write(request, response)
        return response

    provider.intercept = streaming


@pytest.fixture
async def proxy(start_proxy):
    return await start_proxy()


def open_stream(proxy, body=STREAMED):
    return proxy.http.post(f"{proxy.url}/chat/completions", json=body, headers=KEY)


@pytest.mark.parametrize("body", [STREAMED, HELLO | {"stream": True, "messages": agent_run(10)}])
async def test_each_chunk_is_passed_on_as_it_arrives(proxy, provider, body):
    has_first = asyncio.Event()

    async def write(request, response):
        await response.write(delta("one"))
        await has_first.wait()
        await response.write(delta("two", "stop") + DONE)

    stream_from(provider, write)
    async with open_stream(proxy, body) as response:
        assert await response.content.readuntil(b"\n\n") == delta("one")
        has_first.set()
        assert await response.content.read() == delta("two", "stop") + DONE


async def test_odd_framing_is_relayed_exactly_and_usage_is_still_read(proxy, provider):
    small = (b": hello\n\n" + delta("你好🙂") + USAGE + DONE).replace(b"\n", b"\r\n")
    large = delta("x" * 2**21)

    async def write(request, response):
        await response.write(large)
        for byte in small:
            await response.write(bytes([byte]))
            await asyncio.sleep(0)

    stream_from(provider, write)
    assert (await proxy.post(STREAMED)).data == large + small
    assert [(row.uncached_tokens, row.output_tokens, row.outcome) for row in proxy.rows()] == [(11, 7, "ok")]


async def test_usage_is_on_disk_before_the_client_has_the_last_byte(proxy, provider):
    async def write(request, response):
        await response.write(USAGE + DONE)
        await asyncio.Event().wait()

    stream_from(provider, write)
    async with open_stream(proxy) as response:
        await response.content.readuntil(DONE)
        assert [row.output_tokens for row in proxy.rows()] == [7]


async def test_a_dropped_socket_reaches_the_client_and_is_marked(proxy, provider):
    async def write(request, response):
        await response.write(delta("some words so far"))
        request.transport.close()

    stream_from(provider, write)
    with pytest.raises(aiohttp.ClientPayloadError):
        await proxy.post(STREAMED)
    (row,) = proxy.rows()
    assert (row.outcome, row.usage_source, row.error_class) == ("incomplete", "estimated", "network")
    assert row.output_tokens > 0 and row.cost_nanos > 0


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_client_that_leaves_closes_the_upstream_call(proxy, provider, streamed):
    arrived, closed = asyncio.Event(), asyncio.Event()

    async def hang(*_):
        arrived.set()
        try:
            await asyncio.Event().wait()
        finally:
            closed.set()

    provider.intercept = hang
    if streamed:
        stream_from(provider, hang)
        async with open_stream(proxy):
            await arrived.wait()
    else:
        call = asyncio.create_task(proxy.post(HELLO))
        await arrived.wait()
        call.cancel()
    await closed.wait()
    assert [(row.outcome, row.usage_source) for row in await eventually(proxy.rows)] == [
        ("partial", "estimated")
    ]


async def test_a_steady_stream_outlasts_every_timeout_and_a_silent_one_does_not(start_proxy, provider):
    async def write(request, response):
        for _ in range(30):
            await response.write(delta("."))
            await asyncio.sleep(0.05)
        await asyncio.Event().wait()

    stream_from(provider, write)
    proxy = await start_proxy(idle_timeout_seconds=1, connect_timeout_seconds=1, client_timeout_seconds=1)
    async with open_stream(proxy) as response:
        assert await response.content.readexactly(30 * len(delta("."))) == 30 * delta(".")
        with pytest.raises(aiohttp.ClientPayloadError):
            await response.content.read()
    assert proxy.rows()[0].error_class == "timeout"


@pytest.mark.parametrize("encoding", CODECS)
async def test_compressed_requests(start_proxy, provider, encoding):
    proxy = await start_proxy(threshold=4000)
    for messages in (agent_run(1), agent_run(20)):
        packed = CODECS[encoding](json.dumps(HELLO | {"messages": messages}).encode())
        assert (await proxy.post(packed, headers={"content-encoding": encoding})).status == 200
    untouched, compacted = provider.calls
    assert (untouched.headers["content-encoding"], untouched.body["messages"]) == (encoding, agent_run(1))
    assert "content-encoding" not in compacted.headers and len(compacted.body["messages"]) == 6


@pytest.mark.parametrize("encoding", CODECS)
@pytest.mark.parametrize(
    ("kind", "reply"), [("text/event-stream", USAGE + DONE), ("application/json", USAGE[6:])]
)
async def test_compressed_replies(proxy, provider, encoding, kind, reply):
    async def packed(request, received):
        return web.Response(
            body=CODECS[encoding](reply), headers={"content-type": kind, "content-encoding": encoding}
        )

    provider.intercept = packed
    assert (await proxy.post(STREAMED)).data == reply
    assert proxy.rows()[0].output_tokens == 7


async def test_usage_is_asked_for_and_kept_from_a_client_that_did_not_ask(proxy, provider):
    body = json.dumps(HELLO | {"stream": True}).encode()
    response = await proxy.post(body)
    assert provider.calls[0].raw == body[:-1] + b',"stream_options":{"include_usage":true}}'
    assert b"prompt_tokens" not in response.data and response.data.endswith(DONE)
    assert proxy.rows()[0].usage_source == "reported"


@pytest.mark.parametrize(
    ("status", "error"),
    [
        (400, {"error": {"message": "Unrecognized request argument supplied: stream_options"}}),
        (
            422,
            {
                "object": "error",
                "message": {"detail": [{"type": "extra_forbidden", "loc": ["stream_options"]}]},
            },
        ),
    ],
)
async def test_a_server_that_refuses_stream_options_is_not_asked_again(proxy, provider, status, error):
    async def refuse(request, received):
        return web.json_response(error, status=status) if "stream_options" in received.body else None

    provider.intercept = refuse
    assert [(await proxy.post(HELLO | {"stream": True})).status for _ in range(2)] == [200, 200]
    assert [call.status for call in provider.calls] == [status, 200, 200]
    assert [(row.usage_source, row.output_tokens > 0) for row in proxy.rows("client")] == [
        ("estimated", True)
    ] * 2


async def test_a_429_about_tokens_is_relayed_once_unchanged(start_proxy, provider):
    body = b'{"error": {"message": "Rate limit: 30000 tokens per min. Reduce the length of the messages."}}'

    async def limited(request, received):
        headers = [("retry-after", "7"), ("set-cookie", "a=1"), ("set-cookie", "b=2")]
        return web.Response(status=429, body=body, headers=headers, content_type="application/json")

    provider.intercept = limited
    response = await (await start_proxy()).chat(agent_run(20))
    assert (response.status, response.data, response.headers["retry-after"]) == (429, body, "7")
    assert response.headers.getall("set-cookie") == ["a=1", "b=2"]
    assert len(provider.received) == 1


async def test_a_compacted_form_that_is_refused_gives_way_to_the_original(start_proxy, provider):
    async def picky(request, received):
        if "<record-" in received.prompt.text and not received.purpose:
            return web.json_response({"error": {"message": "messages[1] is not to my taste"}}, status=400)
        return None

    provider.intercept = picky
    assert (await (await start_proxy(threshold=4000)).chat(agent_run(20))).status == 200
    assert provider.calls[-1].body["messages"] == agent_run(20)


async def test_300_streams_are_open_at_once(proxy, provider):
    everyone = asyncio.Barrier(300)

    async def write(request, response):
        await everyone.wait()
        await response.write(USAGE + DONE)

    stream_from(provider, write)
    responses = await asyncio.gather(*(proxy.post(STREAMED) for _ in range(300)))
    assert {response.data for response in responses} == {USAGE + DONE}
    assert len(proxy.rows()) == 300


async def test_a_stream_flows_while_a_20_mb_request_is_being_read(proxy, provider, monkeypatch):
    """Reading is held until the stream has finished, which it could not if reading were on the loop."""
    from proxy.wire import reader

    loop, reading, streamed = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()
    find_spans = reader.find_spans

    def held(body, *rest):
        if len(body) > 20e6:
            loop.call_soon_threadsafe(reading.set)
            asyncio.run_coroutine_threadsafe(streamed.wait(), loop).result(10)
        return find_spans(body, *rest)

    monkeypatch.setattr(reader, "find_spans", held)
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 21_000_000}}
    large = asyncio.create_task(proxy.chat([user([image])]))
    await reading.wait()
    assert (await proxy.post(STREAMED)).data.endswith(DONE)
    streamed.set()
    assert (await large).status == 200


@pytest.mark.parametrize(
    "body",
    [b"", b"not json", b"[1]", b'{"model":"m"}', b'{"messages":[]}', b'{"messages":7}', b'{"messages":[1],"messages":[2]}', b'{"messages":["\xff"]}'],
)  # fmt: skip
async def test_a_body_that_cannot_be_read_is_forwarded_as_it_is(proxy, provider, body):
    response = await proxy.post(body)
    assert (provider.received[0].raw, response.status) == (body, provider.received[0].status)
    assert len(proxy.rows()) == 1


async def test_odd_content_is_carried_through_a_compaction(start_proxy, provider):
    provider.strict = False
    odd = [
        {"role": "assistant", "content": None},
        {"role": "user"},
        {"role": "critic", "content": [7, {"type": "smell"}]},
    ]
    proxy = await start_proxy(threshold=4000)
    await proxy.chat([*agent_run(2), *odd, *agent_run(20)[6:], *odd])
    assert provider.calls[-1].body["messages"][-3:] == odd and len(provider.calls[-1].body["messages"]) < 9


async def test_headers_pass_both_ways_and_none_is_added(proxy, provider):
    body = json.dumps(HELLO).encode()
    reader, writer = await asyncio.open_connection(*proxy.origin.removeprefix("http://").split(":"))
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: h\r\nX-Odd: 1\r\nX-Odd: 2\r\nContent-Length: {len(body)}\r\n"
    writer.write(f"{head}X-Pleat-Conversation: 会话 1\r\nConnection: close\r\n\r\n".encode() + body)
    reply = await reader.read()
    writer.close()
    assert b"x-request-id: req_" in reply.lower() and b"x-pleat-conversation: %E4%BC%9A%E8%AF%9D 1" in reply
    assert sorted(name.lower() for name, _ in provider.calls[0].headers.items()) == [
        "content-length",
        "host",
        "via",
        "x-odd",
        "x-odd",
    ]
    assert proxy.rows()[0].conversation == "会话 1"


async def test_uploads_and_downloads_are_streamed_untouched(start_proxy, aiohttp_server):
    got_first, packed = asyncio.Event(), gzip.compress(prose(500).encode())

    async def files(request):
        first = await request.content.readexactly(5)
        got_first.set()
        assert (request.method, request.raw_path, first + await request.content.read()) == (
            "PUT",
            "/v1/files/a%2Fb?x=%20",
            b"first, second",
        )
        return web.Response(status=201, body=packed, headers={"content-encoding": "gzip"})

    async def upload():
        yield b"first"
        await got_first.wait()
        yield b", second"

    (app := web.Application()).router.add_route("*", "/{path:.*}", files)
    proxy = await start_proxy(upstream=str((await aiohttp_server(app)).make_url("/v1")), max_body_bytes=8)
    async with proxy.http.put(
        f"{proxy.url}/files/a%2Fb?x=%20", data=upload(), auto_decompress=False
    ) as response:
        assert (response.status, await response.read(), response.headers["content-encoding"]) == (
            201,
            packed,
            "gzip",
        )
    assert not proxy.rows()


async def test_other_routes_that_report_usage_are_booked(proxy, provider):
    async def embeddings(request, received):
        return web.json_response(
            {"model": "text-embedding-3-small", "usage": {"prompt_tokens": 1000, "total_tokens": 1000}}
        )

    provider.intercept = embeddings
    await proxy.post({"input": "x", "model": "text-embedding-3-small"}, "/v1/embeddings")
    await proxy.http.get(f"{proxy.url}/responses/resp_1")
    assert [(row.api, row.uncached_tokens, row.cost_nanos) for row in proxy.rows()] == [
        ("other", 1000, 20_000)
    ]


async def test_an_upstream_that_is_down_is_explained(start_proxy, unused_tcp_port):
    proxy = await start_proxy(upstream=f"http://127.0.0.1:{unused_tcp_port}/v1")
    chat, messages = await proxy.post(HELLO), await proxy.post(HELLO, "/v1/messages")
    assert chat.status == 502 and "nothing accepts connections" in json.loads(chat.data)["error"]["message"]
    assert json.loads(messages.data)["type"] == "error"
    assert [(row.outcome, row.cost_nanos) for row in proxy.rows()] == [("error", 0)] * 2


async def test_serve_prints_its_address_logs_a_line_a_call_and_stops_cleanly(spawn_proxy, tmp_path):
    process, origin = await spawn_proxy()
    async with aiohttp.ClientSession() as http:
        await http.post(
            f"{origin}/v1/chat/completions", json=HELLO | {"messages": [user("private words")]}, headers=KEY
        )
    with pytest.raises(AssertionError, match=r"^Error: Port \d+ is in use; .*--port\.\n$"):
        (tmp_path / "log").rename(tmp_path / "first log")
        await spawn_proxy("--port", origin.rpartition(":")[2])
    process.send_signal(signal.SIGTERM)
    assert await process.wait() == 0
    log = (tmp_path / "first log").read_text()
    assert [line["status"] for line in map(json.loads, log.splitlines()) if line["event"] == "call"] == [200]
    assert "private words" not in log and "made-up-key" not in log
    assert not [path for path in (tmp_path / "data").rglob("*") if path.stat().st_mode & 0o077]


async def test_a_client_that_leaves_while_its_first_call_is_stored_is_booked(
    start_proxy, provider, monkeypatch
):
    proxy, let_go = await start_proxy(workers=2), threading.Event()
    monkeypatch.setattr(type(proxy.services.store), "add_starts", lambda *_: let_go.wait(20))
    asking = asyncio.create_task(proxy.chat([user("Hi")]))
    await eventually(lambda: provider.calls and provider.calls[0].usage)
    await asyncio.sleep(0.2)
    asking.cancel()
    await asyncio.sleep(0.2)
    let_go.set()
    (row,) = await eventually(proxy.rows)
    assert (row.outcome, row.input_tokens) == ("partial", provider.calls[0].usage.input_tokens)
