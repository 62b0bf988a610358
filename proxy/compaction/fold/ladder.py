"""Fold a history so that it fits, giving up as little as possible. Sizes are in Pleat's own count.

The ladder is the order in which things are given up: kept turns, system messages of unknown kind, the
digest, the summary, instructions and the user's earlier messages. Below that, long texts are clipped.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, replace
from functools import lru_cache

from proxy.compaction.checkpoint.view import Kept, tokens_of
from proxy.compaction.fold import tuning
from proxy.compaction.fold.cuts import turns_that_fit, untouched_from
from proxy.compaction.fold.digest import Digest, DigestWriter
from proxy.compaction.fold.draft import Draft, DraftSpec, write_draft
from proxy.compaction.fold.instructions import choose_instructions
from proxy.compaction.fold.user_words import choose_words, words_tokens
from proxy.compaction.policy.allowance import Allowance
from proxy.compaction.policy.rules import Needs
from proxy.faults import contained
from proxy.history.counting import Count
from proxy.history.entry import counted_text
from proxy.history.estimate import estimate_tokens
from proxy.history.flatten import turn_text
from proxy.history.history import History
from proxy.history.message import Role
from proxy.settings import Settings
from proxy.store.records import CheckpointDetails, DigestItems, Method
from proxy.text.clipping import clip_tokens
from proxy.text.summaries import without_sections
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
    summary_end: int = 0
    """The summary covers the history up to this position."""
    settled_end: int | None = None
    """The client changes what comes after this position, so a checkpoint that covered it would be lost."""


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
    """What each part may take, in the order of giving up. At zero, only what is never left out remains."""

    kept_turns: int = 0
    presumed_tokens: int = 0
    digest_tokens: int = 0
    summary_tokens: int = 0
    unsettled_turns: int = 0
    instructions_tokens: int = 0
    words_tokens: int = 0


def fold(request: Request, limits: FoldLimits, settings: Settings, count: Count) -> Folded:
    """The fullest checkpoint that meets the limits, or else the nearest to that."""
    return _Ladder(request, limits, settings, lru_cache(maxsize=None)(count)).descend()


def needs_of(history: History, allowance: Allowance, settings: Settings) -> Needs:
    """What a checkpoint made now would have to hold, by rough sizes. It reads the whole history."""
    turns = history.turns()
    kept = turns_that_fit(history, turns, settings.keep_turns, allowance.turns_tokens)
    first_kept = max(1, len(turns) - 1 - kept)
    lasting = [said for turn in turns[1:first_kept] for said in turn.user_words]
    lasting += choose_instructions(turns[:first_kept], 2**62, 0, estimate_tokens).shown
    digest = DigestWriter(turns, estimate_tokens, DigestItems()).needs(first_kept)
    kept_tokens = history.tokens(turns[first_kept - 1].end, history.newest_start)
    return Needs(words_tokens(lasting, estimate_tokens) + kept_tokens + digest.tokens, digest.rereads)


class _Ladder:
    """The search for one fold."""

    def __init__(self, request: Request, limits: FoldLimits, settings: Settings, count: Count) -> None:
        self._request, self._limits, self._settings, self._count = request, limits, settings, count
        self._turns = request.history.turns()
        self._flatten = "everything" if limits.repair else settings.flatten_tool_calls
        # Later turns always follow a summary, so its plans would read as current when they are not.
        self._summary = without_sections(limits.summary, "Next steps", "Topics")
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
        settled_end = self._limits.settled_end
        unsettled = len(turns) - 1 - history.turns_before(settled_end + 1) if settled_end else 0
        words = words_tokens([said for turn in turns[1:] for said in turn.user_words], self._count)
        rules = words_tokens(choose_instructions(turns, 2**62, 0, self._count).shown, self._count)
        lasting = allowance.lasting_tokens(words + rules)
        words = min(words, max(lasting - rules, lasting // 2))
        budgets = _Budgets(
            kept,
            allowance.presumed_tokens,
            summary_tokens=min(allowance.summary_tokens, self._count(self._summary)),
            unsettled_turns=unsettled,
            instructions_tokens=min(rules, lasting - words),
            words_tokens=words,
        )
        standing = self._request.fixed_tokens + history.tokens(history.leading, history.opening_end)
        used = self._measure(self._spec(budgets)).tokens - standing - history.tokens(history.newest_start)
        needed = 0
        with contained("the digest"):
            needed = (
                self._digest_writer.needs(max(1, len(turns) - 1 - kept)).tokens if self._digest_writer else 0
            )
        return replace(budgets, digest_tokens=allowance.digest_tokens(used, needed))

    def _reduced(self, budgets: _Budgets, excess_tokens: int) -> _Budgets:
        """The next smaller budgets: less of the first part that still has any."""
        for name in (part.name for part in fields(budgets)):
            if not (amount := getattr(budgets, name)):
                continue
            if name.endswith("_turns"):
                smaller = amount // 2 if amount > tuning.HALVE_ABOVE_TURNS else amount - 1
            else:
                smaller = min(
                    amount - excess_tokens - tuning.SHRINK_MARGIN_TOKENS,
                    amount * tuning.SHRINK_TO_PERCENT // 100,
                )
                smaller *= smaller >= tuning.LEAST_USEFUL_TOKENS
            return replace(budgets, **{name: smaller})
        raise AssertionError("the smallest checkpoint was measured to fit")

    def _spec(self, budgets: _Budgets) -> DraftSpec:
        """Choose a checkpoint's contents within the budgets."""
        turns, count, limits = self._turns, self._count, self._limits
        first_kept = max(1, len(turns) - 1 - max(budgets.kept_turns, budgets.unsettled_turns))
        untouched = untouched_from(turns, first_kept, self._flatten, budgets.unsettled_turns)
        words = choose_words(turns, first_kept, budgets.words_tokens, count, self._settings)
        instructions = choose_instructions(
            turns[:untouched], budgets.instructions_tokens, budgets.presumed_tokens, count
        )
        summary = clip_tokens(self._summary, budgets.summary_tokens, count) if budgets.summary_tokens else ""
        digest = Digest(folded_files=self._digest_writer.known_files if self._digest_writer else [])
        if self._digest_writer and budgets.digest_tokens >= tuning.LEAST_USEFUL_TOKENS and first_kept > 1:
            seen = [counted_text(m) for m in turns[0].messages[self._request.history.leading :]]
            seen += [turn_text(turn) + turn.user_text for turn in turns[first_kept:]]
            seen += [one.text for one in (*words.shown, *instructions.shown)]
            with contained("the digest"):
                digest = self._digest_writer.write(
                    folded=first_kept,
                    breaks={said.turn for said in words.shown},
                    visible="\n".join([*seen, *words.pins, summary]),
                    budget_tokens=budgets.digest_tokens,
                )
        summary_turns = self._request.history.turns_before(limits.summary_end)
        return DraftSpec(
            first_kept, untouched, words, instructions, summary, summary_turns, digest, plain=limits.repair
        )

    def _measure(self, spec: DraftSpec, method: Method | None = None) -> Folded:
        """Write the draft, and size the prompt that it gives."""
        history = self._request.history
        draft = write_draft(self._request, self._turns, spec, self._count)
        rest = Kept(draft.end - history.leading, len(history) - history.leading)
        method = method or ("repair" if self._limits.repair else "summary" if spec.summary else "digest")
        folded_end = draft.end if method == "clip" else self._turns[spec.first_kept - 1].end
        return Folded(draft, spec, tokens_of(self._request, [*draft.pieces, rest]), folded_end, method)

    def _clipped(self, window_tokens: int) -> Folded:
        """A fold with long texts clipped: a little more than needed, to make room for a small checkpoint."""
        limit = min(window_tokens, self._limits.limit_tokens or window_tokens)
        fixed = self._request.fixed_tokens
        goal = fixed + int(tuning.CLIPPED_SHARE * (max(limit, (window_tokens + fixed) // 2) - fixed))
        half = min(self._limits.allowance.total_tokens, (goal - fixed) // tuning.CHECKPOINT_ONE_IN) // 2
        roomy = self._spec(
            _Budgets(digest_tokens=half, summary_tokens=half, instructions_tokens=half, words_tokens=half)
        )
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
        plain = replace(bare, untouched=len(self._turns), plain=True, with_media=False)
        yield lambda cap: replace(roomy, output_cap_tokens=cap), goal
        yield lambda cap: replace(bare, output_cap_tokens=cap), window_tokens
        if any(
            m.media
            for turn in self._turns[-1:]
            for m in turn.messages
            if m.role is not Role.USER or m.results
        ):
            yield lambda cap: replace(plain, output_cap_tokens=cap), window_tokens
        yield lambda cap: replace(roomy, output_cap_tokens=cap, words_cap_tokens=cap), goal
        yield lambda cap: replace(plain, output_cap_tokens=cap, words_cap_tokens=cap), window_tokens
        yield (
            lambda cap: replace(plain, output_cap_tokens=cap, words_cap_tokens=cap, message_cap_tokens=cap),
            goal,
        )

    def _loosest(self, with_cap: Callable[[int], DraftSpec], best: Folded, goal: int) -> Folded:
        """The fold with the highest cap that still meets the goal, found by bisection."""
        low, high = tuning.LEAST_CAP_TOKENS, goal
        for _ in range(tuning.CAP_SEARCH_STEPS):
            tried = self._measure(with_cap(cap := (low + high) // 2), "clip")
            low, high, best = (cap, high, tried) if tried.tokens <= goal else (low, cap, best)
        return best
