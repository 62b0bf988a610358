"""A digest while it is written: its sections so far, and the room that is left."""

from dataclasses import dataclass, field

from proxy.compaction.fold.digest import tuning
from proxy.compaction.fold.digest.outline import Entry
from proxy.text.lines import GAP, rough_tokens

STATE = ""  # it brings its own headings
PASSAGES = "## Sentences that may bear on the request"
IDS = "## Ids"
NAMES = "## Other names that the assistant or the user wrote"
SIGNATURES = "## Other definitions in those files, first lines only"
EXCERPTS = f"## Files as last known, and outputs; no line numbers, and {GAP} marks a gap"
HEADING_TOKENS = 12
_ORDER = (STATE, PASSAGES, IDS, NAMES, SIGNATURES, EXCERPTS)


@dataclass(slots=True)
class Page:
    """One draft of a digest. Its sizes are estimates."""

    budget_tokens: float
    rest_tokens: float
    """What the latest answers and the working files leave for all else."""
    outline: list[Entry] = field(default_factory=list)
    _sections: dict[str, str] = field(default_factory=dict)

    def share(self, of_rest: float, of_small_budget: float = 0) -> float:
        """A part's share of the rest, or more where that would be too little to say anything."""
        return max(of_rest * self.rest_tokens, min(of_small_budget * self.budget_tokens, tuning.FIRST_TOKENS))

    def room(self, of_rest: float, of_small_budget: float = 0) -> float:
        """As much of that share as is still free."""
        return min(self.spare_tokens(), self.share(of_rest, of_small_budget))

    def spare_tokens(self) -> float:
        used = sum(rough_tokens(text) + 1 for text in self._texts()) + HEADING_TOKENS * len(self._sections)
        return self.budget_tokens - used

    def tokens_of(self, heading: str) -> float:
        return rough_tokens(self._sections.get(heading, ""))

    def put(self, heading: str, text: str) -> None:
        """Set a section. An empty one is left out."""
        self._sections.pop(heading, None)
        if text:
            self._sections[heading] = text

    def text(self) -> str:
        """All that it shows so far, in no particular order."""
        return "\n".join(self._texts())

    def details(self) -> str:
        """The sections as the model reads them."""
        present = [heading for heading in _ORDER if heading in self._sections]
        return "\n\n".join(f"{heading}\n{self._sections[heading]}".lstrip() for heading in present)

    def _texts(self) -> list[str]:
        return [*(text for _, text in self.outline), *self._sections.values()]
