"""A long history is read for what it needs while the provider answers."""

import asyncio
import threading
from dataclasses import replace

import msgspec
import pytest

from proxy.compaction import outlook
from proxy.compaction.background import MOST_RUNNING
from proxy.compaction.checkpoint.view import Written
from proxy.compaction.policy.rules import Needs
from proxy.sizing import counter
from tests.support.histories import agent_run, compactions, play, tool_turn

LONG = agent_run(40, words=900)


@pytest.fixture
def may_read(monkeypatch):
    """Holds up the reading of a history until it is set."""
    allowed, needs_of = threading.Event(), outlook.needs_of
    monkeypatch.setattr(outlook, "needs_of", lambda *given: allowed.wait(30) and needs_of(*given))
    yield allowed
    allowed.set()


async def test_the_call_goes_before_its_history_is_read_and_the_summary_follows(
    start_proxy, provider, may_read
):
    proxy = await start_proxy()
    (first,) = await play(proxy, LONG, start=-1, model="gpt-5")
    assert "is being weighed" in first.headers["x-pleat-compaction"] and not provider.summaries
    may_read.set()
    await proxy.summaries_done()
    assert len(provider.summaries) == 1
    (second,) = await play(proxy, LONG + tool_turn(40), start=-1, model="gpt-5")
    assert "carrying old turns" in second.headers["x-pleat-compaction"] and compactions([second])


async def test_a_quick_next_call_waits_for_the_reading(start_proxy, provider, may_read):
    proxy = await start_proxy()
    await play(proxy, LONG, start=-1, model="gpt-5")
    asyncio.get_running_loop().call_later(0.2, may_read.set)
    (second,) = await play(proxy, LONG + tool_turn(40), start=-1, model="gpt-5")
    assert "a summary is being written" in second.headers["x-pleat-compaction"]
    await proxy.summaries_done()
    assert len(provider.summaries) == 1


async def test_a_history_that_is_counted_after_its_reading_is_not_read_again(start_proxy, monkeypatch):
    may_count, counted, count_later = asyncio.Event(), asyncio.Event(), counter.TokenCounter._count_later

    async def count_when_allowed(*given):
        await may_count.wait()
        await count_later(*given)
        counted.set()

    monkeypatch.setattr(counter.TokenCounter, "_count_later", count_when_allowed)
    proxy = await start_proxy()
    await play(proxy, LONG, start=-1, model="gpt-5")
    await proxy.summaries_done()
    may_count.set()
    await counted.wait()
    readings = []
    monkeypatch.setattr(outlook, "needs_of", lambda *given: readings.append(given))
    (second,) = await play(proxy, LONG + tool_turn(40), start=-1, model="gpt-5")
    await proxy.summaries_done()
    assert compactions([second]) and not readings


async def test_unfolded_text_makes_a_reading_stale(start_proxy, monkeypatch):
    views, by_sizes = [], outlook.Outlook.by_sizes
    monkeypatch.setattr(
        outlook.Outlook, "by_sizes", lambda *given: views.append(given[2]) or by_sizes(*given)
    )
    proxy = await start_proxy(threshold=20_000, summarizer="none")
    await play(proxy, LONG + tool_turn(40), start=-2, model="gpt-5")
    view = views[-1]
    length, tokens = len(view.request.history), view.tokens()
    reading = outlook._Reading(Needs(tokens=0), length, view.request.history.key(length), tokens)
    layout = msgspec.structs.replace(view.layout, pieces=[*view.layout.pieces, Written(b"", tokens // 2)])
    unfolded = replace(view, checkpoint=replace(view.checkpoint, layout=layout))
    assert reading.is_recent(view) and not reading.is_recent(unfolded)


async def test_no_summary_is_bought_if_the_files_in_use_would_not_fit(start_proxy, provider, monkeypatch):
    monkeypatch.setattr(outlook, "needs_of", lambda *_: Needs(tokens=10**6))
    proxy = await start_proxy()
    (first,) = await play(proxy, LONG, start=-1, model="gpt-5")
    await proxy.summaries_done()
    assert "is being weighed" in first.headers["x-pleat-compaction"] and not provider.summaries


async def test_only_a_few_histories_are_held_for_reading(start_proxy, may_read):
    proxy = await start_proxy()

    async def note(number):
        history = [LONG[0], {"role": "user", "content": f"Fix bug {number}."}, *LONG[2:]]
        (answer,) = await play(proxy, history, start=-1, model="gpt-5")
        return answer.headers["x-pleat-compaction"]

    assert all(["is being weighed" in await note(number) for number in range(MOST_RUNNING)])
    asyncio.get_running_loop().call_later(1, may_read.set)
    assert "is being weighed" not in await note(MOST_RUNNING) and may_read.is_set()
