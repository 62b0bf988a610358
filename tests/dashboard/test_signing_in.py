"""From `pleat serve` and `pleat dashboard` to a browser that is signed in, with nothing typed."""

import asyncio
import contextlib
import os
import pty
import re
import sys

import pytest
from playwright.async_api import async_playwright, expect

from proxy.simulator import Client, coding_run
from tests.support.browser import chromium_path
from tests.support.proxy import eventually


@pytest.fixture
def pleat(tmp_path, provider):
    """`async with pleat(*words) as (process, shown)`: a command on a terminal, with its log in a file."""

    @contextlib.asynccontextmanager
    async def on_terminal(*words, **variables):
        own = {
            "HOME": str(tmp_path),
            "PLEAT_UPSTREAM": provider.url,
            "PLEAT_DATA_DIR": str(tmp_path / "data"),
        }
        no_desktop = dict.fromkeys(("BROWSER", "DISPLAY", "WAYLAND_DISPLAY"), "")
        terminal, its_end = pty.openpty()
        os.set_blocking(terminal, False)
        output = bytearray()

        def shown():
            with contextlib.suppress(OSError):
                output.extend(os.read(terminal, 2**16))
            return output.decode()

        with (tmp_path / "log").open("ab") as log:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "proxy", *words),
                env=os.environ | own | no_desktop | {"PLEAT_LOG_LEVEL": "debug"} | variables,
                stdout=its_end,
                stderr=log,
            )
        try:
            yield process, shown
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.terminate()
            await process.wait()
            os.close(terminal)
            os.close(its_end)

    return on_terminal


@pytest.fixture
async def profile(tmp_path):
    """`async with profile(name) as page`: Chromium, started on a profile that lasts."""
    async with async_playwright() as playwright:

        @contextlib.asynccontextmanager
        async def opened(name):
            launch, faults = playwright.chromium.launch_persistent_context, []
            async with await launch(tmp_path / name, executable_path=chromium_path()) as context:
                context.pages[0].on("pageerror", lambda fault: faults.append(fault))
                yield context.pages[0]
            assert faults == []

        yield opened


async def address_in(shown):
    return (await eventually(lambda: re.search(r"(http://\S+)/pleat/#token=(\S+)\s", shown()), 60)).group(
        0, 1, 2
    )


async def finished(pleat, *words, **variables):
    async with pleat(*words, **variables) as (process, shown):
        return await process.wait(), shown().strip()


async def open_checkpoint(page):
    await page.locator("#conversations a").click()
    await page.locator(".checkpoint summary").first.click()


async def test_the_printed_address_signs_one_profile_in_for_good(pleat, profile, tmp_path):
    run, sent = coding_run(turns=30, seed=1), []
    history = list(run.histories())[-1]
    words = history[1].text[:20]
    async with pleat("serve", "--port", "0", "--threshold", "6000", "--workers", "2") as (_, shown):
        address, origin, token = await address_in(shown)
        async with Client(f"{origin}/v1", model="gpt-4o") as client:
            await client.send(history, run.tools, headers={"x-pleat-compact": "force"})
        async with profile("mine") as page:
            page.on("request", lambda request: sent.append(request.url + request.headers.get("referer", "")))
            await page.goto(address.strip())
            await expect(page.locator("#conversations")).to_contain_text(words)
            assert page.url == f"{origin}/pleat/#/"
            await open_checkpoint(page)
            await expect(page.locator("pre.exact")).to_be_visible()
            assert await page.context.cookies() == []
    async with pleat("serve", "--port", origin.rpartition(":")[2]) as (_, shown):
        await address_in(shown)
        async with profile("theirs") as page:
            await page.goto(f"{origin}/pleat/")
            await expect(page.locator("[data-figure=calls]")).to_have_text("1")
            await expect(page.get_by_text("pleat dashboard")).to_be_visible()
            await expect(page.get_by_role("button", name="Stop all calls")).to_be_disabled()
            assert words not in await page.content()
            await open_checkpoint(page)
            await expect(page.locator("#checkpoints")).to_contain_text("Sign in to read")
            assert words not in await page.content()
        async with profile("mine") as page:
            await page.goto(f"{origin}/pleat/#token=a-forged-link")
            await expect(page.locator("#conversations")).to_contain_text(words)
            await expect(page.locator("#signed-out")).to_be_hidden()
            await page.get_by_role("button", name="Sign out").click()
            await expect(page.locator("#signed-out")).to_be_visible()
            assert words not in await page.content()
    log = (tmp_path / "log").read_text()
    assert "gpt-4o" in log and token not in log
    assert sent and token not in str(sent)


@pytest.mark.parametrize("variables", [{}, {"PLEAT_ADMIN_TOKEN": 'wörds & "marks" +#%'}])
async def test_the_command_opens_a_browser_with_no_token_in_its_arguments(
    pleat, profile, tmp_path, variables
):
    browser = tmp_path / "browser"
    browser.write_text('#!/bin/sh\nprintf %s "$*" > "$HOME/arguments"\n')
    browser.chmod(0o700)
    async with pleat("serve", "--port", "0", **variables) as (_, shown):
        address, origin, token = await address_in(shown)
        assert await finished(pleat, "dashboard", **variables) == (0, address.strip())
        variables = variables | {"BROWSER": str(browser)}
        assert await finished(pleat, "dashboard", "--print", **variables) == (0, address.strip())
        status, said = await finished(pleat, "dashboard", **variables)
        assert status == 0 and origin in said and token not in said
        redirect = tmp_path / "data" / "sign-in.html"
        assert (tmp_path / "arguments").read_text() == redirect.as_uri()
        assert redirect.stat().st_mode & 0o777 == 0o600
        async with profile("mine") as page:
            await page.goto(redirect.as_uri(), wait_until="commit")
            await expect(page.get_by_role("button", name="Sign out")).to_be_visible()
            assert page.url == f"{origin}/pleat/#/"


async def test_piped_output_has_no_token_and_a_dead_server_is_not_found(spawn_proxy, pleat, tmp_path):
    process, origin = await spawn_proxy()
    greeting = (await process.stdout.readuntil(b"`pleat dashboard`")).decode()
    token = (tmp_path / "data" / "admin-token").read_text().strip()
    assert await finished(pleat, "dashboard") == (0, f"{origin}/pleat/#token={token}")
    process.kill()
    assert token not in greeting + (await process.communicate())[0].decode()
    assert await finished(pleat, "dashboard") == (1, "")
    log = (tmp_path / "log").read_text()
    assert "No Pleat is running" in log and token not in log


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"admin_token": "a long token"}, "has another token"),
        ({"host": "0.0.0.0"}, "until admin_token is set"),
    ],
)
async def test_the_command_says_why_it_cannot_sign_in(start_proxy, pleat, tmp_path, settings, advice):
    await start_proxy(**settings)
    assert await finished(pleat, "dashboard") == (1, "")
    assert advice in (tmp_path / "log").read_text()
