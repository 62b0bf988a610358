"""Qwen Code's chats: records that form a tree, with each sub-agent's in a file of its own.

A call is logged up to twice: as a reply, which has the message, and as an event in the main chat. Calls
that make no reply, such as those that write its memory, have only the event.
"""

import glob
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from proxy.history.message import Message
from proxy.jsonio import JsonObject, as_count, as_list, as_object, as_text
from proxy.replay.logs.files import json_records, small_document, unix_seconds
from proxy.replay.logs.histories import answers_of, extended, reply_of
from proxy.replay.logs.reader import Flaw, LoggedCall, LogReader, MessageChain, Wanted, total_tokens
from proxy.wire.reply import Usage

_KINDS = ("user", "assistant", "tool_result", "system")
_REPLY_COUNTS = (
    "promptTokenCount",
    "cachedContentTokenCount",
    "candidatesTokenCount",
    "thoughtsTokenCount",
    "totalTokenCount",
)
_EVENT_COUNTS = (
    "input_token_count",
    "cached_content_token_count",
    "output_token_count",
    "thoughts_token_count",
    "total_token_count",
)


def _folders(home: Path, environment: Mapping[str, str]) -> list[Path]:
    chosen = environment.get("QWEN_RUNTIME_DIR") or environment.get("QWEN_HOME")
    return [Path(chosen or home / ".qwen") / "projects"]


def _recognises(_: Path, records: list[JsonObject]) -> bool:
    """Claude Code's records look the same, but their messages have `content`."""
    return any(
        "parentUuid" in record and ("parts" in as_object(record.get("message")) or "systemPayload" in record)
        for record in records
    )


def _read(path: Path, wanted: Wanted) -> Iterator[LoggedCall | Flaw]:
    """Joins each event to its reply."""
    waiting: list[LoggedCall] = []
    unjoined: Usage | None = None
    subagents = _Subagents(path, wanted)
    for found in _logged(path, wanted):
        if isinstance(found, Flaw):
            yield found
        elif found.aside and found.subagent:
            yield subagents.joined(found)
        elif found.aside and found.usage == unjoined:
            unjoined = None
        elif found.aside:
            waiting.append(found)
        else:
            fitting = (
                e for e in reversed(waiting) if e.usage == found.usage or not total_tokens(found.usage)
            )
            event = next(fitting, None)
            yield from (other for other in waiting if other is not event)
            waiting, unjoined = [], None if event else found.usage
            call = _joined(event, found) if event else found
            yield call if total_tokens(call.usage) else Flaw("a reply without usage", f"record {found.id}")
    yield from waiting


def _joined(event: LoggedCall, reply: LoggedCall) -> LoggedCall:
    return replace(reply, at_seconds=event.at_seconds, model=event.model or reply.model, usage=event.usage)


class _Subagents:
    """The replies in the files of a chat's sub-agents, which are read when an event needs them."""

    def __init__(self, chat: Path, wanted: Wanted) -> None:
        above = chat.absolute().parents[:2]
        project = next((folder.parent for folder in above if folder.name == "chats"), chat.parent)
        self._folder, self._wanted = project / "subagents", wanted
        self._replies: dict[str, list[LoggedCall]] = {}

    def joined(self, event: LoggedCall) -> LoggedCall:
        """The event with its reply, if one was logged."""
        if event.subagent not in self._replies:
            logged = (found for path in self._files(event) for found in _logged(path, self._wanted))
            self._replies[event.subagent] = [found for found in logged if isinstance(found, LoggedCall)]
        replies = self._replies[event.subagent]
        at = next((at for at, reply in enumerate(replies) if reply.usage == event.usage), None)
        return event if at is None else _joined(event, replies.pop(at))

    def _files(self, event: LoggedCall) -> list[Path]:
        """A fork copies the events and not the files, which stay under the session that made them."""
        files = sorted(self._folder.glob(f"*/agent-{glob.escape(Path(event.subagent).name)}.jsonl"))
        return [file for file in files if file.parent.name == event.session] or files


def _logged(path: Path, wanted: Wanted) -> Iterator[LoggedCall | Flaw]:
    """A file's replies, and its events as asides."""
    tree = _RecordTree()
    noted_model = as_text(as_object(small_document(path.with_suffix(".meta.json"))).get("model"))
    for found in _whole_records(path):
        if isinstance(found, Flaw):
            yield found
            continue
        number, record = found
        session = as_text(record.get("sessionId"))
        history = tree.add(record) if wanted.history(session) else None
        event = as_object(as_object(record.get("systemPayload")).get("uiEvent"))
        is_event = as_text(event.get("event.name")).endswith(".api_response")
        if record.get("type") not in _KINDS:
            yield Flaw("a record of an unknown kind", f"line {number}")
        if not is_event and not _is_reply(record):
            continue
        if (at_seconds := unix_seconds(record.get("timestamp"))) is None or "uuid" not in record:
            yield Flaw("a reply without a time or an id", f"line {number}")
            continue
        call = LoggedCall(
            id=str(record["uuid"]),
            at_seconds=at_seconds - as_count(event.get("duration_ms")) / 1000,
            model=as_text(event.get("model") or record.get("model")) or noted_model,
            usage=_usage(event, _EVENT_COUNTS)
            if is_event
            else _usage(record.get("usageMetadata"), _REPLY_COUNTS),
            session=session,
            subagent=as_text(record.get("agentId") or event.get("subagent_id")) or _agent_in(event),
            project=as_text(record.get("cwd")),
            aside=is_event,
            history=None if is_event else history,
        )
        if not is_event or total_tokens(call.usage):
            yield call


def _whole_records(path: Path) -> Iterator[tuple[int, JsonObject] | Flaw]:
    """A file's records. A sub-agent's tool calls are logged after their reply, and are put back into it."""
    held: tuple[int, JsonObject] | None = None
    for found in json_records(path):
        record = {} if isinstance(found, Flaw) else found[1]
        is_subagents = record.get("type") == "assistant" and "agentId" in record
        if held and is_subagents and "usageMetadata" not in record:
            held[1]["message"] = {"role": "model", "parts": _parts(held[1]) + _parts(record)}
            continue
        if held:
            yield held
        held = found if is_subagents and not isinstance(found, Flaw) else None
        if not held:
            yield found
    if held:
        yield held


def _parts(record: JsonObject) -> list[object]:
    return as_list(as_object(record.get("message")).get("parts"))


def _agent_in(event: JsonObject) -> str:
    """A prompt's id is SESSION#AGENT#ROUND in a sub-agent, and has no agent in the main thread."""
    return as_text(event.get("prompt_id")).partition("#")[2].partition("#")[0]


def _is_reply(record: JsonObject) -> bool:
    return record.get("type") == "assistant" and ("usageMetadata" in record or "subtype" not in record)


def _usage(counts: object, names: tuple[str, ...]) -> Usage:
    prompt, cached, output, thoughts, total = (as_count(as_object(counts).get(name)) for name in names)
    # Google counts thoughts beside the output, and the other providers within it.
    apart = total >= prompt + output + thoughts if total else thoughts > output
    return Usage(
        uncached_tokens=max(0, prompt - cached),
        cache_read_tokens=cached,
        output_tokens=output + thoughts if apart else output,
        reasoning_tokens=thoughts,
    )


class _RecordTree:
    """The history that ends with each record."""

    def __init__(self) -> None:
        self._histories: dict[str, MessageChain | None] = {}
        self._last: MessageChain | None = None

    def add(self, record: JsonObject) -> MessageChain | None:
        # A damaged parent is passed over.
        parent = record.get("parentUuid", "")
        history = None if parent is None else self._histories.get(as_text(parent), self._last)
        payload = as_object(record.get("systemPayload"))
        anew = payload.get("history" if record.get("subtype") == "agent_bootstrap" else "compressedHistory")
        if isinstance(anew, list):
            history = extended(None, (message for content in anew for message in _messages(content)))
        elif record.get("type") != "system" and record.get("subtype") != "realtime_message":
            history = extended(history, _messages(record.get("message")))
        self._last = self._histories[as_text(record.get("uuid"))] = history
        return history


def _messages(value: object) -> list[Message]:
    content = as_object(value)
    return (
        [reply_of(content.get("parts"))]
        if content.get("role") == "model"
        else answers_of(content.get("parts"))
    )


READER = LogReader(
    agent="qwen-code",
    title="Qwen Code",
    command="qwen",
    folders=_folders,
    patterns=("*.jsonl",),
    recognises=_recognises,
    read=_read,
    headers={"user-agent": "QwenCode/0"},
)
