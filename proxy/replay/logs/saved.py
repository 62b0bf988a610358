"""Turn a saved log into the conversations that it holds."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, cast

from proxy.errors import UserError
from proxy.history.entry import describe
from proxy.history.message import Message, Role
from proxy.jsonio import JsonObject, as_object, as_text
from proxy.replay.log_files import read_log_text, read_values
from proxy.replay.logs.records import unix_seconds
from proxy.simulator import Api, Tool
from proxy.simulator.exchange import canonical, objects
from proxy.transcripts import Transcript, parse_transcript
from proxy.wire import WIRES
from proxy.wire.content import read_parts

UNTIMED_PAUSE_SECONDS = 5.0
_LONGEST_PAUSE_SECONDS = 86_400.0
_WRAPPERS = ("message", "payload", "item", "body", "request")
_TIME_FIELDS = ("timestamp", "time", "created_at")


@dataclass(eq=False)
class Log:
    """A finished conversation. Each assistant message is the reply to one call."""

    name: str
    messages: list[Message]
    tools: Sequence[Tool] = ()
    model: str = ""
    api: Api = "chat"
    seconds: dict[int, float] = field(default_factory=dict)
    """When a message was written, by its position, where the log says so."""
    notes: list[str] = field(default_factory=list)

    @property
    def replies(self) -> list[int]:
        """The position of each reply. A greeting that opens the dialogue answered no call."""
        return [at for at, m in enumerate(self.messages) if m.role is Role.ASSISTANT and at]

    def pauses_seconds(self) -> list[float]:
        """The pause before each call. No cache outlives a day, so longer ones are shortened to that."""
        pauses, latest = [], None
        for at in self.replies:
            known = self.seconds.get(at)
            pause = UNTIMED_PAUSE_SECONDS if known is None or latest is None else max(0.0, known - latest)
            pauses.append(min(pause, _LONGEST_PAUSE_SECONDS))
            latest = known if latest is None else latest + pause
        return pauses


def read_logs(path: Path) -> list[Log]:
    """The conversations in a file. Raises UserError."""
    text = read_log_text(path)
    values, notes = read_values(text, str(path))
    if values and {"format", "api", "fields"} <= as_object(values[0]).keys():
        return [_from_transcript(path.name, parse_transcript(text, str(path)))]
    try:
        records = respelled([v for value in values for v in (value if isinstance(value, list) else [value])])
    except RecursionError:
        raise UserError(
            f"{path} is nested too deeply to be a log; check that it is the right file."
        ) from None
    bodies = [body for body in map(_unwrapped, records) if is_body(body)]
    if bodies:
        logs = _final_forms([_log(path.name, body, items_of(body)) for body in bodies])
    else:
        logs = [_log(path.name, {}, records)]
    if not any(log.messages for log in logs):
        raise UserError(f"{path} holds no messages; give a list of messages, a request body or a transcript.")
    if not any(log.replies for log in logs):
        advice = "; ".join(logs[0].notes) or "give a longer log"
        raise UserError(f"{path} holds no reply of a model, so it has no call to replay; {advice}.")
    logs = [log for log in logs if log.replies]
    logs[0].notes += notes
    return logs if len(logs) == 1 else [replace(g, name=f"{g.name}#{n}") for n, g in enumerate(logs, 1)]


def _from_transcript(name: str, transcript: Transcript) -> Log:
    main = transcript.main_call
    seconds = {str(call["length"]): call.get("at_ms") for call in transcript.main_calls}
    body = {"model": main.get("model")} | main["fields"] | {"seconds": seconds}  # some paths name the model
    return _log(name, body, transcript.items(), cast(Api, main["api"]))


def _unwrapped(record: Any) -> Any:
    """The message or body inside a record.

    Agents' own session files wrap each message in a record with its time.
    """
    if is_item(record) or is_body(record):
        return record
    inner = (as_object(record).get(name) for name in _WRAPPERS)
    return next((found for found in inner if is_item(found) or is_body(found)), record)


def _log(name: str, body: JsonObject, records: list[Any], api: Api | None = None) -> Log:
    items = [_unwrapped(record) for record in records]
    log = Log(name, [], tools_of(body), api=api or api_of(body, items))
    holders = [body, *map(as_object, items), *(as_object(as_object(item).get("payload")) for item in items)]
    log.model = next(filter(None, map(model_of, holders)), "")
    if system := read_parts(system_of(body)):
        log.messages.append(Message(Role.SYSTEM, system))
    given = body.get("seconds")
    seconds = (
        {str(at): time for at, time in enumerate(given)} if isinstance(given, list) else as_object(given)
    )
    skipped, untimed = [], []
    for at, (record, item) in enumerate(zip(records, items, strict=True)):
        message = WIRES[log.api].decode(item)
        if message.role is Role.OTHER or as_object(record).get("issidechain"):
            skipped.append(f"entry {at + 1}, {kind_of(item)}")
            continue
        times = [seconds.get(str(at)), *map(as_object(record).get, _TIME_FIELDS)]
        written = next((time for time in times if time is not None), None)
        if written is not None and unix_seconds(written) is None:
            untimed.append(f"entry {at + 1}, {written!r:.40}")
        _append(log, message, unix_seconds(written))
    faults = {"entries left out as no messages": skipped, "times that are neither ISO nor seconds": untimed}
    log.notes += [
        f"{what}: {len(found)} (the first is {found[0]})" for what, found in faults.items() if found
    ]
    return log


def _append(log: Log, message: Message, seconds: float | None) -> None:
    if message.role is Role.ASSISTANT and message.results:
        # A tool that the provider ran is part of the reply, and needs no answer.
        answered = {result.call_id for result in message.results}
        texts = [f"{call.name} {call.arguments}" for call in message.calls if call.id in answered]
        parts = (*texts, *(result.text for result in message.results), *message.parts)
        calls = tuple(call for call in message.calls if call.id not in answered)
        message = replace(message, parts=parts, calls=calls, results=())
    last = log.messages[-1] if log.messages else None
    if last and last.role is message.role is Role.ASSISTANT:
        last.parts += message.parts
        last.calls += message.calls
        last.reasoning += message.reasoning
        return
    if seconds is not None:
        log.seconds[len(log.messages)] = seconds
    log.messages.append(message)


def _final_forms(logs: list[Log]) -> list[Log]:
    """The logs that no other one extends. A log of requests holds each conversation many times over."""
    seen: set[int] = set()
    kept = []
    for at, log in sorted(enumerate(logs), key=lambda pair: -len(pair[1].messages)):
        chain = [0]
        for message in log.messages:
            if message.role is not Role.SYSTEM:
                chain.append(hash((chain[-1], describe(message).fingerprint)))
        if chain[-1] not in seen:
            kept.append((at, log))
        seen.update(chain)
    return [log for _, log in sorted(kept, key=lambda pair: pair[0])]


_ROLE_NAMES = {"human": "user", "ai": "assistant"}
# Below these keys the names are a tool's own, and their letter case matters.
_FOREIGN = ("arguments", "parameters", "input_schema", "output")
_ITEM_ENDINGS = ("_call", "_output", "reasoning", "additional_tools")
_MESSAGES_PARTS = ("tool_use", "tool_result", "thinking", "redacted_thinking", "image", "document")


def respelled(value: Any) -> Any:
    """A saved value with its field names and roles in lower case, as the providers spell them."""
    if isinstance(value, list):
        return [respelled(inner) for inner in value]
    if not isinstance(value, dict):
        return value
    result = {}
    for written, inner in value.items():
        name = written.strip().lower()
        if name in ("role", "type") and isinstance(inner, str):
            inner = _ROLE_NAMES.get(inner.strip().lower(), inner.strip().lower())
        foreign = name in _FOREIGN or (name == "input" and isinstance(inner, dict))
        result[name] = inner if foreign else respelled(inner)
    return result


def is_item(value: object) -> bool:
    """Whether this is one entry of a history, in any of the formats."""
    return isinstance(value, dict) and ("role" in value or as_text(value.get("type")).endswith(_ITEM_ENDINGS))


def kind_of(item: object) -> str:
    """What an item is, in words for the user."""
    name = next((name for name in ("role", "type") if name in as_object(item)), None)
    return f"with the {name} {as_object(item)[name]!a:.40}" if name else "without a role"


def is_body(value: object) -> bool:
    return not is_item(value) and any(
        isinstance(as_object(value).get(n), list) for n in ("messages", "input")
    )


def items_of(body: JsonObject) -> list[Any]:
    items: list[Any] = body["messages"] if isinstance(body.get("messages"), list) else body["input"]
    return items


def api_of(body: JsonObject, items: list[Any]) -> Api:
    """The format of a saved request.

    `body` is empty where only the items were saved. Plain dialogue reads the same in every format.
    """
    parts = [part for item in objects(items) for part in objects(item.get("content"))]
    kinds = {as_text(part.get("type")) for part in parts}
    roleless = any(is_item(item) and "role" not in item for item in items)
    if isinstance(body.get("input"), list) or roleless or kinds & {"input_text", "output_text"}:
        return "responses"
    if any("tool_call_id" in item or item.get("tool_calls") for item in objects(items)):
        return "chat"
    schemas = any("input_schema" in tool for tool in objects(body.get("tools")))
    return "messages" if body.get("system") or schemas or kinds.intersection(_MESSAGES_PARTS) else "chat"


def model_of(holder: JsonObject) -> str:
    return as_text(holder.get("model")).strip()


def system_of(body: JsonObject) -> Any:
    """The system prompt, where it stands outside the history."""
    geminis = as_object(body.get("systemInstruction") or body.get("system_instruction"))
    return (
        body.get("system")
        or body.get("instructions")
        or [p.get("text") for p in objects(geminis.get("parts"))]
    )


def tools_of(body: JsonObject) -> list[Tool]:
    tools = []
    groups = (objects(tool.get("functionDeclarations")) or [tool] for tool in objects(body.get("tools")))
    for declared in chain.from_iterable(groups):
        tool = as_object(declared.get("function")) or declared
        schema = as_object(
            tool.get("parameters") or tool.get("input_schema") or tool.get("parametersJsonSchema")
        )
        name = as_text(tool.get("name") or tool.get("type"))
        # A tool of another kind keeps its size, which is all that a replay needs of it.
        tools.append(
            Tool(name, as_text(tool.get("description")), schema) if schema else Tool(name, canonical(tool))
        )
    return tools
