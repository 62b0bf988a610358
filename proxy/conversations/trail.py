"""The keys by which a history is tied to earlier calls, even once the client has changed its start or end."""

import re
from functools import cache, cached_property

from proxy.agents import Sessions
from proxy.hashing import encoded, short_hash
from proxy.history.entry import describe
from proxy.history.message import Message, Role
from proxy.history.turn import Turn
from proxy.wire.request import Request

ID_CHARS = 16
_LOOKED_BACK_REPLIES = 5
_LOOKED_BACK_TURNS = 16
_KEY_CHARS = 24


class HistoryKeys:
    """One history's keys. All but `task` differ from one audience to the next.

    Reply N opens turn N, and the reply that is being asked for is `turns + 1`.
    """

    def __init__(self, request: Request, caller: str) -> None:
        self.request, self.sender, self.caller = request, request.sender, caller
        self.history = history = request.history
        last = history.entries[-1]
        is_prefilled = bool(history.turn_starts) and last.role is Role.ASSISTANT and not last.call_ids
        self.turns = len(history.turn_starts) - 1 if is_prefilled else len(history.turn_starts)
        self.root = history.root
        opening = history.entries[: history.opening_end]
        self.task = _key(*[e.fingerprint for e in opening if e.role is Role.USER])[:ID_CHARS]
        """Shared by every run that the user began with the same words, whatever the caller or model."""
        self.thread = f"subagent {self.task[:8]}" if self.sender.thread == "subagent" else self.sender.thread
        """A sub-agent without an id is told from the others by its task."""
        self.replies = self._latest_replies() if self.turns else []
        """The numbers of the last few replies that a model wrote, latest first."""

    @cached_property
    def audience(self) -> str:
        """A keyed hash of the history's audience. Empty if it has none."""
        return self.history.audience_key(0)[:ID_CHARS] if self.history.audience else ""

    @cached_property
    def system(self) -> str:
        """A hash of the system text without its digits, which a clock changes."""
        return _key(self.history.index.seed, encoded(re.sub(r"\d+", "", self.request.system_text())))

    def _latest_replies(self) -> list[int]:
        stock, examples_end = _fingerprints(self.sender.sessions)
        if not stock:
            return list(range(self.turns, 0, -1)[:_LOOKED_BACK_REPLIES])
        real = []
        for reply in range(self.turns, 0, -1)[:_LOOKED_BACK_TURNS]:
            if self.history.last_input(self._start(reply)) == examples_end:
                break
            if self.history.last_reply(self.history.turn_end(reply)) not in stock:
                real.append(reply)
        return real[:_LOOKED_BACK_REPLIES]

    @cached_property
    def exchanges(self) -> list[str]:
        """For each of `replies`, a hash of it and of the message that it answered, whatever came before."""
        return [self.exchange(reply) for reply in self.replies]

    def exchange(self, reply: int) -> str:
        return self.history.exchange(reply).hex()[:_KEY_CHARS]

    def whole_exchange(self, reply: int) -> str:
        """Like `exchange`, but of all that came before too. It is for replies that may be mere examples."""
        return _key(self.prompt(reply).encode(), self.exchange(reply).encode())

    @cached_property
    def earlier_wholes(self) -> list[str]:
        return [self.whole_exchange(reply) for reply in self.replies[1:]]

    def question(self, reply: int) -> str:
        """A hash of what a reply answers. A known agent may rewrite all of that but the user's own words."""
        start, sent_by = self._start(reply), encoded(self.caller) + self.history.audience
        if self.sender.agent and (words := self.words_before(reply)):
            return _key(sent_by, encoded(words))
        return _key(sent_by, self.history.last_reply(start), self.history.last_input(start))

    def words_before(self, reply: int) -> str:
        return typed_words(self.history.turns(reply - 1, reply)[0], self.sender.sessions)

    def prompt(self, reply: int) -> str:
        """A hash of all that came before a reply."""
        return self.history.audience_key(self._start(reply))

    def run(self, reply: int) -> str:
        """A hash of all up to the answer to a reply. That of the first reply is the root."""
        return self.root if reply == 1 else self.history.audience_key(self.history.turn_end(reply))

    def _start(self, reply: int) -> int:
        return self.history.turn_end(reply - 1)


def typed_words(turn: Turn, sessions: Sessions) -> str:
    """What the user typed in a turn, without the agent's template."""
    return sessions.narrowed("\n".join(said.text for said in turn.user_words if said.text))


def _key(*parts: bytes) -> str:
    return short_hash(b"".join(parts)).hex()[:_KEY_CHARS]


@cache
def _fingerprints(sessions: Sessions) -> tuple[frozenset[bytes], bytes]:
    """Of an agent's stock replies, and of the message that ends its examples."""
    stock = [describe(Message(Role.ASSISTANT, (text,))).fingerprint for text in sessions.stock_replies]
    return frozenset(stock), describe(Message(Role.USER, (sessions.examples_end,))).fingerprint
