"""Fold a history into a checkpoint: how large it may be, and which turns stay. Sizes are in Pleat's count.

At a limit, a checkpoint is a summary and the last N turns, and it uses its room. For money it is as small as
the work in hand allows, since every token that it keeps is paid for on every call.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Literal

from proxy.compaction.chapter import FRAME_TOKENS, PRESUMED_TOKENS, Chapter, CheckpointBudget
from proxy.compaction.reading import Reading
from proxy.compaction.records import Method
from proxy.compaction.render import Contents, Rendered, render
from proxy.compaction.view import Kept, Piece, View, tokens_of
from proxy.compaction.words import instructions_after, tokens_of_words
from proxy.history.facts import Facts
from proxy.history.message import Role
from proxy.history.tokens import Count
from proxy.history.turn import Turn
from proxy.settings import Settings
from proxy.text import without_sections

MOST_SHARE = 0.8
"""Of the room under a limit, for what the work cannot do without. The rest is for the history to grow."""
USUAL_SHARE = 0.5
"""Of that room, for all else, and under a threshold for the files in use too. A fuller checkpoint would
need to be written anew too often."""
LASTING_SHARES = (0.9, 0.33)
"""Of the most. The user's words and instructions stay whole up to the first. Beyond it they are cut back to
the second, or every few calls would compact again."""
MONEY_KEEP_SHARE = 0.05
"""In place of an unset `keep_share`, where no limit presses. What is in use stays in any case."""
LEAST_TOKENS = 1000
"""A smaller checkpoint holds little of use."""
PAYING_TURNS_TOKENS = 1000
"""For money, the last turns stay as far as they fit in this. They are the likeliest to be looked at again."""

LEAST_CAP_TOKENS = 40
"""The shortest that a text is clipped to. The mark of the clipping takes about 16 of these."""

Capped = Callable[[int], Contents]


@dataclass(frozen=True, slots=True)
class Summary:
    """A model's summary of a history up to a position."""

    text: str = ""
    end: int = 0
    id: str = ""
    """Of the record that holds it, unless the current checkpoint does."""
    unseen_tokens: int = 0
    """In shadow mode, where none is bought, the room that it would take."""


@dataclass(frozen=True, slots=True)
class Goal:
    """What a checkpoint is for, and what it must fit."""

    purpose: Literal["limit", "money", "repair"]
    """A repair is for a provider that refused something that was kept as sent, so it keeps nothing so."""
    limit_tokens: int | None = None
    """To be met by leaving things out, but never by clipping."""
    clip_tokens: int | None = None
    """To be met even by clipping."""
    is_threshold: bool = False
    """The limit is the user's. It is there to save money, which the window is not."""
    adds_chapter: bool = False
    """The current checkpoint's chapters stay as they are, and so stay cached."""
    settled_end: int | None = None
    """The client changes what comes after this position, so a checkpoint that covered it would be lost."""


@dataclass(frozen=True, slots=True)
class Folded:
    """A checkpoint that has no record yet."""

    contents: Contents
    rendered: Rendered
    method: Method
    tokens: int
    """Of the whole prompt that it gives."""
    least_tokens: int
    """What it holds beyond the opening that no checkpoint could leave out."""
    gathered_tokens: int
    """What it holds only because no summary has read it."""
    lacks_summary: bool
    """It folds turns that no summary has read, and has room for one that had."""
    is_whole: bool
    """It has all of the user's words, the instructions and the summary."""
    folded_files: list[str]
    facts: Facts


class Folder:
    """Folds one history under one summary, for any number of goals."""

    def __init__(self, view: View, summary: Summary, settings: Settings, count: Count) -> None:
        self._view, self._history, self._summary = view, view.request.history, summary
        self._settings, self._count = settings, lru_cache(maxsize=None)(count)
        self._reading = Reading(self._history)
        self._turns, self._summary_turns = self._reading.turns, self._history.turns_before(summary.end)

    def fold(self, goal: Goal) -> Folded:
        """The fullest checkpoint that meets the goal, or else the nearest to that."""
        limits = [limit for limit in (goal.limit_tokens, goal.clip_tokens) if limit is not None]
        folded = self._packed(goal, budget := self._budget(goal))
        if not limits or folded.tokens <= limits[0]:
            return folded
        bare = replace(self._packed(goal, budget.within(0)), method="window", is_whole=False)
        limit = next((limit for limit in limits if bare.tokens <= limit), None)
        if limit is None and goal.clip_tokens:
            return self._clipped(goal, bare, goal.clip_tokens)
        if limit != goal.limit_tokens:
            # A threshold that only clipping could meet is let go. The newest turn will be folded soon enough.
            budget = self._budget(goal, with_newest=False)
        room_tokens = math.inf if limit is None else limit - bare.tokens
        for share in (MOST_SHARE, USUAL_SHARE):
            folded = self._packed(goal, budget.within(bare.least_tokens + share * room_tokens))
            if limit is None or folded.tokens <= limit:
                return folded
        return bare

    @property
    def can_add_chapter(self) -> bool:
        """Whether the current checkpoint has chapters, and nothing that they call in force has ended."""
        if not self._view.layout.chapters:
            return False
        then, now = (
            instructions_after(self._turns[:end], self._count) for end in (self._first_unfolded, None)
        )
        holding = {segment.text for segment in now.shown}
        return then.ended == now.ended and all(
            segment.text in holding or segment.presumed for segment in then.shown
        )

    @property
    def _first_unfolded(self) -> int:
        return self._history.turns_before(self._view.folded_end) + 1

    def _budget(self, goal: Goal, *, with_newest: bool = True) -> CheckpointBudget:
        view = self._view
        newest_tokens, staying_tokens = self._newest_tokens, view.request.standing_tokens
        if goal.adds_chapter:
            staying_tokens = tokens_of(view.request, view.layout.chapters)
        room_tokens = math.inf if goal.limit_tokens is None else goal.limit_tokens - staying_tokens
        room_tokens -= newest_tokens if with_newest else 0
        most_tokens, usual_tokens = MOST_SHARE * room_tokens, USUAL_SHARE * room_tokens
        if goal.purpose == "repair":  # it is about validity, not size
            return CheckpointBudget(most_tokens, most_tokens, most_tokens, most_tokens)
        removable_tokens = view.tokens() - staying_tokens - newest_tokens
        is_frugal = goal.purpose == "money" and "keep_share" not in self._settings.model_fields_set
        share = MONEY_KEEP_SHARE if is_frugal else self._settings.keep_share
        aim_tokens = min(usual_tokens, max(LEAST_TOKENS, share * removable_tokens) + self._reread_tokens)
        is_pressed = goal.purpose == "limit" and removable_tokens > most_tokens
        in_use_tokens = usual_tokens if goal.is_threshold else most_tokens
        return CheckpointBudget(
            most_tokens, in_use_tokens, usual_tokens if is_pressed else aim_tokens, aim_tokens
        )

    @property
    def _newest_tokens(self) -> int:
        history, newest = self._history, self._turns[-1]
        is_signed = any(message.signed for message in newest.messages)
        return self._tokens_kept(newest) if is_signed else history.tokens(history.newest_start)

    def _tokens_kept(self, turn: Turn) -> int:
        """What a turn takes if it is kept. One that is rewritten loses its hidden reasoning."""
        is_flattened = turn.all_steps and self._settings.flatten_tool_calls != "none"
        is_rewritten = is_flattened or any(message.signed for message in turn.messages)
        hidden_tokens = self._history.hidden_tokens(turn.start, turn.end) if is_rewritten else 0
        return self._history.tokens(turn.start, turn.end) - hidden_tokens

    @cached_property
    def _reread_tokens(self) -> int:
        """What the agent has read again of the files that were folded. The next checkpoint grows by that."""
        folded, since = (
            set(self._view.layout.folded_files),
            self._history.turns_before(self._view.made_at) + 1,
        )
        actions = self._reading.actions_in(range(since, len(self._turns)))
        rereads = {action.files.printed: action for action in actions if action.files.printed in folded}
        return sum(self._count(action.outcome.output) for action in rereads.values())

    def _packed(self, goal: Goal, budget: CheckpointBudget) -> Folded:
        """Choose a checkpoint's contents within a budget, and write it."""
        turns, history, summary, for_money = (
            self._turns,
            self._history,
            self._summary,
            goal.purpose == "money",
        )
        earlier: list[Piece] = self._view.layout.chapters if goal.adds_chapter else []
        first = self._first_unfolded if earlier else 1
        # Later turns always follow a summary, so its plans would read as current when they are not.
        summary_text = without_sections(summary.text, "Next steps", "Topics")
        summary_text = "" if earlier and summary.end <= self._view.summary_end else summary_text
        summary_tokens = min(
            self._count(summary_text) + summary.unseen_tokens, USUAL_SHARE * budget.most_tokens
        )
        lasting_tokens, lasting_is_whole = self._lasting_tokens(first, budget)
        taken_tokens = FRAME_TOKENS + lasting_tokens + summary_tokens
        folded = range(
            first, self._first_kept(goal, first, budget, taken_tokens, counts_words=not lasting_is_whole)
        )
        untouched = self._untouched(goal, folded.stop)

        kept_tokens = sum(map(self._tokens_kept, turns[folded.stop : -1]))
        chapter = Chapter(
            self._reading, folded, self._summary_turns, kept_tokens + summary.unseen_tokens, self._count
        )
        gathered_tokens = chapter.offer_gathered() if for_money else 0
        wanted = instructions_after(turns[:untouched], self._count)
        wanted = replace(
            wanted,
            shown=[segment for segment in wanted.shown if segment.turn >= first or segment.form == "system"],
        )
        chapter.offer_lasting(
            wanted, math.inf if lasting_is_whole else lasting_tokens, budget, self._settings
        )
        chapter.offer_summary(summary_text, budget)
        chapter.offer_work(self._view.texts(earlier), budget)

        unread = range(self._summary_turns + 1, folded.stop) if goal.purpose == "limit" else range(0)
        contents = Contents(
            folded,
            untouched,
            chapter.words,
            chapter.instructions,
            chapter.summary,
            self._summary_turns,
            unread,
            chapter.outline(),
            chapter.excerpts(),
            chapter.state,
            earlier,
            lasts=for_money,
            plain=goal.purpose == "repair",
        )
        if for_money and self._reading.is_dialogue:
            asked_from = turns[max(first, len(turns) - 1 - self._settings.keep_turns) - 1].end
            gathered_tokens = history.tokens(turns[folded.stop - 1].end, asked_from)
        method: Method = "summary" if summary.end and not unread else "digest"
        if chapter.summary != summary_text:
            method = "window"
        lacks_rules = any(not segment.presumed for segment in chapter.instructions.named)
        rendered, tokens = self._rendered(contents)
        return Folded(
            contents,
            rendered,
            "repair" if contents.plain else method,
            tokens,
            chapter.least_tokens,
            gathered_tokens,
            bool(unread) and budget.most_tokens > chapter.least_tokens + FRAME_TOKENS // 2,
            method != "window" and chapter.words.is_whole and not lacks_rules,
            chapter.folded_files(),
            chapter.facts,
        )

    def _lasting_tokens(self, first: int, budget: CheckpointBudget) -> tuple[float, bool]:
        """What the user's words and the instructions get, and whether that is all that they want."""
        words = [said for turn in self._turns[first:-1] for said in turn.user_words]
        rules = [rule for rule in instructions_after(self._turns, self._count).shown if rule.turn >= first]
        tokens = tokens_of_words(
            [*words, *(segment for segment in rules if not segment.presumed)], self._count
        )
        tokens += sum(media.tokens for said in words for media in said.media if media.is_document)
        whole_share, cut_share = LASTING_SHARES
        if tokens > whole_share * budget.most_tokens:
            return cut_share * budget.most_tokens, False
        presumed_tokens = tokens_of_words([segment for segment in rules if segment.presumed], self._count)
        return tokens + min(presumed_tokens, PRESUMED_TOKENS, budget.most_tokens / 4), True

    def _first_kept(
        self, goal: Goal, first: int, budget: CheckpointBudget, taken_tokens: float, *, counts_words: bool
    ) -> int:
        """The first turn that stays in full. `taken_tokens` are spoken for already."""
        newest = len(self._turns) - 1
        number = max(first, newest - (self._unsettled_turns(goal) if budget.most_tokens > 0 else 0))
        for turn in reversed(self._turns[first:number]):
            taken_tokens += self._tokens_kept(turn)
            taken_tokens -= 0 if counts_words else tokens_of_words(turn.user_words, self._count)
            if taken_tokens > self._tokens_to_keep(turn, goal, budget):
                break
            number = turn.number
        return number

    def _tokens_to_keep(self, turn: Turn, goal: Goal, budget: CheckpointBudget) -> float:
        """How full a checkpoint may become for the sake of keeping this turn, and all after it, in full."""
        settings, is_dialogue = self._settings, self._reading.is_dialogue
        is_among_last = len(self._turns) - 1 - turn.number <= settings.keep_turns
        is_unread = turn.number > self._summary_turns
        if goal.purpose != "money":
            if is_among_last:
                return budget.most_tokens
            stays = goal.purpose == "repair" or is_dialogue or (is_unread and self._summary_turns)
            return budget.usual_tokens if stays else -math.inf
        if is_dialogue:  # nothing of it can be looked up again
            return math.inf if is_unread or is_among_last else -math.inf
        pays = self._history.tokens(turn.start, self._history.newest_start) <= PAYING_TURNS_TOKENS
        return (
            budget.most_tokens
            if is_among_last and (pays or "keep_turns" in settings.model_fields_set)
            else -math.inf
        )

    def _unsettled_turns(self, goal: Goal) -> int:
        """How many turns before the newest the client is still changing. They are treated like the newest."""
        return (
            len(self._turns) - 1 - self._history.turns_before(goal.settled_end + 1) if goal.settled_end else 0
        )

    def _untouched(self, goal: Goal, first_kept: int) -> int:
        """The number of the turn from which on everything is forwarded as the client sent it."""
        turns, flatten, unsettled = (
            self._turns,
            self._settings.flatten_tool_calls,
            self._unsettled_turns(goal),
        )

        def can_stay(turn: Turn) -> bool:
            # Signed thinking is bound to the prompt that produced it, and a compaction changes that prompt.
            if goal.purpose == "repair" or any(message.signed for message in turn.messages):
                return False
            if self._history.late_positions(turn.start, turn.end):  # the call may be folded
                return False
            if not turn.all_steps or flatten == "none":
                return True
            is_unfinished = turn.messages[-1].role is Role.ASSISTANT
            is_newest = turn.number >= len(turns) - 1 - unsettled
            return is_newest and (flatten == "completed" or is_unfinished or unsettled > 0)

        number = len(turns)
        while number > first_kept and can_stay(turns[number - 1]):
            number -= 1
        return number

    def _rendered(self, contents: Contents) -> tuple[Rendered, int]:
        """The checkpoint's messages, and the size of the prompt that they give."""
        request, shift = self._view.request, self._history.leading
        rendered = render(request, self._turns, contents, self._count)
        rest = Kept(rendered.end - shift, len(self._history) - shift)
        return rendered, tokens_of(request, [*rendered.pieces, rest]) + self._summary.unseen_tokens

    def _clipped(self, goal: Goal, bare: Folded, clip_tokens: int) -> Folded:
        """A fold with long texts clipped, with room left for a small chapter and for the next turn."""
        fixed_tokens = self._view.request.fixed_tokens
        limit_tokens = max(
            min(clip_tokens, goal.limit_tokens or clip_tokens), (clip_tokens + fixed_tokens) // 2
        )
        room_tokens = (limit_tokens - fixed_tokens) * 9 // 10
        small_tokens = (1 - MOST_SHARE) * room_tokens
        roomy = self._packed(goal, self._budget(goal, with_newest=False).within(small_tokens))
        aim_tokens, newest = fixed_tokens + room_tokens, self._turns[-1]
        contents = clipped(
            roomy.contents, bare.contents, newest, aim_tokens, clip_tokens, lambda c: self._rendered(c)[1]
        )
        rendered, tokens = self._rendered(contents)
        folded = roomy if contents.summary or contents.outline else bare
        return replace(folded, contents=contents, rendered=rendered, tokens=tokens, method="clip")


def clipped(
    roomy: Contents,
    bare: Contents,
    newest: Turn,
    aim_tokens: int,
    clip_tokens: int,
    size: Callable[[Contents], int],
) -> Contents:
    """The mildest clipping that fits, with the loosest cap. `roomy` must leave room for the next turn."""
    for with_cap, most_tokens in _ways(roomy, bare, newest, aim_tokens, clip_tokens):
        low, high = LEAST_CAP_TOKENS, most_tokens
        if size(with_cap(low)) <= most_tokens:
            while high - low > most_tokens // 100 + 1:
                cap = (low + high) // 2
                low, high = (cap, high) if size(with_cap(cap)) <= most_tokens else (low, cap)
            break
    return with_cap(low)


def _ways(
    roomy: Contents, bare: Contents, newest: Turn, aim_tokens: int, clip_tokens: int
) -> Iterator[tuple[Capped, int]]:
    """Ways to clip to a cap, each with the size that it must meet. The user's words are touched last."""
    plain = replace(bare, untouched=newest.number + 1, plain=True, with_media=False)
    yield lambda cap: replace(roomy, output_cap_tokens=cap), aim_tokens
    yield lambda cap: replace(bare, output_cap_tokens=cap), clip_tokens
    if any(message.media for message in newest.messages if message.role is not Role.USER or message.results):
        yield lambda cap: replace(plain, output_cap_tokens=cap), clip_tokens
    yield lambda cap: replace(roomy, output_cap_tokens=cap, words_cap_tokens=cap), aim_tokens
    yield lambda cap: replace(plain, output_cap_tokens=cap, words_cap_tokens=cap), clip_tokens
    yield (
        lambda cap: replace(plain, output_cap_tokens=cap, words_cap_tokens=cap, message_cap_tokens=cap),
        aim_tokens,
    )
