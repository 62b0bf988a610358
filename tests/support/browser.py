"""Headless Chromium, and a proxy for it to visit."""

import json
import os
import shutil
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import pytest
import pytest_asyncio
from click.testing import CliRunner
from playwright.async_api import async_playwright, expect

from proxy.cli import main, output
from proxy.ledger.money import dollars, marked_cost
from proxy.server import serving
from proxy.settings import Settings
from proxy.simulator import Client, Simulator

TOKEN = "made-up-admin-token"
_SETTINGS = {"port": 0, "admin_token": TOKEN, "download_vocabulary": False, "discover_window": False}
expect.set_options(timeout=20_000)


@dataclass
class Pleat:
    data_dir: Path
    provider: Simulator
    origin: str = ""
    seconds_ago: float = 0
    """How far the proxy's clock is behind."""

    def run(self, *arguments):
        result = CliRunner().invoke(
            main, [*arguments, "--data-dir", str(self.data_dir)], catch_exceptions=False
        )
        assert result.exit_code == 0, result.output
        if "--json" in arguments or "--request" in arguments:
            return json.loads(result.stdout, parse_float=Decimal, parse_int=Decimal)
        return result.stdout

    async def call(self, history, tools=(), model="gpt-4o", **labels):
        async with Client(f"{self.origin}/v1", model=model) as client:
            return await client.send(history, tools, headers={f"x-pleat-{k}": v for k, v in labels.items()})


@asynccontextmanager
async def running(data_dir, **given):
    async with Simulator() as provider:
        pleat = Pleat(data_dir, provider)
        settings = Settings(upstream=provider.url, data_dir=data_dir, **_SETTINGS | given)
        async with serving(settings, lambda: time.time() - pleat.seconds_ago) as pleat.origin:
            yield pleat


def chromium_path():
    found = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed")
    return found


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    found = chromium_path()
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=found) as opened,
    ):
        yield opened


@pytest_asyncio.fixture(loop_scope="module")
async def page(browser):
    """It fails the test on a script error, a breach of the policy, or a request to another host."""
    opened = await browser.new_page(
        viewport={"width": 1280, "height": 900}, locale="en-US", timezone_id="Asia/Tokyo"
    )
    faults = []

    def note_error(line):
        if line.type == "error" and "Failed to load resource" not in line.text:
            faults.append(line.text)

    opened.on("pageerror", faults.append)
    opened.on("console", note_error)
    opened.on("request", lambda sent: sent.url.startswith("http://127.0.0.1:") or faults.append(sent.url))
    yield opened
    assert await opened.evaluate("window.ran") is None
    assert await opened.locator("main img").count() == 0
    await opened.close()
    assert faults == []


async def visit(page, pleat, fragment=""):
    await page.add_init_script(f"localStorage.setItem('pleat-token', '{TOKEN}')")
    await page.goto(f"{pleat.origin}/pleat/{fragment}")


async def expect_figures(page, totals):
    for figure, text in {
        "cost": marked_cost(totals),
        "saved": dollars(totals["saved_usd"], totals["cost_usd"]),
        "cache": output.percent(float(totals["cache_hit_rate"])),
        "calls": str(totals["calls"]),
        "errors": str(totals["errors"]),
    }.items():
        await expect(page.locator(f"[data-figure={figure}]")).to_have_text(text)
