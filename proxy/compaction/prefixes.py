"""Name the start of a history, recognise it in a later one, and say whom its summary may serve.

A summarizer is shown the system text and the tools, and may repeat a customer's record from them. They are no
part of a prefix's hash, since a clock in them must not lose a checkpoint. So a summary, and each checkpoint
that holds it, names its origin at the end of its id, where a look-up can read it without loading the record.
"""

from typing import NamedTuple

from proxy.compaction.records import Prefix
from proxy.hashing import HASH_BYTES, short_hash
from proxy.history.history import History
from proxy.history.message import Role
from proxy.wire.request import Request

_HASH_CHARS = 16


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


class Origin(NamedTuple):
    """The request for which a summary was written."""

    system: str
    """A hash of its system text and tools."""
    length: int
    """Its messages, without the leading system messages."""
    key: str
    """A hash of those."""

    @classmethod
    def of(cls, request: Request, end: int) -> "Origin":
        history = request.history
        return cls(system_hash(request), end - history.leading, history.key(end)[:_HASH_CHARS])

    def may_serve(self, request: Request) -> bool:
        return self.is_continued_by(request.history) or self.system == system_hash(request)

    def is_continued_by(self, history: History) -> bool:
        """Whether the history holds that whole request, and a reply after it."""
        end = history.leading + self.length
        has_reply = bool(history.turn_starts) and end <= history.newest_start
        return has_reply and history.key(end).startswith(self.key)

    def was_mid_task(self, history: History) -> bool:
        """Whether that request answered a tool call, whose id no other thread has. `history` continues it."""
        earlier = reversed(history.entries[: history.leading + self.length])
        return next((bool(entry.result_ids) for entry in earlier if entry.role is not Role.SYSTEM), False)


def system_hash(request: Request) -> str:
    history = request.history
    entries = filter(None, (request.tools, request.system, *history.entries[: history.leading]))
    fingerprints = [history.index.seed, *(entry.fingerprint for entry in entries)]
    return short_hash(b"".join(fingerprints)).hex()[:_HASH_CHARS]


def with_origin(record_id: str, origin: Origin | None) -> str:
    return "-".join(map(str, (record_id, *origin))) if origin else record_id


def origin_in(record_id: str) -> Origin | None:
    """None for a record without a summary, and for one that was stored before format 12."""
    _, *parts = record_id.split("-")
    return Origin(parts[0], int(parts[1]), parts[2]) if len(parts) == len(Origin._fields) else None
