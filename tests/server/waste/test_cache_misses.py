"""Each cause of a miss is produced at the simulated provider, and must be named."""

import asyncio

import pytest

from proxy.history.message import Message, Role, ToolResult
from proxy.simulator import Backend, Tool
from proxy.simulator.billing import PromptCache
from tests.support.histories import prose
from tests.support.waste import RULES, TOOLS, api, history, send

APIS = ["chat", "responses", "messages", "gemini"]
NAMED = {"x-pleat-conversation": "run"}


def misses(proxy):
    return [row.cache_miss for row in proxy.rows("client")]


async def warmed(start_proxy, clock, wire, **settings):
    proxy = await start_proxy(clock=clock, **settings)
    client = await proxy.client(wire, stream=True)
    for turns in range(3):
        await send(client, history(turns))
    return proxy, client


@pytest.mark.parametrize("wire", APIS)
async def test_a_clock_in_the_system_text_is_located_and_priced(start_proxy, clock, wire):
    proxy = await start_proxy(clock=clock)
    steady, ticking = await proxy.client(wire, key="steady"), await proxy.client(wire, key="ticking")
    for turns in range(4):
        for client, minute in ((steady, 0), (ticking, turns)):
            await send(client, history(turns, system=f"{'x' * 196} It is 12:30:0{minute}. {RULES}"[2:]))
    rows = proxy.rows("client")
    where = "system text changes near character 209"
    assert [row.cache_miss for row in rows[1::2]] == ["", where, where, f"{where} on every call"]
    assert not any(row.cache_miss for row in rows[::2])
    lost_nanos = sum(b.cost_nanos - a.cost_nanos for a, b in zip(rows[::2], rows[1::2], strict=True))
    [finding] = (await api(proxy, "overview"))["avoidable"]
    assert (finding["subject"], finding["calls"], finding["call_id"]) == ("system", 3, rows[-1].id)
    assert finding["cost_usd"] == pytest.approx(lost_nanos / 1e9, rel=0.05)


@pytest.mark.parametrize(
    ("wire", "tools", "said"),
    [
        ("chat", TOOLS[::-1], "tools change their order"),
        ("responses", [*TOOLS, Tool("search")], "tools gain search"),
        ("messages", [TOOLS[0], Tool("edit", "At noon.")], "tools change in the definition of edit"),
        ("gemini", TOOLS[:1], "tools lose edit"),
    ],
)
async def test_tools(start_proxy, clock, wire, tools, said):
    proxy, client = await warmed(start_proxy, clock, wire)
    await send(client, history(3), tools)
    assert misses(proxy) == ["", "", "", said]


@pytest.mark.parametrize(("wire", "place"), [("chat", "4 of 8"), ("messages", "3 of 7")])
async def test_a_result_that_the_client_clears(start_proxy, clock, wire, place):
    proxy, client = await warmed(start_proxy, clock, wire)
    edited = history(3)
    edited[3] = Message(Role.TOOL, results=(ToolResult("call_0", "[Old tool result content cleared]"),))
    await send(client, edited)
    assert misses(proxy) == ["", "", "", f"history changes at message {place}"]


async def test_a_window_that_slides(start_proxy, clock):
    proxy, client = await warmed(start_proxy, clock, "chat")
    for turns in (3, 4):
        whole = history(turns)
        await send(client, whole[:2] + whole[-4:])
    assert misses(proxy)[3:] == ["history changes at message 3 of 6"] * 2


@pytest.mark.parametrize(
    ("wire", "field", "value"),
    [
        ("chat", "reasoning_effort", "none"),
        ("responses", "reasoning", {"effort": "high"}),
        ("messages", "tool_choice", {"type": "any"}),
    ],
)
async def test_settings(start_proxy, clock, wire, field, value):
    proxy, client = await warmed(start_proxy, clock, wire)
    await send(client, history(3), **{field: value})
    await send(client, history(4), **{field: value}, user="no part of the cache's key")
    assert misses(proxy) == ["", "", "", f"settings change in {field}", ""]


async def test_model(start_proxy, clock):
    proxy, client = await warmed(start_proxy, clock, "chat")
    await send(client, history(3), model="gpt-4.1")
    assert misses(proxy) == ["", "", "", "model changes from gpt-4o to gpt-4.1"]


@pytest.mark.parametrize("wire", APIS)
async def test_expired(start_proxy, clock, wire):
    proxy, client = await warmed(start_proxy, clock, wire)
    for turns, pause_seconds in ((3, 240), (4, 420)):
        clock.seconds += pause_seconds
        await send(client, history(turns))
    assert misses(proxy)[3:] == ["", "expired in a pause of 7 minutes"]


@pytest.mark.parametrize("wire", ["messages", "chat"])
async def test_unmarked(start_proxy, provider, clock, wire):
    provider.backend = Backend(caches_by_markers=True)
    proxy = await start_proxy(clock=clock)
    client = await proxy.client(wire, model="claude-sonnet-4-6")
    for turns in range(3):
        await send(client, history(turns), marked=False)
    assert [row.cache_miss_cause for row in proxy.rows()] == ["", "unmarked", "unmarked"]
    [finding] = (await api(proxy, "avoidable"))["items"]
    assert "add_cache_markers" in finding["remedy"]


@pytest.mark.parametrize("wire", APIS)
async def test_a_steady_run_misses_only_at_its_compactions(start_proxy, clock, wire):
    proxy = await start_proxy(clock=clock, threshold=12_000, summarizer="none")
    client = await proxy.client(wire)
    for turns in range(11):
        await send(client, history(turns))
    missed = [row for row in proxy.rows("client") if row.cache_miss]
    assert missed
    assert all(row.cache_miss.split()[0] == "compaction" for row in missed)
    assert all(row.compaction.startswith("compacted") and row.cache_miss_nanos > 0 for row in missed)
    assert (await api(proxy, "avoidable"))["items"] == []


async def test_unknown(start_proxy, provider, clock):
    proxy, client = await warmed(start_proxy, clock, "chat")
    provider._cache = PromptCache()  # as when the call reaches another machine
    await send(client, history(3))
    assert [row.cache_miss_cause for row in proxy.rows()] == ["", "", "", "unknown"]


async def test_a_provider_without_a_cache_has_no_misses(start_proxy, provider, clock):
    provider.cache_seconds = 0
    for model in ("gpt-4o", "some-local-model"):
        proxy = await start_proxy(clock=clock)
        client = await proxy.client(model=model)
        for turns in range(4):
            await send(client, history(turns))
    assert set(misses(proxy)) == {""}


async def test_histories_under_one_name_rewinds_and_parallel_calls_are_no_misses(
    start_proxy, provider, clock
):
    proxy = await start_proxy(clock=clock)
    client = await proxy.client()
    for turns in range(4):
        await send(client, history(turns), headers=NAMED)
        await send(client, history(turns, system=prose(1500, 7), task="Review it."), headers=NAMED)
    await send(
        client, [*history(1), Message(Role.ASSISTANT, ("No.",)), Message(Role.USER, ("Why?",))], headers=NAMED
    )
    await asyncio.gather(*(send(client, history(5), headers=NAMED) for _ in range(3)))
    assert set(misses(proxy)) == {""}
