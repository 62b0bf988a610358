"""Each conversation's messages, in an append-only JSONL file with a metadata file beside it.

A line is an object whose `type` is one of:

- `request`: the request's other `fields`, and the `headers` that are settings, whenever they change
- `message`: one message, with its `id` (the hash chain up to it) and its `parent`
- `reply`: the model's output. The `message` that echoes it names the `call`, and holds what differs
- `call`: the `last` message that a call sent, and its leading `system` messages
- `compaction`: a checkpoint was made here

Forks and rewinds share their parents, so no message is written twice.
"""

import hashlib
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from proxy import jsonio
from proxy.errors import UserError
from proxy.history.message import Message
from proxy.jsonio import JsonObject
from proxy.textfile import decode_text
from proxy.wire import WIRES, Wire
from proxy.wire.spans import nesting

FORMAT = 1
_MOST_NESTING = 410  # above the highest max_nesting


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
