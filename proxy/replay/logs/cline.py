"""Cline's logs. Both kinds store messages in a form like Anthropic's.

The CLI keeps sessions: a folder for each, with a file of messages for each agent in it. The editor extension,
like the CLI before version 3, keeps tasks: one file has the usage, and another the messages.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from proxy import jsonio
from proxy.history.message import Message, Role, ToolResult
from proxy.jsonio import JsonObject, as_count, as_list, as_object, as_text
from proxy.replay.logs.files import first_records, json_items, small_document, unix_seconds
from proxy.replay.logs.histories import (
    Rewritable,
    UnloggedCompactions,
    blocks_of,
    fingerprint,
    json_text,
    reply_message,
    result_messages,
    shown_text,
    tool_call,
    user_message,
)
from proxy.replay.logs.reader import Flaw, LoggedCall, LogReader, MessageChain, Wanted, total_tokens
from proxy.wire.reply import Usage

_TASKS = "User/globalStorage/saoudrizwan.claude-dev/tasks"
_SUFFIX, _COMPACTION_SUFFIX = ".messages.json", ".compaction.json"
_EVENTS_FILE, _MESSAGES_FILE = "ui_messages.json", "api_conversation_history.json"
_TOTALS = ("deleted_api_reqs", "subagent_usage")
"""Events that add up calls which were rewound, or made by sub-agents."""
_INPUT_HOLDS_CACHE = ("openai", "litellm", "lmstudio", "fireworks", "hicap", "requesty", "xai", "zai")
"""Providers whose count of the input is stored with the cached tokens in it."""
_FOLDER = re.compile(r"# Current Working Directory \((.+)\) Files")
_READ_TOOLS = ("read", "read_files")
_LONGEST_READ_CHARS, _LONGEST_RESULT_CHARS = 50_000, 8_000
_MEDIA = ("image", "document", "file")
_TYPED = re.compile(r"\A<user_input\b[^>]*>(.*)</user_input>\Z", re.DOTALL)
"""The CLI stores the user's words in a tag that it does not send."""


def _folders(home: Path, environment: Mapping[str, str]) -> Iterator[Path]:
    data = Path(
        environment.get("CLINE_DATA_DIR") or Path(environment.get("CLINE_DIR") or home / ".cline") / "data"
    )
    yield Path(environment.get("CLINE_SESSION_DATA_DIR") or data / "sessions")
    yield data / "tasks"
    # VS Code and the editors made from it, on Linux, macOS and Windows, and then their remote servers.
    for settings in (
        Path(environment.get("XDG_CONFIG_HOME") or home / ".config"),
        home / "Library/Application Support",
        Path(environment.get("APPDATA") or home / "AppData/Roaming"),
    ):
        yield from sorted(settings.glob(f"*/{_TASKS}"))
    for servers in (".*-server*", ".vscode-remote"):
        yield from sorted(home.glob(f"{servers}/data/{_TASKS}"))


def _main_file(path: Path) -> Path:
    if path.name == _MESSAGES_FILE:
        return path.with_name(_EVENTS_FILE)
    return path.with_name(path.name.replace(_COMPACTION_SUFFIX, _SUFFIX))


def _recognises(path: Path, records: list[JsonObject]) -> bool:
    if _main_file(path) != path:
        return _main_file(path).is_file()
    first = records[0] if records else {}
    is_session = {"sessionId", "agent", "updated_at"} <= first.keys()
    return (
        is_session
        or _is_event(first)
        or path.name == _EVENTS_FILE
        or (path.name.endswith(_SUFFIX) and not first)
    )


def _read(path: Path, wanted: Wanted) -> Iterator[LoggedCall | Flaw]:
    if path.name == _EVENTS_FILE:
        return _read_task(path, wanted)
    if path.name.endswith(_SUFFIX):
        return _read_session(path, wanted)
    is_task = any(_is_event(found[1]) for found in first_records(path) if not isinstance(found, Flaw))
    return _read_task(path, wanted) if is_task else _read_session(path, wanted)


def _read_session(path: Path, wanted: Wanted) -> Iterator[LoggedCall | Flaw]:
    folder, own_name = path.absolute().parent, path.name.removesuffix(_SUFFIX)
    about = as_object(
        small_document(folder / f"{own_name}.json") or small_document(folder / f"{folder.name}.json")
    )
    # What Cline has imported from another agent is in that agent's logs.
    imported = as_object(as_object(about.get("metadata")).get("importedFrom"))
    since_seconds = unix_seconds(imported.get("importedAt")) or 0
    prompt = _CliPrompt(as_object(small_document(folder / f"{own_name}{_COMPACTION_SUFFIX}")))
    for member in json_items(path, _is_message):
        if isinstance(member, Flaw):
            yield member
            continue
        header, stored = member
        parent = as_text(as_object(header.get("origin")).get("parentThreadId"))
        session = as_text(about.get("session_id")) or parent or as_text(header.get("sessionId")) or own_name
        usage, at_seconds = _session_usage(as_object(stored.get("metrics"))), unix_seconds(stored.get("ts"))
        is_shown_only = as_object(stored.get("metadata")).get("displayOnly")
        history = prompt.add(stored, usage) if wanted.history(session) and not is_shown_only else None
        if stored["role"] != "assistant" or (at_seconds or 0) < since_seconds:
            continue
        if total_tokens(usage) and at_seconds:
            yield LoggedCall(
                id=fingerprint(usage, stored.get("id"), stored["ts"]),
                at_seconds=at_seconds,
                model=as_text(as_object(stored.get("modelInfo")).get("id") or about.get("model")),
                usage=usage,
                session=session,
                subagent="" if header.get("agent", "lead") == "lead" else own_name,
                project=as_text(about.get("cwd")),
                aside=bool(is_shown_only),
                history=history,
            )
        elif not is_shown_only:
            yield Flaw("a reply without usage or time", f"message {stored.get('id')}")


def _session_usage(metrics: JsonObject) -> Usage:
    prompt, read, written = (
        as_count(metrics.get(f"{name}Tokens")) for name in ("input", "cacheRead", "cacheWrite")
    )
    return Usage(
        uncached_tokens=prompt - read - written if prompt >= read + written else prompt,
        cache_read_tokens=read,
        cache_write_tokens=written,
        output_tokens=as_count(metrics.get("outputTokens")),
    )


class _CliPrompt:
    """The history as it was sent. The log keeps every message, but notes only the last compaction."""

    def __init__(self, last_compaction: JsonObject) -> None:
        self._compaction, self._earlier = last_compaction, UnloggedCompactions()
        self._stored_count = 0
        self._messages: list[Message] = []
        self._versions = Rewritable()

    def add(self, stored: JsonObject, usage: Usage) -> MessageChain | None:
        """Returns the history that ends with it, if it is a reply that was paid for."""
        if self._stored_count == self._compaction.get("source_message_count"):
            kept = map(as_object, as_list(self._compaction.get("messages")))
            self._messages = [message for item in kept for message in _messages_of(item, clips_results=True)]
            self._earlier = UnloggedCompactions()
        self._stored_count += 1
        self._messages += _messages_of(stored, clips_results=True)
        if not usage.input_tokens:
            return None
        return self._versions.of(self._earlier.sent(self._messages, usage.input_tokens))


@dataclass(slots=True)
class _TaskRequest:
    event: JsonObject
    counts: JsonObject
    dropped: object = None
    """The first and last message that were cut from its prompt."""


def _is_event(item: JsonObject) -> bool:
    return "ts" in item and item.get("type") in ("say", "ask")


def _read_task(path: Path, wanted: Wanted) -> Iterator[LoggedCall | Flaw]:
    folder = path.absolute().parent
    about = as_object(small_document(folder / "task_metadata.json"))
    models = list(map(as_object, as_list(about.get("model_usage"))))
    prompts = _TaskPrompts(folder)
    yield from prompts.load(keep=wanted.history(folder.name))
    project = ""
    for request in _requests(path):
        if isinstance(request, Flaw):
            yield request
            continue
        event, counts = request.event, request.counts
        if not project and (named := _FOLDER.search(as_text(counts.get("request")))):
            project = named[1]
        at_seconds = unix_seconds(event["ts"]) or 0
        is_total = event["say"] in _TOTALS
        reply, history = ({}, None) if is_total else prompts.reply_to(request, at_seconds)
        provider, model = _model(event.get("modelInfo") or reply.get("modelInfo"), models, at_seconds)
        usage = _task_usage(counts, provider)
        if total_tokens(usage):
            yield LoggedCall(
                id=fingerprint(usage, event["ts"]),
                at_seconds=at_seconds,
                model=model,
                usage=usage,
                session=folder.name,
                project=project,
                output_is_short="cancelReason" in counts,
                aside=is_total,
                history=history,
            )
        elif "tokensIn" in counts and not is_total and "cancelReason" not in counts:
            yield Flaw("a reply without usage", f"event {event['ts']}")


def _requests(path: Path) -> Iterator[_TaskRequest | Flaw]:
    """Each is held until the next: it is logged before its prompt is cut, and at first before its usage."""
    held: _TaskRequest | None = None
    for member in json_items(path, _is_event):
        if isinstance(member, Flaw):
            yield member
            continue
        event = member[1]
        if (kind := event.get("say")) in ("api_req_started", *_TOTALS):
            if held:
                yield held
            counts = _counts(event)
            held = (
                _TaskRequest(event, counts, event.get("conversationHistoryDeletedRange")) if counts else None
            )
            if not held:
                yield Flaw("a damaged request", f"event {event['ts']}")
        elif held and kind == "api_req_finished":
            held.counts |= _counts(event)
        elif held and event.get("conversationHistoryIndex") == _place(held.event, 1):
            held.dropped = event.get("conversationHistoryDeletedRange")
    if held:
        yield held


def _place(event: JsonObject, later: int) -> int | None:
    """A place among the messages, counted from the last one before an event."""
    last = event.get("conversationHistoryIndex")
    return last + later if isinstance(last, int) else None


def _counts(event: JsonObject) -> JsonObject:
    try:
        return as_object(jsonio.loads(as_text(event.get("text"))))
    except ValueError:
        return {}


def _model(noted: object, changes: list[JsonObject], at_seconds: float) -> tuple[str, str]:
    """The provider and the model. Older versions note only each change of them."""
    if info := as_object(noted):
        return as_text(info.get("providerId")), as_text(info.get("modelId"))
    earlier = [change for change in changes if (unix_seconds(change.get("ts")) or 0) <= at_seconds]
    change = (changes[:1] + earlier or [{}])[-1]
    return as_text(change.get("model_provider_id")), as_text(change.get("model_id"))


def _task_usage(counts: JsonObject, provider: str) -> Usage:
    tokens, read, written = (as_count(counts.get(name)) for name in ("tokensIn", "cacheReads", "cacheWrites"))
    holds_cache = provider in _INPUT_HOLDS_CACHE and tokens >= read + written
    return Usage(
        uncached_tokens=tokens - read - written if holds_cache else tokens,
        cache_read_tokens=read,
        cache_write_tokens=written,
        output_tokens=as_count(counts.get("tokensOut")),
    )


class _TaskPrompts:
    """A task's messages, and what was cut from them or rewritten as it went on."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._stored: list[JsonObject] = []
        self._sent: list[list[Message]] = []
        self._edits: list[tuple[float, int, int, str]] = []
        self._versions = Rewritable()
        self._last_reply = -1

    def load(self, keep: bool) -> Iterator[Flaw]:
        """Yields what is wrong with the messages, whether or not their histories are wanted."""
        path = self._folder / _MESSAGES_FILE
        if not path.is_file():
            yield Flaw("a task without its messages")
            return
        for member in json_items(path, _is_message):
            if isinstance(member, Flaw):
                yield Flaw(member.problem, f"{_MESSAGES_FILE} {member.where}".strip())
            else:
                # The roles alternate. Keep the places of the messages after a lost one.
                if self._stored and self._stored[-1].get("role") == member[1]["role"]:
                    self._stored.append({})
                self._stored.append(member[1])
        if self._stored and self._stored[-1]["role"] == "user":
            self._stored.append({"role": "assistant", "content": ""})  # the last may not be saved
        if keep:
            self._sent = list(map(_messages_of, self._stored))
            self._edits = sorted(_edits(small_document(self._folder / "context_history.json")), reverse=True)

    def reply_to(self, request: _TaskRequest, at_seconds: float) -> tuple[JsonObject, MessageChain | None]:
        """The next request's reply as it is stored, and the history that ends with it."""
        place = _place(request.event, 2)
        self._last_reply = place = self._last_reply + 2 if place is None else place
        stored = self._stored[place] if 0 <= place < len(self._stored) else {}
        return stored, self._history(place, request, at_seconds)

    def _history(self, reply: int, request: _TaskRequest, at_seconds: float) -> MessageChain | None:
        if not 0 <= reply < len(self._sent) or [said.role for said in self._sent[reply]] != [Role.ASSISTANT]:
            return None
        self._edit(at_seconds)
        turns = self._sent[: reply + 1]
        match request.dropped:
            case [int(), int(last)] if 2 <= last < reply:
                # The first exchange always stays. Results whose calls have gone are left out.
                first = [message for message in turns[last + 1] if not message.results]
                turns = [*turns[:2], first, *turns[last + 2 :]]
        return self._versions.of([message for turn in turns for message in turn])

    def _edit(self, at_seconds: float) -> None:
        """Make the edits that bear the time of an earlier request."""
        while self._edits and self._edits[-1][0] < at_seconds:
            _, place, block, text = self._edits.pop()
            blocks = blocks_of(self._stored[place].get("content")) if 0 <= place < len(self._stored) else []
            if 0 <= block < len(blocks):
                blocks[block] |= {"content" if blocks[block].get("type") == "tool_result" else "text": text}
                self._stored[place]["content"] = blocks
                self._sent[place] = _messages_of(self._stored[place])


def _edits(document: object) -> Iterator[tuple[float, int, int, str]]:
    """Each edit's time, message, block and new text."""
    for place, edited in _pairs(document):
        blocks = as_list(edited)[-1:]
        for block, changes in _pairs(blocks[0] if blocks else None):
            for change in as_list(changes):
                match change:
                    case [int(at_ms), _, [str(text), *_], *_]:
                        yield at_ms / 1000, place, block, text


def _pairs(value: object) -> list[tuple[int, object]]:
    """The entries of a map by number, as JavaScript writes one."""
    return [
        (pair[0], pair[1]) for pair in map(as_list, as_list(value)) if len(pair) == 2 and type(pair[0]) is int
    ]


def _is_message(item: JsonObject) -> bool:
    return "role" in item and "content" in item


def _messages_of(stored: JsonObject, clips_results: bool = False) -> list[Message]:
    """With `clips_results`, long output loses its middle, as when the CLI sends it."""
    blocks = blocks_of(stored.get("content"))
    if stored.get("role") == "assistant":
        calls = (block for block in blocks if block.get("type") == "tool_use")
        return [
            reply_message(
                (as_text(block.get("text")) for block in blocks),
                (tool_call(call.get("id"), call.get("name"), call.get("input")) for call in calls),
                (as_text(block.get("thinking")) for block in blocks),
            )
        ]
    results = (_result(block, clips_results) for block in blocks if block.get("type") == "tool_result")
    words = (
        as_text(block.get("content")) or shown_text(block)
        for block in blocks
        if block.get("type") != "tool_result"
    )
    return result_messages(results) + user_message(*(_TYPED.sub(r"\1", text) for text in words))


def _result(block: JsonObject, clips: bool) -> ToolResult:
    longest = _LONGEST_READ_CHARS if block.get("name") in _READ_TOOLS else _LONGEST_RESULT_CHARS
    content = _shown(block.get("content"), longest if clips else None)
    blocks = blocks_of(content)
    # The CLI's own tools return lists of objects, which are sent as JSON.
    is_typed = all("type" in inner for inner in blocks)
    text = "\n".join(map(shown_text, blocks)) if is_typed else json_text(content)
    return ToolResult(as_text(block.get("tool_use_id")), text, bool(block.get("is_error")))


def _shown(value: object, longest_chars: int | None) -> object:
    if isinstance(value, list):
        return [_shown(item, longest_chars) for item in value]
    if isinstance(value, dict):
        if value.get("type") in _MEDIA:
            return as_text(value.get("content")) or shown_text(value)
        return {name: _shown(item, longest_chars) for name, item in value.items()}
    if isinstance(value, str) and longest_chars and len(value) > longest_chars:
        mark = f"\n\n...[truncated {len(value) - longest_chars} chars]...\n\n"
        kept = (longest_chars - len(mark)) // 2
        return value[:kept] + mark + value[-kept:]
    return value


READER = LogReader(
    agent="cline",
    title="Cline",
    command="cline",
    own_setup="as the base URL of its provider",
    folders=_folders,
    patterns=(f"*{_SUFFIX}", _EVENTS_FILE),
    recognises=_recognises,
    read=_read,
    main_file=_main_file,
)
