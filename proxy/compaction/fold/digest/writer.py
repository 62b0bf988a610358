"""Share a budget out among the digest's parts, and write them."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from proxy.activity import Facts, actions_of, facts_of_actions
from proxy.compaction.fold.digest import tuning
from proxy.compaction.fold.digest.cleared import ClearedResults
from proxy.compaction.fold.digest.excerpts import Definition, Excerpts, bare_lines, excerpt_text, excerpts_of
from proxy.compaction.fold.digest.fragments import fragments_of, prepared
from proxy.compaction.fold.digest.names import Names
from proxy.compaction.fold.digest.outline import Entry, Outline
from proxy.compaction.fold.digest.page import (
    EXCERPTS,
    HEADING_TOKENS,
    IDS,
    NAMES,
    PASSAGES,
    SIGNATURES,
    STATE,
    Page,
)
from proxy.compaction.fold.digest.passages import Passages
from proxy.compaction.fold.digest.state import state_text
from proxy.history.counting import Count
from proxy.history.turn import Turn
from proxy.store.records import DigestItems, Excerpt, NameGroup
from proxy.text.lines import head_and_tail

_FIRST_TURNS, _LAST_TURNS = 500, 4500
"""All that is read of an even longer history."""
_VISIBLE_CHARS = 600_000
_STORED_STEPS = 1000
_FULL_ENOUGH = 0.9
_MOST_DRAFTS = 8


@dataclass(frozen=True, slots=True)
class Digest:
    """A digest as the model reads it, and as data."""

    outline: list[Entry] = field(default_factory=list)
    details: str = ""
    """All that follows the outline."""
    items: DigestItems = field(default_factory=DigestItems)
    folded_files: list[str] = field(default_factory=list)
    """The files of which some known text is not shown."""

    @property
    def text(self) -> str:
        return "\n\n".join(filter(None, ["\n".join(text for _, text in self.outline), self.details]))


@dataclass(frozen=True, slots=True)
class DigestNeeds:
    """What a digest would have to hold to forget nothing that is in use."""

    tokens: int
    rereads: float
    """How many of the definitions that it would still leave out are likely to be needed."""


@dataclass(frozen=True, slots=True)
class _Cut:
    """What follows from where a history is cut, whatever the budget."""

    folded: int
    breaks: Collection[int]
    facts: Facts
    visible_lines: set[str]
    visible_names: set[str]
    working_tokens: float


class DigestWriter:
    """Writes digests of one history. It analyses that once, for any number of cuts and budgets."""

    def __init__(self, turns: Sequence[Turn], count: Count, earlier: DigestItems) -> None:
        """`earlier` is the previous digest. It stands in for results that the client has since cleared."""
        self._count = count
        requests = [turn.user_text for turn in turns if turn.user_text]
        requests = [*requests[:1], *requests[1:][-2:]]
        if len(turns) > _FIRST_TURNS + _LAST_TURNS:
            turns = [*turns[:_FIRST_TURNS], *turns[-_LAST_TURNS:]]
        actions = [actions_of(turn) for turn in turns]
        self._actions = [action for of_turn in actions for action in of_turn]
        fragments = [f for turn, found in zip(turns, actions, strict=True) for f in fragments_of(turn, found)]
        cleared = ClearedResults(earlier, self._actions)
        cleared.restore_outcomes()
        fragments = prepared(sorted(fragments + cleared.fragments(), key=lambda fragment: fragment.turn))
        self._outline, self._excerpts = Outline(turns, actions), Excerpts(fragments, requests)
        self._requests, self._fragments = requests, fragments
        self.known_files = sorted(text.origin for text in self._excerpts.texts if text.is_file)

    @cached_property
    def _passages(self) -> Passages:
        return Passages(self._excerpts.texts, self._requests)

    @cached_property
    def _names(self) -> Names:
        return Names(self._fragments)

    def needs(self, folded: int) -> DigestNeeds:
        unseen = list(self._excerpts.unseen(folded, set()))
        missed = sum(one.score * one.tokens for one in unseen if one.score < tuning.WORKING_SCORE) / 1000
        rest = min(sum(self._outline.whole_tokens(folded)), tuning.NEEDED_REST_TOKENS)
        answers = self._outline.latest_answers_tokens(folded)
        return DigestNeeds(int(_working_tokens(unseen) + answers + rest), missed)

    def write(self, *, folded: int, breaks: Collection[int], visible: str, budget_tokens: int) -> Digest:
        """The digest of `turns[:folded]`, without the lines and names that `visible` already shows.

        The user's words will stand in the outline after each turn of `breaks`.
        """
        visible = head_and_tail(visible, _VISIBLE_CHARS)
        facts = facts_of_actions([action for action in self._actions if action.turn < folded])
        facts = replace(facts, steps=facts.steps[-_STORED_STEPS:])
        lines = bare_lines(visible)
        working_tokens = _working_tokens(self._excerpts.unseen(folded, lines))
        cut = _Cut(folded, breaks, facts, lines, self._names.shown_in(visible), working_tokens)
        # Drafts are sized by an estimate. Counting one shows how far off that is for this history.
        allowed = float(budget_tokens)
        for attempt in range(_MOST_DRAFTS):
            digest = self._draft(cut, allowed)
            tokens = self._count(digest.text)
            if tokens <= budget_tokens and (
                attempt or not 0.5 < tokens / max(1, budget_tokens) < _FULL_ENOUGH
            ):
                return digest
            allowed *= 0.98 ** (attempt + 1) ** 2 * budget_tokens / tokens
        return replace(self._draft(cut, 0), outline=[])

    def _draft(self, cut: _Cut, budget_tokens: float) -> Digest:
        folded, outline = cut.folded, self._outline
        answers = min(outline.latest_answers_tokens(folded), tuning.MOST_ANSWERS_SHARE * budget_tokens)
        least_rest = min(tuning.LEAST_REST_SHARE * (budget_tokens - answers), tuning.NEEDED_REST_TOKENS)
        page = Page(budget_tokens, max(least_rest, budget_tokens - answers - cut.working_tokens))

        dialogue_tokens = answers + page.share(tuning.DIALOGUE_SHARE)
        steps_tokens = page.share(tuning.STEPS_SHARE, 0.3)
        page.outline = outline.write(folded, cut.breaks, dialogue_tokens, steps_tokens)
        lines = cut.visible_lines | bare_lines(page.text())
        self._add_facts(page, cut, lines)
        excerpts, lines = self._add_excerpts(page, cut, lines)
        names = self._add_last_resorts(page, cut, lines)
        if (left := page.spare_tokens()) > 0:
            more = min(left, max(0, outline.whole_tokens(folded)[0] - dialogue_tokens))
            page.outline = outline.write(
                folded, cut.breaks, dialogue_tokens + more, steps_tokens + left - more
            )

        # Also those that something else shows now, in case the client clears their results later.
        every_id = self._names.ids(folded, set(), math.inf)
        files = {one.text.origin for one in self._excerpts.unseen(folded, lines) if one.text.is_file}
        items = DigestItems(cut.facts, every_id + names, excerpts)
        return Digest(page.outline, page.details(), items, sorted(files))

    def _add_facts(self, page: Page, cut: _Cut, lines: set[str]) -> None:
        """The small sections that come before the files: sentences, ids and the state."""
        outline = page.text()
        page.put(PASSAGES, self._passages.text(cut.folded, lines, page.room(tuning.PASSAGES_SHARE, 0.45)))
        shown = self._shown_names(cut, page.text())
        page.put(IDS, _listed(self._names.ids(cut.folded, shown, page.room(tuning.IDS_SHARE, 0.5))))
        page.put(STATE, state_text(cut.facts, outline, page.room(tuning.STATE_SHARE, 0.15)))

    def _add_excerpts(self, page: Page, cut: _Cut, lines: set[str]) -> tuple[list[Excerpt], set[str]]:
        """The working files, and the lines that are in view with them. No sentence repeats one."""
        last_resorts = page.share(tuning.SIGNATURES_SHARE) + page.share(tuning.NAMES_SHARE)
        chosen = self._excerpts.choose(cut.folded, lines, page.spare_tokens() - last_resorts)
        excerpts = excerpts_of(chosen)
        page.put(EXCERPTS, "\n".join(map(excerpt_text, excerpts)))
        lines = lines | {line for one in chosen for line in one.distinct}
        page.put(PASSAGES, self._passages.text(cut.folded, lines, 1.1 * page.tokens_of(PASSAGES)))
        return excerpts, lines

    def _add_last_resorts(self, page: Page, cut: _Cut, lines: set[str]) -> list[NameGroup]:
        if page.budget_tokens >= tuning.LAST_RESORTS_FROM_TOKENS:
            room = page.room(tuning.SIGNATURES_SHARE)
            page.put(SIGNATURES, self._excerpts.signatures(cut.folded, lines, room))
        shown = self._shown_names(cut, page.text())
        names = self._names.written(cut.folded, shown, page.room(tuning.NAMES_SHARE) - HEADING_TOKENS)
        page.put(NAMES, _listed(names))
        return names

    def _shown_names(self, cut: _Cut, text: str) -> set[str]:
        return cut.visible_names | self._names.shown_in(text)


def _working_tokens(unseen: Iterable[Definition]) -> float:
    return sum(one.tokens for one in unseen if one.score >= tuning.WORKING_SCORE)


def _listed(groups: Sequence[NameGroup]) -> str:
    return "\n".join(f"- {group.origin}: {group.names}" for group in groups)
