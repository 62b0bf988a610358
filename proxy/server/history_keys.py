"""What ties a history to earlier calls even once its client has changed it, and what describes it."""

import re
from collections.abc import Iterable, Mapping
from functools import cache, cached_property

from proxy.agents import Sessions, agent_by_headers
from proxy.agents.general import SESSION_HEADERS
from proxy.hashing import encoded, short_hash
from proxy.history.entry import describe
from proxy.history.message import Message, Role
from proxy.history.turn import Turn
from proxy.text import end_user_label, label
from proxy.wire.request import Request

ID_CHARS = 16
_END_USER = "x-pleat-end-user"
_LOOKED_BACK_REPLIES = 5
_LOOKED_BACK_TURNS = 16
_KEY_CHARS = 24

_RUN_TAG = re.compile(r"run-\d{4}-\d{4}-[0-9a-f]{6}")
# Claude Code's `metadata.user_id`: a JSON object with `session_id`, or text that ends in `_session_ID`.
_SESSION_IN_FIELD = re.compile(r',?\s?"\w{0,20}session_id": ?"[^"]{0,80}"|_session_[0-9a-f-]{36}$')

_TITLE_CHARS = 100
_TITLE_WORDS = _TITLE_CHARS // 2 + 1
_READ_CHARS = 1000
_READ_TURNS = 12  # examples and files can come before the first request
_KEY = re.compile(r"\b(?:(?:sk|pk|rk|gh[opsu]|github_pat|xox[abp]|hf|gsk|xai)[-_]|AIza|AKIA|eyJ)[\w.-]{16,}")
_LEAST_KEY_CHARS = 19


class HistoryKeys:
    """One history's keys. All but `task` differ from one audience to the next.

    Reply N opens turn N, and the reply that is being asked for is `turns + 1`.
    """

    def __init__(self, request: Request, caller: str, named_project: str = "") -> None:
        self.request, self.sender, self.caller = request, request.sender, caller
        self._named_project = named_project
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
    def project(self) -> str:
        """The project that a header names, or else the working folder that the agent does."""
        if self._named_project or not (pattern := self.sender.sessions.folder):
            return self._named_project
        history = self.history
        opening = [history.message(at).text for at in range(history.leading, history.opening_end)]
        found = (re.search(pattern, text) for text in (self.request.system_text(), *opening))
        return next((project_label(match["folder"]) for match in found if match), "")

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


def audience_of(request: Request, tag: str, headers: Mapping[str, str], inherited: str = "") -> bytes:
    """The tag and the end user as one value. Empty for a call that has neither."""
    end_users = [_without_session(name, headers) for name in request.wire.end_users(request)]
    named = list(filter(None, [*end_users, headers.get(_END_USER)])) or filter(None, [inherited])
    parts = [chosen_tag(tag), *dict.fromkeys(named)]
    return encoded(repr(parts)) if any(parts) else b""


def end_user_of(in_fields: Iterable[str], headers: Mapping[str, str]) -> str:
    """The label of the person for whom a call is made. A field that holds a session's id names none."""
    people = (name for name in in_fields if _without_session(name, headers) == name)
    return end_user_label(headers.get(_END_USER) or next(people, ""))


def chosen_tag(tag: str) -> str:
    """The tag, unless `pleat run` made it up: the run that resumes a session gets another."""
    return "" if _RUN_TAG.fullmatch(tag) else tag


def _without_session(end_user: str, headers: Mapping[str, str]) -> str:
    """An end user's id without a coding agent's session id, which its forks and sub-agents change."""
    end_user = _SESSION_IN_FIELD.sub("", end_user)
    if end_user and (agent := agent_by_headers(headers)):
        for header in (agent.sessions.id_header, agent.sessions.parent_header, *SESSION_HEADERS):
            end_user = end_user.replace(headers.get(header, ""), "")
    return end_user


def first_words(keys: HistoryKeys) -> str:
    history = keys.history
    if not keys.sender.agent and len(history) == history.leading + 1:
        # Most small calls are one bare message, and the rules of every agent would take longer than the call.
        message = history.message(history.leading)
        if message.role is Role.USER and "</" not in message.text:
            return message.text
    for number in range(min(keys.turns + 1, _READ_TURNS)):
        if words := typed_words(keys.history.turns(number, number + 1)[0], keys.sender.sessions):
            return words
    return ""


def title_from(text: str) -> str:
    """The start of a text on one line, without anything that looks like a key."""
    start = text[:_READ_CHARS]
    words = start.split(maxsplit=_TITLE_WORDS)[:_TITLE_WORDS]
    may_have_key = max(map(len, words), default=0) >= _LEAST_KEY_CHARS  # far quicker than the pattern
    line = _KEY.sub("[key]", " ".join(start.split())) if may_have_key else " ".join(words)
    if len(line) > _TITLE_CHARS:
        cut = line.rfind(" ", _TITLE_CHARS * 3 // 4, _TITLE_CHARS)
        line = line[: cut if cut > 0 else _TITLE_CHARS - 1] + "…"
    return label(line)


def project_label(name: str) -> str:
    return label(name.strip()[-128:])  # the end of a long path says more than its start
