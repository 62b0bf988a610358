"""Everyday jobs in a browser, on 200 conversations whose clients name nothing."""

import asyncio
import re
from contextlib import contextmanager
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import anthropic
import openai
import pytest
import pytest_asyncio
from aiohttp import web
from playwright.async_api import expect

from proxy.history.message import Message, Role
from proxy.ledger.money import marked_cost
from proxy.simulator import Client, ScriptedReply
from tests.support.browser import expect_figures, running, visit

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.xdist_group("browser")]

DAY = 86_400
KEYS = {"ann": "made-up-key-of-ann", "bo": "made-up-key-of-bo"}
BUDGETS = {"each-run": {"usd": 0.05, "per": "conversation"}}
TOPICS = ("invoice", "refund", "coupon", "parcel", "tariff", "receipt", "basket")
LONG_TITLE = "Tidy " + "a_very_long_name_" * 5
ROWS = "#conversations tbody tr"


def text(role, words):
    return Message(role, (words,))


class Agent:
    """One conversation. A tag goes in the URL, and nothing else is said to Pleat."""

    def __init__(self, pleat, task, *, tag="", model="gpt-4o", caller="ann", project="", headers=None):
        self.pleat, self.task, self.headers = pleat, task, headers
        self.client = Client(pleat.origin + (tag and f"/t/{tag}") + "/v1", model=model, key=KEYS[caller])
        system = [text(Role.SYSTEM, f"You are Claude Code.\nWorking directory: {project}")] if project else []
        self.history = [*system, text(Role.USER, task)]

    async def call(self, reply_chars=0):
        reply = f"Step {len(self.history)} of: {self.task}" + " and" * (reply_chars // 4)
        self.pleat.provider.script = lambda _: ScriptedReply(reply)
        async with self.client:
            answer = await self.client.send(self.history, headers=self.headers)
        if answer.status == 200:
            self.history += [text(Role.ASSISTANT, reply), text(Role.USER, "Go on.")]
        self.link = f"#/conversation?name={answer.headers['x-pleat-conversation']}"
        return answer


@contextmanager
def overloaded(provider):
    async def fail(request, received):
        return web.json_response({"error": {"message": "The engine is overloaded."}}, status=503)

    provider.intercept = fail
    yield
    provider.intercept = None


async def fill_the_past(pleat):
    """189 conversations: one that is taken up again, 89 of three days ago, and 99 of the last hours."""
    pleat.seconds_ago = 6 * DAY
    resumed = Agent(pleat, "Plan the migration")
    await resumed.call()
    for n in range(188):
        pleat.seconds_ago = (3 * DAY if n < 89 else 6 * 3600) - 60 * n
        await Agent(
            pleat,
            f"Fix the {TOPICS[n % 7]} bug, number {n}",
            tag=("nightly", "review", "")[n % 3],
            model=("gpt-4o", "gpt-4.1")[n % 2],
            caller=("ann", "bo")[n // 2 % 2],
            project=("/src/shop", "/src/billing", "", "", "")[n % 5],
        ).call(8 * n)
    pleat.seconds_ago = 0
    await resumed.call()
    return resumed


async def fill_the_present(pleat):
    """Eleven more, each with something to find."""
    agents = {f"over {n}": Agent(pleat, f"Write chapter {n}") for n in range(5)}
    for agent in agents.values():
        await agent.call(24_000)
    assert (await agents["over 0"].call()).status == 429
    agents["near"] = Agent(pleat, "Write the preface")
    await agents["near"].call(14_000)

    session = {"x-claude-code-session-id": "5b0e7c1e-6a52-4d0b-9d55-1f7a3c9e2b41"}
    agents["parent"] = Agent(pleat, "Audit the checkout", project="/src/shop", headers=session)
    await agents["parent"].call()
    for helper in ("a1", "a2"):
        headers = session | {"x-claude-code-agent-id": helper}
        await Agent(pleat, f"Look into {helper}", project="/src/shop", headers=headers).call(2000)

    agents["clock"] = clock = Agent(pleat, "Watch the queue")
    clock.history.insert(0, None)
    for minute in range(3):
        clock.history[0] = text(Role.SYSTEM, f"It is 09:0{minute}. " + "Be careful and brief. " * 400)
        await clock.call()

    agents["retried"] = retried = Agent(pleat, "Rename the settings")
    for turn in range(1, 13):
        if turn <= 7:
            with overloaded(pleat.provider):
                await retried.call()
        await retried.call()
    agents["tiny"] = Agent(pleat, "Hi", model="gpt-4.1-nano")
    agents["long"] = Agent(pleat, LONG_TITLE, tag="weekly", model="gpt-4o-mini")
    for name in ("tiny", "long"):
        await agents[name].call()
    return agents


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def pleat(browser, tmp_path_factory):
    async with running(tmp_path_factory.mktemp("pleat"), client_keys=KEYS, budgets=BUDGETS) as served:
        served.agents = {"resumed": await fill_the_past(served)} | await fill_the_present(served)
        report = served.run("report", "--json", "--by", "conversation")
        assert len(report["by_conversation"]) == 200
        yield served


async def expect_report(page, pleat, *flags):
    """The whole page agrees with `pleat report` under these flags."""
    groups = ("conversation", "model", "project", "tag", "caller")
    report = pleat.run("report", "--json", *flags, *(f"--by={by}" for by in groups))
    await expect_figures(page, report["totals"])
    await expect(page.locator(f"{ROWS} a")).to_have_text(
        [row["title"] for row in report["by_conversation"][:8]]
    )
    for by in groups[1:]:
        await expect(page.locator(f"#{by} li a")).to_have_text(
            [row[by] or "(none)" for row in report[f"by_{by}"]]
        )
        await expect(page.locator(f"#{by} li b")).to_have_text(
            [marked_cost(row) for row in report[f"by_{by}"]]
        )
    return report


async def test_search_and_filters_combine_on_the_whole_page_and_live_in_the_address(page, pleat):
    await visit(page, pleat, "#/?since=all")
    await page.get_by_label("Filter by tag").select_option("nightly")
    await page.locator("#model").get_by_role("link", name="gpt-4o", exact=True).click()
    flags = ["--tag", "nightly", "--model", "gpt-4o"]
    assert (await expect_report(page, pleat, *flags))["totals"]["calls"] == 32
    await expect(page.locator("#events")).to_have_text("No events.")
    await expect(page.locator("#budgets")).not_to_contain_text("Write")

    await page.get_by_label("Filter by caller").select_option("ann")
    await page.get_by_label("Filter by project").select_option("/src/shop")
    await page.get_by_role("searchbox").press_sequentially("BUG coupon")
    flags += ["--caller", "ann", "--project", "shop"]
    await expect(page.locator("#conversations")).to_have_text("No conversation matches.")
    await page.get_by_role("searchbox").fill("BUG tariff")
    await expect(page.locator(f"{ROWS} a")).to_have_text(["Fix the tariff bug, number 60"])
    await expect(page.get_by_role("searchbox")).to_be_focused()
    await page.reload()
    await expect_report(page, pleat, *flags, "--search", "tariff")
    await expect(page.get_by_role("searchbox")).to_have_value("BUG tariff")
    await page.go_back()
    await expect(page.get_by_role("searchbox")).to_have_value("")
    await expect_report(page, pleat, *flags)
    await page.get_by_role("button", name="Clear").click()
    await expect_report(page, pleat)


async def test_a_live_conversation_near_its_cap_comes_first_and_the_rest_are_within_reach(page, pleat):
    await visit(page, pleat)
    subjects = page.locator("#budgets .budget")
    await expect(subjects).to_contain_text(["Write the preface", *["Write chapter"] * 3])
    await page.locator("#budgets").get_by_role("button", name="Show more").press("Enter")
    await expect(subjects).to_have_count(29)
    await expect(subjects.nth(4).get_by_role("link")).to_be_focused()


async def test_it_is_never_live_when_stale_and_is_back_within_seconds(page, pleat):
    await page.clock.install()
    await visit(page, pleat)
    status, held = page.get_by_role("status"), asyncio.Queue()
    for stall_ms, ending in [(6000, "continue_"), (66_000, "abort")]:
        await expect(status).to_have_text("Live")
        await page.route("**/api/overview?*", lambda route: held.put_nowait(route), times=1)
        request = await held.get()
        await page.clock.fast_forward(stall_ms)
        await expect(status).to_have_text(re.compile("As of|Offline"))
        async with page.expect_request("**/api/overview?*", timeout=20_000):
            await getattr(request, ending)()
    await expect(status).to_have_text("Live")


async def test_back_returns_to_the_same_row(page, pleat):
    await visit(page, pleat, "#/?since=all")
    for rows in (33, 58):
        await page.locator("#conversations").get_by_role("button", name="Show more").click()
        await expect(page.locator(ROWS)).to_have_count(rows)
    link = page.locator(f"{ROWS} a").nth(50)
    await link.scroll_into_view_if_needed()
    top = (await link.bounding_box())["y"]
    for way_back in (page.go_back, page.get_by_role("link", name="Overview").click):
        await link.click()
        await expect(page.locator("#calls tbody tr")).to_have_count(1)
        await way_back()
        await expect(link).to_be_focused()
        assert (await link.bounding_box())["y"] == pytest.approx(top, abs=1)


async def test_a_refused_call_forwards_nothing_and_names_its_budget(page, pleat):
    await visit(page, pleat, pleat.agents["over 0"].link)
    row = page.locator("#calls tbody tr").first
    await expect(row).to_contain_text("budget 'each-run'")
    await expect(row.locator("[data-heading=Forwarded]")).to_have_text("–")
    assert (
        pleat.run("show", pleat.agents["over 0"].link.split("=")[1], "--json")["calls"][-1][
            "tokens_forwarded"
        ]
        == 0
    )


async def test_a_period_that_fails_to_load_clears_the_old_figures(page, pleat):
    await visit(page, pleat)
    await expect(page.locator("[data-figure=cost]")).to_be_visible()
    await page.route("**/api/overview?since=7d*", lambda route: route.abort())
    await page.get_by_role("link", name="7 days").click()
    await expect(page.locator("#trouble")).to_have_text("Pleat does not answer.")
    await expect(page.locator("[data-figure=cost]")).to_be_hidden()
    await page.get_by_role("link", name="30 days").click()
    await expect(page.locator("[data-figure=cost]")).to_be_visible()


async def test_latest_in_a_past_period_has_only_conversations_with_a_call_in_it(page, pleat):
    await visit(page, pleat, "#/?since=4d&until=2d&order=recent")
    await expect(page.locator(f"{ROWS} a")).to_contain_text([f"number {n}" for n in range(88, 80, -1)])
    await expect(page.locator("#conversations")).not_to_contain_text("Plan the migration")


async def test_times_have_dates_and_each_page_names_its_period_and_zone(page, pleat):
    def day(ago):
        then = datetime.now(ZoneInfo("Asia/Tokyo")) - timedelta(ago)
        return f"{then:%b} {then.day}, "

    await visit(page, pleat, "#/?since=yesterday&until=yesterday")
    await expect(page.locator("#covered")).to_have_text(
        re.compile(f"{day(1)}.*00:00 to {day(0)}.*00:00 · Asia/Tokyo")
    )
    await visit(page, pleat, pleat.agents["resumed"].link)
    await expect(page.locator("#covered")).to_contain_text(
        re.compile(r"All its calls, \w+ \d+, .* · Asia/Tokyo")
    )
    times = await page.locator("#calls [data-heading=Time]").all_text_contents()
    assert len({time.split(",")[0] for time in times}) == 2


CUT_OFF = """() => [...document.querySelectorAll("main *")].filter((each) => {
    const box = each.getBoundingClientRect();
    if (!each.checkVisibility() || each.closest("select")) return false;
    const clips = each instanceof HTMLElement && getComputedStyle(each).overflowX !== "visible";
    return box.left < 0 || box.right > innerWidth || (clips && each.scrollWidth > each.clientWidth + 1);
}).map((each) => each.outerHTML.slice(0, 100))"""


@pytest.mark.parametrize("width", [320, 390])
async def test_on_a_phone_all_is_readable_without_hovering(page, pleat, width):
    await page.set_viewport_size({"width": width, "height": 700})
    await visit(page, pleat, "#/?since=2020-01-01&until=2099-12-31&order=recent&failed=1")
    row = page.locator(ROWS, has_text=LONG_TITLE)
    for shown in (
        row.get_by_text("gpt-4o-mini"),
        row.get_by_text("weekly"),
        row.locator("[data-heading='Last call']"),
    ):
        await expect(shown).to_be_visible()
    heading, dates = [await page.locator(part).bounding_box() for part in ("h1", ".dates")]
    assert dates["y"] >= heading["y"] + heading["height"]
    assert await page.evaluate(CUT_OFF) == []
    for name in ("over 0", "long", "parent"):
        await visit(page, pleat, pleat.agents[name].link)
        await expect(page.locator("h1")).to_have_text(pleat.agents[name].task)
        assert await page.evaluate(CUT_OFF) == []


async def test_the_keyboard_keeps_its_place(page, pleat):
    await visit(page, pleat)
    dates, start = page.locator(".dates summary"), page.get_by_label("From")
    await dates.press("Enter")
    await start.press("Escape")
    await expect(start).to_be_hidden()
    await expect(dates).to_be_focused()
    await dates.press("Enter")
    await start.fill("2020-01-01")
    await page.get_by_role("button", name="Show", exact=True).press("Enter")
    await expect(page.locator("#covered")).to_contain_text("Jan 1, 2020")
    await expect(start).to_be_hidden()
    await expect(dates).to_be_focused()
    await page.locator("#conversations").get_by_role("button", name="Show more").press("Enter")
    await expect(page.locator(f"{ROWS} a").nth(8)).to_be_focused()
    await visit(page, pleat, pleat.agents["retried"].link)
    await page.locator("#calls").get_by_role("button", name="Show more").press("Enter")
    await expect(page.locator("#calls tbody tr").nth(10)).to_be_focused()


async def test_axis_labels_are_whole_and_a_turn_is_drawn_at_its_number(page, pleat):
    await visit(page, pleat, pleat.agents["tiny"].link)
    await expect(page.get_by_role("group", name="Cost of each turn")).to_contain_text("$0.00000")
    assert (
        await page.locator("svg text").evaluate_all("all => Math.min(...all.map((each) => each.getBBox().x))")
        >= 0
    )

    await visit(page, pleat, pleat.agents["retried"].link)
    await expect(page.locator("h1")).to_have_text("Rename the settings")
    chart = page.get_by_role("group", name="Tokens of each call")
    for key in ("Home", "PageDown"):
        await chart.press(key)
    await expect(chart.locator(".readout strong")).to_contain_text("Turn 11,")
    cursor = await chart.locator(".cursor").bounding_box()
    tick = await chart.locator("text[text-anchor=middle]", has_text="11").bounding_box()
    assert cursor["x"] < tick["x"] < cursor["x"] + cursor["width"]


async def test_sub_agents_show_within_their_session_with_their_cost(page, pleat):
    await visit(page, pleat, "#/?q=audit")
    await expect(page.locator(ROWS)).to_contain_text(
        [re.compile(r"shop · claude-code · .* 2 sub-agents for \$0\.01")]
    )
    await page.locator(f"{ROWS} a").click()
    threads = pleat.run("show", pleat.agents["parent"].link.split("=")[1], "--json")["threads"]
    await expect(page.locator("#threads tbody a")).to_have_text(["Main", "Sub-agent a1", "Sub-agent a2"])
    await expect(page.locator("#threads tbody b")).to_have_text([marked_cost(row) for row in threads])
    await page.get_by_role("link", name="Sub-agent a2").click()
    await expect(page.locator("#charted")).to_contain_text("Sub-agent a2")


async def test_an_avoidable_cost_leads_to_the_call_that_missed_the_cache(page, pleat):
    await visit(page, pleat)
    finding = page.locator("#avoidable li", has_text="The system text changes")
    await expect(finding).to_contain_text(re.compile(r"\$0\.00.*near character.*Put a clock"))
    await finding.get_by_role("link").click()
    await expect(page.locator("h1")).to_have_text("Watch the queue")
    await expect(page.locator("#calls tbody tr").first).to_contain_text(
        re.compile(r"Cache miss, \$0\.00\d+: system")
    )


async def test_the_error_count_leads_to_the_failed_calls(page, pleat):
    await visit(page, pleat)
    await page.get_by_role("link", name="List them").click()
    await page.locator("#failures").get_by_role("button", name="Show more").click()
    failures = page.locator("#failures li")
    await expect(failures).to_have_count(8)  # one is a refusal
    advice = pleat.run("errors", "--json")["items"][0]["advice"]
    for part in ("503", "upstream", "The engine is overloaded.", "Rename the settings", advice):
        await expect(failures.first).to_contain_text(part)


async def test_the_buttons_stop_and_resume(page, tmp_path):
    async def until_status(status):
        async with asyncio.timeout(20):
            while (await agent.call()).status != status:
                await asyncio.sleep(0.2)

    async with running(tmp_path) as fresh:
        agent = Agent(fresh, "Keep going", tag="nightly")
        await agent.call()
        await visit(page, fresh, agent.link)
        await page.get_by_role("button", name="Stop").press("Enter")
        await until_status(429)
        await expect(page.locator("#alerts")).to_contain_text("is stopped")
        await expect(page.get_by_role("button", name="Resume")).to_be_focused()
        await page.keyboard.press("Enter")
        await until_status(200)
        for fragment, whom in [("#/?tag=nightly", "this tag"), ("#/", "all calls")]:
            await visit(page, fresh, fragment)
            await page.get_by_role("button", name=f"Stop {whom}").click()
            await page.get_by_role("dialog").get_by_role("button", name="Stop").click()
            await until_status(429)
            await page.get_by_role("button", name=f"Resume {whom}").click()
            await until_status(200)


async def test_plans_show_their_share_and_reset_as_replies_give_them(page, tmp_path):
    resets = datetime.now(ZoneInfo("Asia/Tokyo")) + timedelta(hours=2)
    claude = {"5h-utilization": "0.62", "5h-reset": f"{resets.timestamp():.0f}", "7d-utilization": "0.996"}
    claude = {f"anthropic-ratelimit-unified-{name}": value for name, value in claude.items()}
    codex = {"x-codex-primary-used-percent": "100", "x-codex-primary-window-minutes": "300"}

    async def call(caller, headers):
        async def answer(request, received):
            return web.json_response({"choices": []}, headers=headers)

        fresh.provider.intercept = answer
        await Agent(fresh, "Hello", caller=caller).call()

    async with running(tmp_path, client_keys=KEYS) as fresh:
        await call("ann", {})
        await page.set_viewport_size({"width": 320, "height": 700})
        await visit(page, fresh)
        await expect(page.locator("[data-figure=calls]")).to_have_text("1")
        card, rows = page.get_by_role("heading", name="Plans"), page.locator("#quotas li")
        await expect(card).to_be_hidden()
        await call("ann", claude)
        await expect(card).to_be_visible()
        at = datetime.fromtimestamp(round(resets.timestamp()), resets.tzinfo)
        await expect(rows).to_have_text(
            [
                re.compile(
                    f"Claude · 5 hours62% usedResets {at:%b} {at.day}, .*{at:%H:%M}. As of .*, for ann"
                ),
                re.compile("Claude · 7 days99% usedAs of "),
            ]
        )
        await call("bo", claude | codex)
        await expect(rows).to_have_count(4)
        await expect(rows.first.locator("b.bad")).to_have_text("100%")
        await page.locator("#quotas").get_by_role("button", name="Show more").press("Enter")
        await expect(rows.nth(4)).to_be_focused()
        assert await page.evaluate(CUT_OFF) == []


async def test_a_forgotten_conversation_is_gone_and_not_replaced_by_a_longer_name(page, tmp_path):
    async with running(tmp_path) as fresh:
        for name in ("run-1", "run-10"):
            await fresh.call([text(Role.USER, f"Task of {name}")], conversation=name)
        await visit(page, fresh, "#/conversation?name=run-1")
        await expect(page.locator("h1")).to_have_text("Task of run-1")
        fresh.run("forget", "run-1")
        await expect(page.get_by_role("heading", level=1)).to_have_text("This conversation is gone")
        await page.reload()
        await expect(page.get_by_role("heading", level=1)).to_have_text("This conversation is gone")


@pytest.mark.parametrize("holds_key", [True, False])
async def test_the_first_steps_work_with_client_keys(page, tmp_path, monkeypatch, holds_key):

    for name in ("HELD_KEY", "OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.setenv(name, "made-up-provider-key")
    async with running(
        tmp_path, client_keys=KEYS, upstream_key_env="HELD_KEY" if holds_key else None
    ) as fresh:
        fresh.provider.keys = ["made-up-provider-key"]
        await visit(page, fresh)
        await expect(page.locator("#welcome")).to_contain_text("client_keys")
        steps = "\n".join(await page.locator("#welcome pre").all_text_contents()).replace(
            "YOUR_PLEAT_KEY", KEYS["bo"]
        )
        for name, value in re.findall(r'export (\w+)="?([^"\n]+)', steps):
            monkeypatch.setenv(name, value)
        headers = dict(re.findall(r'default_headers=\{"(.+)": "(.+)"', steps))
        hello = [{"role": "user", "content": "Hello"}]
        async with openai.AsyncOpenAI(default_headers=headers) as one, anthropic.AsyncAnthropic() as other:
            assert all(str(client.base_url).startswith(fresh.origin) for client in (one, other))
            await one.chat.completions.create(model="gpt-4o", messages=hello)
            await other.messages.create(model="claude-sonnet-4-6", max_tokens=10, messages=hello)
        await expect(page.locator("#caller li")).to_contain_text([re.compile("bo.*2 calls")])
