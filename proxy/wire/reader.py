"""Turn a request's bytes into a Request, with work that follows what is new in it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from xxhash import xxh3_128, xxh3_128_digest

from proxy import jsonio
from proxy.agents import agent_by_headers, agent_by_system_text, conventions_for, rules_in
from proxy.bounded import BoundedCache
from proxy.history.attribution import Conventions
from proxy.history.entry import Entry, describe, short_hash
from proxy.history.history import History, HistoryIndex, Span
from proxy.history.message import Message
from proxy.settings import Settings
from proxy.wire.base import PathInfo, Wire
from proxy.wire.request import Request, system_text
from proxy.wire.spans import Spans, TooDeep, TooMany, Unreadable, find_spans, nesting

_UNCOUNTED_BYTES = 48 * 2**20
_SWEEP_BYTES = 2**20
_ENTRY_BYTES = 700
_RESUMABLE_BYTES = 2**13
# Clients move cache markers and rebuild tails, so a history can also be taken up a few messages early.
_RESUME_STEPS_BACK = (8, 4, 2, 1, 0)
_PLAIN_PATH = PathInfo()
PrefixHashes = list[tuple[int, bytes]]


class OverLimit(Exception):
    """The request exceeds the limit that this setting holds."""

    def __init__(self, setting: str) -> None:
        self.setting = setting


READER_SETTINGS = (
    "max_messages",
    "max_nesting",
    "observation_patterns",
    "note_patterns",
    "user_answer_tools",
    "instruction_tools",
)
"""The settings that a `RequestReader` is made with, and that a reload can change."""


@dataclass(slots=True)
class _CachedRequest:
    """What is cached of an earlier request, so that parsing can resume where a later one departs from it."""

    fields: dict[str, Span]
    index: HistoryIndex
    stops: list[tuple[int, bytes]]
    """A number of messages, and the hash of the body up to the end of the last of them."""


class RequestReader:
    """A parser of request bodies that caches what it has read, since agents resend their histories."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._own_rules = rules_in(settings), tuple(settings.observation_patterns)
        self._of_any_agent = conventions_for(None, *self._own_rules)
        # Single messages, by their bytes: for histories whose early bytes have changed.
        self._entries: BoundedCache[bytes, Entry] = BoundedCache(settings.cache_bytes // 8)
        # Whole requests, by a hash of their start. Most calls continue one of these.
        self._requests: BoundedCache[bytes, _CachedRequest] = BoundedCache(settings.cache_bytes * 5 // 8)
        self._fresh: list[Entry] = []
        self._fresh_bytes, self._sweep_at_bytes = 0, _SWEEP_BYTES

    def forget_counts(self) -> None:
        """Empty the caches, so that every message is read and counted again."""
        self._entries.clear()
        self._requests.clear()

    def _limit_uncounted_text(self) -> None:
        """Limit the text that uncounted entries hold. A refused request's entries are never counted."""
        fresh = [entry for entry in self._fresh if entry.uncounted]
        size_bytes = sum(len(entry.uncounted or "") + _ENTRY_BYTES for entry in fresh)
        if size_bytes > _UNCOUNTED_BYTES:
            self.forget_counts()
            fresh, size_bytes = [], 0
        self._fresh, self._fresh_bytes = fresh, size_bytes
        self._sweep_at_bytes = 2 * size_bytes + _SWEEP_BYTES

    def read(
        self,
        wire: Wire,
        body: bytes,
        caller: bytes,
        path: PathInfo = _PLAIN_PATH,
        headers: Mapping[str, str] | None = None,
    ) -> Request:
        """Parse a body, or raise Unreadable or OverLimit. Nothing cached is shared between callers."""
        if self._fresh_bytes > self._sweep_at_bytes:
            self._limit_uncounted_text()
        seed = short_hash(caller + wire.name.encode())
        prefixes = _prefix_hashes(body, seed) if len(body) >= _RESUMABLE_BYTES else []
        try:
            fields, index = self._resume(wire, body, prefixes) or self._read_whole(wire, body, seed, prefixes)
            system_span = fields.get(wire.system_field) or fields.get(wire.system_field_alias)
            tools = self._field_entry(body, fields.get(wire.tools_field), seed + b"tools", wire.decode_tools)
            system = self._field_entry(body, system_span, seed + b"system", wire.decode_system)
        except TooDeep:
            raise OverLimit("max_nesting") from None
        except TooMany:
            raise OverLimit("max_messages") from None
        if not index.entries:
            raise Unreadable("the request has no messages")
        trigger, last = b"", len(index.entries) - 1
        if (
            last
            and index.entries[last].server_side
            and wire.is_compaction_trigger(raw := body[slice(*index.spans[last])])
        ):
            trigger, index = raw, index.extended(last, [], [])
        conventions = partial(self._conventions, wire, headers or {}, fields)
        request = Request(
            wire, fields, History(body, index, partial(_decode, wire), conventions), tools, system
        )
        request.model, request.stream, request.reply_limit = wire.read_options(request, path)
        if tools and tools.deferred:
            loaded = {name for entry in index.entries for name in entry.loads}
            request.loaded_tokens = sum(tokens for name, tokens in tools.deferred if name in loaded)
        request.trigger, request.compacts = (
            trigger,
            bool(trigger) or path.compacts or wire.asks_for_compaction(request),
        )
        return request

    def _conventions(
        self, wire: Wire, headers: Mapping[str, str], fields: dict[str, Span], history: History
    ) -> Conventions:
        """The conventions of the agent that sent a history. Most calls never need them."""
        agent = agent_by_headers(headers) or agent_by_system_text(system_text(wire, fields, history))
        return conventions_for(agent, *self._own_rules)

    def _read_whole(
        self, wire: Wire, body: bytes, seed: bytes, prefixes: PrefixHashes
    ) -> tuple[dict[str, Span], HistoryIndex]:
        spans = find_spans(body, wire.history_field, self._settings.max_messages)
        index = self._extend(wire, body, HistoryIndex(seed), 0, spans.items)
        self._remember(body, prefixes, _CachedRequest(spans.fields, index, []), xxh3_128(), 0)
        return spans.fields, index

    def _extend(
        self, wire: Wire, body: bytes, index: HistoryIndex, keep: int, spans: list[Span]
    ) -> HistoryIndex:
        if keep + len(spans) > self._settings.max_messages:
            raise OverLimit("max_messages")
        return index.extended(
            keep, spans, [self._entry(body[a:b], index.seed, wire.decode) for a, b in spans]
        )

    def _field_entry(
        self, body: bytes, span: Span | None, scope: bytes, decode: Callable[[Any], Message]
    ) -> Entry | None:
        raw = body[span[0] : span[1]] if span else b"null"
        return None if raw in (b"null", b"[]", b'""') else self._entry(raw, scope, decode)

    def _entry(self, raw: bytes, scope: bytes, decode: Callable[[Any], Message]) -> Entry:
        key = scope + xxh3_128_digest(raw)
        entry = self._entries.get(key)
        if entry is None:
            # Two levels lie above a message, and the count of brackets bounds the rest.
            room = self._settings.max_nesting - 2
            try:
                item = jsonio.loads(raw)
            except jsonio.TooNested:
                raise TooDeep from None
            except ValueError:
                raise Unreadable("a message is not valid JSON") from None
            if raw.count(b"[") + raw.count(b"{") > room and nesting(item) > room:
                raise TooDeep
            entry = describe(decode(item), self._of_any_agent)
            self._entries.put(key, entry, _ENTRY_BYTES)
            self._fresh.append(entry)
            self._fresh_bytes += len(raw) + _ENTRY_BYTES
        return entry

    # The fast path. A request that begins with the bytes of an earlier one is parsed only from there on.

    def _resume(
        self, wire: Wire, body: bytes, prefixes: PrefixHashes
    ) -> tuple[dict[str, Span], HistoryIndex] | None:
        for _, prefix_hash in prefixes:
            cached = self._requests.get(prefix_hash)
            shared = cached and _shared_start(body, cached)
            if not cached or not shared:
                continue
            keep, hasher = shared
            offset = cached.index.spans[keep - 1][1]
            spans = _spans_after(body, offset, cached.fields, wire.history_field, self._settings.max_messages)
            if spans is None:
                return None
            index = self._extend(wire, body, cached.index, keep, spans.items)
            self._requests.drop(prefix_hash)
            self._remember(body, prefixes, _CachedRequest(spans.fields, index, []), hasher, keep)
            return spans.fields, index
        return None

    def _remember(
        self, body: bytes, prefixes: PrefixHashes, cached: _CachedRequest, hasher: xxh3_128, hashed: int
    ) -> None:
        """Cache a request for resuming. `hasher` has read its body through the first `hashed` messages."""
        spans, view = cached.index.spans, memoryview(body)
        if not spans or spans[-1][1] < _RESUMABLE_BYTES or body[spans[0][0]] != ord("{"):
            return
        offset = spans[hashed - 1][1] if hashed else 0
        for count in sorted({max(1, hashed, len(spans) - back) for back in _RESUME_STEPS_BACK}):
            hasher.update(view[offset : spans[count - 1][1]])
            offset = spans[count - 1][1]
            cached.stops.append((count, hasher.digest()))
        prefix_hash = next(prefix_hash for end, prefix_hash in prefixes if end <= offset)
        self._requests.put(prefix_hash, cached, _ENTRY_BYTES * len(spans))


def _decode(wire: Wire, raw: bytes) -> Message:
    return wire.decode(jsonio.loads_exact(raw))


def _prefix_hashes(body: bytes, seed: bytes) -> PrefixHashes:
    """A hash of the body up to each power of two, farthest first. A continuation shares its history's."""
    view, hasher, found = memoryview(body), xxh3_128(seed), []
    start, end = 0, _RESUMABLE_BYTES
    while end <= len(body):
        hasher.update(view[start:end])
        found.append((end, hasher.digest()))
        start, end = end, 2 * end
    return found[::-1]


def _shared_start(body: bytes, cached: _CachedRequest) -> tuple[int, xxh3_128] | None:
    view, hasher, offset, shared = memoryview(body), xxh3_128(), 0, None
    for count, expected in cached.stops:
        end = cached.index.spans[count - 1][1]
        hasher.update(view[offset:end])
        if hasher.digest() != expected:
            break
        offset, shared = end, (count, hasher.copy())
    return shared


def _spans_after(
    body: bytes, offset: int, earlier: dict[str, Span], history_field: str, most_items: int
) -> Spans | None:
    """Parse the body from the end of a message on, behind a stand-in for all that came before."""
    stand_in = b'{"%s":[{}' % history_field.encode()
    rest = find_spans(stand_in + body[offset:], history_field, most_items)
    shift, start = offset - len(stand_in), earlier[history_field][0]
    fields = {name: span for name, span in earlier.items() if span[0] < start}
    if not fields.keys().isdisjoint(rest.fields):
        return None
    fields |= {name: (a + shift, b + shift) for name, (a, b) in rest.fields.items()}
    fields[history_field] = (start, fields[history_field][1])
    return Spans(fields, [(a + shift, b + shift) for a, b in rest.items[1:]])
