"""Conversations that were saved without their usage: messages, request bodies, or Pleat's own transcripts."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, cast

from proxy import jsonio
from proxy.errors import UserError
from proxy.history.entry import describe
from proxy.history.message import Media, Message, Role
from proxy.jsonio import JsonObject, as_list, as_object, as_text
from proxy.ledger.transcripts import parse_transcript
from proxy.replay.logs.files import HALF_WRITTEN, NO_OBJECT, json_records, unix_seconds
from proxy.replay.logs.histories import extended
from proxy.replay.logs.reader import Flaw, LoggedCall, LogReader, SavedConversation, Wanted
from proxy.simulator import Api, Tool
from proxy.wire import WIRES
from proxy.wire.content import read_parts
from proxy.wire.reply import Usage

_UNTIMED_PAUSE_SECONDS = 5.0
_WRAPPERS = ("message", "payload", "item", "body", "request")
_TIME_FIELDS = ("timestamp", "time", "created_at", "ts")
_MODEL_FIELDS = ("model", "modelid", "model_id", "model_name")
_ROLE_NAMES = {"human": "user", "ai": "assistant"}
# Below these keys the names are a tool's own, and their letter case matters.
_FOREIGN = ("arguments", "parameters", "input_schema", "output")
_ITEM_ENDINGS = ("_call", "_output", "reasoning", "additional_tools")
_MESSAGES_PARTS = ("tool_use", "tool_result", "thinking", "redacted_thinking", "image", "document")


def calls_of(conversation: SavedConversation) -> Iterator[LoggedCall]:
    """A conversation's calls. Their times count from its start, and never run back."""
    history, start, at_seconds, latest = None, 0, 0.0, None
    for at in conversation.replies:
        written = conversation.seconds.get(at)
        pause = _UNTIMED_PAUSE_SECONDS if written is None or latest is None else max(0.0, written - latest)
        at_seconds, latest = at_seconds + pause, written if latest is None else latest + pause
        history, start = extended(history, conversation.messages[start : at + 1]), at + 1
        yield LoggedCall(
            id=str(at),
            at_seconds=at_seconds,
            model=conversation.model,
            usage=Usage(),
            session=conversation.name,
            history=history,
            saved=conversation,
        )


def send_to(conversation: SavedConversation, model: str) -> bool:
    """Give a conversation the format that a client of this model would use. True if it lost media by that."""
    api = conversation.api
    if "claude" in model.lower():
        api = "messages"  # the only way to its cache
    elif api == "messages" and model != conversation.model:
        api = "chat"
    losing = [message for message in conversation.messages if message.media and api != conversation.api]
    for message in losing:
        message.parts = tuple(f"[{part.kind}]" if isinstance(part, Media) else part for part in message.parts)
        message.results = tuple(replace(result, media=()) for result in message.results)
    conversation.api = api
    return bool(losing)


def _recognises(_path: Path, records: list[JsonObject]) -> bool:
    """Whether a file that nobody named looks like one. A named file is simply tried."""
    inner = map(_unwrapped, records)
    return any(_is_body(found) or {"role", "content"} <= found.keys() for found in inner)


def _read(path: Path, _wanted: Wanted) -> Iterator[LoggedCall | Flaw]:
    """A damaged file gives no call, since nothing would show what its histories lack."""
    records, flaws = [], []
    for found in json_records(path):
        if not isinstance(found, Flaw):
            records.append(found[1])
        elif found.problem == NO_OBJECT or (found.problem == HALF_WRITTEN and records):
            flaws.append(replace(found, problem=f"{found.problem} was left out"))
        else:
            yield replace(found, problem=f"{found.problem}; mend it, or save the log again as JSON in UTF-8")
            return
    try:
        conversations = _conversations(path.name, records, flaws)
    except UserError as fault:
        yield Flaw(str(fault))
        return
    answered = [conversation for conversation in conversations if conversation.replies]
    if not any(conversation.messages for conversation in conversations):
        yield Flaw("it holds no messages; give a list of messages, a request body or a transcript")
        return
    if not answered:
        yield Flaw("it holds no reply of a model, so it has no call to replay")
    yield from flaws
    for number, conversation in enumerate(answered, 1):
        if len(answered) > 1:
            conversation.name += f"#{number}"
        yield from calls_of(conversation)


def _conversations(name: str, records: list[JsonObject], flaws: list[Flaw]) -> list[SavedConversation]:
    """The conversations in a file's records. What is left out of them is added to `flaws`."""
    if records and {"format", "api", "fields"} <= records[0].keys():
        lines = b"".join(jsonio.dumps(record) + b"\n" for record in records)
        transcript = parse_transcript(lines.decode(), "the transcript")
        main = transcript.main_call
        seconds = {str(call["length"]): call.get("at_ms") for call in transcript.main_calls}
        # In some formats the path names the model, and not the body.
        body = {"model": main.get("model")} | main["fields"] | {"seconds": seconds}
        return [_conversation(name, body, transcript.items(), flaws, cast(Api, main["api"]))]
    records = _respelled(records)
    bodies = [body for body in map(_unwrapped, records) if _is_body(body)]
    if not bodies:
        return [_conversation(name, {}, records, flaws)]
    return _final_forms([_conversation(name, body, _items_of(body), flaws) for body in bodies])


def _unwrapped(record: Any) -> Any:
    """The message or body inside a record.

    Agents' own session files wrap each message in a record with its time.
    """
    if _is_item(record) or _is_body(record):
        return record
    inner = (as_object(record).get(name) for name in _WRAPPERS)
    return next((found for found in inner if _is_item(found) or _is_body(found)), record)


def _conversation(
    name: str, body: JsonObject, records: list[Any], flaws: list[Flaw], api: Api | None = None
) -> SavedConversation:
    items = [_unwrapped(record) for record in records]
    named = [
        _model_of(as_object(item)) or _model_of(as_object(record))
        for item, record in zip(items, records, strict=True)
    ]
    model = _model_of(body) or next(filter(None, named), "")
    if not _model_of(body) and (others := sorted(set(named) - {model, ""})):
        flaws.append(Flaw(f"it also names {', '.join(others)}, but is all priced as one model"))
    conversation = SavedConversation(name, [], _tools_of(body), model, api or _api_of(body, items))
    if system := read_parts(_system_of(body)):
        conversation.messages.append(Message(Role.SYSTEM, system))
    given = body.get("seconds")
    seconds = as_object(given) or {str(at): time for at, time in enumerate(as_list(given))}
    for at, (record, item) in enumerate(zip(_objects(records), items, strict=True)):
        message = WIRES[conversation.api].decode(item)
        if message.role is Role.OTHER or record.get("issidechain"):
            flaws.append(
                Flaw("an entry that is no message was left out", f"entry {at + 1}, {_kind_of(item)}")
            )
            continue
        times = [seconds.get(str(at)), *map(record.get, _TIME_FIELDS)]
        written = next((time for time in times if time is not None), None)
        if written is not None and unix_seconds(written) is None:
            flaws.append(
                Flaw(
                    "a time that is neither ISO nor seconds was left out", f"entry {at + 1}, {written!r:.40}"
                )
            )
        _append(conversation, message, unix_seconds(written))
    return conversation


def _append(conversation: SavedConversation, message: Message, seconds: float | None) -> None:
    if message.role is Role.ASSISTANT and message.results:
        # A tool that the provider ran is part of the reply, and needs no answer.
        answered = {result.call_id for result in message.results}
        texts = [f"{call.name} {call.arguments}" for call in message.calls if call.id in answered]
        parts = (*texts, *(result.text for result in message.results), *message.parts)
        calls = tuple(call for call in message.calls if call.id not in answered)
        message = replace(message, parts=parts, calls=calls, results=())
    last = conversation.messages[-1] if conversation.messages else None
    if last and last.role is message.role is Role.ASSISTANT:
        last.parts += message.parts
        last.calls += message.calls
        last.reasoning += message.reasoning
        return
    if seconds is not None:
        conversation.seconds[len(conversation.messages)] = seconds
    conversation.messages.append(message)


def _final_forms(conversations: list[SavedConversation]) -> list[SavedConversation]:
    """The conversations that no other one extends.

    A log of requests holds each conversation many times over.
    """
    seen: set[int] = set()
    kept = []
    for at, conversation in sorted(enumerate(conversations), key=lambda pair: -len(pair[1].messages)):
        prefixes = [0]
        for message in conversation.messages:
            if message.role is not Role.SYSTEM:
                prefixes.append(hash((prefixes[-1], describe(message).fingerprint)))
        if prefixes[-1] not in seen:
            kept.append((at, conversation))
        seen.update(prefixes)
    return [conversation for _, conversation in sorted(kept, key=lambda pair: pair[0])]


def _respelled(value: Any) -> Any:
    """A saved value with its field names and roles in lower case, as the providers spell them."""
    if isinstance(value, list):
        return [_respelled(inner) for inner in value]
    if not isinstance(value, dict):
        return value
    result = {}
    for written, inner in value.items():
        name = written.strip().lower()
        if name in ("role", "type") and isinstance(inner, str):
            inner = _ROLE_NAMES.get(inner.strip().lower(), inner.strip().lower())
        foreign = name in _FOREIGN or (name == "input" and isinstance(inner, dict))
        result[name] = inner if foreign else _respelled(inner)
    return result


def _is_item(value: object) -> bool:
    """Whether this is one entry of a history, in any of the formats."""
    return isinstance(value, dict) and ("role" in value or as_text(value.get("type")).endswith(_ITEM_ENDINGS))


def _kind_of(item: object) -> str:
    """What an item is, in words for the user."""
    name = next((name for name in ("role", "type") if name in as_object(item)), None)
    return f"with the {name} {as_object(item)[name]!a:.40}" if name else "without a role"


def _is_body(value: object) -> bool:
    return not _is_item(value) and any(
        isinstance(as_object(value).get(n), list) for n in ("messages", "input")
    )


def _items_of(body: JsonObject) -> list[Any]:
    items: list[Any] = body["messages"] if isinstance(body.get("messages"), list) else body["input"]
    return items


def _api_of(body: JsonObject, items: list[Any]) -> Api:
    """The format of a saved request.

    `body` is empty where only the items were saved. Plain dialogue reads the same in every format.
    """
    parts = [part for item in _objects(items) for part in _objects(item.get("content"))]
    kinds = {as_text(part.get("type")) for part in parts}
    roleless = any(_is_item(item) and "role" not in item for item in items)
    if isinstance(body.get("input"), list) or roleless or kinds & {"input_text", "output_text"}:
        return "responses"
    if any("tool_call_id" in item or item.get("tool_calls") for item in _objects(items)):
        return "chat"
    schemas = any("input_schema" in tool for tool in _objects(body.get("tools")))
    return "messages" if body.get("system") or schemas or kinds.intersection(_MESSAGES_PARTS) else "chat"


def _model_of(holder: JsonObject) -> str:
    """The model that a body or a message names, itself or in an object such as its `modelInfo`."""
    inner = (as_object(value) for name, value in holder.items() if name not in (*_FOREIGN, "input"))
    names = [place.get(field) for place in (holder, *inner) for field in _MODEL_FIELDS]
    names += (as_object(holder.get(field)).get("id") for field in ("model", "modelinfo"))
    # Claude Code marks the replies that it makes up as <synthetic>.
    return next((name for name in map(str.strip, map(as_text, names)) if name and name[0] != "<"), "")


def _system_of(body: JsonObject) -> Any:
    """The system prompt, where it stands outside the history."""
    geminis = as_object(body.get("systemInstruction") or body.get("system_instruction"))
    return (
        body.get("system")
        or body.get("instructions")
        or [p.get("text") for p in _objects(geminis.get("parts"))]
    )


def _tools_of(body: JsonObject) -> list[Tool]:
    tools = []
    groups = (_objects(tool.get("functionDeclarations")) or [tool] for tool in _objects(body.get("tools")))
    for declared in chain.from_iterable(groups):
        tool = as_object(declared.get("function")) or declared
        schema = as_object(
            tool.get("parameters") or tool.get("input_schema") or tool.get("parametersJsonSchema")
        )
        name = as_text(tool.get("name") or tool.get("type"))
        # A tool of another kind keeps its size, which is all that a replay needs of it.
        description, whole = as_text(tool.get("description")), jsonio.dumps(tool, sort_keys=True).decode()
        tools.append(Tool(name, description, schema) if schema else Tool(name, whole))
    return tools


def _objects(values: object) -> list[JsonObject]:
    return list(map(as_object, as_list(values)))


READER = LogReader(
    agent="",
    title="Saved conversations",
    command="",
    folders=lambda _home, _environ: (),
    patterns=("*.json", "*.jsonl", "*.ndjson", "*.gz"),
    recognises=_recognises,
    read=_read,
)
