"""From a history, its limits and its prices to the next checkpoint. Slow enough to belong in a thread.

The records that come out are not yet stamped with the call that they were made for.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec

from proxy.compaction.fold import LEAST_TOKENS, USUAL_SHARE, Folded, Folder, Goal, Summary
from proxy.compaction.limits import AUTO_SHARE, FULL_SHARE, Sizes
from proxy.compaction.media import fold_media, media_bytes
from proxy.compaction.policy import (
    MOST_WAIT_CALLS,
    NEAR_CAP_SHARE,
    SUMMARY_TOKENS,
    Option,
    RentAndPrice,
    TokenPrices,
)
from proxy.compaction.prefixes import origin_in, prefix_of, record_id, result_hashes, with_origin
from proxy.compaction.records import CheckpointDetails, CheckpointRecord, DigestItems, Method
from proxy.compaction.view import Checkpoint, Kept, Layout, View, tokens_of
from proxy.history.tokens import Count
from proxy.settings import Settings
from proxy.text import topics_of

_WORTH_SHARE = 0.97
"""Of the prompt. A checkpoint that is no smaller is not worth the loss of the cache."""
_SQUEEZES, _SQUEEZE_SHARE = 3, 0.9
"""Tries at meeting a cap on bytes. Each aims low, since bytes and tokens are only roughly in step."""


@dataclass(frozen=True, slots=True)
class Case:
    """All that a plan is made from."""

    view: View
    sizes: Sizes
    summary: Summary
    """The latest that there is."""
    settings: Settings
    count: Count
    limit_tokens: int | None = None
    """The most that may be forwarded, in the provider's tokens."""
    settled_end: int | None = None
    """The client keeps changing what comes after this position."""
    cuts_deep: bool = False
    """The real limit is lower: a threshold that cannot be met, or a window that is only guessed."""

    @property
    def is_threshold(self) -> bool:
        """Whether the limit is the user's own, and lower than the window would set it."""
        window_tokens = self.sizes.window_tokens
        return bool(
            self.limit_tokens and not (window_tokens and self.limit_tokens >= int(AUTO_SHARE * window_tokens))
        )


class Compaction(NamedTuple):
    """A checkpoint that meets a limit."""

    record: CheckpointRecord
    unread_end: int
    """A summary should reach this position, and does not. 0 if it reaches far enough."""


class Offer(NamedTuple):
    """What to do for money."""

    record: CheckpointRecord | None = None
    wants_summary: bool = False
    """A compaction would be due if a summary had read the gathered material."""
    wait_calls: int = 0
    """Nothing will be due for so many calls."""


def compact_for_limit(
    case: Case, reason: str, *, forced: bool = False, repair: bool = False
) -> Compaction | None:
    """The next checkpoint, within the limit and the caps. None where it would be no smaller."""
    view, sizes = case.view, case.sizes
    over_window = sizes.window_tokens and sizes.scaled(view.tokens()) > FULL_SHARE * sizes.window_tokens
    over_cap = sizes.exceeded_cap(view)
    if len(view.request.history.turn_starts) < 2 and not (over_window or over_cap or repair):
        return None
    folded, record = _within_caps(case, reason, repair)
    after = View(view.request, Checkpoint.of(record))
    is_lighter = over_cap and (
        after.images() < view.images() or after.size_bytes() < _WORTH_SHARE * view.size_bytes()
    )
    is_smaller = record.tokens_after < record.tokens_before * (1 if over_window else _WORTH_SHARE)
    if not (repair or is_lighter or is_smaller or (forced and folded.contents.folded)):
        return None
    unread_end = view.request.history.turn_end(folded.contents.folded.stop - 1)
    return Compaction(record, unread_end if folded.lacks_summary else 0)


def may_pay(view: View, prices: TokenPrices, settings: Settings) -> bool:
    """Whether even the smallest checkpoint would be due. It reads no text."""
    history, standing_tokens = view.request.history, view.request.standing_tokens
    least_tokens = LEAST_TOKENS + history.tokens(history.newest_start)
    starts = {standing_tokens, max(standing_tokens, tokens_of(view.request, view.layout.chapters))}
    balance = RentAndPrice(view, prices, settings.saving_patience)
    return any(balance.why_due(Option(start + least_tokens, start)) for start in starts)


def compact_for_money(case: Case, prices: TokenPrices, *, can_summarize: bool) -> Offer:
    """Weigh a new checkpoint against a chapter added to the current one, with and without a new summary."""
    view, settings = case.view, case.settings
    folder, balance = (
        Folder(view, case.summary, settings, case.count),
        RentAndPrice(view, prices, settings.saving_patience),
    )
    limits = filter(None, (case.sizes.unscaled(case.limit_tokens), prices.dearer_from_tokens))
    is_dearer = bool(prices.dearer_from_tokens)
    goal = Goal("money", min(limits, default=None), is_threshold=is_dearer, settled_end=case.settled_end)
    goals = [goal, replace(goal, adds_chapter=True)] if folder.can_add_chapter else [goal]
    options: dict[Option, Folded | None] = {}
    for folded in map(folder.fold, goals):
        earlier = list(folded.contents.earlier)
        cached_tokens = tokens_of(view.request, earlier) if earlier else view.request.standing_tokens
        if _changes_tools(view, folded) or not (earlier or view.checkpoint or prices.opening_is_cached):
            cached_tokens = 0
        if folded.contents.folded and folded.is_whole:
            options[Option(folded.tokens, cached_tokens)] = folded
        if can_summarize and folded.gathered_tokens > SUMMARY_TOKENS:
            summarized_tokens = folded.tokens - folded.gathered_tokens + SUMMARY_TOKENS
            options[Option(summarized_tokens, cached_tokens, buys_summary=True)] = None
    due = [option for option in options if balance.why_due(option)]
    # An empty cache or a dearer size cannot wait for a summary.
    if ready := [option for option in due if not option.buys_summary]:
        chosen = options[best := balance.best(ready)]
        assert chosen
        return Offer(_record_of(case, chosen, balance.why_due(best)))
    if due and not prices.cache_expired:
        return Offer(wants_summary=True)
    return Offer(wait_calls=min(map(balance.calls_until_due, options), default=MOST_WAIT_CALLS))


def _changes_tools(view: View, folded: Folded) -> bool:
    """Whether folding a tool search changes the request's tools, with which the cached prompt begins."""
    names = [name for name in folded.rendered.loaded_tools if name not in view.layout.loaded_tools]
    return bool(names and view.request.wire.loading_changes(view.request, names))


def without_old_media(case: Case, reason: str) -> CheckpointRecord | None:
    """A checkpoint that gives up old media and nothing else. None where that is not enough."""
    view, sizes = case.view, case.sizes
    if not view.can_fold_media():
        return None
    record = _media_folded(case, view, "media", reason)
    after, cap = View(view.request, Checkpoint.of(record)), sizes.bytes_cap
    mostly_text = cap and after.size_bytes() - media_bytes(after) > NEAR_CAP_SHARE * cap.amount
    return None if not record.text or mostly_text or sizes.exceeded_cap(after) else record


def _within_caps(case: Case, reason: str, repair: bool) -> tuple[Folded, CheckpointRecord]:
    """A checkpoint with as much less text and media as the caps on bytes and images demand."""
    view, cap, squeezed = case.view, case.sizes.bytes_cap, case
    folder = Folder(view, case.summary, case.settings, case.count)
    for squeezes_left in reversed(range(_SQUEEZES + 1)):
        sizes, window = squeezed.sizes, squeezed.sizes.window_tokens
        clip_tokens = sizes.unscaled(int(FULL_SHARE * window) if window and sizes.may_clip else None)
        limit_tokens = sizes.unscaled(squeezed.limit_tokens)
        if limit_tokens and case.cuts_deep:
            limit_tokens = view.least_tokens + int(USUAL_SHARE * (limit_tokens - view.least_tokens))
        goal = Goal(
            "repair" if repair else "limit",
            limit_tokens,
            clip_tokens,
            squeezed.is_threshold,
            settled_end=case.settled_end,
        )
        folded = folder.fold(goal)
        record = _record_of(squeezed, folded, reason)
        after = View(view.request, Checkpoint.of(record))
        if not (cap and squeezes_left and after.size_bytes() > cap.amount):
            break
        room_bytes = max(cap.amount // 2, cap.amount - media_bytes(after, view.request.history.newest_start))
        if (text_bytes := after.size_bytes() - media_bytes(after)) <= room_bytes:
            break
        # The packer knows only tokens, so it is given the window that these bytes come to.
        window = int(_SQUEEZE_SHARE * record.tokens_after * room_bytes / text_bytes) or 1
        sizes = msgspec.structs.replace(case.sizes, window_tokens=window, may_clip=not cap.unverified)
        squeezed = replace(case, sizes=sizes, limit_tokens=window)
    if squeezed is case and not case.sizes.exceeded_cap(after):
        return folded, record
    final = _media_folded(case, after, record.method, record.reason)
    final.text = "\n\n".join(filter(None, (record.text, final.text)))
    return folded, final


def _record_of(case: Case, folded: Folded, reason: str) -> CheckpointRecord:
    view, summary, window = case.view, case.summary, case.sizes.window_tokens
    history, contents, rendered = view.request.history, folded.contents, folded.rendered
    for_money, limit_tokens = contents.lasts, case.limit_tokens or 0
    is_squeezed = folded.method == "clip" or (folded.method == "window" and not case.is_threshold)
    # The key covers all that the summary tells of, and never less than the checkpoint that it replaces.
    end, shift = max(rendered.end, summary.end, view.end), history.leading
    kept = [Kept(rendered.end - shift, end - shift)] if end > rendered.end else []
    folded_end = rendered.end if folded.method == "clip" else history.turn_end(contents.folded.stop - 1)
    layout = Layout(
        [*rendered.pieces, *kept],
        made_at=len(history) - shift,
        folded_end=folded_end - shift,
        summary_end=max(0, summary.end - shift),
        unseen_tokens=summary.unseen_tokens,
        squeezed_for_tokens=window if window and is_squeezed else 0,
        loaded_tools=rendered.loaded_tools,
        # A name with a lone surrogate could not be stored.
        folded_files=[path for path in folded.folded_files if path.isprintable()],
        folded_instructions={
            segment.origin: segment.turn
            for segment in contents.instructions.named
            if segment.origin.isprintable()
        },
        least_tokens=folded.least_tokens,
        model=view.request.model,
        limit_tokens=0 if for_money else limit_tokens,
        for_money=for_money,
    )
    asked_turns = min(case.settings.keep_turns, len(history.turn_starts) - 1)
    kept_turns = max(0, len(history.turn_starts) - contents.folded.stop)
    if not for_money and kept_turns < asked_turns:
        reason += f"; {kept_turns} of the last {asked_turns} turns fit"
    record = new_record(view, case.sizes, end, layout, folded.method, reason, summary.id)
    record.text, record.summary, record.topics = (
        "\n\n".join(rendered.texts),
        summary.text,
        topics_of(summary.text),
    )
    outline = "\n".join(text for _, text in contents.outline)
    record.digest = "\n\n".join(filter(None, (outline, contents.excerpts, contents.state)))
    record.details = CheckpointDetails(rendered.words, DigestItems(replace(folded.facts, steps=[])))
    return record


def _media_folded(case: Case, view: View, method: Method, reason: str) -> CheckpointRecord:
    """The checkpoint after the case's, which is `view` with media folded."""
    folded = fold_media(view, case.sizes, USUAL_SHARE, case.count)
    squeezed_for = (case.sizes.window_tokens or 0) if view.layout.squeezed_for_tokens else 0
    layout = msgspec.structs.replace(view.layout, pieces=folded.pieces, squeezed_for_tokens=squeezed_for)
    record = new_record(case.view, case.sizes, folded.end, layout, method, reason, view.checkpoint_id)
    record.text = "\n".join(folded.marks)
    if view.checkpoint:
        base = view.checkpoint.record
        record.summary, record.digest, record.details = base.summary, base.digest, base.details
        record.topics = base.topics
    return record


def new_record(
    view: View, sizes: Sizes, end: int, layout: Layout, method: Method, reason: str, summary_id: str = ""
) -> CheckpointRecord:
    """The checkpoint after the view's own, covering the history up to `end`. Its texts are still empty.

    `summary_id` names the record that its summary comes from, if that is not the view's checkpoint.
    """
    history = view.request.history
    prefix, hashes = prefix_of(history, end), result_hashes(history, end)
    generation = view.checkpoint.record.generation + 1 if view.checkpoint else 0
    plain_id = record_id(prefix, hashes, generation, layout.made_for_tokens)
    record = CheckpointRecord(
        id=with_origin(plain_id, origin_in(summary_id or view.checkpoint_id)),
        at_ms=0,
        conversation="",
        call_id="",
        turn=0,
        prefix=prefix,
        generation=generation,
        result_hashes=hashes,
        method=method,
        reason=reason,
        messages_before=view.message_count(),
        messages_after=0,
        tokens_before=sizes.scaled(view.tokens()),
        tokens_after=0,
        text="",
        summary="",
        digest="",
        layout=layout.encode(),
    )
    after = View(view.request, Checkpoint(record, layout))
    record.messages_after, record.tokens_after = after.message_count(), sizes.scaled(after.tokens())
    return record


def renumbered(record: CheckpointRecord, taken_ids: Sequence[str]) -> CheckpointRecord:
    """The record, in a generation whose id is not among these."""
    while record.id in taken_ids:
        record.generation += 1
        made_for_tokens = Checkpoint.of(record).layout.made_for_tokens
        plain_id = record_id(record.prefix, record.result_hashes, record.generation, made_for_tokens)
        record.id = with_origin(plain_id, origin_in(record.id))
    return record
