"""Subscription logins, with made-up tokens."""

from dataclasses import replace
from pathlib import Path

import pytest
from aiohttp import web

from proxy.cli import output
from proxy.ledger.money import marked_cost
from proxy.reports.figures import fields_of
from proxy.simulator import Simulator, coding_run
from proxy.store import Scope
from proxy.wire.logins import CHATGPT

RUN = coding_run(22, seed=1, file_functions=8)
CLAUDE_HEADERS = {"anthropic-beta": "claude-code-20250219,oauth-2025-04-20", "x-app": "cli"}
CHATGPT_HEADERS = {"chatgpt-account-id": "account-1", "originator": "codex_exec", "x-codex-window-id": "1"}


async def play(proxy, api, headers, token):
    """Send a run whose token is refreshed before every call."""
    client, path = await proxy.client(api, stream=True), f"/v1/{api}"
    for number, history in enumerate(RUN.histories()):
        sent = headers | {"authorization": f"Bearer {token}{number}"}
        assert (await proxy.post(client.body(history, RUN.tools), path, sent)).status == 200
        await proxy.summaries_done()


@pytest.mark.parametrize("summarizer", ["same", "claude-haiku-4-5"])
async def test_on_a_claude_login_pleat_compacts_without_a_call_of_its_own(start_proxy, provider, summarizer):
    provider.script = RUN.script
    proxy = await start_proxy(
        threshold=4000, summarizer=summarizer, discover_window=True, anthropic_upstream=provider.origin
    )
    await play(proxy, "messages", CLAUDE_HEADERS, "sk-ant-oat01-")
    assert len(provider.received) == len(provider.calls) == 22
    assert all(CLAUDE_HEADERS.items() <= dict(call.headers).items() for call in provider.calls)
    assert provider.calls[-1].credential == "sk-ant-oat01-21"
    rows = proxy.rows()
    assert {(row.subscription, row.caller, row.conversation) for row in rows} == {
        ("claude", f"login-{Path.home().name}", rows[0].conversation)
    }
    assert 0 < len(proxy.checkpoints()) < sum(bool(row.checkpoint_id) for row in rows)
    totals = fields_of(proxy.read(lambda reader: reader.totals(Scope())))
    assert marked_cost(totals).endswith("*") and "22 calls on a subscription" in output.subscription_note(
        totals
    )


async def test_a_separate_summarizer_gets_nothing_of_the_login(start_proxy, provider):
    provider.script = RUN.script
    async with Simulator() as other:
        upstreams = {"small": {"url": other.url, "serves": ["small"], "forward_credential": True}}
        proxy = await start_proxy(
            threshold=4000, summarizer="small", upstreams=upstreams, anthropic_upstream=provider.origin
        )
        await play(proxy, "messages", CLAUDE_HEADERS, "token-")
    assert other.summaries and not provider.summaries
    assert not any(asked.credential or "x-app" in asked.headers for asked in other.received)
    assert {row.subscription for row in proxy.rows("summary")} == {""}


async def test_on_a_chatgpt_login_summaries_keep_the_backends_rules(start_proxy, provider):
    async def backend(request, received):
        body = received.body
        if body.get("store") is not False or not body.get("stream") or "max_output_tokens" in body:
            return web.json_response({"detail": "Unsupported request"}, status=400)
        return None

    provider.script, provider.intercept = RUN.script, backend
    upstream = f"{provider.origin}/backend-api/codex"
    proxy = await start_proxy(upstream=upstream, threshold=4000, login_identity="me")
    await play(proxy, "responses", CHATGPT_HEADERS, "jwt-")
    assert provider.summaries
    assert {(asked.path, asked.status) for asked in provider.received} == {
        ("/backend-api/codex/responses", 200)
    }
    assert all(CHATGPT_HEADERS.items() <= dict(call.headers).items() for call in provider.calls)
    assert {(row.subscription, row.caller) for row in proxy.rows()} == {("chatgpt", "me")}


async def test_a_chatgpt_login_goes_to_its_own_backend_in_place_of_the_api(
    start_proxy, provider, monkeypatch
):
    monkeypatch.setattr("proxy.server.inbound.OPENAI_URL", provider.url)
    monkeypatch.setattr("proxy.wire.logins.CHATGPT", replace(CHATGPT, base_url=f"{provider.origin}/codex"))
    proxy = await start_proxy(login_identity="me")
    for headers in (CHATGPT_HEADERS, {}):
        await proxy.post({"model": "gpt-5.2", "input": "Hello"}, "/v1/responses", headers)
    assert [call.path for call in provider.calls] == ["/codex/responses", "/v1/responses"]
    on_login, on_key = proxy.rows()
    assert (on_login.caller, on_key.subscription) == ("me", "") and on_key.caller != "me"
