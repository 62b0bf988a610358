"""Fold a history so that it fits, giving up as little as possible. Sizes are in Pleat's own count."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from proxy.compaction.checkpoint.view import Kept, tokens_of
from proxy.compaction.fold.cuts import turns_that_fit
from proxy.compaction.fold.digest import Digest
from proxy.compaction.fold.draft import Draft, Shape, write_draft
from proxy.compaction.fold.user_words import choose_words
from proxy.compaction.policy.allowance import Allowance, share_out
from proxy.faults import contained
from proxy.history.counting import Count
from proxy.history.entry import counted_text
from proxy.history.message import Role
from proxy.settings import Settings
from proxy.store.records import Method
from proxy.text.clipping import clip_tokens
from proxy.wire.request import Request

_USEFUL_TOKENS = 60  # a smaller summary or digest says nothing
_LEAST_CAP_TOKENS = 40
_CLIPPED_SHARE = 0.9  # of the limit, so that the next turn has room too
_SEARCH_STEPS = 9


@dataclass(frozen=True, slots=True)
class FoldLimits:
    allowance: Allowance
    limit_tokens: int | None
    """To be met by leaving things out, but never by clipping."""
    window_tokens: int | None
    summary: str = ""
    earlier_digest: str = ""
    repair: bool = False
    """The provider refused something that was kept as sent, so nothing is."""


@dataclass(frozen=True, slots=True)
class Folded:
    draft: Draft
    shape: Shape
    tokens: int
    folded_end: int
    method: Method


@dataclass(frozen=True, slots=True)
class _Rung:
    kept_turns: int = 0
    digest_tokens: int = 0
    summary_tokens: int = 0
    words_tokens: int = 0


def fold(request: Request, brief: FoldLimits, settings: Settings, count: Count) -> Folded:
    return _Ladder(request, brief, settings, lru_cache(maxsize=None)(count)).descend()


class _Ladder:
    def __init__(self, request: Request, brief: FoldLimits, settings: Settings, count: Count) -> None:
        self._request, self._brief, self._settings, self._count = request, brief, settings, count
        self._turns = request.history.turns()
        self._flatten = "everything" if brief.repair else settings.flatten_tool_calls
        self._digest: Digest | None = None
        if len(self._turns) > 2:
            with contained("the digest"):
                self._digest = Digest(self._turns, count, brief.earlier_digest)

    def descend(self) -> Folded:
        brief = self._brief
        rung = self._top(brief.allowance)
        folded = self._measure(self._shape(rung))
        goals = [goal for goal in (brief.limit_tokens, brief.window_tokens) if goal is not None]
        if not goals or folded.tokens <= goals[0]:
            return folded
        least_tokens = self._measure(self._shape(_Rung())).tokens
        goal = next((goal for goal in goals if least_tokens <= goal), brief.window_tokens)
        if goal is None:
            return folded
        if least_tokens > goal:
            return self._clipped(goal)
        while folded.tokens > goal:
            rung = self._lower(rung, folded.tokens - goal)
            folded = self._measure(self._shape(rung), "window")
        return folded

    def _top(self, allowance: Allowance) -> _Rung:
        history, turns = self._request.history, self._turns
        kept = turns_that_fit(history, turns, self._settings.keep_turns, allowance.turns_tokens)
        if (
            self._brief.repair
            and history.tokens(history.opening_end, history.newest_start) <= allowance.total_tokens
        ):
            return _Rung(max(0, len(turns) - 2))
        rung = _Rung(
            kept, 0, min(allowance.summary_tokens, self._count(self._brief.summary)), allowance.words_tokens
        )
        standing = self._request.fixed_tokens + history.tokens(history.leading, history.opening_end)
        used = self._measure(self._shape(rung)).tokens - standing - history.tokens(history.newest_start)
        return replace(rung, digest_tokens=max(allowance.least_digest_tokens, allowance.total_tokens - used))

    def _lower(self, rung: _Rung, excess_tokens: int) -> _Rung:
        """The kept turns go first, then the digest, then the summary, then the user's older words."""
        if rung.kept_turns:
            return replace(
                rung, kept_turns=rung.kept_turns // 2 if rung.kept_turns > 8 else rung.kept_turns - 1
            )
        for name in ("digest_tokens", "summary_tokens", "words_tokens"):
            if tokens := getattr(rung, name):
                smaller = min(tokens - excess_tokens - _USEFUL_TOKENS // 2, tokens * 9 // 10)
                return replace(rung, **{name: smaller if smaller >= _USEFUL_TOKENS else 0})
        raise AssertionError("the lowest rung was measured to fit")

    def _shape(self, rung: _Rung) -> Shape:
        turns, count = self._turns, self._count
        first_kept = max(1, len(turns) - 1 - rung.kept_turns)
        superseded = any(not m.is_notice for turn in turns[first_kept:] for m in turn.user_messages)
        words = choose_words(
            turns[:first_kept], rung.words_tokens, count, self._settings, superseded=superseded
        )
        summary = clip_tokens(self._brief.summary, rung.summary_tokens, count) if rung.summary_tokens else ""
        digest = ""
        if self._digest and rung.digest_tokens >= _USEFUL_TOKENS and first_kept > 1:
            seen = [counted_text(m) for turn in (turns[0], *turns[first_kept:]) for m in turn.messages]
            seen += [said.text for said in (*words.task, *words.earlier, *words.latest)]
            with contained("the digest"):
                visible = "\n".join([*seen, *words.pins, summary])
                digest = self._digest.write(
                    folded=first_kept, visible=visible, budget_tokens=rung.digest_tokens
                )
        return Shape(first_kept, self._flatten, words, summary, digest)

    def _measure(self, shape: Shape, method: Method | None = None) -> Folded:
        history = self._request.history
        draft = write_draft(self._request, self._turns, shape, self._count)
        rest = Kept(draft.end - history.leading, len(history) - history.leading)
        method = method or ("repair" if self._brief.repair else "summary" if shape.summary else "digest")
        folded_end = self._turns[shape.first_kept - 1].end
        return Folded(draft, shape, tokens_of(self._request, [*draft.pieces, rest]), folded_end, method)

    def _clipped(self, window_tokens: int) -> Folded:
        """Something has to be clipped anyway, so a little more of it makes room for a small checkpoint."""
        limit = min(window_tokens, self._brief.limit_tokens or window_tokens)
        fixed = self._request.fixed_tokens
        goal = fixed + int(_CLIPPED_SHARE * (max(limit, (window_tokens + fixed) // 2) - fixed))
        small = share_out(min(self._brief.allowance.total_tokens, (goal - fixed) // 6))
        roomy = self._shape(_Rung(0, small.total_tokens // 2, small.total_tokens // 2, small.words_tokens))
        best = self._measure(roomy, "clip")
        for shaped, room in self._clippings(roomy, goal, window_tokens):
            best = self._measure(shaped(_LEAST_CAP_TOKENS), "clip")
            if best.tokens <= room:
                return self._loosest(shaped, best, room)
        return best

    def _clippings(
        self, roomy: Shape, goal: int, window_tokens: int
    ) -> Iterator[tuple[Callable[[int], Shape], int]]:
        """Ways to clip to a cap, from the mildest on. The user's words are touched last."""
        bare = self._shape(_Rung())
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

    def _loosest(self, shaped: Callable[[int], Shape], best: Folded, goal: int) -> Folded:
        low, high = _LEAST_CAP_TOKENS, goal
        for _ in range(_SEARCH_STEPS):
            tried = self._measure(shaped(cap := (low + high) // 2), "clip")
            low, high, best = (cap, high, tried) if tried.tokens <= goal else (low, cap, best)
        return best
