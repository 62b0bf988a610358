"""A model that is newer than the price list: unknown in the ledger, capped and compacted all the same."""

import asyncio
import json

import pytest
from aiohttp import web
from click.testing import CliRunner

from proxy.cli import main
from proxy.store import Scope
from tests.support.histories import agent_run, compactions, play, user
from tests.support.proxy import eventually

NEW = "claude-opus-99-1"
PRICE = {
    "id": "anthropic",
    "name": "Anthropic",
    "api_pattern": "https://api\\.anthropic\\.com",
    "model_match": {"contains": "claude"},
    "models": [{"id": NEW, "match": {"equals": NEW}, "prices": {"input_mtok": 7, "output_mtok": 0}}],
}


@pytest.fixture
def heavy_calls(provider):
    async def answer(request, received):
        return web.json_response({"usage": {"prompt_tokens": 100_000, "completion_tokens": 0}})

    provider.intercept = answer


async def ask(proxy, model=NEW):
    return await proxy.chat([user("Hi")], model=model, max_tokens=1)


def totals(proxy):
    return proxy.read(lambda reader: reader.totals(Scope()))


@pytest.mark.parametrize("budget_unpriced", ["allow", "refuse"])
async def test_it_is_capped_at_its_familys_prices_also_after_a_restart(
    start_proxy, heavy_calls, budget_unpriced
):
    settings = {"budgets": {"cap": {"usd": "0.05"}}, "budget_unpriced": budget_unpriced}
    proxy = await start_proxy(**settings)
    assert (await ask(proxy)).status == 200
    (row,) = proxy.rows()
    assert (row.cost_nanos, row.cost_source) == (None, "unknown")
    assert row.stand_in_model.startswith("claude-opus") and row.stand_in_nanos > 0
    assert (totals(proxy).cost_nanos, totals(proxy).unpriced_calls) == (0, 1)
    await proxy.stop()
    refused = await ask(proxy := await start_proxy(**settings))
    assert refused.status == 429 and f"at the prices of {row.stand_in_model}".encode() in refused.data
    events = proxy.read(lambda reader: reader.events(Scope()))
    assert {event.detail["stand_in_model"] for event in events} == {row.stand_in_model}


async def test_the_log_and_the_dashboard_say_so_once(start_proxy, heavy_calls):
    proxy = await start_proxy()
    for model in (NEW, NEW, "gpt-4o", "made-up", "made-up"):
        await ask(proxy, model)
    await eventually(lambda: len([line for line in proxy.logged() if line["event"] == "call"]) == 5)
    said = [line["event"] for line in proxy.logged("has no price")]
    assert [line.split()[0] for line in said] == [NEW, "made-up"]
    assert "prices of claude-opus" in said[0] and "cannot count" in said[1] and "--reprice" in said[1]
    proxy.rows()
    async with proxy.http.get(f"{proxy.origin}/pleat/api/overview") as response:
        assert [found["notice"] for found in (await response.json())["unpriced_models"]] == said


@pytest.mark.parametrize("by", ["setting", "refresh"])
async def test_one_command_prices_the_rows_that_lacked_it(
    start_proxy, heavy_calls, store_settings, tmp_path, monkeypatch, by
):
    monkeypatch.setattr("proxy.ledger.costs._BATCH_ROWS", 2)
    proxy = await start_proxy(database=store_settings.database)
    for model in ("made-up", "made-up", NEW, "gpt-4o", NEW, NEW):
        await ask(proxy, model)
    await proxy.stop()
    before = totals(proxy)
    (tmp_path / "list.json").write_text(json.dumps([PRICE]))
    (tmp_path / "own.toml").write_text(
        '[models."*4o"]\nprice_as = "gpt-5"\n'
        '[models."claude*"]\ninput_usd_per_mtok = 7\noutput_usd_per_mtok = 0'
    )
    arguments = ["prices", "--reprice", "--data-dir", str(proxy.settings.data_dir)]
    arguments += ["--database", store_settings.database] if store_settings.database else []
    arguments += (
        ["--from", str(tmp_path / "list.json")]
        if by == "refresh"
        else ["--config", str(tmp_path / "own.toml")]
    )
    for said in ("Priced 3 rows, at $2.10.", "Priced 0 rows"):
        result = await asyncio.to_thread(CliRunner().invoke, main, arguments)
        assert said in result.output and "made-up has no price" in result.output and NEW not in result.output
        after = totals(proxy)
        assert (after.cost_nanos - before.cost_nanos, after.unpriced_calls) == (2_100_000_000, 2)
        assert (after.stand_in_nanos, after.calls, after.input_tokens) == (0, 6, before.input_tokens)
    assert proxy.read(lambda reader: reader.costliest("model", Scope()))[0] == (NEW, 2_100_000_000)


@pytest.mark.parametrize(("asked", "served"), [("deepseek-r1:8b", ""), ("gpt-4o", "Qwen3-8B-Q4_K_M.gguf")])
async def test_a_model_of_ones_own_takes_no_vendors_price(start_proxy, provider, asked, served):
    async def answer(request, received):
        return web.json_response({"model": served, "usage": {"prompt_tokens": 9, "completion_tokens": 9}})

    provider.intercept = answer
    proxy = await start_proxy()
    await ask(proxy, asked)
    assert [(row.cost_nanos, row.stand_in_nanos) for row in proxy.rows()] == [(None, 0)]


async def test_its_stand_in_window_is_no_grounds_to_clip(start_proxy, provider):
    proxy = await start_proxy(summarizer="none")
    text = "word " * 20_000
    for model in ("gpt-4.2-32k", "deepseek-r1:8b"):
        response = await proxy.chat([user(text * 3)], model=model)
        assert response.status == 200 and provider.calls[-1].body["messages"] == [user(text * 3)]
    stand_in, own = proxy.rows()
    assert 0 < stand_in.window_tokens < stand_in.tokens_forwarded and not own.window_tokens


async def test_it_is_compacted_for_money_and_the_reason_says_at_which_prices(start_proxy):
    proxy = await start_proxy(saving_patience=1000, summarizer="none")
    responses = await play(proxy, agent_run(15, words=7000), start=-4, model="claude-haiku-5-5-1")
    assert "at the prices of claude-haiku-5-5" in compactions(responses)[0].headers["x-pleat-compaction"]
