"""Situations in which a page could say something untrue, in a real browser."""

import asyncio
import re
import sqlite3
from contextlib import closing

import pytest
from playwright.async_api import expect

from proxy.compaction import Prefix
from proxy.history.message import Message, Role
from proxy.settings import Settings
from proxy.simulator import ScriptedReply, coding_run
from proxy.store import open_store
from tests.support import ledger
from tests.support.browser import running, visit

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.xdist_group("browser")]

HELLO = [Message(Role.USER, ("Hello there",))]
DAY = 86_400
ROWS = "#conversations tbody tr"


def dialogue(turns, opening):
    lines = [opening, *(f"{opening} line {n}" for n in range(2 * turns - 2))]
    return [Message((Role.USER, Role.ASSISTANT)[at % 2], (line,)) for at, line in enumerate(lines)]


def store_of(pleat):
    return open_store(Settings(data_dir=pleat.data_dir))


async def test_refusals_are_listed_with_their_caller_and_budget(page, tmp_path):
    async with running(
        tmp_path, budgets={"pocket-money": {"usd": "0.000001"}}, caller_identity="ann"
    ) as pleat:
        assert [(await pleat.call(HELLO)).status for _ in range(6)] == [200, *[429] * 5]
        await visit(page, pleat)
        await page.get_by_role("link", name="List them").click()
        listed = re.compile(r"refused · budget.*\d\d:\d\d:\d\d.*caller ann.*'pocket-money'")
        await expect(page.locator("#failures li")).to_have_text([listed] * 5)


async def test_a_ledger_that_cannot_be_written_is_not_live(page, tmp_path):
    async with running(tmp_path) as pleat:
        await pleat.call(HELLO)
        await visit(page, pleat)
        await expect(page.locator("[data-figure=calls]")).to_have_text("1")
        with closing(sqlite3.connect(tmp_path / "pleat.db", timeout=20)) as other:
            other.execute("BEGIN IMMEDIATE")
            assert (await pleat.call(HELLO)).status == 200
            await expect(page.locator("#status")).to_have_text("Behind")
            await expect(page.locator("#trouble")).to_contain_text("wait to be counted")
        await expect(page.locator("[data-figure=calls]")).to_have_text("2")
        await expect(page.locator("#status")).to_have_text("Live")


async def test_a_budget_shows_its_state_under_any_filter(page, tmp_path):
    async with running(tmp_path, budgets={"nightly": {"usd": "0.000001", "per": "tag"}}) as pleat:
        await pleat.call(HELLO, tag="ci")
        await pleat.call(HELLO, model="gpt-4.1")
        await visit(page, pleat, "#/?model=gpt-4.1")
        await expect(page.locator("#alerts")).to_contain_text("“nightly” is used up by ci")
        await expect(page.locator("#budgets .budget")).to_have_text([re.compile(r"ci.*\d+%")])


async def test_a_row_has_the_labels_of_its_period_and_is_found_by_them(page, tmp_path):
    async with running(tmp_path) as pleat:
        pleat.seconds_ago = 8 * DAY
        await pleat.call(dialogue(1, "Plan"), model="claude-sonnet-4-5", conversation="plan", tag="earlier")
        pleat.seconds_ago = 0
        await pleat.call(dialogue(2, "Plan"), model="claude-haiku-4-5", conversation="plan", tag="later")
        await pleat.call(HELLO)
        await visit(page, pleat, "#/?since=10d&until=7d")
        await expect(page.locator(ROWS)).to_have_text([re.compile(r"^(?!.*just now).*earlier.*sonnet")])
        await page.goto(f"{pleat.origin}/pleat/#/")
        for words in ("later", "haiku", "plan HAIKU"):
            await page.get_by_label("Search").fill("nothing like it")
            await expect(page.locator(ROWS)).to_have_count(0)
            await page.get_by_label("Search").fill(words)
            await expect(page.locator(ROWS)).to_have_text([re.compile(r"later.*haiku.*just now")])


async def test_turns_that_share_a_number_each_have_a_bar(page, tmp_path):
    async with running(tmp_path) as pleat:
        for step, (turns, opening) in enumerate(
            [(1, "Go"), (2, "Go"), (3, "Go"), (1, "Summary"), (2, "Summary"), (2, "Slid")]
        ):
            pleat.seconds_ago = 60 - step
            await pleat.call(dialogue(turns, opening), conversation="long")
        await visit(page, pleat, "#/conversation?name=long")
        await expect(page.locator("[data-figure=calls]")).to_have_text("6")
        chart, titles = page.locator("section", has=page.get_by_role("heading", name="Cost of each turn")), []
        await chart.locator("[tabindex]").first.focus()
        for key in ("Home", *["ArrowRight"] * 5):
            await page.keyboard.press(key)
            titles.append(re.search(r"Turn (\d+):", await chart.inner_text())[1])
        assert titles == list("123122")


async def test_a_double_click_stops_and_stops_and_resumes_are_events(page, tmp_path):
    async with running(tmp_path) as pleat:
        await pleat.call(HELLO, conversation="run")
        await visit(page, pleat, "#/conversation?name=run")
        box = await page.get_by_role("button", name="Stop").bounding_box()
        await page.mouse.move(box["x"] + box["width"] - 10, box["y"] + 10)
        for count in (1, 2):
            await page.mouse.down(click_count=count)
            await page.mouse.up(click_count=count)
            await expect(page.get_by_role("button", name="Resume")).to_be_visible()
        await expect(page.locator("#events li")).to_have_text([re.compile("Stopped.*The conversation run")])
        assert (await pleat.call(HELLO, conversation="run")).status == 429
        await page.get_by_role("button", name="Resume").click()
        await expect(page.locator("#events li")).to_have_text([re.compile("Resumed"), re.compile("Stopped")])


async def test_compactions_name_their_thread_and_come_before_many_unfoldings(page, tmp_path):
    async with running(tmp_path) as pleat:
        calls = [
            ledger.call(thread=thread, turn=1, tokens_original=900) for thread in ("main", "subagent scout")
        ]
        unfolded = {
            "method": "recall",
            "recalled": [{"source": "a.py", "trigger": "request"}],
            "call_id": calls[0].id,
        }
        records = [
            ledger.checkpoint(id=f"u{n}", prefix=Prefix("r", f"u{n}", n), **unfolded) for n in range(118)
        ]
        records += [
            ledger.checkpoint(id=call.id, call_id=call.id, at_ms=ledger.NOON_MS + 1) for call in calls
        ]
        with store_of(pleat) as store:
            store.write([*calls, *records])
        await visit(page, pleat, "#/conversation?name=alpha")
        shown = page.locator("#checkpoints .checkpoint:visible")
        await expect(shown).to_have_text([re.compile("119.*Main"), re.compile("120.*Sub-agent scout")])
        await page.get_by_text("118 unfoldings").click()
        await expect(shown).to_have_count(120)
        assert (await page.locator("#checkpoints").bounding_box())["height"] < 700


async def test_the_original_of_a_compacted_call_is_marked_as_an_estimate(page, tmp_path):
    async with running(tmp_path, threshold=3000, summarizer="none") as pleat:
        run = coding_run(10)
        pleat.provider.script = run.script
        for history in run.histories():
            await pleat.call(history, run.tools)
        await visit(page, pleat, "#/conversation?name=last")
        originals = page.locator("#calls td[data-heading=Original]")
        await expect(originals).to_have_count(10)
        await expect(originals.first).to_have_text(re.compile(r"^~[\d,]+$"))
        await expect(originals.last).to_have_text(re.compile(r"^[\d,]+$"))
        await expect(page.get_by_text("Original, estimated")).to_be_visible()


async def test_repriced_rows_are_fetched_anew(page, tmp_path):
    async with running(tmp_path) as pleat:
        await pleat.call(HELLO, model="my-own")
        await visit(page, pleat, "#/conversation?name=last")
        await expect(page.locator("#calls td[data-heading=Cost]")).to_have_text("unknown")
        (prices := tmp_path / "prices.toml").write_text(
            "[models.my-own]\ninput_usd_per_mtok = 5\noutput_usd_per_mtok = 5"
        )
        await asyncio.to_thread(pleat.run, "prices", "--reprice", "--config", str(prices))
        await expect(page.locator("#calls td[data-heading=Cost]")).to_have_text(re.compile(r"\$0\.0"))
        await expect(page.get_by_text("This model has no known price")).to_have_count(0)


async def test_old_figures_do_not_stand_under_a_new_period(page, tmp_path):
    async with running(tmp_path) as pleat:
        await pleat.call(HELLO)
        await visit(page, pleat)
        await expect(page.locator("[data-figure=calls]")).to_have_text("1")
        stalled = []
        await page.route("**/api/overview*", lambda route: stalled.append(route))
        await page.get_by_role("link", name="7 days").click()
        await expect(page.locator(".stack", has=page.locator("#figures"))).to_have_css("opacity", "0")
        await expect(page.locator("#status")).to_have_text("Loading")
        for route in stalled:
            await route.abort()


async def test_resuming_everything_says_what_it_will_lift(page, tmp_path):
    async with running(tmp_path) as pleat:
        await pleat.call(HELLO, conversation="run")
        for words in (("--all",), ("--tag", "elsewhere")):
            await asyncio.to_thread(pleat.run, "stop", *words)
        await visit(page, pleat, "#/conversation?name=run")
        await page.get_by_role("button", name="Resume everything").click()
        await expect(page.locator("dialog li")).to_have_text(["All calls", "The tag elsewhere"])
        with store_of(pleat) as store:
            assert len(store.stops()) == 2
            await page.get_by_role("button", name="Lift them").click()
            await expect(page.locator("#alerts")).to_be_empty()
            assert store.stops() == []


async def test_the_welcome_page_has_steps_for_agents_that_ignore_the_variables(page, tmp_path):
    async with running(tmp_path) as pleat:
        await visit(page, pleat)
        for step in ("pleat connect claude    # or codex, opencode, pi", f"-b {pleat.origin}/v1"):
            await expect(page.locator("#welcome")).to_contain_text(step)


async def test_two_names_of_one_billed_model_can_be_had_as_one(page, tmp_path):
    async with running(tmp_path) as pleat:
        billed = {"response_model": "gpt-4o-2024-08-06"}
        with store_of(pleat) as store:
            store.write(
                [ledger.call(request_model=name, **billed) for name in ("gpt-4o", "gpt-4o-2024-08-06")]
            )
        await visit(page, pleat, "#/?since=all")
        await expect(page.locator("#model li")).to_have_count(2)
        await page.get_by_role("link", name="Billed").click()
        await expect(page.locator("#model li")).to_have_text([re.compile("gpt-4o-2024-08-06.*2 calls")])


async def test_an_end_user_is_a_grouping_a_filter_and_can_be_stopped(page, tmp_path):
    async with running(tmp_path) as pleat:
        pleat.provider.script = lambda _: ScriptedReply("Hi")
        names = ("<img src=x onerror=window.ran=1>", "bo")
        for name in names:
            await pleat.call(HELLO, **{"end-user": name})
        await visit(page, pleat)
        await page.locator("#end_user").get_by_role("link", name=names[0]).click()
        await expect(page.locator("[data-figure=calls]")).to_have_text("1")
        await expect(page.get_by_label("Filter by end user")).to_have_value(names[0])
        await page.get_by_role("button", name="Stop this end user").click()
        await page.locator("dialog").get_by_role("button", name="Stop").click()
        await expect(page.locator("#events li")).to_have_text([re.compile("Stopped")])
        assert [(await pleat.call(HELLO, **{"end-user": name})).status for name in names] == [429, 200]
