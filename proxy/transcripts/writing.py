"""Append calls to transcripts. See reading.py for the format."""

import contextlib
import fcntl
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from proxy import jsonio
from proxy.bounded import BoundedCache
from proxy.compaction import CheckpointRecord
from proxy.history.entry import describe, short_hash
from proxy.history.history import History
from proxy.history.message import Role
from proxy.jsonio import JsonObject
from proxy.store.records import CallRecord
from proxy.textfile import write_privately
from proxy.transcripts.reading import FORMAT, Transcripts
from proxy.wire.credentials import without_credentials
from proxy.wire.recorded import recordable_headers
from proxy.wire.request import Request

_OPEN_REPLIES = 16


@dataclass(slots=True)
class _FileIndex:
    """What a file holds already, as far as it has been read."""

    identity: tuple[int, bytes]
    read_bytes: int = 0
    ids: set[str] = field(default_factory=set)
    latest_of: dict[str, str] = field(default_factory=dict)
    """A message's id is a stem and the hash of its results. A cleared result keeps the id that it had."""
    fields: object = None
    replies: list[JsonObject] = field(default_factory=list)
    calls: int = 0
    compactions: int = 0

    def add(self, line: JsonObject) -> None:
        match line["type"]:
            case "message":
                self.ids.add(line["id"])
                self.latest_of[line["id"].partition("-")[0]] = line["id"]
            case "request":
                self.fields = (line["api"], line["fields"], line.get("headers", {}))
            case "reply":
                self.replies = [*self.replies[-_OPEN_REPLIES:], line]
            case "call":
                self.calls += 1
            case "compaction":
                self.compactions += 1


class Transcriber:
    """Appends calls to transcripts. For one thread. Other processes may append to the same files."""

    def __init__(self, transcripts: Transcripts) -> None:
        self._transcripts = transcripts
        self._contents: BoundedCache[str, _FileIndex] = BoundedCache(2**25)

    def append(
        self,
        request: Request,
        row: CallRecord,
        reply: list[JsonObject],
        made: CheckpointRecord | None,
        upstream_url: str = "",
        headers: Mapping[str, str] | None = None,
    ) -> None:
        origin = "/".join(upstream_url.split("/")[:3])  # a gateway's path can hold a secret
        path = self._transcripts.path(row.conversation)
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600), "a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            contents = self._catch_up(row.conversation, file)
            self._contents.drop(row.conversation)  # until the write is known to have worked
            lines = _LineBuilder(contents, request, headers or {}).for_call(row, reply, made, origin)
            contents.read_bytes += file.write(b"".join(jsonio.dumps(line) + b"\n" for line in lines))
            file.flush()
            self._contents.put(row.conversation, contents, 300 * len(contents.ids) + len(request.body) // 8)
            metadata = {"format": FORMAT, "conversation": row.conversation, "api": row.api}
            metadata |= {"model": row.request_model, "tag": row.tag, "updated_at_ms": row.at_ms}
            metadata |= {
                "messages": len(contents.ids),
                "calls": contents.calls,
                "compactions": contents.compactions,
            }
            write_privately(self._transcripts.metadata_path(row.conversation), jsonio.dumps(metadata) + b"\n")

    def _catch_up(self, conversation: str, file: BinaryIO) -> _FileIndex:
        status, contents = os.fstat(file.fileno()), self._contents.get(conversation)
        start = os.pread(file.fileno(), 64, 0)
        if (
            not contents
            or contents.identity != (status.st_ino, start)
            or contents.read_bytes > status.st_size
        ):
            contents = _FileIndex((status.st_ino, start))
        file.seek(contents.read_bytes)
        for line in file:
            if not line.endswith(b"\n"):
                file.truncate(contents.read_bytes)  # its writer died
                break
            contents.read_bytes += len(line)
            with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
                contents.add(jsonio.loads_exact(line))
        return contents


class _LineBuilder:
    """Makes the lines that one call adds to a file."""

    def __init__(self, contents: _FileIndex, request: Request, headers: Mapping[str, str]) -> None:
        self._contents, self._request, self._headers = contents, request, recordable_headers(headers)
        self._lines: list[JsonObject] = []

    def for_call(
        self, row: CallRecord, reply: list[JsonObject], made: CheckpointRecord | None, origin: str
    ) -> list[JsonObject]:
        request, history = self._request, self._request.history
        fields = without_credentials(request.other_fields())
        if self._contents.fields != (row.api, fields, self._headers):
            line = {"type": "request", "format": FORMAT, "api": row.api, "at_ms": row.at_ms, "fields": fields}
            self._add(line | ({"headers": self._headers} if self._headers else {}))
        system, last = [self._message(history, at, "") for at in range(history.leading)], ""
        for at in range(history.leading, len(history)):
            last = self._message(history, at, last)
        call = {
            "type": "call",
            "call": row.id,
            "at_ms": row.at_ms,
            "turn": row.turn,
            "origin": origin,
            "model": row.request_model,
            "system": system,
            "last": last,
        }
        self._add(call | {"length": len(history), "root": history.key(history.root_end)})
        if made:
            sizes = {"tokens_before": made.tokens_before, "tokens_after": made.tokens_after}
            self._add(
                {"type": "compaction", "call": row.id, "checkpoint": made.id, "method": made.method} | sizes
            )
        if reply:
            self._add({"type": "reply", "call": row.id, "items": reply})
        return self._lines

    def _message(self, history: History, at: int, parent: str) -> str:
        entry = history.entries[at]
        stem = short_hash(parent.encode() + entry.fingerprint).hex()[:20]
        name = f"{stem}-{entry.results_hash.hex()[:8]}"
        if entry.cleared:
            name = self._contents.latest_of.get(stem, name)
        if name not in self._contents.ids:
            item = jsonio.loads_exact(history.raw(at))
            item = without_credentials(item) if entry.role is Role.SYSTEM else item
            content = self._as_echo(item, entry.fingerprint) or {"item": item}
            self._add({"type": "message", "id": name, "parent": parent} | content)
        return name

    def _as_echo(self, item: Any, fingerprint: bytes) -> JsonObject | None:
        for reply in reversed(self._contents.replies if isinstance(item, dict) else []):
            for index, said in enumerate(reply["items"]):
                if describe(self._request.wire.decode(said)).fingerprint == fingerprint:
                    changed = {
                        key: value for key, value in item.items() if key not in said or said[key] != value
                    }
                    return {
                        "call": reply["call"],
                        "index": index,
                        "set": changed,
                        "drop": [*said.keys() - item.keys()],
                    }
        return None

    def _add(self, line: JsonObject) -> None:
        self._lines.append(line)
        self._contents.add(line)
