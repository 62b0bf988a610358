"""What Pleat reads from a provider's reply."""

from dataclasses import dataclass, field

from proxy.jsonio import JsonObject

NANOS_PER_USD = 10**9


@dataclass(slots=True)
class Usage:
    """What a call used. The first three counts add up to the input; other tokens are part of a total."""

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
    """A provider's reply, whatever format it came in."""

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
