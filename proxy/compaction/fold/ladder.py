"""Fold a history so that it fits, giving up as little as possible. Sizes are in Pleat's own count.

The ladder is the order in which things are given up: kept turns, the digest, the summary and the user's
earlier messages. Below that, long texts are clipped.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache

from proxy.compaction.checkpoint.view import Kept, tokens_of
from proxy.compaction.fold import tuning
from proxy.compaction.fold.cuts import turns_that_fit
from proxy.compaction.fold.digest import Digest, DigestWriter
from proxy.compaction.fold.draft import Draft, DraftSpec, write_draft
from proxy.compaction.fold.user_words import choose_words
from proxy.compaction.policy.allowance import Allowance, share_out
from proxy.faults import contained
from proxy.history.counting import Count
from proxy.history.entry import counted_text
from proxy.history.message import Role
from proxy.settings import Settings
from proxy.store.records import CheckpointDetails, DigestItems, Method
from proxy.text.clipping import clip_tokens
from proxy.wire.request import Request


@dataclass(frozen=True, slots=True)
class FoldLimits:
    """The sizes that a fold has to meet, and what it takes over from earlier work."""

    allowance: Allowance
    limit_tokens: int | None
    """To be met by leaving things out, but never by clipping."""
    window_tokens: int | None
    """To be met even by clipping."""
    summary: str = ""
    earlier_digest: DigestItems = field(default_factory=DigestItems)
    repair: bool = False
    """The provider refused something that was kept as sent, so nothing is."""


@dataclass(frozen=True, slots=True)
class Folded:
    """A finished fold, with the size of the whole prompt that it gives."""

    draft: Draft
    spec: DraftSpec
    tokens: int
    folded_end: int
    method: Method

    @property
    def details(self) -> CheckpointDetails:
        return CheckpointDetails(self.draft.words, self.spec.digest.items)


@dataclass(frozen=True, slots=True)
class _Budgets:
    """What each part of a checkpoint may take. With all at zero, only what is never left out remains."""

    kept_turns: int = 0
    digest_tokens: int = 0
    summary_tokens: int = 0
    words_tokens: int = 0


def fold(request: Request, limits: FoldLimits, settings: Settings, count: Count) -> Folded:
    """The fullest checkpoint that meets the limits, or else the nearest to that."""
    return _Ladder(request, limits, settings, lru_cache(maxsize=None)(count)).descend()


class _Ladder:
    """The search for one fold."""

    def __init__(self, request: Request, limits: FoldLimits, settings: Settings, count: Count) -> None:
        self._request, self._limits, self._settings, self._count = request, limits, settings, count
        self._turns = request.history.turns()
        self._flatten = "everything" if limits.repair else settings.flatten_tool_calls
        self._digest_writer: DigestWriter | None = None
        if len(self._turns) > 2:
            with contained("the digest"):
                self._digest_writer = DigestWriter(self._turns, count, limits.earlier_digest)

    def descend(self) -> Folded:
        limits = self._limits
        budgets = self._full_budgets(limits.allowance)
        folded = self._measure(self._spec(budgets))
        goals = [goal for goal in (limits.limit_tokens, limits.window_tokens) if goal is not None]
        if not goals or folded.tokens <= goals[0]:
            return folded
        least_tokens = self._measure(self._spec(_Budgets())).tokens
        goal = next((goal for goal in goals if least_tokens <= goal), limits.window_tokens)
        if goal is None:
            return folded
        if least_tokens > goal:
            return self._clipped(goal)
        while folded.tokens > goal:
            budgets = self._reduced(budgets, folded.tokens - goal)
            folded = self._measure(self._spec(budgets), "window")
        return folded

    def _full_budgets(self, allowance: Allowance) -> _Budgets:
        """The budgets where no limit presses. The digest gets what the other parts leave."""
        history, turns = self._request.history, self._turns
        kept = turns_that_fit(history, turns, self._settings.keep_turns, allowance.turns_tokens)
        if (
            self._limits.repair
            and history.tokens(history.opening_end, history.newest_start) <= allowance.total_tokens
        ):
            return _Budgets(max(0, len(turns) - 2))
        budgets = _Budgets(
            kept, 0, min(allowance.summary_tokens, self._count(self._limits.summary)), allowance.words_tokens
        )
        standing = self._request.fixed_tokens + history.tokens(history.leading, history.opening_end)
        used = self._measure(self._spec(budgets)).tokens - standing - history.tokens(history.newest_start)
        return replace(
            budgets, digest_tokens=max(allowance.least_digest_tokens, allowance.total_tokens - used)
        )

    def _reduced(self, budgets: _Budgets, excess_tokens: int) -> _Budgets:
        """The next smaller budgets: fewer kept turns, else less digest, summary or user's words."""
        if budgets.kept_turns:
            return replace(
                budgets,
                kept_turns=budgets.kept_turns // 2
                if budgets.kept_turns > tuning.HALVE_ABOVE_TURNS
                else budgets.kept_turns - 1,
            )
        for name in ("digest_tokens", "summary_tokens", "words_tokens"):
            if tokens := getattr(budgets, name):
                smaller = min(
                    tokens - excess_tokens - tuning.SHRINK_MARGIN_TOKENS,
                    tokens * tuning.SHRINK_TO_PERCENT // 100,
                )
                return replace(budgets, **{name: smaller if smaller >= tuning.LEAST_USEFUL_TOKENS else 0})
        raise AssertionError("the smallest checkpoint was measured to fit")

    def _spec(self, budgets: _Budgets) -> DraftSpec:
        """Choose a checkpoint's contents within the budgets."""
        turns, count = self._turns, self._count
        first_kept = max(1, len(turns) - 1 - budgets.kept_turns)
        superseded = any(turn.user_messages for turn in turns[first_kept:])
        words = choose_words(
            turns[:first_kept], budgets.words_tokens, count, self._settings, superseded=superseded
        )
        summary = (
            clip_tokens(self._limits.summary, budgets.summary_tokens, count) if budgets.summary_tokens else ""
        )
        digest = Digest()
        if self._digest_writer and budgets.digest_tokens >= tuning.LEAST_USEFUL_TOKENS and first_kept > 1:
            seen = [counted_text(m) for turn in (turns[0], *turns[first_kept:]) for m in turn.messages]
            seen += [said.text for said in (*words.task, *words.earlier, *words.latest)]
            with contained("the digest"):
                visible = "\n".join([*seen, *words.pins, summary])
                digest = self._digest_writer.write(
                    folded=first_kept, visible=visible, budget_tokens=budgets.digest_tokens
                )
        return DraftSpec(first_kept, self._flatten, words, summary, digest)

    def _measure(self, spec: DraftSpec, method: Method | None = None) -> Folded:
        """Write the draft, and size the prompt that it gives."""
        history = self._request.history
        draft = write_draft(self._request, self._turns, spec, self._count)
        rest = Kept(draft.end - history.leading, len(history) - history.leading)
        method = method or ("repair" if self._limits.repair else "summary" if spec.summary else "digest")
        folded_end = self._turns[spec.first_kept - 1].end
        return Folded(draft, spec, tokens_of(self._request, [*draft.pieces, rest]), folded_end, method)

    def _clipped(self, window_tokens: int) -> Folded:
        """A fold with long texts clipped: a little more than needed, to make room for a small checkpoint."""
        limit = min(window_tokens, self._limits.limit_tokens or window_tokens)
        fixed = self._request.fixed_tokens
        goal = fixed + int(tuning.CLIPPED_SHARE * (max(limit, (window_tokens + fixed) // 2) - fixed))
        small = share_out(
            min(self._limits.allowance.total_tokens, (goal - fixed) // tuning.CHECKPOINT_ONE_IN)
        )
        roomy = self._spec(_Budgets(0, small.total_tokens // 2, small.total_tokens // 2, small.words_tokens))
        best = self._measure(roomy, "clip")
        for with_cap, room in self._clippings(roomy, goal, window_tokens):
            best = self._measure(with_cap(tuning.LEAST_CAP_TOKENS), "clip")
            if best.tokens <= room:
                return self._loosest(with_cap, best, room)
        return best

    def _clippings(
        self, roomy: DraftSpec, goal: int, window_tokens: int
    ) -> Iterator[tuple[Callable[[int], DraftSpec], int]]:
        """Ways to clip to a cap, from the mildest on. The user's words are touched last."""
        bare = self._spec(_Budgets())
        yield lambda cap: replace(roomy, output_cap_tokens=cap), goal
        yield lambda cap: replace(bare, output_cap_tokens=cap), window_tokens
        if any(
            m.media
            for turn in self._turns[-1:]
            for m in turn.messages
            if m.role is not Role.USER or m.results
        ):
            plain = replace(bare, flatten="everything", with_media=False)
            yield lambda cap: replace(plain, output_cap_tokens=cap), window_tokens
        yield lambda cap: replace(roomy, output_cap_tokens=cap, words_cap_tokens=cap), goal
        last = replace(bare, flatten="everything", with_media=False)
        yield lambda cap: replace(last, output_cap_tokens=cap, words_cap_tokens=cap), window_tokens
        yield (
            lambda cap: replace(last, output_cap_tokens=cap, words_cap_tokens=cap, message_cap_tokens=cap),
            goal,
        )

    def _loosest(self, with_cap: Callable[[int], DraftSpec], best: Folded, goal: int) -> Folded:
        """The fold with the highest cap that still meets the goal, found by bisection."""
        low, high = tuning.LEAST_CAP_TOKENS, goal
        for _ in range(tuning.CAP_SEARCH_STEPS):
            tried = self._measure(with_cap(cap := (low + high) // 2), "clip")
            low, high, best = (cap, high, tried) if tried.tokens <= goal else (low, cap, best)
        return best
