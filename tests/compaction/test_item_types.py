"""Histories with every kind of item that the SDKs define stay valid and stable, under every limit."""

import random
from dataclasses import replace
from typing import Required, get_args, get_origin

import pytest
from anthropic.types.beta import BetaContentBlockParam
from openai.types.chat import ChatCompletionContentPartParam, ChatCompletionMessageParam
from openai.types.responses import ResponseInputItemParam
from typing_extensions import get_type_hints, is_typeddict

from proxy.simulator import APIS, Limits
from tests.support.histories import prose
from tests.support.item_types import TURNS, body

# Thinking needs the provider's signature, so test_promises.py has it. test_client_compaction.py has the next
# two, and a history with a reference is left alone.
ELSEWHERE = {"thinking", "compaction", "compaction_trigger", "item_reference"}


def objects_in(value):
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [value] * isinstance(value, dict) + [found for one in inner for found in objects_in(one)]


@pytest.mark.parametrize(
    ("api", "union", "tag"),
    [
        ("chat", ChatCompletionMessageParam, "role"),
        ("chat", ChatCompletionContentPartParam, "type"),
        ("responses", ResponseInputItemParam, "type"),
        ("messages", BetaContentBlockParam, "type"),
    ],
)
def test_every_type_of_the_sdk_is_generated_with_its_required_fields(api, union, tag):
    generated = objects_in([make("n", "text") for make in TURNS[api]])
    shapes = {}
    for shape in filter(is_typeddict, get_args(union)):
        hints = get_type_hints(shape, include_extras=True)
        name = hints[tag]
        while not isinstance(name, str):
            name = get_args(name)[0]
        shapes.setdefault(name, []).append(
            {key for key, hint in hints.items() if get_origin(hint) is Required}
        )
    assert len(shapes) >= 4
    missing = [
        name
        for name in shapes.keys() - ELSEWHERE
        if not any(one.get(tag) == name and keys <= one.keys() for one in generated for keys in shapes[name])
    ]
    assert missing == []


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("api", APIS)
async def test_valid_and_stable(start_proxy, provider, api, seed):
    chance = random.Random(f"{api}{seed}")
    provider.strict_template, provider.window_tokens = False, 4000
    provider.limits = [Limits(), Limits(images=1), Limits(body_bytes=12_000)][seed % 3]
    proxy = await start_proxy(
        context_window=4000,
        keep_turns=chance.randint(1, 5),
        flatten_tool_calls=chance.choice(["completed", "all", "none"]),
        summarizer=chance.choice(["same", "none"]),
    )
    client, history, previous, compacted = await proxy.client(api), [], [], 0
    for number, make in enumerate(chance.sample(TURNS[api] * 3, 30)):
        history += make(f"n{number}", prose(chance.choice([100, 300, 300, 500]), number))
        # Now and then a compaction is forced, so that each kind of turn is also met as the newest.
        forced = {"x-pleat-compact": "force"} if chance.random() < 0.3 else {}
        answer = await client.post(body(api, history), headers=forced)
        assert not answer.error, number
        blocks = [
            replace(block, marker_seconds=0, expired=False) for block in provider.calls[-1].prompt.blocks
        ]
        note = answer.headers["x-pleat-compaction"]
        compacted += note.startswith("compacted")
        assert note.startswith("compacted") or blocks[: len(previous)] == previous, note
        previous = blocks
    assert compacted
    assert [fault for received in provider.received for fault in received.prompt.faults] == []
