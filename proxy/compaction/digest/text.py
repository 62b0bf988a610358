"""Small, bounded operations on text of any size."""

GAP = "[…]"
SCAN_CHARS = 100_000
"""The most text that one regular expression or split is run over, so that none holds the GIL for long."""


def ends(text: str, limit_chars: int = SCAN_CHARS) -> str:
    """The start and end of a long text, cut between lines or words so that no name is halved."""
    if len(text) <= limit_chars:
        return text
    head, tail = text[: limit_chars * 2 // 3], text[len(text) - limit_chars // 3 :]
    head = head.rpartition("\n")[0] or head.rpartition(" ")[0]
    tail = tail.partition("\n")[2] or tail.partition(" ")[2]
    return f"{head}\n{GAP}\n{tail}"


def one_line(text: str, limit_chars: int) -> str:
    line = " ".join(text[: limit_chars * 4].split())
    if len(line) <= limit_chars and len(text) <= limit_chars * 4:
        return line
    space = line.rfind(" ", limit_chars // 2, limit_chars)
    return line[: space if space > 0 else limit_chars] + "…"


def rough_tokens(text: str) -> float:
    """Good enough to rank by. Whatever is written is counted properly afterwards."""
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
