"""Make a new checkpoint and store it, once for calls that race."""

import asyncio
from weakref import WeakValueDictionary

from proxy.call import Call
from proxy.compaction.checkpoint.records import renumbered
from proxy.compaction.checkpoint.repository import CheckpointRepository, Match
from proxy.compaction.checkpoint.view import Checkpoint, View
from proxy.compaction.fold.build import CompactionRequest
from proxy.compaction.fold.within_caps import compacted_within_caps, without_old_media
from proxy.compaction.plan import Plan
from proxy.compaction.policy import tuning
from proxy.compaction.policy.caps import exceeded_cap
from proxy.history.counting import Tokenizer
from proxy.sizing import FULL_SHARE
from proxy.spend.accounting import Accounting
from proxy.store.records import CheckpointRecord


class Compactor:
    """Runs the fold in a thread, stores its checkpoint and raises the event."""

    def __init__(
        self, checkpoints: CheckpointRepository, accounting: Accounting, tokenizer: Tokenizer
    ) -> None:
        self._checkpoints, self._accounting, self._tokenizer = checkpoints, accounting, tokenizer
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def compact(self, call: Call, view: View, wanted: CompactionRequest) -> Plan | None:
        """A plan with a checkpoint that is newer than the view's. None where that would not be smaller."""
        history = call.request.history
        if call.history_slides:  # it serves this call alone, so it is not stored
            record = await self.build(call, view, Match(), wanted)
            return self._switched(call, Checkpoint.of(record), wanted) if record else None
        async with self._locks.setdefault(history.root, asyncio.Lock()):
            match = await self._checkpoints.find(call)
            latest = View(call.request, match.checkpoint)
            if (
                latest.checkpoint_id != view.checkpoint_id
                and _fits(call, latest, wanted)
                and not wanted.repair
            ):
                return Plan.unchanged(call, latest, "another call has just compacted this history")
            # Another process may store its own first, and that one may be too large for this call.
            for _ in range(2):
                record = await self.build(call, latest, match, wanted)
                if record is None:
                    return None
                stored = await self.store(record)
                latest = View(call.request, stored)
                if stored.record.call_id == call.labels.id or _fits(call, latest, wanted):
                    break
        return self._switched(call, stored, wanted)

    async def fold_media(self, call: Call, view: View, match: Match, reason: str) -> Plan | None:
        """A plan that gives up old media and nothing else. None where that would not meet the caps."""

        def build() -> CheckpointRecord | None:
            call.request.count(self._tokenizer)
            return without_old_media(call, view, reason, self._tokenizer.count)

        if (record := await asyncio.to_thread(build)) is None:
            return None
        record = renumbered(record, match.refused)
        stored = Checkpoint.of(record) if call.history_slides else await self.store(record)
        plan = self._switched(call, stored, CompactionRequest(reason, None))
        return None if exceeded_cap(call.sizes, plan.view) else plan

    def _switched(self, call: Call, stored: Checkpoint, wanted: CompactionRequest) -> Plan:
        record, latest = stored.record, View(call.request, stored)
        if record.call_id == call.labels.id and not call.history_slides:
            self._raise_event(call, record, wanted)
        sizes = f"{record.tokens_before:,} to {record.tokens_after:,} tokens"
        return Plan(call, latest, f"compacted ({record.method}, {sizes}): {wanted.reason}", record)

    async def build(
        self, call: Call, view: View, match: Match, wanted: CompactionRequest
    ) -> CheckpointRecord | None:
        """The next checkpoint, not yet stored. None where it would not be smaller."""

        def build() -> CheckpointRecord:
            call.request.count(self._tokenizer)
            return compacted_within_caps(call, view, match.summary, wanted, self._tokenizer.count)

        window = call.sizes.window_tokens
        over_window = window and call.sizes.scaled(view.tokens()) > FULL_SHARE * window
        over_cap = exceeded_cap(call.sizes, view)
        if len(call.request.history.turn_starts) < 2 and not (over_window or over_cap or wanted.repair):
            return None
        record = renumbered(await asyncio.to_thread(build), match.refused)
        if over_cap and _is_lighter(View(call.request, Checkpoint.of(record)), view):
            return record
        worth = record.tokens_before * (1 if over_window else tuning.WORTH_COMPACTING_SHARE)
        return record if wanted.repair or wanted.forced or record.tokens_after < worth else None

    async def store(self, record: CheckpointRecord, base: Checkpoint | None = None) -> Checkpoint:
        """Store a checkpoint. Returns the stored one, which is another process's if that was first."""
        stored = await self._checkpoints.add_checkpoint(record, base)
        if stored.record.call_id == record.call_id:
            self._accounting.metrics.count_checkpoint(record)
        return stored

    def _raise_event(self, call: Call, record: CheckpointRecord, wanted: CompactionRequest) -> None:
        planned = record.method in ("summary", "media") or (
            record.method == "digest" and not wanted.wants_summary
        )
        self._accounting.events.raise_once(
            "compaction_done" if planned or record.shadow else "compaction_fallback",
            record.id,
            call.labels,
            method=record.method,
            reason=record.reason,
            tokens_before=record.tokens_before,
            tokens_after=record.tokens_after,
            shadow=record.shadow,
        )


def _fits(call: Call, view: View, wanted: CompactionRequest) -> bool:
    made_for_this_history = view.made_at == len(call.request.history)
    limit = call.sizes.window_tokens if made_for_this_history else wanted.limit_tokens
    return (limit is None or call.sizes.scaled(view.tokens()) <= limit) and not exceeded_cap(call.sizes, view)


def _is_lighter(view: View, than: View) -> bool:
    return (
        view.images() < than.images() or view.size_bytes() < tuning.WORTH_COMPACTING_SHARE * than.size_bytes()
    )
