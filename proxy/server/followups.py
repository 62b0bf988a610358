"""What follows a call without holding it up: its transcript, its events, and a handoff brief."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import structlog

from proxy import jsonio
from proxy.bounded import Memory
from proxy.call import Call
from proxy.compactor import Plan
from proxy.faults import contained
from proxy.hashing import encoded, short_hash
from proxy.history.findings import find_loops
from proxy.history.history import History
from proxy.ledger.events import Events
from proxy.ledger.transcripts import Transcriber, Transcripts
from proxy.reports.handoff import handoff_from_turns
from proxy.store.gateway import StoreGateway
from proxy.store.records import CallRecord
from proxy.text import label
from proxy.textfile import write_privately
from proxy.wire.reply import Reply

_WAITING_BYTES = 2**28

_LONGEST_ROUND_TURNS = 4
_REST_TURNS = 4
"""After a look, a conversation is left alone for so many turns. The next look covers those too."""
_SLACK_TOKENS = 8
log = structlog.get_logger()


class FollowUps:
    """Raises a conversation's context events, and writes its files in a thread."""

    def __init__(self, data_dir: Path, events: Events, gateway: StoreGateway, memory: Memory) -> None:
        self._gateway = gateway
        self._events, self.loops = events, LoopWatch(events)
        self._transcripts = Transcripts(data_dir)
        self._transcriber = Transcriber(self._transcripts, memory)
        self._thread = ThreadPoolExecutor(1, "pleat-files")
        self._waiting_bytes = 0

    def start(self, plan: Plan, row: CallRecord, reply: Reply | None) -> None:
        call = plan.call
        if call.settings.transcripts:
            items, url = reply.items if reply else [], call.target.upstream.base_url
            append = partial(
                self._transcriber.append, call.request, row, items, plan.compaction, url, call.target.headers
            )
            self._later(call, row, "the transcript", append)
        if row.outcome == "ok":
            self.loops.consider(call)
        if self._entered_level(call, row) == "critical" and call.settings.handoff_on_critical:
            self._later(call, row, "the handoff brief", lambda: self._write_handoff(plan))

    async def close(self) -> None:
        await self.loops.close()
        await asyncio.to_thread(self._thread.shutdown)

    def _entered_level(self, call: Call, row: CallRecord) -> str | None:
        """The context level that the client's own history has newly reached, which is raised as an event."""
        share = row.tokens_original / row.window_tokens if row.window_tokens else 0
        level = "warning" if share >= call.settings.context_warning_at else "normal"
        level = "critical" if share >= call.settings.context_critical_at else level
        if level == call.thread.context_level:
            return None
        call.thread.context_level = level
        sizes = {"tokens": row.tokens_original, "window_tokens": row.window_tokens}
        identity = (row.conversation, level)
        return (
            level
            if self._events.raise_once("context_level", identity, call.labels, level=level, **sizes)
            else None
        )

    def _write_handoff(self, plan: Plan) -> None:
        conversation, checkpoint = plan.call.labels.conversation, plan.view.checkpoint
        turns = plan.call.request.history.turns()
        brief = handoff_from_turns(conversation, turns, checkpoint.record if checkpoint else None)
        write_privately(path := self._transcripts.handoff_path(conversation), encoded(brief))
        log.info("a handoff brief was written", conversation=conversation, file=str(path))

    def _later(self, call: Call, row: CallRecord, what: str, work: Callable[[], None]) -> None:
        size_bytes = len(call.request.body)
        if self._waiting_bytes + size_bytes > _WAITING_BYTES:
            # The next call brings the same messages again.
            log.warning(
                f"{what} is skipped for one call, since the disk is behind",
                conversation=call.labels.conversation,
            )
            return

        loop = asyncio.get_running_loop()

        def is_forgotten() -> bool:
            asking = self._gateway.read(lambda store: store.is_forgotten(row))
            return bool(asyncio.run_coroutine_threadsafe(asking, loop).result())  # an outage costs no file

        def run() -> None:
            with contained(what):
                if not is_forgotten():
                    work()
                    if is_forgotten():  # `pleat forget` came in between, and may have missed the file
                        self._transcripts.delete(row.conversation)

        def done(_: object) -> None:
            self._waiting_bytes -= size_bytes

        self._waiting_bytes += size_bytes
        loop.run_in_executor(self._thread, run).add_done_callback(done)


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
