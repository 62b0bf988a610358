"""What an earlier digest still knows of results that the client has since cleared."""

from collections.abc import Sequence

from proxy.activity.actions import Action
from proxy.activity.facts import StepFact
from proxy.activity.outcomes import CLEARED
from proxy.compaction.fold.digest import layout
from proxy.compaction.fold.digest.sources import Kind, Source
from proxy.compaction.fold.digest.stored import facts_in_digest, sections_of
from proxy.text.lines import ends


class Carried:
    def __init__(self, earlier: str, actions: Sequence[Action]) -> None:
        self._cleared = [action for action in actions if action.outcome.gist == CLEARED]
        self._earlier = earlier if self._cleared else ""

    def restore_outcomes(self) -> None:
        facts = facts_in_digest(self._earlier)
        listed: dict[tuple[int, str], list[StepFact]] = {}
        for step in [*facts.steps, *facts.errors]:
            listed.setdefault((step.turn, step.tool), []).append(step)
        for action in self._cleared:
            for step in listed.get((action.turn, action.call.tool), []):
                # The listed argument may have been shortened at its end and in its paths.
                pieces = step.argument.split("…")
                argument = " ".join(action.argument[:2000].split())
                if all(piece in argument for piece in pieces):
                    action.outcome.gist, action.outcome.failed = step.outcome, step.failed
                    if step.failed and not action.call.command:
                        action.files.edits.clear()

    def among(self, sources: list[Source]) -> list[Source]:
        """The sources, with the earlier names and excerpts at the turns that they came from."""
        if not self._earlier:
            return sources
        sections = sections_of(self._earlier)
        first_turn = self._cleared[0].turn
        paths = {action.files.printed for action in self._cleared}
        carried = []
        for line in sections[layout.NAMES]:
            origin, _, names = line.removeprefix("- ").partition(": ")
            carried.append(Source(first_turn, Kind.CARRIED, origin, ends(names)))
        outputs = {action.turn for action in self._cleared}
        for origin, turn, text in layout.read_excerpts("\n".join(sections[layout.EXCERPTS])):
            if origin.startswith(layout.OUTPUT_OF) and turn in outputs:
                carried.append(Source(turn, Kind.OUTPUT, origin.removeprefix(layout.OUTPUT_OF), ends(text)))
            elif any(path and origin.endswith(path.removeprefix("./")) for path in paths):
                carried.append(Source(turn, Kind.READ, origin, ends(text)))
        for step in facts_in_digest(self._earlier).steps:
            if step.turn in outputs:
                carried.append(Source(step.turn, Kind.LISTED, step.tool, step.outcome))
        return sorted([*sources, *carried], key=lambda source: source.turn)
