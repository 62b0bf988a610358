"""Google's SDK, and Anthropic's clients for Bedrock and Vertex, with made-up tokens and Pleat's address."""

import anthropic
import pytest
from google import genai
from google.genai import errors, types
from google.oauth2.credentials import Credentials

from proxy.history.message import ToolCall
from proxy.simulator import ScriptedReply, Tariff
from proxy.wire.reply import NANOS_PER_USD
from tests.support.histories import prose

TURNS = 16
GEMINI = "gemini-3.5-flash"
CLAUDE = {"bedrock": "us.anthropic.claude-sonnet-4-5-20250929-v1:0", "vertex": "claude-sonnet-4-5@20250929"}
# As the makers publish them. Bedrock's regional models cost a tenth more.
PRICES = {
    "gemini": Tariff.of("1.5", "9", "0.15"),
    "bedrock": Tariff.of("3.3", "16.5", "0.33", "4.125"),
    "vertex": Tariff.of("3.3", "16.5", cache_read="0.33", cache_write="4.125"),  # in a region
}


@pytest.fixture(autouse=True)
def _agent_script(provider):
    provider.window_tokens, provider.keys = 4000, ["made-up-key"]
    provider.script = lambda r: ScriptedReply(
        "Looking.", (ToolCall(f"call_{r.number}", "bash", '{"command": "ls"}'),), "Hmm."
    )


def google_client(origin, login):
    options = types.HttpOptions(base_url=origin, retry_options=types.HttpRetryOptions(attempts=1))
    logins = {
        "key": {"vertexai": False, "api_key": "made-up-key"},
        "express": {"vertexai": True, "api_key": "made-up-key"},
        "vertex": {
            "vertexai": True,
            "project": "made-up",
            "location": "us-central1",
            "credentials": Credentials("made-up-key"),
        },
    }
    return genai.Client(http_options=options, **logins[login]).aio


def claude_client(origin, cloud):
    if cloud == "bedrock":
        return anthropic.AsyncAnthropicBedrock(
            api_key="made-up-key", aws_region="us-east-1", base_url=origin, max_retries=0
        )
    return anthropic.AsyncAnthropicVertex(
        access_token="made-up-key",
        project_id="made-up",
        region="us-east5",
        base_url=f"{origin}/v1",
        max_retries=0,
    )


def assert_compacted_and_booked_as_billed(proxy, provider, model):
    rows = proxy.rows("client")
    assert [(r.request_model, r.usage_source, r.outcome) for r in rows] == [(model, "reported", "ok")] * TURNS
    assert "summary" in [checkpoint.method for checkpoint in proxy.checkpoints()[1:]]
    assert [call.error for call in provider.received if call.error] == []
    assert sum(row.cost_nanos for row in proxy.rows()) == provider.billed_usd * NANOS_PER_USD
    assert any(row.cache_read_tokens for row in rows)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("login", ["key", "vertex", "express"])
async def test_a_gemini_chat_is_compacted_and_booked(start_proxy, provider, login, stream):
    provider.prices = PRICES["gemini"]
    proxy = await start_proxy(context_window=4000)
    bash = types.FunctionDeclaration(name="bash", parameters_json_schema={"type": "object"})
    config = types.GenerateContentConfig(
        system_instruction="Be good.",
        tools=[types.Tool(function_declarations=[bash])],
        thinking_config=types.ThinkingConfig(include_thoughts=True),
    )
    async with google_client(proxy.origin, login) as client:
        chat, said = client.chats.create(model=GEMINI, config=config), "Fix it."
        for turn in range(TURNS):
            if stream:
                reply = [chunk async for chunk in await chat.send_message_stream(said)][-1]
            else:
                reply = await chat.send_message(said)
            (call,) = reply.function_calls
            said = types.Part.from_function_response(name=call.name, response={"result": prose(400, turn)})
        await proxy.summaries_done()
        counted = await client.models.count_tokens(model=GEMINI, contents=chat.get_history()[:-1])
    assert 0 < counted.total_tokens < 4000
    assert {call.cloud for call in provider.received} == {"" if login == "key" else "vertex"}
    assert_compacted_and_booked_as_billed(proxy, provider, GEMINI)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("cloud", CLAUDE)
async def test_claude_on_a_cloud_is_compacted_and_booked(start_proxy, provider, cloud, stream):
    provider.prices = PRICES[cloud]
    proxy = await start_proxy(context_window=4000)
    request = {
        "model": CLAUDE[cloud],
        "messages": [{"role": "user", "content": "Fix it."}],
        "tools": [{"name": "bash", "input_schema": {"type": "object"}}],
    }
    options = {"max_tokens": 1000, "cache_control": {"type": "ephemeral"}}
    async with claude_client(proxy.origin, cloud) as client:
        assert (await client.messages.count_tokens(**request)).input_tokens == provider.received[0].tokens
        for turn in range(TURNS):
            if stream:
                async with client.messages.stream(**request, **options) as events:
                    reply = await events.get_final_message()
            else:
                reply = await client.messages.create(**request, **options)
            result = {"type": "tool_result", "tool_use_id": reply.content[-1].id, "content": prose(400, turn)}
            request["messages"] += [
                {"role": "assistant", "content": reply.content},
                {"role": "user", "content": [result]},
            ]
    await proxy.summaries_done()
    assert {call.cloud for call in provider.received} == {cloud}
    assert_compacted_and_booked_as_billed(proxy, provider, CLAUDE[cloud])


async def test_each_sdk_reads_the_refusal_of_a_spent_budget(start_proxy, provider):
    proxy = await start_proxy(budgets={"all": {"usd": "0.000001"}})
    async with google_client(proxy.origin, "key") as client:
        with pytest.raises(errors.ClientError, match=r"RESOURCE_EXHAUSTED.*spending cap"):
            for _ in range(2):
                await client.models.generate_content(model=GEMINI, contents="Hi.")
    for cloud, model in CLAUDE.items():
        async with claude_client(proxy.origin, cloud) as client:
            with pytest.raises(anthropic.RateLimitError, match=r"[Bb]udget"):
                await client.messages.create(
                    model=model, max_tokens=9, messages=[{"role": "user", "content": "Hi."}]
                )
    assert len(provider.calls) <= 1
