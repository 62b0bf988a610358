"""Find and keep checkpoints and summaries. While the database is away, this process's memory serves."""

import contextlib
import math
import time
from collections import Counter
from dataclasses import dataclass, replace
from operator import methodcaller

import msgspec

from proxy.bounded import BoundedCache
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
from proxy.spend.write_queue import WriteQueue
from proxy.store import StoreUnavailable
from proxy.store.gateway import StoreGateway
from proxy.store.records import Anchor, RefusalRecord
from proxy.wire.request import Request

_REMEMBERED_ANCHORS = 64  # for each root
_LISTED_CHECKPOINTS = 32
"""A long chat has one for each recall, so only the longest are listed unless none of them fits."""


@dataclass(frozen=True, slots=True)
class Match:
    """What is stored for the longest prefixes of a history."""

    checkpoint: Checkpoint | None = None
    summary: SummaryRecord | None = None
    """The farthest-reaching one, if it is newer than the checkpoint's own."""
    refused: tuple[Anchor, ...] = ()
    """The checkpoints of this history that a provider has refused."""


class CheckpointRepository:
    """The stored checkpoints and summaries, behind a cache."""

    def __init__(self, gateway: StoreGateway, queue: WriteQueue, cache_bytes: int) -> None:
        self._gateway, self._queue = gateway, queue
        self._records: BoundedCache[str, Checkpoint | SummaryRecord] = BoundedCache(cache_bytes)
        self._anchors: BoundedCache[str, list[Anchor]] = BoundedCache(2**24)
        self._queued_at = -math.inf

    async def find(self, call: Call) -> Match:
        """The checkpoint and the summary that a call's history begins with."""
        history, window = call.request.history, call.sizes.window_tokens
        match = await self._find(call, history.root_end) if history.turn_starts else Match()
        if match.checkpoint or history.opening_end <= history.leading:
            return match
        # A first call has a checkpoint only if it was clipped, or had documents attached.
        crowded = window and call.sizes.scaled(call.request.standing_tokens) > window // 2
        if not (crowded or call.settings.recall_folder or not history.turn_starts):
            return match
        first = await self._find(call, history.opening_end)
        return replace(match, checkpoint=first.checkpoint, refused=match.refused + first.refused)

    async def _find(self, call: Call, root_end: int, most: int = _LISTED_CHECKPOINTS) -> Match:
        """Look under one root. The longest prefix wins, and for one prefix the latest generation."""
        history = call.request.history
        listed = await self._list(history.audience_key(root_end), len(history), most)
        if history.audience:  # before format 12, a root had no audience
            shared = await self._list(history.key(root_end), len(history), most)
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
        ours = record
        try:
            record = await self._gateway.write(lambda store: store.add_checkpoint(ours))
        except StoreUnavailable:
            self._store_later(record)
        checkpoint = await self._whole(record, base)
        assert checkpoint, "the base of an increment is given or stored"
        self._remember(Anchor("checkpoint", record.id, record.prefix, record.generation), checkpoint)
        return checkpoint

    async def add_summary(self, record: SummaryRecord) -> None:
        self._remember(Anchor("summary", record.id, record.prefix), record)
        try:
            await self._gateway.write(lambda store: store.add_summary(record))
        except StoreUnavailable:
            self._store_later(record)

    async def add_refusal(self, checkpoint: CheckpointRecord, at_ms: int) -> None:
        record = RefusalRecord(checkpoint.id, at_ms, checkpoint.conversation, checkpoint.prefix)
        self._remember_anchor(Anchor("refusal", record.id, record.prefix))
        try:
            await self._gateway.write(lambda store: store.add_refusal(record))
        except StoreUnavailable:
            self._store_later(record)

    def _store_later(self, record: CheckpointRecord | SummaryRecord | RefusalRecord) -> None:
        self._queue.append(record)
        self._queued_at = time.monotonic()

    async def _list(self, root: str, max_length: int, most: int) -> list[Anchor]:
        """A root's anchors. The database is asked on every call: another process may have compacted."""
        anchors, written_at = self._anchors.get(root) or [], self._queue.written_at
        with contextlib.suppress(StoreUnavailable):
            stored = await self._gateway.read_inline(lambda store: store.anchors(root, max_length, most))
            # Otherwise the database decides, since `pleat forget` may have deleted what is remembered.
            has_unwritten = self._queued_at >= written_at
            return list({*anchors, *stored}) if has_unwritten else stored
        return anchors

    async def _first(self, call: Call, anchors: list[Anchor]) -> Checkpoint | SummaryRecord | None:
        history = call.request.history
        for anchor in anchors:
            found = self._records.get(anchor.kind + anchor.id) or await self._load(anchor)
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
        with contextlib.suppress(StoreUnavailable, msgspec.DecodeError):
            if anchor.kind == "summary":
                found = await self._gateway.read(lambda store: store.summary(anchor.id))
            elif record := await self._gateway.read(lambda store: store.checkpoint(anchor.id)):
                found = await self._whole(record)
        if found:
            self._remember(anchor, found)
        return found

    async def _whole(self, record: CheckpointRecord, given: Checkpoint | None = None) -> Checkpoint | None:
        """Decode a record, with those that it adds to. None if one of them is lost."""
        increments, base = [], None
        while base is None and (increment := increment_in(record)):
            increments.append((record, increment))
            known = given if given and given.record.id == increment.base_id else None
            if isinstance(cached := known or self._records.get("checkpoint" + increment.base_id), Checkpoint):
                base = cached
            elif stored := await self._gateway.read(methodcaller("checkpoint", increment.base_id)):
                record = stored
            else:
                return None
        base = base or Checkpoint.of(record)
        for record, increment in reversed(increments):
            base = joined(base, record, increment)
        return base

    def _remember(self, anchor: Anchor, found: Checkpoint | SummaryRecord) -> None:
        record = found.record if isinstance(found, Checkpoint) else found
        size_bytes = found.size_bytes if isinstance(found, Checkpoint) else 2 * len(found.text)
        self._records.put(anchor.kind + anchor.id, found, size_bytes + len(record.result_hashes) + 1000)
        self._remember_anchor(anchor)

    def _remember_anchor(self, anchor: Anchor) -> None:
        anchors = [a for a in self._anchors.get(anchor.prefix.root) or [] if a != anchor][
            -_REMEMBERED_ANCHORS:
        ]
        self._anchors.put(anchor.prefix.root, [*anchors, anchor], 400 * (len(anchors) + 1))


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
    """Whether a checkpoint of its history is for this call.

    A held-out conversation takes what a twin or a parent has compacted only once it must be compacted too.
    """
    record, window = checkpoint.record, call.sizes.window_tokens
    threshold = call.threshold
    if not checkpoint.layout.suits(call.request.model, window, hard_limit_tokens(window, threshold)):
        return False
    if call.labels.holdout_group != "held_out" or record.conversation == call.labels.conversation:
        return True
    limit = AUTO_SHARE * window if window else threshold.tokens
    is_over = bool(limit and call.sizes.scaled(call.request.tokens) > limit)
    return is_over or record.method in ("media", "repair")
