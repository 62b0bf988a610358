"""A reply that spans several requests keeps one prompt, and a late result is valid after a compaction."""

import anthropic
import pytest
from anthropic.lib.middleware import BetaAutoResumeMiddleware
from google import genai

from proxy.history.message import Message, Role, ToolCall, ToolResult
from proxy.simulator import ScriptedReply, coding_run
from tests.support.histories import prose

TURNS = 14


@pytest.fixture
async def proxy(start_proxy, provider):
    """Every reply pauses once, and its first half is enough to cross the threshold."""

    def script(received):
        goes_on = received.body.get("continuationToken") or received.body.get("resumption", {}).get("token")
        return ScriptedReply(" Done.") if goes_on else ScriptedReply(prose(700, received.number), paused=True)

    provider.script = script
    return await start_proxy(threshold=4000, keep_turns=1)


def assert_each_reply_kept_its_prompt(proxy, provider):
    assert [call.status for call in provider.calls] == [200] * 2 * TURNS
    notes = [row.compaction for row in proxy.rows("client")]
    assert sum(note.startswith("compacted") for note in notes[::2]) >= 2
    assert all(note.endswith("it continues a paused reply") for note in notes[3::2])


@pytest.mark.parametrize("stream", [False, True])
async def test_anthropics_resumption(proxy, provider, stream):
    middleware, messages = [BetaAutoResumeMiddleware(max_resumes=1)], []
    async with anthropic.AsyncAnthropic(
        base_url=proxy.origin, api_key="made-up-key", max_retries=0, middleware=middleware
    ) as client:
        for turn in range(TURNS):
            messages.append({"role": "user", "content": f"Write part {turn}."})
            request = {"model": "claude-opus-5-6", "max_tokens": 2000, "messages": messages}
            if stream:
                async with client.beta.messages.stream(**request) as events:
                    reply = await events.get_final_message()
            else:
                reply = await client.beta.messages.create(**request)
            assert reply.stop_reason == "end_turn" and reply.content[-1].text.endswith("Done.")
            messages.append({"role": "assistant", "content": "".join(part.text for part in reply.content)})
    assert_each_reply_kept_its_prompt(proxy, provider)


@pytest.mark.parametrize("stream", [False, True])
async def test_geminis_continuation(proxy, provider, stream):
    client = genai.Client(api_key="made-up-key", http_options={"base_url": proxy.origin})
    models, request = client.aio.models, {"model": "gemini-4-argon", "contents": (contents := [])}
    for turn in range(TURNS):
        contents.append({"role": "user", "parts": [{"text": f"Write part {turn}."}]})
        if stream:
            text = "".join(
                [chunk.text or "" async for chunk in await models.generate_content_stream(**request)]
            )
        else:
            text = (await models.generate_content(**request)).text
        assert text.endswith("Done.")
        contents.append({"role": "model", "parts": [{"text": text}]})
    await client.aio.aclose()
    assert_each_reply_kept_its_prompt(proxy, provider)
    for row in proxy.rows("client")[2::2]:  # a later hop's count has not been taken for the prompt's
        assert row.tokens_forwarded == pytest.approx(row.input_tokens, rel=0.25)


async def test_a_reply_limit_of_a_million_leaves_gemini_its_window(start_proxy):
    proxy = await start_proxy()
    body = {"contents": [{"parts": [{"text": "Hi"}]}], "generationConfig": {"maxOutputTokens": 1_000_000}}
    await proxy.post(body, "/v1beta/models/gemini-4-argon:generateContent")
    assert proxy.rows()[0].window_tokens > 750_000


@pytest.mark.parametrize("api", ["messages", "responses"])
async def test_a_result_that_comes_30_turns_late(start_proxy, provider, api):
    run, call = coding_run(60), ToolCall("call_slow", "bash", '{"command": "make release"}')
    begun = [Message(Role.ASSISTANT, calls=(call,), is_async=True), Message(Role.USER, ("Carry on.",))]
    if api == "messages":
        begun[1] = Message(Role.TOOL, results=(ToolResult(call.id, "Begun.", is_running=True),))
    late_at = [at for at, message in enumerate(run.messages) if message.role is Role.ASSISTANT][30]
    run.messages.insert(late_at, Message(Role.TOOL, results=(ToolResult(call.id, "The disk is full."),)))
    run.messages[2:2] = begun
    proxy = await start_proxy(threshold=12_000, summarizer="none", keep_turns=2)
    client, provider.script, seen = await proxy.client(api), run.script, []
    for history in run.histories():
        body = client.body(history, run.tools)
        for item in body.get("input") or [
            part for message in body["messages"] for part in message["content"]
        ]:
            if "The disk is full." in (item.get("output"), item.get("content")):
                item["status"] = "failed"
        note = (await client.post(body)).headers["x-pleat-compaction"]
        if len(history) > late_at + 2:
            seen.append((note, provider.calls[-1]))
    assert {call.status for call in provider.calls} == {200}
    note, first = seen[0]
    assert note.startswith("reused") and first.usage.cache_read_tokens > 0.7 * first.tokens
    assert "(begun in turn 1) with\ncommand: make release\nIt failed:\nThe disk is full." in first.prompt.text
    assert "begun_in_turn_1) make release → The disk is full." in seen[-1][1].prompt.text
