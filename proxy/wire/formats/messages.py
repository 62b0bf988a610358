"""Anthropic Messages."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from proxy import jsonio
from proxy.history.message import Message, Part, Role, ToolCall, ToolResult
from proxy.history.tokens import estimate_tokens
from proxy.jsonio import JsonObject, as_count, as_list, as_object, as_text
from proxy.wire.base import Item, RequestData
from proxy.wire.content import read_part, read_parts, read_result, sealed_tokens, text_of, unmarked
from proxy.wire.errors import silent_overflow
from proxy.wire.formats.role_content import (
    SHORT_LIFETIME,
    RoleContentWire,
    limit_with_thinking,
    marked_content,
    marked_history,
    marked_message,
    reported_cost_nanos,
    sse_event,
    system_items,
    unknown_item,
)
from proxy.wire.formats.usage import add_other_models, messages_usage
from proxy.wire.reply import Reply
from proxy.wire.vendor import Vendor

ANTHROPIC = Vendor(
    name="anthropic",
    key_header="x-api-key",
    key_variable="ANTHROPIC_API_KEY",
    url_variable="ANTHROPIC_BASE_URL",
    default_url="https://api.anthropic.com/v1",
    url_setting="anthropic_upstream",
    key_setting="anthropic_key_env",
    required_headers={"anthropic-version": "2023-06-01"},
    client_header="anthropic-version",
    model_prefixes=("claude",),
    url_hints=("anthropic",),
    api_roots=("messages", "models", "files"),
)
_ROLES = {"system": Role.SYSTEM, "user": Role.USER, "assistant": Role.ASSISTANT}
_MOST_MARKERS = 4
_BLOCK_LEVELS = 4  # a tool's result can hold a search result, which holds text
_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "rate_limit_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}
_CLIENT_TOOLS = ("custom", "bash_", "text_editor_", "computer_", "memory_2")  # any other is the provider's
_INPUT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_PLACEHOLDER_TOKENS = 100  # some gateways open a stream with a token count that means nothing
_DELTA_FIELDS = ("text", "thinking", "signature", "partial_json")


class Messages(RoleContentWire):
    name = "messages"
    vendor = ANTHROPIC
    path = "/messages"
    counting_path = "/messages/count_tokens"
    system_field = "system"
    reply_limit_fields = ("max_tokens",)
    last_event = re.compile(rb'"type"\s*:\s*"(?:message_stop|error)"')
    preamble_types = frozenset({"ping"})
    closing_types = frozenset({"message_stop", "error"})
    system_follows_user = True
    output_shaping_fields = ("stop_sequences", "output_format")
    unplain_fields = (
        "container",
        "context_management",
        "compaction",
        "thread",
        "fallback_credit_token",
        "resumption",
    )
    tuning_fields = ("output_config", "speed")
    cache_settings = ("thinking", "tool_choice", "output_config", "output_format", "speed")
    error_event_name = "error"

    def _decode(self, item: Any) -> Message:
        role = _ROLES.get(as_text(as_object(item).get("role")))
        if role is None:
            return unknown_item(item)
        content = item.get("content")
        message = Message(role)
        if role is Role.SYSTEM:
            message.expires = item.get("clear_at") == "next_user_message"
            message.setting = "output_config" if item.get("output_config") or not content else ""
        if not isinstance(content, list):
            settings = (text_of(unmarked(item)),) if role is Role.SYSTEM and not content else ()
            message.parts = read_parts(content) or settings
            return message
        message.cache_markers = _markers(content)
        thoughts: list[str] = []
        parts: list[Part] = []
        calls: list[ToolCall] = []
        results: list[ToolResult] = []
        for block in content:
            kind = as_text(as_object(block).get("type"))
            if kind in ("thinking", "redacted_thinking"):
                message.signed = True
                thoughts.append(as_text(block.get("thinking")))
                # The text may be a summary of the thinking, or be left out. The signature holds all of it.
                sealed = sealed_tokens(block.get("signature") or block.get("data"))
                message.hidden_tokens += max(1, sealed - len(thoughts[-1]) // 4)
            elif kind.endswith("tool_use"):
                message.is_nested |= not (calls or parts) and "tool_id" in as_object(block.get("caller"))
                calls.append(ToolCall(*(text_of(block.get(name)) for name in ("id", "name", "input"))))
            elif kind.endswith("tool_result"):
                output = (
                    block.get("content") if kind == "tool_result" else _server_output(block.get("content"))
                )
                failed = block.get("is_error") is True or block.get("status") == "failed"
                results.append(read_result(block.get("tool_use_id"), output, failed))
                results[-1].is_running = block.get("status") == "running"
                found = as_list(as_object(block.get("content")).get("tool_references"))
                results[-1].loads += tuple(as_text(as_object(item).get("tool_name")) for item in found)
            elif part := read_part(block):
                message.server_side |= kind == "compaction"
                parts.append(part)
        message.parts, message.calls, message.results = tuple(parts), tuple(calls), tuple(results)
        message.reasoning = "".join(thoughts)
        if role is Role.USER and results and not parts:
            message.role = Role.TOOL
        return message

    def decode_system(self, value: Any) -> Message:
        return Message(Role.SYSTEM, read_parts(value), cache_markers=_markers(as_list(value)))

    def decode_tools(self, value: Any) -> Message:
        tools = as_list(value)
        hidden = [tool for tool in map(as_object, tools) if tool.get("defer_loading")]
        shown = [tool for tool in tools if not as_object(tool).get("defer_loading")] if hidden else value
        sizes = tuple((as_text(tool.get("name")), estimate_tokens(text_of(tool))) for tool in hidden)
        return Message(Role.SYSTEM, (text_of(shown),), deferred=sizes, cache_markers=_markers(tools))

    def loading_changes(self, request: RequestData, names: Sequence[str]) -> JsonObject:
        """A reference is valid only in the result of a search, so its tool is no longer deferred instead."""
        tools = as_list(request.field("tools"))
        loaded = [
            tool for tool in map(as_object, tools) if tool.get("defer_loading") and tool.get("name") in names
        ]
        for tool in loaded:
            del tool["defer_loading"]
        return {"tools": tools} if loaded else {}

    def why_left_alone(self, request: RequestData) -> str:
        if request.field("thread"):
            return "the history is on the server"
        edits = as_list(as_object(request.field("context_management")).get("edits"))
        compacts = any(as_text(as_object(edit).get("type")).startswith("compact") for edit in edits)
        # A summary that opens the history stays there. Any later one makes the provider skip what is before.
        if compacts or any(e.server_side for e in request.history.entries[request.history.opening_end :]):
            return "the request uses the provider's own compaction"
        return ""

    def continues_reply(self, request: RequestData) -> bool:
        return bool(
            as_object(request.field("resumption")).get("token") or request.field("fallback_credit_token")
        )

    def with_results_replaced(self, raw: bytes, parts: Mapping[str, Sequence[Part]]) -> bytes:
        item, results, others = jsonio.loads_exact(raw), [], []
        for block in as_list(item["content"]):
            if as_object(block).get("type") != "tool_result":
                others.append(block)
            elif replacement := parts.get(text_of(block.get("tool_use_id"))):
                others += self.content(replacement)
                others[-1] = others[-1] | {name: block[name] for name in block.keys() & {"cache_control"}}
            else:
                results.append(block)
        return jsonio.dumps(item | {"content": results + others})  # results must come first

    def stored_history(self, request: RequestData) -> str | None:
        previous = as_object(request.field("thread")).get("previous_message_id")
        return as_text(previous or request.field("previous_message_id")) or None

    def stored_as(self, request: RequestData, reply: Reply) -> list[str]:
        return [reply.id] if reply.id and request.field("thread") else []

    def asks_for_compaction(self, request: RequestData) -> bool:
        return bool(request.field("compaction"))

    def cache_lifetime_seconds(self, request: RequestData, *, writes_billed: bool) -> int | None:
        lifetimes = _automatic(request) + _last_markers(request)
        return 3600 if "1h" in lifetimes else 300

    def lacks_cache_marker(self, request: RequestData) -> bool:
        return not (any(e.cache_markers for e in reversed(request.history.entries)) or _automatic(request))

    def with_cache_markers(self, request: RequestData) -> bytes | None:
        heads = (request.tools, request.system)
        if not self.lacks_cache_marker(request) or any(head.cache_markers for head in heads if head):
            return None
        system = None if request.history.leading else marked_content(request.field("system"))
        return request.compose(marked_history(request.history), {"system": system} if system else None)

    def user_message(self, parts: Sequence[Part]) -> JsonObject:
        return {"role": "user", "content": self.content(parts)}

    def arrange(self, request: RequestData, items: list[Item], *, bills_writes: bool = False) -> list[bytes]:
        """Mark what Pleat wrote as cacheable, as far as the client has left markers to spare.

        A marker on the part that lasts also keeps its entry alive until the next compaction needs it.
        """
        written = [at for at, item in enumerate(items) if item.written]
        if not written:
            return super().arrange(request, items)
        heads = [m for part in (request.tools, request.system) if part for m in part.cache_markers]
        after = [m for item in items[written[-1] :] for m in item.cache_markers] + list(_automatic(request))
        spare = (
            _MOST_MARKERS - len(heads) - len(_automatic(request)) - sum(len(i.cache_markers) for i in items)
        )
        lasting = [at for at in written if items[at].lasts][-1:]
        wanted = (lasting or written[-1:]) if after else [written[-1], *lasting]
        # Longer lifetimes must come first. With no marker after it, ours stands in for the client's last.
        lifetime = (after or _last_markers(request) or [SHORT_LIFETIME])[0]
        items = list(items)
        for at in wanted[: max(0, spare)]:
            before = heads + [m for item in items[:at] for m in item.cache_markers]
            marked = marked_message(items[at].raw, SHORT_LIFETIME if SHORT_LIFETIME in before else lifetime)
            items[at] = replace(items[at], raw=marked or items[at].raw)
        return super().arrange(request, items)

    def with_text(self, raw: bytes, text: str) -> bytes:
        item = jsonio.loads_exact(raw)
        if isinstance(item.get("content"), str):
            item["content"] = self.content([item["content"]])
        return super().with_text(jsonio.dumps(item), text)

    def can_answer_freely(self, request: RequestData) -> bool:
        shaped = as_object(request.field("output_config")).get("format")
        # A `tool_choice` of none would stop the provider's tools, but changing it voids the cache.
        kinds = (as_text(as_object(tool).get("type")) or "custom" for tool in as_list(request.field("tools")))
        runs_tools = not all(kind.startswith(_CLIENT_TOOLS) for kind in kinds)
        runs_tools = runs_tools or bool(system_items(request, "tool_definition"))
        return not shaped and not runs_tools and super().can_answer_freely(request)

    def reply_limit_changes(self, request: RequestData, tokens: int) -> JsonObject:
        return {"max_tokens": limit_with_thinking(request, tokens)}

    def plain_request(
        self, model: str, prompt: str, reply_tokens: int, like: RequestData | None
    ) -> JsonObject:
        body = self.plain_fields(model, like)
        if "system" in body:
            body["system"] = self.without_markers(body["system"])
        if config := as_object(body.pop("output_config", None)):
            config.pop("format", None)
            body |= {"output_config": config} if config else {}
        limit = limit_with_thinking(like, reply_tokens) if like and "thinking" in body else reply_tokens
        return body | {"max_tokens": limit, "messages": [self.user_message([prompt])]}

    def keep_alive(self, client_headers: Mapping[str, str]) -> bytes:
        return sse_event("ping", {"type": "ping"})

    def read_reply(self, whole: JsonObject) -> Reply:
        counts = as_object(whole.get("usage"))
        content = as_list(whole.get("content"))
        reply = Reply(
            model=as_text(whole.get("model")),
            usage=messages_usage(counts),
            cost_nanos=reported_cost_nanos(counts),
            service_tier="fast" if counts.get("speed") == "fast" else as_text(counts.get("service_tier")),
            region=as_text(counts.get("inference_geo")),
            items=[{"role": "assistant", "content": content}] if content else [],
            finished=whole.get("stop_reason") in ("end_turn", "tool_use"),
            error=self.error_in(whole) or silent_overflow(whole.get("stop_reason"), bool(content)),
            id=as_text(whole.get("id")),
        )
        if counts.get("iterations"):
            add_other_models(reply, counts)
        reply.prompt_tokens = _prompt_tokens(counts, content)
        return reply

    def read_events(self, events: Sequence[JsonObject]) -> Reply:
        whole: JsonObject = {}
        counts: JsonObject = {}
        first_pass = 0
        blocks: dict[int, list[JsonObject]] = {}
        for event in events:
            kind = event.get("type")
            if kind == "message_start":
                whole = dict(as_object(event.get("message")))
                counts = dict(as_object(whole.get("usage")))
                first_pass = _input_tokens(counts)
            elif kind == "message_delta":
                whole["stop_reason"] = as_object(event.get("delta")).get("stop_reason")
                counts = _updated(counts, as_object(event.get("usage")))
            elif kind in ("content_block_start", "content_block_delta"):
                piece = as_object(event.get("content_block") or event.get("delta"))
                blocks.setdefault(as_count(event.get("index")), []).append(piece)
        reply = self.read_reply(whole | {"usage": counts, "content": list(map(_assembled, blocks.values()))})
        # A stream's middle may go unread, but counts that have doubled since its start show several passes.
        if not counts.get("iterations") and _PLACEHOLDER_TOKENS < first_pass <= _input_tokens(counts) / 2:
            reply.prompt_tokens = 0
        reply.closed = reply.output_counted = whole.get("stop_reason") is not None
        last = next((event for event in reversed(events) if event.get("type") != "ping"), {})
        reply.winding_down = last.get("type") == "content_block_stop"
        reply.error = next(filter(None, map(self.error_in, events)), reply.error)
        return reply

    def text_in(self, event: JsonObject) -> str:
        delta = as_object(event.get("delta"))
        return as_text(delta.get("text") or delta.get("thinking") or delta.get("partial_json"))

    def error_body(self, status: int, code: str, message: str) -> JsonObject:
        return {"type": "error", "error": {"type": _ERROR_TYPES.get(status, "api_error"), "message": message}}


MESSAGES = Messages()


def _markers(blocks: Sequence[Any], levels: int = _BLOCK_LEVELS) -> tuple[str, ...]:
    found: list[str] = []
    for block in map(as_object, blocks if levels else ()):
        found += _markers(as_list(block.get("content")), levels - 1)
        if marker := as_object(block.get("cache_control")):
            found.append(as_text(marker.get("ttl")) or SHORT_LIFETIME)
    return tuple(found)


def _automatic(request: RequestData) -> tuple[str, ...]:
    """The lifetime of a marker at the top of the request, which falls on its last block."""
    return _markers([{"cache_control": request.field("cache_control")}])


def _last_markers(request: RequestData) -> tuple[str, ...]:
    """The lifetimes on the last message that has markers. Some that can end a history cannot take one."""
    return next(
        (entry.cache_markers for entry in reversed(request.history.entries) if entry.cache_markers), ()
    )


def _server_output(content: Any) -> str:
    """What a server-side tool found, without the encrypted copy that comes with it."""
    found = content if isinstance(content, list) else [content]
    return "\n".join(
        text_of(
            {k: v for k, v in part.items() if not k.startswith("encrypted")}
            if isinstance(part, dict)
            else part
        )
        for part in found
    )


def _input_tokens(counts: JsonObject) -> int:
    return sum(as_count(counts.get(name)) for name in _INPUT_COUNTS)


def _prompt_tokens(counts: JsonObject, content: list[Any]) -> int | None:
    """The smallest pass over the prompt, if there were several: later ones also hold what a tool found."""
    passes = [
        item for item in map(as_object, as_list(counts.get("iterations"))) if item.get("type") == "message"
    ]
    if passes:
        return min(map(_input_tokens, passes))
    return (
        0 if any(as_text(as_object(block).get("type")).endswith("_tool_use") for block in content) else None
    )


def _updated(counts: JsonObject, later: JsonObject) -> JsonObject:
    """A stream's counts, which are cumulative.

    Some gateways end on zeros. A zero is believed only if the input has moved to another of its counts.
    """
    moved = any(as_count(later.get(name)) > as_count(counts.get(name)) for name in _INPUT_COUNTS)
    return counts | {
        name: value
        for name, value in later.items()
        if value is not None and (value or moved or name not in counts)
    }


def _assembled(pieces: Sequence[JsonObject]) -> JsonObject:
    block = dict(pieces[0])
    for name in _DELTA_FIELDS:
        if text := "".join(as_text(piece.get(name)) for piece in pieces):
            block[name] = text
    if arguments := as_text(block.pop("partial_json", "")):
        try:
            block["input"] = jsonio.loads_exact(arguments)
        except ValueError:
            block["input"] = {"unfinished": arguments}
    return block
