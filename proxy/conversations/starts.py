"""Conversations that have had only their first call: each waits for a retry, or for a call that goes on."""

import asyncio
import contextlib
import os
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from operator import methodcaller

from msgspec.structs import replace

from proxy.bounded import BoundedCache
from proxy.conversations.trail import ID_CHARS, Trail
from proxy.spend.write_queue import WriteQueue
from proxy.store import StoreUnavailable
from proxy.store.gateway import StoreGateway
from proxy.store.records import RunRecord, StartRecord

_RETRY_MS = 15 * 60 * 1000
_REMEMBERED = 256  # for each question
_START_BYTES = 700
# The client got a reply, may have got most of one, is still getting one, or got none.
_CHANCE_TO_GO_ON = {"ok": 3, "partial": 2, "": 2, "incomplete": 1}


@dataclass(slots=True)
class Start:
    """A conversation's first call."""

    record: StartRecord
    outcome: str = ""
    """Empty while it is in flight."""


class Starts:
    """Keeps the starts in memory and in the database."""

    def __init__(self, gateway: StoreGateway, queue: WriteQueue) -> None:
        self._gateway, self._queue = gateway, queue
        self._by_question: BoundedCache[str, deque[Start]] = BoundedCache(2**24)
        self._failed: BoundedCache[str, list[Start]] = BoundedCache(2**22)
        self._unwritten: list[StartRecord] = []
        self._writing: asyncio.Task[None] | None = None
        self._turn_to_write = asyncio.Lock()
        self._used_ids: BoundedCache[str, bool] = BoundedCache(2**23)

    async def begin(self, trail: Trail, at_ms: int, *, shared: bool) -> Start:
        """A start for this call. The retry of a failed call takes up that call's.

        The first conversation to open so is named for its opening. Where other processes `shared` the
        traffic, one of them could be taking that name at this moment.
        """
        question, prompt = trail.question(trail.turns + 1), trail.prompt(trail.turns + 1)
        name = trail.prompt(1)[:ID_CHARS]
        is_first = not shared and not await self._is_used(name)
        stored = not is_first and (shared or self._by_question.get(question) is None)
        failed = await self.waiting([question]) if stored else self._failed.get(question) or []
        for start in failed:
            record = start.record
            is_open = start.outcome not in ("ok", "") and not record.continued
            if is_open and record.prompt == prompt and at_ms - record.at_ms < _RETRY_MS:
                start.outcome = ""
                self._remember(start)
                return start
        name = name if is_first else os.urandom(ID_CHARS // 2).hex()
        record = StartRecord(name, at_ms, trail.caller, question, prompt, audience=trail.audience)
        start = Start(replace(record, system=trail.system) if trail.turns else record)
        self._remember(start, is_new=True)
        return start

    def end(self, start: Start, outcome: str) -> None:
        start.outcome = outcome
        if outcome != "ok":
            others = [
                one for one in self._failed.get(start.record.question) or [] if one.outcome not in ("ok", "")
            ]
            failed = [start, *(one for one in others if one is not start)][:_REMEMBERED]
            self._failed.put(start.record.question, failed, 100 * len(failed))

    async def waiting(self, questions: Sequence[str]) -> list[Start]:
        """The starts with these questions that nothing has continued, latest first."""
        found: dict[str, Start] = {}
        with contextlib.suppress(StoreUnavailable):
            stored = await self._gateway.read_inline(lambda store: store.open_starts(questions))
            found = {record.conversation: Start(record, outcome) for record, outcome in stored}
        for question in questions:
            for start in self._by_question.get(question) or ():
                # Another process may have retried it since.
                if (other := found.get(start.record.conversation)) and other.outcome == "ok":
                    start.outcome = "ok"
                found[start.record.conversation] = start
        waiting = [start for start in reversed(found.values()) if not start.record.continued]
        return sorted(waiting, key=lambda start: -start.record.at_ms)

    async def go_on(self, trail: Trail, at_ms: int, known: str = "") -> str:
        """The conversation whose first call this history answers, which no other can then take. Or empty.

        A history with a `known` conversation leaves it only for a new run of the very same prompt.
        """
        questions = {reply: trail.question(reply) for reply in trail.replies}
        waiting = await self.waiting(list(questions.values()))
        for reply, question in questions.items():
            prompt = trail.prompt(reply)
            starts = [
                start
                for start in waiting
                if start.record.question == question
                and start.outcome in _CHANCE_TO_GO_ON
                and (not known or (start.record.prompt == prompt and start.outcome == "ok"))
            ]
            starts.sort(
                key=lambda one: (
                    one.record.prompt != prompt,
                    bool(one.record.system) and one.record.system != trail.system,
                    -_CHANCE_TO_GO_ON[one.outcome],
                )
            )
            if starts and (
                name := await self.claim(trail, reply, starts, at_ms, again=bool(known) or reply > 1)
            ):
                return name
        return known

    async def claim(self, trail: Trail, reply: int, starts: list[Start], at_ms: int, *, again: bool) -> str:
        """Give the run that a reply began to the first of these starts that is free."""
        run = RunRecord(trail.run(reply), trail.prompt(reply), 0, at_ms)
        try:
            records = [start.record for start in starts]
            name: str = await self._gateway.write(methodcaller("claim_start", run, records, again=again))
        except StoreUnavailable:
            if not (free := [start.record for start in starts if not start.record.continued]):
                return ""
            name = free[0].conversation
            self._queue.append(replace(run, conversation=name))
            self._queue.append(replace(free[0], continued=True))
        for start in starts:
            if start.record.conversation == name:
                start.record = replace(start.record, continued=True)
                self._remember(start)
        return name

    def store(self, record: StartRecord, *, at_once: bool) -> asyncio.Task[None] | None:
        """Store a start. `at_once` gives a task that ends when other processes can see it."""
        if not at_once:
            self._queue.append(record)
            return None
        self._unwritten.append(record)
        self._writing = self._writing or asyncio.create_task(self._write())
        return self._writing

    async def _write(self) -> None:
        async with self._turn_to_write:  # those that arrive meanwhile go in one transaction
            records, self._unwritten, self._writing = self._unwritten, [], None
            try:
                await self._gateway.write(lambda store: store.add_starts(records))
            except StoreUnavailable:
                for record in records:
                    self._queue.append(record)

    async def _is_used(self, name: str) -> bool:
        """Whether a conversation has this name. From now on one has."""
        if self._used_ids.get(name):
            return True
        self._used_ids.put(name, True)
        with contextlib.suppress(StoreUnavailable):
            return await self._gateway.read_inline(lambda store: store.has_conversation(name))
        return False

    def _remember(self, start: Start, *, is_new: bool = False) -> None:
        starts = self._by_question.get(start.record.question) or deque(maxlen=_REMEMBERED)
        if is_new or not any(one is start for one in starts):
            starts.append(start)
        self._by_question.put(start.record.question, starts, _START_BYTES * (len(starts) + 1))
