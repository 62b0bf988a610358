"""The official SDKs, with nothing changed but the base URL in their environment."""

import anthropic
import openai
import pytest
from aiohttp import web

from proxy.history.message import ToolCall
from proxy.simulator import ScriptedReply
from tests.support.histories import TOOLS, prose, user

TURNS = 24


@pytest.fixture
async def proxy(start_proxy, provider, monkeypatch):
    provider.window_tokens = 5000
    provider.script = lambda r: ScriptedReply(
        "Looking.", (ToolCall(f"call_{r.number}", "bash", '{"command": "ls"}'),), "Hmm."
    )
    proxy = await start_proxy(context_window=5000)
    monkeypatch.setenv("OPENAI_BASE_URL", proxy.url)
    monkeypatch.setenv("ANTHROPIC_BASE_URL", proxy.origin)
    return proxy


@pytest.fixture
async def gpt(proxy):
    async with openai.AsyncOpenAI(api_key="made-up-key", max_retries=0) as client:
        yield client


def assert_booked_and_compacted(proxy):
    assert [row.usage_source for row in proxy.rows("client")] == ["reported"] * TURNS
    assert len(proxy.checkpoints()) >= 2


@pytest.mark.parametrize("stream", [False, True])
async def test_chat_completions(proxy, gpt, stream):
    request = {"model": "gpt-4o", "messages": [user("Fix it.")], "tools": TOOLS}
    for turn in range(TURNS):
        if stream:
            deltas = [
                chunk.choices[0].delta
                async for chunk in await gpt.chat.completions.create(**request, stream=True)
            ]
            pieces = [piece for delta in deltas for piece in delta.tool_calls or []]
            function = {
                "name": "bash",
                "arguments": "".join(piece.function.arguments or "" for piece in pieces),
            }
            message = {
                "role": "assistant",
                "tool_calls": [{"id": pieces[0].id, "type": "function", "function": function}],
            }
        else:
            message = (await gpt.chat.completions.create(**request)).choices[0].message.to_dict()
        (call,) = message["tool_calls"]
        assert call["function"]["arguments"] == '{"command": "ls"}'
        request["messages"] += [
            message,
            {"role": "tool", "tool_call_id": call["id"], "content": prose(400, turn)},
        ]
    assert_booked_and_compacted(proxy)


@pytest.mark.parametrize("stream", [False, True])
async def test_responses(proxy, gpt, stream):
    request = {"model": "gpt-5", "input": [user("Fix it.")], "store": False, "instructions": "Be good."}
    for turn in range(TURNS):
        if stream:
            async with gpt.responses.stream(**request) as events:
                response = await events.get_final_response()
        else:
            response = await gpt.responses.create(**request)
        result = {
            "type": "function_call_output",
            "call_id": response.output[-1].call_id,
            "output": prose(400, turn),
        }
        request["input"] += [*response.output, result]
    assert_booked_and_compacted(proxy)


@pytest.mark.parametrize("stream", [False, True])
async def test_messages(proxy, stream):
    request = {"model": "claude-sonnet-4-6", "max_tokens": 500, "messages": [user("Fix it.")]}
    async with anthropic.AsyncAnthropic(api_key="made-up-key", max_retries=0) as claude:
        for turn in range(TURNS):
            if stream:
                async with claude.messages.stream(**request) as events:
                    message = await events.get_final_message()
            else:
                message = await claude.messages.create(**request)
            assert message.content[0].type == "thinking"
            result = {
                "type": "tool_result",
                "tool_use_id": message.content[-1].id,
                "content": prose(400, turn),
            }
            request["messages"] += [{"role": "assistant", "content": message.content}, user([result])]
    assert_booked_and_compacted(proxy)


async def test_errors_are_raised_as_the_providers(gpt, provider):
    provider.script = lambda received: ScriptedReply("Hello.")
    assert (await gpt.chat.completions.create(model="gpt-4o", messages=[user("Hi")])).choices[
        0
    ].message.content == "Hello."
    provider.keys = ["another"]
    with pytest.raises(openai.AuthenticationError):
        await gpt.chat.completions.create(model="gpt-4o", messages=[user("Hi")])


async def test_a_broken_stream_raises(gpt, provider):
    async def broken(request, received):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        await response.write((await provider.render(received)).chunks[0])
        request.transport.close()
        return response

    provider.intercept = broken
    with pytest.raises(Exception, match=r"(?i)incomplete|connection"):
        [
            chunk
            async for chunk in await gpt.chat.completions.create(
                model="gpt-4o", messages=[user("Hi")], stream=True
            )
        ]


async def test_a_budgets_refusal_is_a_quota_error_that_is_not_retried(start_proxy):
    proxy = await start_proxy(budgets={"nothing": {"usd": 0}})
    async with (
        openai.AsyncOpenAI(api_key="k", base_url=proxy.url) as gpt,
        anthropic.AsyncAnthropic(api_key="k", base_url=proxy.origin) as claude,
    ):
        with pytest.raises(openai.RateLimitError, match="budget 'nothing'") as refusal:
            await gpt.chat.completions.create(model="gpt-4o", messages=[user("Hi")])
        with pytest.raises(anthropic.RateLimitError, match="budget 'nothing'"):
            await claude.messages.create(model="claude-sonnet-4-6", max_tokens=9, messages=[user("Hi")])
    assert refusal.value.code == "insufficient_quota"
    assert [row.outcome for row in proxy.rows()] == ["refused"] * 2
