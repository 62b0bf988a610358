"""Both pages in headless Chromium, on a ledger that is filled through the real proxy."""

import json
from dataclasses import replace
from urllib.parse import urlencode

import pytest
import pytest_asyncio
from aiohttp import web
from playwright.async_api import expect

from proxy.history.message import Message, Role
from proxy.ledger.money import marked_cost
from proxy.simulator import Client, coding_run
from tests.support.browser import TOKEN, expect_figures, running, visit

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.xdist_group("browser")]

SETTINGS = {
    "context_window": 12_000,
    "transcripts": True,
    "budgets": {"small": {"usd": 0.01, "per": "tag", "only": "<*", "action": "log"}},
}
NAME, TAG, MODEL, WORDS = (
    f'<img src=x onerror="window.ran=1"></td>{what}' for what in ("/name?#", "tag", "model", "words")
)
HELLO = [Message(Role.USER, ("Hello",))]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def pleat(browser, tmp_path_factory):
    """A long run with markup in its name, tag and task; a call with no price; and one that fails."""

    async def fail(request, received):
        return web.json_response({"error": {"message": "Down."}}, status=500)

    async with running(tmp_path_factory.mktemp("pleat"), **SETTINGS) as served:
        run = coding_run(turns=30, seed=1)
        run.messages[1] = Message(Role.USER, (f"Fix the tests. {WORDS}",))
        run.messages[:] = [replace(m, parts=(WORDS,)) if m.calls else m for m in run.messages]
        served.provider.script = run.script
        for history in run.histories():
            assert (await served.call(history, run.tools, conversation=NAME, tag=TAG)).status == 200
        assert (await served.call(HELLO, model=MODEL, conversation="unpriced")).status == 200
        served.provider.intercept = fail
        assert (await served.call(HELLO, conversation="failing")).status == 500
        served.provider.intercept = None
        yield served


async def test_the_overview_agrees_with_the_report(page, pleat):
    report = pleat.run("report", "--json", "--by", "model", "--by", "tag", "--by", "conversation")
    assert (report["totals"]["errors"], report["totals"]["unpriced_calls"]) == (1, 1)
    await visit(page, pleat)
    await expect_figures(page, report["totals"])
    for rows, by in {
        "#model li": "model",
        "#tag li": "tag",
        "#conversations tbody tr": "conversation",
    }.items():
        await expect(page.locator(rows)).to_contain_text([row[by] or "(none)" for row in report[f"by_{by}"]])
        await expect(page.locator(f"{rows} b")).to_have_text([marked_cost(row) for row in report[f"by_{by}"]])
    await expect(page.locator("#model")).to_contain_text(MODEL)
    await expect(page.locator("#figures")).to_contain_text("leaves out 1 call with no known price")
    await expect(page.locator("#alerts")).to_contain_text(f"“small” is used up by {TAG}")

    await page.get_by_text("Dates", exact=True).click()
    await page.get_by_label("To", exact=True).fill("2020-01-01")
    await page.get_by_role("button", name="Show", exact=True).click()
    await expect(page.locator("[data-figure=calls]")).to_have_text("0")


async def test_a_conversation_agrees_with_show_and_works_by_keyboard(page, pleat):
    shown = pleat.run("show", NAME, "--json")
    text = pleat.run("show", NAME, "--json", "--checkpoint", "1")["text"]
    await visit(page, pleat)
    await page.locator("#conversations a").first.press("Enter")
    await expect(page.locator("h1")).to_have_text(shown["title"])
    await expect(page.locator("#title")).to_contain_text(NAME)
    await expect_figures(page, shown["totals"])

    chart = page.get_by_role("group", name="Tokens of each call")
    await expect(chart.locator("path.pin")).to_have_count(len(shown["checkpoints"]))
    await chart.press("ArrowLeft")
    before_last = [call for call in shown["calls"] if call["purpose"] == "client"][-2]
    sizes = [f"{before_last[name]:,}" for name in ("tokens_original", "tokens_forwarded", "window_tokens")]
    await expect(chart.locator(".readout b")).to_have_text(sizes)

    await page.locator(".checkpoint summary").first.press("Enter")
    assert await page.locator("pre.exact").text_content() == text
    assert WORDS in text


async def test_a_transcript_gives_the_messages_and_the_request_back(pleat):
    sent = [received.raw for received in pleat.provider.calls]
    request = pleat.run("export", "--request", NAME)
    messages = pleat.run("show", NAME, "--json")["messages"]
    assert WORDS in messages[1]["preview"]
    assert len(messages) == len(request["messages"]) + 1  # and the last reply
    early = json.loads(sent[2])["messages"]
    assert request["messages"][: len(early)] == early


async def test_both_pages_fit_a_phone(page, pleat):
    await page.set_viewport_size({"width": 360, "height": 700})
    for fragment, ready in [
        ("", "#conversations a"),
        (f"#/conversation?{urlencode({'name': NAME})}", "#calls td"),
    ]:
        await visit(page, pleat, fragment)
        await expect(page.locator(ready).first).to_be_visible()
        await expect(page.locator("html")).to_have_js_property("scrollWidth", 360)


async def test_a_new_user_unlocks_the_page_connects_an_agent_and_sees_it_live(page, tmp_path):
    async with running(tmp_path, **SETTINGS) as fresh:
        await page.goto(f"{fresh.origin}/pleat/")
        for token, answer in [
            ("wröng", "not accepted"),
            (TOKEN, f"export OPENAI_BASE_URL={fresh.origin}/v1"),
        ]:
            await page.get_by_label("admin token").fill(token)
            await page.keyboard.press("Enter")
            await expect(page.locator("main")).to_contain_text(answer)
        await fresh.call(HELLO, conversation="first")
        await expect(page.locator("[data-figure=calls]")).to_have_text("1", timeout=20_000)
        await page.locator("#conversations a").click()
        await expect(page.locator("#calls tbody tr")).to_have_count(1)
        await fresh.call(HELLO, conversation="first")
        await expect(page.locator("#calls tbody tr")).to_have_count(2, timeout=20_000)
    await page.get_by_role("link", name="Overview").click()
    await expect(page.locator("#trouble")).to_contain_text("does not answer")


async def test_an_unfolding_and_a_changed_credential_are_shown(page, tmp_path):
    run = coding_run(turns=30, seed=1)
    history = list(run.histories())[-1]
    asking = [*history, Message(Role.ASSISTANT, ("Done.",)), Message(Role.USER, ("pleat:unfold 2",))]
    async with running(tmp_path, **SETTINGS) as fresh:
        for messages in (history, asking):
            await fresh.call(messages, run.tools, conversation="long")
        await visit(page, fresh, "#/conversation?name=long")
        await expect(page.locator("#forgetting")).to_have_text("Signs of forgetting: 1 unfolding")
        await expect(page.locator(".checkpoint summary").last).to_contain_text("Unfoldedasked for")
        await page.locator("#checkpoints").get_by_text("1 unfolding").click()
        await page.locator(".checkpoint summary").last.click()
        await expect(page.locator(".recalled li")).to_have_text(["turn 2 · asked for"])

        async with Client(f"{fresh.origin}/v1", model="gpt-4o") as client:
            await client.send(asking, run.tools, headers={"authorization": "Bearer rotated"})
        await visit(page, fresh)
        await expect(page.locator("main")).to_contain_text("set caller_identity", timeout=20_000)
