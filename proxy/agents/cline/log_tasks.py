"""The task folders of Cline's editor extension. One file has the usage, and another the messages."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from proxy import jsonio
from proxy.agents.cline.log_messages import is_message, messages_of
from proxy.agents.logs.documents import ITEM, json_members, small_document
from proxy.agents.logs.histories import Rewritable, blocks_of, fingerprint, has_tokens
from proxy.agents.logs.reader import Found, History, RecordedCall, RecordedUsage, Unread, Wanted
from proxy.agents.logs.records import unix_seconds
from proxy.history.message import Message, Role
from proxy.jsonio import JsonObject, as_count, as_list, as_object, as_text

EVENTS_FILE, MESSAGES_FILE = "ui_messages.json", "api_conversation_history.json"

_TOTALS = ("deleted_api_reqs", "subagent_usage")
"""Events that add up calls which were rewound, or made by sub-agents."""
_INPUT_HOLDS_CACHE = ("openai", "litellm", "lmstudio", "fireworks", "hicap", "requesty", "xai", "zai")
"""Providers whose count of the input is stored with the cached tokens in it."""
_FOLDER = re.compile(r"# Current Working Directory \((.+)\) Files")


@dataclass(slots=True)
class _Request:
    event: JsonObject
    counts: JsonObject
    dropped: object = None
    """The first and last message that were cut from its prompt."""


def is_event(item: JsonObject) -> bool:
    return "ts" in item and item.get("type") in ("say", "ask")


def read_task(path: Path, wanted: Wanted) -> Iterator[Found]:
    folder = path.absolute().parent
    events = folder / EVENTS_FILE if path.name == MESSAGES_FILE else path
    models = list(
        map(as_object, as_list(as_object(small_document(folder / "task_metadata.json")).get("model_usage")))
    )
    prompts = _Prompts(folder)
    yield from prompts.load(keep=wanted.history(folder.name))
    project = ""
    for request in _requests(events):
        if isinstance(request, Unread):
            yield request
            continue
        event, counts = request.event, request.counts
        if not project and (named := _FOLDER.search(as_text(counts.get("request")))):
            project = named[1]
        at_seconds = unix_seconds(event["ts"]) or 0
        provider, model = _model(event, models, at_seconds)
        usage, is_total = _usage(counts, provider), event["say"] in _TOTALS
        history = None if is_total else prompts.history(request, at_seconds)
        if has_tokens(usage):
            yield RecordedCall(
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
            yield Unread("a reply without usage", f"event {event['ts']}")


def _requests(path: Path) -> Iterator[_Request | Unread]:
    """Each is held until the next: it is logged before its prompt is cut, and at first before its usage."""
    held: _Request | None = None
    for member in json_members(path, is_event):
        if isinstance(member, Unread):
            yield member
            continue
        event = as_object(member[1])
        if (kind := event.get("say")) in ("api_req_started", *_TOTALS):
            if held:
                yield held
            counts = _counts(event)
            held = _Request(event, counts, event.get("conversationHistoryDeletedRange")) if counts else None
            if not held:
                yield Unread("a damaged request", f"event {event['ts']}")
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


def _model(event: JsonObject, changes: list[JsonObject], at_seconds: float) -> tuple[str, str]:
    """The provider and the model. Older versions note only each change of them."""
    if info := as_object(event.get("modelInfo")):
        return as_text(info.get("providerId")), as_text(info.get("modelId"))
    earlier = [change for change in changes if (unix_seconds(change.get("ts")) or 0) <= at_seconds]
    change = (changes[:1] + earlier or [{}])[-1]
    return as_text(change.get("model_provider_id")), as_text(change.get("model_id"))


def _usage(counts: JsonObject, provider: str) -> RecordedUsage:
    tokens, read, written = (as_count(counts.get(name)) for name in ("tokensIn", "cacheReads", "cacheWrites"))
    holds_cache = provider in _INPUT_HOLDS_CACHE and tokens >= read + written
    return RecordedUsage(
        uncached_tokens=tokens - read - written if holds_cache else tokens,
        cache_read_tokens=read,
        cache_write_tokens=written,
        output_tokens=as_count(counts.get("tokensOut")),
    )


class _Prompts:
    """A task's messages, and what was cut from them or rewritten as it went on."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._stored: list[JsonObject] = []
        self._sent: list[list[Message]] = []
        self._edits: list[tuple[float, int, int, str]] = []
        self._versions = Rewritable()
        self._last_reply = -1

    def load(self, keep: bool) -> Iterator[Unread]:
        """Yields what is wrong with the messages, whether or not they are kept."""
        path = self._folder / MESSAGES_FILE
        if not path.is_file():
            yield Unread("a task without its messages")
            return
        for member in json_members(path, is_message):
            if isinstance(member, Unread):
                yield Unread(member.problem, f"{MESSAGES_FILE} {member.where}".strip())
            elif keep and member[0] == ITEM:
                # The roles alternate. Keep the places of the messages after a lost one.
                if self._stored and self._stored[-1].get("role") == member[1]["role"]:
                    self._stored.append({})
                self._stored.append(member[1])
        if self._stored and self._stored[-1]["role"] == "user":
            self._stored.append({"role": "assistant", "content": ""})  # the last may not be saved
        self._sent = list(map(messages_of, self._stored))
        self._edits = sorted(_edits(small_document(self._folder / "context_history.json")), reverse=True)

    def history(self, request: _Request, at_seconds: float) -> History | None:
        reply = _place(request.event, 2)
        self._last_reply = reply = self._last_reply + 2 if reply is None else reply
        if not 0 <= reply < len(self._sent) or [one.role for one in self._sent[reply]] != [Role.ASSISTANT]:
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
                self._sent[place] = messages_of(self._stored[place])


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
