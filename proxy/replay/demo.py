"""Scripted agent runs through the real proxy, with its default settings."""

import random
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import accumulate, count

from proxy.history.message import Message, Role
from proxy.jsonio import JsonObject
from proxy.ledger.money import usd
from proxy.replay.document import bills
from proxy.replay.logs.reader import SavedConversation
from proxy.replay.logs.saved import calls_of
from proxy.replay.offline import load_prices, load_tokenizer, offline_proxy
from proxy.replay.player import Player
from proxy.replay.sample import saved_stretches
from proxy.replay.survey import Progress
from proxy.settings import load_settings
from proxy.simulator import Api, coding_run

_RUNS: tuple[tuple[str, str, Api, int, str], ...] = (
    ("exact-amounts", "gpt-5.4", "chat", 160, "Move the shop from floats to exact amounts."),
    ("refund-rounding", "claude-sonnet-4-6", "messages", 70, "Refunds are a cent short. Find out why."),
    ("tariff-tests", "gpt-5.4-mini", "responses", 30, "Get the tariff tests passing again."),
)
_PAUSE_SECONDS = (4, 40)


@asynccontextmanager
async def running_demo(port: int, progress: Progress) -> AsyncIterator[JsonObject]:
    """Play each run without Pleat and with it, and yield the figures.

    The proxy serves until the block ends.
    """
    settings, done = load_settings(environ={}), count(1)
    calls = [call for seed, run in enumerate(_RUNS) for call in calls_of(_conversation(seed, *run))]
    find_price, stretches = load_prices(settings), saved_stretches(calls)
    for call in calls:
        call.price = find_price(call.model, time.time(), "")
    tokenizer = load_tokenizer(settings)
    player = Player(settings, tokenizer.count, lambda: progress("Replaying", next(done) / (2 * len(calls))))
    async with player.provider as provider:
        runs = {stretch: await player.give_usage(stretch) for stretch in stretches}
        # The runs end now, so that the dashboard shows them as the last few hours.
        player.now = time.time() - sum(stretch.calls[-1].at_seconds for stretch in stretches)
        provider.strict = True
        async with offline_proxy(settings, provider.url, player.clock, port=port, transcripts=True) as proxy:
            played = [await player.play(stretch, own_calls, proxy) for stretch, own_calls in runs.items()]
            ledger_usd = usd(await proxy.booked_nanos(len(calls)))
            yield bills(played) | {"ledger_usd": ledger_usd, "dashboard_url": proxy.dashboard_url}


def _conversation(seed: int, name: str, model: str, api: Api, turns: int, request: str) -> SavedConversation:
    run, pauses = coding_run(turns, seed), random.Random(seed)
    run.messages[1] = Message(Role.USER, (f"{request} {run.messages[1].text}",))
    conversation = SavedConversation(name, run.messages, run.tools, model, api)
    times = accumulate(pauses.uniform(*_PAUSE_SECONDS) for _ in conversation.replies)
    conversation.seconds = dict(zip(conversation.replies, times, strict=True))
    return conversation
