"""Whether a pause has cost the provider's cache follows the model, and what its usage has shown."""

import pytest

from proxy.upstream.prompt_cache import Lifetimes
from tests.support.histories import agent_run, growing


@pytest.mark.parametrize(
    ("model", "earlier_pause", "expired"),
    [("gpt-4o", 0, True), ("gpt-5.5", 0, False), ("gpt-4o", 900, False)],
)
async def test_a_pause_of_eleven_minutes(start_proxy, provider, model, earlier_pause, expired):
    now = [1_790_000_000.0]
    proxy = await start_proxy(clock=lambda: now[0], summarizer="none", saving_floor_tokens=20_000)
    *steps, _ = growing(agent_run(6, words=2000, command="make"))
    for at, history in enumerate(steps):
        now[0] += earlier_pause if at == 3 else 5
        await proxy.chat(history, model=model)
    now[0] += 660
    note = (await proxy.chat(agent_run(30, words=2000, command="make"), model=model)).headers[
        "x-pleat-compaction"
    ]
    assert ("cache has expired" in note) == expired, note


def test_two_misses_shorten_a_lifetime_and_a_later_hit_restores_it():
    lifetimes, answers = Lifetimes(), []
    for pause, hit in [(400, False), (350, False), (450, True)]:
        lifetimes.observe(pause, 600, hit=hit)
        answers.append(lifetimes.outlives(500, 600))
    assert answers == [True, False, True]
