"""Each conversation's messages, in an append-only JSONL file with a metadata file beside it.

A line is an object whose `type` is one of:

- `request`: the request's other `fields`, and the `headers` that are settings, whenever they change
- `message`: one message, with its `id` (the hash chain up to it) and its `parent`
- `reply`: the model's output. The `message` that echoes it names the `call`, and holds what differs
- `call`: the `last` message that a call sent, and its leading `system` messages
- `compaction`: a checkpoint was made here

Forks and rewinds share their parents, so no message is written twice.
"""

import contextlib
import fcntl
import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from proxy import jsonio
from proxy.bounded import Cache, Memory
from proxy.compaction import CheckpointRecord
from proxy.errors import UserError
from proxy.hashing import short_hash
from proxy.history.entry import describe
from proxy.history.history import History
from proxy.history.message import Message, Role
from proxy.history.turn import Turn
from proxy.jsonio import JsonObject
from proxy.settings import Settings
from proxy.store.records import CallRecord
from proxy.textfile import decode_text, write_privately
from proxy.wire import WIRES, Wire
from proxy.wire.headers import recordable_headers, without_credentials, without_masks
from proxy.wire.reader import OverLimit, RequestReader
from proxy.wire.request import Request, Unreadable, nesting

FORMAT = 1
_MOST_NESTING = 410  # above the highest max_nesting
_OPEN_REPLIES = 16


@dataclass
class Transcript:
    """A transcript file as it was read: a tree of messages, and the calls that sent them."""

    api: str = "chat"
    fields: JsonObject = field(default_factory=dict)
    """The latest request without its history."""
    headers: JsonObject = field(default_factory=dict)
    lines: dict[str, JsonObject] = field(default_factory=dict)
    """Message lines by id."""
    replies: dict[str, list[Any]] = field(default_factory=dict)
    calls: list[JsonObject] = field(default_factory=list)
    compactions: list[JsonObject] = field(default_factory=list)

    @property
    def wire(self) -> Wire:
        return WIRES[self.api]

    @property
    def main_call(self) -> JsonObject:
        """The latest call on the longest history. Title requests and the like are short side branches."""
        longest = max(reversed(self.calls), key=lambda call: call["length"])
        return next(c for c in reversed(self.calls) if c["root"] == longest["root"])

    @property
    def main_message_ids(self) -> set[str]:
        return {line["id"] for line in self._ancestry(self.main_call["last"])}

    @property
    def main_calls(self) -> list[JsonObject]:
        """The calls whose histories the main one extends, and itself."""
        ids = self.main_message_ids
        return [call for call in self.calls if call["last"] in ids]

    def items(self, call: JsonObject | None = None, *, with_reply: bool = True) -> list[Any]:
        """The history of a call, as wire items."""
        call = call or self.main_call
        path = [self.lines[name] for name in call["system"]] + list(self._ancestry(call["last"]))[::-1]
        items, wire = [*map(self._item, path)], WIRES[call["api"]]
        # Each was stored when it was the newest and bore a cache marker, and providers take only a few.
        older = slice(len(call["system"]), -1)
        items[older] = map(wire.without_markers, items[older])
        return [*items, *(self.replies.get(call["call"], []) if with_reply else [])]

    def _item(self, line: JsonObject) -> Any:
        if "item" in line:
            return line["item"]
        echoed = {**self.replies[line["call"]][line["index"]], **line["set"]}
        return {key: value for key, value in echoed.items() if key not in line["drop"]}

    @property
    def messages(self) -> list[Message]:
        """The main history with its last reply, in neutral form."""
        return [self.wire.decode(item) for item in self.items()]

    def request_body(self, before_compaction: int | None = None) -> bytes:
        """The latest request, or the one at which a compaction (counted from 1) happened."""
        call = self.main_call
        if before_compaction is not None:
            if not 1 <= before_compaction <= len(self.compactions):
                raise UserError(f"This transcript has {len(self.compactions)} compactions; name one of them.")
            wanted = self.compactions[before_compaction - 1]["call"]
            call = next(found for found in self.calls if found["call"] == wanted)
        return jsonio.dumps(
            call["fields"] | {WIRES[call["api"]].history_field: self.items(call, with_reply=False)}
        )

    def add(self, line: JsonObject) -> None:
        """Take in the next line.

        Raises LookupError, TypeError or ValueError for a line that does not fit what came before.
        """
        kind = line["type"]
        if kind == "request":
            if line["format"] > FORMAT:
                raise UserError("This transcript was written by a newer Pleat; upgrade to read it.")
            self.api, self.fields = WIRES[line["api"]].name, dict(line["fields"])
            self.headers = dict(line.get("headers", {}))
        elif kind == "message":
            self._item(line)
            self._require([line["parent"]] if line["parent"] != "" else [])
            self.lines.setdefault(line["id"], line)
        elif kind == "reply":
            self.replies.setdefault(line["call"], list(line["items"]))  # messages may point into it
        elif kind == "call":
            self._require(line["system"] + ([line["last"]] if line["last"] != "" else []))
            shape = {"call": str(line["call"]), "length": int(line["length"]), "root": str(line["root"])}
            self.calls.append(
                line | shape | {"fields": self.fields, "headers": self.headers, "api": self.api}
            )
        elif kind == "compaction":
            if not any(call["call"] == line["call"] for call in reversed(self.calls)):
                raise LookupError(line["call"])
            self.compactions.append(line)
        else:
            raise ValueError(kind)

    def _require(self, names: list[Any]) -> None:
        if not all(isinstance(name, str) and name in self.lines for name in names):
            raise LookupError("a message is missing")

    def _ancestry(self, name: str) -> Iterator[JsonObject]:
        while name:
            yield self.lines[name]
            name = self.lines[name]["parent"]


def parse_transcript(text: str, name: str) -> Transcript:
    transcript = Transcript()
    lines = text.split("\n")
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                transcript.add(_parse_line(line))
        except (ValueError, LookupError, TypeError, OverflowError):
            if number < len(lines):  # the last has no line end, so it was being written
                raise UserError(
                    f"{name}, line {number}: the transcript is damaged here; restore the file."
                ) from None
    if not transcript.calls:
        raise UserError(f"{name} holds no complete call.")
    return transcript


def _parse_line(line: str) -> Any:
    value = jsonio.loads_exact(line)
    if line.count("[") + line.count("{") > _MOST_NESTING and nesting(value) > _MOST_NESTING:
        raise ValueError("nested too deeply")
    return value


def read_transcript(path: Path) -> Transcript:
    try:
        data = path.read_bytes()
    except OSError as fault:
        raise UserError(f"Cannot read {path}: {fault.strerror}; check the path.") from None
    if data.startswith(b'{"') and not data.rstrip().endswith(b"}"):
        data = data[: data.rfind(b"\n") + 1]  # a half-written line can end inside a character
    return parse_transcript(decode_text(data, str(path)), str(path))


class Transcripts:
    """The transcripts and handoff briefs of a data folder."""

    def __init__(self, data_dir: Path) -> None:
        self._folder, self._handoffs = data_dir / "transcripts", data_dir / "handoffs"

    def path(self, conversation: str) -> Path:
        return self._folder / f"{file_stem(conversation)}.jsonl"

    def metadata_path(self, conversation: str) -> Path:
        return self.path(conversation).with_suffix(".json")

    def handoff_path(self, conversation: str) -> Path:
        return self._handoffs / f"{file_stem(conversation)}.md"

    def has(self, conversation: str) -> bool:
        return self.path(conversation).exists()

    def load(self, conversation: str) -> Transcript:
        if not self.has(conversation):
            raise UserError(
                "This conversation has no transcript; set transcripts = true to keep future ones."
            )
        return read_transcript(self.path(conversation))

    def delete(self, conversation: str) -> None:
        for path in (
            self.path(conversation),
            self.metadata_path(conversation),
            self.handoff_path(conversation),
        ):
            path.unlink(missing_ok=True)

    def delete_before(self, before_ms: int) -> None:
        """Delete the files that have not been written to since."""
        for path in (*self._folder.glob("*"), *self._handoffs.glob("*")):
            with suppress(FileNotFoundError):  # another process was quicker
                if path.stat().st_mtime * 1000 < before_ms:
                    path.unlink()


def file_stem(conversation: str) -> str:
    """A conversation's file name. Clients choose the names, so any that is not plain gets a safe one."""
    if re.fullmatch(r"[a-z0-9][a-z0-9-]{0,63}", conversation):
        return conversation
    plain = re.sub(r"[^A-Za-z0-9]+", "-", conversation).strip("-")[:40]
    return f"{plain}_{hashlib.sha256(conversation.encode(errors='replace')).hexdigest()[:16]}"


@dataclass(frozen=True, slots=True)
class Recorded:
    """A transcript's main history as turns, with the call that produced each."""

    wire: Wire
    turns: list[Turn]
    call_turns: dict[str, int]
    """The turn that each call of this history produced, by its id. Retries are in, side branches are not."""
    origin: str
    """Of the upstream that it went to."""
    request: Request
    """Its last request, with the reply added and without any credential."""
    headers: dict[str, str]
    """Those of that request that a transcript keeps."""


def load_recorded(settings: Settings, conversation: str) -> Recorded:
    """Read a conversation's transcript as turns. Raises UserError."""
    transcript = Transcripts(settings.data_dir).load(conversation)
    wire = WIRES[transcript.main_call["api"]]
    fields = without_masks(transcript.main_call["fields"])
    body = jsonio.dumps(fields | {wire.history_field: transcript.items()})
    try:
        request = RequestReader(settings).read(wire, body, b"")
    except OverLimit as over:
        raise UserError(f"This transcript is over the limit {over.setting}; raise that setting.") from None
    except Unreadable as fault:
        raise UserError(f"This transcript cannot be read, since {fault}; restore the file.") from None
    origin = jsonio.as_text(transcript.main_call.get("origin"))
    headers = {name: jsonio.as_text(value) for name, value in transcript.main_call["headers"].items()}
    return Recorded(wire, request.history.turns(), _call_turns(transcript), origin, request, headers)


def _call_turns(transcript: Transcript) -> dict[str, int]:
    main = transcript.main_call
    turns = {call["call"]: jsonio.as_count(call.get("turn")) for call in transcript.calls}
    direct = {call["call"]: turns[call["call"]] for call in transcript.main_calls}
    # Some clients rewrite their newest message once it is answered, so that no later history holds it.
    last_turn = min(turns[main["call"]], len(transcript.main_message_ids) + 1)
    missing = set(range(1, last_turn)) - set(direct.values())
    alike = (call["call"] for call in transcript.calls if call["root"] == main["root"])
    rebuilt = {turns[call_id]: call_id for call_id in alike if turns[call_id] in missing}
    return direct | {call_id: turn for turn, call_id in rebuilt.items()}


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

    def __init__(self, transcripts: Transcripts, memory: Memory) -> None:
        self._transcripts = transcripts
        self._contents: Cache[str, _FileIndex] = Cache(memory)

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
