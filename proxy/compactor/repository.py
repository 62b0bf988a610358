"""Find and keep checkpoints and summaries. While the database is away, this process's memory serves."""

import contextlib
import time
from collections import Counter, deque
from collections.abc import Callable
from operator import methodcaller
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from proxy.bounded import Cache, Memory
from proxy.call import Call
from proxy.compaction import (
    AUTO_SHARE,
    Checkpoint,
    CheckpointRecord,
    Origin,
    SummaryRecord,
    begins_with,
    end_of,
    hard_limit_tokens,
    has_results,
    increment_in,
    joined,
    origin_in,
    system_hash,
)
from proxy.ledger.write_queue import WriteQueue
from proxy.store import Store
from proxy.store.gateway import StoreGateway
from proxy.store.records import Anchor, RefusalRecord
from proxy.threads import Match
from proxy.wire.request import Request

_MOST_UNWRITTEN = 10_000
_LISTED_CHECKPOINTS = 32
"""A long chat has one for each recall, so only the longest are listed unless none of them fits."""


R = TypeVar("R", CheckpointRecord, SummaryRecord, RefusalRecord)


class CheckpointRepository:
    """The stored checkpoints and summaries, behind a cache."""

    def __init__(self, gateway: StoreGateway, queue: WriteQueue, memory: Memory) -> None:
        self._gateway, self._queue = gateway, queue
        self._records: Cache[tuple[str, str], Checkpoint | SummaryRecord] = Cache(memory)
        self._unwritten: deque[tuple[float, Anchor]] = deque(maxlen=_MOST_UNWRITTEN)
        """What went to the journal since the database was away, and when."""

    def remembered(self, call: Call) -> Match | None:
        """What the thread's previous call found, if no other process can have compacted it since."""
        found_for, match = call.thread.match or (None, None)
        return match if call.thread.only_grew and found_for == _conditions(call) else None

    def remember(self, call: Call, match: Match) -> Match:
        call.thread.match = (_conditions(call), match)
        return match

    async def find(self, call: Call) -> Match:
        """The checkpoint and the summary that a call's history begins with, as the database has them now."""
        history, window = call.request.history, call.sizes.window_tokens
        match = await self._find(call, history.root_end) if history.turn_starts else Match()
        # A first call has a checkpoint only if it was clipped, or had documents attached.
        crowded = window and call.sizes.scaled(call.request.standing_tokens) > window // 2
        may_have_first = crowded or call.settings.recall_folder or not history.turn_starts
        if may_have_first and not match.checkpoint and history.opening_end > history.leading:
            first = await self._find(call, history.opening_end)
            match = replace(match, checkpoint=first.checkpoint, refused=match.refused + first.refused)
        return self.remember(call, match)

    async def _find(self, call: Call, root_end: int, most: int = _LISTED_CHECKPOINTS) -> Match:
        """Look under one root. The longest prefix wins, and for one prefix the latest generation."""
        history = call.request.history
        listed = await self._list(call, history.audience_key(root_end), most)
        if history.audience:  # before format 12, a root had no audience
            shared = await self._list(call, history.key(root_end), most)
            listed = listed + [anchor for anchor in shared if not origin_in(anchor.id)]
        anchors = _by_origin([a for a in listed if begins_with(history, a.prefix)], call.request)
        anchors.sort(key=lambda anchor: (anchor.prefix.length, anchor.generation, anchor.id), reverse=True)
        refused = {anchor.id: anchor for anchor in anchors if anchor.kind == "refusal"}
        usable = [anchor for anchor in anchors if anchor.kind == "checkpoint" and anchor.id not in refused]
        checkpoint = await self._first(call, usable)
        assert not isinstance(checkpoint, SummaryRecord)
        stored = sorted(anchor.prefix.length for anchor in listed if anchor.kind == "checkpoint")[-most:]
        if len(stored) == most and (not checkpoint or checkpoint.record.prefix.length <= stored[0]):
            return await self._find(call, root_end, 2**31)  # the longest are of another fork
        covered = checkpoint.layout.summary_end if checkpoint else 0
        summary = await self._first(
            call, [a for a in anchors if a.kind == "summary" and a.prefix.length > covered]
        )
        assert not isinstance(summary, Checkpoint)
        return Match(checkpoint, summary, tuple(refused.values()))

    async def add_checkpoint(self, record: CheckpointRecord, base: Checkpoint | None = None) -> Checkpoint:
        """Store a checkpoint. Returns the stored one, which is another process's if that was first."""
        anchor = Anchor("checkpoint", record.id, record.prefix, record.generation)
        stored = await self._save(anchor, record, lambda store: store.add_checkpoint(record))
        checkpoint = await self._whole(stored, base)
        assert checkpoint, "the base of an increment is given or stored"
        self._cache(anchor, checkpoint)
        return checkpoint

    async def add_summary(self, record: SummaryRecord) -> None:
        self._cache(anchor := Anchor("summary", record.id, record.prefix), record)
        await self._save(anchor, record, lambda store: store.add_summary(record))

    async def add_refusal(self, call: Call, checkpoint: CheckpointRecord) -> None:
        call.thread.match = None
        record = RefusalRecord(checkpoint.id, call.labels.at_ms, checkpoint.conversation, checkpoint.prefix)
        await self._save(
            Anchor("refusal", record.id, record.prefix), record, lambda store: store.add_refusal(record)
        )

    async def _save(self, anchor: Anchor, record: R, add: Callable[[Store], R | None]) -> R:
        """Store a record, or queue it.

        Returns the stored one, which is another process's if that was first.
        """
        if stored := await self._queue.write_now(lambda store: add(store) or record, record):
            return stored
        self._unwritten.append((time.monotonic(), anchor))
        return record

    async def _list(self, call: Call, root: str, most: int) -> list[Anchor]:
        """A root's anchors. While the database is away, the thread's own and the unwritten ones serve."""
        while self._unwritten and self._unwritten[0][0] < self._queue.written_at:
            self._unwritten.popleft()
        unwritten, length = [anchor for _, anchor in self._unwritten], len(call.request.history)
        stored = await self._gateway.read(lambda store: store.anchors(root, length, most))
        known = unwritten if stored is not None else unwritten + _anchors_of(call.thread.match)
        return list({*(stored or ()), *(anchor for anchor in known if anchor.prefix.root == root)})

    async def _first(self, call: Call, anchors: list[Anchor]) -> Checkpoint | SummaryRecord | None:
        history = call.request.history
        for anchor in anchors:
            found = self._records.get((anchor.kind, anchor.id)) or await self._load(anchor)
            if isinstance(found, Checkpoint) and not _serves(found, call):
                continue
            record = found.record if isinstance(found, Checkpoint) else found
            if not record or not _is_in_reach(record, call):
                continue
            if has_results(history, end_of(history, anchor.prefix), record.result_hashes):
                return found
        return None

    async def _load(self, anchor: Anchor) -> Checkpoint | SummaryRecord | None:
        """Read a record from the database. A damaged one is as good as none: it is made again."""
        found: Checkpoint | SummaryRecord | None = None
        with contextlib.suppress(msgspec.DecodeError):
            if anchor.kind == "summary":
                found = await self._gateway.read(lambda store: store.summary(anchor.id))
            elif record := await self._gateway.read(lambda store: store.checkpoint(anchor.id)):
                found = await self._whole(record)
        if found:
            self._cache(anchor, found)
        return found

    async def _whole(self, record: CheckpointRecord, given: Checkpoint | None = None) -> Checkpoint | None:
        """Decode a record, with those that it adds to. None if one of them is lost."""
        increments, base = [], None
        while base is None and (increment := increment_in(record)):
            increments.append((record, increment))
            known = given if given and given.record.id == increment.base_id else None
            if isinstance(
                cached := known or self._records.get(("checkpoint", increment.base_id)), Checkpoint
            ):
                base = cached
            elif stored := await self._gateway.read(methodcaller("checkpoint", increment.base_id)):
                record = stored
            else:
                return None
        base = base or Checkpoint.of(record)
        for record, increment in reversed(increments):
            base = joined(base, record, increment)
        return base

    def _cache(self, anchor: Anchor, found: Checkpoint | SummaryRecord) -> None:
        record = found.record if isinstance(found, Checkpoint) else found
        size_bytes = found.size_bytes if isinstance(found, Checkpoint) else 2 * len(found.text)
        self._records.put((anchor.kind, anchor.id), found, size_bytes + len(record.result_hashes))


def _conditions(call: Call) -> object:
    """All that decides, beside its messages, which records serve a call."""
    request, sizes = call.request, call.sizes
    tools_key = request.tools and request.tools.fingerprint
    is_over = call.avoids_compaction and _must_be_compacted(call)
    return (
        request.model,
        sizes.window_tokens,
        call.threshold,
        request.system_key,
        tools_key,
        call.labels.conversation,
        is_over,
    )


def _anchors_of(remembered: tuple[object, Match] | None) -> list[Anchor]:
    match = remembered[1] if remembered else Match()
    anchors = list(match.refused)
    if match.checkpoint:
        record = match.checkpoint.record
        anchors.append(Anchor("checkpoint", record.id, record.prefix, record.generation))
    if match.summary:
        anchors.append(Anchor("summary", match.summary.id, match.summary.prefix))
    return anchors


def _by_origin(anchors: list[Anchor], request: Request) -> list[Anchor]:
    """The anchors whose summary, if any, was written under this system text or earlier in this thread.

    Where the same messages were sent under several system texts, they tell no thread from another.
    """
    origins = {anchor.id: origin for anchor in anchors if (origin := origin_in(anchor.id))}
    if not origins:
        return anchors
    own, senders = system_hash(request), Counter(origin.key for origin in set(origins.values()))

    def may_serve(origin: Origin) -> bool:
        return origin.system == own or (senders[origin.key] == 1 and origin.is_continued_by(request.history))

    return [anchor for anchor in anchors if anchor.id not in origins or may_serve(origins[anchor.id])]


def _is_in_reach(record: CheckpointRecord | SummaryRecord, call: Call) -> bool:
    """Whether a record that has passed `_by_origin` can tell this call nothing of another's."""
    history = call.request.history
    if record.conversation and record.conversation == call.labels.conversation:
        return True
    if origin := origin_in(record.id):
        return origin.system == system_hash(call.request) or origin.was_mid_task(history)
    has_summary = isinstance(record, SummaryRecord) or record.summary
    own_roots = (history.root, history.audience_key(history.opening_end))
    return not has_summary and record.prefix.root in own_roots


def _serves(checkpoint: Checkpoint, call: Call) -> bool:
    """Whether a checkpoint of its history is for this call."""
    record, window = checkpoint.record, call.sizes.window_tokens
    if not checkpoint.layout.suits(call.request.model, window, hard_limit_tokens(window, call.threshold)):
        return False
    if not call.avoids_compaction or record.conversation == call.labels.conversation:
        return True
    return _must_be_compacted(call) or record.method in ("media", "repair")


def _must_be_compacted(call: Call) -> bool:
    window = call.sizes.window_tokens
    limit = AUTO_SHARE * window if window else call.threshold.tokens
    return bool(limit and call.sizes.scaled(call.request.tokens) > limit)
