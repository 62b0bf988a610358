"""The simulator must be right before anything that is tested against it can be."""

from decimal import Decimal

import anthropic
import openai
import pytest
from aiohttp import web

from proxy.history.message import Message, Role, ToolCall
from proxy.simulator import (
    APIS,
    SUMMARY_HEADINGS,
    Client,
    ScriptedReply,
    Simulator,
    Tariff,
    coding_run,
    request_body,
)

CALL = ToolCall("call_1", "bash", '{"command": "ls 文件"}')
REPLY = ScriptedReply("Let me look at the files.", (CALL,), "First the listing.")
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
async def provider():
    async with Simulator() as running:
        yield running


def user(text):
    return [Message(Role.USER, (text,))]


def history(turns=6, **options):
    return coding_run(turns, seed=3, file_functions=4, **options).messages[:-1]


async def error_for(provider, api, body, **headers):
    async with Client(provider.url, api) as client:
        return (await client.post(body, headers=headers)).error


@pytest.mark.parametrize("stream", [False, True])
async def test_the_openai_sdk_reads_both_of_its_formats(provider, stream):
    provider.script = lambda received: REPLY
    async with openai.AsyncOpenAI(base_url=provider.url, api_key="k") as sdk:
        if stream:
            usage = {"include_usage": True}
            async with sdk.chat.completions.stream(model="m", messages=HELLO, stream_options=usage) as events:
                chat = await events.get_final_completion()
            async with sdk.responses.stream(model="m", input="Hello") as events:
                response = await events.get_final_response()
        else:
            chat = await sdk.chat.completions.create(model="m", messages=HELLO)
            response = await sdk.responses.create(model="m", input="Hello")
        counted = await sdk.responses.input_tokens.count(model="m", input="Hello")
    assert chat.choices[0].message.content == response.output_text == REPLY.text
    assert chat.choices[0].message.tool_calls[0].function.arguments == CALL.arguments
    assert response.output[-1].arguments == CALL.arguments
    assert chat.usage.prompt_tokens == response.usage.input_tokens == counted.input_tokens == 6


@pytest.mark.parametrize("stream", [False, True])
async def test_the_anthropic_sdk_can_send_its_thinking_back(provider, stream):
    provider.script = lambda received: REPLY
    async with anthropic.AsyncAnthropic(base_url=provider.origin, api_key="k") as sdk:
        if stream:
            async with sdk.messages.stream(model="m", max_tokens=99, messages=HELLO) as events:
                first = await events.get_final_message()
        else:
            first = await sdk.messages.create(model="m", max_tokens=99, messages=HELLO)
        result = {"type": "tool_result", "tool_use_id": CALL.id, "content": "a.py"}
        tail = [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
        counted = await sdk.messages.count_tokens(model="m", messages=HELLO + tail)
        with pytest.raises(anthropic.BadRequestError, match="bound to a different conversation"):
            await sdk.messages.create(
                model="m", max_tokens=9, messages=[{"role": "user", "content": "Hi"}, *tail]
            )
    assert first.content[-1].input == {"command": "ls 文件"}
    assert counted.input_tokens > first.usage.input_tokens == 6


@pytest.mark.parametrize("api", APIS)
async def test_a_scripted_run_is_valid_cached_and_billed(provider, api):
    run = coding_run(40, seed=1, file_functions=8, thinking=True)
    provider.script, provider.strict_template = run.script, True
    provider.prices = Tariff.of("2", "10", cache_read="0.2", cache_write="2.5")
    async with Client(provider.url, api, stream=True) as client:
        errors = [(await client.send(sent, run.tools)).error for sent in run.histories()]
    assert errors == [""] * 40
    before, last = (call.usage for call in provider.calls[-2:])
    assert 0 <= before.input_tokens - last.cache_read_tokens < 128
    cents = last.uncached_tokens * 200 + last.cache_read_tokens * 20 + last.cache_write_tokens * 250
    assert provider.calls[-1].cost_usd == Decimal(cents + last.output_tokens * 1000) / 10**8
    assert provider.billed_usd == sum(call.cost_usd for call in provider.calls)


@pytest.mark.parametrize(
    ("api", "role", "fragment"),
    [
        ("chat", Role.TOOL, "must be followed by tool messages"),
        ("chat", Role.ASSISTANT, "must be a response to a preceeding message"),
        ("responses", Role.TOOL, "No tool output found"),
        ("responses", Role.ASSISTANT, "No tool call found"),
        ("messages", Role.TOOL, "ids were found without"),
        ("messages", Role.ASSISTANT, "unexpected `tool_use_id`"),
    ],
)
async def test_calls_and_results_must_pair(provider, api, role, fragment):
    messages = history()
    messages.remove(next(message for message in messages if message.role is role))
    assert fragment in await error_for(provider, api, request_body(api, messages))


@pytest.mark.parametrize(
    ("gone", "fragment"), [(slice(2, 3), "required 'reasoning' item"), (slice(3, None), "required following")]
)
async def test_reasoning_stays_with_its_items(provider, gone, fragment):
    body = request_body("responses", history(thinking=True))
    del body["input"][gone]
    assert fragment in await error_for(provider, "responses", body)


@pytest.mark.parametrize(("stripped", "valid"), [([0], True), ([4], True), (range(5), True), ([2], False)])
async def test_thinking_may_be_stripped_from_the_ends_only(provider, stripped, valid):
    body = request_body("messages", history(thinking=True))
    for at in stripped:
        del body["messages"][1 + 2 * at]["content"][0]
    assert (await error_for(provider, "messages", body) == "") is valid


async def test_unbound_thinking_is_dropped_on_request(provider):
    body = request_body("messages", history(thinking=True)) | {"system": "Another prompt."}
    body["thinking"] = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
    beta = {"anthropic-beta": "thinking-binding-controls-2026-08-01"}
    assert await error_for(provider, "messages", body, **beta) == ""
    assert "smallest step" not in provider.calls[0].prompt.text


@pytest.mark.parametrize(
    ("lifetimes", "fragment"), [(["5m"] * 5, "maximum of 4"), (["5m", "1h"], "must not come after")]
)
async def test_cache_markers_are_checked(provider, lifetimes, fragment):
    parts = [
        {"type": "text", "text": "a", "cache_control": {"type": "ephemeral", "ttl": t}} for t in lifetimes
    ]
    body = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": parts}]}
    assert fragment in await error_for(provider, "messages", body)


@pytest.mark.parametrize(
    ("api", "extra", "fragment"),
    [
        ("chat", {"model": "gpt-5.2", "max_tokens": 9}, "max_completion_tokens"),
        ("responses", {"model": "o3", "temperature": 0}, "temperature"),
        ("chat", {"stream_options": {}}, "only allowed when"),
        ("chat", {"messages": HELLO * 2}, "roles must alternate"),
        ("chat", {"messages": [*HELLO, {"role": "system", "content": "x"}]}, "at the beginning"),
        ("messages", {"messages": [{"role": "user", "content": ""}]}, "must be non-empty"),
    ],
)
async def test_what_providers_refuse_is_refused(provider, api, extra, fragment):
    provider.strict_template = True
    assert fragment in await error_for(provider, api, request_body(api, user("Hello")) | extra)


@pytest.mark.parametrize(
    ("api", "status", "fragment"),
    [
        ("chat", 400, "limit of 120"),
        ("responses", 200, "context window"),
        ("messages", 400, "146 tokens > 120"),
    ],
)
async def test_the_window_is_enforced_by_the_providers_own_count(provider, api, status, fragment):
    provider.window_tokens, provider.overflow_in_stream = 120, True
    async with Client(provider.url, api, stream=True) as client:
        assert (await client.send(user("four" * 100))).error == ""
        provider.count_factor = 1.4
        answer = await client.send(user("four" * 100))
    assert answer.status == status and fragment in answer.error


@pytest.mark.parametrize("api", APIS)
async def test_the_cache_expires_and_belongs_to_one_credential(provider, api):
    provider.cache_seconds = 300
    for key, now in [("a", 0), ("a", 200), ("b", 200), ("a", 400), ("a", 701)]:
        provider.clock = lambda now=now: now
        async with Client(provider.url, api, key=key) as client:
            await client.send(user("four" * 2000))
    assert [call.usage.cache_read_tokens > 0 for call in provider.calls] == [False, True, False, True, False]


async def test_odd_json_survives(provider):
    body = request_body("chat", user("half \ud83d")) | {"seed": 10**25}
    assert await error_for(provider, "chat", body) == ""
    assert provider.calls[0].body == body


async def test_summaries_are_small_and_faults_can_be_injected(provider):
    async def refuse_clients(request, received):
        return None if received.purpose else web.Response(status=503)

    provider.intercept = refuse_clients
    async with Client(provider.url) as client:
        await client.send(history(30), headers={"x-pleat-purpose": "summary"})
        assert (await client.send(user("Hello"))).status == provider.calls[0].status == 503
    (summary,) = provider.summaries
    assert all(f"## {heading}" in summary.reply.text for heading in SUMMARY_HEADINGS)
    assert summary.usage.output_tokens < summary.tokens / 10


async def test_newer_openai_models_cache_only_where_a_request_ended(provider):
    task, more, provider.bills_cache_writes = "Count the words. " * 400, "And then some more.", True
    histories = [
        [Message(Role.USER, (task,))],
        [Message(Role.USER, (task, more))],
        [Message(Role.USER, (task,)), Message(Role.ASSISTANT, ("Done.",)), Message(Role.USER, (more,))],
    ]
    async with Client(provider.url, api="responses", model="gpt-6.2-sol") as client:
        for history in histories:
            await client.send(history)
    assert [call.usage.cache_read_tokens for call in provider.calls] == [0, 0, provider.calls[0].tokens]
