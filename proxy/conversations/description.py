"""What a person knows a conversation by: its title and its project."""

import re

from proxy.conversations.trail import HistoryKeys, typed_words
from proxy.history.message import Role
from proxy.text.lines import label
from proxy.wire.request import Request

_TITLE_CHARS = 100
_READ_CHARS = 1000
_READ_TURNS = 12  # examples and files can come before the first request
_KEY = re.compile(r"\b(?:(?:sk|pk|rk|gh[opsu]|github_pat|xox[abp]|hf|gsk|xai)[-_]|AIza|AKIA|eyJ)[\w.-]{16,}")
_KEY_LENGTH = re.compile(r"\S{19}")  # far quicker to rule out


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


def title_from(words: str) -> str:
    """The start of a text on one line, without anything that looks like a key."""
    line = " ".join(words[:_READ_CHARS].split())[: 3 * _TITLE_CHARS // 2]
    if _KEY_LENGTH.search(line):
        line = _KEY.sub("[key]", " ".join(words[:_READ_CHARS].split()))
    if len(line) > _TITLE_CHARS:
        cut = line.rfind(" ", _TITLE_CHARS * 3 // 4, _TITLE_CHARS)
        line = line[: cut if cut > 0 else _TITLE_CHARS - 1] + "…"
    return label(line)


def project_of(request: Request, keys: HistoryKeys) -> str:
    """The working folder that the agent names, if it does."""
    if not (pattern := keys.sender.sessions.folder):
        return ""
    history = request.history
    opening = [history.message(at).text for at in range(history.leading, history.opening_end)]
    found = next(filter(None, (re.search(pattern, text) for text in (request.system_text(), *opening))), None)
    # The end of a long path says more than its start.
    return label(found["folder"].strip()[-128:]) if found else ""
