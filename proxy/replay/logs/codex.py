"""Codex's rollouts: the Responses items of one thread, among events that carry the running usage."""

import glob
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path

from proxy.history.message import Message, Role, ToolCall, ToolResult
from proxy.jsonio import JsonObject, as_count, as_list, as_object, as_text
from proxy.replay.logs.files import json_records, unix_seconds
from proxy.replay.logs.histories import json_text
from proxy.replay.logs.reader import Flaw, LoggedCall, LogReader, MessageChain, Wanted, total_tokens
from proxy.wire.reply import Usage, usage_values

_FOLDERS = ("sessions", "archived_sessions")
_LINE_KINDS = ("session_meta", "response_item", "turn_context", "event_msg", "compacted")
_ROLES = {"user": Role.USER, "assistant": Role.ASSISTANT, "developer": Role.SYSTEM, "system": Role.SYSTEM}
# These hold no text of the conversation. A replay restores their size from the usage.
_TEXTLESS_ITEMS = ("additional_tools", "configuration_update", "ghost_snapshot")
_COPYING_PAUSE_SECONDS = 1
"""A fork writes its parent's lines in one go. A longer pause is the first call of its own."""
_MOST_ANCESTORS = 50


def _folders(home: Path, environ: Mapping[str, str]) -> list[Path]:
    return [Path(environ.get("CODEX_HOME") or home / ".codex") / name for name in _FOLDERS]


def _recognises(_path: Path, records: list[JsonObject]) -> bool:
    return any(record.get("type") in _LINE_KINDS and "payload" in record for record in records)


def _read(path: Path, wanted: Wanted) -> Iterator[LoggedCall | Flaw]:
    rollout = _Rollout(path, wanted)
    for found in json_records(path):
        if isinstance(found, Flaw):
            yield found
        else:
            yield from rollout.take(*found)
    yield from rollout.finish()


class _Rollout:
    """One file as it is read. By version, usage comes before its reply, after it, or after the results."""

    def __init__(self, path: Path, wanted: Wanted) -> None:
        self._path, self._wanted = path, wanted
        self._meta: JsonObject = {}
        self._thread = self._session = path.stem
        self._parent = self._subagent = self._model = self._tier = ""
        self._items = _Items(keeps_history=wanted.history(self._session))
        self._seconds = 0.0
        self._is_copying = True
        self._total = Usage()
        self._has_usage = self._has_records = self._has_replies = False
        self._waiting: LoggedCall | None = None
        """A call whose usage came before its reply."""

    def take(self, number: int, record: JsonObject) -> Iterator[LoggedCall | Flaw]:
        payload = as_object(record.get("payload"))
        seconds = unix_seconds(record.get("timestamp")) or self._seconds
        if self._seconds and seconds - self._seconds > _COPYING_PAUSE_SECONDS:
            self._is_copying = False
        self._seconds = seconds
        match record.get("type"), payload.get("type"):
            case "session_meta", _:
                yield from self._take_meta(payload)
            case "turn_context", _:
                self._model = as_text(payload.get("model")) or self._model
                self._tier = as_text(payload.get("service_tier"))
            case "response_item", _:
                if not _is_known(payload):
                    yield Flaw("an item of an unknown kind", f"line {number}")
                if _is_models(payload):
                    self._has_replies = True
                elif self._waiting:
                    yield from self._stop_waiting()
            case "compacted", _:
                yield from self._stop_waiting()
            case "token_usage_record", _:
                self._has_records = True
                self._model = as_text(payload.get("model")) or self._model
                if payload.get("thread_id", self._thread) == self._thread:
                    yield from self._take_usage(
                        number, payload.get("thread_token_usage"), payload.get("usage")
                    )
            case "event_msg", "token_count" if not self._has_records and payload.get("info"):
                info = as_object(payload["info"])
                yield from self._take_usage(
                    number, info.get("total_token_usage"), info.get("last_token_usage")
                )
        self._items.take(record)

    def finish(self) -> Iterator[LoggedCall | Flaw]:
        yield from self._stop_waiting()
        if self._has_replies and not self._has_usage and not self._parent:
            yield Flaw("replies without usage")

    def _take_meta(self, meta: JsonObject) -> Iterator[Flaw]:
        if self._meta:  # the parent's, copied with its lines
            if meta.get("id") != self._thread:
                self._parent = self._parent or as_text(meta.get("id"))
            return
        self._meta, self._thread = meta, as_text(meta.get("id")) or self._thread
        self._parent = as_text(meta.get("forked_from_id"))
        spawn = as_object(as_object(as_object(meta.get("source")).get("subagent")).get("thread_spawn"))
        spawner = as_text(meta.get("parent_thread_id") or spawn.get("parent_thread_id"))
        self._session = (as_text(meta.get("session_id")) or spawner) if spawner else self._thread
        self._subagent = self._thread if spawner else ""
        self._items = _Items(keeps_history=self._wanted.history(self._session))
        if base := as_object(meta.get("history_base")):
            if not _rollout_of(as_text(base.get("thread_id")), self._path):
                self._items.keeps_history = False
                yield Flaw("a fork whose parent's log is gone")
            elif self._items.keeps_history:
                for record in _base_records(base, self._path, _MOST_ANCESTORS):
                    self._items.take(record)

    def _take_usage(
        self, number: int, total_counts: object, last_counts: object
    ) -> Iterator[LoggedCall | Flaw]:
        self._has_usage = True
        if not isinstance(as_object(last_counts or total_counts).get("input_tokens"), int | float):
            yield Flaw("usage in an unknown form", f"line {number}")
            return
        before, total = self._total, _usage(total_counts)
        if total_counts and total == before:
            return
        self._total = total
        usage = _usage(last_counts) if last_counts else _growth(before, total)
        if not total_tokens(usage):
            return
        reply = self._items.claim_reply()
        if self._is_parents(total):
            return
        yield from self._stop_waiting()
        call = LoggedCall(
            id=f"{self._thread} {usage_values(total) if total_counts else number} {total_tokens(usage)}",
            at_seconds=self._seconds or self._path.stat().st_mtime,
            model=self._model,
            usage=usage,
            session=self._session,
            subagent=self._subagent,
            forked_from=self._parent,
            service_tier=self._tier,
            project=as_text(self._meta.get("cwd")),
        )
        if reply:
            call.history = reply if self._items.keeps_history else None
            yield call
        else:
            self._waiting = call

    def _stop_waiting(self) -> Iterator[LoggedCall]:
        if call := self._waiting:
            self._waiting, reply = None, self._items.claim_reply()
            call.aside, call.history = not reply, reply if self._items.keeps_history else None
            yield call

    def _is_parents(self, total: Usage) -> bool:
        """Whether a count was copied from the parent, under a new time. Records name their thread instead."""
        if not self._parent or self._has_records:
            return False
        return (
            self._is_copying if self._parents_totals is None else usage_values(total) in self._parents_totals
        )

    @cached_property
    def _parents_totals(self) -> frozenset[tuple[int, ...]] | None:
        path = _rollout_of(self._parent, self._path)
        return _totals_in(path, path.stat().st_size) if path else None


class _Items:
    """A thread's history as its lines build it. Without `keeps_history` it follows only where replies are."""

    def __init__(self, *, keeps_history: bool) -> None:
        self.keeps_history = keeps_history
        self._end: MessageChain | None = None
        self._unclaimed: MessageChain | None = None
        """The latest reply, until a usage is matched with it."""

    def take(self, record: JsonObject) -> None:
        payload = as_object(record.get("payload"))
        match record.get("type"), payload.get("type"):
            case "response_item", _:
                self._add(payload)
            case "compacted", _:
                self._end = None
                summary = {"type": "message", "role": "user", "content": payload.get("message")}
                for item in as_list(payload.get("replacement_history")) or [summary]:
                    self._add(as_object(item))
                self._unclaimed = None
            case "event_msg", "thread_rolled_back":
                self._roll_back(as_count(payload.get("num_turns")))

    def claim_reply(self) -> MessageChain | None:
        reply, self._unclaimed = self._unclaimed, None
        return reply

    def _add(self, item: JsonObject) -> None:
        if item.get("type") in _TEXTLESS_ITEMS:
            return
        if not self.keeps_history:
            self._end = None
        if _is_models(item):
            if self._unclaimed is None or self._unclaimed is not self._end:
                self._end = self._unclaimed = MessageChain(Message(Role.ASSISTANT), self._end)
            if self.keeps_history:
                _add_to_reply(self._unclaimed.message, item)
            return
        if item.get("role") == "user":
            self._unclaimed = None  # it was interrupted, or inherited
        if self.keeps_history:
            self._end = MessageChain(_message(item), self._end)

    def _roll_back(self, user_turns: int) -> None:
        while user_turns and self._end:
            if self._end.message.role is Role.USER:
                user_turns -= 1
            self._end = self._end.before


def _is_known(item: JsonObject) -> bool:
    kind = as_text(item.get("type"))
    return kind in _TEXTLESS_ITEMS or kind.endswith(
        ("message", "reasoning", "_call", "_output", "compaction", "compaction_summary")
    )


def _is_models(item: JsonObject) -> bool:
    return item.get("role") == "assistant" or as_text(item.get("type")).endswith(("reasoning", "_call"))


def _texts(content: object) -> tuple[str, ...]:
    if not isinstance(content, list):
        return (json_text(content),) if content else ()
    parts = map(as_object, content)
    return tuple(as_text(part.get("text")) if "text" in part else f"[{part.get('type')}]" for part in parts)


def _add_to_reply(reply: Message, item: JsonObject) -> None:
    kind = as_text(item.get("type"))
    if kind == "reasoning":
        reply.reasoning += "\n".join(_texts(item.get("summary"))) or "[reasoning]"
    elif not kind.endswith("_call"):
        reply.parts += _texts(item.get("content"))
    else:
        name = as_text(item.get("name")) or kind.removesuffix("_call")
        arguments = json_text(item.get("arguments") or item.get("input") or item.get("action") or {})
        if call_id := as_text(item.get("call_id")):
            reply.calls += (ToolCall(call_id, name, arguments),)
        else:  # the provider ran it
            reply.parts += (f"{name} {arguments}",)


def _message(item: JsonObject) -> Message:
    kind = as_text(item.get("type"))
    if kind.endswith("_output"):
        text = "\n".join(_texts(item["output"])) if "output" in item else json_text(item.get("tools"))
        return Message(Role.TOOL, results=(ToolResult(as_text(item.get("call_id")), text),))
    return Message(
        _ROLES.get(as_text(item.get("role")), Role.USER), _texts(item.get("content") or f"[{kind}]")
    )


def _usage(reported: object) -> Usage:
    counts = as_object(reported)
    read, written = (
        as_count(counts.get(name)) for name in ("cached_input_tokens", "cache_write_input_tokens")
    )
    return Usage(
        uncached_tokens=max(0, as_count(counts.get("input_tokens")) - read - written),
        cache_read_tokens=read,
        cache_write_tokens=written,
        output_tokens=as_count(counts.get("output_tokens")),
        reasoning_tokens=as_count(counts.get("reasoning_output_tokens")),
    )


def _growth(before: Usage, after: Usage) -> Usage:
    began_again = total_tokens(after) < total_tokens(before)
    return after if began_again else replace(after.beyond(before), requests=1)


def _rollout_of(thread: str, beside: Path) -> Path | None:
    """Another thread's file: in this one's folder, or elsewhere in the same home of Codex."""
    name = f"rollout-*{glob.escape(thread)}.jsonl*"
    if not thread or "/" in thread:
        return None
    home = next((folder.parent for folder in beside.absolute().parents if folder.name in _FOLDERS), None)
    places = [beside.parent.glob(name), *((home / folder).rglob(name) for folder in _FOLDERS if home)]
    return next((path for found in places for path in found if path.name != beside.name), None)


def _records(path: Path) -> Iterator[JsonObject]:
    return (found[1] for found in json_records(path) if not isinstance(found, Flaw))


def _base_records(base: JsonObject, beside: Path, ancestors_left: int) -> Iterator[JsonObject]:
    """The lines that a fork refers to in place of copying them."""
    path = _rollout_of(as_text(base.get("thread_id")), beside) if ancestors_left else None
    for at, record in enumerate(_records(path) if path else ()):
        if as_count(record.get("ordinal")) >= as_count(base.get("end_ordinal_exclusive")):
            return
        if path and not at and (earlier := as_object(as_object(record.get("payload")).get("history_base"))):
            yield from _base_records(earlier, path, ancestors_left - 1)
        yield record


@lru_cache(maxsize=16)  # a parent may have hundreds of sub-agents
def _totals_in(path: Path, _size_bytes: int) -> frozenset[tuple[int, ...]]:
    infos = (as_object(as_object(record.get("payload")).get("info")) for record in _records(path))
    return frozenset(usage_values(_usage(info.get("total_token_usage"))) for info in infos if info)


READER = LogReader(
    agent="codex",
    title="Codex",
    command="codex",
    folders=_folders,
    patterns=("rollout-*.jsonl",),
    recognises=_recognises,
    read=_read,
    headers={"originator": "codex_replay"},
    api="responses",
)
