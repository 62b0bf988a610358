"""Whether a pause has cost the provider's cache follows the model, and what its usage has shown."""

from dataclasses import replace

import pytest

from proxy.simulator import coding_run, request_body
from proxy.upstream.prompt_cache import Lifetimes
from tests.support.folding import PRICES, for_money, request_of
from tests.support.histories import agent_run, growing, prose, system, user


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


async def test_a_last_message_that_can_take_no_marker_does_not_shorten_the_hour(start_proxy, provider):
    now, run = [1_790_000_000.0], coding_run(60)
    proxy = await start_proxy(
        clock=lambda: now[0], summarizer="none", saving_floor_tokens=20_000, saving_patience=50
    )
    client, reminder = (
        await proxy.client("messages"),
        {**system("Be brief."), "clear_at": "next_user_message"},
    )
    for history, pause_seconds in zip(list(run.histories())[-3:], (5, 305, 3700), strict=True):
        now[0] += pause_seconds
        body = request_body("messages", history, run.tools, long_cache=True)
        answer = await client.post(body | {"messages": [*body["messages"], reminder]})
        assert ("cache has expired" in answer.headers["x-pleat-compaction"]) == (pause_seconds > 3600)


def marked(**ttl):
    return [user([{"type": "text", "text": "Hi", "prompt_cache_breakpoint": {"mode": "explicit", **ttl}}])]


@pytest.mark.parametrize(
    ("fields", "seconds"),
    [
        ({"model": "gpt-4o"}, None),
        ({"model": "gpt-4o", "prompt_cache_retention": "24h"}, 1800),
        ({"model": "gpt-5.5"}, 1800),
        ({"model": "gpt-5", "prompt_cache_retention": "in_memory"}, None),
        ({"prompt_cache_options": {"ttl": "12h"}, "messages": marked()}, 43_200),
        ({"prompt_cache_options": {"ttl": "12h"}, "messages": marked(ttl="30m")}, 1800),
        ({"messages": marked(ttl="12h")}, 43_200),
    ],
)
def test_openais_lifetimes(fields, seconds):
    request = request_of({"model": "gpt-6.2-sol", "messages": [user("Hi")]} | fields)
    assert request.wire.cache_lifetime_seconds(request, writes_billed=False) == seconds


def first_due(history_of, **options):
    return next(turns for turns in range(10, 200, 2) if for_money(history_of(turns), **options))


def test_an_opening_that_is_no_longer_cached_is_priced():
    def history(turns):
        return [system(prose(15_000)), *agent_run(turns, command="make")[1:]]

    assert first_due(history, prices=replace(PRICES, opening_is_cached=False)) > 1.3 * first_due(history)


def test_the_cache_that_a_folded_tool_search_voids_is_priced():
    def history(turns, deferred):
        run = coding_run(turns + 1, file_functions=6)
        body = request_body("messages", run.messages[:-1], run.tools) | {"system": prose(15_000)}
        body["tools"].append({"name": "deploy", "input_schema": {}, "defer_loading": deferred})
        body["messages"][2]["content"][0]["content"] = [{"type": "tool_reference", "tool_name": "deploy"}]
        return body

    plain, voiding = (first_due(lambda turns, d=d: history(turns, d), api="messages") for d in (False, True))
    assert voiding > 1.3 * plain
