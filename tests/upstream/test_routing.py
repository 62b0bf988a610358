"""Where a request goes, and whose credential goes with it."""

import asyncio
import json
import shutil
import ssl
import subprocess

import pytest
from aiohttp import web

from proxy.errors import UserError
from proxy.settings import Settings
from proxy.simulator import Simulator
from proxy.upstream.routing import Router, parse_route
from tests.support.histories import agent_run, user

HELLO = {"model": "gpt-4o", "messages": [user("Hi")]}
AZURE = "/openai/deployments/prod/chat/completions"


@pytest.mark.parametrize(
    ("settings", "path", "url", "api"),
    [
        ({}, "/v1/chat/completions", "https://api.openai.com/v1/chat/completions", "chat"),
        ({}, "/v1/messages", "https://api.anthropic.com/v1/messages", "messages"),
        ({}, "/v1/threads/t/messages", "https://api.openai.com/v1/threads/t/messages", None),
        ({"upstream": "http://a/v1"}, "/v1/messages", "http://a/v1/messages", "messages"),
        ({"upstream": "http://a/v1", "anthropic_upstream": "http://b/x/"}, "/v1/messages", "http://b/x/v1/messages", "messages"),
        ({"anthropic_upstream": "http://b/v1"}, "/messages/count_tokens", "http://b/v1/messages/count_tokens", "messages"),
        ({"upstream": "http://a/v1beta/openai/"}, "/v1/chat/completions", "http://a/v1beta/openai/chat/completions", "chat"),
        ({"upstream": "http://a/v1"}, "/chat/completions", "http://a/v1/chat/completions", "chat"),
        ({"upstream": "http://a/v1"}, "/t/x/v1/v1//responses", "http://a/v1/responses", "responses"),
        ({"upstream": "http://a/v1"}, "/tokenize", "http://a/tokenize", None),
        ({"upstream": "http://a/openai/v1"}, AZURE, f"http://a{AZURE}", "chat"),
        ({"upstream": "http://a"}, "/openai/v1/responses", "http://a/openai/v1/responses", "responses"),
        ({"upstream": "http://a/openai/deployments/d?api-version=1"}, "/v1/chat/completions", "http://a/openai/deployments/d/chat/completions?api-version=1", "chat"),
    ],
)  # fmt: skip
def test_urls(settings, path, url, api):
    route = parse_route(path)
    upstream, _ = Router(Settings(**settings), {}).choose(route, "m", {})
    assert (upstream.url(route.path, below_base=route.below_base), route.wire and route.wire.name) == (
        url,
        api,
    )


@pytest.fixture
async def other():
    async with Simulator() as simulator:
        yield simulator


async def test_a_model_pattern_routes_without_the_clients_credential(start_proxy, provider, other):
    local = {"url": other.url, "serves": "qwen*", "context_window": "5k"}
    local["models"] = {"*": {"input_usd_per_mtok": 0, "output_usd_per_mtok": 0}}
    proxy = await start_proxy(upstreams={"local": local})
    await proxy.post({"model": "Qwen3", "messages": agent_run(20)}, "/v1/chat/completions?key=secret&v=1")
    await proxy.post({"model": "qwen-embed", "input": "x"}, "/v1/embeddings")
    assert other.summaries and len(other.received) > 2 and not provider.received
    assert {call.credential for call in other.received} == {""} and other.calls[0].query == "v=1"
    assert {(row.upstream, row.cost_nanos) for row in proxy.rows()} == {("local", 0)}


async def test_a_url_prefix_routes_with_it_and_tags(start_proxy, other):
    proxy = await start_proxy(upstreams={"second": {"url": other.url}})
    await proxy.post(HELLO, "/t/night%20run/u/second/v1/chat/completions")
    assert (other.calls[0].credential, proxy.rows()[0].tag) == ("made-up-key", "night run")
    unknown = await proxy.post(HELLO, "/u/third/v1/chat/completions")
    assert unknown.status == 404 and b"second" in unknown.data


async def test_a_held_key_takes_the_clients_place(start_proxy, other, monkeypatch):
    upstreams = {
        "azure": {"url": other.url, "serves": ["prod"], "key_env": "AZURE_KEY", "key_header": "api-key"}
    }
    with pytest.raises(UserError, match="AZURE_KEY"):
        await start_proxy(upstreams=upstreams)
    monkeypatch.setenv("AZURE_KEY", "held")
    proxy = await start_proxy(upstreams=upstreams, client_keys={"ci": "made-up-key"})
    await proxy.post({"messages": [user("Hi")]}, f"{AZURE}?api-version=2024-10-21")
    (call,) = other.received
    assert (call.path, call.query, call.headers["api-key"]) == (AZURE, "api-version=2024-10-21", "held")
    assert "authorization" not in call.headers
    assert (proxy.rows()[0].request_model, proxy.rows()[0].caller) == ("prod", "ci")


async def test_an_anthropic_clients_other_routes_go_to_its_upstream(start_proxy, provider, other):
    proxy = await start_proxy(anthropic_upstream=other.origin)
    await proxy.http.get(f"{proxy.url}/models", headers={"x-api-key": "k", "anthropic-version": "2023-06-01"})
    assert ([call.path for call in other.received], provider.received) == (["/v1/models"], [])


async def test_an_upstream_that_is_pleat_itself_is_an_error(start_proxy, unused_tcp_port):
    with pytest.raises(UserError, match="Pleat's own address"):
        await start_proxy(port=unused_tcp_port, upstream=f"http://localhost:{unused_tcp_port}/v1")
    second = await start_proxy(upstream=f"http://127.0.0.1:{unused_tcp_port}/v1")
    first = await start_proxy(port=unused_tcp_port, upstream=second.url)
    response = await first.post(HELLO)
    assert response.status == 508 and b"Pleat itself" in response.data


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
async def test_https_proxy_and_a_ca_bundle(start_proxy, aiohttp_server, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(certificate, key)

    async def answer(request):
        return web.json_response({"secure": request.secure})

    (app := web.Application()).router.add_post("/v1/chat/completions", answer)
    server, tunnels = await aiohttp_server(app, ssl=context), []

    async def pipe(reader, writer):
        while data := await reader.read(2**16):
            writer.write(data)
        writer.close()

    async def tunnel(reader, writer):
        tunnels.append((await reader.readuntil(b"\r\n\r\n")).split()[:2])
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", server.port)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer), return_exceptions=True)

    url = f"https://127.0.0.1:{server.port}/v1"
    distrusting = await (await start_proxy(upstream=url)).post(HELLO)
    assert distrusting.status == 502 and b"ca_bundle" in distrusting.data
    async with await asyncio.start_server(tunnel, "127.0.0.1") as forward_proxy:
        monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{forward_proxy.sockets[0].getsockname()[1]}")
        proxy = await start_proxy(upstream=url, ca_bundle=certificate)
        assert json.loads((await proxy.post(HELLO)).data) == {"secure": True}
        await proxy.stop()
    assert tunnels == [[b"CONNECT", f"127.0.0.1:{server.port}".encode()]]


async def test_a_request_without_history_is_routed_by_its_model_and_no_gateway_key_follows(
    start_proxy, provider, other
):
    proxy = await start_proxy(upstreams={"local": {"url": other.url, "serves": "qwen*"}})
    keys = {
        "ocp-apim-subscription-key": "secret",
        "cf-aig-authorization": "secret",
        "x-portkey-api-key": "secret",
    }
    await proxy.post({"model": "qwen3", "prompt": {"id": "stored"}}, "/v1/responses", keys)
    assert not provider.received and "secret" not in other.received[0].headers.values()
