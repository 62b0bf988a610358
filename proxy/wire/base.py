"""The interface of a wire format. A new format implements it in `formats/`, and joins `registry.py`."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol

from proxy import jsonio
from proxy.history.entry import Entry
from proxy.history.history import History
from proxy.history.message import Media, Message, Part, Role
from proxy.jsonio import JsonObject
from proxy.wire.framing import Framing
from proxy.wire.reply import Reply
from proxy.wire.vendor import Vendor


class RequestData(Protocol):
    """What a format may read of a request. `wire.request.Request` provides it."""

    history: History
    tools: Entry | None
    system: Entry | None
    model: str
    stream: bool
    reply_limit: int

    def field(self, name: str) -> Any:
        """The value of a top-level field of the body, or None."""

    def other_fields(self) -> JsonObject:
        """A copy of every top-level field but the history."""

    def compose(self, items: Sequence[bytes] | None, changes: Mapping[str, object] | None = None) -> bytes:
        """The body with these items for its history, and these fields changed."""


@dataclass(frozen=True, slots=True)
class PathInfo:
    """What a request's path says about the call."""

    counts_tokens: bool = False
    """The call only counts a prompt's tokens."""
    compacts: bool = False
    """The call asks the provider for a compacted history, not for a reply."""
    model: str = ""
    stream: bool = False


@dataclass(slots=True)
class Item:
    """One or more messages of a forwarded history, as JSON."""

    raw: bytes
    cache_markers: tuple[str, ...] = ()
    written: bool = False
    """Pleat wrote it. It is then a single message."""
    joins: bool = False
    """It is sent as the end of the user's message before it, which is then a single message too."""
    lasts: bool = False
    """It is a single message, and the next checkpoint may leave the prompt as it is up to here."""


@dataclass(frozen=True, slots=True)
class UsageEvent:
    """How to recognise the stream event that `Wire.usage_changes` adds, so that it can be hidden."""

    candidate: re.Pattern[bytes]
    """Matches in the bytes of every such event, and of few others."""
    ruled_out: re.Pattern[bytes]
    """Matches early in an event that is certainly another."""
    confirm: Callable[[JsonObject], bool]


class Wire(ABC):
    """A wire format: one API's paths, and its way of writing requests, replies, streams and errors."""

    name: ClassVar[str]
    """Stored: it is the ledger's `api`, and seeds the hashes of histories."""
    vendor: ClassVar[Vendor]

    history_field: ClassVar[str]
    system_field: ClassVar[str]
    system_field_alias: ClassVar[str] = ""
    """Another spelling of it that the provider takes."""
    tools_field: ClassVar[str]
    system_follows_user: ClassVar[bool] = False
    """A system message inside the history is valid only straight after a user's."""

    caches_whole_messages: ClassVar[bool] = False
    """The provider's cache may not match a message that has grown, so Pleat adds to none that is cached."""

    cache_settings: ClassVar[tuple[str, ...]] = ()
    """The top-level fields whose change can void the provider's cache."""

    framing: ClassVar[Framing]
    last_event: ClassVar[re.Pattern[bytes] | None] = None
    """Finds what may be a stream's closing event, in its bytes. None if streams just stop."""
    usage_event: ClassVar[UsageEvent | None] = None

    # Paths

    @abstractmethod
    def match_path(self, path: str) -> PathInfo | None:
        """Read a path that has lost Pleat's prefixes and a leading `/v1`. None if it is not this format's."""

    def resembles_call_path(self, path: str) -> bool:
        """Whether a path as the client sent it, with any prefixes, ends like a call in this format."""
        return self.match_path(path) is not None

    def model_in_path(self, path: str) -> str:
        """The model that a path names, on a route beside this format's, such as one for embeddings."""
        return ""

    @abstractmethod
    def call_path(self, model: str) -> str:
        """The path below the base URL to which Pleat sends a `plain_request`."""

    @abstractmethod
    def url_for_model(self, url: str, model: str) -> str:
        """The URL of a client's call, changed to reach another model on the same server."""

    # Reading requests

    @abstractmethod
    def read_options(self, request: RequestData, path: PathInfo) -> tuple[str, bool, int]:
        """The model's name, the stream flag and the reply limit (0 for none), from the body or the path."""

    def decode(self, item: Any) -> Message:
        """Turn an item of a history into a Message. Accepts any JSON value."""
        try:
            return self._decode(item)
        except RecursionError:  # max_nesting bounds requests, but not a provider's replies
            return Message(Role.OTHER)

    @abstractmethod
    def _decode(self, item: Any) -> Message: ...

    @abstractmethod
    def decode_system(self, value: Any) -> Message:
        """Turn the value of `system_field` into a Message."""

    @abstractmethod
    def decode_tools(self, value: Any) -> Message:
        """Turn the value of `tools_field` into the text that the model reads, for counting."""

    def why_left_alone(self, request: RequestData) -> str:
        """The reason why this request must not be compacted. Empty if it may be."""
        return ""

    def continues_reply(self, request: RequestData) -> bool:
        """Whether it asks for more of a paused reply, and so must repeat that call's prompt."""
        return False

    def end_users(self, request: RequestData) -> list[str]:
        """The values of the fields that name the person on whose behalf the call is made."""
        return []

    def choices(self, request: RequestData) -> int:
        """How many replies the request asks for."""
        return 1

    def service_tier(self, request: RequestData) -> str:
        """The tier that the request asks for, if it costs more than the usual one."""
        asked = (request.field("service_tier"), request.field("speed"))
        return next((tier for tier in ("priority", "fast") if tier in asked), "")

    def patient_tier(self, request: RequestData) -> str:
        """The discount that the request asks for by waiting, where its reply will not name it."""
        return ""

    def stored_history(self, request: RequestData) -> str | None:
        """The provider's id for the part of the prompt that it keeps. Empty if that has no one id.

        None if the request holds its whole prompt.
        """
        return None

    def stored_as(self, request: RequestData, reply: Reply) -> list[str]:
        """The ids by which a later request can continue from this reply."""
        return []

    def is_compaction_trigger(self, raw: bytes) -> bool:
        """Whether a history's last item only asks the provider to compact what comes before it."""
        return False

    def asks_for_compaction(self, request: RequestData) -> bool:
        """Whether a top-level field asks the provider for a compacted history, not for a reply."""
        return False

    def cache_lifetime_seconds(self, request: RequestData, *, writes_billed: bool) -> int | None:
        """How long the provider keeps this prompt cached, where that is known."""
        return None

    def lacks_cache_marker(self, request: RequestData) -> bool:
        """Whether the provider caches only up to a marker, and no message after the system text has one."""
        return False

    @abstractmethod
    def can_answer_freely(self, request: RequestData) -> bool:
        """Whether an instruction added to this request can be answered in plain prose.

        False too if the provider could run a tool for it, and `reply_limit_changes` cannot prevent that.
        """

    # Writing requests

    @abstractmethod
    def user_message(self, parts: Sequence[Part]) -> JsonObject: ...

    @abstractmethod
    def assistant_message(self, text: str) -> JsonObject: ...

    @abstractmethod
    def with_text(self, raw: bytes, text: str) -> bytes:
        """A user message with text added at its end, and no cache markers."""

    @abstractmethod
    def continued(self, raw: bytes, text: str) -> list[bytes]:
        """A history's last message, followed by these words of the user's. Roles still alternate."""

    @abstractmethod
    def with_texts_rewritten(self, raw: bytes, rewrite: Callable[[str], str]) -> bytes:
        """The message with `rewrite` applied to what it says. Ids, signatures and media stay."""

    def with_media_replaced(self, raw: bytes, replace: Callable[[Media], str | None]) -> bytes:
        """The message with the text that `replace` gives, if any, in place of each image or file.

        It is not asked about media whose place no text can take.
        """
        return raw

    def with_results_replaced(self, raw: bytes, parts: Mapping[str, Sequence[Part]]) -> bytes:
        """The message with these parts of a user's in place of the results with these ids.

        Only a format that lets a result come in a later turn than its call needs it.
        """
        return raw

    def with_attachment(self, raw: bytes, text: str, media: Sequence[Media] = ()) -> list[bytes]:
        """A user's message or a result with this added.

        Text goes into the result itself. After it, it would begin a new turn of the user's, at which
        providers drop the model's reasoning, and which some chat templates refuse.
        """
        message = self.decode(jsonio.loads(raw))
        texts: list[str] = []
        self.with_texts_rewritten(raw, lambda found: texts.append(found) or found)  # type: ignore[func-returns-value]
        result = message.results[-1] if message.results else None
        if result and texts and not (result.loads or media):
            extended = iter([*texts[:-1], f"{texts[-1]}\n\n{text}"])
            return [self.with_texts_rewritten(raw, lambda _: next(extended))]
        *before, last = self.continued(raw, text)
        if not media:
            return [*before, last]
        if (message := self.decode(jsonio.loads(last))).results:
            return [*before, last, jsonio.dumps(self.user_message(media))]
        return [*before, jsonio.dumps(self.user_message([*message.parts, *media]))]

    def lasting_items(self, raws: Sequence[bytes]) -> list[bytes]:
        """Items that outlive their turns, in a form that is valid in a row after a user's message.

        They are system messages, settings, unknown items, and the results that loaded tools.
        """
        return [raw for raw in raws if not self.decode(jsonio.loads(raw)).results]

    def loading_changes(self, request: RequestData, names: Sequence[str]) -> JsonObject:
        """The top-level fields to change so that these tools stay loaded, if no lasting item does that."""
        return {}

    def without_markers(self, item: Any) -> Any:
        """The item without its cache markers."""
        return item

    def with_cache_markers(self, request: RequestData) -> bytes | None:
        """The body with cache markers added. None if it has any, or the provider needs none."""
        return None

    def arrange(self, request: RequestData, items: list[Item], *, bills_writes: bool = False) -> list[bytes]:
        """The items of a compacted history as they are forwarded, with any cache markers that it needs.

        `bills_writes`: the provider has charged this conversation for writing its cache.
        """
        raws: list[bytes] = []
        for item in items:
            raws.append(self.merged(raws.pop(), item.raw) if item.joins else item.raw)
        return raws

    @abstractmethod
    def merged(self, first: bytes, second: bytes) -> bytes:
        """Two messages in the user's role as one. Their blocks stay apart, with any cache markers."""

    def with_question(self, request: RequestData, items: list[Item], text: str) -> list[bytes]:
        """A prompt that was sent before, then these words, marked so that the prompt is read from the cache.

        The last item is a single message.
        """
        *before, asking = self.continued(items[-1].raw, text)
        kept = [replace(items[-1], raw=raw) for raw in before]
        asked = Item(asking, written=True, joins=items[-1].joins and not kept)
        return self.arrange(request, [*items[:-1], *kept, asked])

    def usage_changes(self, request: RequestData) -> JsonObject:
        """The top-level fields to change so that the reply reports its usage."""
        return {}

    @abstractmethod
    def reply_limit_changes(self, request: RequestData, tokens: int) -> JsonObject:
        """The top-level fields to change for a reply of up to `tokens`, with no tool run by the provider.

        They leave the prompt cache valid, and stay within any cap that the request itself is within.
        """

    @abstractmethod
    def plain_request(
        self, model: str, prompt: str, reply_tokens: int, like: RequestData | None
    ) -> JsonObject:
        """The body of a one-prompt request for prose, without tools.

        It starts from `like.other_fields()`, so that fields unknown to Pleat still hold, and leaves out only
        tools, forced output formats and, if `model` is not `like.model`, the settings of that one model.
        """

    def system_value(self, text: str) -> object:
        """The value of `system_field` for this text."""
        return text

    # Replies

    @abstractmethod
    def read_reply(self, whole: JsonObject) -> Reply:
        """Read a reply that came in one piece."""

    @abstractmethod
    def read_events(self, events: Sequence[JsonObject]) -> Reply:
        """Read a streamed reply. Given only its first and last events, all but the items is still right."""

    def text_in(self, event: JsonObject) -> str:
        """The output that one stream event adds: prose, reasoning, or a part of a call's arguments."""
        return ""

    def is_preamble(self, event: JsonObject) -> bool:
        """Whether a stream event says nothing yet, and may still be followed by an overflow error."""
        return False

    def is_last_event(self, event: JsonObject) -> bool:
        """Whether an event in which `last_event` matched really closes the stream."""
        return True

    def keep_alive(self, client_headers: Mapping[str, str]) -> bytes:
        """Bytes that clients skip before a stream's first event. Empty if the format has none."""
        return b""

    # Errors

    @abstractmethod
    def error_in(self, payload: JsonObject) -> object:
        """The error that a reply or a stream event carries, or None."""

    @abstractmethod
    def error_body(self, status: int, code: str, message: str) -> JsonObject:
        """An error from Pleat, in the provider's shape. Status 402 stands for an exhausted quota."""

    def error_event(self, status: int, body: bytes) -> bytes:
        """An error response as the event on which a client fails a stream. Needed with a `keep_alive`."""
        return b""

    def quota_error(self, message: str) -> JsonObject:
        """The error that tells a client to stop, because a budget is spent."""
        return self.error_body(402, "insufficient_quota", message)
