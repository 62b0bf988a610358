"""Claude's cache markers, as Messages takes them and as gateways take them on Chat."""

from proxy import jsonio
from proxy.history.history import History
from proxy.jsonio import as_list, as_object, as_text

SHORT_LIFETIME = "5m"
_UNMARKABLE = ("thinking", "redacted_thinking", "tool_addition", "tool_removal")
_MOST_SKIPPED = 4


def marked_content(content: object, lifetime: str = SHORT_LIFETIME) -> list[object] | None:
    """A message's content with a marker on its last block. None if that block cannot take one."""
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else as_list(content)
    last = as_object(blocks[-1]) if blocks else {}
    is_blank = last.get("type") == "text" and not as_text(last.get("text")).strip()
    if not last or is_blank or last.get("type") in _UNMARKABLE:
        return None
    marker = {"type": "ephemeral"} | ({} if lifetime == SHORT_LIFETIME else {"ttl": lifetime})
    return [*blocks[:-1], last | {"cache_control": marker}]


def marked_message(raw: bytes, lifetime: str = SHORT_LIFETIME) -> bytes | None:
    item = as_object(jsonio.loads_exact(raw))
    content = None if item.get("clear_at") else marked_content(item.get("content"), lifetime)
    return jsonio.dumps(item | {"content": content}) if content else None


def marked_history(history: History) -> list[bytes]:
    """The messages, with a marker at the end of the system text, of the previous call and of this one.

    A marker finds the cache only 20 blocks back, and one turn can be longer. Hence the second.
    """
    marked: dict[int, bytes] = {}
    for end in {history.leading, history.newest_start, len(history)}:
        for at in reversed(range(end)[-_MOST_SKIPPED:]):
            if raw := marked_message(history.raw(at)):
                marked[at] = raw
                break
    items, start = [], 0
    for at in sorted(marked):
        items += [history.raw(start, at), marked[at]] if at > start else [marked[at]]
        start = at + 1
    return [*items, history.raw(start, len(history))] if start < len(history) else items
