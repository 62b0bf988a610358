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
from proxy.compaction.fold.digest.passages import Passages
from proxy.compaction.fold.digest.state import state_text
from proxy.history.counting import Count
from proxy.history.turn import Turn
from proxy.store.records import DigestItems, NameGroup
from proxy.text.lines import GAP, head_and_tail, rough_tokens

_FIRST_TURNS, _LAST_TURNS = 500, 4500
"""All that is read of an even longer history."""
_VISIBLE_CHARS = 600_000
_STORED_STEPS = 1000
_FULL_ENOUGH = 0.9
_MOST_DRAFTS = 8
_SIGNATURES = "## Other definitions in those files, first lines only"
_PASSAGES = "## Sentences that may bear on the request"
_IDS = "## Ids"
_NAMES = "## Other names that the assistant or the user wrote"
_EXCERPTS = f"## Files as last known, and outputs; no line numbers, and {GAP} marks a gap"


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
        cut = _Cut(folded, breaks, facts, bare_lines(visible), self._names.shown_in(visible))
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

    def _draft(self, cut: _Cut, budget: float) -> Digest:
        folded, excerpts = cut.folded, self._excerpts

        answers = min(self._outline.latest_answers_tokens(folded), tuning.MOST_ANSWERS_SHARE * budget)
        working = _working_tokens(excerpts.unseen(folded, cut.visible_lines))
        least_rest = min(tuning.LEAST_REST_SHARE * (budget - answers), tuning.NEEDED_REST_TOKENS)
        rest = max(least_rest, budget - answers - working)

        def share(of_large: float, of_small: float = 0) -> float:
            return max(of_large * rest, min(of_small * budget, tuning.FIRST_TOKENS))

        def spare() -> float:
            written = [*(text for _, text in outline), *sections.values()]
            return budget - sum(rough_tokens(text) + 1 for text in written) - 12 * len(sections)

        def shown() -> str:
            return "\n".join([*(text for _, text in outline), *sections.values()])

        def add(heading: str, text: str) -> None:
            sections.pop(heading, None)
            sections.update({heading: text} if text else {})

        dialogue_tokens, steps_tokens = answers + share(tuning.DIALOGUE_SHARE), share(tuning.STEPS_SHARE, 0.3)
        outline = self._outline.write(folded, cut.breaks, dialogue_tokens, steps_tokens)
        sections: dict[str, str] = {}
        lines = cut.visible_lines | bare_lines(shown())
        add(_PASSAGES, self._passages.text(folded, lines, min(spare(), share(tuning.PASSAGES_SHARE, 0.45))))
        ids = self._names.ids(
            folded, self._shown_names(cut, shown()), min(spare(), share(tuning.IDS_SHARE, 0.5))
        )
        add(_IDS, _listed(ids))
        add("", state_text(cut.facts, min(spare(), share(tuning.STATE_SHARE, 0.15))))

        last_resorts = share(tuning.SIGNATURES_SHARE) + share(tuning.NAMES_SHARE)
        chosen = excerpts.choose(folded, lines, spare() - last_resorts)
        items = excerpts_of(chosen)
        add(_EXCERPTS, "\n".join(map(excerpt_text, items)))
        lines |= {line for one in chosen for line in one.distinct}
        add(_PASSAGES, self._passages.text(folded, lines, rough_tokens(sections.get(_PASSAGES, "")) * 1.1))
        if budget >= tuning.LAST_RESORTS_FROM_TOKENS:
            add(_SIGNATURES, excerpts.signatures(folded, lines, min(spare(), share(tuning.SIGNATURES_SHARE))))
        room = min(spare(), share(tuning.NAMES_SHARE)) - 12
        names = self._names.written(folded, self._shown_names(cut, shown()), room)
        add(_NAMES, _listed(names))
        if (left := spare()) > 0:
            whole_dialogue, _ = self._outline.whole_tokens(folded)
            more = min(left, max(0, whole_dialogue - dialogue_tokens))
            outline = self._outline.write(
                folded, cut.breaks, dialogue_tokens + more, steps_tokens + left - more
            )

        order = ("", _PASSAGES, _IDS, _NAMES, _SIGNATURES, _EXCERPTS)
        details = "\n\n".join(
            f"{heading}\n{sections[heading]}".lstrip() for heading in order if heading in sections
        )
        # Also those that something else shows now, in case the client clears their results later.
        every_id = self._names.ids(folded, set(), math.inf)
        files = (one.text.origin for one in excerpts.unseen(folded, lines) if one.text.is_file)
        return Digest(outline, details, DigestItems(cut.facts, every_id + names, items), sorted(set(files)))

    def _shown_names(self, cut: _Cut, text: str) -> set[str]:
        return cut.visible_names | self._names.shown_in(text)


def _working_tokens(unseen: Iterable[Definition]) -> float:
    return sum(one.tokens for one in unseen if one.score >= tuning.WORKING_SCORE)


def _listed(groups: Sequence[NameGroup]) -> str:
    return "\n".join(f"- {group.origin}: {group.names}" for group in groups)
