"""What a row costs, and what compaction saved."""

import sqlite3
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial

import genai_prices
import pytest
from aiohttp import web

from proxy.history.message import Message, Role
from proxy.settings import Budget, Settings
from proxy.simulator import APIS, Client, Simulator, Tariff, coding_run
from proxy.store import Scope
from proxy.upstream import prices
from proxy.upstream.catalogue import Catalogue
from proxy.wire import WIRES
from proxy.wire.reply import Usage
from proxy.wire.vendor import region_of
from tests.support.histories import agent_run, compactions, play, tool_turn, user

NOON = datetime(2026, 12, 1, 12, tzinfo=UTC)
CACHED = {"prompt_tokens": 1000, "completion_tokens": 0, "prompt_tokens_details": {"cached_tokens": 900}}
OWN = {"input_usd_per_mtok": 10, "output_usd_per_mtok": 20, "cache_read_usd_per_mtok": 1}


@pytest.fixture(scope="module")
def listed(tmp_path_factory):
    (catalogue := Catalogue(tmp_path_factory.mktemp("prices"))).load()
    return lambda model, **context: prices.Prices(Settings(), catalogue).find(
        "", model, int(NOON.timestamp() * 1000), **context
    )


@pytest.mark.parametrize(
    ("model", "usd"),
    [("gpt-6.3-astra", "0.242"), ("gpt-6.2-sol", "0.0605"), ("gpt-5.4-mini", "0.02625"), ("openai/gpt-4o-mini", "0.00945"), ("claude-sonnet-4-6", "0.10275")],
)  # fmt: skip
def test_published_prices(listed, model, usd):
    assert (
        listed(model).cost(Usage(10_000, 80_000, 5000, output_tokens=2000)).total_nanos
        == Decimal(usd) * 10**9
    )


@pytest.mark.parametrize(
    "model", ["gpt-6.2-sol", "claude-haiku-5-5", "gemini-3.1-pro-preview", "deepseek-flash", "grok-4"]
)
@pytest.mark.parametrize("uncached", [1000, 272_000, 272_001])
def test_costs_agree_with_the_catalogues_own_arithmetic(listed, model, uncached):
    usage = genai_prices.Usage(input_tokens=uncached, cache_read_tokens=500, output_tokens=77)
    theirs = genai_prices.calc_price(usage, model, genai_request_timestamp=NOON).total_price
    assert listed(model).cost(Usage(uncached - 500, 500, output_tokens=77)).total_nanos == pytest.approx(
        theirs * 10**9, abs=2
    )


def test_cache_writes_cost_by_lifetime_and_searches_and_regions_cost_extra(listed):
    assert listed("claude-sonnet-4-6").cost(Usage(0, 0, 3000, 1000)).total_nanos == 2000 * 3750 + 1000 * 6000
    assert listed("gpt-6.2-sol").cost(Usage(0, 0, 1000, 1000)).total_nanos == 1000 * 5000
    assert (
        listed("claude-sonnet-4-6", region="us").cost(Usage(1000, web_searches=1)).total_nanos
        == 3_300_000 + 10**7
    )


@pytest.mark.parametrize(
    ("settings", "asked", "reply", "source", "nanos"),
    [
        ({}, "gpt-5", {}, "catalogue", 100 * 1250 + 900 * 125),
        ({}, "gpt-5", {"service_tier": "flex"}, "catalogue", (100 * 1250 + 900 * 125) // 2),
        ({}, "made-up", {}, "unknown", None),
        ({}, "smart", {"model": "gpt-4o-2024-08-06"}, "catalogue", 100 * 2500 + 900 * 1250),
        (
            {"smart": {"price_as": "gpt-5"}},
            "smart",
            {"model": "gpt-4o-2024-08-06"},
            "catalogue",
            100 * 1250 + 900 * 125,
        ),
        ({"gpt-*": OWN}, "gpt-5", {}, "settings", 100 * 10_000 + 900 * 1000),
        ({"gpt-*": OWN}, "gpt-5", {"usage": CACHED | {"cost": 0.5}}, "provider", 500_000_000),
    ],
)
async def test_cost_and_its_source(start_proxy, provider, settings, asked, reply, source, nanos):
    async def answer(request, received):
        return web.json_response({"model": asked, "usage": CACHED} | reply)

    provider.intercept = answer
    proxy = await start_proxy(models=settings)
    await proxy.chat([user("Hi")], model=asked)
    (row,) = proxy.rows()
    assert (row.cost_source, row.request_model, row.response_model) == (
        source,
        asked,
        reply.get("model", asked),
    )
    assert row.cost_nanos == (nanos and pytest.approx(nanos, rel=0.03 if "service_tier" in reply else 0))
    assert proxy.read(lambda reader: reader.totals(Scope())).unpriced_calls == (nanos is None)


async def test_a_write_lock_held_elsewhere_fails_no_call_and_loses_no_row(start_proxy):
    proxy = await start_proxy(threshold=4000)
    locker = sqlite3.connect(proxy.settings.data_dir / "pleat.db", isolation_level=None)
    locker.execute("BEGIN IMMEDIATE")
    made = compactions(await play(proxy, agent_run(49)))
    locker.close()
    await proxy.stop()
    assert len(proxy.rows("client")) == 50
    assert len(proxy.checkpoints()) == len(made) > 2


async def bill(run, api, url=None):
    """What the provider charges for the run: through the proxy that `url` starts, or directly."""
    async with Simulator(
        prices=Tariff.of("3", "15", cache_read="0.3", cache_write="3.75"), script=run.script
    ) as provider:
        proxy = url and await url(upstream=provider.url)
        async with Client(proxy.url if proxy else provider.url, api=api, model="claude-sonnet-4-6") as client:
            for history in run.histories():
                answer = await client.send(history, run.tools)
                assert not answer.error
                if proxy:
                    await proxy.summaries_done()
                    assert not proxy.settings.shadow or provider.received[-1].raw == answer.sent
    return provider, proxy


@pytest.mark.parametrize("api", APIS)
async def test_with_default_settings_the_bill_falls_by_what_is_reported(start_proxy, api):
    run = coding_run(70, file_functions=70)
    direct, _ = await bill(run, api)
    through, proxy = await bill(run, api, start_proxy)
    assert through.billed_usd < Decimal("0.9") * direct.billed_usd
    saved = Decimal(sum(row.saved_nanos for row in proxy.rows())) / 10**9
    assert abs(saved - (direct.billed_usd - through.billed_usd)) < Decimal("0.03") * direct.billed_usd
    assert all(
        "carrying old turns" in checkpoint.reason
        for checkpoint in proxy.checkpoints()
        if checkpoint.method != "recall"
    )


async def test_shadow_mode_changes_nothing_and_reports_what_it_would_save(start_proxy):
    run = coding_run(70, file_functions=70)
    # Under a budget each call is counted at once, so both runs compact on the same turn.
    start = partial(start_proxy, budgets={"ample": Budget(usd=100)})
    real, _ = await bill(run, "chat", start)
    direct, proxy = await bill(run, "chat", partial(start, shadow=True))
    rows = [row for row in proxy.rows() if row.shadow]
    assert not direct.summaries and not any(row.saved_nanos for row in rows)
    would = Decimal(sum(row.shadow_saved_nanos for row in rows)) / 10**9
    assert (
        would > 0 and abs(would - (direct.billed_usd - real.billed_usd)) < Decimal("0.02") * direct.billed_usd
    )


@pytest.mark.parametrize(("model", "turns"), [("made-up", 220), ("gpt-5", 60)])
async def test_nothing_is_compacted_for_money_without_a_price_or_below_the_floor(
    start_proxy, provider, model, turns
):
    proxy = await start_proxy()
    assert not compactions(await play(proxy, agent_run(turns), start=-5, model=model))


async def test_an_expired_cache_makes_compacting_cheaper(start_proxy, provider):
    now, history = [NOON.timestamp()], agent_run(8, words=7000, command="make")
    proxy = await start_proxy(clock=lambda: now[0], saving_patience=10)
    assert not compactions(await play(proxy, history, start=-2, model="gpt-5"))
    now[0] += 3600
    (response,) = await play(proxy, history + tool_turn(8), start=-1, model="gpt-5")
    assert "cache has expired" in response.headers["x-pleat-compaction"]


async def test_a_price_tier_is_not_crossed(start_proxy, provider):
    proxy = await start_proxy(saving_patience=1000, summarizer="none")
    responses = await play(proxy, agent_run(15, words=7000), model="claude-haiku-5-5")
    assert "costs more at this size" in compactions(responses)[0].headers["x-pleat-compaction"]
    assert max(call.tokens for call in provider.calls) < 100_000


def test_flex_is_half_price_where_the_catalogue_does_not_say(listed):
    assert listed("gpt-6.2-sol", tier="flex").base.input * 2 == listed("gpt-6.2-sol").base.input


@pytest.mark.parametrize(
    ("path", "reply", "source"),
    [
        ("chat/completions", b'data: {"choices":[{"delta":{"content":"Some words"}}]}\n\ndata: {"error":{"message":"x"}}\n\n', "catalogue"),
        ("completions", b'data: {"choices":[{"text":"Some words"}]}\n\ndata: [DONE]\n\n', "unknown"),
        ("responses", b'{"background":true,"status":"queued"}', "unknown"),
        ("audio/speech", b"RIFF", "unknown"),
    ],
)  # fmt: skip
async def test_billed_work_without_usage_is_never_free(start_proxy, provider, path, reply, source):
    async def answer(request, received):
        kind = {b"d": "text/event-stream", b"{": "application/json", b"R": "audio/wav"}[reply[:1]]
        return web.Response(body=reply, content_type=kind)

    provider.intercept = answer
    proxy = await start_proxy()
    await proxy.post({"model": "gpt-4o", "messages": [user("Hi")], "input": "Hi"}, f"/v1/{path}")
    assert [(row.cost_source, row.cost_nanos != 0) for row in proxy.rows()] == [(source, True)]


async def test_an_estimate_counts_the_cache_that_the_conversation_was_finding(start_proxy, provider):
    async def cut_short(request, received):
        return web.Response(
            body=b'data: {"choices":[{"delta":{"content":"So"}}]}\n\n', content_type="text/event-stream"
        )

    proxy = await start_proxy()
    await play(proxy, agent_run(20), start=-2)
    provider.intercept = cut_short
    await play(proxy, agent_run(21), start=-1)
    row = proxy.rows()[-1]
    assert row.usage_source == "estimated" and row.cache_read_tokens > 0.9 * row.input_tokens


@pytest.mark.parametrize("api", APIS)
async def test_clipping_a_first_call_is_a_saving(start_proxy, api):
    """Nothing of a first call is cached, so nor would its original have been."""
    proxy = await start_proxy(context_window=4000, summarizer="none")
    client = await proxy.client(api, model="claude-sonnet-4-6")
    answer = await client.send([Message(Role.USER, (" ".join(f"word{n}" for n in range(4000)),))])
    assert answer.headers["x-pleat-compaction"].startswith("compacted (clip")
    (row,) = proxy.rows()
    assert row.other_cache_read_tokens == 0 and row.saved_nanos > row.cost_nanos


def test_a_dearer_tier_is_priced_or_marked(listed):
    usual, priority = (listed("gemini-3.8-flash", tier=tier) for tier in ("", "priority"))
    assert priority.base.output == usual.base.output * Decimal("1.8") and not priority.omitted
    assert listed("deepseek-chat", tier="priority").omitted == ("service_tier",)


@pytest.mark.parametrize(
    ("model", "fields", "omits"),
    [
        ("gemini-4-neon", {"createTime": "2027-01-12T00:00:01Z"}, ("cache_writes",)),
        ("gemini-4-neon", {"createTime": "2027-01-11T23:59:59Z"}, ()),
        ("gemini-4-neon", {}, ()),
        ("gemini-3.8-flash", {"createTime": "2027-02-01T00:00:00Z"}, ()),
    ],
)
def test_the_cache_writes_that_vertex_bills_and_does_not_count_are_marked(model, fields, omits):
    assert WIRES["gemini"].read_reply({"modelVersion": model, **fields}).cost_omits == omits


def test_a_gateways_usage_in_two_vendors_words_is_read_whole():
    usage = WIRES["messages"].read_reply({"usage": {"prompt_tokens": 90, "output_tokens": 12}}).usage
    assert (usage.input_tokens, usage.output_tokens) == (90, 12)


@pytest.mark.parametrize(
    ("url", "model", "factor"),
    [
        ("https://eu.api.openai.com/v1/responses", "gpt-5.4", "1.1"),
        ("https://eu.api.openai.com/v1/responses", "gpt-4o", "1"),
        ("https://api.openai.com/v1/responses", "gpt-5.4", "1"),
        (
            "http://h/v1/projects/p/locations/us-east5/publishers/anthropic/models/m",
            "claude-sonnet-4-5",
            "1.1",
        ),
        ("http://h/v1/projects/p/locations/us-east5/publishers/anthropic/models/m", "claude-opus-4-1", "1"),
        ("http://h/v1/projects/p/locations/global/publishers/anthropic/models/m", "claude-sonnet-4-5", "1"),
    ],
)
def test_a_regional_endpoint_costs_a_tenth_more_for_newer_models(listed, url, model, factor):
    assert listed(model, region=region_of(url)).base.input == Decimal(factor) * listed(model).base.input
