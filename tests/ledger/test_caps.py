"""A cap binds whatever can cost money, and only once it is spent."""

import asyncio
import itertools
import json
import sqlite3
from contextlib import closing

import pytest
from aiohttp import web

from proxy.ledger.write_queue import open_ledger
from proxy.simulator import clouds
from proxy.store import Erasure
from tests.support.histories import agent_run, play, user
from tests.support.proxy import eventually

USD_NANOS = 10**9
PRICED = {"m": {"input_usd_per_mtok": 10, "output_usd_per_mtok": 10}}  # a cent for 1,000 tokens


def spent_usd(proxy):
    return sum(row.budget_nanos for row in proxy.rows()) / USD_NANOS


@pytest.fixture
def stored_histories(provider):
    """Responses that continue a stored history, and bill all of it. `input` is the size that they add."""
    sizes, numbers = {"resp_elsewhere": 20_000}, itertools.count()

    async def answer(request, received):
        if received.purpose == "history":
            return None
        body, own_id = received.body, f"resp_{next(numbers)}"
        stored = body.get("previous_response_id") or body.get("conversation")
        tokens = sizes[own_id] = sizes.get(stored, 0) + int(body["input"])
        if "conversation" in body:
            sizes[stored] = tokens
        await asyncio.sleep(0.05)
        usage = {"input_tokens": tokens, "output_tokens": 0}
        whole = {"id": own_id, "object": "response", "status": "completed", "model": "m", "usage": usage}
        if not body.get("stream"):
            return web.json_response(whole)
        event = json.dumps({"type": "response.completed", "response": whole})
        return web.Response(text=f"data: {event}\n\n", content_type="text/event-stream")

    provider.intercept = answer


async def respond(proxy, tokens, **fields):
    body = {"model": "m", "input": str(tokens), "max_output_tokens": 16, **fields}
    return await proxy.post(body, "/v1/responses")


@pytest.mark.parametrize("link", ["previous_response_id", "conversation"])
@pytest.mark.parametrize("stream", [False, True])
async def test_a_chain_is_one_conversation_and_meets_its_cap(
    start_proxy, stored_histories, store_settings, link, stream
):
    settings = {"budgets": {"cap": {"usd": "0.03", "per": "conversation"}}, "models": PRICED}
    replicas = [await start_proxy(**settings, database=store_settings.database, workers=2) for _ in range(2)]
    statuses = []
    for number in range(6):
        stored = "conv_1" if link == "conversation" else f"resp_{number - 1}"
        linked = {link: stored} if number or link == "conversation" else {}
        statuses.append((await respond(replicas[number % 2], 500, stream=stream, **linked)).status)
        if statuses[-1] != 200:
            break
    assert statuses == [200, 200, 200, 429]
    assert len({row.conversation for row in replicas[0].rows()}) == 1


@pytest.mark.parametrize("previous", ["resp_0", "resp_elsewhere"])
async def test_a_stored_history_is_reserved_for(start_proxy, stored_histories, previous):
    proxy = await start_proxy(budgets={"cap": {"usd": "0.95"}}, models=PRICED)
    await respond(proxy, 20_000)
    await asyncio.gather(*(respond(proxy, 0, previous_response_id=previous) for _ in range(40)))
    assert spent_usd(proxy) == 1


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions"])
async def test_every_choice_is_reserved_for(start_proxy, provider, path):
    async def answer(request, received):
        await asyncio.sleep(0.05)
        return web.json_response(
            {"usage": {"prompt_tokens": 0, "completion_tokens": 32_000, "total_tokens": 1}}
        )

    provider.intercept = answer
    proxy = await start_proxy(budgets={"cap": {"usd": 1}}, models=PRICED)
    body = {"model": "m", "messages": [user("Hi")], "n": 16, "max_tokens": 2000}
    await asyncio.gather(*(proxy.post(body, path) for _ in range(40)))
    assert 1 <= spent_usd(proxy) < 1.33


async def test_calls_that_only_reservations_keep_out_wait_their_turn(start_proxy, provider):
    async def slow(request, received):
        await asyncio.sleep(0.2)

    provider.intercept = slow
    proxy = await start_proxy(budgets={"each-run": {"usd": 5, "per": "conversation"}})
    body = {"model": "claude-opus-4-6", "max_tokens": 64_000, "messages": [user("Hi")], "stream": True}
    calls = [proxy.post(body, "/v1/messages", {"x-pleat-conversation": "one"}) for _ in range(8)]
    assert [reply.status for reply in await asyncio.gather(*calls)] == [200] * 8


@pytest.mark.parametrize(
    ("path", "body", "remedy"),
    [
        ("/v1/chat/completions", {"model": "our-alias", "messages": [user("Hi")]}, b"price_as"),
        ("/v1/batches", {"input_file_id": "file-1"}, b"budget_unpriced"),
    ],
)
async def test_what_cannot_be_priced_is_refused_with_the_remedy(start_proxy, provider, path, body, remedy):
    refused = await (await start_proxy(budgets={"cap": {"usd": "0.01"}})).post(body, path)
    assert refused.status == 429 and remedy in refused.data and not provider.received


async def test_work_without_usage_takes_its_reservation(start_proxy, provider):
    async def sound(request, received):
        return web.Response(body=b"\0", content_type="audio/mpeg")

    provider.intercept = sound
    proxy = await start_proxy(budgets={"cap": {"usd": "0.1"}}, models=PRICED, budget_reply_tokens=4000)
    speech = {"model": "m", "input": "Hi"}
    assert [(await proxy.post(speech, "/v1/audio/speech")).status for _ in range(4)] == [200, 200, 200, 429]
    assert {row.cost_nanos for row in proxy.rows() if row.outcome == "ok"} == {None}


async def test_a_free_model_passes_a_spent_cap(start_proxy, stored_histories):
    models = PRICED | {"local": {"input_usd_per_mtok": 0, "output_usd_per_mtok": 0}}
    proxy = await start_proxy(budgets={"cap": {"usd": "0.01"}}, models=models)
    statuses = [(await respond(proxy, 2000, model=model)).status for model in ("m", "m", "local")]
    assert statuses == [200, 429, 200]


@pytest.mark.parametrize("route", ["converse-stream", "invoke-with-response-stream"])
async def test_bedrocks_other_streams_count(start_proxy, provider, route):
    if route == "converse-stream":
        events = {
            "contentBlockDelta": {"delta": {"text": "Hello"}},
            "metadata": {"usage": {"inputTokens": 900, "outputTokens": 100}},
        }
        frames = [
            clouds.frame({":event-type": kind, ":message-type": "event"}, event)
            for kind, event in events.items()
        ]
    else:
        counts = {"inputTokenCount": 900, "outputTokenCount": 100}
        frames = [clouds.chunk_frame({"generation": "Hello", "amazon-bedrock-invocationMetrics": counts})]

    async def answer(request, received):
        return web.Response(body=b"".join(frames), content_type=clouds.EVENT_STREAM)

    provider.intercept = answer
    proxy = await start_proxy(budgets={"cap": {"usd": "0.02"}}, models=PRICED)
    replies = [await proxy.post({}, f"/model/m/{route}") for _ in range(3)]
    assert [reply.status for reply in replies] == [200, 200, 429] and replies[0].data == b"".join(frames)
    assert [row.cost_nanos for row in proxy.rows()] == [10**7, 10**7, 0]


async def test_a_busy_database_does_not_turn_shared_reservations_off(start_proxy, provider):
    answers = asyncio.Event()

    async def answer(request, received):
        await answers.wait()
        return web.json_response({"usage": {"prompt_tokens": 1, "completion_tokens": 20_000}})

    provider.intercept = answer
    proxies = [await start_proxy(budgets={"cap": {"usd": "0.1"}}, models=PRICED) for _ in range(3)]
    with closing(sqlite3.connect(proxies[0].settings.data_dir / "pleat.db", isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        calls = asyncio.gather(*(one.chat([user("Hi")], model="m", max_tokens=20_000) for one in proxies))
        await asyncio.sleep(1)
    await eventually(lambda: provider.received)
    answers.set()
    assert sorted(reply.status for reply in await calls) == [200, 429, 429]


async def test_in_an_outage_a_call_passes_and_the_log_says_so(start_proxy, monkeypatch):
    monkeypatch.setattr("proxy.ledger.budgets._OUTAGE_SECONDS", 0.5)
    proxy = await start_proxy(budgets={"cap": {"usd": "0.1"}})
    with closing(sqlite3.connect(proxy.settings.data_dir / "pleat.db", isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        assert (await proxy.chat([user("Hi")])).status == 200
    assert proxy.logged("a budget that other processes may have spent")


async def test_forgetting_an_unnamed_conversation_refunds_nothing(start_proxy):
    settings = {"budgets": {"cap": {"usd": "0.001", "per": "conversation"}}, "models": PRICED}
    proxy = await start_proxy(**settings)
    await play(proxy, agent_run(1))
    await proxy.stop()
    with open_ledger(proxy.settings) as store:
        store.forget(Erasure("conversation", proxy.rows()[0].conversation))
    assert (await (await start_proxy(**settings)).chat(agent_run(2))).status == 429
