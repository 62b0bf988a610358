"""opencode's sessions. Each step of the model is a call, and a fork copies messages under new ids."""

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from proxy.agents.logs.documents import ITEM, opening
from proxy.agents.logs.histories import fingerprint, has_tokens
from proxy.agents.logs.reader import Found, LogReader, RecordedCall, RecordedUsage, Unread, Wanted
from proxy.agents.logs.records import unix_seconds
from proxy.agents.opencode import log_stores as stores
from proxy.agents.opencode.log_prompts import Prompt
from proxy.jsonio import JsonObject, as_count, as_list, as_object, as_text

_SQLITE_MARK = b"SQLite format 3\0"
_NEWER_KINDS = ("user", "synthetic", "system", "shell", "compaction", "skill", "idle")


def _folders(home: Path, environment: Mapping[str, str]) -> Iterator[Path]:
    """Not the whole of its folder, which also holds copies of projects and its logins."""
    data = Path(environment.get("XDG_DATA_HOME") or home / ".local/share") / "opencode"
    if chosen := environment.get("OPENCODE_DB"):
        yield data / chosen
    yield from sorted(data.glob("opencode*.db")) or [data / "opencode.db"]
    yield data / "storage/session"
    yield from sorted(data.glob("project/*/storage/session/info"))


def _is_database(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_SQLITE_MARK)) == _SQLITE_MARK


def _is_session_file(path: Path) -> bool:
    return (
        path.match("ses_*.json")
        and path.absolute().parent.parent.name == "session"
        and path.parent.name != "share"
    )


def _recognises(path: Path, records: list[JsonObject]) -> bool:
    if not records and _is_database(path):
        return path.name.startswith("opencode") or stores.has_sessions(path)
    if _is_session_file(path):
        return True
    start = opening(path, records)
    first = as_object(as_object(start.get(ITEM)).get("info"))
    return as_text(first.get("sessionID") or as_object(start.get("info")).get("id")).startswith("ses_")


def _changed_seconds(path: Path) -> float:
    beside = stores.message_folder(path) if _is_session_file(path) else stores.write_ahead_log(path)
    return max(one.stat().st_mtime for one in (path, beside) if one.exists())


def _read(path: Path, wanted: Wanted) -> Iterator[Found]:
    sessions: Iterator[stores.Session | Unread]
    if _is_database(path):
        sessions = stores.in_database(path, wanted)
    else:
        sessions = stores.in_files(path) if _is_session_file(path) else stores.in_export(path)
    for session in sessions:
        yield from [session] if isinstance(session, Unread) else _calls(session, wanted.history(session.root))


def _calls(session: stores.Session, with_history: bool) -> Iterator[Found]:
    """A session that was upgraded is in both sets of tables, not always under the same ids and times."""
    newer = list(_newer_calls(session, Prompt() if with_history else None))
    upgraded = Counter(_spent(call) for call in newer if isinstance(call, RecordedCall))
    for found in _older_calls(session, Prompt() if with_history else None):
        if isinstance(found, RecordedCall) and upgraded[_spent(found)]:
            upgraded[_spent(found)] -= 1
        else:
            yield found
    yield from newer


def _spent(call: RecordedCall) -> str:
    return fingerprint(call.usage, call.model)


def _older_calls(session: stores.Session, prompt: Prompt | None) -> Iterator[Found]:
    for stored in session.messages:
        if isinstance(stored, Unread):
            yield stored
            continue
        info, parts = stored
        id = as_text(info.get("id"))
        if info.get("role") == "assistant":
            for step, tokens in _steps(info, parts):
                yield from _call(
                    session, info, step, _usage(tokens, _reasoning_is_apart(info, tokens)), prompt
                )
            if prompt and info.get("summary") is True and not info.get("error"):
                prompt.compact()
        elif info.get("role") != "user":
            yield Unread("a message of an unknown kind", id)
        elif prompt:
            prompt.add_user(id, parts)


def _newer_calls(session: stores.Session, prompt: Prompt | None) -> Iterator[Found]:
    for message in session.newer_messages:
        if isinstance(message, Unread):
            yield message
            continue
        kind, usage = as_text(message["type"]), _usage(as_object(message.get("tokens")), True)
        if kind == "assistant":
            yield from _call(
                session, message, list(map(as_object, as_list(message.get("content")))), usage, prompt
            )
        elif kind not in _NEWER_KINDS and not kind.endswith("-switched"):
            yield Unread("a message of an unknown kind", message["id"])
        else:
            if has_tokens(usage):
                yield from _call(session, message | {"summary": True}, [], usage, None)
            if prompt:
                prompt.add_newer(message)


def _steps(info: JsonObject, parts: list[JsonObject]) -> Iterator[tuple[list[JsonObject], JsonObject]]:
    """A message's calls, with their tokens. Early versions put several in one, which kept only the last's."""
    ends = [at for at, part in enumerate(parts) if part.get("type") == "step-finish"]
    if len(ends) < 2:
        yield parts, as_object((parts[ends[0]] if ends else {}).get("tokens") or info.get("tokens"))
        return
    for start, end in zip([0, *ends], ends, strict=False):
        yield parts[start:end], as_object(parts[end].get("tokens"))


def _call(
    session: stores.Session,
    info: JsonObject,
    parts: list[JsonObject],
    usage: RecordedUsage,
    prompt: Prompt | None,
) -> Iterator[Found]:
    id, times, error = as_text(info.get("id")), as_object(info.get("time")), as_object(info.get("error"))
    at_seconds = unix_seconds(times.get("created"))
    if at_seconds is None:
        yield Unread("a reply without a time", id)
        return
    kept = not error or error.get("name") == "MessageAbortedError"
    history = prompt.add_reply(id, parts, at_seconds, kept) if prompt else None
    if not has_tokens(usage):
        # One that failed, is still being written or only runs the user's command has no such ending.
        if not error and info.get("finish") in ("stop", "length"):
            yield Unread("a reply without usage", id)
        return
    model = as_text(info.get("modelID") or as_object(info.get("model")).get("id"))
    is_summary = info.get("summary") is True
    yield RecordedCall(
        id=fingerprint(usage, times["created"], times.get("completed"), model),
        at_seconds=at_seconds,
        model=model,
        usage=usage,
        session=session.root,
        subagent="" if session.id == session.root else session.id,
        project=session.folder or as_text(as_object(info.get("path")).get("cwd")),
        aside=is_summary,
        history=None if is_summary else history,
    )


def _reasoning_is_apart(info: JsonObject, tokens: JsonObject) -> bool:
    """Earlier versions kept the provider's count of the output. Only Google's leaves the reasoning out."""
    usage = _usage(tokens, True)
    if total := as_count(tokens.get("total")):
        return total >= usage.input_tokens + usage.output_tokens
    return usage.reasoning_tokens > as_count(tokens.get("output")) or "google" in as_text(
        info.get("providerID")
    )


def _usage(tokens: JsonObject, reasoning_is_apart: bool) -> RecordedUsage:
    cache, reasoning = as_object(tokens.get("cache")), as_count(tokens.get("reasoning"))
    return RecordedUsage(
        uncached_tokens=as_count(tokens.get("input")),
        cache_read_tokens=as_count(cache.get("read")),
        cache_write_tokens=as_count(cache.get("write")),
        output_tokens=as_count(tokens.get("output")) + reasoning * reasoning_is_apart,
        reasoning_tokens=reasoning,
    )


READER = LogReader(
    agent="opencode",
    title="opencode",
    command="opencode",
    folders=_folders,
    patterns=("opencode*.db", "ses_*.json", "session-ses_*.json"),
    recognises=_recognises,
    read=_read,
    changed_seconds=_changed_seconds,
    headers={"user-agent": "opencode/1"},
    uses_responses=True,
)
