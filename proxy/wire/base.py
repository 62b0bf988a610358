"""What a wire format must say for itself. A new format is one subclass."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from proxy import jsonio
from proxy.history.message import Media, Message, Part, Role
from proxy.jsonio import JsonObject
from proxy.wire.reply import Reply
from proxy.wire.request import Request
from proxy.wire.schemas import schema_text

_TEXT_KEYS = frozenset({"content", "text", "output", "stdout", "stderr", "reasoning_content", "diff"})
_OPENAI_ERROR_TYPES = {401: "authentication_error", 402: "insufficient_quota"}


@dataclass(slots=True)
class Item:
    """One or more messages of a forwarded history, as JSON."""

    raw: bytes
    cache_markers: tuple[str, ...] = ()
    written: bool = False
    """Pleat wrote it. It is then a single message."""


class Wire(ABC):
    name: ClassVar[str]
    path: ClassVar[str]
    """Below the base URL."""
    history_field: ClassVar[str] = "messages"
    system_field: ClassVar[str] = ""
    reply_limit_fields: ClassVar[tuple[str, ...]]
    last_event: ClassVar[re.Pattern[bytes]]
    """Finds the event that ends a stream."""
    preamble_events: ClassVar[frozenset[str]] = frozenset()
    """Stream events that say nothing yet, and may still be followed by an overflow error."""
    system_follows_user: ClassVar[bool] = False
    """A system message inside the history is valid only straight after a user's."""
    output_shaping_fields: ClassVar[tuple[str, ...]]
    """With any of these set, the request's own settings cannot yield a summary."""

    # Reading requests

    def decode(self, item: Any) -> Message:
        """Accepts any JSON value."""
        try:
            return self._decode(item)
        except RecursionError:  # max_nesting bounds requests, but not a provider's replies
            return Message(Role.OTHER)

    @abstractmethod
    def _decode(self, item: Any) -> Message: ...

    def decode_system(self, value: Any) -> Message:
        return Message(Role.SYSTEM, (jsonio.as_text(value),))

    def decode_tools(self, value: Any) -> Message:
        return Message(Role.SYSTEM, (schema_text(jsonio.as_list(value)),))

    def why_left_alone(self, request: Request) -> str:
        """Why this request must not be compacted, or nothing."""
        return ""

    def cache_lifetime_seconds(self, request: Request, *, writes_billed: bool) -> int | None:
        """How long the provider keeps this prompt cached, where that is known."""
        lifetime = request.field("prompt_cache_retention") or jsonio.as_object(
            request.field("prompt_cache_options")
        ).get("ttl")
        usual = 1800 if writes_billed else None  # OpenAI's models that charge for writes keep them this long
        return {"24h": 86_400, "12h": 43_200, "30m": 1800}.get(jsonio.as_text(lifetime), usual)

    # Writing requests

    @abstractmethod
    def user_message(self, parts: Sequence[Part]) -> JsonObject: ...

    def assistant_message(self, text: str) -> JsonObject:
        return {"role": "assistant", "content": text}

    def arrange(self, request: Request, items: list[Item]) -> list[bytes]:
        """The last word on a compacted history before it is forwarded."""
        return [item.raw for item in items]

    def usage_changes(self, request: Request) -> JsonObject:
        """The fields to change so that the reply reports its usage."""
        return {}

    def with_text(self, raw: bytes, text: str) -> bytes:
        """A user message with text added at its end, and no cache markers."""
        item = jsonio.loads_exact(raw)
        item = {"role": "user", "content": item} if isinstance(item, str) else item
        if isinstance(item.get("content"), list):
            item["content"].append(self.text_part(text))
        else:
            item["content"] = f"{item.get('content') or ''}\n\n{text}"
        return jsonio.dumps(_rewritten(item, str, False))

    def continued(self, raw: bytes, text: str) -> list[bytes]:
        """A history's last message, followed by these words of the user's. Roles still alternate."""
        if jsonio.as_object(jsonio.loads(raw)).get("role") == "user":
            return [self.with_text(raw, text)]
        return [raw, jsonio.dumps(self.user_message([text]))]

    def text_part(self, text: str) -> JsonObject:
        return {"type": "text", "text": text}

    def with_texts_rewritten(self, raw: bytes, rewrite: Callable[[str], str]) -> bytes:
        """The message with `rewrite` applied to what it says. Ids, signatures and media stay."""
        item = jsonio.loads_exact(raw)
        item = {"role": "user", "content": item} if isinstance(item, str) else item
        return jsonio.dumps(_rewritten(item, rewrite, False))

    def without_markers(self, item: Any) -> Any:
        return _rewritten(item, str, False)

    def can_answer_freely(self, request: Request) -> bool:
        """Whether an instruction added to this request can be answered in plain prose."""
        choice = request.field("tool_choice")
        forced = (choice.get("type") if isinstance(choice, dict) else choice) not in (None, "auto", "none")
        shaped = any(
            request.field(name) not in (None, 1, [], {"type": "text"}) for name in self.output_shaping_fields
        )
        return not forced and not shaped

    @abstractmethod
    def reply_limit_changes(self, request: Request, tokens: int) -> JsonObject:
        """The fields to change for a reply of up to `tokens`, leaving the prompt cache valid."""

    @abstractmethod
    def plain_request(self, model: str, prompt: str, reply_tokens: int, like: Request | None) -> JsonObject:
        """A request of Pleat's own, without tools, in the dialect of `like` where there is one."""

    # Replies

    @abstractmethod
    def read_reply(self, whole: JsonObject) -> Reply: ...

    @abstractmethod
    def read_events(self, events: Sequence[JsonObject]) -> Reply:
        """Given only a stream's first and last events, the usage is right and the items are not."""

    def is_usage_event(self, event: JsonObject) -> bool:
        """Whether the event exists only because of `usage_changes`."""
        return False

    def error_in(self, payload: JsonObject) -> object:
        return payload if payload.get("error") or payload.get("type") == "error" else None

    def error_body(self, status: int, code: str, message: str) -> JsonObject:
        """An error of Pleat's own in the provider's shape. Status 402 stands for an exhausted quota."""
        kind = _OPENAI_ERROR_TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
        return {"error": {"message": message, "type": kind, "param": None, "code": code}}

    def quota_error(self, message: str) -> JsonObject:
        return self.error_body(402, "insufficient_quota", message)

    def content(self, parts: Sequence[Part]) -> list[JsonObject]:
        return [
            part.part if isinstance(part, Media) else self.text_part(part) for part in parts if _says(part)
        ]


def _says(part: Part) -> bool:
    return isinstance(part, Media) or bool(part.strip())


def unmarked(part: Mapping[str, Any]) -> JsonObject:
    """Without the cache markers that clients move from call to call."""
    return {
        key: value for key, value in part.items() if key not in ("cache_control", "prompt_cache_breakpoint")
    }


def unknown_item(item: Any) -> Message:
    shown = unmarked(item) if isinstance(item, dict) else item
    return Message(Role.OTHER, (jsonio.dumps(shown, sort_keys=True).decode(),))


def _rewritten(value: Any, rewrite: Callable[[str], str], is_text: bool, in_arguments: bool = False) -> Any:
    if isinstance(value, str):
        return rewrite(value) if is_text or in_arguments else value
    if isinstance(value, list):
        return [_rewritten(inner, rewrite, is_text, in_arguments) for inner in value]
    if not isinstance(value, dict):
        return value
    result = {}
    for key, inner in (value if in_arguments else unmarked(value)).items():
        if key == "arguments" and isinstance(inner, str) and not in_arguments:
            result[key] = _rewritten_arguments(inner, rewrite)
        else:
            result[key] = _rewritten(inner, rewrite, key in _TEXT_KEYS, in_arguments or key == "input")
    return result


def _rewritten_arguments(arguments: str, rewrite: Callable[[str], str]) -> str:
    """Servers parse the arguments of earlier calls, so these stay valid JSON."""
    try:
        value = jsonio.loads_exact(arguments)
        changed = _rewritten(value, rewrite, True, True)
    except (ValueError, RecursionError):
        return rewrite(arguments)
    return arguments if changed == value else jsonio.dumps(changed).decode()
