"""Conversations that have had only their first call: each waits for a retry, or for a call that goes on."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from proxy.bounded import Cache, Memory
from proxy.ledger.rows import random_hex
from proxy.ledger.write_queue import WriteQueue
from proxy.server.history_keys import ID_CHARS, HistoryKeys
from proxy.store.gateway import StoreGateway
from proxy.store.records import Record, RunRecord, StartRecord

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

    @property
    def has_failed(self) -> bool:
        return self.outcome not in ("ok", "")


@dataclass(slots=True)
class _Asked:
    """The latest starts with one question."""

    starts: list[Start] = field(default_factory=list)
    failed: list[Start] = field(default_factory=list)
    """Those that a retry may take up, the latest first."""


class Starts:
    """Keeps the starts in memory and in the database."""

    def __init__(self, gateway: StoreGateway, queue: WriteQueue, memory: Memory) -> None:
        self._gateway, self._queue = gateway, queue
        self._by_question: Cache[str, _Asked] = Cache(memory)
        self._unwritten: list[StartRecord] = []
        self._writing: asyncio.Task[None] | None = None
        self._turn_to_write = asyncio.Lock()

    async def load(self, now_ms: int) -> None:
        """Take up the first calls that failed shortly before this process began."""
        stored = await self._gateway.read(lambda store: store.failed_starts(now_ms - _RETRY_MS))
        for record, outcome in stored or ():
            self._remember(start := Start(record))
            self.end(start, outcome)

    async def begin(self, keys: HistoryKeys, at_ms: int, *, shared: bool) -> Start:
        """A start for this call. The retry of a failed call takes up that call's.

        Where other processes `shared` the traffic, one of them may have had that call.
        """
        question, prompt = keys.question(keys.turns + 1), keys.prompt(keys.turns + 1)
        asked = self._by_question.get(question)
        for start in await self.waiting([question]) if shared else asked.failed if asked else ():
            record = start.record
            if (
                start.has_failed
                and not record.continued
                and record.prompt == prompt
                and at_ms - record.at_ms < _RETRY_MS
            ):
                start.outcome = ""
                self._remember(start)
                return start
        name, system = random_hex(ID_CHARS), keys.system if keys.turns else ""
        start = Start(
            StartRecord(name, at_ms, keys.caller, question, prompt, audience=keys.audience, system=system)
        )
        self._remember(start, is_new=True)
        return start

    def end(self, start: Start, outcome: str) -> None:
        start.outcome = outcome
        if start.has_failed and (asked := self._by_question.get(start.record.question)):
            others = [other for other in asked.failed if other.has_failed and other is not start]
            asked.failed = [start, *others][:_REMEMBERED]

    async def waiting(self, questions: Sequence[str]) -> list[Start]:
        """The starts with these questions that nothing has continued, latest first."""
        stored = await self._gateway.read(lambda store: store.open_starts(questions)) or []
        found = {record.conversation: Start(record, outcome) for record, outcome in stored}
        for asked in filter(None, map(self._by_question.get, questions)):
            for start in asked.starts:
                # Another process may have retried it since.
                if (other := found.get(start.record.conversation)) and other.outcome == "ok":
                    start.outcome = "ok"
                found[start.record.conversation] = start
        waiting = [start for start in reversed(found.values()) if not start.record.continued]
        return sorted(waiting, key=lambda start: -start.record.at_ms)

    async def go_on(self, keys: HistoryKeys, at_ms: int, known: str = "") -> str:
        """The conversation whose first call this history answers, which no other can then take. Or empty.

        A history with a `known` conversation leaves it only for a new run of the very same prompt.
        """
        questions = {reply: keys.question(reply) for reply in keys.replies}
        waiting = await self.waiting(list(questions.values()))
        for reply, question in questions.items():
            prompt = keys.prompt(reply)
            starts = [
                start
                for start in waiting
                if start.record.question == question
                and start.outcome in _CHANCE_TO_GO_ON
                and (not known or (start.record.prompt == prompt and start.outcome == "ok"))
            ]
            starts.sort(
                key=lambda start: (
                    start.record.prompt != prompt,
                    bool(start.record.system) and start.record.system != keys.system,
                    -_CHANCE_TO_GO_ON[start.outcome],
                )
            )
            if starts and (
                name := await self.claim(keys, reply, starts, at_ms, again=bool(known) or reply > 1)
            ):
                return name
        return known

    async def claim(
        self, keys: HistoryKeys, reply: int, starts: list[Start], at_ms: int, *, again: bool
    ) -> str:
        """Give the run that a reply began to the first of these starts that is free."""
        run = RunRecord(keys.run(reply), keys.prompt(reply), 0, at_ms)
        records = [start.record for start in starts]
        free = [replace(record, continued=True) for record in records if not record.continued][:1]
        queued: list[Record] = [*(replace(run, conversation=record.conversation) for record in free), *free]
        name = await self._queue.write_now(
            lambda store: store.claim_start(run, records, again=again), *queued
        )
        if name is None:
            name = free[0].conversation if free else ""
        for start in starts:
            if start.record.conversation == name:
                start.record = replace(start.record, continued=True)
                self._remember(start)
        return name

    def store(self, record: StartRecord, *, at_once: bool) -> asyncio.Task[None] | None:
        """Store a start. `at_once` gives a task that ends when other processes can see it."""
        if not at_once:
            self._queue.append_soon(record)
            return None
        self._unwritten.append(record)
        self._writing = self._writing or asyncio.create_task(self._write())
        return self._writing

    async def _write(self) -> None:
        async with self._turn_to_write:  # those that arrive meanwhile go in one transaction
            records, self._unwritten, self._writing = self._unwritten, [], None
            await self._queue.write_now(lambda store: store.add_starts(records), *records)

    def _remember(self, start: Start, *, is_new: bool = False) -> None:
        asked = self._by_question.get(start.record.question) or _Asked()
        if is_new or not any(other is start for other in asked.starts):
            asked.starts = [*asked.starts, start][-_REMEMBERED:]
        self._by_question.put(start.record.question, asked, _START_BYTES * (len(asked.starts) + 1))
