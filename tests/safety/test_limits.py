"""Each limit is refused with an error that names its setting, and what is just below it goes through."""

import asyncio
import gzip
import json
import tracemalloc

import brotli
import pytest
from aiohttp import web

from proxy.server import inbound as bodies
from proxy.server.inbound import zstd
from proxy.settings import Settings
from proxy.wire.formats.chat import CHAT
from proxy.wire.reader import OverLimit, RequestReader
from tests.support.histories import user
from tests.support.proxy import eventually

HEAD = b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
ENCODERS = {"gzip": gzip.compress, "br": lambda data: brotli.compress(data, quality=3), "zstd": zstd.compress}


def body_of(size_bytes, **fields):
    body = json.dumps({"model": "gpt-4o", "messages": [user("Hello")], **fields}).encode()
    return body[:-1].ljust(size_bytes - 1) + b"}"


def refusal(response):
    error = json.loads(response.data)["error"]
    assert error["code"] in error["message"]
    return response.status, error["code"]


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


async def test_a_body_of_64_mb_goes_through_by_default(start_proxy, provider):
    proxy, body = await start_proxy(), body_of(64 * 2**20)
    assert (await proxy.post(body)).status == 200
    assert provider.calls[0].raw == body


async def test_body_size(start_proxy, provider, send_raw):
    proxy = await start_proxy(max_body_bytes=10_000)
    assert refusal(await proxy.post(body_of(10_001))) == (413, "max_body_bytes")
    chunked = b"Transfer-Encoding: chunked\r\n\r\n2711\r\n" + body_of(10_001) + b"\r\n0\r\n\r\n"
    assert b"max_body_bytes = 10000" in await send_raw(proxy.origin, HEAD + chunked)
    assert not provider.received
    assert (await proxy.post(body_of(10_000))).status == 200


async def test_an_announced_size_is_refused_before_the_body_comes(start_proxy, connect):
    proxy = await start_proxy()
    reader, _ = await connect(proxy.origin, HEAD + b"Content-Length: 999999999999\r\n\r\n")
    assert b"413" in await reader.readuntil(b"max_body_bytes")


@pytest.mark.parametrize("encoding", ENCODERS)
async def test_size_after_decompression(start_proxy, monkeypatch, encoding):
    monkeypatch.setattr(bodies, "_STEP_BYTES", 30_000)
    proxy, headers = await start_proxy(max_body_bytes=200_000), {"content-encoding": encoding}
    assert (
        refusal(await proxy.post(ENCODERS[encoding](body_of(200_001)), headers=headers))[1]
        == "max_body_bytes"
    )
    fitting = await proxy.post(ENCODERS[encoding](body_of(200_000)), headers=headers)
    assert int(fitting.headers["x-pleat-tokens-original"]) < 20, "it was not read whole"


@pytest.mark.parametrize("encoding", ENCODERS)
def test_a_bomb_is_inflated_a_step_at_a_time(monkeypatch, encoding):
    monkeypatch.setattr(bodies, "_STEP_BYTES", 100_000)
    sizes = list(map(len, bodies._decoded(ENCODERS[encoding](bytes(10**7)), encoding)))
    assert sum(sizes) == 10**7
    assert max(sizes) <= 400_000


async def test_a_bomb_counts_against_the_bytes_in_flight(start_proxy):
    proxy = await start_proxy(max_inflight_bytes=100_000)
    response = await proxy.post(gzip.compress(body_of(10**6)), headers={"content-encoding": "gzip"})
    assert refusal(response) == (503, "max_inflight_bytes")


async def test_nesting(start_proxy):
    def nested(depth):
        inner = b"[" * (depth - 3) + b"]" * (depth - 3)
        return b'{"model":"gpt-4o","messages":[{"role":"user","content":"Hi","extra":%s}]}' % inner

    proxy = await start_proxy(max_nesting=50)
    assert (await proxy.post(nested(50))).status == 200
    for depth in (51, 900, 200_000):
        assert refusal(await proxy.post(nested(depth))) == (400, "max_nesting")


async def test_message_count(start_proxy, provider):
    proxy, provider.strict = await start_proxy(max_messages=10), False
    messages = [user(f"{number} " + "word " * 300) for number in range(11)]
    assert (await proxy.chat(messages[:10])).status == 200
    assert refusal(await proxy.chat(messages)) == (400, "max_messages")


def test_too_many_messages_are_refused_before_they_are_listed():
    body = b'{"messages":[1e999,' + b"{}," * 2_000_000 + b"{}]}"

    def read():
        with pytest.raises(OverLimit, match="max_messages"):
            RequestReader(Settings(max_messages=1000)).read(CHAT, body, b"")

    assert peak_bytes(read) < len(body)


def test_commas_in_a_long_text_are_not_taken_for_messages():
    body = json.dumps({"messages": [user("\ud83d," * 400_000), user("b")]}).encode()
    assert len(RequestReader(Settings(max_messages=2)).read(CHAT, body, b"").history) == 2


def test_requests_that_are_never_counted_do_not_pile_up(monkeypatch):
    reader = RequestReader(Settings(cache_bytes=10**6))

    def read():
        for number in range(200):
            reader.read(CHAT, json.dumps({"messages": [user(f"{number:06} " * 15_000)]}).encode(), b"")

    assert peak_bytes(read) < 5 * 10**6


@pytest.mark.parametrize("sizes", [[3000], [1000] * 3, [50_000]])
async def test_header_size(start_proxy, sizes):
    proxy = await start_proxy(max_header_bytes=2000)
    headers = {f"x-filler-{at}": "x" * size for at, size in enumerate(sizes)}
    assert refusal(await proxy.chat([user("Hi")], headers)) == (431, "max_header_bytes")
    assert (await proxy.chat([user("Hi")], {"x-filler": "x" * 1500})).status == 200


async def test_header_count(start_proxy):
    response = await (await start_proxy()).chat([user("Hi")], {f"x-{at}": "1" for at in range(200)})
    assert refusal(response) == (431, "headers")


async def test_slow_senders(start_proxy, connect, send_raw):
    proxy = await start_proxy(client_timeout_seconds=0.2)
    reader, _ = await connect(proxy.origin, HEAD + b"Content-Length: 100\r\n\r\n{")
    second_request = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n" + HEAD
    unfinished = await asyncio.gather(*(send_raw(proxy.origin, data) for data in (b"", HEAD, second_request)))
    assert b"408" in await reader.readuntil(b"client_timeout_seconds")
    assert [answer.count(b"200 OK") for answer in unfinished] == [0, 0, 1]


async def test_bytes_in_flight_are_given_back(start_proxy, provider):
    proxy, go_on = await start_proxy(max_inflight_bytes=15_000), asyncio.Event()

    async def wait(request, received):
        await go_on.wait()

    provider.intercept = wait
    first = asyncio.create_task(proxy.post(body_of(10_000)))
    await eventually(lambda: provider.calls)
    second = await proxy.post(body_of(10_000))
    assert refusal(second) == (503, "max_inflight_bytes")
    assert second.headers["retry-after"] == "1"
    go_on.set()
    assert (await first).status == (await proxy.post(body_of(15_000))).status == 200


async def test_a_client_that_stops_reading_holds_back_only_its_own_upstream(start_proxy, provider, connect):
    proxy, written, ended = await start_proxy(), [0], asyncio.Event()
    event = b'data: {"choices":[{"delta":{"content":"%s"}}]}\n\n' % (b"x" * 60_000)

    async def pour(request, received):
        if not received.streamed:
            return None
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        try:
            while written[0] < 10**9:
                await response.write(event)
                written[0] += len(event)
        finally:
            ended.set()
        return response

    provider.intercept, body = pour, body_of(200, stream=True)
    _, writer = await connect(proxy.origin, HEAD + b"Content-Length: 200\r\n\r\n" + body)

    async def held_back():
        before = written[0]
        for _ in range(5):
            assert (await proxy.chat([user("Hi")])).status == 200
        return before and before == written[0]

    await eventually(held_back)
    assert written[0] < 10**8, "only the sockets' buffers may have filled"
    writer.transport.abort()
    await ended.wait()
    await eventually(lambda: [row for row in proxy.rows() if row.outcome == "partial"])
