"""What a call spent for nothing: a miss of the provider's cache, and tools that fail or go unused."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from proxy import jsonio
from proxy.bounded import Cache, Memory
from proxy.call import Call
from proxy.compactor import Plan
from proxy.hashing import encoded, short_hash
from proxy.ledger.rows import Waste
from proxy.store.records import MissCause
from proxy.text import label
from proxy.threads import BilledPrompt, Head, first_change
from proxy.upstream.prompt_cache import LEAST_TOKENS, SURELY_CACHED_TOKENS
from proxy.wire.content import ToolDefinition, tool_definitions
from proxy.wire.reply import Reply, Usage
from proxy.wire.request import Request

_LEAST_UNEXPLAINED_SHARE = 0.2
_SHORTEST_LIFETIME_SECONDS = 300
_MISSES_FOR_A_HABIT = 3

_LISTED_FOR_MS = 3_600_000  # rows are deleted in time, so a list is repeated now and then
_MOST_LISTED = 300
_NAME_BYTES = 150
_LEAST_TOOL_TOKENS = 500
_MOST_TURN_BYTES = 2**20  # reading a larger turn would hold up other calls


def compare_with_previous(sent: Plan, reply: Reply, usage: Usage) -> tuple[BilledPrompt, Waste]:
    """The prompt that was sent, and what it missed of the one before it on its thread."""
    before = sent.call.thread.billed
    after = _billed(sent, usage, before.head if before else None)
    # Usage that adds up a server-side tool's passes says little of the prompt itself.
    is_one_pass = reply.prompt_tokens in (None, usage.input_tokens) and not usage.web_searches
    if not (before and is_one_pass and before.conversation == after.conversation):
        return after, Waste()
    if before.usage.input_tokens - usage.cache_read_tokens < LEAST_TOKENS:
        return after, Waste()
    pair = _compared(sent, before, after)
    if not (miss := _diagnose(pair)):
        return after, Waste()
    after = replace(after, misses=(*before.misses, miss.cause)[-_MISSES_FOR_A_HABIT:])
    phrase = " ".join(miss)
    if after.misses.count(miss.cause) == _MISSES_FOR_A_HABIT:
        phrase += " on every call"
    return after, Waste(cache_miss=phrase, cache_miss_cause=miss.cause, cache_miss_tokens=pair.missed_tokens)


def _billed(sent: Plan, usage: Usage, earlier: Head | None) -> BilledPrompt:
    request, labels, view = sent.call.request, sent.call.labels, sent.view
    history, fields = request.history, request.fields
    names = [name for name in request.wire.cache_settings if name in fields]
    return BilledPrompt(
        at_ms=labels.at_ms,
        conversation=labels.conversation,
        upstream=labels.upstream,
        model=labels.request_model,
        head=_head(request, earlier),
        settings={name: xxh3_64_intdigest(request.body[slice(*fields[name])]) for name in names},
        entries=history.entries[history.leading :],
        checkpoint_id=view.checkpoint_id,
        folded_end=view.layout.folded_end,
        untouched_from=view.end - history.leading,
        unmarked=request.wire.lacks_cache_marker(request),
        usage=usage,
    )


def _head(request: Request, earlier: Head | None) -> Head:
    tools_key, system_key = request.tools.fingerprint if request.tools else b"", request.system_key
    if earlier and earlier.tools_key == tools_key:
        tools = earlier.tools
    else:
        tools = tuple(tool_definitions(request.field(request.wire.tools_field)))
    text = earlier.system_text if earlier and earlier.system_key == system_key else request.system_text()
    return Head(tools_key, tools, system_key, text)


def _compared(sent: Plan, before: BilledPrompt, after: BilledPrompt) -> "_Comparison":
    call, usage, history = sent.call, after.usage, sent.call.request.history
    scale = usage.input_tokens / sent.view.tokens()
    # If the client has edited or dropped something, what was newest then stands just before the newest turn.
    is_extended = first_change(before.entries, after.entries) == len(before.entries)
    new_tokens = history.tokens(
        history.leading + len(before.entries) if is_extended else history.newest_start
    )
    rates = call.price.base if call.price else None
    return _Comparison(
        before=before,
        after=after,
        repeated_tokens=min(before.usage.input_tokens, usage.input_tokens - round(scale * new_tokens)),
        head_tokens=round(scale * call.request.fixed_tokens),
        leading_messages=history.leading,
        compacted=sent.switched,
        lifetime_seconds=call.cache.lifetime_seconds,
        provider_caches=usage.input_tokens > usage.uncached_tokens
        or bool(rates and rates.cache_read < rates.input),
    )


class _Comparison(Struct, frozen=True, kw_only=True):
    """A prompt and the one that it goes on from. Sizes are in the provider's tokens."""

    before: BilledPrompt
    after: BilledPrompt
    repeated_tokens: int
    """The part of `after` that is not new."""
    head_tokens: int
    """Its tools and system text."""
    leading_messages: int
    compacted: bool
    lifetime_seconds: float
    provider_caches: bool

    @property
    def missed_tokens(self) -> int:
        return self.repeated_tokens - self.after.usage.cache_read_tokens

    @property
    def pause_seconds(self) -> float:
        return (self.after.at_ms - self.before.at_ms) / 1000


class _Miss(NamedTuple):
    cause: MissCause
    where: str
    """The words that follow the cause, to make a phrase of it."""


def _diagnose(pair: _Comparison) -> _Miss | None:
    """The cause of a miss. None if the cache could not have been expected to hold more."""
    before, after = pair.before, pair.after
    was_cached = before.usage.input_tokens > before.usage.uncached_tokens
    if pair.missed_tokens < LEAST_TOKENS or not (was_cached or pair.provider_caches):
        return None
    if (before.upstream, before.model) != (after.upstream, after.model):
        return _model_change(before, after)
    expired = _Miss("expired", f"in a pause of {_duration(pair.pause_seconds)}")
    if pair.pause_seconds >= pair.lifetime_seconds and not after.usage.cache_read_tokens:
        return expired  # whatever else changed, the cache was gone
    if pair.compacted or before.folded_end != after.folded_end:
        return _Miss("compaction", "replaced the start of the history")
    if change := _head_change(pair) or _settings_change(before, after) or _history_change(pair):
        return change
    if before.unmarked and before.usage.uncached_tokens >= pair.missed_tokens / 2:
        return _Miss("unmarked", "history is paid for in full") if after.unmarked else None
    if not was_cached and before.usage.input_tokens < SURELY_CACHED_TOKENS:
        return None
    if pair.pause_seconds >= min(pair.lifetime_seconds, _SHORTEST_LIFETIME_SECONDS):
        return expired
    if before.checkpoint_id != after.checkpoint_id:
        return _Miss("compaction", "replaced the start of the history")
    # A price list can promise a cache that a gateway lacks, so this takes the provider's own word.
    if was_cached and pair.missed_tokens >= _LEAST_UNEXPLAINED_SHARE * pair.repeated_tokens:
        return _Miss("unknown", "cause, with an unchanged prompt")
    return None


def _model_change(before: BilledPrompt, after: BilledPrompt) -> _Miss:
    if before.model != after.model:
        return _Miss("model", f"changes from {before.model} to {after.model}")
    return _Miss("model", f"moves from the upstream {before.upstream} to {after.upstream}")


def _head_change(pair: _Comparison) -> _Miss | None:
    # A hit beyond the head shows that the provider ignores what changed there, such as a line for billing.
    if pair.after.usage.cache_read_tokens > 1.25 * pair.head_tokens + LEAST_TOKENS / 4:
        return None
    before, after = pair.before.head, pair.after.head
    if before.tools != after.tools:
        return _Miss("tools", _tools_change(before.tools, after.tools))
    # Chat's output format is read as system text, but the user knows it as a setting.
    if before.system_text != after.system_text and "response_format" not in _changed(pair.before, pair.after):
        position = _shared_characters(before.system_text, after.system_text) + 1
        return _Miss("system", f"text changes near character {position:,}")
    return None


def _tools_change(before: tuple[ToolDefinition, ...], after: tuple[ToolDefinition, ...]) -> str:
    if sorted(before) == sorted(after):
        return "change their order"
    old_names, new_names = [tool.name for tool in before], [tool.name for tool in after]
    for verb, names, others in (("gain", new_names, old_names), ("lose", old_names, new_names)):
        if name := next(filter(set(names).difference(others).__contains__, names), ""):
            return f"{verb} {label(name)}"
    at, edited = next((at, new) for at, (old, new) in enumerate(zip_longest(before, after), 1) if old != new)
    return (
        f"change in the definition of {label(edited.name)}"
        if edited and edited.name
        else f"change at number {at}"
    )


def _changed(before: BilledPrompt, after: BilledPrompt) -> list[str]:
    return sorted({name for name, _ in before.settings.items() ^ after.settings.items()})


def _settings_change(before: BilledPrompt, after: BilledPrompt) -> _Miss | None:
    names = _changed(before, after)
    return _Miss("settings", f"change in {' and '.join(names)}") if names else None


def _history_change(pair: _Comparison) -> _Miss | None:
    before, after, start = pair.before.entries, pair.after.entries, pair.after.untouched_from
    at = start + first_change(before[start:], after[start:])
    if at >= min(len(before), len(after)):
        return None
    return _Miss(
        "history",
        f"changes at message {pair.leading_messages + at + 1:,} of {pair.leading_messages + len(after):,}",
    )


def _shared_characters(one: str, other: str) -> int:
    ends = range(1, min(len(one), len(other)) + 1)
    return bisect_left(ends, True, key=lambda end: one[:end] != other[:end])


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.0f} hours"


@dataclass(slots=True)
class ToolSet:
    """One caller's tools of the same names, in whichever conversation."""

    id: str
    unused: dict[str, float]
    """The share of all definitions that each takes."""
    listed_ms: int | None = None

    def note(self, called: Iterable[str], at_ms: int) -> str:
        """Take in some calls. Returns the row's `unused_tools`, which is empty if it has nothing new."""
        gone = [name for name in called if self.unused.pop(label(name), None) is not None]
        if not gone and self.listed_ms is not None and at_ms - self.listed_ms < _LISTED_FOR_MS:
            return ""
        self.listed_ms = at_ms
        return jsonio.dumps(self.unused).decode()


class ToolSets:
    """The sets of tools that this process has seen lately."""

    def __init__(self, memory: Memory) -> None:
        self._sets: Cache[str, ToolSet] = Cache(memory)

    def note(self, call: Call, prompt: BilledPrompt, reply: Reply) -> tuple[str, str]:
        """Take in a call. Returns its row's `tool_set` and `unused_tools`."""
        request, history, before = call.request, call.request.history, call.thread.billed
        if not (request.tools and request.tools.tokens >= _LEAST_TOOL_TOKENS and history.turn_starts):
            return "", ""
        tools, called = self._of(call.labels.caller, prompt.head.tools), []
        if tools.unused:
            seen = len(before.entries) if before and tools.listed_ms is not None else 0
            start = min(history.leading + seen, history.newest_start)
            called = [name for entry in history.entries[start:] for name in entry.called]
            called += [made.name for item in reply.items for made in request.wire.decode(item).calls]
            called += reply.called
        return tools.id, tools.note(called, call.labels.at_ms)

    def _of(self, caller: str, tools: tuple[ToolDefinition, ...]) -> ToolSet:
        names = sorted([tool.name for tool in tools])
        set_id = short_hash(encoded("\0".join([caller, *names]))).hex()[:12]
        if (found := self._sets.get(set_id)) is None:
            total_bytes = sum(tool.size_bytes for tool in tools)
            largest = sorted(tools, key=lambda tool: -tool.size_bytes)[:_MOST_LISTED]
            shares = {label(t.name): round(t.size_bytes / total_bytes, 4) for t in largest if t.name}
            self._sets.put(set_id, found := ToolSet(set_id, shares), _NAME_BYTES * (1 + len(shares)))
        return found


def count_steps(call: Call) -> tuple[int, int]:
    """The steps that a call reports back, and how many failed. A side call only repeats its session's."""
    history = call.request.history
    if not history.turn_starts or call.labels.thread.startswith("side") or call.request.compacts:
        return 0, 0
    if history.size_bytes(history.newest_start, len(history)) > _MOST_TURN_BYTES:
        return 0, 0
    (turn,) = history.turns(len(history.turn_starts))
    return len(turn.actions), sum(action.outcome.failed for action in turn.actions)
