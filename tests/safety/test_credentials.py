"""A credential goes only where its owner meant, and a key that Pleat holds reaches no colleague's objects."""

import itertools
import json

import pytest
from aiohttp import web

from proxy.simulator import Simulator
from tests.support.histories import user

MESSAGES = {"model": "claude-sonnet-4-6", "max_tokens": 10, "messages": [user("Hi")]}
GEMINI = {"contents": [{"role": "user", "parts": [{"text": "Hi"}]}]}
GEMINI_PATH = "/v1beta/models/gemini-2.5-pro:generateContent"
LOGIN = {"authorization": "Bearer opaque", "anthropic-beta": "oauth-2025-04-20"}
FOREIGN = [
    ("anthropic_upstream", "/v1/messages", MESSAGES, {"authorization": "Bearer sk-ant-oat01-made-up"}),
    ("anthropic_upstream", "/v1/messages", MESSAGES, LOGIN),
    ("anthropic_upstream", "/v1/messages", MESSAGES, {"x-api-key": "sk-ant-api03-made-up"}),
    ("anthropic_upstream", "/v1/chat/completions", MESSAGES, {"authorization": "Bearer sk-ant-api03-x"}),
    ("anthropic_upstream", "/v1/messages/count_tokens", MESSAGES, LOGIN),
    ("anthropic_upstream", "/api/event_logging/batch", {}, LOGIN),
    ("gemini_upstream", GEMINI_PATH, GEMINI, {"x-goog-api-key": "AIza-made-up"}),
    ("gemini_upstream", f"{GEMINI_PATH}?key=AIza-made-up", GEMINI, {}),
    ("bedrock_upstream", "/model/anthropic.claude/converse", {}, {"authorization": "Bearer ABSK-made-up"}),
]
KEYS = {"ada": "key-of-ada", "bob": "key-of-bob"}


@pytest.mark.parametrize(("setting", "path", "body", "headers"), FOREIGN)
async def test_a_vendors_credential_goes_only_to_an_upstream_that_is_set_for_it(
    start_proxy, provider, setting, path, body, headers
):
    refused = await (await start_proxy()).post(body, path, headers)
    assert refused.status == 400 and setting.encode() in refused.data and not provider.received
    await (await start_proxy(**{setting: provider.origin})).post(body, path, headers)
    assert len(provider.received) == 1


async def test_openais_key_does_not_go_to_anthropics_upstream(start_proxy):
    async with Simulator() as anthropic:
        proxy = await start_proxy(anthropic_upstream=anthropic.origin)
        refused = await proxy.post(MESSAGES, "/v1/messages", {"authorization": "Bearer sk-proj-made-up"})
    assert refused.status == 400 and b"Set upstream" in refused.data and not anthropic.received


@pytest.mark.parametrize("key", ["dummy", "sk-ant-dummy", "ollama"])
async def test_a_dummy_key_reaches_a_local_server(start_proxy, key):
    assert (await (await start_proxy()).post(MESSAGES, "/v1/messages", {"x-api-key": key})).status == 200


@pytest.fixture
async def team(start_proxy, provider, monkeypatch):
    """`await team(**settings)` gives `await ask(member, "METHOD /path", body)`, for a status and a reply."""
    numbers = itertools.count(1)

    async def objects(request, received):
        if received.api:
            return None
        made = {"id": f"object-{next(numbers)}"} if request.method == "POST" else {}
        results = {"output_file_id": "file-results"} if "/batches/" in request.path else {}
        return web.json_response(made | results)

    async def start(**settings):
        proxy = await start_proxy(upstream_key_env="TEAM_KEY", client_keys=KEYS, **settings)

        async def ask(member, route, body=None):
            method, path = route.split()
            headers = {"authorization": f"Bearer {KEYS[member]}", "content-type": "application/json"}
            data = json.dumps(body) if isinstance(body, dict) else body
            async with proxy.http.request(method, proxy.url + path, data=data, headers=headers) as reply:
                return reply.status, await reply.json()

        return ask

    monkeypatch.setenv("TEAM_KEY", "the-organisations-key")
    provider.intercept = objects
    return start


@pytest.mark.parametrize("collection", ["files", "responses", "conversations", "batches", "vector_stores"])
async def test_a_held_key_reaches_only_the_objects_that_the_caller_made(team, provider, collection):
    ask = await team()
    _, made = await ask("ada", f"POST /{collection}", {"model": "gpt-5", "input": "Hi"})
    routes = [f"{method} /{collection}/{made['id']}" for method in ("GET", "DELETE")]
    routes.append(f"GET /{collection}/{made['id']}/content")
    for route in routes:
        status, refusal = await ask("bob", route)
        assert status == 403 and "open_routes" in refusal["error"]["message"]
    assert len(provider.received) == 1
    replica = await team()
    assert [(await replica("ada", route))[0] for route in routes] == [200] * 3


async def test_a_batchs_results_belong_to_whoever_made_it(team):
    ask = await team()
    _, batch = await ask("ada", "POST /batches", {})
    await ask("ada", f"GET /batches/{batch['id']}")
    assert [(await ask(member, "GET /files/file-results/content"))[0] for member in KEYS] == [200, 403]


async def test_a_call_cannot_refer_to_a_colleagues_object(team):
    ask, call = await team(), {"model": "gpt-5", "input": "Hi"}
    response, file = [(await ask("ada", f"POST /{kind}", call))[1]["id"] for kind in ("responses", "files")]
    attached = [user([{"type": "input_file", "file_id": file}])]
    bodies = [
        call | {"previous_response_id": response},
        call | {"conversation": {"id": file}},
        call | {"input": attached},
        call | {"tools": [{"type": "file_search", "vector_store_ids": ["vs_shared", file]}]},
        json.dumps(call | {"input": attached}).replace("file_id", "file\\u005fid"),
    ]
    for body in bodies:
        assert [(await ask(member, "POST /responses", body))[0] == 403 for member in KEYS] == [False, True]
    assert (await ask("bob", "POST /batches", {"input_file_id": file}))[0] == 403
    shared = call | {"tools": [{"type": "file_search", "vector_store_ids": ["vs_shared"]}]}
    assert (await ask("bob", "POST /responses", shared))[0] == 200


async def test_other_routes_are_refused_until_a_setting_opens_them(team):
    closed = ["GET /files", "POST /fine_tuning/jobs", "GET /organization/users", "DELETE /models/ft:mine"]
    usual = ["GET /models", "POST /embeddings", "POST /audio/speech", "POST /images/generations"]
    ask = await team()
    assert [(await ask("ada", route))[0] for route in closed + usual] == [403] * 4 + [200] * 4
    ask = await team(open_routes=["GET /files", "* /fine_tuning/*"])
    assert [(await ask("ada", route))[0] for route in closed] == [200, 200, 403, 403]


async def test_a_clients_own_key_reaches_every_route(start_proxy, provider):
    proxy = await start_proxy()
    await proxy.http.delete(f"{proxy.url}/files/file-1", headers={"authorization": "Bearer mine"})
    assert [(asked.method, asked.path) for asked in provider.received] == [("DELETE", "/v1/files/file-1")]


async def test_a_held_key_is_not_lent_to_a_body_that_pleat_cannot_decode(start_proxy, provider, monkeypatch):
    monkeypatch.setenv("HELD", "held-key")
    proxy = await start_proxy(upstream_key_env="HELD", client_keys={"ada": "made-up-key"})
    response = await proxy.post(b"\x01packed", "/v1/responses", {"content-encoding": "lz4"})
    assert response.status == 415 and not provider.received
