"""A request that Pleat could read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from proxy import jsonio
from proxy.agents.senders import UNKNOWN_SENDER, Sender
from proxy.history.counting import Tokenizer
from proxy.history.entry import Entry
from proxy.history.history import History, Span
from proxy.wire.base import Wire
from proxy.wire.spans import splice

_REQUEST_TOKENS = 3


@dataclass(slots=True)
class Request:
    """A request's body, with its fields and messages located. `RequestReader` makes it."""

    wire: Wire
    fields: dict[str, Span]
    """Where each top-level field's value lies in the body."""
    history: History
    tools: Entry | None
    system: Entry | None
    """System text that stands outside the history."""
    sender: Sender = UNKNOWN_SENDER
    model: str = ""
    stream: bool = False
    reply_limit: int = 0
    """The most tokens that the reply may have, or 0 where the request sets no limit."""
    loaded_tokens: int = 0
    """The definitions of the deferred tools that the history has loaded."""
    compacts: bool = False
    """The client asks the provider to compact the history, not for a reply."""
    trigger: bytes = b""
    """An item that asks for that. It must stay last, so it is no part of `history`."""
    unmarked: "Request | None" = None
    """The request as the client sent it, where Pleat has added cache markers to make this one."""

    @property
    def body(self) -> bytes:
        return self.history.body

    def field(self, name: str) -> Any:
        """The value of a top-level field, or None."""
        span = self.fields.get(name)
        try:
            return jsonio.loads(self.body[span[0] : span[1]]) if span else None
        except ValueError:
            return None

    def system_text(self) -> str:
        """The text of the system field and of the leading system messages."""
        wire, history = self.wire, self.history
        value = self.field(wire.system_field) or self.field(wire.system_field_alias)
        messages = [wire.decode_system(value)] if value else []
        messages += map(history.message, range(history.leading))
        return "\n".join(message.text for message in messages if not message.setting)

    @property
    def system_key(self) -> bytes:
        """A value that requests with the same system text share."""
        leading = self.history.entries[: self.history.leading]
        return b"".join([entry.fingerprint for entry in (self.system, *leading) if entry])

    def other_fields(self) -> jsonio.JsonObject:
        """A copy of every top-level field but the history.

        Raises ValueError if one cannot be read. To leave it out could drop a rule on where data may go.
        """
        spans = (item for item in self.fields.items() if item[0] != self.wire.history_field)
        return {name: jsonio.loads_exact(self.body[start:end]) for name, (start, end) in spans}

    @property
    def entries(self) -> list[Entry]:
        return [*filter(None, (self.tools, self.system)), *self.history.entries]

    @property
    def uncounted(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.uncounted is not None]

    def count(self, tokenizer: Tokenizer) -> None:
        """Replace rough sizes with counted ones. Takes time in proportion to the text that is new."""
        tokenizer.settle(self.uncounted)
        self.history.add_up()

    def tokens_before(self, end: int | None) -> int:
        """The tokens of this request with its history cut off at `end`."""
        outside = (self.tools.tokens if self.tools else 0) + (self.system.tokens if self.system else 0)
        return _REQUEST_TOKENS + outside + self.loaded_tokens + self.history.tokens(0, end)

    @property
    def fixed_tokens(self) -> int:
        """The tokens of the system prompt and the tools: what no compaction can touch."""
        return self.tokens_before(self.history.leading)

    @property
    def standing_tokens(self) -> int:
        """The fixed tokens and the opening task's: what every prompt of the conversation holds."""
        return self.tokens_before(self.history.opening_end)

    @property
    def tokens(self) -> int:
        return self.tokens_before(None)

    def compose(self, items: Sequence[bytes] | None, changes: Mapping[str, object] | None = None) -> bytes:
        """The body with these items for its history (None: unchanged), and these fields changed."""
        values = {name: jsonio.dumps(value) for name, value in (changes or {}).items()}
        if items is not None:
            values[self.wire.history_field] = b"[%s]" % b",".join(items)
        return splice(self.body, self.fields, values) if values else self.body
