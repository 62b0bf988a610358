"""The sessions of Cline's CLI: a folder for each, with a file of messages for each agent in it."""

from collections.abc import Iterator
from pathlib import Path

from proxy.agents.cline.log_messages import is_message, messages_of
from proxy.agents.logs.documents import ITEM, json_members, small_document
from proxy.agents.logs.histories import Rewritable, UnloggedCompactions, fingerprint, has_tokens
from proxy.agents.logs.reader import Found, History, RecordedCall, RecordedUsage, Unread, Wanted
from proxy.agents.logs.records import unix_seconds
from proxy.history.message import Message
from proxy.jsonio import JsonObject, as_count, as_list, as_object, as_text

SUFFIX = ".messages.json"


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
    """The history as it was sent. The log keeps every message, but notes only the last compaction."""

    def __init__(self, last_compaction: JsonObject) -> None:
        self._compaction, self._earlier = last_compaction, UnloggedCompactions()
        self._stored_count = 0
        self._messages: list[Message] = []
        self._versions = Rewritable()

    def add(self, stored: JsonObject, usage: RecordedUsage) -> History | None:
        """Returns the history that ends with it, if it is a reply that was paid for."""
        if self._stored_count == self._compaction.get("source_message_count"):
            kept = map(as_object, as_list(self._compaction.get("messages")))
            self._messages = [message for item in kept for message in messages_of(item, clips_results=True)]
            self._earlier = UnloggedCompactions()
        self._stored_count += 1
        self._messages += messages_of(stored, clips_results=True)
        if not usage.input_tokens:
            return None
        return self._versions.of(self._earlier.sent(self._messages, usage.input_tokens))
