"""A history, read once for all that a checkpoint may need of it."""

import re
from collections.abc import Sequence
from functools import cached_property

from proxy.compaction.excerpts import Block, Excerpt, blocks_of, file_excerpt
from proxy.compaction.files import known_files
from proxy.compaction.words import open_request
from proxy.history.actions import Action
from proxy.history.facts import located
from proxy.history.history import History
from proxy.text import head_and_tail

READ_TURNS, WRITTEN_TURNS = 40, 100
"""How long a text stays in use: after it was read, and after the last step on a file that was written."""
TOPIC_TURNS = 10
"""The turns whose words show what the agent is about to work on."""
DETAILED_TURNS = 400
"""Earlier steps and files are only named, so that a fold takes little longer as a history grows."""
_MOST_TURNS = 2000
"""Still earlier steps are only counted."""
IDENTIFIER = re.compile(r"\b(?=\w*?(?:[a-z][A-Z]|[a-zA-Z]_[a-zA-Z]))\w+")
_DOCUMENT = re.compile(r"(?i)\.(?:md|mdx|markdown|txt|rst|adoc|org|pdf)$")


class Reading:
    """A history's turns, what the agent did in them, and the files that it knows."""

    def __init__(self, history: History) -> None:
        self.turns = history.turns()
        self.actions = located([action for turn in self.turns[-_MOST_TURNS:] for action in turn.actions])
        self.is_dialogue = not any(turn.all_steps for turn in self.turns)
        self.open_request = open_request(self.turns)

    def actions_in(self, turns: range) -> list[Action]:
        return [action for action in self.actions if action.turn in turns]

    @property
    def first_detailed(self) -> int:
        """The number of the first turn whose steps and files can be quoted."""
        return max(0, len(self.turns) - DETAILED_TURNS)

    @cached_property
    def files(self) -> list[Excerpt]:
        """The known files, the last seen first."""
        files = [file_excerpt(path, known) for path, known in known_files(self.actions).items()]
        return sorted(files, key=lambda excerpt: -excerpt.turn)

    def named_documents(self, files: Sequence[Excerpt]) -> list[Excerpt]:
        """The documents that the task or the last two messages name. A model cannot see that it lacks one."""
        numbers = {*self.open_request, *[turn.number for turn in self.turns if turn.user_words][-2:]}
        request = "\n".join(self.turns[number].user_text for number in numbers)
        return [
            excerpt
            for excerpt in files
            if _DOCUMENT.search(excerpt.path) and excerpt.path.rpartition("/")[2] in request
        ]

    def in_use(self, excerpts: Sequence[Excerpt]) -> list[Block]:
        """What the agent has lately written, and what it has read for the request that it is working on.

        An edit must quote a file exactly. Agents edit their own lines again, and read anew for a new request.
        What has the identifiers of the request and of the last turns comes first, and then the last seen.
        """
        now = len(self.turns)
        requests = (turn.number for turn in self.turns if turn.user_words and not turn.steps)
        read_from = max([now - READ_TURNS, *requests])
        blocks = [
            block
            for block in blocks_of(excerpts)
            if block.turn >= read_from or (block.is_written and block.excerpt.turn >= now - WRITTEN_TURNS)
        ]
        texts = [self.turns[number].user_text for number in self.open_request]
        texts += [turn.prose for turn in self.turns[-TOPIC_TURNS:]]
        texts += [action.call.text for action in self.actions_in(range(now - TOPIC_TURNS, now))]
        named = set(IDENTIFIER.findall(head_and_tail("\n".join(texts))))

        def density(block: Block) -> float:
            text = "\n".join(block.lines)
            return len(named.intersection(IDENTIFIER.findall(text))) / (len(text) + 1)

        return sorted(blocks, key=density, reverse=True)
