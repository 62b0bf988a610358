"""What is kept of a forwarded prompt, in memory alone, to compare the next one with."""

import sys
from itertools import takewhile
from typing import NamedTuple

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from proxy.compaction import View
from proxy.compactor import Plan
from proxy.history.entry import Entry
from proxy.history.message import Role
from proxy.wire.reply import Usage
from proxy.wire.request import Request
from proxy.wire.tools import ToolDefinition, tool_definitions

_ENTRY_BYTES, _TOOL_BYTES, _PROMPT_BYTES = 200, 200, 1000


class Head(Struct, frozen=True):
    """A prompt's tools and system text. They are decoded only when their fingerprints change."""

    tools_key: bytes
    tools: tuple[ToolDefinition, ...]
    system_key: bytes
    system_text: str


class Prompt(Struct, frozen=True, kw_only=True):
    """One forwarded prompt, with what the provider said of it."""

    at_ms: int
    upstream: str
    model: str
    head: Head
    settings: dict[str, int]
    """A hash of each field that the cache depends on."""
    entries: list[Entry]
    """The client's messages, without the leading system messages."""
    key: bytes
    """A hash of those."""
    newest_start: int
    """Where the newest turn begins among them."""
    checkpoint_id: str
    folded_end: int
    untouched_from: int
    unmarked: bool
    """The provider caches only up to a marker, and the history has none."""
    usage: Usage

    @property
    def size_bytes(self) -> int:
        head_bytes = sys.getsizeof(self.head.system_text) + _TOOL_BYTES * len(self.head.tools)
        return _PROMPT_BYTES + head_bytes + _ENTRY_BYTES * len(self.entries)


def sent_view(plan: Plan) -> View:
    return View(plan.call.request) if plan.call.labels.shadow else plan.view


def prompt_of(plan: Plan, usage: Usage, earlier: Prompt | None) -> Prompt:
    request, labels, view = plan.call.request, plan.call.labels, sent_view(plan)
    history, fields = request.history, request.fields
    return Prompt(
        at_ms=labels.at_ms,
        upstream=labels.upstream,
        model=labels.request_model,
        head=_head(request, earlier.head if earlier else None),
        settings={
            name: xxh3_64_intdigest(request.body[slice(*fields[name])])
            for name in request.wire.cache_settings
            if name in fields
        },
        entries=history.entries[history.leading :],
        key=history.index.chain[-1],
        newest_start=history.newest_start - history.leading,
        checkpoint_id=view.checkpoint_id,
        folded_end=view.layout.folded_end,
        untouched_from=view.end - history.leading,
        unmarked=request.wire.lacks_cache_marker(request),
        usage=usage,
    )


def _head(request: Request, earlier: Head | None) -> Head:
    system = filter(None, [request.system, *request.history.entries[: request.history.leading]])
    tools_key = request.tools.fingerprint if request.tools else b""
    system_key = b"".join([entry.fingerprint for entry in system])
    if earlier and earlier.tools_key == tools_key:
        tools = earlier.tools
    else:
        tools = tuple(tool_definitions(request.field(request.wire.tools_field)))
    text = earlier.system_text if earlier and earlier.system_key == system_key else request.system_text()
    return Head(tools_key, tools, system_key, text)


class Overlap(NamedTuple):
    """How a request goes on from an earlier prompt."""

    messages: int = 0
    """Its messages that are not new, without the leading system text. 0 if it does not go on from it."""
    extends: bool = False
    """They are the earlier prompt's, unless a result has been edited."""


def overlap(earlier: Prompt, request: Request) -> Overlap:
    history, length = request.history, len(earlier.entries)
    entries, leading, starts = history.entries, history.leading, history.turn_starts
    if (
        length
        and leading + length <= len(entries)
        and history.index.chain[leading + length - 1] == earlier.key
    ):
        return Overlap(length, True)
    # If the client has edited or dropped something, what was newest then stands just before the newest turn.
    if earlier.newest_start == length:
        last = earlier.entries[-1].fingerprint if length else b""
        goes_on = len(starts) == 1 and entries[starts[0] - 1].fingerprint == last
    else:
        goes_on = len(starts) > 1 and _reply(entries, starts[-2]) == _reply(
            earlier.entries, earlier.newest_start
        )
    return Overlap(starts[-1] - leading) if goes_on else Overlap()


def _reply(entries: list[Entry], start: int) -> list[bytes]:
    return [e.fingerprint for e in takewhile(lambda e: e.role is Role.ASSISTANT, entries[start:])]
