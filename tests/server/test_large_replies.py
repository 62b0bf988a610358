"""A large reply passes as it comes, and is booked from its two ends."""

import asyncio
import json

import pytest
from aiohttp import web

VECTORS = [{"index": n, "usage": {"prompt_tokens": 1}, "embedding": [0.125] * 3000} for n in range(120)]
FACTS = {"model": "text-embedding-3-small", "usage": {"prompt_tokens": 5000, "total_tokens": 5000}}


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(
    "whole", [{"data": VECTORS} | FACTS, FACTS | {"data": VECTORS}], ids=["last", "first"]
)
async def test_the_client_has_its_start_before_the_provider_has_sent_its_end(
    start_proxy, provider, whole, indent
):
    body, started = json.dumps(whole, indent=indent).encode(), asyncio.Event()

    async def slowly(request, received):
        response = web.StreamResponse(headers={"content-type": "application/json"})
        await response.prepare(request)
        await response.write(body[:-20])
        await started.wait()
        await response.write_eof(body[-20:])
        return response

    provider.intercept = slowly
    proxy = await start_proxy()
    async with asyncio.timeout(20), proxy.http.post(f"{proxy.url}/embeddings", json=FACTS) as reply:
        started.set()
        assert await reply.read() == body
    (row,) = proxy.rows()
    assert (row.outcome, row.usage_source, row.input_tokens, row.cost_nanos) == (
        "ok",
        "reported",
        5000,
        100_000,
    )
