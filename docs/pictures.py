"""Take the dashboard's pictures in docs/images/.

    python docs/pictures.py

Scripted agents call the simulated provider through the real proxy, on a clock that spreads them over a day.
They name no conversation. It needs Chromium and the test dependencies.
"""

import asyncio
import random
import shutil
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple

from playwright.async_api import async_playwright

from proxy.history.message import Message, Role
from proxy.logs import log_errors_only
from proxy.replay.offline import OfflineProxy, offline_proxy
from proxy.settings import Budget, load_settings
from proxy.simulator import Client, Simulator, coding_run

IMAGES = Path(__file__).parent / "images"
HOUR_SECONDS = 3600
KEYS = {name: f"made-up-key-of-{name}" for name in ("ci", "laptop")}
# The words by which each agent makes itself and its folder known.
CLAUDE_CODE = "You are Claude Code.\nWorking directory: {}"
CODEX = "<environment_context>\n<cwd>{}</cwd>\n</environment_context>"


class Run(NamedTuple):
    task: str
    model: str
    project: str
    tag: str
    turns: int
    hours_ago: float
    has_clock: bool = False


RUNS = [
    Run("Move the billing schema to exact amounts", "claude-sonnet-4-6", "/src/billing", "nightly", 150, 21),
    Run("Upgrade Django and get the tests passing", "gpt-5.4", "/src/shop", "nightly", 90, 13),
    Run("Why does the checkout test fail one time in ten?", "claude-sonnet-4-6", "/src/shop", "", 40, 7),
    Run("Triage the open refund tickets", "gpt-5.4", "", "support", 25, 16, has_clock=True),
    Run("Review the change to coupon rounding", "gpt-5.4-mini", "/src/shop", "review", 30, 4),
    Run("Add a CSV import for tariffs", "gpt-5.4", "/src/depot", "", 35, 2.3),
]
PAUSE_SECONDS = (180, 280)


def opening(run: Run, now: float) -> list[Message]:
    task = Message(Role.USER, (run.task,))
    if run.has_clock:
        return [Message(Role.SYSTEM, (f"You are a support agent. It is {time.ctime(now)}.",)), task]
    if run.model.startswith("claude"):
        return [Message(Role.SYSTEM, (CLAUDE_CODE.format(run.project),)), task]
    return [Message(Role.USER, (CODEX.format(run.project),)), task]


class Stage:
    """The simulated provider, and the clock that it shares with the proxy."""

    def __init__(self) -> None:
        self.now = time.time()
        self.provider = Simulator(clock=lambda: self.now, recording=False)

    async def play(self, proxy: OfflineProxy, run: Run, seed: int) -> None:
        script, pauses = coding_run(run.turns, seed), random.Random(seed)
        is_claude = run.model.startswith("claude")
        self.now, self.provider.bills_cache_writes = time.time() - run.hours_ago * HOUR_SECONDS, is_claude
        url, key = proxy.origin + (run.tag and f"/t/{run.tag}") + "/v1", KEYS["ci" if run.tag else "laptop"]
        headers = {"user-agent": "codex_cli_rs/0.60.0"} if run.project and not is_claude else {}
        async with Client(url, "messages" if is_claude else "responses", run.model, key=key) as client:
            for history in script.histories():
                self.now = min(time.time(), self.now + pauses.uniform(*PAUSE_SECONDS))
                self.provider.script = script.script
                answer = await client.send(
                    [*opening(run, self.now), *history[2:]], script.tools, headers=headers
                )
                if answer.error:
                    raise SystemExit(answer.error)
                await proxy.summaries_done()


@asynccontextmanager
async def busy_day() -> AsyncIterator[str]:
    """The address of a dashboard with all the runs."""
    stage = Stage()
    budgets = {"each-run": Budget.model_validate({"usd": 5, "per": "conversation"})}
    async with (
        stage.provider as provider,
        offline_proxy(
            load_settings(environ={}), provider.url, lambda: stage.now, client_keys=KEYS, budgets=budgets
        ) as proxy,
    ):
        for seed, run in enumerate(RUNS):
            await stage.play(proxy, run, seed)
        await asyncio.sleep(1)  # for the last rows
        yield proxy.dashboard_url


async def main() -> None:
    log_errors_only(load_settings(environ={}))
    async with busy_day() as url, async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = await browser.new_page(
            viewport={"width": 1280, "height": 900}, device_scale_factor=1.5, locale="en-US"
        )
        for name, last_part in (("dashboard", "#avoidable"), ("conversation", "#checkpoints")):
            await (page.goto(url) if name == "dashboard" else page.locator("#conversations a").first.click())
            await page.locator("main[data-view=drawn] " + last_part).wait_for()
            await page.wait_for_timeout(500)  # the charts draw once they have a size
            bottom = await page.locator(last_part).evaluate(
                "(part) => part.closest('.card').getBoundingClientRect().bottom"
            )
            await page.screenshot(
                path=IMAGES / f"{name}.png",
                full_page=True,
                clip={"x": 0, "y": 0, "width": 1280, "height": bottom + 14},
            )


if __name__ == "__main__":
    asyncio.run(main())
