"""Turn a request's bytes into a Request, with work that follows what is new in it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

from xxhash import xxh3_128, xxh3_128_digest

from proxy import jsonio
from proxy.agents import Agent, agent_by_headers, conventions_for, rules_in
from proxy.agents.registry import Sender, sender_by_system_text, with_thread
from proxy.bounded import Cache, Memory
from proxy.hashing import short_hash
from proxy.history.attribution import Conventions
from proxy.history.entry import Entry, describe
from proxy.history.history import History, HistoryIndex, Span
from proxy.history.message import Message
from proxy.settings import Settings
from proxy.wire.base import PathInfo, Wire
from proxy.wire.request import Request, Spans, TooDeep, TooMany, Unreadable, find_spans, nesting

_ENTRY_BYTES = 700
_RESUMABLE_BYTES = 2**13
# Clients move cache markers and rebuild tails, so a history can also be taken up a few messages early.
_RESUME_STEPS_BACK = (8, 4, 2, 1, 0)
_UNCOUNTED = attrgetter("uncounted")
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

    def __init__(self, settings: Settings, memory: Memory | None = None) -> None:
        memory = memory or Memory(settings.cache_bytes)
        self._settings = settings
        self._own_rules = rules_in(settings), tuple(settings.observation_patterns)
        self._conventions: dict[Agent | None, Conventions] = {None: conventions_for(None, *self._own_rules)}
        self._requests: Cache[bytes, _CachedRequest] = Cache(memory)
        """By a hash of their start. Most calls continue one of these."""
        self._entries: Cache[bytes, Entry] = Cache(memory)
        """Single messages by their bytes, for histories whose early bytes have changed."""
        self._senders: Cache[tuple[Agent | None, bytes], Sender] = Cache(memory)
        """By the agent that the headers name, and the system text."""

    def read(
        self,
        wire: Wire,
        body: bytes,
        caller: bytes,
        path: PathInfo = _PLAIN_PATH,
        headers: Mapping[str, str] | None = None,
    ) -> Request:
        """Parse a body, or raise Unreadable or OverLimit. Nothing cached is shared between callers."""
        seed = _seed(wire, caller)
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
        request = Request(wire, fields, History(body, index, partial(_decode, wire)), tools, system)
        self._recognise_sender(request, headers or {})
        request.model, request.stream, request.reply_limit = wire.read_options(request, path)
        request.continues_reply = wire.continues_reply(request)
        if tools and tools.deferred:
            loaded = {name for entry in index.entries for name in entry.loads}
            request.loaded_tokens = sum(tokens for name, tokens in tools.deferred if name in loaded)
        request.trigger, request.compacts = (
            trigger,
            bool(trigger) or path.compacts or wire.asks_for_compaction(request),
        )
        return request

    def entries(self, wire: Wire, raws: Sequence[bytes], caller: bytes) -> list[Entry]:
        """The entries of single messages. Raises Unreadable."""
        seed = _seed(wire, caller)
        return [self._entry(raw, seed, wire.decode) for raw in raws]

    def _recognise_sender(self, request: Request, headers: Mapping[str, str]) -> None:
        key = (agent_by_headers(headers), request.system_key)
        if (sender := self._senders.get(key)) is None:
            self._senders.put(key, sender := sender_by_system_text(key[0], request.system_text()))
        if sender.agent not in self._conventions:
            self._conventions[sender.agent] = conventions_for(sender.agent, *self._own_rules)
        request.sender = with_thread(sender, request.history, headers)
        request.history.conventions = self._conventions[sender.agent]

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
            entry = describe(decode(item), self._conventions[None])
            self._entries.put(key, entry, len(raw))  # it holds its text until that is counted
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
        uncounted = filter(None, map(_UNCOUNTED, cached.index.entries))
        self._requests.put(prefix_hash, cached, _ENTRY_BYTES * len(spans) + sum(map(len, uncounted)))


def _seed(wire: Wire, caller: bytes) -> bytes:
    return short_hash(caller + wire.name.encode())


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
