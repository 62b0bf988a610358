"""What OpenAI's two formats share: the vendor, tool definitions, cache lifetimes, usage and errors."""

import re
from typing import Any

from proxy import jsonio
from proxy.history.message import Message, Role
from proxy.jsonio import JsonObject, as_list, as_object, as_text
from proxy.wire.base import Item, RequestData
from proxy.wire.content import schema_text
from proxy.wire.formats.role_content import RoleContentWire, reported_cost_nanos
from proxy.wire.formats.usage import read_usage
from proxy.wire.reply import Reply
from proxy.wire.vendor import Vendor

OPENAI = Vendor(
    name="openai",
    key_header="authorization",
    key_variable="OPENAI_API_KEY",
    url_variable="OPENAI_BASE_URL",
    default_url="https://api.openai.com/v1",
    url_setting="upstream",
    key_setting="upstream_key_env",
    host_key_headers={".azure.com": "api-key"},
    api_roots=("chat", "completions", "responses", "embeddings", "models", "files", "audio", "images"),
)
CACHE_SETTINGS = ("reasoning", "tool_choice", "parallel_tool_calls", "prompt_cache_key", "service_tier")
_ERROR_TYPES = {401: "authentication_error", 402: "insufficient_quota"}
_CACHE_SECONDS = {"12h": 43_200, "30m": 1800, "24h": 1800}  # the last is a bound, and this is what is usual
_RETAINS_BY_DEFAULT = re.compile(r"(^|/)gpt-(4\.1|[5-9])")
_BREAKPOINT = b'"prompt_cache_breakpoint"'
_TAKES_BREAKPOINTS = re.compile(r"(^|/)gpt-(5\.[6-9]|[6-9])")
_MARKER = re.compile(rb'"(cache_control|prompt_cache_breakpoint)"\s*:\s*(\{[^{}]*\})')
_MOST_MARKERS = 4
_MARKED_MESSAGES = 4  # clients keep their moving markers on the newest few


class OpenAIWire(RoleContentWire):
    """The base of Chat Completions and Responses."""

    vendor = OPENAI
    caches_whole_messages = True

    def decode_tools(self, value: Any) -> Message:
        return Message(Role.SYSTEM, (schema_text(as_list(value)),))

    def cache_lifetime_seconds(self, request: RequestData, *, writes_billed: bool) -> int | None:
        """By the newest breakpoint's own `ttl`, else by the request's, else by the model."""
        asked = (
            _newest_breakpoint(request).get("ttl")
            or as_object(request.field("prompt_cache_options")).get("ttl")
            or request.field("prompt_cache_retention")
        )
        if asked:
            return _CACHE_SECONDS.get(as_text(asked))
        return _CACHE_SECONDS["30m"] if writes_billed or _RETAINS_BY_DEFAULT.search(request.model) else None

    def lacks_cache_marker(self, request: RequestData) -> bool:
        is_explicit = as_object(request.field("prompt_cache_options")).get("mode") == "explicit"
        return is_explicit and not history_holds(request, _BREAKPOINT)

    def arrange(self, request: RequestData, items: list[Item], *, bills_writes: bool = False) -> list[bytes]:
        """From GPT-5.6 on, set a breakpoint where the opening ends, and where the part that lasts does.

        These models read their cache only where an entry was written, and an entry that is not used expires.
        """
        raws = super().arrange(request, items)
        if bills_writes and _TAKES_BREAKPOINTS.search(request.model):
            lasting = [at for at, item in enumerate(items) if item.lasts]
            for at in {*lasting[:1], *lasting[-1:]}:
                raws[at] = self._with_breakpoint(raws[at])
        return raws

    def _with_breakpoint(self, raw: bytes) -> bytes:
        item = as_object(jsonio.loads_exact(raw))
        content = item.get("content")
        parts = self.content([content]) if isinstance(content, str) else as_list(content)
        last = as_object(parts[-1]) if parts else {}
        if item.get("role") != "user" or "text" not in last:
            return raw
        marked = {"prompt_cache_breakpoint": {"mode": "explicit"}} | last
        return jsonio.dumps(item | {"content": [*parts[:-1], marked]})

    def with_question(self, request: RequestData, items: list[Item], text: str) -> list[bytes]:
        """Where the client marks its newest message, put that marker where it stood when this was sent."""
        history, raws = request.history, [item.raw for item in items]
        newest = map(history.raw, reversed(range(len(history))[-_MARKED_MESSAGES:]))
        found = next(filter(None, map(_MARKER.search, newest)), None)
        tools = jsonio.dumps(request.field("tools"))
        if not found or sum(len(_MARKER.findall(raw)) for raw in [tools, *raws[:-1]]) >= _MOST_MARKERS:
            return super().with_question(request, items, text)
        name, marker = found[1].decode(), jsonio.loads(found[2])
        last = self.without_markers(jsonio.loads_exact(raws[-1]))
        field = "output" if "output" in last else "content"
        if isinstance(last.get(field), str) and last[field]:
            last[field] = [self.text_part(last[field])]
        parts = as_list(last.get(field))
        if name in as_object(jsonio.loads(found.string)):
            last[name] = marker
        elif parts:
            as_object(parts[-1])[name] = marker
        if last.get("role") == "user" and parts:
            parts.append(self.text_part(text))
            return [*raws[:-1], jsonio.dumps(last)]
        return [*raws[:-1], jsonio.dumps(last), jsonio.dumps(self.user_message([text]))]

    def error_body(self, status: int, code: str, message: str) -> JsonObject:
        kind = _ERROR_TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
        return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def _newest_breakpoint(request: RequestData) -> JsonObject:
    spans, body = request.history.index.spans, request.history.body
    at = body.rfind(_BREAKPOINT, spans[-_MARKED_MESSAGES:][0][0], spans[-1][1])
    found = _MARKER.match(body, at) if at >= 0 else None
    return as_object(jsonio.loads(found[2])) if found else {}


def history_holds(request: RequestData, key: bytes) -> bool:
    """Whether these bytes stand in a message after the leading system text."""
    history = request.history
    spans = history.index.spans
    return (
        history.leading < len(spans) and history.body.rfind(key, spans[history.leading][0], spans[-1][1]) >= 0
    )


def openai_reply(whole: JsonObject, counts: JsonObject) -> Reply:
    """A reply with the fields that every OpenAI route has in common."""
    model = as_text(whole.get("model"))
    return Reply(
        model=model,
        cost_omits=("web_searches",) if model.startswith("gpt-") and "-search-" in model else (),
        usage=read_usage(counts),
        cost_nanos=reported_cost_nanos(counts),
        service_tier=as_text(whole.get("service_tier")),
    )
