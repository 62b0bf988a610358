"""What OpenAI's and Anthropic's formats share: fixed paths, options in the body, `role` and `content`."""

import re
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import Any, ClassVar
from urllib.parse import quote, unquote

from proxy import jsonio
from proxy.history.history import History
from proxy.history.message import Media, Message, Part, Role
from proxy.jsonio import JsonObject, as_count, as_list, as_object, as_text
from proxy.wire.base import PathInfo, RequestData, Wire
from proxy.wire.content import read_part, text_of, unmarked
from proxy.wire.framing import SSE
from proxy.wire.reply import NANOS_PER_USD

# A call is known by its whole path after one of these: /threads/ID/messages is another API altogether.
_GATEWAY_PREFIX = re.compile(r"^/openai(/v1|/deployments/[^/]+)?|^/(api|anthropic)/v1")
_AZURE_DEPLOYMENT = re.compile(r"(?<=/deployments/)[^/]+(?=/)")
_TEXT_KEYS = frozenset({"content", "text", "output", "stdout", "stderr", "reasoning_content", "diff"})
_TOOL_FIELDS = ("tools", "tool_choice", "mcp_servers")
_TUNING_FIELDS = ("temperature", "top_p", "top_k", "thinking", "reasoning", "models", "fallbacks")
_ONLINE = ":online"  # OpenRouter searches the web for a model with this suffix, or with the plugin "web"
_SEARCH_PLUGIN = "web"
_TICKS_PER_NANO = 10
_QUOTED_ERROR_BYTES = 2000
_LARGEST_COST_USD = 10**6

SHORT_LIFETIME = "5m"
_UNMARKABLE = ("thinking", "redacted_thinking", "tool_addition", "tool_removal")
_MOST_SKIPPED = 4


class RoleContentWire(Wire):
    """A format whose messages have a `role` and a `content`, and whose stream events have a `type`."""

    path: ClassVar[str]
    """The path of a call, below the base URL."""
    counting_path: ClassVar[str] = ""
    reply_limit_fields: ClassVar[tuple[str, ...]]
    """The fields that can limit the reply. The first that is set counts."""
    output_shaping_fields: ClassVar[tuple[str, ...]] = ()
    """Fields that force the reply into a shape, so that it cannot be a summary."""
    unplain_fields: ClassVar[tuple[str, ...]] = ()
    """The other fields that a `plain_request` leaves out: they are about tools, or about the history."""
    tuning_fields: ClassVar[tuple[str, ...]] = ()
    """Fields that one model takes and the next may refuse."""
    preamble_types: ClassVar[frozenset[str]] = frozenset()
    closing_types: ClassVar[frozenset[str]] = frozenset()
    error_event_name: ClassVar[str] = ""

    history_field = "messages"
    tools_field = "tools"
    framing = SSE

    def match_path(self, path: str) -> PathInfo | None:
        bare = path.rstrip("/")
        counts = bool(self.counting_path) and bare.endswith(self.counting_path)
        if counts or _GATEWAY_PREFIX.sub("", bare) == self.path:
            return PathInfo(counts_tokens=counts, model=self.model_in_path(path))
        return None

    def resembles_call_path(self, path: str) -> bool:
        return path.endswith(self.path)

    def model_in_path(self, path: str) -> str:
        found = _AZURE_DEPLOYMENT.search(path)
        return unquote(found[0]) if found else ""

    def call_path(self, model: str) -> str:
        return self.path

    def url_for_model(self, url: str, model: str) -> str:
        return _AZURE_DEPLOYMENT.sub(quote(model, safe=""), url)

    def read_options(self, request: RequestData, path: PathInfo) -> tuple[str, bool, int]:
        limit = 0
        for name in self.reply_limit_fields:
            limit = limit or jsonio.as_count(request.field(name))
        return jsonio.as_text(request.field("model")), request.field("stream") is True, limit

    def end_users(self, request: RequestData) -> list[str]:
        named = (request.field("user"), request.field("safety_identifier"))
        return [
            text_of(name) for name in (*named, as_object(request.field("metadata")).get("user_id")) if name
        ]

    def assistant_message(self, text: str) -> JsonObject:
        return {"role": "assistant", "content": text}

    def content(self, parts: Sequence[Part]) -> list[JsonObject]:
        """The parts as a `content` list. Blank texts are left out, since providers refuse them."""
        return [
            part.part if isinstance(part, Media) else self.text_part(part)
            for part in parts
            if isinstance(part, Media) or part.strip()
        ]

    def with_text(self, raw: bytes, text: str) -> bytes:
        item = jsonio.loads_exact(raw)
        item = {"role": "user", "content": item} if isinstance(item, str) else item
        if isinstance(item.get("content"), list):
            item["content"].append(self.text_part(text))
        else:
            item["content"] = f"{item.get('content') or ''}\n\n{text}"
        return jsonio.dumps(_rewritten(item, str, False))

    def continued(self, raw: bytes, text: str) -> list[bytes]:
        if jsonio.as_object(jsonio.loads(raw)).get("role") == "user":
            return [self.with_text(raw, text)]
        return [raw, jsonio.dumps(self.user_message([text]))]

    def merged(self, first: bytes, second: bytes) -> bytes:
        item, added = jsonio.loads_exact(first), jsonio.loads_exact(second)
        contents = (item.get("content") or [], added["content"])
        blocks = [
            self.content([content]) if isinstance(content, str) else as_list(content) for content in contents
        ]
        return jsonio.dumps(item | {"content": [*blocks[0], *blocks[1]]})

    def text_part(self, text: str) -> JsonObject:
        return {"type": "text", "text": text}

    def with_texts_rewritten(self, raw: bytes, rewrite: Callable[[str], str]) -> bytes:
        item = jsonio.loads_exact(raw)
        item = {"role": "user", "content": item} if isinstance(item, str) else item
        return jsonio.dumps(_rewritten(item, rewrite, False))

    def with_media_replaced(self, raw: bytes, replace: Callable[[Media], str | None]) -> bytes:
        item = self.without_markers(jsonio.loads_exact(raw))
        holders = [as_object(item)]
        holders += [
            part
            for part in as_list(holders[0].get("content"))
            if as_object(part).get("type") == "tool_result"
        ]
        for parts in (as_list(holder.get(name)) for holder in holders for name in ("content", "output")):
            for at, part in enumerate(map(read_part, parts)):
                if isinstance(part, Media) and part.kind != "attachment" and (text := replace(part)):
                    parts[at] = self.text_part(text)
        return jsonio.dumps(item)

    def without_markers(self, item: Any) -> Any:
        return _rewritten(item, str, False)

    def can_answer_freely(self, request: RequestData) -> bool:
        choice = request.field("tool_choice")
        forced = (choice.get("type") if isinstance(choice, dict) else choice) not in (None, "auto", "none")
        shaped = any(
            request.field(name) not in (None, 1, [], {"type": "text"}) for name in self.output_shaping_fields
        )
        plugins = [as_object(plugin).get("id") for plugin in as_list(request.field("plugins"))]
        searches = _ONLINE in request.model or _SEARCH_PLUGIN in plugins
        return not (forced or shaped or searches or request.field("mcp_servers"))

    def plain_fields(self, model: str, like: RequestData | None) -> JsonObject:
        """The fields that a `plain_request` takes over from the client's, with its model."""
        dropped = {*_TOOL_FIELDS, *self.output_shaping_fields, *self.unplain_fields, *self.reply_limit_fields}
        dropped.add("cache_control")  # writing the cache costs extra, and this prompt is sent once
        if like and like.model != model:
            dropped.update(_TUNING_FIELDS, self.tuning_fields)
        given = like.other_fields() if like else {}
        fields = {name: value for name, value in given.items() if name not in dropped}
        if plugins := as_list(fields.get("plugins")):
            fields["plugins"] = [p for p in plugins if as_object(p).get("id") != _SEARCH_PLUGIN]
        return fields | {"model": model.replace(_ONLINE, "")}

    def keep_alive(self, client_headers: Mapping[str, str]) -> bytes:
        return b": keep-alive\n\n"

    def error_event(self, status: int, body: bytes) -> bytes:
        return sse_event(self.error_event_name, self.error_payload(status, body))

    def error_payload(self, status: int, body: bytes) -> JsonObject:
        """An error response in this format's shape, with whatever the provider said in it."""
        try:
            said = jsonio.loads(body)
        except ValueError:
            said = None
        said = said[0] if isinstance(said, list) and said else said
        error = as_object(as_object(said).get("error"))
        text = body[:_QUOTED_ERROR_BYTES].decode(errors="replace").strip()
        code = "rate_limit_exceeded" if status == 429 else f"http_{status}"
        shaped = self.error_body(status, code, f"HTTP {status}: {text}")
        return shaped | {"error": shaped["error"] | {k: v for k, v in error.items() if v is not None}}

    def is_preamble(self, event: JsonObject) -> bool:
        return jsonio.as_text(event.get("type")) in self.preamble_types

    def is_last_event(self, event: JsonObject) -> bool:
        return jsonio.as_text(event.get("type")) in self.closing_types

    def error_in(self, payload: JsonObject) -> object:
        return payload if payload.get("error") or payload.get("type") == "error" else None


def sse_event(name: str, payload: JsonObject) -> bytes:
    return (f"event: {name}\n".encode() if name else b"") + b"data: %s\n\n" % jsonio.dumps(payload)


def limit_with_thinking(request: RequestData, tokens: int) -> int:
    """A reply limit with room for `tokens` after the request's thinking budget.

    The model's cap is unknown, so this stays within the request's own limit, which is over the budget.
    """
    budget = as_count(as_object(request.field("thinking")).get("budget_tokens")) or as_count(
        as_object(request.field("reasoning")).get("max_tokens")
    )
    return max(tokens, min(tokens + budget, request.reply_limit or tokens + budget))


def unknown_item(item: Any) -> Message:
    """An item of a kind that Pleat does not know, as JSON text."""
    shown = unmarked(item) if isinstance(item, dict) else item
    return Message(Role.OTHER, (jsonio.dumps(shown, sort_keys=True).decode(),))


def reported_cost_nanos(counts: JsonObject) -> int | None:
    """The cost that a `usage` object states: xAI's ticks, or OpenRouter's credits."""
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
    """Rewrite the texts in a call's arguments. They stay valid JSON, since servers parse them."""
    try:
        value = jsonio.loads_exact(arguments)
        changed = _rewritten(value, rewrite, True, True)
    except (ValueError, RecursionError):
        return rewrite(arguments)
    return arguments if changed == value else jsonio.dumps(changed).decode()


def marked_content(content: object, lifetime: str = SHORT_LIFETIME) -> list[object] | None:
    """A message's content with a marker on its last block. None if that block cannot take one."""
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else as_list(content)
    last = as_object(blocks[-1]) if blocks else {}
    is_blank = last.get("type") == "text" and not as_text(last.get("text")).strip()
    if not last or is_blank or last.get("type") in _UNMARKABLE:
        return None
    marker = {"type": "ephemeral"} | ({} if lifetime == SHORT_LIFETIME else {"ttl": lifetime})
    return [*blocks[:-1], last | {"cache_control": marker}]


def marked_message(raw: bytes, lifetime: str = SHORT_LIFETIME) -> bytes | None:
    item = as_object(jsonio.loads_exact(raw))
    content = None if item.get("clear_at") else marked_content(item.get("content"), lifetime)
    return jsonio.dumps(item | {"content": content}) if content else None


def marked_history(history: History) -> list[bytes]:
    """The messages, with a marker at the end of the system text, of the previous call and of this one.

    A marker finds the cache only 20 blocks back, and one turn can be longer. Hence the second.
    """
    marked: dict[int, bytes] = {}
    for end in {history.leading, history.newest_start, len(history)}:
        for at in reversed(range(end)[-_MOST_SKIPPED:]):
            if raw := marked_message(history.raw(at)):
                marked[at] = raw
                break
    items, start = [], 0
    for at in sorted(marked):
        items += [history.raw(start, at), marked[at]] if at > start else [marked[at]]
        start = at + 1
    return [*items, history.raw(start, len(history))] if start < len(history) else items


def system_items(request: RequestData, kind: str) -> list[bytes]:
    """The history's system messages and settings that name this type."""
    history, named = request.history, f'"{kind}"'.encode()
    raws = (history.raw(at) for at, entry in enumerate(history.entries) if entry.role is Role.SYSTEM)
    return [raw for raw in raws if named in raw]
