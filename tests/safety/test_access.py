"""Who gets in, and where a request can be sent."""

import json

import pytest
from aiohttp import web
from yarl import URL

from proxy.dashboard.answers import ROUTES
from proxy.errors import UserError
from proxy.simulator import Simulator
from tests.support.histories import agent_run, compactions, play, user

TOKEN = "the-admin-token"
KEYS = {"ada": "adas-own-key", "ben": "bens-own-key"}
HELLO = {"model": "gpt-4o", "messages": [user("Hello")]}
DATA_PATHS = ["/metrics", *(f"/pleat/api/{name}" for name in ROUTES)]
RESPELLED = [
    "/%6detrics",
    "/pleat/%61pi/report",
    "/pleat/static/../api/report",
    "/pleat/static/..%2fapi/report",
]
RESPELLED += ["/pleat//api/report", "//pleat/api/report", "/t/x/pleat/api/report", "/pleat/api/report/"]


async def status_of(proxy, path, headers=None, method="GET"):
    async with proxy.http.request(
        method, URL(proxy.origin + path, encoded=True), headers=headers
    ) as response:
        return response.status


def bearer(token):
    return {"authorization": f"Bearer {token}"}


async def test_beyond_loopback_nothing_is_shown_without_a_token(start_proxy):
    proxy = await start_proxy(host="0.0.0.0")
    for path in ["/pleat/", *DATA_PATHS]:
        assert await status_of(proxy, path, bearer("") | {"host": "localhost"}) == 403, path
    assert await status_of(proxy, "/pleat/api/scores", method="POST") == 403
    assert await status_of(proxy, "/healthz") == (await proxy.post(HELLO)).status == 200


@pytest.mark.parametrize("host", ["0.0.0.0", "127.0.0.1"])
async def test_a_token_that_is_set_is_needed_from_everywhere(start_proxy, host):
    proxy = await start_proxy(host=host, admin_token=TOKEN, client_keys=KEYS)
    for path in DATA_PATHS:
        for headers in ({}, bearer(TOKEN[:-1]), bearer(TOKEN + "x"), bearer(KEYS["ada"])):
            assert await status_of(proxy, path, headers) == 401, path
        assert await status_of(proxy, f"{path}?access_token={TOKEN}") == 401
    for path in RESPELLED:
        assert await status_of(proxy, path) in (401, 404), path
    assert await status_of(proxy, "/pleat/api/scores", method="POST") == 401
    relayed = {"host": "pleat.example", "origin": "https://pleat.example", "x-forwarded-for": "192.0.2.1"}
    for path in ("/metrics", "/pleat/api/report"):
        assert await status_of(proxy, path, bearer(TOKEN) | relayed) == 200
    assert await status_of(proxy, "/pleat/") == await status_of(proxy, "/pleat/static/app.js") == 200
    assert (await proxy.post(HELLO, headers=bearer(TOKEN))).status == 401


async def test_on_loopback_neither_a_web_page_nor_a_reverse_proxy_gets_in(start_proxy):
    proxy = await start_proxy()
    foreign = [{"host": host} for host in ("page.example", "localhost.example", "127.0.0.1.example", "[")]
    foreign += [{"origin": origin} for origin in ("https://page.example", "null", "http://127.0.0.1:1")]
    for headers in [*foreign, {"x-forwarded-for": "192.0.2.1"}, {"forwarded": "for=192.0.2.1"}]:
        for method, path in (
            ("GET", "/metrics"),
            ("GET", "/pleat/api/report"),
            ("POST", "/pleat/api/scores"),
        ):
            assert await status_of(proxy, path, headers, method) == 403, headers
    for headers in ({}, {"origin": proxy.origin}, {"host": "localhost:8787"}, {"host": "[::1]:8787"}):
        assert await status_of(proxy, "/pleat/api/report", headers) == 200


async def test_a_providers_key_is_not_held_without_client_keys(start_proxy, monkeypatch):
    monkeypatch.setenv("HELD_KEY", "the-providers-key")
    with pytest.raises(UserError, match="client_keys"):
        await start_proxy(upstream_key_env="HELD_KEY")


@pytest.mark.parametrize("holds_key", [True, False])
async def test_client_keys_name_the_caller_and_are_never_forwarded(
    start_proxy, provider, monkeypatch, holds_key
):
    monkeypatch.setenv("HELD_KEY", "the-providers-key")
    proxy = await start_proxy(
        client_keys=KEYS, upstream_key_env="HELD_KEY" if holds_key else None, threshold=3000
    )
    for headers in ({}, bearer(""), bearer(KEYS["ada"][:-1]), {"x-pleat-key": "ada"}):
        assert (await proxy.post(HELLO, headers=headers)).status == 401
    assert await status_of(proxy, "/v1/models") == 401
    assert not provider.received

    ways = [{name: KEYS["ada"]} for name in ("x-pleat-key", "x-api-key", "api-key", "x-goog-api-key")]
    for headers in [bearer(KEYS["ada"]), *ways]:
        assert (await proxy.post(HELLO, f"/v1/chat/completions?key={KEYS['ada']}", headers)).status == 200
    await status_of(proxy, "/v1/models", bearer(KEYS["ben"]))
    await play(proxy, agent_run(9), headers=bearer(KEYS["ben"]))

    assert provider.summaries
    assert "own-key" not in str([(list(seen.headers.items()), seen.query) for seen in provider.received])
    assert {seen.credential for seen in provider.received} == (
        {"the-providers-key"} if holds_key else {"", "made-up-key"}
    )
    assert {row.caller for row in proxy.rows()} == {"ada", "ben"}


async def test_a_budget_goes_by_the_keys_name(start_proxy):
    proxy = await start_proxy(
        client_keys=KEYS, budgets={"ada": {"usd": "0.000001", "per": "caller", "only": "ada"}}
    )
    statuses = [(await proxy.post(HELLO, headers=bearer(KEYS[name]))).status for name in ["ada", "ben"] * 2]
    assert statuses == [200, 200, 429, 200]


async def test_one_callers_checkpoint_is_not_anothers(start_proxy, provider):
    proxy, history = await start_proxy(client_keys=KEYS, threshold=3000), agent_run(9)
    for key in KEYS.values():
        assert compactions(await play(proxy, history, start=-1, headers=bearer(key)))
    assert len(provider.summaries) == 2


async def test_no_path_or_header_chooses_the_upstream(start_proxy, provider, send_raw):
    async with Simulator() as other:
        proxy, there, body = await start_proxy(), f"127.0.0.1:{other.port}", json.dumps(HELLO)
        starts = [
            f"http://{there}",
            f"//{there}",
            f"/@{there}",
            f"/v1//{there}",
            f"/v1/@{there}",
            f"/\\{there}",
        ]
        starts += [f"/u/{there}", f"/u/http:%2F%2F{there}", f"/t/x@{there}", f"/t/x/@{there}", f"/%2F{there}"]
        starts += [f"/v1/..//{there}", f"/http://{there}", f"/openai/@{there}", f"@{there}", ""]
        lines = [f"POST {start}/v1/chat/completions" for start in starts] + [f"CONNECT {there}", "OPTIONS *"]
        headers = {
            "host": there,
            "x-forwarded-host": there,
            "forwarded": f"host={there}",
            "connection": "close",
        }
        headers |= dict.fromkeys(("x-pleat-upstream", "x-original-url", "proxy"), other.url)
        rest = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        for line in lines:
            sent = "" if line.startswith("CONNECT") else f"content-length: {len(body)}\r\n"
            request = f"{line} HTTP/1.1\r\n{rest}{sent}\r\n{body if sent else ''}"
            assert (await send_raw(proxy.origin, request.encode()))[9:12] in (b"200", b"400", b"404"), line
        assert not other.received
    assert provider.calls
    assert {seen.headers["host"] for seen in provider.received} == {f"127.0.0.1:{provider.port}"}


@pytest.mark.parametrize("status", [302, 307])
async def test_no_redirect_is_followed(start_proxy, provider, status):
    async with Simulator() as other:

        async def redirect(request, received):
            return web.Response(status=status, headers={"location": other.origin + received.path})

        provider.intercept = redirect
        proxy = await start_proxy(threshold=3000, discover_window=True, webhook_url=f"{provider.origin}/hook")
        for path in ("/v1/chat/completions", "/v1/embeddings"):
            body = {"model": "unlisted", "messages": agent_run(9)}
            async with proxy.http.post(proxy.origin + path, json=body, allow_redirects=False) as response:
                assert (response.status, response.headers["location"]) == (status, other.origin + path)
        await proxy.stop()
        assert {"/hook", "/v1/models"} <= {seen.path for seen in provider.received}
        assert provider.summaries
        assert not other.received
