"""A key is sent in every way that a key can be sent, and is then looked for everywhere."""

import base64
import json

import pytest
from aiohttp import web

from proxy.dashboard.answers import ROUTES
from proxy.simulator import APIS, Simulator, coding_run
from proxy.upstream import failures
from proxy.wire.headers import ACCOUNT, CREDENTIAL_PARAMETERS, CREDENTIALS
from tests.support.histories import agent_run, user

MARK = "canary7f3a9"
KEY = f"sk-{MARK}-0123456789abcdef"
ADMIN = {"authorization": f"Bearer {KEY}-admin"}
BASIC = base64.b64encode(f"user:{KEY}".encode()).decode()
HEADERS = dict.fromkeys((*CREDENTIALS, *ACCOUNT, "x-pleat-key", "x-amz-security-token", "helicone-auth"), KEY)
HEADERS |= {"authorization": f"Bearer {KEY}", "proxy-authorization": f"Basic {BASIC}"}
QUERY = "?" + "&".join(f"{name}={KEY}" for name in (*CREDENTIAL_PARAMETERS, "subscription-key"))
MCP = {"type": "mcp", "server_label": "docs", "authorization": KEY, "headers": {"X-Token": KEY}}
IN_BODY = {
    "api_key": KEY,
    "aws_secret_access_key": KEY,
    "extra_headers": {"X-Token": KEY},
    "mcp_servers": [{"type": "url", "name": "docs", "authorization_token": KEY}],
}
MALFORMED = [
    f"POST /v1/responses HTTP/1.1\r\nAuthorization: Bearer {KEY}\x00\r\n\r\n",
    f"POST /v1/responses HTTP/1.1\r\nAuthorization Bearer {KEY}\r\n\r\n",
    f"POST /v1/responses HTTP/1.1\r\nAuthorization: Bearer\n{KEY}\r\n\r\n",
    f"POST /v1/responses HTTP/1.1\r\nAuthorization: Bearer {KEY}{'x' * 300_000}\r\n\r\n",
    f"POST /v1/responses HTTP/1.1\r\nContent-Length: {KEY}\r\n\r\n",
    f"POST /v1/responses?key={KEY} HTTP/9\r\n\r\n",
    f"POST /v1/../x?key={KEY} HTTP/1.0\r\nx-pleat-key: {KEY}\r\n\r\n",
    f"POST http://user:{KEY}@localhost/v1/responses HTTP/1.0\r\nx-pleat-key: {KEY}\r\n\r\n",
    f"POST /v1/responses HTTP/1.0\r\nAuthorization: Bearer {KEY}\xff\xfe\r\n\r\n",
    f"POST /v1/responses HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n{KEY}\r\n",
    f"{KEY}\r\n\r\n",
]


async def ordinary_calls(proxy):
    for api in APIS:
        client, run = await proxy.client(api, key=KEY, stream=api != "responses"), coding_run(9)
        for history in run.histories():
            body = client.body(history, run.tools) | IN_BODY
            body["tools"] += [MCP] if api == "responses" else []
            assert (await client.post(body, suffix=QUERY, headers=HEADERS)).status == 200
    settings = {"type": "additional_tools", "role": "developer", "tools": [MCP]}
    await proxy.post({"model": "gpt-4o", "input": [settings, user("Hi")]}, "/v1/responses", HEADERS)


async def calls_that_the_provider_fails(proxy, provider):
    """Its errors quote the key, as OpenAI's do. The summaries fail in the same ways."""
    error = json.dumps({"type": "error", "error": {"message": f"Bad key {KEY}", "code": KEY, "type": KEY}})
    answers = [(status, "application/json", error) for status in (200, 400, 401, 403)]
    answers += [(200, "text/event-stream", f"data: {error}\n\n"), (404, "text/html", f"<p>{KEY}")]
    for number, (status, kind, text) in enumerate(answers):

        async def fail(request, received, status=status, kind=kind, text=text):
            return web.Response(
                status=status, content_type=kind, text=text, reason=KEY, headers={"x-key": KEY}
            )

        provider.intercept = fail
        body = {"model": f"unlisted-{number}", "messages": agent_run(9, task=f"Task {number}")}
        await proxy.post(body, f"/v1/chat/completions{QUERY}", HEADERS)
        await proxy.post(body, f"/v1/embeddings{QUERY}", HEADERS)


async def pleats_own_errors(proxy, provider, send_raw):
    async def garble(request, received):
        request.transport.write(f"HTTP/1.1 {KEY}\r\n\r\n".encode())
        request.transport.close()
        return web.Response()

    provider.intercept, hello = garble, {"model": "gpt-4o", "messages": [user("Hi")]}
    paths = (
        "/v1/chat/completions",
        "/v1/embeddings",
        "/u/none/v1/responses",
        "/pleat/api/scores",
        "/metrics",
    )
    refusals = [await proxy.post(hello, path + QUERY, HEADERS) for path in paths]
    refusals += [await proxy.post(hello, headers={"authorization": f"Bearer {KEY}-wrong"})]
    refusals += [await proxy.post(f'{{"api_key": "{KEY}'.encode(), headers=HEADERS)]
    assert all(response.status >= 400 for response in refusals)
    shown = [str(response.headers).encode() + response.data for response in refusals]
    return shown + [await send_raw(proxy.origin, text.encode("latin-1"), b"}}") for text in MALFORMED]


async def everything_served(proxy):
    queries = ["/healthz", "/metrics", *(f"/pleat/api/{name}" for name in ROUTES)]
    for name in {row.conversation for row in proxy.rows()} - {""}:
        queries += [f"/pleat/api/conversation?name={name}", f"/pleat/api/calls?conversation={name}"]
    queries += [f"/pleat/api/checkpoint?id={found.id}" for found in proxy.checkpoints()]
    pages = []
    for query in queries:
        async with proxy.http.get(proxy.origin + query, headers=ADMIN) as response:
            assert response.status == 200 or query in ("/pleat/api/conversation", "/pleat/api/checkpoint"), (
                query
            )
            pages.append(await response.read())
    return pages


@pytest.mark.parametrize("holds_keys", [False, True])
async def test_the_canary_is_found_nowhere(start_proxy, provider, send_raw, monkeypatch, capfd, holds_keys):
    monkeypatch.setenv("HELD_KEY", f"{KEY}-held")
    monkeypatch.setattr(failures, "BACKOFF_SECONDS", (0,))
    held = {"client_keys": {"ada": KEY}, "upstream_key_env": "HELD_KEY"} if holds_keys else {}
    provider.strict = False
    async with Simulator() as webhook:
        proxy = await start_proxy(
            upstream=f"{provider.url}?code={KEY}",
            admin_token=f"{KEY}-admin",
            webhook_url=f"{webhook.origin}/{KEY}",
            log_level="debug",
            transcripts=True,
            handoff_on_critical=True,
            discover_window=True,
            context_window=3500,
            budgets={"each": {"usd": "0.001", "per": "caller", "action": "log"}},
            faults=True,
            **held,
        )
        await ordinary_calls(proxy)
        await calls_that_the_provider_fails(proxy, provider)
        places = {"errors": await pleats_own_errors(proxy, provider, send_raw)}
        places["the API"] = await everything_served(proxy)
        await proxy.stop()
    folder = proxy.settings.data_dir
    places["the webhook"] = [seen.raw for seen in webhook.received]
    places["the log"] = [text.encode() for text in (proxy.log.getvalue(), *capfd.readouterr())]
    for pattern in ("pleat.db", "transcripts/*.jsonl", "handoffs/*", "**/*"):
        places[pattern] = [path.read_bytes() for path in folder.glob(pattern) if path.is_file()]
    for name, found in places.items():
        assert any(found), f"{name} is empty, so looking there shows nothing"
        assert not [data for data in found if MARK.encode() in data or BASIC.encode() in data], name
    assert all(MARK in seen.credential for seen in provider.calls[:20] + provider.summaries)


async def test_the_databases_password_is_in_no_log_or_file(start_proxy, postgres):
    url = postgres.new_database().replace("pleat@", f"pleat:{KEY}@")
    proxy = await start_proxy(database=url)
    with pytest.importorskip("psycopg").connect(url, autocommit=True) as connection:
        connection.execute("DROP TABLE calls")
    await proxy.chat([user("Hi")])
    await proxy.stop()
    files = list(proxy.settings.data_dir.glob("*/*"))
    assert files
    assert proxy.logged("the database is unavailable")
    assert MARK not in proxy.log.getvalue() + "".join(f"{path}{path.read_text()}" for path in files)
