"""Small, bounded operations on text of any size."""

import re

GAP = "[…]"
SCAN_CHARS = 100_000
"""The most text that one regular expression or split is run over, so that none holds the GIL for long."""
_LONG_PATH = re.compile(r"(?<![\w/:.~…])(?:/[\w.@-]{1,60}){2,20}(/[\w.@-]{1,60}/[\w.@-]{1,100})")
_LABEL_CHARS = 128
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def head_and_tail(text: str, limit_chars: int = SCAN_CHARS, head_share: float = 2 / 3) -> str:
    """The start and end of a long text, cut between lines or words so that no name is halved."""
    if len(text) <= limit_chars:
        return text
    head_chars = int(limit_chars * head_share)
    head, tail = text[:head_chars], text[len(text) - limit_chars + head_chars :]
    for mark in "\n ":
        if (cut := head.rfind(mark, len(head) // 2)) > 0:
            head = head[:cut]
            break
    for mark in "\n ":
        if (cut := tail.find(mark, 0, len(tail) // 2)) >= 0:
            tail = tail[cut + 1 :]
            break
    return f"{head}\n{GAP}\n{tail}"


def one_line(text: str, limit_chars: int) -> str:
    """The text with its white space collapsed, cut at a word with "…" if it is over the limit."""
    line = " ".join(text[: limit_chars * 4].split())
    if len(line) <= limit_chars and len(text) <= limit_chars * 4:
        return line
    space = line.rfind(" ", limit_chars // 2, limit_chars)
    return line[: space if space > 0 else limit_chars] + "…"


def short_paths(line: str) -> str:
    """The line with long absolute paths cut to their last two parts."""
    return _LONG_PATH.sub(r"…\1", line)


def rough_tokens(text: str) -> float:
    """A token count from the length alone. It is good enough to rank by, but not to bound by."""
    return (len(text) if text.isascii() else len(text.encode("utf-8", "replace"))) / 4


def strings_in(value: object, limit: int = 2000) -> list[str]:
    """The strings and numbers inside a JSON value, in order."""
    found: list[str] = []
    pending = [value]
    while pending and len(found) < limit:
        item = pending.pop()
        if isinstance(item, dict | list):
            pending += reversed(item.values() if isinstance(item, dict) else item)
        elif isinstance(item, str | int | float) and not isinstance(item, bool):
            found.append(str(item))
    return found


def label(text: str) -> str:
    """A name chosen by a client or provider, made fit for a row, a header and a log line."""
    if len(text) <= _LABEL_CHARS and text.isprintable():
        return text
    return _UNPRINTABLE.sub("?", text[:_LABEL_CHARS])
