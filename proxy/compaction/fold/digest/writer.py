"""Share a budget out among the digest's sections and write them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from proxy.activity import Facts, StepFact, actions_of, facts_of_actions
from proxy.compaction.fold.digest import layout
from proxy.compaction.fold.digest.cleared import ClearedResults
from proxy.compaction.fold.digest.excerpts import Excerpts, bare_lines
from proxy.compaction.fold.digest.fragments import fragments_of, prepared
from proxy.compaction.fold.digest.layout import Section
from proxy.compaction.fold.digest.names import Names
from proxy.compaction.fold.digest.sections import latest_items, merged_steps, section_tokens, state_sections
from proxy.history.turn import Turn
from proxy.store.records import DigestItems
from proxy.text.lines import head_and_tail

_FIRST_TURNS, _LAST_TURNS = 500, 4500
"""All that is read of an even longer history."""
_VISIBLE_CHARS = 600_000
_STATE_SHARE = 0.2
_STATE_FIRST_TOKENS = 400
_STEPS_SHARE = 0.07
_NAMES_SHARE = 0.2
_NAMES_FIRST_TOKENS = 1700
"""Names are the cheapest thing to keep and the hardest to guess, so a small digest is mostly names."""
_HEADING_TOKENS = 10
_SMALLEST_TOKENS = 10
_FULL_ENOUGH = 0.94


@dataclass(frozen=True, slots=True)
class Digest:
    """A digest as the model reads it, and as data."""

    text: str = ""
    items: DigestItems = field(default_factory=DigestItems)


@dataclass(frozen=True, slots=True)
class _Cut:
    """What follows from where a history is cut, whatever the budget."""

    folded: int
    facts: Facts
    steps: Section[StepFact]
    visible_lines: set[str]
    visible_names: set[str]


class DigestWriter:
    """Writes digests of one history. It analyses that once, for any number of cuts and budgets."""

    def __init__(self, turns: Sequence[Turn], count: Callable[[str], int], earlier: DigestItems) -> None:
        """`earlier` is the previous digest. It stands in for results that the client has since cleared."""
        self._count = count
        if len(turns) > _FIRST_TURNS + _LAST_TURNS:
            turns = [*turns[:_FIRST_TURNS], *turns[-_LAST_TURNS:]]
        actions = [actions_of(turn) for turn in turns]
        self._actions = [action for of_turn in actions for action in of_turn]
        fragments = [
            s for turn, of_turn in zip(turns, actions, strict=True) for s in fragments_of(turn, of_turn)
        ]
        cleared = ClearedResults(earlier, self._actions)
        cleared.restore_outcomes()
        fragments = prepared(sorted(fragments + cleared.fragments(), key=lambda fragment: fragment.turn))
        self._names = Names(fragments)
        self._excerpts = Excerpts(fragments, self._names.attention)

    def write(self, *, folded: int, visible: str, budget_tokens: int) -> Digest:
        """The digest of `turns[:folded]`, without the lines and names that `visible` already shows."""
        visible = head_and_tail(visible, _VISIBLE_CHARS)
        facts = facts_of_actions([action for action in self._actions if action.turn < folded])
        cut = _Cut(
            folded, facts, merged_steps(facts.steps), bare_lines(visible), self._names.shown_in(visible)
        )
        # Drafts are sized by an estimate. Counting one shows how far off that is for this history.
        allowed, best = float(budget_tokens), Digest()
        attempt = 0
        while allowed >= _SMALLEST_TOKENS:
            digest = self._draft(cut, allowed)
            tokens = self._count(digest.text)
            if tokens <= budget_tokens:
                if attempt or not budget_tokens / 2 < tokens < budget_tokens * _FULL_ENOUGH:
                    return digest
                best = digest
            elif best.text and attempt > 1:
                break
            attempt += 1
            allowed *= 0.98 ** (attempt * attempt) * budget_tokens / tokens
        return best

    def _draft(self, cut: _Cut, budget: float) -> Digest:
        folded = cut.folded
        names_tokens = _allotted(budget, _NAMES_SHARE, _NAMES_FIRST_TOKENS)
        state_tokens = min(_allotted(budget, _STATE_SHARE, _STATE_FIRST_TOKENS), budget - names_tokens)
        sections = state_sections(cut.facts, state_tokens)

        def spare() -> float:
            return budget - sum(map(section_tokens, sections.values()))

        def shown_names() -> set[str]:
            listed = "\n".join(line for section in sections.values() for line in section.lines)
            return cut.visible_names | self._names.shown_in(listed)

        sections[layout.STEPS] = latest_items(cut.steps, min(budget * _STEPS_SHARE, spare() - names_tokens))
        sections[layout.EXCERPTS] = Section([], [])
        # Excerpts show many names, which leaves room for more excerpts.
        for _ in range(2):
            names_tokens = min(names_tokens, self._names.tokens_for_all(folded, shown_names()))
            room = spare() + section_tokens(sections[layout.EXCERPTS]) - names_tokens
            sections[layout.EXCERPTS] = self._excerpts.section(folded, cut.visible_lines, room)
        sections[layout.NAMES] = self._names.section(folded, shown_names(), spare() - _HEADING_TOKENS)
        room = spare() + section_tokens(sections[layout.STEPS])
        sections[layout.STEPS] = max(
            sections[layout.STEPS], latest_items(cut.steps, room), key=lambda steps: len(steps.lines)
        )
        return _assembled(sections)


def _assembled(sections: dict[str, Section[Any]]) -> Digest:
    text = "\n\n".join("\n".join([h, *sections[h].lines]) for h in layout.ORDER if sections[h].lines)
    facts = Facts(
        steps=sections[layout.STEPS].items,
        files_read=sections[layout.FILES_READ].items,
        files_changed=sections[layout.FILES_CHANGED].items,
        todos=sections[layout.TODOS].items,
        errors=sections[layout.ERRORS].items,
        last_success=next(iter(sections[layout.LAST_SUCCESS].items), None),
    )
    return Digest(text, DigestItems(facts, sections[layout.NAMES].items, sections[layout.EXCERPTS].items))


def _allotted(budget: float, share: float, first_tokens: int) -> float:
    """A share of a large budget, and up to 60% of a small one."""
    return max(budget * share, min(budget * 0.6, first_tokens))
