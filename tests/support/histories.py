"""Chat Completions histories, written as a client would send them."""

import json
import random

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "bash",
            "parameters": {"type": "object", "properties": {"command": {"type": "string"}}},
        },
    }
]
_WORDS = "the parser reads each line and keeps a count of open brackets until the test suite is green".split()  # noqa: SIM905


def prose(words, seed=0):
    chance = random.Random(seed)
    return "".join(chance.choice(_WORDS) + ("\n" if at % 12 == 11 else " ") for at in range(words))


def system(text="You are a careful engineer."):
    return {"role": "system", "content": text}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def tool_turn(number, *outputs, words=300, command="", **fields):
    """A reply with a call for each output, and the results."""
    outputs = outputs or (f"output {number}\n{prose(words, number)}",)
    calls = [
        {
            "id": f"call_{number}_{at}",
            "type": "function",
            "function": {
                "name": "bash",
                "arguments": json.dumps({"command": command or f"cat part{number}.txt"}),
            },
        }
        for at in range(len(outputs))
    ]
    results = [
        {"role": "tool", "tool_call_id": c["id"], "content": o} for c, o in zip(calls, outputs, strict=True)
    ]
    return [assistant(f"Reading part {number}.", tool_calls=calls, **fields), *results]


def tool_turns(start, end, **options):
    return [message for number in range(start, end) for message in tool_turn(number, **options)]


def agent_run(turns, task="Fix the parser.", **options):
    return [system(), user(task), *tool_turns(0, turns, **options)]


def growing(messages):
    """The history before each reply, and then the whole of it."""
    ends = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    return [messages[:end] for end in [*ends, len(messages)]]


async def play(proxy, messages, start=0, **fields):
    """Send the history call by call. Every call must go through."""
    responses = []
    for history in growing(messages)[start:]:
        responses.append(response := await proxy.chat(history, tools=TOOLS, **fields))
        assert response.status == 200, response.data
    return responses


def compactions(responses):
    return [r for r in responses if r.headers["x-pleat-compaction"].startswith("compacted")]
