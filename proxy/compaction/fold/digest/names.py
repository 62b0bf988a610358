"""Exact names, ranked by how likely the agent is to need each again."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

from proxy.compaction.fold.digest.fragments import Fragment, Kind
from proxy.compaction.fold.digest.layout import Section
from proxy.compaction.fold.digest.words import NameFinder, is_id, locations
from proxy.store.records import NameGroup
from proxy.text.lines import rough_tokens, short_paths

_IDS_TOGETHER = 16
"""A result with more new ids than this is a listing, not a hand-over."""
_STANDING_IDS = 16
_NAME_SPAN_TOKENS = 40_000
_USED_WEIGHT = 4.0
_UNUSED_ID_WEIGHT = 0.3
_LABEL_SHARE = 0.15
_LEAD_IN_CHARS = 40
_UNLABELLED = "elsewhere"


@dataclass(slots=True)
class _Name:
    text: str
    fragment: Fragment
    """Where it first appeared."""
    is_id: bool
    tokens: float
    weight: float = 0.0
    used: bool = False
    """The agent or the user wrote it."""

    @property
    def worth(self) -> float:
        # A long name costs more, but is also harder to guess.
        kind = _USED_WEIGHT if self.used else _UNUSED_ID_WEIGHT if self.is_id else 1.0
        return self.weight * kind / math.sqrt(self.tokens)


def _recency(age_tokens: float, span_tokens: float = 8000) -> float:
    """A weight from 1 towards 0. It falls slowly at the far end, since agents do come back to old work."""
    return 1 / (1 + age_tokens / span_tokens) ** 2


def _new_name(text: str, fragment: Fragment) -> _Name:
    # Random letters and digits tokenize far worse than words.
    random = "/" not in text and is_id(text)
    return _Name(text, fragment, random, 0.5 + len(text) / (1.7 if random else 5))


class Names:
    def __init__(self, fragments: Sequence[Fragment]) -> None:
        self._finder = NameFinder()
        self.attention: dict[str, float] = {}
        """How much the agent and the user have lately mentioned each name."""
        self._names: dict[str, _Name] = {}
        self._given: list[_Name] = []
        """Ids that the user or a tool handed out. Unlike a name in a file, they may be found nowhere else."""
        for fragment in fragments:
            self._learn(fragment)
        self._given.sort(key=lambda name: name.fragment.kind is not Kind.USER)
        self._ranked = sorted(self._names.values(), key=attrgetter("worth"), reverse=True)

    def _learn(self, fragment: Fragment) -> None:
        names = self._names
        found = self._finder.find(f"{fragment.text}\n{fragment.replaces}")
        # Listings hold paths by the hundred, so a path counts only once it has been typed.
        typed = fragment.kind in (Kind.USER, Kind.PROSE, Kind.ARGUMENTS, Kind.EARLIER_NAMES)
        found |= dict.fromkeys(locations(fragment.text, urls_only=not typed))
        new = [_new_name(text, fragment) for text in found if text not in names]
        names.update((name.text, name) for name in new)
        # One of a few names in a text matters more than one of hundreds.
        weight = _recency(fragment.age_tokens, _NAME_SPAN_TOKENS) / math.sqrt(10 + len(found))
        for text in found:
            names[text].weight += weight
        if fragment.by_agent or fragment.kind is Kind.USER:
            mention = _recency(fragment.age_tokens)
            for text in found:
                names[text].used = True
                self.attention[text] = self.attention.get(text, 0) + mention
        ids = [name for name in new if name.is_id]
        if fragment.kind is Kind.EARLIER_NAMES or (not fragment.by_agent and len(ids) <= _IDS_TOGETHER):
            self._given += ids[:_IDS_TOGETHER]

    def shown_in(self, text: str) -> set[str]:
        return {*self._finder.find(text), *locations(text)}

    def tokens_for_all(self, folded: int, shown: set[str]) -> float:
        missing = [n.tokens for n in self._ranked if n.text not in shown and n.fragment.turn < folded]
        return (sum(missing) + 4) / (1 - _LABEL_SHARE) + 12 * min(len(missing), _STANDING_IDS)

    def section(self, folded: int, shown: set[str], budget_tokens: float) -> Section[NameGroup]:
        """The best names that fit. The earliest given ids come first, however long ago that was."""
        standing = [n for n in self._given if n.text not in shown and n.fragment.turn < folded][
            :_STANDING_IDS
        ]
        chosen: dict[str, _Name] = {}
        left = budget_tokens - 4
        for at, name in enumerate([*standing, *self._ranked]):
            if name.text not in shown and name.text not in chosen and name.fragment.turn < folded:
                if left - name.tokens < (budget_tokens * _LABEL_SHARE if at >= len(standing) else 0):
                    break
                left -= name.tokens
                chosen[name.text] = name
        return _labelled(list(chosen.values()), {name.text for name in standing}, left)


def _labelled(names: Sequence[_Name], standing: set[str], spare_tokens: float) -> Section[NameGroup]:
    """The best names stand beside where they came from, as far as the spare tokens go."""
    groups: dict[str, list[str]] = {}
    turns: dict[str, int] = {}
    others: list[str] = []
    origins = {
        fragment: short_paths(fragment.origin) for fragment in dict.fromkeys(n.fragment for n in names)
    }
    for name in names:
        origin = origins[name.fragment]
        entry = _in_context(name) if name.text in standing else name.text
        cost = (
            rough_tokens(entry)
            - rough_tokens(name.text)
            + (0 if origin in groups else rough_tokens(origin) + 3)
        )
        if cost > max(0, spare_tokens):
            others.append(name.text)
            continue
        spare_tokens -= cost
        groups.setdefault(origin, []).append(entry)
        turns.setdefault(origin, name.fragment.turn)
    listed = [(origin, groups[origin]) for origin in sorted(groups, key=turns.__getitem__)]
    items = [_group(origin, entries) for origin, entries in [*listed, (_UNLABELLED, others)] if entries]
    return Section(items, [f"- {group.origin}: {group.names}" for group in items])


def _group(origin: str, entries: list[str]) -> NameGroup:
    """A label ends at its first colon. What a command has after one counts among the names."""
    label, *rest = origin.split(": ", 1)
    return NameGroup(label, ": ".join([*rest, " ".join(entries)]))


def _in_context(name: _Name) -> str:
    """An id means little without the words that introduced it."""
    text = name.fragment.text
    at = max(0, text.find(name.text))
    lead_in = text[max(0, at - _LEAD_IN_CHARS) : at].rpartition("\n")[2]
    if len(lead_in) == _LEAD_IN_CHARS:
        lead_in = lead_in.partition(" ")[2]
    lead_in = lead_in.lstrip()
    return f"«{lead_in}{name.text}»" if lead_in and lead_in.isprintable() else name.text
