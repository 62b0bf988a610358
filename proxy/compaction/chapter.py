"""Choose what stands in for a stretch of turns. One packer is offered everything, in this order:

1. What is never left out: the open request and pins. For money, also all gathered material that no summary
   has read.
2. The instructions in force, and the user's earlier words.
3. The summary, a coarse outline, the state, the documents that the request names, and the latest answers.
4. A line for each recent step, and the files in use.
5. Other files, the rest of the outline, and outputs, the last seen first.

Each rank may fill the checkpoint up to a mark of its `CheckpointBudget`.
"""

import math
import posixpath
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass

from proxy.compaction.excerpts import Excerpt, blocks_of, excerpts_text, offer_blocks, output_excerpt
from proxy.compaction.files import lines_in
from proxy.compaction.outline import Note, Outline
from proxy.compaction.packer import Packer
from proxy.compaction.reading import Reading
from proxy.compaction.words import Instructions, UserWords, pack_instructions, pack_words, tokens_of_words
from proxy.history.actions import Action
from proxy.history.facts import Facts, TodoState, facts_of_actions, latest_branch, latest_folder
from proxy.history.tokens import Count
from proxy.history.turn import turn_text
from proxy.settings import Settings
from proxy.text import clip_tokens, one_line, short_paths

FRAME_TOKENS = 200
"""The introduction and the fences."""
RECENT_STEPS_TOKENS = 800
"""For the lines of the latest steps. They come before the files, since the agent finds its way by them."""
RECENT_ANSWERS = 6
"""These stay whole: "the second one" refers to them."""
PRESUMED_TOKENS = 3000
"""For the client's texts of unknown kind. It holds a mode's rules or a folder's, and not a flood of notes."""
_NOTE_TOKENS = 5  # its turn's number


@dataclass(frozen=True, slots=True)
class CheckpointBudget:
    """How far each rank may fill a checkpoint, the turns that it keeps included."""

    most_tokens: float
    """For ranks 2 and 3."""
    in_use_tokens: float
    """For rank 4."""
    usual_tokens: float
    """For the files and the outline of rank 5."""
    aim_tokens: float
    """For all else."""

    def within(self, tokens: float) -> "CheckpointBudget":
        return CheckpointBudget(*(min(mark, tokens) for mark in astuple(self)))


class Chapter:
    """The choice for one stretch of turns. Call its `offer` methods in the order of the ranks."""

    def __init__(
        self, reading: Reading, folded: range, summary_turns: int, used_tokens: int, count: Count
    ) -> None:
        """A summary has read up to turn `summary_turns`. The turns that stay take `used_tokens`."""
        self._reading, self._folded, self._summary_turns, self._count = reading, folded, summary_turns, count
        turns, actions = reading.turns[folded.start : folded.stop], reading.actions_in(folded)
        self._words = [said for turn in turns for said in turn.user_words]
        self._outline = Outline(turns, actions, {said.turn for said in self._words}, reading.first_detailed)
        self._files = [excerpt for excerpt in reading.files if excerpt.turn >= folded.start]
        self._outputs = [
            excerpt
            for action in reversed(actions)
            if (action.turn >= reading.first_detailed or action.gathers)
            and (excerpt := output_excerpt(action))
        ]
        self._required = [said for said in self._words if said.turn in reading.open_request]
        self._visible: set[str] = set()
        self._outline_is_brief: bool | None = None

        self.least_tokens = FRAME_TOKENS + tokens_of_words(self._required, count)
        """What no checkpoint of these turns could leave out."""
        self._packer = Packer(count, used_tokens + self.least_tokens)
        self.words, self.instructions, self.summary, self.state = UserWords(), Instructions(), "", ""
        self.facts = facts_of_actions(reading.actions_in(range(folded.stop)), are_located=True)

    def offer_gathered(self, up_to_tokens: float = math.inf) -> int:
        """Offer whole the gathered material that no summary has read. Returns the tokens that it took."""
        before_tokens = self._packer.used_tokens
        notes = self._outline.notes("steps", "report")
        self._offer(
            (note for note in notes if note.gathers and note.turn > self._summary_turns),
            up_to_tokens,
            whole=True,
        )
        unread = [
            excerpt for excerpt in self._outputs if excerpt.is_gathered and excerpt.turn > self._summary_turns
        ]
        offer_blocks(self._packer, blocks_of(unread), set(), up_to_tokens)
        return self._packer.used_tokens - before_tokens

    def offer_lasting(
        self, wanted: Instructions, tokens: float, budget: CheckpointBudget, settings: Settings
    ) -> None:
        """Offer the instructions and the user's words. Where `tokens` do not hold both, each gets half."""
        packer, count = self._packer, self._count
        up_to_tokens = min(budget.most_tokens, packer.used_tokens + tokens)
        words_tokens = tokens_of_words(self._words, count) - tokens_of_words(self._required, count)
        reserved_tokens = min(words_tokens, (up_to_tokens - packer.used_tokens) / 2)
        presumed_tokens = min(PRESUMED_TOKENS, budget.most_tokens / 4)
        self.instructions = pack_instructions(
            packer, wanted, up_to_tokens - reserved_tokens, presumed_tokens, count
        )
        self.words = pack_words(
            packer, self._words, self._reading.open_request, up_to_tokens, count, settings
        )
        self.least_tokens += sum(map(count, self.words.pins))

    def offer_summary(self, summary: str, budget: CheckpointBudget) -> None:
        room_tokens = int(min(2**31, budget.most_tokens - self._packer.used_tokens))
        if summary and room_tokens >= min(self._count(summary), FRAME_TOKENS // 2):
            self.summary = clip_tokens(summary, room_tokens, self._count)
            self._packer.offer("summary", self.summary, math.inf)

    def offer_work(self, earlier_texts: Iterable[str], budget: CheckpointBudget) -> None:
        """Offer what the agent said, read and did, unless `earlier_texts` or the kept turns show it."""
        reading, packer, outline, files = self._reading, self._packer, self._outline, self._files
        kept = [turn_text(turn) + turn.user_text for turn in reading.turns[self._folded.stop :]]
        quoted = [
            segment.text
            for segment in (*reading.turns[0].segments, *self.words.shown, *self.instructions.shown)
        ]
        self._visible = visible = lines_in([*earlier_texts, *kept, *quoted])
        if not self._offer_outline(budget, brief=True):
            return
        # The state has no shorter form, so it comes before the names in the outline.
        sections = (
            []
            if reading.is_dialogue
            else state_sections(reading.actions_in(range(self._folded.stop)), self.facts)
        )
        self.state = "\n\n".join(text for text in sections if packer.offer(text, text, budget.most_tokens))
        self._offer_outline(budget, brief=False)
        if reading.is_dialogue:
            unread = [note for note in outline.notes("answer") if note.turn > self._summary_turns]
            self._offer(unread, budget.usual_tokens, whole=True)
            return
        offer_blocks(packer, blocks_of(reading.named_documents(files)), visible, budget.most_tokens)
        self._offer(outline.notes("answer")[:RECENT_ANSWERS], budget.most_tokens, whole=True)
        self._offer(outline.notes("report")[:RECENT_ANSWERS], budget.usual_tokens)

        steps_tokens = min(RECENT_STEPS_TOKENS, (budget.most_tokens - packer.used_tokens) / 4)
        self._offer(outline.notes("steps", "answer", "report"), packer.used_tokens + steps_tokens)
        files = [excerpt for excerpt in files if excerpt.turn >= reading.first_detailed]
        offer_blocks(packer, reading.in_use(files), visible, budget.in_use_tokens)

        self._offer([note for note in outline.notes("steps") if note.gathers], budget.usual_tokens)
        self.offer_gathered(budget.usual_tokens)
        offer_blocks(packer, blocks_of(files), visible, budget.usual_tokens)
        self._offer(outline.notes("steps", "answer", "report", "remark"), budget.usual_tokens)
        self._offer(outline.notes("steps", "answer", "report"), budget.aim_tokens, whole=True)
        offer_blocks(packer, blocks_of(self._outputs), visible, budget.aim_tokens)

    def _offer_outline(self, budget: CheckpointBudget, *, brief: bool) -> bool:
        lines = "\n".join(text for _, text in self._outline.entries(self._packer, brief=brief))
        if fits := self._packer.offer("runs of steps", lines, budget.most_tokens):
            self._outline_is_brief = brief
        return fits

    def _offer(self, notes: Iterable[Note], up_to_tokens: float, *, whole: bool = False) -> None:
        """Offer notes, the newest first. Short ones stop at the first misfit, so as to leave no holes."""
        for note in notes:
            if whole:
                self._packer.offer(note, note.whole, up_to_tokens, _NOTE_TOKENS)
            elif note not in self._packer and not self._packer.offer(
                note, note.short, up_to_tokens, _NOTE_TOKENS
            ):
                return

    def outline(self) -> list[tuple[int, str]]:
        is_brief = self._outline_is_brief
        return [] if is_brief is None else self._outline.entries(self._packer, brief=is_brief)

    def excerpts(self) -> str:
        return excerpts_text([*self._files, *self._outputs], self._packer)

    def folded_files(self) -> list[str]:
        """The files of which some known text is not in view."""

        def lacks_some(excerpt: Excerpt) -> bool:
            if excerpt.turn < self._reading.first_detailed and excerpt not in self._packer:
                return True
            return any(block not in self._packer and block.adds_to(self._visible) for block in excerpt.blocks)

        return sorted(excerpt.path for excerpt in self._reading.files if lacks_some(excerpt))


def state_sections(actions: Sequence[Action], facts: Facts) -> list[str]:
    """The sections, the most needed first. Each is whole: a list that has been cut would mislead."""
    places = {"Folder": latest_folder(actions), "Branch": latest_branch(actions)}
    where = [f"{what}: {one_line(name, 500)} (turn {turn})" for what, (name, turn) in places.items() if name]
    todos = {
        f"- [{todo.state.value}] {f'#{todo.id} ' if todo.id else ''}{todo.text}": todo.state
        for todo in facts.todos
    }
    open_todos = [line for line, state in todos.items() if state is not TodoState.DONE]
    last_changes = {
        one_line(edit.path, 500): action.turn for action in actions for edit in action.files.edits
    }
    folder = _common_folder(list(last_changes))
    changed = [f"- {path.removeprefix(folder)} (turn {turn})" for path, turn in sorted(last_changes.items())]
    errors = [f"- turn {s.turn}: {s.tool} {short_paths(s.argument)} → {s.outcome}" for s in facts.errors]
    sections = {
        "## Where the work was last done": where,
        "## Open to-dos": open_todos,
        f"## Files changed, in {folder}" if folder else "## Files changed": changed,
        "## Failures that no later step made good": errors,
        "## Finished to-dos": [line for line in todos if open_todos and line not in open_todos],
    }
    return ["\n".join([heading, *lines]) for heading, lines in sections.items() if lines]


def _common_folder(paths: Sequence[str]) -> str:
    """The folder that holds all the paths, if there are several."""
    folder = posixpath.dirname(posixpath.commonprefix(list(paths)))
    return f"{folder}/" if len(paths) > 1 and folder.strip("/") else ""
