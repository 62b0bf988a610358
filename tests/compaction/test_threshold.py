"""Over a threshold, Pleat forwards a summary plus the last N turns."""

import json
import random
import re

import pytest

from proxy.history.message import Message, Role, ToolCall, ToolResult
from proxy.simulator import APIS, Tool
from tests.reports.test_commands import pleat
from tests.support.histories import agent_run, compactions, play, prose, system, tool_turns, user

TOOLS = [Tool(name, "A tool.", {"type": "object", "properties": {}}) for name in ("get_order", "bash")]


def random_turn(chance, number, most_words):
    """A turn, and the texts that it holds. The first of them is its mark."""
    texts = [
        f"mark-{number}-{at}. {prose(chance.randint(5, most_words // 3), number)}".strip() for at in range(3)
    ]
    if chance.random() < 0.2:
        return [Message(Role.ASSISTANT, (texts[0],)), Message(Role.USER, (f"Go on after {number}.",))], texts[
            :1
        ]
    calls = [
        ToolCall(f"call_{number}_{at}", chance.choice(TOOLS).name, json.dumps({"command": f"look {number}"}))
        for at in range(chance.randint(1, 3))
    ]
    results = tuple(ToolResult(call.id, text) for call, text in zip(calls, texts, strict=False))
    return [Message(Role.ASSISTANT, (), tuple(calls)), Message(Role.TOOL, results=results)], texts[
        : len(calls)
    ]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("api", APIS)
async def test_the_last_n_turns_are_whole_and_a_summary_has_read_all_before(start_proxy, provider, api, seed):
    chance = random.Random(f"{api}{seed}")
    keep_turns, most_words = chance.randint(1, 8), chance.choice([150, 300, 600])
    threshold = 2000 + chance.randint(2, 3) * (keep_turns + 1) * most_words
    flatten = chance.choice(["completed", "all", "none"])
    proxy = await start_proxy(threshold=threshold, keep_turns=keep_turns, flatten_tool_calls=flatten)
    client, history, turns, compacted = (
        await proxy.client(api),
        [Message(Role.USER, ("Check the orders.",))],
        [],
        0,
    )
    while compacted < 3:
        messages, texts = random_turn(chance, len(turns) + 1, most_words)
        history, turns = history + messages, [*turns, texts]
        answer = await client.send(history, TOOLS)
        assert not answer.error
        compacted += answer.headers["x-pleat-compaction"].startswith("compacted")
        prompt, read = provider.calls[-1].prompt.text, "".join(one.prompt.text for one in provider.summaries)
        assert all(text in prompt for texts in turns[-keep_turns - 1 :] for text in texts)
        missing = [
            number for number, texts in enumerate(turns, 1) if not all(text in prompt for text in texts)
        ]
        covered = int(found[1]) if (found := re.search(r"A summary of turns 1-(\d+)", prompt)) else 0
        assert max(missing, default=0) <= covered
        assert all(text in read for texts in turns[:covered] for text in texts)
        assert provider.calls[-1].tokens <= 1.05 * threshold
        if chance.random() < 0.7:  # a summary is sometimes still being written when the next call comes
            await proxy.summaries_done()


@pytest.mark.parametrize(
    ("api", "model"), [*((api, "") for api in APIS), ("chat", "gpt-6.2-sol"), ("responses", "gpt-6.2-sol")]
)
async def test_a_call_that_compacts_reads_the_head_from_the_cache(start_proxy, provider, api, model):
    chance, proxy = random.Random(0), await start_proxy(threshold=12_000, summarizer="none")
    client, provider.bills_cache_writes = await proxy.client(api, model=model), bool(model)
    history = [Message(Role.SYSTEM, (prose(3000),)), Message(Role.USER, (prose(2000, 1),))]
    await client.send(history, TOOLS)
    head_tokens, compacted = provider.calls[-1].tokens, 0
    while compacted < 2:
        history += random_turn(chance, len(history), 600)[0]
        if (await client.send(history, TOOLS)).headers["x-pleat-compaction"].startswith("compacted"):
            compacted += 1
            assert provider.calls[-1].usage.cache_read_tokens > 0.95 * head_tokens


async def test_a_threshold_that_the_system_text_fills_is_met_as_far_as_it_can_be(start_proxy, provider):
    proxy = await start_proxy(threshold=4000)
    responses = await play(proxy, [system(prose(3000)), user("Go."), *tool_turns(0, 30, words=250)])
    assert 3 <= len(compactions(responses)) <= 10
    assert max(call.tokens for call in provider.calls) < 7000
    await proxy.stop()
    assert len(proxy.logged("threshold_unmet")) == 1
    for command in ("show", "report"):
        assert "the threshold of 4,000 cannot be met" in " ".join(pleat(proxy.settings, command).split())


async def test_a_visit_to_a_small_model_takes_nothing_from_the_large_one(start_proxy, provider):
    proxy, history = await start_proxy(models={"small": {"context_window": "4k"}}), agent_run(18)
    await play(proxy, history[:-4], start=-2)
    assert compactions(await play(proxy, history[:-2], start=-1, model="small"))
    await play(proxy, history, start=-1)
    assert provider.calls[-1].body["messages"] == history


async def test_no_summary_is_bought_at_a_passing_models_price(start_proxy, provider):
    proxy, history = await start_proxy(threshold=6000), agent_run(40)
    for turns in range(1, 41):
        await play(
            proxy, history[: 2 + 2 * turns], start=-1, model="gpt-4o-mini" if turns % 4 else "gpt-5-pro"
        )
    assert {summary.body["model"] for summary in provider.summaries} == {"gpt-4o-mini"}


@pytest.mark.parametrize(("model", "read_share"), [("gpt-4o", 0.5), ("gpt-5", 0.1)])
async def test_a_summary_is_asked_for_in_the_cheaper_way(start_proxy, provider, model, read_share):
    await play(await start_proxy(threshold="30k"), agent_run(23, words=1100), model=model)
    (summary,) = provider.summaries
    before = provider.received[provider.received.index(summary) - 1]
    cached_tokens = summary.usage.cache_read_tokens
    assert summary.tokens - cached_tokens * (1 - read_share) < before.tokens * read_share + 1000
    assert bool(cached_tokens) == (model == "gpt-5")
