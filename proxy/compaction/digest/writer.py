"""Share a budget out among the digest's sections and write them."""

from collections import Counter
from collections.abc import Callable, Sequence

from proxy.compaction.digest import layout
from proxy.compaction.digest.actions import actions_of
from proxy.compaction.digest.excerpts import excerpt_lines
from proxy.compaction.digest.facts import Facts, gather
from proxy.compaction.digest.names import NameFinder, ranked_names
from proxy.compaction.digest.sources import Kind, Source, bound, sources_of
from proxy.compaction.digest.text import rough_tokens
from proxy.history.turn import Turn


class Digest:
    """Analyses a history once. `write` may then be called with any cut and budget."""

    def __init__(self, turns: Sequence[Turn], count: Callable[[str], int], earlier: str = "") -> None:
        self._count = count
        actions = [actions_of(turn) for turn in turns]
        self._actions = [action for own in actions for action in own]
        self._sources = [s for turn, own in zip(turns, actions, strict=True) for s in sources_of(turn, own)]
        if earlier and any(r.cleared for turn in turns for m in turn.messages for r in m.results):
            self._sources.insert(0, Source(0, Kind.USER, "earlier", earlier))
        bound(self._sources)
        self._finder = NameFinder()
        self._names = ranked_names(self._sources, self._finder, len(turns))

    def write(self, *, folded: int, visible: str, budget_tokens: int) -> str:
        """The digest of `turns[:folded]`, without what `visible` already shows."""
        facts = gather([action for action in self._actions if action.turn < folded])
        allowed = float(budget_tokens)
        while allowed >= 10:
            text = self._draft(facts, folded, visible, allowed)
            tokens = self._count(text)
            if tokens <= budget_tokens:
                return text
            allowed *= 0.95 * budget_tokens / tokens
        return ""

    def _draft(self, facts: Facts, folded: int, visible: str, budget: float) -> str:
        times = Counter((s.tool, s.argument, s.failed) for s in facts.steps)
        last = {(s.tool, s.argument, s.failed): s for s in facts.steps}
        steps = [layout.step_line(s, times[key]) for key, s in sorted(last.items(), key=lambda i: i[1].turn)]
        success = [layout.step_line(facts.last_success)] if facts.last_success else []
        sections = {
            layout.STEPS: _latest(steps, budget * 0.15),
            layout.FILES_READ: _latest([f"- {path}" for path in facts.files_read], budget * 0.03),
            layout.FILES_CHANGED: _latest([f"- {path}" for path in facts.files_changed], budget * 0.06),
            layout.TODOS: _latest([f"- [{t.state.value}] {t.text}" for t in facts.todos], budget * 0.08),
            layout.ERRORS: _latest([layout.step_line(step) for step in facts.errors], budget * 0.06),
            layout.LAST_SUCCESS: _latest(success, budget * 0.04),
        }
        excerpts = excerpt_lines(self._sources, folded, visible, budget * 0.4)
        shown = "\n".join(line for lines in [*sections.values(), excerpts] for line in lines)
        seen = self._finder.find(f"{visible}\n{shown}")
        left = budget - rough_tokens(shown) - 20
        groups: dict[str, list[str]] = {}
        for name in self._names:
            if name.source.turn < folded and name.text not in seen:
                origin = name.source.origin if budget > 1000 else "earlier turns"
                left -= rough_tokens(name.text) + 1 + (0 if origin in groups else rough_tokens(origin) + 2)
                if left < 0:
                    break
                groups.setdefault(origin, []).append(name.text)
        sections[layout.NAMES] = [f"- {origin}: {' '.join(names)}" for origin, names in groups.items()]
        sections[layout.EXCERPTS] = excerpts
        return "\n\n".join("\n".join([heading, *lines]) for heading, lines in sections.items() if lines)


def _latest(lines: list[str], budget_tokens: float) -> list[str]:
    for kept, line in enumerate(reversed(lines)):
        budget_tokens -= rough_tokens(line) + 1
        if budget_tokens < 0:
            return lines[len(lines) - kept :]
    return lines
