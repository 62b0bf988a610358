"""A client's own compaction gets the compacted view, and the conversation goes on after it."""

import json

import pytest

from tests.support.histories import prose

WINDOW = 5000
TASK = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Fix the parser."}]}
TRIGGER = {"type": "compaction_trigger"}


def responses_turn(n):
    call = {"type": "function_call", "call_id": f"c{n}", "name": "bash", "arguments": f'{{"part":{n}}}'}
    return [call, {"type": "function_call_output", "call_id": f"c{n}", "output": prose(500, n)}]


def messages_turn(n):
    call = {"type": "tool_use", "id": f"c{n}", "name": "bash", "input": {"part": n}}
    result = {"type": "tool_result", "tool_use_id": f"c{n}", "content": prose(500, n)}
    return [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]


async def post(proxy, path, history, **fields):
    body = {"model": "gpt-5", "input": history}
    if path == "messages":
        body = {"model": "claude-sonnet-4-6", "max_tokens": 500, "messages": history}
    response = await proxy.post(body | fields, f"/v1/{path}")
    assert response.status == 200, response.data
    return response


async def go_on(proxy, path, history, numbers):
    """The history after these turns, each of which was sent."""
    for n in numbers:
        history = history + (messages_turn if path == "messages" else responses_turn)(n)
        await post(proxy, path, history)
        await proxy.summaries_done()
    return history


async def compact(proxy, way, history):
    """The history that the client goes on with."""
    if way == "route":
        return json.loads((await post(proxy, "responses/compact", history)).data)["output"]
    if way == "trigger":
        return [TASK, *json.loads((await post(proxy, "responses", [*history, TRIGGER])).data)["output"]]
    reply = json.loads((await post(proxy, "messages", history, compaction={"type": "summarize"})).data)
    return [{"role": "assistant", "content": reply["content"]}, {"role": "user", "content": "Go on."}]


@pytest.mark.parametrize(
    ("way", "flatten"), [("route", "completed"), ("trigger", "all"), ("field", "completed")]
)
async def test_three_windows_are_compacted_again_and_again(start_proxy, provider, way, flatten):
    provider.window_tokens = WINDOW
    proxy = await start_proxy(context_window=WINDOW, flatten_tool_calls=flatten)
    path = "messages" if way == "field" else "responses"
    history = [{"role": "user", "content": "Fix the parser."} if way == "field" else TASK]
    for first in (0, 100, 200):
        history = await go_on(proxy, path, history, range(first, first + 28))
        before, summaries = provider.calls[-1], len(provider.summaries)
        history = await compact(proxy, way, history)
        asked, row = provider.calls[-1], proxy.rows("client")[-1]
        assert asked.reply.compacts and row.tokens_original > 3 * WINDOW and row.usage_source == "reported"
        assert len(provider.summaries) == summaries
        assert first or asked.prompt.text.startswith(before.prompt.text)
    await go_on(proxy, path, history, range(300, 315))
    assert asked.reply.text in provider.calls[-1].prompt.text
    assert provider.calls[-1].prompt.text.count("[Pleat: the conversation began") == 1
    assert {received.status for received in provider.received} == {200}
    assert not any(own.reply.compacts for own in provider.summaries)


@pytest.mark.parametrize("flatten", ["completed", "all"])
@pytest.mark.parametrize("way", ["route", "trigger", "field"])
async def test_a_history_that_pleat_has_never_seen_and_an_unknown_window(start_proxy, provider, way, flatten):
    provider.window_tokens, turn = WINDOW, messages_turn if way == "field" else responses_turn
    history = [{"role": "user", "content": "Fix the parser."}, *(item for n in range(28) for item in turn(n))]
    await compact(await start_proxy(flatten_tool_calls=flatten), way, history)
    assert provider.calls[-1].reply.compacts and "Fix the parser." in provider.calls[-1].prompt.text


async def test_a_short_history_goes_byte_for_byte(start_proxy, provider):
    proxy, history = await start_proxy(), [TASK, *responses_turn(1)]
    for path, items in (("responses/compact", history), ("responses", [*history, TRIGGER])):
        await post(proxy, path, items)
        assert provider.calls[-1].raw == json.dumps({"model": "gpt-5", "input": items}).encode()
