"""OpenAI Responses."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from proxy import jsonio
from proxy.history.message import Message, Part, Role, ToolCall, ToolResult
from proxy.jsonio import JsonObject, as_list, as_object, as_text
from proxy.wire.base import PathInfo, RequestData
from proxy.wire.content import media, read_parts, read_result, schema_text, sealed_tokens, text_of
from proxy.wire.formats.openai import CACHE_SETTINGS, OpenAIWire, openai_reply
from proxy.wire.formats.role_content import sse_event, system_items, unknown_item
from proxy.wire.formats.usage import add_hosted_tools
from proxy.wire.reply import Reply

_ROLES = {"system": Role.SYSTEM, "developer": Role.SYSTEM, "user": Role.USER, "assistant": Role.ASSISTANT}
_SETTINGS = ("additional_tools", "configuration_update", "mcp_list_tools")
_COMPACT_PATH = "/compact"
_SERVER_SIDE = ("compaction_trigger", "item_reference")
_SERVER_RUN = (
    "web_search_call",
    "file_search_call",
    "code_interpreter_call",
    "image_generation_call",
    "mcp_call",
)
_CLIENT_TOOLS = (
    *("function", "custom", "namespace", "apply_patch", "local_shell"),
    *("computer", "computer_use_preview"),
)
_ENVELOPE = ("type", "id", "call_id", "status", "name", "approval_request_id")
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")

_UPDATE = "configuration_update"
_BETWEEN = {"type": "message", "role": "developer", "content": "[The settings changed again.]"}


class Responses(OpenAIWire):
    name = "responses"
    path = "/responses"
    counting_path = "/responses/input_tokens"
    history_field = "input"
    system_field = "instructions"
    reply_limit_fields = ("max_output_tokens",)
    last_event = re.compile(rb'"type"\s*:\s*"(?:response\.(?:completed|incomplete|failed)|error)"')
    preamble_types = frozenset({"response.created", "response.in_progress", "response.queued", "keepalive"})
    closing_types = frozenset({*_LAST_EVENTS, "error"})
    error_event_name = "response.failed"
    unplain_fields = (
        *("max_tool_calls", "top_logprobs", "prompt", "context_management", "truncation"),
        *("prompt_cache_options", "image"),
        *("previous_response_id", "conversation", "background", "background_options"),
    )
    tuning_fields = ("text", "include")
    cache_settings = ("text", *CACHE_SETTINGS)

    def match_path(self, path: str) -> PathInfo | None:
        bare = path.rstrip("/")
        info = super().match_path(bare.removesuffix(_COMPACT_PATH))
        return replace(info, compacts=True) if info and bare.endswith(_COMPACT_PATH) else info

    def _decode(self, item: Any) -> Message:
        if isinstance(item, str):
            return Message(Role.USER, (item,))
        if not isinstance(item, dict):
            return unknown_item(item)
        kind = as_text(item.get("type")) or ("message" if "role" in item else "item_reference")
        if kind == "message" and (role := _ROLES.get(as_text(item.get("role")))):
            return Message(role, read_parts(item.get("content")))
        if kind == "reasoning":
            return _reasoning(item)
        if kind in _SETTINGS:
            text = schema_text(as_list(item.get("tools"))) or text_of(_payload(item))
            return Message(Role.SYSTEM, (text,), setting=kind)
        if kind == "compaction":
            return Message(Role.OTHER, (kind,), hidden_tokens=_encrypted_tokens(item))
        if kind in _SERVER_SIDE:
            return Message(Role.OTHER, (kind,), server_side=True)
        if kind.endswith("_output") or kind == "mcp_approval_response":
            return Message(Role.TOOL, results=(_result(item),))
        if kind.endswith("_call") or kind in ("program", "mcp_approval_request"):
            return _call(kind, item)
        return unknown_item(item)

    def decode_system(self, value: Any) -> Message:
        return Message(Role.SYSTEM, (as_text(value),))

    def why_left_alone(self, request: RequestData) -> str:
        if request.field("previous_response_id") or request.field("conversation"):
            return "the history is on the server"
        if request.field("context_management") or any(e.server_side for e in request.history.entries):
            return "the request uses the provider's own compaction or stored items"
        return ""

    def patient_tier(self, request: RequestData) -> str:
        window = as_object(request.field("background_options")).get("completion_window")
        return f"background-{window}" if window in ("2h", "8h") else ""

    def stored_history(self, request: RequestData) -> str | None:
        if named := as_text(request.field("previous_response_id")) or _conversation_id(request):
            return named
        return "" if any(entry.server_side for entry in request.history.entries) else None

    def stored_as(self, request: RequestData, reply: Reply) -> list[str]:
        own = reply.id if self.is_stored(request) else ""
        return list(filter(None, (own, _conversation_id(request))))

    def is_stored(self, request: RequestData) -> bool:
        return request.field("store") is not False

    def decode_tools(self, value: Any) -> Message:
        return super().decode_tools(
            _not_deferred(value)
        )  # a search's output has the definitions that it loads

    def with_results_replaced(self, raw: bytes, parts: Mapping[str, Sequence[Part]]) -> bytes:
        return jsonio.dumps(
            self.user_message([part for replacement in parts.values() for part in replacement])
        )

    def lasting_items(self, raws: Sequence[bytes]) -> list[bytes]:
        return lasting_items(raws)

    def is_compaction_trigger(self, raw: bytes) -> bool:
        return as_object(jsonio.loads(raw)).get("type") == "compaction_trigger"

    def text_part(self, text: str) -> JsonObject:
        return {"type": "input_text", "text": text}

    def user_message(self, parts: Sequence[Part]) -> JsonObject:
        return {"type": "message", "role": "user", "content": self.content(parts)}

    def assistant_message(self, text: str) -> JsonObject:
        return {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}

    def can_answer_freely(self, request: RequestData) -> bool:
        shape = as_object(as_object(request.field("text")).get("format")).get("type", "text")
        # An MCP server is reached whatever the `tool_choice`: to list its tools, or to run an approved call.
        elsewhere = request.field("background") or "mcp" in _provider_tools(request)
        is_updated = any(
            raw for raw in system_items(request, _UPDATE) if b'"tools"' in raw or b'"format"' in raw
        )
        return shape == "text" and not (elsewhere or is_updated) and super().can_answer_freely(request)

    def reply_limit_changes(self, request: RequestData, tokens: int) -> JsonObject:
        changes: JsonObject = {"store": False}
        if request.field("truncation") == "auto":  # a summary must have read all that it is said to cover
            changes["truncation"] = "disabled"
        if (options := as_object(request.field("prompt_cache_options"))).pop("prewarm", None):
            changes["prompt_cache_options"] = options
        if _provider_tools(request) or request.field("prompt"):  # a saved prompt can bring tools too
            changes["tool_choice"] = "none"
        return changes | ({"max_output_tokens": tokens} if _takes_limit(request) else {})

    def plain_request(
        self, model: str, prompt: str, reply_tokens: int, like: RequestData | None
    ) -> JsonObject:
        body = self.plain_fields(model, like) | {"input": [self.user_message([prompt])], "store": False}
        as_object(body.get("text")).pop("format", None)
        as_object(body.get("reasoning")).pop("experimental", None)  # it needs a tool
        if like and (context := as_object(like.field("reasoning")).get("context")):
            body.setdefault("reasoning", {"context": context})  # Codex's "lite" header needs it of any model
        return body | ({"max_output_tokens": reply_tokens} if _takes_limit(like) else {})

    def keep_alive(self, client_headers: Mapping[str, str]) -> bytes:
        # Codex hears only events, while the SDKs' helpers refuse any before `response.created`.
        if client_headers.get("originator", "").startswith("codex"):
            return sse_event("keepalive", {"type": "keepalive"})
        return super().keep_alive(client_headers)

    def error_payload(self, status: int, body: bytes) -> JsonObject:
        """The SDKs raise on an event's own `error`, and Codex reads that of the response."""
        error = super().error_payload(status, body)["error"]
        error["code"] = str(error["code"])
        response = {"id": "", "object": "response", "status": "failed", "output": [], "error": error}
        return {"type": self.error_event_name, "sequence_number": 0, "response": response, "error": error}

    def read_reply(self, whole: JsonObject) -> Reply:
        reply = openai_reply(whole, as_object(whole.get("usage")))
        reply.items = [as_object(item) for item in as_list(whole.get("output"))]
        reply.id, reply.previous_id = as_text(whole.get("id")), as_text(whole.get("previous_response_id"))
        reply.has_all_items = bool(reply.items)
        reply.finished = whole.get("status") == "completed"
        reply.deferred = bool(whole.get("background")) and whole.get("status") in ("queued", "in_progress")
        reply.error = self.error_in(whole)
        reply.job = as_text(whole.get("id")) if whole.get("background") is True else ""
        add_hosted_tools(reply, whole)
        if any(item.get("type") in _SERVER_RUN or item.get("execution") == "server" for item in reply.items):
            reply.prompt_tokens = 0
        return reply

    def read_events(self, events: Sequence[JsonObject]) -> Reply:
        latest = next((event for event in reversed(events) if "response" in event), {})
        reply = self.read_reply(as_object(latest.get("response")))
        reply.closed = latest.get("type") in _LAST_EVENTS
        reply.winding_down = bool(events) and as_text(events[-1].get("type")).endswith(".done")
        reply.error = next(filter(None, map(self.error_in, events)), None)
        if not reply.items:
            reply.items = [
                as_object(e.get("item")) for e in events if e.get("type") == "response.output_item.done"
            ]
        if not reply.items and (text := "".join(map(self.text_in, events))):
            reply.items = [self.assistant_message(text)]
        return reply

    def text_in(self, event: JsonObject) -> str:
        return as_text(event.get("delta")) if as_text(event.get("type")).endswith(".delta") else ""

    def error_in(self, payload: JsonObject) -> object:
        return super().error_in(payload) or super().error_in(as_object(payload.get("response")))


RESPONSES = Responses()


def _conversation_id(request: RequestData) -> str:
    conversation = request.field("conversation")
    return as_text(as_object(conversation).get("id") or conversation)


def _takes_limit(request: RequestData | None) -> bool:
    """Whether the server takes a reply limit. The ChatGPT backend refuses one, and serves only streams."""
    return request is None or not request.stream or bool(request.reply_limit)


def _provider_tools(request: RequestData) -> set[str]:
    """The types of the tools on offer that the provider runs. Items of the history can add some."""
    tools = as_list(request.field("tools"))
    for raw in system_items(request, "additional_tools"):
        tools += as_list(as_object(jsonio.loads(raw)).get("tools"))
    offered = (tool for tool in map(as_object, tools) if tool.get("execution") != "client")
    return {as_text(tool.get("type")) for tool in offered}.difference(_CLIENT_TOOLS)


def _payload(item: JsonObject) -> JsonObject:
    return {key: item[key] for key in sorted(item) if key not in _ENVELOPE}


def _encrypted_tokens(item: JsonObject) -> int:
    """A guess at what the provider restores for an item, from its encrypted copy or by its id."""
    return sealed_tokens(item.get("encrypted_content") or item.get("id"))


def _reasoning(item: JsonObject) -> Message:
    parts = read_parts(item.get("summary")) + read_parts(item.get("content"))
    return Message(
        Role.ASSISTANT,
        reasoning="\n".join(part for part in parts if isinstance(part, str)),
        hidden_tokens=_encrypted_tokens(item),
        leads=True,
    )


def _call(kind: str, item: JsonObject) -> Message:
    payload = _payload(item)
    output = payload.pop("output", None) or payload.pop("outputs", None) or payload.pop("results", None)
    if kind == "image_generation_call":
        output = "[an image]" if payload.pop("result", None) else output
    arguments = payload.get("arguments", payload.get("input", payload))
    call_id = text_of(item.get("call_id") or item.get("id"))
    call = ToolCall(call_id, as_text(item.get("name")) or kind.removesuffix("_call"), text_of(arguments))
    is_nested = as_object(item.get("caller")).get("type") == "program"
    results = (ToolResult(call_id, text_of(output)),) if kind in _SERVER_RUN else ()
    return Message(
        Role.ASSISTANT,
        calls=(call,),
        results=results,
        is_async=item.get("async") is True,
        is_nested=is_nested,
    )


def _result(item: JsonObject) -> ToolResult:
    call_id = item.get("call_id") or item.get("approval_request_id") or item.get("id")
    output = item.get("output", _payload(item))
    if as_object(output).get("type") == "computer_screenshot":
        return ToolResult(text_of(call_id), "", media=(media(output | {"type": "input_image"}),))
    if item.get("type") == "video_read_call_output" and isinstance(output, dict):
        frames = [
            {"type": "input_image", "image_url": as_object(f).get("image_url")}
            for f in as_list(output.get("frames"))
        ]
        sound = [{"type": "input_audio", "input_audio": output["audio"]}] if output.get("audio") else []
        output = frames + sound or output
    if isinstance(output, list) and not all("type" in as_object(part) for part in output):
        output = text_of(output)  # a shell's list of stdout and stderr
    result = read_result(call_id, output, item.get("status") == "failed")
    if item.get("type") == "tool_search_output":
        result.loads = tuple(as_text(as_object(tool).get("name")) for tool in as_list(item.get("tools")))
    return result


def _not_deferred(tools: object) -> list[JsonObject]:
    return [
        tool | {"tools": _not_deferred(tool["tools"])} if "tools" in tool else tool
        for tool in map(as_object, as_list(tools))
        if not tool.get("defer_loading")
    ]


def lasting_items(raws: Sequence[bytes]) -> list[bytes]:
    """A search's output becomes the tools that it found. Updates may not be adjacent, so they merge."""
    items: list[bytes] = []
    previous: JsonObject = {}
    for raw in raws:
        item = as_object(jsonio.loads_exact(raw))
        if item.get("type") == "tool_search_output":
            item = {"type": "additional_tools", "role": "developer", "tools": _loaded(item.get("tools"))}
            raw = jsonio.dumps(item)
        elif item.get("type") == previous.get("type") == _UPDATE:
            if not ("tools" in item and "tools" in previous):  # changes of tools do not add up so
                items.pop()
                raw = jsonio.dumps(item := _merged(previous, item))
            else:
                items.append(jsonio.dumps(_BETWEEN))
        items.append(raw)
        previous = item
    return items


def _loaded(tools: object) -> list[JsonObject]:
    return [
        {
            key: _loaded(value) if key == "tools" else value
            for key, value in tool.items()
            if key != "defer_loading"
        }
        for tool in map(as_object, as_list(tools))
    ]


def _merged(earlier: JsonObject, later: JsonObject) -> JsonObject:
    """Each setting, such as `reasoning.effort`, as the later of the two updates that names it has it."""
    groups = {key: value for key, value in later.items() if isinstance(value, dict)}
    merged = earlier | later | {key: as_object(earlier.get(key)) | value for key, value in groups.items()}
    return {key: value for key, value in merged.items() if key != "id"}
