"""What is special to Responses and Messages."""

import json

import pytest

from proxy.simulator import APIS, Tariff, coding_run
from tests.support.histories import prose

MARK = {"cache_control": {"type": "ephemeral"}}
HOUR = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}


def said(role, text):
    return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}


def responses_turn(number, kind="function_call"):
    payload = {"arguments": "{}"} if kind == "function_call" else {"input": "ls"}
    return [
        {"type": "reasoning", "id": f"rs_{number}", "summary": [], "encrypted_content": "opaque"},
        {"type": kind, "id": f"fc_{number}", "call_id": f"c{number}", "name": "shell", **payload},
        {"type": f"{kind}_output", "call_id": f"c{number}", "output": prose(300, number)},
    ]


def messages_turn(number, **marker):
    return [
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": f"t{number}", "name": "ls", "input": {}}],
        },
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": f"t{number}", "content": prose(300, number), **marker}
            ],
        },
    ]


def messages_body(turns, last=(), **fields):
    history = [
        {"role": "user", "content": "Fix it."},
        *(m for n in range(turns) for m in messages_turn(n)),
        *last,
    ]
    return {"model": "claude-sonnet-4-6", "max_tokens": 100, "messages": history, **fields}


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("stream", [False, True])
async def test_a_long_run_stays_cached_and_the_ledger_equals_the_bill(start_proxy, provider, api, stream):
    provider.window_tokens, provider.prices = (
        16_000,
        Tariff.of("3", "15", cache_read="0.3", cache_write="3.75"),
    )
    proxy = await start_proxy(context_window=16_000)
    client, run = (
        await proxy.client(api, stream=stream, model="claude-sonnet-4-6"),
        coding_run(60, thinking=True),
    )
    provider.script = run.script
    for history in run.histories():
        assert not (await client.send(history, run.tools)).error
    await proxy.summaries_done()
    rows = proxy.rows()
    assert len(proxy.checkpoints()) >= 2 and {call.status for call in provider.received} == {200}
    assert sum(row.cost_nanos for row in rows) == provider.billed_usd * 10**9
    assert sum(row.cache_read_tokens for row in rows) > 0.75 * sum(call.tokens for call in provider.received)


async def test_responses_carries_tools_settings_and_unknown_items(start_proxy, provider):
    proxy = await start_proxy(threshold=5000)
    leading = [
        {"type": "additional_tools", "role": "developer", "tools": [{"type": "custom", "name": "shell"}]},
        said("developer", "Be good."),
    ]
    opening = [said("user", "<environment_context>"), said("user", "Fix it.")]
    odd = [{"type": "configuration_update", "reasoning": {"effort": "low"}}, {"type": "hologram", "depth": 3}]
    turns = [responses_turn(n, "custom_tool_call" if n % 2 else "function_call") for n in range(20)]
    items = [*leading, *opening, *turns[0], *odd, *(item for turn in turns[1:] for item in turn)]
    assert (
        await proxy.post({"model": "gpt-5", "input": items, "store": False}, "/v1/responses")
    ).status == 200
    sent = provider.calls[-1].body["input"]
    assert sent[:4] == leading + opening
    assert sent[6:] == odd + turns[-1]


async def test_interleaved_calls_stay_with_their_reasoning(start_proxy, provider):
    proxy = await start_proxy(threshold=5000)
    newest = responses_turn(50) + responses_turn(51)[1:]
    items = [said("user", "Fix it."), *(item for n in range(20) for item in responses_turn(n)), *newest]
    await proxy.post({"model": "gpt-5", "input": items}, "/v1/responses")
    assert provider.calls[-1].body["input"][3:] == newest


@pytest.mark.parametrize(
    ("path", "fields", "why"),
    [
        ("responses", {"previous_response_id": "resp_1"}, "on the server"),
        ("responses", {"conversation": "conv_1"}, "on the server"),
        ("responses", {"context_management": [{"type": "compaction"}]}, "own compaction"),
        ("messages", {"thread": {"type": "create"}}, "on the server"),
        ("messages", {"context_management": {"edits": [{"type": "compact_20260112"}]}}, "own compaction"),
    ],
)
async def test_server_side_histories_are_booked_and_left_alone(start_proxy, provider, path, fields, why):
    proxy = await start_proxy(threshold=2000)
    items = [said("user", "Fix it."), *(item for n in range(20) for item in responses_turn(n))]
    body = json.dumps(
        (messages_body(20) if path == "messages" else {"model": "gpt-5", "input": items}) | fields
    ).encode()
    response = await proxy.post(body, f"/v1/{path}")
    assert [call.raw for call in provider.calls] == [body]
    assert why in response.headers["x-pleat-compaction"]
    assert proxy.rows()[0].usage_source == "reported"


async def test_an_overflow_inside_a_stream_is_compacted_and_resent(start_proxy, provider):
    provider.window_tokens, provider.overflow_in_stream = 6000, True
    proxy = await start_proxy()
    items = [said("user", "Fix it."), *(item for n in range(25) for item in responses_turn(n))]
    response = await proxy.post({"model": "gpt-5", "input": items, "stream": True}, "/v1/responses")
    assert b"response.completed" in response.data and b"context_length_exceeded" not in response.data
    assert response.data.count(b"event: response.created") == 1
    assert [row.error_class for row in proxy.rows("attempt")] == ["overflow"]


async def test_a_websocket_upgrade_on_another_route_gets_426(start_proxy, provider):
    proxy = await start_proxy()
    async with proxy.http.get(
        f"{proxy.url}/realtime", headers={"upgrade": "websocket", "connection": "upgrade"}
    ) as response:
        assert response.status == 426
    assert not provider.received


@pytest.mark.parametrize(
    ("on_system", "on_newest", "ours"),
    [
        ([], {}, MARK),
        ([MARK], MARK, MARK),
        ([HOUR], HOUR, HOUR),
        ([HOUR], MARK, MARK),
        ([MARK] * 3, MARK, {}),
    ],
)
async def test_the_checkpoint_is_cacheable_within_four_markers(
    start_proxy, provider, on_system, on_newest, ours
):
    proxy = await start_proxy(threshold=4000)
    system = [{"type": "text", "text": "Be good.", **marker} for marker in on_system or [{}]]
    body = messages_body(20, messages_turn(20, **on_newest), system=system)
    headers = {"anthropic-beta": "one,two", "x-api-key": "k", "anthropic-version": "2026-10-21"}
    assert (await proxy.post(body, "/v1/messages?beta=true", headers)).status == 200
    call = provider.calls[-1]
    checkpoint, *kept = call.body["messages"]
    assert (call.body["system"], kept) == (system, body["messages"][-2:])
    assert checkpoint["content"][-1].get("cache_control") == ours.get("cache_control")
    for received in provider.received:
        assert received.query == "beta=true" and all(received.headers[k] == v for k, v in headers.items())


async def test_a_system_message_inside_messages_still_follows_a_user(start_proxy, provider):
    proxy = await start_proxy(threshold=4000)
    body, rule = messages_body(20), {"role": "system", "content": "Mind the gap."}
    body["messages"].insert(5, rule)
    assert (await proxy.post(body, "/v1/messages")).status == 200
    assert provider.calls[-1].body["messages"][1] == rule


async def test_thinking_bound_to_a_lost_checkpoint_is_recovered_from(start_proxy, provider, tmp_path):
    proxy = await start_proxy(threshold="8k")
    client, run = await proxy.client("messages"), coding_run(26, thinking=True)
    provider.script = run.script
    for number, history in enumerate(run.histories()):
        if number == 20:
            assert proxy.checkpoints()
            proxy = await start_proxy(data_dir=tmp_path / "empty")
            client.url = proxy.url
        assert not (await client.send(history, run.tools)).error
    assert ["bound to a different" in call.error for call in provider.calls if call.error] == [True]
    assert [made.method for made in proxy.checkpoints() if made.method != "recall"] == ["repair"]


@pytest.mark.parametrize(("api", "suffix"), [("messages", "/count_tokens"), ("responses", "/input_tokens")])
async def test_the_count_routes_describe_the_forwarded_view_and_change_nothing(
    start_proxy, provider, api, suffix
):
    proxy = await start_proxy(threshold="8k")
    client, history = await proxy.client(api), list(coding_run(40).histories())[-1]
    assert (await client.post(client.body(history), suffix=suffix)).objects[0]["input_tokens"] < 8000
    assert not provider.summaries and not proxy.rows()
    assert (await client.send(history)).headers["x-pleat-compaction"].startswith("compacted")
    counted = await client.post(client.body(history), suffix=suffix)
    assert counted.objects[0]["input_tokens"] == provider.calls[-1].tokens
