"""The sessions of Cline's CLI: a folder for each, with a file of messages for each agent in it."""

from bisect import bisect_left
from collections.abc import Iterator
from pathlib import Path

from proxy.agents.cline_log_messages import is_message, messages_of
from proxy.agents.log_documents import ITEM, json_members, small_document
from proxy.agents.log_histories import extended, fingerprint, has_tokens, user_message
from proxy.agents.log_records import unix_seconds
from proxy.agents.logs import Found, History, RecordedCall, RecordedUsage, Unread, Wanted
from proxy.history.message import Message
from proxy.jsonio import JsonObject, as_count, as_list, as_object, as_text

SUFFIX = ".messages.json"

_COMPACTED_SHARE = 0.7
"""A prompt that is smaller than this share of the one before has been compacted."""
_LOST_SUMMARY = "Context summary:\n\n[not logged]"


def read_session(path: Path, wanted: Wanted) -> Iterator[Found]:
    folder, own_name = path.absolute().parent, path.name.removesuffix(SUFFIX)
    about = as_object(
        small_document(folder / f"{own_name}.json") or small_document(folder / f"{folder.name}.json")
    )
    # What Cline has imported from another agent is in that agent's logs.
    imported = as_object(as_object(about.get("metadata")).get("importedFrom"))
    since_seconds = unix_seconds(imported.get("importedAt")) or 0
    header: JsonObject = {}
    prompt = _Prompt(as_object(small_document(folder / f"{own_name}.compaction.json")))
    for member in json_members(path, is_message):
        if isinstance(member, Unread):
            yield member
            continue
        name, stored = member
        if name != ITEM:
            header[name] = stored
            continue
        parent = as_text(as_object(header.get("origin")).get("parentThreadId"))
        session = as_text(about.get("session_id")) or parent or as_text(header.get("sessionId")) or own_name
        usage, at_seconds = _usage(as_object(stored.get("metrics"))), unix_seconds(stored.get("ts"))
        is_shown_only = as_object(stored.get("metadata")).get("displayOnly")
        history = prompt.add(stored, usage) if wanted.history(session) and not is_shown_only else None
        if stored["role"] != "assistant" or (at_seconds or 0) < since_seconds:
            continue
        if has_tokens(usage) and at_seconds:
            yield RecordedCall(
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
            yield Unread("a reply without usage or time", f"message {stored.get('id')}")


def _usage(metrics: JsonObject) -> RecordedUsage:
    prompt, read, written = (
        as_count(metrics.get(f"{name}Tokens")) for name in ("input", "cacheRead", "cacheWrite")
    )
    return RecordedUsage(
        uncached_tokens=prompt - read - written if prompt >= read + written else prompt,
        cache_read_tokens=read,
        cache_write_tokens=written,
        output_tokens=as_count(metrics.get("outputTokens")),
    )


class _Prompt:
    """The history as it was sent.

    The log keeps every message, but only the last compaction. An earlier one shows as a fall in the prompt's
    size, and is taken to have kept as many of the newest turns as fit that size.
    """

    def __init__(self, last_compaction: JsonObject) -> None:
        self._compaction = last_compaction
        self._stored_count = 0
        self._messages: list[Message] = []
        self._history: History | None = None
        self._replies: list[tuple[int, int]] = []
        """For each reply: its place in the messages, and how far the prompts have grown in all, in tokens."""
        self._first_tokens = self._last_tokens = self._grown_tokens = 0

    def add(self, stored: JsonObject, usage: RecordedUsage) -> History | None:
        if self._stored_count == self._compaction.get("source_message_count"):
            kept = map(as_object, as_list(self._compaction.get("messages")))
            self._history = extended(None, (one for item in kept for one in messages_of(item, True)))
            self._last_tokens = 0
        if tokens := usage.input_tokens:
            self._note_size(tokens)
        self._stored_count += 1
        added = messages_of(stored, True)
        self._messages += added
        self._history = extended(self._history, added)
        return self._history

    def _note_size(self, tokens: int) -> None:
        self._first_tokens = self._first_tokens or tokens
        if tokens < _COMPACTED_SHARE * self._last_tokens:
            oldest_kept = self._grown_tokens - (tokens - self._first_tokens)
            at = min(
                bisect_left(self._replies, oldest_kept, key=lambda reply: reply[1]) + 1,
                len(self._replies) - 1,
            )
            self._history = extended(
                None, user_message(_LOST_SUMMARY) + self._messages[self._replies[at][0] :]
            )
        elif self._last_tokens:
            self._grown_tokens += max(0, tokens - self._last_tokens)
        self._replies.append((len(self._messages), self._grown_tokens))
        self._last_tokens = tokens
