"""Browsers, AWS signatures and SOCKS proxies."""

from aiohttp import web

from tests.support.histories import user

PREFLIGHT = {"origin": "http://localhost:3000", "access-control-request-method": "POST"}


async def test_a_preflight_is_relayed_without_any_key(start_proxy, provider, monkeypatch):
    async def allow(request, received):
        return web.Response(status=204, headers={"access-control-allow-origin": "*"})

    provider.intercept = allow
    monkeypatch.setenv("HELD_KEY", "held")
    proxy = await start_proxy(client_keys={"ci": "made-up-key"}, upstream_key_env="HELD_KEY")
    url = f"{proxy.url}/chat/completions"
    async with proxy.http.options(url, headers=PREFLIGHT) as reply:
        assert (reply.status, reply.headers["access-control-allow-origin"]) == (204, "*")
    for method, headers, body in [
        ("OPTIONS", {}, None),
        ("POST", PREFLIGHT, b"{}"),
        ("OPTIONS", PREFLIGHT, b"{}"),
    ]:
        async with proxy.http.request(method, url, headers=headers, data=body) as reply:
            assert reply.status == 401
    assert [received.credential for received in provider.received] == [""]


async def test_a_signed_request_is_told_what_does_work(start_proxy, provider):
    proxy = await start_proxy()
    signed = {"authorization": "AWS4-HMAC-SHA256 Credential=MADEUP/20261226/us-east-1/bedrock/aws4_request"}
    for path in ("/v1/chat/completions", "/v1/other"):
        reply = await proxy.post({"model": "m", "messages": [user("Hello.")]}, path, signed)
        assert reply.status == 400 and b"AWS_BEARER_TOKEN_BEDROCK" in reply.data
    assert not provider.received and not proxy.rows()


async def test_a_socks_proxy_is_named_and_not_gone_round(start_proxy, provider, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", f"socks5://me:secret@127.0.0.1:{provider.port}")
    proxy = await start_proxy(upstream=provider.url.replace("http:", "https:"))
    reply = await proxy.chat([user("Hello.")])
    assert reply.status == 502 and b"SOCKS" in reply.data and b"secret" not in reply.data
