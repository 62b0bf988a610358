"""Notice an agent that is going round in circles, and raise the event `loop`."""

import asyncio
from typing import NamedTuple

from proxy import jsonio
from proxy.activity import find_loops
from proxy.call import Call
from proxy.faults import contained
from proxy.hashing import short_hash
from proxy.history.history import History
from proxy.spend.events import Events
from proxy.text.lines import label

_LONGEST_ROUND_TURNS = 4
_REST_TURNS = 4
"""After a look, a conversation is left alone for so many turns. The next look covers those too."""
_SLACK_TOKENS = 8


class _FoundLoop(NamedTuple):
    identity: bytes
    """The same wherever in its round the loop was met."""
    tools: list[str]
    times: int
    is_running: bool
    """No other round could have begun and ended since its last."""


class LoopWatch:
    """Reads a history's latest turns, in a thread, only where their sizes repeat."""

    def __init__(self, events: Events) -> None:
        self._events = events
        self._looks: set[asyncio.Task[None]] = set()

    def consider(self, call: Call) -> None:
        history, times, labels = call.request.history, call.settings.loop_repeats, call.labels
        if not times or len(history.turn_starts) < times:
            return
        looked_at = call.thread.loop.looked_at_turn
        if looked_at is not None and 0 <= labels.turn - looked_at < _REST_TURNS:
            return
        if round_turns := _round_by_sizes(history, times):
            call.thread.loop.looked_at_turn = labels.turn
            look = asyncio.create_task(self._look(call, round_turns * times + _REST_TURNS))
            self._looks.add(look)
            look.add_done_callback(self._looks.discard)

    def goes_on(self, call: Call) -> bool:
        """Whether a call carries on a loop that a look has found. The call is not read for it."""
        loop, times = call.thread.loop, call.settings.loop_repeats
        loop.is_running = loop.is_running and bool(times and _round_by_sizes(call.request.history, times))
        return loop.is_running

    async def close(self) -> None:
        await asyncio.gather(*self._looks)

    async def _look(self, call: Call, turns: int) -> None:
        labels, times = call.labels, call.settings.loop_repeats
        with contained("looking for a loop"):
            history = call.request.history
            loops = await asyncio.to_thread(_loops, history, turns, times)
            call.thread.loop.is_running = any(loop.is_running for loop in loops)
            for loop in loops:
                identity = labels.caller, labels.conversation, loop.identity
                detail = {"tools": loop.tools, "times": loop.times, "turn": labels.turn - 1}
                self._events.raise_once("loop", identity, labels, **detail)


def _round_by_sizes(history: History, times: int) -> int:
    """The most turns in a round that the latest turns' last messages repeat, going by size. 0 if none."""
    ends = [*history.turn_starts[1:][-_LONGEST_ROUND_TURNS * times :], len(history)]
    sizes = [history.entries[end - 1].tokens for end in ends]
    for length in range(min(_LONGEST_ROUND_TURNS, len(sizes) // times), 0, -1):
        last = sizes[-length * times :]
        if all(abs(a - b) <= _SLACK_TOKENS + a // 8 for a, b in zip(last, last[length:], strict=False)):
            return length
    return 0


def _loops(history: History, turns: int, least_times: int) -> list[_FoundLoop]:
    first = max(1, len(history.turn_starts) + 1 - turns)
    actions = [action for turn in history.turns(first) for action in turn.actions]
    found = []
    for loop in find_loops(actions):
        if loop.times >= least_times:
            calls = [actions[step].call for step in loop.steps]
            spelled = {jsonio.dumps([call.tool, call.arguments], sort_keys=True) for call in calls}
            tools = sorted({label(call.tool) for call in calls})
            is_running = len(actions) - loop.last_step <= max(len(loop.steps), 2)
            found.append(_FoundLoop(short_hash(b"".join(sorted(spelled))), tools, loop.times, is_running))
    return found
