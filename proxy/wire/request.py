"""A request that Pleat could read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from proxy import jsonio
from proxy.history.counting import Tokenizer
from proxy.history.entry import Entry
from proxy.history.history import History, Span
from proxy.wire.spans import splice

if TYPE_CHECKING:
    from proxy.wire.base import Wire

_REQUEST_TOKENS = 3


@dataclass(slots=True)
class Request:
    wire: "Wire"
    fields: dict[str, Span]
    history: History
    tools: Entry | None
    system: Entry | None
    """System text that stands outside the history."""
    model: str = ""
    stream: bool = False
    reply_limit: int = 0
    """0 where the request sets none."""

    def __post_init__(self) -> None:
        self.model, self.stream = jsonio.as_text(self.field("model")), self.field("stream") is True
        for name in reversed(self.wire.reply_limit_fields):
            self.reply_limit = jsonio.as_count(self.field(name)) or self.reply_limit

    @property
    def body(self) -> bytes:
        return self.history.body

    def field(self, name: str) -> Any:
        span = self.fields.get(name)
        try:
            return jsonio.loads(self.body[span[0] : span[1]]) if span else None
        except ValueError:
            return None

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
        """Of the request that this would be with its history cut off there."""
        outside = (self.tools.tokens if self.tools else 0) + (self.system.tokens if self.system else 0)
        return _REQUEST_TOKENS + outside + self.history.tokens(0, end)

    @property
    def fixed_tokens(self) -> int:
        """The system prompt and the tools: what no compaction can touch."""
        return self.tokens_before(self.history.leading)

    @property
    def standing_tokens(self) -> int:
        """Those, and the opening task: what every prompt of the conversation holds."""
        return self.tokens_before(self.history.opening_end)

    @property
    def tokens(self) -> int:
        return self.tokens_before(None)

    def compose(self, items: Sequence[bytes] | None, changes: Mapping[str, object] | None = None) -> bytes:
        """The body with these items for its history (None: its own), and these fields changed."""
        values = {name: jsonio.dumps(value) for name, value in (changes or {}).items()}
        if items is not None:
            values[self.wire.history_field] = b"[%s]" % b",".join(items)
        return splice(self.body, self.fields, values) if values else self.body
