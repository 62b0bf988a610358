"""Tell whether a prompt missed a cache that it should have hit, and why. No text goes into the answer."""

from bisect import bisect_left
from itertools import zip_longest
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct

from proxy.spend.labels import label
from proxy.store.records import MissCause
from proxy.waste.prompts import Prompt
from proxy.wire.tools import ToolDefinition

LEAST_TOKENS = 1024
"""Most providers cache nothing shorter, and a smaller miss is within the error of Pleat's counts."""
_SURELY_CACHED_TOKENS = 4096  # the highest of the providers' minimums
_LEAST_UNEXPLAINED_SHARE = 0.2
_SHORTEST_LIFETIME_SECONDS = 300
_AS_READ = attrgetter("fingerprint", "results_hash", "signed", "overhead_tokens")


class Step(Struct, frozen=True, kw_only=True):
    """A prompt and the one that it goes on from. Sizes are in the provider's tokens."""

    before: Prompt
    after: Prompt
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


class Miss(NamedTuple):
    cause: MissCause
    where: str
    """The words that follow the cause, to make a phrase of it."""


def diagnose(step: Step) -> Miss | None:
    """The cause of a step's miss. None if the cache could not have been expected to hold more."""
    before, after = step.before, step.after
    was_cached = before.usage.input_tokens > before.usage.uncached_tokens
    if step.missed_tokens < LEAST_TOKENS or not (was_cached or step.provider_caches):
        return None
    if (before.upstream, before.model) != (after.upstream, after.model):
        return _model_change(before, after)
    expired = Miss("expired", f"in a pause of {_duration(step.pause_seconds)}")
    if step.pause_seconds >= step.lifetime_seconds and not after.usage.cache_read_tokens:
        return expired  # whatever else changed, the cache was gone
    if step.compacted or before.folded_end != after.folded_end:
        return Miss("compaction", "replaced the start of the history")
    if change := _head_change(step) or _settings_change(before, after) or _history_change(step):
        return change
    if before.unmarked and before.usage.uncached_tokens >= step.missed_tokens / 2:
        return Miss("unmarked", "history is paid for in full") if after.unmarked else None
    if not was_cached and before.usage.input_tokens < _SURELY_CACHED_TOKENS:
        return None
    if step.pause_seconds >= min(step.lifetime_seconds, _SHORTEST_LIFETIME_SECONDS):
        return expired
    if before.checkpoint_id != after.checkpoint_id:
        return Miss("compaction", "replaced the start of the history")
    # A price list can promise a cache that a gateway lacks, so this takes the provider's own word.
    if was_cached and step.missed_tokens >= _LEAST_UNEXPLAINED_SHARE * step.repeated_tokens:
        return Miss("unknown", "cause, with an unchanged prompt")
    return None


def _model_change(before: Prompt, after: Prompt) -> Miss:
    if before.model != after.model:
        return Miss("model", f"changes from {before.model} to {after.model}")
    return Miss("model", f"moves from the upstream {before.upstream} to {after.upstream}")


def _head_change(step: Step) -> Miss | None:
    # A hit beyond the head shows that the provider ignores what changed there, such as a line for billing.
    if step.after.usage.cache_read_tokens > 1.25 * step.head_tokens + LEAST_TOKENS / 4:
        return None
    before, after = step.before.head, step.after.head
    if before.tools != after.tools:
        return Miss("tools", _tools_change(before.tools, after.tools))
    # Chat's output format is read as system text, but the user knows it as a setting.
    if before.system_text != after.system_text and "response_format" not in _changed(step.before, step.after):
        position = _shared_characters(before.system_text, after.system_text) + 1
        return Miss("system", f"text changes near character {position:,}")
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


def _changed(before: Prompt, after: Prompt) -> list[str]:
    return sorted({name for name, _ in before.settings.items() ^ after.settings.items()})


def _settings_change(before: Prompt, after: Prompt) -> Miss | None:
    names = _changed(before, after)
    return Miss("settings", f"change in {' and '.join(names)}") if names else None


def _history_change(step: Step) -> Miss | None:
    before, after = step.before.entries, step.after.entries
    for at in range(step.after.untouched_from, min(len(before), len(after))):
        if _AS_READ(before[at]) != _AS_READ(after[at]):
            number, count = step.leading_messages + at + 1, step.leading_messages + len(after)
            return Miss("history", f"changes at message {number:,} of {count:,}")
    return None


def _shared_characters(one: str, other: str) -> int:
    ends = range(1, min(len(one), len(other)) + 1)
    return bisect_left(ends, True, key=lambda end: one[:end] != other[:end])


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.0f} hours"
