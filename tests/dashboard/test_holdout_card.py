"""The hold-out's card in headless Chromium."""

import time

import pytest
from playwright.async_api import expect

from proxy.history.message import Message, Role
from proxy.settings import Settings
from proxy.store import DAY_MS, open_store
from tests.reports.test_holdout import conversation
from tests.support.browser import running, visit

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.xdist_group("browser")]


async def test_the_card_follows_the_period_and_agrees_with_the_report(page, tmp_path):
    asked = []
    page.on("request", lambda sent: asked.append(sent.url))
    async with running(tmp_path) as pleat:
        await pleat.call([Message(Role.USER, ("Hello",))])
        await visit(page, pleat)
        await expect(page.locator("[data-figure=calls]")).to_have_text("1")
        await expect(page.locator("#holdout")).to_be_hidden()
        assert not [url for url in asked if "api/holdout" in url]

        now_ms = time.time_ns() // 10**6
        with open_store(Settings(data_dir=tmp_path)) as store:
            for n in range(14):
                at_ms = now_ms - (3 * DAY_MS if n > 1 else 1000)
                store.write(conversation(f"held-{n}", "held_out", 10**9 + n * 10**7, at_ms))
                store.write(conversation(f"usual-{n}", "compacted", 6 * 10**8 + n * 10**7, at_ms))
        await expect(page.locator("#holdout")).to_contain_text(
            "Too early to tell. 2 held-out and 2 compacted"
        )
        await expect(page.locator("#holdout table")).to_have_count(0)

        await page.get_by_role("link", name="Compare over all time").click()
        report = pleat.run("report", "--json")["holdout"]
        assert report["verdict"] == "lower"
        await expect(page.locator("#holdout .verdict")).to_have_text(report["headline"])
        cells = [text for one in report["measures"] for text in one["words"].values()]
        await expect(page.locator("#holdout td")).to_have_text(cells)
        await expect(page.locator("#holdout b.good")).to_have_count(2)
        await page.set_viewport_size({"width": 360, "height": 800})
        await expect(page.locator("html")).to_have_js_property("scrollWidth", 360)

        await visit(page, pleat, "#/?since=all&tag=other")
        await expect(page.locator("#holdout")).to_be_hidden()
        await visit(page, pleat, "#/conversation?name=held-3")
        await expect(page.locator("#title")).to_contain_text("held out of compaction")
