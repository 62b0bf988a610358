"""Claude Code's session logs: a line for each block of a reply, in a tree of `uuid` and `parentUuid`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from proxy.history.message import Message, Role, ToolResult
from proxy.jsonio import JsonObject, as_count, as_list, as_object, as_text
from proxy.replay.logs.files import json_records, unix_seconds
from proxy.replay.logs.histories import blocks_of, json_text, tool_call
from proxy.replay.logs.reader import Flaw, LoggedCall, LogReader, MessageChain, Wanted, total_tokens
from proxy.wire.reply import Usage

_BOOKKEEPING = ("file-history-snapshot", "queue-operation", "api-request-route", "last-prompt")
_OWN_CALLS = ".jsonl.record"
_WORK_BESIDE_THE_REPLY = ("advisor_message", "compaction")
_UNIQUE_ID_CHARS = 16  # a shorter id is a counter, which a local server starts again
_PLACEHOLDER_OUTPUT_TOKENS = 10


def _folders(home: Path, environ: Mapping[str, str]) -> list[Path]:
    named = [Path(name.strip()) for name in environ.get("CLAUDE_CONFIG_DIR", "").split(",") if name.strip()]
    usual = [home / ".claude", Path(environ.get("XDG_CONFIG_HOME") or home / ".config") / "claude"]
    return [folder / "projects" for folder in named or usual]


def _recognises(path: Path, records: list[JsonObject]) -> bool:
    return path.name.endswith(_OWN_CALLS) or any(
        record.get("type") in _BOOKKEEPING
        or "leafUuid" in record
        # Qwen Code has the same frame around Gemini's `parts`.
        or ("sessionId" in record and "content" in as_object(record.get("message")))
        or ("sessionId" in record and as_object(record.get("attachment")).get("type") == "model_call")
        for record in records
    )


def _read(path: Path, wanted: Wanted) -> Iterator[LoggedCall | Flaw]:
    log = _SessionLog(path, wanted)
    for found in json_records(path):
        if isinstance(found, Flaw):
            yield found
        else:
            yield from log.take(*found)
    yield from log.finish_reply()


class _SessionLog:
    """One file as it is read. A reply is held back until the next begins, since its lines add to it."""

    def __init__(self, path: Path, wanted: Wanted) -> None:
        self._wanted, self._tree = wanted, _LineTree()
        self._session, self._project = path.stem, ""
        self._seconds = path.stat().st_mtime
        self._reply_id = ""
        self._fullest: JsonObject | None = None
        """The line of the reply that has its final usage. Earlier ones have a placeholder for the output."""
        self._history: MessageChain | None = None
        self._unread: Flaw | None = None
        self._asked_models: dict[str, str] = {}

    def take(self, number: int, record: JsonObject) -> Iterator[LoggedCall | Flaw]:
        self._session = as_text(record.get("sessionId")) or self._session
        self._project = self._project or as_text(record.get("cwd"))  # it changes with each `cd`
        kind, message = record.get("type"), as_object(record.get("message"))
        history = self._tree.add(record) if self._wanted.history(self._session) else None
        if kind == "assistant":
            if message.get("model") != "<synthetic>":
                yield from self._take_reply(number, record, history)
        elif kind == "user" and not isinstance(message.get("content"), str | list):
            yield Flaw("a message without content", f"line {number}")
        elif (attachment := as_object(record.get("attachment"))).get("type") == "model_call":
            yield from self._take_own_call(record, attachment)
        elif kind != "user" and "usage" in message:
            yield Flaw("usage in a line of an unknown kind", f"line {number}")

    def finish_reply(self) -> Iterator[LoggedCall | Flaw]:
        record, unread = self._fullest, self._unread
        self._fullest = self._unread = None
        if record is None:
            yield from filter(None, [unread])
            return
        message, counts = record["message"], record["message"]["usage"]
        call = self._call(self._reply_id, as_text(message.get("model")), record, counts)
        if len(call.id) < _UNIQUE_ID_CHARS:
            call.id += f" {call.usage.input_tokens}"
        call.history = self._history
        call.output_is_short = (
            not message.get("stop_reason") and call.usage.output_tokens <= _PLACEHOLDER_OUTPUT_TOKENS
        )
        if total_tokens(call.usage):  # a reply that is kept through a compaction is written again with zeros
            yield call
            yield from _work_beside(call, counts)

    def _take_reply(
        self, number: int, record: JsonObject, history: MessageChain | None
    ) -> Iterator[LoggedCall | Flaw]:
        reply_id = _reply_id(record) or f"{self._session} {number}"
        if reply_id != self._reply_id:
            yield from self.finish_reply()
            self._reply_id = reply_id
        if not isinstance(_counts_of(record).get("input_tokens"), int | float):
            self._unread = Flaw("a reply without usage", f"line {number}")
        elif self._fullest is None or _output_tokens(record) >= _output_tokens(self._fullest):
            self._fullest, self._history = record, history

    def _take_own_call(self, record: JsonObject, attachment: JsonObject) -> Iterator[LoggedCall]:
        """A call outside the conversation, such as for a compaction: one line as it goes, one as it ends."""
        uuid, parent = as_text(record.get("uuid")), as_text(record.get("parentUuid"))
        if model := as_text(as_object(attachment.get("sent")).get("model")):
            self._asked_models |= {uuid: model, "": model}
        if counts := as_object(as_object(attachment.get("came")).get("usage")):
            model = self._asked_models.get(parent) or self._asked_models.get("", "")
            yield replace(self._call(uuid, model, record, counts), aside=True)

    def _call(self, call_id: str, model: str, record: JsonObject, counts: JsonObject) -> LoggedCall:
        self._seconds = unix_seconds(record.get("timestamp")) or self._seconds
        return LoggedCall(
            id=call_id,
            at_seconds=self._seconds,
            model=model,
            usage=_usage(counts),
            session=as_text(record.get("sessionId")) or self._session,
            subagent=_subagent(record),
            project=self._project,
            service_tier="fast" if counts.get("speed") == "fast" else as_text(counts.get("service_tier")),
        )


def _reply_id(record: JsonObject) -> str:
    return as_text(
        as_object(record.get("message")).get("id") or record.get("requestId") or record.get("uuid")
    )


def _counts_of(record: JsonObject) -> JsonObject:
    return as_object(as_object(record.get("message")).get("usage"))


def _output_tokens(record: JsonObject) -> int:
    return as_count(_counts_of(record).get("output_tokens"))


def _subagent(record: JsonObject) -> str:
    return (as_text(record.get("agentId")) or "sidechain") if record.get("isSidechain") else ""


def _usage(counts: JsonObject) -> Usage:
    lifetimes = as_object(counts.get("cache_creation"))
    long = as_count(lifetimes.get("ephemeral_1h_input_tokens"))
    written = long + as_count(lifetimes.get("ephemeral_5m_input_tokens"))
    return Usage(
        uncached_tokens=as_count(counts.get("input_tokens")),
        cache_read_tokens=as_count(counts.get("cache_read_input_tokens")),
        cache_write_tokens=max(written, as_count(counts.get("cache_creation_input_tokens"))),
        long_cache_write_tokens=long,
        output_tokens=as_count(counts.get("output_tokens")),
        reasoning_tokens=as_count(as_object(counts.get("output_tokens_details")).get("thinking_tokens")),
        web_searches=as_count(as_object(counts.get("server_tool_use")).get("web_search_requests")),
    )


def _work_beside(call: LoggedCall, counts: JsonObject) -> Iterator[LoggedCall]:
    """The passes that the reply's own counts leave out."""
    for at, part in enumerate(map(as_object, as_list(counts.get("iterations")))):
        if part.get("type") in _WORK_BESIDE_THE_REPLY:
            yield replace(
                call,
                id=f"{call.id} pass {at}",
                model=as_text(part.get("model")) or call.model,
                usage=_usage(part),
                service_tier="",
                output_is_short=False,
                aside=True,
                history=None,
            )


@dataclass(slots=True)
class _LoggedTurn:
    """A reply or the user's message, with the results and notes that follow it.

    Each result of calls made side by side hangs from its own call, so a walk up the parents would miss some.
    """

    end: MessageChain | None


class _LineTree:
    """The histories in a file, rebuilt line by line."""

    def __init__(self) -> None:
        self._turns: dict[str, _LoggedTurn] = {}
        """By the `uuid` of each of their lines."""
        self._replies: dict[str, tuple[MessageChain, _LoggedTurn]] = {}
        self._latest: dict[str, _LoggedTurn] = {}
        """By sub-agent. A line whose parent is missing follows this one."""

    def add(self, record: JsonObject) -> MessageChain | None:
        """Take in a line. If it is part of a reply, returns the history that ends with that reply."""
        kind, uuid, thread = record.get("type"), as_text(record.get("uuid")), _subagent(record)
        if not uuid and kind not in ("user", "assistant"):
            return None
        if record.get("subtype") == "compact_boundary":
            self._turns, self._replies = {}, {}
        if record.get("subtype") == "compact_boundary" or record.get("parentUuid", "") is None:
            self._latest.pop(thread, None)
        turn = (
            self._turns.get(as_text(record.get("parentUuid")))
            or self._latest.get(thread)
            or _LoggedTurn(None)
        )
        reply = None
        if kind == "assistant" and not record.get("isApiErrorMessage"):
            reply, turn = self._add_to_reply(record, turn)
        elif message := _user_message(record) if kind == "user" else _note(record):
            if kind == "user" and not message.results:
                turn = _LoggedTurn(turn.end)  # a rewind goes back to before the user's message
            turn.end = MessageChain(message, turn.end)
        self._latest[thread] = turn
        if uuid:
            self._turns[uuid] = turn
        return reply

    def _add_to_reply(self, record: JsonObject, after: _LoggedTurn) -> tuple[MessageChain, _LoggedTurn]:
        reply_id = _reply_id(record)
        if not reply_id or reply_id not in self._replies:
            begun = MessageChain(Message(Role.ASSISTANT), after.end)
            self._replies[reply_id] = begun, _LoggedTurn(begun)
        history, turn = self._replies[reply_id]
        if as_text(record.get("uuid")) not in self._turns:  # else the line is a copy
            _add_blocks(history.message, blocks_of(as_object(record.get("message")).get("content")))
        return history, turn


def _text(block: JsonObject) -> str:
    kind = as_text(block.get("type"))
    if kind == "text":
        return as_text(block.get("text"))
    return f"[{kind}]" if kind in ("image", "document") else json_text(block)


def _add_blocks(reply: Message, blocks: list[JsonObject]) -> None:
    for block in blocks:
        if block.get("type") == "tool_use":
            reply.calls += (tool_call(block.get("id"), block.get("name"), block.get("input")),)
        elif block.get("type") in ("thinking", "redacted_thinking"):
            reply.reasoning += as_text(block.get("thinking")) or "[thinking]"
        else:
            reply.parts += (_text(block),)


def _user_message(record: JsonObject) -> Message | None:
    parts, results = [], []
    for block in blocks_of(as_object(record.get("message")).get("content")):
        if block.get("type") == "tool_result":
            text = "\n".join(map(_text, blocks_of(block.get("content"))))
            results.append(ToolResult(as_text(block.get("tool_use_id")), text, bool(block.get("is_error"))))
        else:
            parts.append(_text(block))
    return Message(Role.USER, tuple(parts), results=tuple(results)) if parts or results else None


def _note(record: JsonObject) -> Message | None:
    """What Claude Code itself added to the prompt. Only newer versions log it as it was sent."""
    notes = map(as_object, as_list(record.get("rendered")))
    blocks = (block for note in notes for block in blocks_of(note.get("content")))
    if not (texts := tuple(map(_text, blocks))):
        return None
    if record.get("renderedRole") != "system":
        return Message(Role.USER, texts)
    bare = (text.removeprefix("<system-reminder>\n").removesuffix("\n</system-reminder>") for text in texts)
    return Message(Role.SYSTEM, tuple(bare))


READER = LogReader(
    agent="claude-code",
    title="Claude Code",
    command="claude",
    folders=_folders,
    patterns=("*.jsonl", f"*{_OWN_CALLS}"),
    recognises=_recognises,
    read=_read,
    headers={"user-agent": "claude-cli/replay"},
)
