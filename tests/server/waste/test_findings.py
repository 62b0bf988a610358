"""The avoidable costs other than cache misses, and the list of failed calls."""

import asyncio
import json

import pytest
from aiohttp import web
from click.testing import CliRunner

from proxy.cli import main
from proxy.history.message import Message, Role, ToolCall, ToolResult
from proxy.reports.avoidable import avoidable_costs
from proxy.reports.failures import failed_calls
from proxy.simulator import ScriptedReply, Tool
from proxy.store import DAY_MS, Scope
from tests.support.histories import prose, user
from tests.support.ledger import NOON_MS, call
from tests.support.waste import TOOLS, api, history, send


def pleat(proxy, *arguments):
    result = CliRunner().invoke(main, [*arguments, "--data-dir", str(proxy.settings.data_dir)])
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.parametrize("wire", ["chat", "messages", "gemini"])
async def test_tools_that_no_conversation_calls_cost_what_removing_them_saves(start_proxy, wire):
    proxy, idle = await start_proxy(), [Tool("deploy", prose(1500, 3)), Tool("browse", prose(700, 4))]
    for tag, tools in (("all", TOOLS + idle), ("lean", TOOLS)):
        client = await proxy.client(wire, key=tag)
        for task, tool in (("Fix it.", "bash"), ("Rename it.", "edit")):
            for turns in range(7):
                await send(
                    client,
                    history(turns, task=task, tool=tool, words=30),
                    tools,
                    headers={"x-pleat-tag": tag},
                )
    [finding] = (await api(proxy, "avoidable"))["items"]
    assert (finding["kind"], finding["calls"]) == ("unused_tools", 12)
    assert finding["detail"].startswith("deploy, browse: 9")
    costs = [
        sum(r.cost_nanos for r in proxy.rows() if r.tag == tag and r.turn > 1) for tag in ("all", "lean")
    ]
    assert finding["cost_usd"] == pytest.approx((costs[0] - costs[1]) / 1e9, rel=0.25)
    assert "deploy, browse" in pleat(proxy, "report")


@pytest.mark.parametrize("wire", ["chat", "responses", "messages", "gemini"])
async def test_a_tool_that_only_ends_a_streamed_run_is_not_unused(start_proxy, provider, wire):
    tools = [*TOOLS, Tool("submit", prose(1500, 3)), Tool("browse", prose(700, 4))]
    client = await (proxy := await start_proxy()).client(wire, stream=True)
    for turns in range(14):
        calls = (ToolCall("last", "submit", "{}"),) * (turns == 13)
        provider.script = lambda _, calls=calls: ScriptedReply("Some words. " * 200, calls)
        await send(client, history(turns, words=30), tools)
    [finding] = [
        found for found in (await api(proxy, "avoidable"))["items"] if found["kind"] == "unused_tools"
    ]
    assert "browse" in finding["detail"] and "submit" not in finding["detail"]


async def test_a_loop_costs_the_calls_from_its_event_to_its_end(start_proxy):
    proxy = await start_proxy(loop_repeats=3)
    client, messages = await proxy.client(), history(0, words=10)
    for turn in range(10):
        step = ToolCall(f"c{turn}", "bash", json.dumps({"command": "make" if turn < 7 else f"cat {turn}"}))
        result = ToolResult(step.id, "error: no rule" if turn < 7 else prose(60 * turn, turn))
        messages += [Message(Role.ASSISTANT, calls=(step,)), Message(Role.TOOL, results=(result,))]
        await send(client, messages)
        await asyncio.gather(*(t for t in asyncio.all_tasks() if t.get_coro().__name__ == "_look"))
    rows = proxy.rows()
    assert [row.in_loop for row in rows] == [False] * 3 + [True] * 4 + [False] * 3
    [finding] = (await api(proxy, "avoidable"))["items"]
    assert (finding["kind"], finding["conversation"]) == ("loop", rows[0].conversation)
    assert finding["cost_usd"] == pytest.approx(sum(row.cost_nanos for row in rows[3:7]) / 1e9)


def test_findings_are_ranked_and_follow_the_scope(store):
    miss = {"cache_miss": "expired in a pause of 9 minutes", "cache_miss_cause": "expired"}
    store.write(
        [
            call(**miss, cache_miss_nanos=500),
            call(**miss, cache_miss_nanos=300, at_ms=NOON_MS + DAY_MS, conversation="beta"),
            call(files_reread=2, cost_nanos=900),
            call(in_loop=True, cost_nanos=100),
            call(request_model="new", cost_nanos=None, cost_source="unknown"),
            *(call(tool_set="set", tool_schema_nanos=40) for _ in range(8)),
            call(tool_set="set", tool_schema_nanos=40, unused_tools='{"a":0.5,"b":0.25}'),
            call(tool_set="set", tool_schema_nanos=40, unused_tools='{"a":0.5,"c":0.25}'),
            call(outcome="error", status=401, error_class="authentication"),
            call(outcome="error", status=500, purpose="summary"),
        ]
    )

    def ranked(scope):
        with store.read() as reader:
            return [(f.kind, f.cost_nanos) for f in avoidable_costs(reader, scope)]

    kinds = ["forgetting", "cache_miss", "unused_tools", "loop", "unpriced_model"]
    assert ranked(Scope()) == list(zip(kinds, [900, 800, 200, 100, None], strict=True))
    assert ranked(Scope(NOON_MS + 1)) == ranked(Scope(conversation="beta")) == [("cache_miss", 300)]
    with store.read() as reader:
        assert [failed.row.call.status for failed in failed_calls(reader, Scope(), 9)] == [401]
        assert [failed.row.call.status for failed in failed_calls(reader, Scope(), 9, own=True)] == [500, 401]


@pytest.mark.parametrize(
    ("status", "kind", "text", "message", "advice"),
    [
        (
            401,
            "json",
            '{"error": {"message": "Wrong key: made-up-key."}}',
            "Wrong key: [removed].",
            "refused the key",
        ),
        (
            401,
            "json",
            '{"error": {"message": "Key sk-pr****x9Yz, made-up-k…"}}',
            "Key [removed], [removed]…",
            "key",
        ),
        (400, "json", '{"message": "Token hunter2 is no good"}', "Token [removed] is no good", "parameters"),
        (
            422,
            "json",
            '{"detail": [{"msg": "Bad", "input": "Hi"}]}',
            "[{'msg': 'Bad', [removed]",
            "parameters",
        ),
        (
            404,
            "json",
            '{"error": "No claude-opus-4-5-20251101"}',
            "No claude-opus-4-5-20251101",
            "model's name",
        ),
        (502, "html", "<h1>Bad\x1b\nGateway</h1> http://a:b@gw/", "Bad? Gateway http://gw/", "status page"),
        (200, "event-stream", 'data: {"error": {"message": "Overloaded"}}\n\n', "Overloaded", "status page"),
    ],
)
async def test_a_failed_call_is_listed(start_proxy, provider, status, kind, text, message, advice):
    async def fail(request, received):
        return web.Response(
            status=status, text=text, content_type=f"{'application' if kind == 'json' else 'text'}/{kind}"
        )

    proxy = await start_proxy()
    await proxy.chat([user("Fine")])
    provider.intercept = fail
    await proxy.chat([user("Hi")], api_key="hunter2", stream=status == 200)
    [row] = (await api(proxy, "errors"))["items"]
    assert (row["status"], row["error_message"]) == (status, message)
    assert advice in row["advice"]
    printed = pleat(proxy, "errors")
    assert all(part in printed for part in (f"upstream {row['upstream']}", message, row["advice"]))
    assert json.loads(pleat(proxy, "errors", "--json"))["items"][0]["id"] == row["id"]


async def test_an_upstream_that_hangs_up_is_listed(start_proxy, provider):
    async def hang_up(request, received):
        request.transport.close()
        return web.Response()

    provider.intercept = hang_up
    proxy = await start_proxy()
    await proxy.chat([user("Hi")])
    [row] = (await api(proxy, "errors"))["items"]
    assert row["error_message"] == "No whole answer came: it broke off the connection."
