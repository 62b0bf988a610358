"""What the person who pays needs: a table for finance, a call's reason, gauges, a webhook and monitoring."""

import csv
import io
import json
import sys
from datetime import datetime
from decimal import Decimal

import pytest
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from proxy.simulator import Simulator, Tariff, coding_run
from tests.support.folders import bytes_in
from tests.support.histories import agent_run, user
from tests.support.processes import command
from tests.support.proxy import eventually

PRICES = {"*": {"input_usd_per_mtok": 30, "output_usd_per_mtok": 150, "cache_read_usd_per_mtok": 3}}


@pytest.fixture
async def provider():
    async with Simulator(prices=Tariff.of("30", "150", cache_read="3")) as simulator:
        yield simulator


class Clock:
    def __init__(self, time):
        self.set(time)

    def set(self, time):
        self.seconds = datetime.fromisoformat(time).timestamp()

    def __call__(self):
        return self.seconds


async def table(proxy, *words):
    return list(csv.DictReader(io.StringIO(await command(proxy.settings, *words))))


async def test_a_months_table_sums_to_the_bill(start_proxy, provider, store_settings):
    clock, bills = Clock("2026-11-01"), {}
    proxy = await start_proxy(clock=clock, models=PRICES, threshold=4000, database=store_settings.database)
    times = (
        "2026-10-31 23:59",
        "2026-11-01 00:00",
        "2026-11-15 12:00",
        "2026-11-30 23:59",
        "2026-12-01 00:00",
    )
    for time in times:
        clock.set(time)
        before = provider.billed_usd
        for model, project in (("gpt-4o", "=1+1"), ("gpt-4.1", "=1+1"), ("gpt-4.1", "shop"), ("gpt-4o", "")):
            history = agent_run(20, task=f"Work on {project} with {model} at {time}.")
            await proxy.chat(history, {"x-pleat-project": project}, model=model)
        await proxy.summaries_done()
        bills[time[:7]] = bills.get(time[:7], 0) + provider.billed_usd - before

    month = ("--since", "2026-11", "--until", "2026-11")
    rows = await table(proxy, "report", "--by", "day,model,project", "--csv", *month)
    assert list(rows[0])[:4] == ["day", "model", "project", "cost_usd"] and len(rows) == 12
    assert sum(Decimal(row["cost_usd"]) for row in rows) == bills["2026-11"] > 1
    assert {row["project"] for row in rows} == {"'=1+1", "shop", ""} and all(
        row["summary_calls"] == "1" for row in rows
    )
    months = await table(proxy, "report", "--by", "month", "--csv")
    assert {row["month"]: Decimal(row["cost_usd"]) for row in months} == bills
    assert {row["project"] for row in await table(proxy, "export")} == {"'=1+1", "shop", ""}
    assert len(await table(proxy, "export", "--project", "shop", *month)) == 6
    crossed = json.loads(await command(proxy.settings, "report", "--by", "project,month", "--json"))
    assert [list(row)[:2] for row in crossed["by_project_month"]] == [["project", "month"]] * 9
    assert "2026-11-15" in await command(proxy.settings, "report", "--by", "day,model,project")
    assert await table(proxy, "report", "--csv", "--tag", "none such") == []


async def test_a_report_names_conversations_by_their_titles(start_proxy):
    proxy = await start_proxy()
    await proxy.chat([user("Mend the parser.")])
    assert "Mend the parser." in await command(proxy.settings, "report")


async def test_a_run_supplies_its_folder_and_names_the_budget_that_ends_it(
    start_proxy, provider, tmp_path, monkeypatch, capfd
):
    script = """import os, urllib.request as u
for _ in range(2):
    try:
        u.urlopen(os.environ["OPENAI_BASE_URL"] + "/responses", b'{"model": "gpt-5", "input": "Hi"}')
    except OSError:
        pass"""
    proxy = await start_proxy()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "capped.toml").write_text("[budgets.pocket-money]\nusd = 0.000001")
    await command(
        proxy.settings,
        "run",
        "--config",
        "capped.toml",
        "--upstream",
        provider.url,
        "--",
        sys.executable,
        "-c",
        script,
    )
    assert [(row.outcome, row.project) for row in proxy.rows()] == [
        ("ok", str(tmp_path)),
        ("refused", str(tmp_path)),
    ]
    closing = capfd.readouterr().err
    assert "2 calls (1 refused)" in closing and "budget 'pocket-money'" in closing
    assert "pocket-money" in await command(proxy.settings, "errors", "--refused")
    assert "No call failed" in await command(proxy.settings, "errors")


@pytest.mark.parametrize(
    ("settings", "turns", "why"),
    [
        ({}, 3, "not compacted: under the saving floor of 40,000 tokens"),
        ({"saving_floor_tokens": 200}, 3, "not compacted: compacting would not pay yet"),
        ({"context_window": 20_000}, 3, "not compacted: under the window's limit of 18,400 tokens"),
        ({"threshold": 50_000}, 3, "not compacted: under the threshold of 50,000 tokens"),
        ({"threshold": "off"}, 3, "not compacted: the threshold is off"),
        ({"threshold": 4000}, 20, "tokens): over the threshold of 4,000"),
    ],
)
async def test_a_replys_call_id_leads_to_its_reason(start_proxy, settings, turns, why):
    proxy = await start_proxy(**settings)
    call_id = (await proxy.chat(agent_run(turns))).headers["x-pleat-call-id"]
    assert why in await command(proxy.settings, "show", call_id)
    assert json.loads(await command(proxy.settings, "show", call_id, "--json"))["id"] == call_id
    whole = await command(proxy.settings, "show")
    assert why in whole and whole.count("Turn") == 1 + (turns == 20)


async def test_the_originals_size_is_steady_across_compactions(start_proxy, provider):
    """This provider counts a checkpoint's prose and a tool's output differently from Pleat."""
    provider.count = lambda text: len(text) // (4 if "record-" in text else 3)
    run, proxy = coding_run(60), await start_proxy(threshold=9000, summarizer="none")
    provider.script, client, true_tokens = run.script, await proxy.client(), []
    for history in run.histories():
        true_tokens.append(
            provider.measure("chat", json.loads((await client.send(history, run.tools)).sent))[1]
        )
    rows = proxy.rows("client")
    assert len(proxy.checkpoints()) > 2
    errors = [row.tokens_original / tokens - 1 for row, tokens in zip(rows, true_tokens, strict=True)][10:]
    assert max(map(abs, errors)) < 0.1, errors
    shown = json.loads(await command(proxy.settings, "show", "--json"))
    assert f"~{rows[-1].tokens_original:,}" in await command(proxy.settings, "show") and shown["growth"]


async def test_a_weekly_budget_begins_on_monday_and_is_a_gauge_after_a_restart(start_proxy, provider):
    async def gauges():
        async with proxy.http.get(f"{proxy.origin}/metrics") as reply:
            samples = [
                s for family in text_string_to_metric_families(await reply.text()) for s in family.samples
            ]
        return {(s.name, *s.labels.values()): s.value for s in samples if s.name.startswith("pleat_budget")}

    clock = Clock("2026-11-30 00:00")
    budgets = {
        "week": {"usd": "0.0001", "period": "week", "per": "tag"},
        "each": {"usd": 5, "per": "end_user"},
    }
    for time, status in (("2026-11-30 00:00", 200), ("2026-12-06 23:59", 429), ("2026-12-07 00:00", 200)):
        clock.set(time)
        proxy = await start_proxy(clock=clock, models=PRICES, budgets=budgets)
        assert (await proxy.chat([user("Hi")], {"x-pleat-tag": "ci"}, user="private")).status == status
        await proxy.stop()
    proxy, cost_usd = await start_proxy(clock=clock, budgets=budgets), float(provider.billed_usd) / 2
    assert await gauges() == {
        ("pleat_budget_spent_usd", "week", "tag", "ci"): cost_usd,
        ("pleat_budget_limit_usd", "week", "tag", "ci"): 0.0001,
        ("pleat_budget_spent_usd", "each", "end_user", ""): 2 * cost_usd,
        ("pleat_budget_limit_usd", "each", "end_user", ""): 5,
    }


async def test_a_failed_call_has_its_model_in_the_metrics(start_proxy, provider):
    provider.keys, proxy = ["another"], await start_proxy()
    await proxy.chat([user("Hi")])
    async with proxy.http.get(f"{proxy.origin}/metrics") as reply:
        (line,) = (
            line for line in (await reply.text()).splitlines() if line.startswith("pleat_errors_total")
        )
    assert 'gen_ai_request_model="gpt-4o"' in line


async def test_a_webhook_gets_the_chosen_events_as_lines_and_can_be_tried(
    start_proxy, aiohttp_server, monkeypatch
):
    async def take(request):
        posts.append(await request.json())
        return web.Response()

    posts, app = [], web.Application()
    app.router.add_post("/hook", take)
    url = str((await aiohttp_server(app)).make_url("/hook"))
    budgets = {"cap": {"usd": "0.001", "per": "tag"}}
    proxy = await start_proxy(
        webhook_url=url, webhook_events="budget_reached", budgets=budgets, threshold=4000, summarizer="none"
    )
    await proxy.chat(agent_run(20), {"x-pleat-tag": "<!channel> @everyone [x](https://example.com)"})
    await eventually(lambda: posts)
    await proxy.stop()
    (post,) = posts
    assert (
        proxy.logged("compaction_done")
        and post["kind"] == "budget_reached"
        and post["content"] == post["text"]
    )
    assert (
        post["text"].startswith("Pleat: The budget cap is used up for the tag")
        and "of $0.0010 is spent" in post["text"]
    )
    assert not [mark for mark in ("<", "@", "[", "://") if mark in post["text"]]

    monkeypatch.setattr(
        "tests.support.processes.without_settings",
        lambda: {"PLEAT_WEBHOOK_URL": url, "XDG_CONFIG_HOME": "/dev/null"},
    )
    flags = ("--upstream", proxy.settings.upstream)
    assert "not tried" in await command(proxy.settings, "check", *flags) and len(posts) == 1
    assert "took a post" in await command(proxy.settings, "check", "--webhook", *flags)
    assert posts[1]["text"] == "Pleat: This webhook works."


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
async def test_with_the_threshold_off_no_request_changes_and_no_text_is_stored(start_proxy, provider, api):
    async def quoting(request, received):
        if received.tokens > 5000:
            return web.json_response(
                {"error": {"message": "context_length_exceeded at 'marmalade'"}}, status=400
            )
        return None

    run, provider.intercept = coding_run(30), quoting
    proxy = await start_proxy(threshold="off", titles=False, context_window=3000, add_cache_markers=True)
    provider.script, client = run.script, await proxy.client(api, stream=True, model="claude-sonnet-4-5")
    sent = [
        (await client.send(history, run.tools, headers={"x-pleat-compact": "force"})).sent
        for history in run.histories()
    ]
    bare = json.dumps({"model": "gpt-4o", "stream": True, "messages": [user("Hi")]}).encode()
    await proxy.post(bare)
    await proxy.stop()
    assert [received.raw for received in provider.received] == [*sent, bare]
    assert {row.outcome for row in proxy.rows()} == {"ok", "error"} and proxy.rows()[-1].cost_nanos
    stored = bytes_in(proxy.settings.data_dir)
    assert b"marmalade" not in stored and run.messages[1].text[:20].encode() not in stored
