"""The frames of Responses over a WebSocket, and the HTTP bodies and events that they stand for."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, Self

from proxy import jsonio
from proxy.jsonio import JsonObject, as_count, as_object, as_text
from proxy.wire.formats.responses import RESPONSES
from proxy.wire.request import Unreadable, find_spans

_LANE = "stream_id"
_ENVELOPE = ("type", "generate", _LANE)
_EVENT_START, _EVENT_END = b"data: ", b"\n\n"
_ONE_LINE = bytes.maketrans(b"\r\n", b"  ")  # in JSON these can only be white space


class ClientFrame(NamedTuple):
    """A frame from a client."""

    raw: bytes
    body: bytes = b""
    """Its fields as an HTTP body."""
    envelope: Mapping[str, bytes] = {}
    """The fields that only a frame has."""

    @classmethod
    def of(cls, raw: bytes, most_items: int) -> Self:
        try:
            spans = find_spans(raw, "", most_items, may_lack_history=True).fields
        except Unreadable:
            return cls(raw)
        members = [
            b"%s:%s" % (jsonio.dumps(n), raw[a:b]) for n, (a, b) in spans.items() if n not in _ENVELOPE
        ]
        envelope = {name: raw[slice(*spans[name])] for name in _ENVELOPE if name in spans}
        return cls(raw, b"{%s}" % b",".join(members), envelope)

    @property
    def is_call(self) -> bool:
        return self._text("type") == "response.create"

    @property
    def is_free(self) -> bool:
        """Whether it cannot lead to any work that is billed."""
        return self._text("type") == "response.interrupt"

    @property
    def is_warm_up(self) -> bool:
        return self.envelope.get("generate") == b"false"

    @property
    def lane(self) -> str:
        return self._text(_LANE)

    @property
    def steered_id(self) -> str:
        """The response to whose history it adds input, if it does."""
        is_steer = self._text("type") == "response.steer"
        return as_text(jsonio.loads(self.body).get("previous_response_id")) if is_steer else ""

    def with_body(self, body: bytes) -> bytes:
        """The frame for its own body, or for another in that one's place."""
        if body is self.body:
            return self.raw
        members = [b'"%s":%s,' % (name.encode(), value) for name, value in self.envelope.items()]
        return b"".join([b"{", *members, memoryview(body)[1:]])

    def _text(self, name: str) -> str:
        return as_text(jsonio.loads(self.envelope.get(name, b"null")))


class ServerFrame(NamedTuple):
    """A frame from a provider."""

    raw: bytes
    fields: JsonObject
    kind: str

    @classmethod
    def of(cls, raw: bytes) -> Self:
        try:
            fields = as_object(jsonio.loads(raw))
        except ValueError:
            fields = {}
        return cls(raw, fields, as_text(fields.get("type")))

    @property
    def lane(self) -> str:
        return as_text(self.fields.get(_LANE))

    @property
    def response_id(self) -> str:
        return as_text(as_object(self.fields.get("response")).get("id"))

    @property
    def is_event(self) -> bool:
        """Whether it is an event of a response's stream."""
        return self.kind.startswith("response.") or self.kind == "error"

    @property
    def opens(self) -> bool:
        """Whether it shows a response that nobody is reading, if no call on its lane is."""
        return "response" in self.fields and self.is_event

    @property
    def closes(self) -> bool:
        return self.kind in RESPONSES.closing_types

    @property
    def status(self) -> int:
        """The HTTP status of a response that begins with it."""
        stated = as_count(self.fields.get("status") or self.fields.get("status_code"))
        return stated if self.kind == "error" and 400 <= stated < 600 else 200

    @property
    def headers(self) -> dict[str, str]:
        """What an HTTP response would have had in its headers: an error's own, or a subscription's quotas."""
        found = dict(as_object(self.fields.get("headers")))
        for slot, quota in as_object(self.fields.get("rate_limits")).items():
            found |= {f"x-codex-{slot}-{name.replace('_', '-')}": v for name, v in as_object(quota).items()}
        return {name: str(value) for name, value in found.items()}

    def as_event(self) -> bytes:
        return b"".join([_EVENT_START, self.raw.translate(_ONE_LINE), _EVENT_END])


def frames_in(events: bytes) -> Iterator[bytes]:
    """The frames that `as_event` has made these events from."""
    return (event.removeprefix(_EVENT_START) for event in events.split(_EVENT_END) if event)


def error_frame(status: int, body: bytes, headers: Mapping[str, str], lane: str) -> bytes:
    """An error response as the frame that clients take for that response."""
    if (frame := ServerFrame.of(body)).kind == "error":
        return body
    error = (
        frame.fields.get("error") or RESPONSES.error_body(status, "upstream", f"Status {status}.")["error"]
    )
    fields = {"type": "error", "status": status, "error": error, "headers": dict(headers)}
    return jsonio.dumps(fields | ({_LANE: lane} if lane else {}))
