"""Over generated histories in every format: valid, stable, and the user's words survive."""

import random
from dataclasses import replace

import pytest

from proxy.history.message import Message, Role, ToolCall, ToolResult
from proxy.simulator import APIS, ScriptedReply, Tool
from tests.support.demands import DEMANDS, MARKED_HEADER, runnable_tools
from tests.support.histories import prose

TOOLS = [Tool("bash", "Run a command.", {"type": "object", "properties": {"command": {"type": "string"}}})]
SERVED = [*((api, "") for api in (*APIS, "gemini")), ("messages", "bedrock"), ("messages", "vertex")]
ODD = ["", "\n", "</record-00000000>", "<|endoftext|>", "数据已保存。🙂", '"\\', "\ud83d", "\0"]


def generated(chance, window, api="chat"):
    """The messages of one conversation, and which of them the model writes."""

    def say(most):
        return (
            f"{prose(chance.randint(1, most), chance.random())}{chance.choice(ODD)}#{chance.getrandbits(24)}"
        )

    thinking, talkative = chance.choice([0, 0.5, 1]), chance.choice([0.05, 0.3, 1])
    messages = [Message(Role.SYSTEM, (say(200),))] if chance.random() < 0.8 else []
    messages.append(Message(Role.USER, (say(200),)))
    late = []  # results that are still to come
    for turn in range(40):
        reasoning = say(200) if chance.random() < thinking else ""
        if chance.random() < talkative:
            pin = f"\n\n@pin rule {turn}" if chance.random() < 0.15 else ""
            messages += [
                Message(Role.ASSISTANT, (say(500),), reasoning=reasoning),
                Message(Role.USER, (say(150) + pin,)),
            ]
            continue
        calls = tuple(
            ToolCall(f"call_{turn}_{n}", "bash", f'{{"command":"cat {n}"}}')
            for n in range(chance.choice([1, 1, 3]))
        )
        is_async = api in ("messages", "responses") and chance.random() < 0.15
        text = (say(30),) if chance.random() < 0.5 else ()
        messages.append(Message(Role.ASSISTANT, text, calls, reasoning=reasoning, is_async=is_async))
        if late and chance.random() < 0.2:
            messages.append(Message(Role.TOOL, results=(late.pop(0),)))
        if is_async:
            first, *calls = calls
            late.append(ToolResult(first.id, say(300), failed=chance.random() < 0.5))
            begun = Message(Role.TOOL, results=(ToolResult(first.id, "Begun.", is_running=True),))
            messages += [begun] if api == "messages" else [] if calls else [Message(Role.USER, (say(10),))]
        for call in calls:
            most = 2 * window if chance.random() < 0.04 else 500
            messages.append(Message(Role.TOOL, results=(ToolResult(call.id, say(most)),)))
    return messages


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(("api", "cloud"), SERVED)
async def test_valid_stable_and_faithful(start_proxy, provider, api, cloud, seed):
    chance = random.Random(f"{api}{cloud}{seed}")
    provider.window_tokens = window = chance.choice([4000, 7000])
    proxy = await start_proxy(
        context_window=window,
        keep_turns=chance.randint(1, 6),
        flatten_tool_calls=chance.choice(["completed", "all", "none"]),
        summarizer=chance.choice(["same", "none"]),
    )
    provider.hides_thinking = hidden = chance.random() < 0.5
    client = await proxy.client(api, cloud=cloud, stream=chance.random() < 0.5, hides_thinking=hidden)
    messages = generated(chance, window, api)
    demand = DEMANDS[api][seed % len(DEMANDS[api])]
    provider.backend, previous, compacted = demand.backend, [], 0
    for at, reply in enumerate(messages):
        if reply.role is not Role.ASSISTANT:
            continue
        provider.script = lambda _, reply=reply: ScriptedReply(reply.text, reply.calls, reply.reasoning)
        answer = await demand.send(client, messages[:at], TOOLS)
        forwarded, note = provider.calls[-1].prompt, answer.headers["x-pleat-compaction"]
        assert not answer.error
        blocks = [replace(block, marker_seconds=0) for block in forwarded.blocks]
        if note.startswith("compacted"):
            compacted += 1
        else:
            assert blocks[: len(previous)] == previous, note
        previous = blocks
        words = [m.text for m in messages[:at] if m.role is Role.USER]
        promised = [m.text for m in messages[:1]] + words[:1] + words[-1:]
        promised += [text[text.index("@pin") :] for text in words if "@pin" in text]
        assert [text for text in promised if text not in forwarded.text] == []
    assert compacted
    faults = [fault for call in provider.received for fault in call.prompt.faults]
    # Only a refusal can show that a model takes no `stream_options`.
    assert [fault for fault in faults if not fault.endswith("supplied: stream_options")] == []
    for own in provider.summaries:
        assert demand.marked.items() <= own.body.items() and not runnable_tools(own)
        assert all(own.headers.get(name) == value for name, value in MARKED_HEADER.items())
