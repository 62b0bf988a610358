"""The last resort: ids, and names that the agent or the user wrote, where nothing else shows them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from proxy.compaction.fold.digest.fragments import Fragment, Kind
from proxy.compaction.fold.digest.words import NameFinder, is_id, locations
from proxy.store.records import NameGroup
from proxy.text.lines import rough_tokens, short_paths

_IDS_TOGETHER = 16
"""A result with more new ids than this is a listing, not a hand-over."""
_HAND_OVER_CHARS, _IDS_IN_LOG = 4000, 3
_STANDING_IDS = 16
_NAME_SPAN_TOKENS = 40_000
_LEAD_IN_CHARS = 40
_DIFF_OR_FOLDER = re.compile(r"\n(?:@@ |[-d][-r][-w][-xs][-r][-w][-xs][-r][-w][-xt])")


@dataclass(slots=True)
class _Name:
    text: str
    fragment: Fragment
    """Where an id first appeared, or where a name was last written."""
    weight: float = 0.0


class Names:
    """Ranks the ids and written names of one history."""

    def __init__(self, fragments: Sequence[Fragment]) -> None:
        self._finder = NameFinder()
        seen: set[str] = set()
        written: dict[str, _Name] = {}
        self._ids: list[_Name] = []
        """Ids that the user or a tool handed out. Unlike a name in a file, they may be found nowhere else."""
        for fragment in fragments:
            found = self._finder.find(fragment.text)
            carried = fragment.kind is Kind.EARLIER_NAMES
            if fragment.by_agent or fragment.kind is Kind.USER or carried:
                found |= dict.fromkeys(locations(fragment.text, urls_only=fragment.kind is Kind.WRITTEN))
                # Without its words, a number that the agent wrote is a timeout or a size, and tells nothing.
                for text in (text for text in found if not (fragment.by_agent and text.isdigit())):
                    name = written.setdefault(text, _Name(text, fragment))
                    name.fragment = fragment
                    name.weight += 1 / (1 + fragment.age_tokens / _NAME_SPAN_TOKENS) ** 2
            ids = [text for text in found if text not in seen and "/" not in text and is_id(text)]
            seen.update(found)
            is_log = fragment.kind is not Kind.USER and len(fragment.text) > _HAND_OVER_CHARS
            if carried or (
                0 < len(ids) <= (_IDS_IN_LOG if is_log else _IDS_TOGETHER) and _hands_over(fragment)
            ):
                self._ids += [_Name(text, fragment) for text in ids[:_IDS_TOGETHER]]
        self._ids.sort(key=lambda name: name.fragment.kind is not Kind.USER)
        self._written = sorted(written.values(), key=lambda name: -name.weight)

    def shown_in(self, text: str) -> set[str]:
        return {*self._finder.find(text), *locations(text)}

    def ids(self, folded: int, shown: set[str], budget_tokens: float) -> list[NameGroup]:
        """The earliest ids and the latest, each beside the words that introduced it."""
        missing = [name for name in self._ids if name.text not in shown and name.fragment.turn < folded]
        wanted = missing[:_STANDING_IDS] + missing[_STANDING_IDS:][: -_STANDING_IDS - 1 : -1]
        return _grouped([(name, _in_context(name)) for name in wanted], budget_tokens)

    def written(self, folded: int, shown: set[str], budget_tokens: float) -> list[NameGroup]:
        """The names that were written most often and most lately, by where they were last written."""
        missing = [name for name in self._written if name.text not in shown and name.fragment.turn < folded]
        return _grouped([(name, name.text) for name in missing], budget_tokens)


def _hands_over(fragment: Fragment) -> bool:
    """Whether an id in it was handed out. What looks like one in code, a diff or `ls -l` was not."""
    return not (fragment.by_agent or fragment.is_code or _DIFF_OR_FOLDER.search(fragment.text))


def _grouped(entries: Sequence[tuple[_Name, str]], budget_tokens: float) -> list[NameGroup]:
    groups: dict[str, list[str]] = {}
    for name, entry in entries:
        fragment = name.fragment
        origin = short_paths(fragment.origin) if fragment.is_file else f"turn {fragment.turn}"
        origin = fragment.origin if fragment.kind is Kind.EARLIER_NAMES else origin
        # Random letters and digits tokenize far worse than words.
        budget_tokens -= rough_tokens(entry) + (len(name.text) / 3 if is_id(name.text) else 1)
        budget_tokens -= 0 if origin in groups else rough_tokens(origin) + 2
        if budget_tokens < 0:
            break
        groups.setdefault(origin, []).append(entry)
    return [NameGroup(origin, ", ".join(listed)) for origin, listed in groups.items()]


def _in_context(name: _Name) -> str:
    """An id means little without the words that introduced it, back to the id before it."""
    text = name.fragment.text
    at = max(0, text.find(name.text))
    lead_in = text[max(0, at - _LEAD_IN_CHARS) : at].rpartition("\n")[2]
    words = lead_in.split(" ")[len(lead_in) == _LEAD_IN_CHARS :]
    start = max((at + 1 for at, word in enumerate(words[:-1]) if is_id(word) or "," in word), default=0)
    lead_in = " ".join(words[start:]).lstrip()
    return lead_in + name.text if lead_in.isprintable() else name.text
