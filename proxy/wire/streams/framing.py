"""The interface of a stream framing: how a reply's bytes divide into events."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

from proxy.jsonio import JsonObject


class Framing(ABC):
    """A way of dividing a stream into events. A block is a run of bytes that starts where an event does."""

    event_endings: ClassVar[tuple[bytes, ...]] = ()
    """A block that ends with one of these holds only whole events. This saves a search of most chunks."""

    @abstractmethod
    def is_stream(self, content_type: str, body: bytes) -> bool:
        """Whether a reply that was read whole is a stream in this framing."""

    def of_reply(self, content_type: str, body: bytes = b"", *, asked: bool = False) -> "Framing | None":
        """The framing of a reply that is a stream: this one, or its alternative. `asked`: for a stream."""
        return self if self.is_stream(content_type, body) or (asked and "json" not in content_type) else None

    @abstractmethod
    def whole_events_end(self, block: bytearray, searched: int) -> int:
        """The offset at which the last whole event ends, or 0. None ends in the first `searched` bytes."""

    @abstractmethod
    def split(self, block: bytes, offset: int = 0) -> Iterator[bytes]:
        """Each event's bytes, then whatever is left. Events that end before `offset` may be left out."""

    @abstractmethod
    def payload(self, event: bytes) -> JsonObject:
        """The JSON object in an event. Empty if it holds none."""

    def payloads(self, block: bytes) -> list[JsonObject]:
        return list(filter(None, map(self.payload, self.split(block))))

    def edges(self, stream: bytes, events: int) -> bytes:
        """So many events from each end of a stream. Empty where they cannot be found cheaply."""
        return b""
