"""The setting `add_cache_markers`."""

import json
import tomllib
from pathlib import Path

import pytest
from aiohttp import web

from proxy.history.message import Message, Role, ToolCall, ToolResult
from proxy.simulator import Backend
from tests.support.waste import history, send

CLAUDE = "claude-sonnet-4-6"


@pytest.mark.parametrize(("wire", "cloud"), [("messages", ""), ("messages", "vertex"), ("chat", "")])
async def test_the_cache_is_written_from_the_second_call_and_read_from_the_third(
    start_proxy, provider, wire, cloud
):
    provider.backend = Backend(caches_by_markers=True)
    proxy = await start_proxy(add_cache_markers=True)
    client = await proxy.client(wire, model=CLAUDE, cloud=cloud)
    answers = [await send(client, history(turns), marked=False) for turns in range(4)]
    assert provider.calls[0].raw == answers[0].sent
    rows = proxy.rows()
    assert [row.cache_read_tokens for row in rows] == [0, 0, rows[1].input_tokens, rows[2].input_tokens]
    assert not any(row.cache_miss for row in rows)
    assert len({row.conversation for row in rows}) == 1


async def test_a_turn_of_many_blocks_still_finds_the_cache(start_proxy):
    proxy = await start_proxy(add_cache_markers=True)
    client = await proxy.client("messages")
    calls = tuple(ToolCall(f"many_{at}", "bash", "{}") for at in range(15))
    wide = [
        Message(Role.ASSISTANT, calls=calls),
        Message(Role.TOOL, results=tuple(ToolResult(c.id, "ok") for c in calls)),
    ]
    for messages in (history(0), history(1), history(1) + wide):
        await send(client, messages, marked=False)
    rows = proxy.rows()
    assert rows[2].cache_read_tokens == rows[1].input_tokens


@pytest.mark.parametrize("wire", ["messages", "chat"])
async def test_checkpoints_and_summaries_use_them(start_proxy, provider, wire):
    provider.backend = Backend(caches_by_markers=True)
    proxy = await start_proxy(add_cache_markers=True, threshold=14_000)
    client = await proxy.client(wire, model=CLAUDE)
    for turns in range(12):
        await send(client, history(turns), marked=False)
        await proxy.summaries_done()
    rows = proxy.rows("client")
    assert not proxy.rows("attempt")
    assert {row.cache_miss_cause for row in rows} == {"", "compaction"}
    assert all(row.cache_read_tokens for row in rows[2:])
    assert proxy.rows("summary")[0].cache_read_tokens


@pytest.mark.parametrize(
    ("wire", "settings", "options"),
    [
        ("messages", {}, {"marked": False}),
        ("messages", {"add_cache_markers": True, "shadow": True}, {"marked": False}),
        ("messages", {"add_cache_markers": True}, {}),
        ("messages", {"add_cache_markers": True}, {"marked": False, "cache_control": {"type": "ephemeral"}}),
        ("chat", {"add_cache_markers": True}, {}),
    ],
)
async def test_other_requests_go_byte_for_byte(start_proxy, provider, wire, settings, options):
    client = await (await start_proxy(**settings)).client(wire)
    answers = [await send(client, history(turns), **options) for turns in range(3)]
    assert [call.raw for call in provider.calls] == [answer.sent for answer in answers]


async def test_a_gateway_that_refuses_them_is_asked_once(start_proxy, provider):
    async def refuse(request, received):
        if b"cache_control" in received.raw:
            return web.json_response({"error": {"message": "cache_control: Extra inputs"}}, status=400)
        return None

    provider.intercept = refuse
    proxy = await start_proxy(add_cache_markers=True)
    client = await proxy.client(model=CLAUDE)
    answers = [await send(client, history(turns)) for turns in range(4)]
    assert [call.raw for call in provider.calls if call.status == 200] == [a.sent for a in answers]
    assert len(proxy.rows("attempt")) == 1


async def test_a_block_that_cannot_take_one_is_passed_over(start_proxy, provider):
    client = await (await start_proxy(add_cache_markers=True)).client("messages")
    await send(client, history(0), marked=False)
    body = json.loads((await send(client, history(1), marked=False)).sent)
    body["messages"].append({"role": "system", "content": "Be brief.", "clear_at": "next_user_message"})
    assert (await client.post(body)).status == 200
    assert [call.status for call in provider.calls] == [200] * 3
    assert "cache_control" in json.dumps(provider.calls[-1].body["messages"][-2])


def test_the_frugal_settings_have_it_on():
    assert tomllib.loads((Path(__file__).parents[3] / "config/frugal.toml").read_text())["add_cache_markers"]
