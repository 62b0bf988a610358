"""What Pleat reads from a provider's reply."""

from dataclasses import dataclass, field
from decimal import Decimal

from proxy.jsonio import JsonObject, as_count, as_object, as_text

NANOS_PER_USD = 10**9
_TICKS_PER_NANO = 10
_LARGEST_COST_USD = 10**6


@dataclass(slots=True)
class Usage:
    """The first three add up to the input. The others are parts of those or of the output."""

    uncached_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    long_cache_write_tokens: int = 0
    input_audio_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0
    output_audio_tokens: int = 0
    web_searches: int = 0

    @property
    def input_tokens(self) -> int:
        return self.uncached_tokens + self.cache_read_tokens + self.cache_write_tokens


@dataclass(slots=True)
class Reply:
    model: str = ""
    usage: Usage | None = None
    cost_nanos: int | None = None
    """What the provider itself says that the call cost."""
    service_tier: str = ""
    region: str = ""
    items: list[JsonObject] = field(default_factory=list)
    """The model's output, as the items that a client would add to its history."""
    finished: bool = False
    """It ended by itself, not at a limit or a filter."""
    closed: bool = True
    """False for a stream that stopped short of its last event, or a body that is not whole JSON."""
    output_counted: bool = True
    """False where the usage dates from before the output was written."""
    deferred: bool = False
    """The work goes on after this reply, so its cost cannot be known here."""
    error: object = None
    """The payload of an error that came with status 200."""


def openai_usage(counts: JsonObject) -> Usage | None:
    """Usage in the Chat Completions or Responses shape, with the variations of compatible servers."""
    if "prompt_tokens" in counts:
        prompt, output = as_count(counts["prompt_tokens"]), as_count(counts.get("completion_tokens"))
        inward, outward = counts.get("prompt_tokens_details"), counts.get("completion_tokens_details")
    else:
        prompt, output = as_count(counts.get("input_tokens")), as_count(counts.get("output_tokens"))
        inward, outward = counts.get("input_tokens_details"), counts.get("output_tokens_details")
    total, inward, outward = as_count(counts.get("total_tokens")), as_object(inward), as_object(outward)
    if not (total or "prompt_tokens" in counts or "input_tokens" in counts):
        return None
    prompt = prompt or max(0, total - output)
    # DeepSeek and Moonshot have their own names for cache reads.
    read = inward.get("cached_tokens") or counts.get("prompt_cache_hit_tokens") or counts.get("cached_tokens")
    read = min(prompt, as_count(read))
    written = inward.get("cache_write_tokens") or counts.get("cache_creation_input_tokens")
    written = min(prompt - read, as_count(written))
    long_lived = as_count(as_object(inward.get("cache_write_tokens_details")).get("ttl_12h_tokens"))
    # xAI and Gemini leave reasoning out of the completion, and show it in the total.
    unlisted = max(0, total - prompt - output)
    return Usage(
        uncached_tokens=prompt - read - written,
        cache_read_tokens=read,
        cache_write_tokens=written,
        long_cache_write_tokens=min(written, long_lived),
        input_audio_tokens=min(prompt - read - written, as_count(inward.get("audio_tokens"))),
        output_tokens=output + unlisted,
        reasoning_tokens=as_count(outward.get("reasoning_tokens")) or unlisted,
        output_audio_tokens=min(output, as_count(outward.get("audio_tokens"))),
    )


def reported_cost_nanos(counts: JsonObject) -> int | None:
    """xAI's ticks, or OpenRouter's credits."""
    if (ticks := _amount(counts.get("cost_in_usd_ticks"), NANOS_PER_USD * _TICKS_PER_NANO)) is not None:
        return round(ticks / _TICKS_PER_NANO)
    usd = _amount(counts.get("cost"))
    if usd is None:
        return None
    if counts.get("is_byok"):  # with the user's own provider key, `cost` is only OpenRouter's fee
        usd += _amount(as_object(counts.get("cost_details")).get("upstream_inference_cost")) or 0
    return round(usd * NANOS_PER_USD)


def _amount(value: object, per_usd: int = 1) -> Decimal | None:
    plausible = type(value) in (int, float) and 0 <= value < _LARGEST_COST_USD * per_usd  # type: ignore[operator]
    return Decimal(str(value)) if plausible else None


def openai_reply(whole: JsonObject, counts: JsonObject) -> Reply:
    """The fields that every OpenAI route has in common."""
    return Reply(
        model=as_text(whole.get("model")),
        usage=openai_usage(counts),
        cost_nanos=reported_cost_nanos(counts),
        service_tier=as_text(whole.get("service_tier")),
    )
