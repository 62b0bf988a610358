"""The simulator's rules for tools that load late, and for system messages inside a history."""

import anthropic
import openai
import pytest

from proxy.history.message import ToolCall
from proxy.simulator import Client, ScriptedReply, Simulator

PURPOSE = "Rolls the service out."
DEPLOY = ScriptedReply(calls=(ToolCall("call_9", "deploy", "{}"),))
HELLO = {"role": "user", "content": "Hello"}
ANSWER = {"role": "assistant", "content": "Yes."}
SEARCH = {"name": "search", "input_schema": {"type": "object"}}
DEFERRED = {"name": "deploy", "description": PURPOSE, "input_schema": {}, "defer_loading": True}
REFERENCE = {"type": "tool_reference", "tool_name": "deploy"}
FUNCTION = {"type": "function", "name": "deploy", "description": PURPOSE, "defer_loading": True}
CLIENT_SEARCH = {"type": "tool_search", "execution": "client"}
SEARCH_CALL = {"type": "tool_search_call", "call_id": "s", "execution": "client", "arguments": {}}
SEARCH_OUTPUT = {"type": "tool_search_output", "call_id": "s", "execution": "client", "tools": [FUNCTION]}
ADDITIONAL = {"type": "additional_tools", "role": "developer", "tools": [FUNCTION | {"defer_loading": False}]}
EFFORT = {"type": "configuration_update", "reasoning": {"effort": "low"}}


@pytest.fixture
async def provider():
    async with Simulator(script=lambda received: DEPLOY) as running:
        yield running


def searched(*content):
    call = {"type": "tool_use", "id": "s", "name": "search", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "s", "content": list(content)}
    return [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]


def system(content, **fields):
    return {"role": "system", "content": content, **fields}


def change(kind, name="deploy"):
    return system([{"type": f"tool_{kind}", "tool": {"type": "tool_reference", "name": name}}])


def removal(name):
    return {"type": "configuration_update", "tools": {"remove": [{"type": "function", "name": name}]}}


async def sent(provider, api, rest, tools=None):
    body = {"input": [HELLO, *rest], "tools": tools or [CLIENT_SEARCH, FUNCTION]}
    if api == "messages":
        body = {"max_tokens": 99, "messages": [HELLO, *rest], "tools": tools or [SEARCH, DEFERRED]}
    async with Client(provider.url, api) as client:
        await client.post({"model": "m", **body})
    return provider.calls[-1]


@pytest.mark.parametrize(
    ("api", "rest", "tools", "read", "callable_"),
    [
        ("messages", [], None, False, False),
        ("messages", [], [DEFERRED | {"defer_loading": False}], True, True),
        ("messages", searched(REFERENCE), None, True, True),
        ("messages", [change("addition")], None, True, True),
        ("messages", [*searched(REFERENCE), change("removal")], None, True, False),
        ("responses", [], None, False, False),
        ("responses", [], [{"type": "namespace", "name": "ops", "tools": [FUNCTION]}], False, False),
        ("responses", [SEARCH_CALL, SEARCH_OUTPUT], None, True, True),
        ("responses", [ADDITIONAL], None, True, True),
        ("responses", [ADDITIONAL, removal("deploy")], None, True, False),
    ],
)
async def test_a_deferred_tool_is_read_and_called_only_once_loaded(
    provider, api, rest, tools, read, callable_
):
    call = await sent(provider, api, rest, tools)
    assert call.error == ""
    assert (PURPOSE in call.prompt.text, call.reply == DEPLOY) == (read, callable_)


@pytest.mark.parametrize(
    ("api", "rest", "fragment"),
    [
        ("messages", [{"role": "user", "content": [REFERENCE]}], "only permitted in the content"),
        ("messages", searched(REFERENCE | {"tool_name": "gone"}), "'gone' not found"),
        ("messages", searched(REFERENCE, {"type": "text", "text": "And"}), "cannot be mixed"),
        ("messages", [change("removal", "gone")], "'gone' not found"),
        ("messages", [change("addition") | {"role": "user"}], "tool_addition is only permitted"),
        ("messages", [change("addition") | {"clear_at": "next_user_message"}], "text only"),
        ("messages", [HELLO | {"clear_at": "never"}], "clear_at is only permitted"),
        ("messages", [system("Note."), HELLO], "followed by an assistant turn"),
        ("messages", [ANSWER, system("Note.")], "must follow a user turn"),
        ("messages", [system([])], "needs content"),
        ("responses", [SEARCH_CALL], "No tool output found"),
        ("responses", [SEARCH_OUTPUT], "No tool call found"),
        ("responses", [EFFORT, EFFORT], "cannot be adjacent"),
        ("responses", [removal("gone")], "'gone' does not name"),
        ("responses", [ADDITIONAL | {"role": "user"}], "expected 'developer'"),
    ],
)
async def test_what_is_out_of_place_is_refused(provider, api, rest, fragment):
    assert fragment in (await sent(provider, api, rest)).error


async def test_a_change_of_effort_may_stand_before_a_user_message(provider):
    call = await sent(provider, "messages", [ANSWER, system([], output_config={"effort": "low"}), HELLO])
    assert call.error == ""


async def test_a_turn_scoped_message_expires_but_stays_signed(provider):
    provider.script = lambda received: ScriptedReply("Yes.", thinking="Briefly.")
    note = system("Be brief. " * 50, clear_at="next_user_message")
    async with anthropic.AsyncAnthropic(base_url=provider.origin, api_key="k") as sdk:
        first = await sdk.messages.create(model="m", max_tokens=99, messages=[HELLO, note], tools=[SEARCH])
    reply = {"role": "assistant", "content": [block.to_dict() for block in first.content]}
    later = await sent(provider, "messages", [note, reply, HELLO])
    assert "Be brief" in provider.calls[0].prompt.text and "Be brief" not in later.prompt.text
    assert later.tokens < provider.calls[0].tokens
    assert later.error == ""
    assert "different conversation" in (await sent(provider, "messages", [reply, HELLO])).error


async def test_the_anthropic_sdk_can_send_a_server_side_search_back(provider):
    provider.script = lambda received: ScriptedReply("Found.", found_tools=("deploy",))
    async with (
        anthropic.AsyncAnthropic(base_url=provider.origin, api_key="k") as sdk,
        sdk.messages.stream(model="m", max_tokens=99, messages=[HELLO], tools=[SEARCH, DEFERRED]) as events,
    ):
        content = (await events.get_final_message()).content
    assert content[1].content.tool_references[0].tool_name == "deploy"
    blocks = [block.to_dict() for block in content]
    provider.script = lambda received: DEPLOY
    assert (await sent(provider, "messages", [ANSWER | {"content": blocks}, HELLO])).reply == DEPLOY
    assert (
        "server_tool_use"
        in (await sent(provider, "messages", [ANSWER | {"content": blocks[1:]}, HELLO])).error
    )


async def test_the_openai_sdk_reads_both_kinds_of_search(provider):
    search = ToolCall("s", "tool_search", '{"query": "more"}')
    provider.script = lambda received: ScriptedReply(calls=(*DEPLOY.calls, search), found_tools=("deploy",))
    tools = [CLIENT_SEARCH, {"type": "namespace", "name": "ops", "tools": [FUNCTION]}]
    async with openai.AsyncOpenAI(base_url=provider.url, api_key="k") as sdk:
        events = [
            e async for e in await sdk.responses.create(model="m", input="Hi", tools=tools, stream=True)
        ]
    on_server, found, call, on_client = events[-1].response.output
    assert (on_server.execution, found.tools[0].name, call.namespace) == ("server", "deploy", "ops")
    assert (on_client.type, on_client.execution, on_client.arguments) == (
        "tool_search_call",
        "client",
        {"query": "more"},
    )
