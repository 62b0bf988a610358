"""What the previous digest still knows of results that the client has since cleared."""

from collections.abc import Sequence

from proxy.activity import CLEARED, Action, StepFact
from proxy.compaction.fold.digest.fragments import Fragment, Kind
from proxy.store.records import DigestItems
from proxy.text.lines import head_and_tail


class ClearedResults:
    """The actions whose results were cleared, beside the previous digest's items."""

    def __init__(self, earlier: DigestItems, actions: Sequence[Action]) -> None:
        self._earlier = earlier
        self._actions = [action for action in actions if action.outcome.gist == CLEARED]

    def restore_outcomes(self) -> None:
        """Give each action the outcome that the previous digest listed for it."""
        facts = self._earlier.facts
        listed: dict[tuple[int, str], list[StepFact]] = {}
        for step in [*facts.steps, *facts.errors]:
            listed.setdefault((step.turn, step.tool), []).append(step)
        for action in self._actions:
            for step in listed.get((action.turn, action.call.tool), []):
                # The listed argument may have been shortened at its end and in its paths.
                pieces = step.argument.split("…")
                argument = " ".join(action.argument[:2000].split())
                if all(piece in argument for piece in pieces):
                    action.outcome.gist, action.outcome.failed = step.outcome, step.failed
                    if step.failed and not action.call.command:
                        action.files.edits.clear()

    def fragments(self) -> list[Fragment]:
        """The previous names, and the excerpts and outcomes of cleared results, each with its turn."""
        if not self._actions:
            return []
        turns = {action.turn for action in self._actions}
        paths = {action.files.printed for action in self._actions}
        found = [
            Fragment(min(turns), Kind.EARLIER_NAMES, group.origin, head_and_tail(group.names))
            for group in self._earlier.names
        ]
        for excerpt in self._earlier.excerpts:
            text = head_and_tail(excerpt.text)
            if excerpt.output_of and excerpt.turn in turns:
                found.append(Fragment(excerpt.turn, Kind.OUTPUT, excerpt.output_of, text))
            elif any(path and excerpt.origin.endswith(path.removeprefix("./")) for path in paths):
                found.append(Fragment(excerpt.turn, Kind.READ, excerpt.origin, text))
        steps = [step for step in self._earlier.facts.steps if step.turn in turns]
        return found + [Fragment(step.turn, Kind.LISTED, step.tool, step.outcome) for step in steps]
