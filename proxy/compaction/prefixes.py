"""Name the start of a history, and recognise it in a later one."""

from proxy.compaction.records import Prefix
from proxy.hashing import HASH_BYTES, short_hash
from proxy.history.history import History
from proxy.history.message import Role


def prefix_of(history: History, end: int) -> Prefix:
    root_end = history.root_end if end >= history.root_end else history.opening_end
    return Prefix(history.audience_key(root_end), history.key(end), end - history.leading)


def end_of(history: History, prefix: Prefix) -> int:
    return history.leading + prefix.length


def begins_with(history: History, prefix: Prefix) -> bool:
    """Whether the history begins so, the content of results apart. The prefix must end between turns."""
    end = end_of(history, prefix)
    if end > len(history) or history.key(end) != prefix.key:
        return False
    # A reply can open with items in no speaker's role, such as an MCP server's list of tools.
    between = history.entries[end : history.turn_end(history.turns_before(end))]
    return all(entry.role in (Role.SYSTEM, Role.OTHER) for entry in between)


def result_hashes(history: History, end: int) -> bytes:
    return b"".join([entry.results_hash for entry in history.entries[:end]])


def has_results(history: History, end: int, hashes: bytes) -> bool:
    """Whether each result is as it was, or has been cleared by the client since."""
    if result_hashes(history, end) == hashes:
        return True
    results = [entry for entry in history.entries[:end] if entry.results_hash]
    return len(results) * HASH_BYTES == len(hashes) and all(
        entry.cleared or hashes.startswith(entry.results_hash, at * HASH_BYTES)
        for at, entry in enumerate(results)
    )


def record_id(prefix: Prefix, hashes: bytes, generation: int = 0, window_tokens: int = 0) -> str:
    """A record's id. It is the same in every process, so that those who race agree on the winner."""
    return short_hash(
        f"{prefix.root}/{prefix.key}/{generation}/{window_tokens or ''}".encode() + hashes
    ).hex()
