"""What is learned of limits and counts belongs to the caller, headers and history that showed it."""

import json

import pytest
from aiohttp import web

from proxy.history.message import Media, Message, Role
from proxy.simulator import Limits
from tests.support.histories import agent_run, growing, prose, user

BETA = {"anthropic-beta": "interleaved-thinking-2025-05-14, context-1m-2025-08-07"}


def key(name):
    return {"authorization": f"Bearer {name}"}


async def test_interleaved_callers_send_what_they_send_alone(start_proxy, provider, tmp_path):
    provider.limits = Limits(window_tokens_by_key={"small": 4000, "large": 11_000})
    provider.count_factor = 1.3

    async def sent_by(*names):
        provider.received.clear()
        proxy = await start_proxy(
            data_dir=tmp_path / "".join(names), models={"gpt-4o": {"price_as": "gpt-5"}}
        )
        for history in [*growing(agent_run(30)), [user(prose(6000))]]:
            for name in names:
                assert (await proxy.chat(history, key(name))).status == 200
                await proxy.summaries_done()
        await proxy.stop()
        return {name: [r.raw for r in provider.received if r.credential == name] for name in names}

    together = await sent_by("small", "large")
    assert together == await sent_by("small") | await sent_by("large")
    assert b"clipped by Pleat" in together["small"][-1] and b"Pleat" not in together["large"][-1]


async def test_one_callers_counts_do_not_scale_anothers(start_proxy, provider):
    proxy, history, provider.count_factor = await start_proxy(), [user(prose(2000))], 1.3
    sizes = [(await proxy.chat(history, key(name))).headers["x-pleat-tokens-original"] for name in "aab"]
    assert sizes[0] == sizes[2] != sizes[1]


async def test_a_limit_belongs_to_its_model_and_headers(start_proxy, provider):
    provider.window_tokens, provider.limits = 4000, Limits(beta_window_tokens=20_000)
    proxy, history = await start_proxy(), [Message(Role.USER, (prose(9000),))]
    client = await proxy.client("messages", model="claude-sonnet-4-5")
    for headers in ({}, BETA, {"x-request-id": "7"}):
        assert not (await client.send(history, headers=headers)).error
        assert ("clipped by Pleat" in provider.calls[-1].prompt.text) == (headers is not BETA)
    assert len(proxy.rows("attempt")) == 1
    provider.window_tokens = None
    await (await proxy.client("messages", model="claude-opus-4-5")).send(history)
    assert "clipped by Pleat" not in provider.calls[-1].prompt.text


@pytest.mark.parametrize(
    ("model", "settings", "headers", "limit"),
    [
        ("claude-haiku-4-5", {}, {}, "153,446"),
        ("claude-haiku-4-5", {}, BETA, "793,446"),
        ("claude-haiku-4-5", {"context_window": "100k"}, BETA, "80,000"),
        ("gpt-4o", {}, BETA, "95,846"),
    ],
)
async def test_the_beta_header_widens_claudes_window(start_proxy, model, settings, headers, limit):
    client = await (await start_proxy(threshold="80%", **settings)).client("messages", model=model)
    history = [Message(role, ("Hello.",)) for role in (Role.USER, Role.ASSISTANT, Role.USER)]
    assert limit in (await client.send(history, headers=headers)).headers["x-pleat-compaction"]


def dialogue(turns):
    roles = [Role.USER, *[Role.ASSISTANT, Role.USER] * turns]
    return [Message(role, (prose(300, at),)) for at, role in enumerate(roles)]


async def test_a_sub_agents_pdf_does_not_scale_its_parent(start_proxy, provider):
    client = await (await start_proxy()).client("messages")
    session = {"x-claude-code-session-id": "one"}
    pdf = Media("file", {"type": "document", "source": {"type": "file", "file_id": "f"}}, 0)
    forks = [dialogue(0), dialogue(3)]  # one with a task of its own, and one with a copy of the history
    await client.send(dialogue(3), headers=session)
    for turns, fork in enumerate(forks, 4):
        provider.count_factor = 3
        await client.send(
            [*fork, Message(Role.ASSISTANT, ("Yes?",)), Message(Role.USER, (pdf,))], headers=session
        )
        provider.count_factor = 1
        answer = await client.send(dialogue(turns), headers=session)
        assert int(answer.headers["x-pleat-tokens-original"]) == pytest.approx(
            provider.calls[-1].tokens, rel=0.1
        )


@pytest.mark.parametrize(
    ("api", "stream", "listed"),
    [
        ("messages", False, True),
        ("messages", False, False),
        ("messages", True, False),
        ("responses", False, False),
    ],
)
async def test_a_server_tools_passes_do_not_scale_the_counts(start_proxy, provider, api, stream, listed):
    async def three_passes(request, received):
        rendered = await provider.render(received)
        passes = [{"type": "message", "input_tokens": received.tokens + 100 * n} for n in range(3)]
        usage = {"input_tokens": sum(one["input_tokens"] for one in passes), "output_tokens": 9}
        if stream:
            delta = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage}
            chunks = [*rendered.chunks[:-2], f"data: {json.dumps(delta)}\n\n".encode(), rendered.chunks[-1]]
            return web.Response(body=b"".join(chunks), content_type="text/event-stream")
        whole = json.loads(rendered.chunks[0]) | {"usage": usage | ({"iterations": passes} if listed else {})}
        if api == "responses":
            whole["output"].insert(0, {"type": "mcp_call", "id": "m", "name": "look", "output": "found"})
        else:
            whole["content"].insert(
                0, {"type": "server_tool_use", "id": "s", "name": "web_fetch", "input": {}}
            )
        return web.json_response(whole)

    provider.intercept, proxy = three_passes, await start_proxy()
    client = await proxy.client(api, stream=stream)
    await client.send(dialogue(2))
    answer = await client.send(dialogue(3))
    assert int(answer.headers["x-pleat-tokens-original"]) == pytest.approx(provider.calls[-1].tokens, rel=0.2)
    assert proxy.rows()[0].input_tokens > 3 * provider.calls[0].tokens
