"""What Pleat cannot see or count, it learns from the provider's usage and errors."""

import re
from dataclasses import replace

import pytest
from aiohttp import web

from proxy.history.message import Role
from proxy.simulator import Tariff, coding_run
from tests.support.histories import assistant, compactions, growing, play, prose, user

TELUGU = "ఈ ప్రశ్నకు సమాధానం చెప్పండి మరియు వివరాలు ఇవ్వండి "


def thinking_run(turns):
    """A run whose thinking is three times all its visible text."""
    run = coding_run(turns, seed=3)
    for at, message in enumerate(run.messages):
        if message.role is Role.ASSISTANT:
            results = [result.text for later in run.messages[at + 1 : at + 2] for result in later.results]
            chars = 3 * len("".join([message.text, *results, *(call.arguments for call in message.calls)]))
            run.messages[at] = replace(message, reasoning=prose(chars, at)[:chars])
    return run


def refused(provider):
    return [call for call in provider.calls if call.status != 200]


@pytest.mark.parametrize("api", ["messages", "gemini"])
async def test_300_turns_of_hidden_thinking_stay_in_the_window(start_proxy, provider, api):
    run, prices = thinking_run(300), {"input_usd_per_mtok": 4, "output_usd_per_mtok": 20}
    provider.hides_thinking, provider.window_tokens, provider.script = True, 64_000, run.script
    provider.prices, provider.cuts_replies = Tariff.of("4", "20"), False
    proxy = await start_proxy(context_window=64_000, saving_floor_tokens=10**6, models={"*": prices})
    client = await proxy.client(api, hides_thinking=True)
    for history in run.histories():
        assert not (await client.send(history, run.tools)).error
    await proxy.summaries_done()
    assert not refused(provider) and max(call.tokens for call in provider.calls) > 50_000
    assert b'"thinking":"the' not in provider.calls[5].raw and len(proxy.checkpoints()) > 5
    assert sum(row.cost_nanos for row in proxy.rows()) == provider.billed_usd * 10**9
    # The saving is measured against the original, so its hidden part must be known too.
    _, original_tokens = provider.measure(api, client.body(history, run.tools))
    assert proxy.rows("client")[-1].tokens_original == pytest.approx(original_tokens, rel=0.1)


async def test_a_history_that_is_joined_past_the_window_takes_one_refusal(start_proxy, provider):
    run = thinking_run(36)
    provider.hides_thinking, provider.window_tokens, provider.count_factor = True, 64_000, 1.3
    client = await (await start_proxy(context_window=64_000)).client("messages", hides_thinking=True)
    assert not (await client.send(run.messages[:-1], run.tools)).error
    assert len(refused(provider)) <= 1


def in_telugu(turns):
    said = [f"{turn} {TELUGU * 4}" for turn in range(2 * turns + 1)]
    return [assistant(text) if at % 2 else user(text) for at, text in enumerate(said)]


def spoken(turns):
    replies = [assistant(None, audio={"id": f"audio_{turn}"}) for turn in range(turns)]
    return [user("Hello."), *(m for turn, reply in enumerate(replies) for m in (reply, user(f"And {turn}?")))]


@pytest.mark.parametrize("states_size", [False, True])
@pytest.mark.parametrize("first_turn", [0, 45])
@pytest.mark.parametrize("history", [in_telugu(60), spoken(60)], ids=["telugu", "audio"])
async def test_what_counts_far_more_than_it_looks_is_compacted(
    start_proxy, provider, vocabulary, history, first_turn, states_size
):
    async def overflow(request, received):
        said = "Your input exceeds the context window of this model."
        too_long = received.tokens > 20_000 and not states_size
        return web.json_response({"error": {"message": said}}, status=400) if too_long else None

    provider.count = lambda text: len(text) // 4 + 3 * len(re.findall("[\u0c00-\u0c7f]", text))
    provider.window_tokens, provider.intercept = 20_000, overflow
    responses = await play(await start_proxy(context_window=20_000, summarizer="none"), history, first_turn)
    assert compactions(responses) and len(refused(provider)) <= (2 if first_turn else 0)


async def test_a_gateways_own_long_prompt_is_not_taken_for_a_way_of_counting(start_proxy, provider):
    provider.revise_usage = lambda _, usage: replace(usage, uncached_tokens=usage.uncached_tokens + 15_000)
    proxy = await start_proxy(context_window=60_000, summarizer="none")
    history = [user(prose(1100)), assistant("Go on."), user(prose(9000))]
    assert not compactions([await proxy.chat(messages) for messages in growing(history)])
