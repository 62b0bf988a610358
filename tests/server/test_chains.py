"""Histories that the provider keeps, as the `openai` SDK chains them over HTTP and over a WebSocket."""

import asyncio
import json
import re
from dataclasses import replace
from decimal import Decimal

import aiohttp
import openai
import pytest
from aiohttp import web

from proxy.history.message import ToolCall
from proxy.simulator import ScriptedReply, Simulator, Tariff
from proxy.store.records import Stop
from tests.server.test_forgetting import forget, traces
from tests.support.folders import bytes_in
from tests.support.proxy import KEY, eventually

WINDOW, TASK = 6000, "Check every batch of the marmalade ledger."
TOOLS = [{"type": "function", "name": "bash", "parameters": {"type": "object", "properties": {}}}]
SETTINGS = {
    "context_window": WINDOW,
    "models": {"*": {"input_usd_per_mtok": 2, "output_usd_per_mtok": 10, "cache_read_usd_per_mtok": 0.2}},
}


def next_step(received):
    number = 1 + max(map(int, re.findall(r"finished step (\d+)", received.prompt.text)), default=0)
    call = ToolCall(f"call_{received.number}", "bash", json.dumps({"command": f"check {number}"}))
    return ScriptedReply("", (call,), thinking=f"Batch {number} comes next.")


@pytest.fixture
async def provider():
    prices = Tariff.of("2", "10", cache_read="0.2")
    async with Simulator(script=next_step, prices=prices, window_tokens=WINDOW, keeps_responses=True) as made:
        yield made


class Agent:
    """It sends only what is new, and names the rest: by the previous response, or item by item."""

    def __init__(self, *, by_reference=False, **fields):
        self.fields = {
            "model": "gpt-4o",
            "tools": TOOLS,
            "input": [{"role": "user", "content": TASK}],
        } | fields
        self.by_reference, self.steps = by_reference, 0

    def take(self, response):
        (call,) = (item for item in response["output"] if item["type"] == "function_call")
        self.steps += 1
        assert json.loads(call["arguments"]) == {"command": f"check {self.steps}"}
        lines = "".join(f"record {n} of batch {self.steps} is in order\n" for n in range(60))
        output = f"{lines}finished step {self.steps}"
        result = {"type": "function_call_output", "call_id": call["call_id"], "output": output}
        if self.by_reference:
            named = [{"type": "item_reference", "id": item["id"]} for item in response["output"]]
            self.fields["input"] = [*self.fields["input"], *named, result]
        else:
            self.fields |= {"input": [result], "previous_response_id": response["id"]}

    async def over_http(self, proxy, steps, key="made-up-key"):
        async with openai.AsyncOpenAI(base_url=proxy.url, api_key=key, max_retries=0) as sdk:
            for _ in range(steps):
                raw = await sdk.responses.with_raw_response.create(**self.fields)
                self.take(raw.parse().to_dict())
        return raw.headers["x-pleat-compaction"]

    async def on(self, socket, steps):
        for _ in range(steps):
            self.take((await ask(socket, **self.fields))["response"])


def connect(proxy, **headers):
    return proxy.http.ws_connect(f"{proxy.url}/responses", headers=KEY | headers)


async def ask(socket, **fields):
    """The last frame of the answer."""
    await socket.send_json({"type": "response.create"} | fields)
    return await last_frame(socket)


async def last_frame(socket):
    while (frame := await socket.receive_json(timeout=20))["type"] not in ("response.completed", "error"):
        pass
    return frame


def check_run(proxy, provider):
    rows = proxy.rows("client")
    assert [received.error for received in provider.received if received.error] == []
    assert all(TASK in call.prompt.text for call in provider.calls)
    assert rows[-1].tokens_original > 3 * WINDOW and len({row.conversation for row in rows}) == 1
    assert Decimal(sum(row.cost_nanos for row in proxy.rows())) / 10**9 == provider.billed_usd


def fetches(provider):
    return [received for received in provider.received if received.purpose == "history"]


async def test_only_a_checkpoint_is_sent_whole(start_proxy, provider):
    proxy = await start_proxy(**SETTINGS)
    await Agent().over_http(proxy, 36)
    check_run(proxy, provider)
    rows, sent = proxy.rows("client"), [json.loads(call.raw) for call in provider.calls]
    for before, row, body in zip(rows, rows[1:], sent[1:], strict=False):
        goes_on = row.checkpoint_id == before.checkpoint_id
        assert ("previous_response_id" in body, len(body["input"]) == 1) == (goes_on, goes_on)
    assert not fetches(provider)


@pytest.mark.parametrize("by_reference", [False, True])
async def test_another_process_gets_the_history_from_the_provider(start_proxy, provider, by_reference):
    agent = Agent(by_reference=by_reference)
    for _ in range(3):
        proxy = await start_proxy(**SETTINGS)
        await agent.over_http(proxy, 12)
        await proxy.stop()
    check_run(proxy, provider)
    assert fetches(provider) and {received.credential for received in fetches(provider)} == {"made-up-key"}
    stored = bytes_in(proxy.settings.data_dir)
    assert not [name for _, name in provider.stored.responses if name.encode() in stored]


async def test_a_history_that_cannot_be_had_goes_untouched_and_the_reply_says_why(start_proxy, provider):
    async def no_fetching(request, received):
        return web.json_response({}, status=403) if received.purpose == "history" else None

    agent, provider.intercept = Agent(), no_fetching
    await agent.over_http(first := await start_proxy(**SETTINGS), 2)
    await first.stop()
    sent = dict(agent.fields)
    note = await agent.over_http(await start_proxy(**SETTINGS), 1)
    assert note.startswith("none") and "the provider answered 403" in note
    assert json.loads(provider.calls[-1].raw) == sent


@pytest.mark.parametrize("by_reference", [False, True])
async def test_one_callers_ids_bring_another_nothing(start_proxy, provider, by_reference):
    agent, proxy = Agent(by_reference=by_reference), await start_proxy(**SETTINGS)
    await agent.over_http(proxy, 14)
    seen = len(provider.received)
    with pytest.raises(openai.BadRequestError, match="not found"):
        await agent.over_http(proxy, 1, key="another-key")
    (relayed,) = provider.received[seen:]
    assert json.loads(relayed.raw) == agent.fields


@pytest.mark.parametrize("by_reference", [False, True])
async def test_a_held_key_reaches_no_other_callers_history(start_proxy, provider, monkeypatch, by_reference):
    monkeypatch.setenv("HELD", "held-key")
    keys = {"first": "first-secret", "second": "second-secret"}
    proxy = await start_proxy(upstream_key_env="HELD", client_keys=keys, **SETTINGS)
    await (agent := Agent(by_reference=by_reference)).over_http(proxy, 2, key=keys["first"])
    with pytest.raises(openai.PermissionDeniedError, match="another caller"):
        await agent.over_http(proxy, 1, key=keys["second"])
    assert len(provider.received) == 2


async def test_a_slow_provider_holds_up_one_call_of_a_chain(start_proxy, provider, monkeypatch):
    async def slowly(request, received):
        await asyncio.sleep(60 * (received.purpose == "history"))

    monkeypatch.setattr("proxy.server.chains._FETCH_SECONDS", 0.2)
    agent, provider.intercept = Agent(), slowly
    await agent.over_http(await start_proxy(**SETTINGS), 1)
    assert "slow" in await agent.over_http(await start_proxy(**SETTINGS), 4)
    assert len(fetches(provider)) == 1


async def test_a_chain_keeps_the_end_user_of_its_first_call(start_proxy, provider):
    agent = Agent(user="doomed")
    for _ in range(3):
        proxy = await start_proxy(**SETTINGS)
        for _ in range(12):
            await agent.over_http(proxy, 1)
            agent.fields.pop("user", None)
        await proxy.stop()
    check_run(proxy, provider)
    assert {row.end_user for row in proxy.rows()} == {"doomed"}
    await forget(proxy.settings, "--end-user", "doomed")
    assert (
        traces(proxy.settings) == []
        and b"marmalade" not in (proxy.settings.data_dir / "pleat.db").read_bytes()
    )


@pytest.mark.parametrize("settings", [{"threshold": "off"}, {"cache_bytes": 1}])
async def test_an_unstored_chain_goes_on_as_it_came_where_pleat_has_no_part(start_proxy, provider, settings):
    proxy = await start_proxy(**settings)
    async with connect(proxy) as socket:
        await Agent(store=False).on(socket, 4)
    assert [len(json.loads(call.raw)["input"]) for call in provider.calls] == [1] * 4
    assert "cache_bytes" in settings or len({row.conversation for row in proxy.rows()}) == 1


async def test_the_end_of_a_failed_response_is_not_taken_for_the_next_answer(start_proxy, provider):
    render = provider.render

    async def failing_twice_over(received):
        rendered = await render(received)
        if rendered.status != 400:
            return rendered
        error, response = json.loads(rendered.chunks[0])["error"], {"id": f"resp_failed{received.number}"}
        events = [
            {"type": "response.created", "response": response},
            {"type": "error", "error": error},
            {"type": "response.failed", "response": response | {"error": error}},
        ]
        return replace(rendered, status=200, chunks=[json.dumps(event).encode() for event in events])

    provider.render, provider.script = failing_twice_over, lambda call: ScriptedReply(call.body["user"])
    turns = [{"role": ("user", "assistant")[n % 2], "content": f"Line {n}. " * 90} for n in range(31)]
    proxy = await start_proxy(summarizer="none")
    async with connect(proxy) as socket:
        for name, history in (("first", turns), ("second", "Hi"), ("third", "Hello")):
            answer = await ask(socket, model="gpt-4o", user=name, input=history)
            assert answer["response"]["output"][-1]["content"][0]["text"] == name
    assert len(proxy.rows("attempt")) == 1


async def test_a_stored_conversation_is_never_altered(start_proxy, provider):
    proxy = await start_proxy(threshold=1000)
    turns = [{"role": ("user", "assistant")[n % 2], "content": f"Line {n}. " * 40} for n in range(21)]
    body = json.dumps({"model": "gpt-4o", "conversation": "conv_1", "input": turns}).encode()
    assert (await proxy.post(body, "/v1/responses")).status == 200
    assert [received.raw for received in provider.received] == [body] and proxy.rows()[0].cost_nanos


@pytest.mark.parametrize("store", [True, False])
async def test_a_chain_on_a_socket_is_compacted_and_booked(start_proxy, provider, store):
    proxy = await start_proxy(**SETTINGS)
    async with connect(proxy) as socket:
        await Agent(store=store).on(socket, 36)
    check_run(proxy, provider)


async def test_an_unstored_chain_leaves_no_text_on_disk_and_is_asked_for_again(start_proxy):
    agent, proxy = Agent(store=False), await start_proxy(titles=False, **SETTINGS)
    async with connect(proxy) as socket:
        await agent.on(socket, 3)
    await proxy.stop()
    stored = bytes_in(proxy.settings.data_dir)
    assert b"gpt-4o" in stored and b"marmalade" not in stored and b"is in order" not in stored
    async with connect(await start_proxy(**SETTINGS)) as socket:
        assert (await ask(socket, **agent.fields))["error"]["code"] == "previous_response_not_found"


async def test_a_frame_goes_as_it_came_and_a_warm_up_costs_nothing(start_proxy, provider):
    proxy = await start_proxy(**SETTINGS)
    frame = '{ "type" : "response.create", "generate":false, "model":"gpt-4o", "store":false, "input":[] }'
    async with connect(proxy, **{"openai-beta": "responses_websockets=2026-02-06"}) as socket:
        assert socket._response.headers["x-codex-turn-state"] == "turn-state"
        await socket.send_str(frame)
        await Agent(store=False, previous_response_id=(await last_frame(socket))["response"]["id"]).on(
            socket, 36
        )
    assert provider.received[0].raw == frame.encode()
    assert provider.received[0].headers["openai-beta"] == "responses_websockets=2026-02-06"
    assert not proxy.rows()[0].cost_nanos and proxy.rows("client")[-1].tokens_original > 3 * WINDOW


async def test_calls_in_several_lanes_each_get_their_own_answer(start_proxy):
    proxy = await start_proxy(**SETTINGS)
    async with connect(proxy) as socket:
        for lane in range(1, 5):
            asked = {"model": "gpt-4o", "input": f"finished step {lane}", "stream_id": str(lane)}
            await socket.send_json({"type": "response.create"} | asked)
        answers = [await last_frame(socket) for _ in range(4)]
    commands = {int(each["stream_id"]): each["response"]["output"][-1]["arguments"] for each in answers}
    assert commands == {lane: json.dumps({"command": f"check {lane + 1}"}) for lane in range(1, 5)}
    assert [row.outcome for row in proxy.rows()] == ["ok"] * 4


@pytest.mark.parametrize("kind", ["response.create", "response.steer"])
@pytest.mark.parametrize("cause", ["budget", "stop"])
async def test_a_budget_and_a_stop_refuse_a_frame_on_an_open_socket(start_proxy, provider, cause, kind):
    budgets = {"cap": {"usd": "0.0001", "per": "end_user"}} if cause == "budget" else {}
    agent, proxy = Agent(user="customer-1"), await start_proxy(budgets=budgets, **SETTINGS)
    async with connect(proxy) as socket:
        await agent.on(socket, 1)
        if cause == "stop":
            proxy.services.store.add_stop(Stop("end_user", "customer-1", 1))
            await eventually(lambda: proxy.logged("stopped"))
        refusal = await ask(socket, **agent.fields | {"type": kind})
        assert (refusal["status"], refusal["error"]["code"]) == (429, "insufficient_quota")
        assert cause in refusal["error"]["message"] and len(provider.received) == 1
        await Agent(user="customer-2").on(socket, 1)
    assert [row.outcome for row in proxy.rows()] == ["ok", "refused", "ok"]


@pytest.mark.parametrize(
    ("setting", "limit", "status", "history"),
    [
        ("max_body_bytes", 4000, 413, "x" * 4000),
        ("max_inflight_bytes", 4000, 503, "x" * 4000),
        ("max_messages", 3, 400, [{"role": "user", "content": "Hi"}] * 4),
        ("max_nesting", 8, 400, [{"role": "user", "content": "Hi", "x": json.loads("[" * 9 + "]" * 9)}]),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_a_frame_meets_the_limits_of_a_body(start_proxy, provider, setting, limit, status, history):
    proxy = await start_proxy(**{setting: limit})
    over_http = await proxy.post({"model": "gpt-4o", "input": history}, "/v1/responses")
    async with connect(proxy) as socket:
        refusal = await ask(socket, model="gpt-4o", input=history)
    assert (refusal["status"], over_http.status, provider.received) == (status, status, [])
    assert refusal["error"] == json.loads(over_http.data)["error"] and setting in refusal["error"]["message"]


@pytest.mark.parametrize(("given", "passed"), [(404, 426), (302, 426), (401, 401)])
async def test_an_upstream_without_a_socket_sends_the_client_to_http(start_proxy, provider, given, passed):
    async def refuse(request, received):
        return web.json_response({}, status=given, headers={"location": f"{provider.url}/elsewhere"})

    provider.keeps_responses, provider.intercept = False, refuse
    with pytest.raises(aiohttp.WSServerHandshakeError) as refusal:
        await connect(await start_proxy())
    assert (refusal.value.status, len(provider.received)) == (passed, 1)


async def test_a_call_on_a_socket_ends_before_pleat_does(start_proxy, provider):
    asked, may_answer = asyncio.Event(), asyncio.Event()

    async def slowly(received):
        asked.set()
        await may_answer.wait()
        return next_step(received)

    provider.script, proxy = slowly, await start_proxy(shutdown_grace_seconds=20, **SETTINGS)
    async with (
        aiohttp.ClientSession() as http,
        http.ws_connect(f"{proxy.url}/responses", headers=KEY) as socket,
    ):
        calling = asyncio.create_task(Agent().on(socket, 1))
        await asked.wait()
        stopping = asyncio.create_task(proxy.stop())
        await proxy.services.draining.wait()
        may_answer.set()
        await calling
        assert (await socket.receive(timeout=10)).data == aiohttp.WSCloseCode.SERVICE_RESTART
    await stopping
    assert [row.outcome for row in proxy.rows()] == ["ok"]


async def test_readyz_fails_while_pleat_starts_and_while_it_drains(start_proxy):
    async def readiness():
        async with proxy.http.get(f"{proxy.origin}/readyz") as reply:
            return reply.status, (await reply.json())["status"]

    proxy = await start_proxy(admin_token="made-up-token")
    assert await readiness() == (200, "ready")
    proxy.services.loaded.clear()
    assert await readiness() == (503, "starting")
    proxy.services.draining.set()
    assert await readiness() == (503, "draining")
