"""What Pleat reads from a provider's reply."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from operator import add, attrgetter, sub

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
    input_image_tokens: int = 0
    output_image_tokens: int = 0
    audio_seconds: int = 0
    """Audio that is billed by its length."""
    file_searches: int = 0
    requests: int = 1
    """How many requests this adds up. 0 where the provider does not say."""

    @property
    def input_tokens(self) -> int:
        return self.uncached_tokens + self.cache_read_tokens + self.cache_write_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(add, usage_values(self), usage_values(other)))

    def beyond(self, other: "Usage") -> "Usage":
        """The part of this usage that the other does not cover."""
        return Usage(*(max(0, more) for more in map(sub, usage_values(self), usage_values(other))))


USAGE_FIELDS = tuple(found.name for found in fields(Usage))
usage_values = attrgetter(*USAGE_FIELDS)
"""The counts of a `Usage`, or of a row, in order."""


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
    job: str = ""
    """The provider's id for the work, where a later request can fetch its usage."""
    extras: tuple["Reply", ...] = ()
    """Work for this call that another model did, and that `usage` leaves out."""
    cost_omits: tuple[str, ...] = ()
    """Kinds of charge that the call incurred and that no usage measures."""
    winding_down: bool = False
    """A stream's last event ended a piece of output, so that its usage may come next."""
    prompt_tokens: int | None = None
    """The request's own size, where `usage` adds up several passes over it. 0 if the reply does not tell."""
    error: object = None
    """The payload of an error that came with status 200."""
    id: str = ""
    """The provider's id for the reply, in the formats where a later request can continue from it."""
    previous_id: str = ""
    """The reply that it says it continues."""
    called: Sequence[str] = ()
    """The tools that a stream has called, where its items were not read."""
    has_all_items: bool = False
    """`items` is known to be its whole output, as the provider wrote it."""
    unread_chars: int = 0
    """About how much more output a long stream had than `items` holds."""
