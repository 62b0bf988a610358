"""Share a budget out among the digest's sections and write them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from proxy.activity.actions import actions_of
from proxy.activity.facts import Facts, gather
from proxy.compaction.fold.digest import layout
from proxy.compaction.fold.digest.carried import Carried
from proxy.compaction.fold.digest.excerpts import Excerpts, bare_lines
from proxy.compaction.fold.digest.names import Names
from proxy.compaction.fold.digest.sections import latest_lines, merged_steps, section_tokens, state_sections
from proxy.compaction.fold.digest.sources import prepared, sources_of
from proxy.history.turn import Turn
from proxy.text.lines import ends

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


@dataclass(slots=True)
class _Request:
    folded: int
    facts: Facts
    steps: list[str]
    visible_lines: set[str]
    visible_names: set[str]


class Digest:
    """Analyses a history once. `write` may then be called with any cut and budget."""

    def __init__(self, turns: Sequence[Turn], count: Callable[[str], int], earlier: str = "") -> None:
        """`earlier` is the previous digest. It stands in for results that the client has since cleared."""
        self._count = count
        if len(turns) > _FIRST_TURNS + _LAST_TURNS:
            turns = [*turns[:_FIRST_TURNS], *turns[-_LAST_TURNS:]]
        actions = [actions_of(turn) for turn in turns]
        self._actions = [action for own in actions for action in own]
        sources = [s for turn, own in zip(turns, actions, strict=True) for s in sources_of(turn, own)]
        carried = Carried(earlier, self._actions)
        carried.restore_outcomes()
        sources = prepared(carried.among(sources))
        self._names = Names(sources)
        self._excerpts = Excerpts(sources, self._names.attention)

    def write(self, *, folded: int, visible: str, budget_tokens: int) -> str:
        """The digest of `turns[:folded]`, without the lines and names that `visible` already shows."""
        visible = ends(visible, _VISIBLE_CHARS)
        facts = gather([action for action in self._actions if action.turn < folded])
        request = _Request(
            folded, facts, merged_steps(facts.steps), bare_lines(visible), self._names.shown_in(visible)
        )
        # Drafts are sized by an estimate. Counting one shows how far off that is for this history.
        allowed, best = float(budget_tokens), ""
        attempt = 0
        while allowed >= _SMALLEST_TOKENS:
            text = self._draft(request, allowed)
            tokens = self._count(text)
            if tokens <= budget_tokens:
                if attempt or not budget_tokens / 2 < tokens < budget_tokens * _FULL_ENOUGH:
                    return text
                best = text
            elif best and attempt > 1:
                break
            attempt += 1
            allowed *= 0.98 ** (attempt * attempt) * budget_tokens / tokens
        return best

    def _draft(self, request: _Request, budget: float) -> str:
        folded = request.folded
        names_tokens = _allotted(budget, _NAMES_SHARE, _NAMES_FIRST_TOKENS)
        state_tokens = min(_allotted(budget, _STATE_SHARE, _STATE_FIRST_TOKENS), budget - names_tokens)
        sections = state_sections(request.facts, state_tokens)

        def spare() -> float:
            return budget - sum(map(section_tokens, sections.values()))

        def shown_names() -> set[str]:
            listed = "\n".join(line for lines in sections.values() for line in lines)
            return request.visible_names | self._names.shown_in(listed)

        sections[layout.STEPS] = latest_lines(
            request.steps, min(budget * _STEPS_SHARE, spare() - names_tokens)
        )
        # Excerpts show many names, which leaves room for more excerpts.
        for _ in range(2):
            names_tokens = min(names_tokens, self._names.tokens_for_all(folded, shown_names()))
            room = spare() + section_tokens(sections.get(layout.EXCERPTS, [])) - names_tokens
            sections[layout.EXCERPTS] = self._excerpts.lines(folded, request.visible_lines, room)
        sections[layout.NAMES] = self._names.lines(folded, shown_names(), spare() - _HEADING_TOKENS)
        room = spare() + section_tokens(sections[layout.STEPS])
        sections[layout.STEPS] = max(sections[layout.STEPS], latest_lines(request.steps, room), key=len)
        return "\n\n".join("\n".join([h, *sections[h]]) for h in layout.ORDER if sections[h])


def _allotted(budget: float, share: float, first_tokens: int) -> float:
    """A share of a large budget, and up to 60% of a small one."""
    return max(budget * share, min(budget * 0.6, first_tokens))
