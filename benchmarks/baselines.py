"""What Pleat is timed against: a provider that answers at once, and a relay that looks at nothing.

Each runs as a process of its own: python -m benchmarks.baselines PORT [UPSTREAM]
"""

import asyncio
import contextlib
import functools
import os
import socket
import sys
from collections.abc import AsyncIterator

import aiohttp
import orjson
from aiohttp import web

from proxy.server.process import loop_factory

PATH = "/v1/chat/completions"
RESPONSES_PATH = "/v1/responses"
EMBEDDINGS_PATH, EMBEDDINGS_TOKENS = "/v1/embeddings", 200_000
STREAM_CHUNKS = 200
_ANSWER = "Task: keep the parser fast.\nProgress: three files are read, and one test still fails.\n" * 6


def _event(**fields: object) -> bytes:
    return (
        b"data: "
        + orjson.dumps({"id": "c", "object": "chat.completion.chunk", "model": "gpt-4.1", **fields})
        + b"\n\n"
    )


@functools.cache
def _embeddings() -> bytes:
    """A little over 84 MB."""
    vector = orjson.Fragment(b"[%s]" % b",".join([b"-0.0123456789"] * 3072))
    data = [{"object": "embedding", "index": at, "embedding": vector} for at in range(1955)]
    usage = {"prompt_tokens": EMBEDDINGS_TOKENS, "total_tokens": EMBEDDINGS_TOKENS}
    return orjson.dumps({"object": "list", "data": data, "model": "text-embedding-3-small", "usage": usage})


async def _embed(request: web.Request) -> web.StreamResponse:
    """In slices, so that the provider itself keeps answering other calls."""
    body, response = _embeddings(), web.StreamResponse(headers={"content-type": "application/json"})
    response.content_length = len(body)
    await request.read()
    await response.prepare(request)
    for at in range(0, len(body), 2**18):
        await response.write(body[at : at + 2**18])
        await asyncio.sleep(0)
    return response


def _response(body: bytes) -> dict[str, object]:
    """Its id is the size of its chain, from which the next one's usage follows."""
    earlier = orjson.loads(body).get("previous_response_id", "resp_0_")
    tokens, name = int(earlier.split("_")[1]) + len(body) // 4, os.urandom(8).hex()
    call = {"type": "function_call", "id": f"fc_{name}", "call_id": name, "name": "bash", "arguments": "{}"}
    usage = {"input_tokens": tokens, "output_tokens": 5}
    return {
        "id": f"resp_{tokens}_{name}",
        "status": "completed",
        "model": "m",
        "output": [call],
        "usage": usage,
    }


async def _respond(request: web.Request) -> web.StreamResponse:
    if request.method == "POST":
        return web.Response(
            body=orjson.dumps(_response(await request.read())), content_type="application/json"
        )
    await (socket := web.WebSocketResponse()).prepare(request)
    async for message in socket:
        event = {"type": "response.completed", "response": _response(message.data.encode())}
        await socket.send_str(orjson.dumps(event).decode())
    return socket


def provider() -> web.Application:
    """With an `x-gather: N` header, a stream pauses after its first chunk until N such streams are open."""
    piece = _event(choices=[{"index": 0, "delta": {"content": " token"}, "finish_reason": None}])
    barriers: dict[int, asyncio.Barrier] = {}

    async def complete(request: web.Request) -> web.StreamResponse:
        body = await request.read()
        usage = {"prompt_tokens": len(body) // 4, "completion_tokens": STREAM_CHUNKS}
        usage["prompt_tokens_details"] = {"cached_tokens": max(0, len(body) // 4 - 1000)}
        if b'"stream":true' not in body[-200:]:
            choice = {
                "index": 0,
                "message": {"role": "assistant", "content": _ANSWER},
                "finish_reason": "stop",
            }
            whole = orjson.dumps({"id": "c", "model": "gpt-4.1", "choices": [choice], "usage": usage})
            return web.Response(body=whole, content_type="application/json")
        stream = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await stream.prepare(request)
        await stream.write(piece)
        if others := int(request.headers.get("x-gather", 0)):
            await barriers.setdefault(others, asyncio.Barrier(others)).wait()
        for _ in range(STREAM_CHUNKS - 1):
            await asyncio.sleep(0)
            await stream.write(piece)
        last = _event(choices=[{"index": 0, "delta": {}, "finish_reason": "stop"}])
        await stream.write_eof(last + _event(choices=[], usage=usage) + b"data: [DONE]\n\n")
        return stream

    application = web.Application(client_max_size=2**28)
    application.router.add_post(PATH, complete)
    application.router.add_post(EMBEDDINGS_PATH, _embed)
    application.router.add_route("*", RESPONSES_PATH, _respond)
    return application


async def bare_relay(upstream: str) -> web.Application:
    session = aiohttp.ClientSession(upstream, connector=aiohttp.TCPConnector(limit=0))

    async def forward(request: web.Request) -> web.StreamResponse:
        async with session.post(request.path, data=await request.read(), headers=request.headers) as answer:
            kind = {"content-type": answer.headers["content-type"]}
            if answer.content_length is not None:
                return web.Response(status=answer.status, headers=kind, body=await answer.read())
            await (stream := web.StreamResponse(headers=kind)).prepare(request)
            while chunk := await answer.content.readany():
                await stream.write(chunk)
            return stream

    application = web.Application(client_max_size=2**28)
    application.add_routes([web.post(PATH, forward), web.post(RESPONSES_PATH, forward)])
    return application


@contextlib.asynccontextmanager
async def running(upstream: str = "", port: int = 0) -> AsyncIterator[str]:
    """The provider, or given an upstream's origin, the relay. Yields its origin."""
    with socket.create_server(("127.0.0.1", port)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-W", "ignore", "-m", "benchmarks.baselines", str(port), upstream]
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    try:
        await process.stdout.readline()
        yield f"http://127.0.0.1:{port}"
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()


if __name__ == "__main__":
    web.run_app(
        bare_relay(sys.argv[2]) if sys.argv[2] else provider(),
        host="127.0.0.1",
        port=int(sys.argv[1]),
        backlog=4096,
        access_log=None,
        print=lambda text: print(text, flush=True),
        loop=(loop_factory() or asyncio.new_event_loop)(),
    )
