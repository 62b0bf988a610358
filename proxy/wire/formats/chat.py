"""OpenAI Chat Completions, and the many servers that speak it."""

import re
from collections.abc import Sequence
from typing import Any

from proxy.history.message import Message, Part, Role, ToolCall
from proxy.jsonio import JsonObject, as_count, as_list, as_object, as_text
from proxy.wire.base import RequestData, UsageEvent
from proxy.wire.content import read_parts, read_result, sealed_tokens, text_of
from proxy.wire.errors import silent_overflow
from proxy.wire.formats.openai import CACHE_SETTINGS, OpenAIWire, history_holds, openai_reply
from proxy.wire.formats.role_content import limit_with_thinking, marked_history, unknown_item
from proxy.wire.reply import Reply

_ROLES = {"system": Role.SYSTEM, "developer": Role.SYSTEM, "user": Role.USER, "assistant": Role.ASSISTANT}
_REFUSES_MAX_TOKENS = re.compile(r"(^|/)(o\d|gpt-[5-9])")
_CLAUDE = re.compile("claude|anthropic", re.IGNORECASE)
_MARKER_KEY = b'"cache_control"'  # inside a string, its quotes would be escaped
_CLIENT_TOOLS = (None, "function", "custom")
# The fields with which OpenAI, xAI, Qwen and Azure have the server search.
_SEARCH_FIELDS = ("web_search_options", "search_parameters", "enable_search", "data_sources")
_HIDING_FIELDS = ("audio", "reasoning", "reasoning_details", "thinking_blocks")
_NORMAL_ENDS = ("stop", "tool_calls", "function_call", "eos", "end_turn")


class Chat(OpenAIWire):
    name = "chat"
    path = "/chat/completions"
    system_field = "response_format"  # the model reads its schema as part of the system text
    reply_limit_fields = ("max_completion_tokens", "max_tokens")
    last_event = re.compile(rb"\[DONE\](?<=[ :]\[DONE\])\s*[\r\n]")
    usage_event = UsageEvent(
        candidate=re.compile(rb'"usage"\s*:\s*\{'),
        ruled_out=re.compile(rb'"choices"\s*:\s*\[\s*\{'),
        confirm=lambda event: (
            not event.get("choices") and bool(event.get("usage")) and not event.get("error")
        ),
    )
    output_shaping_fields = (
        *("response_format", "n", "stop", "audio", "prediction", "function_call", "logit_bias"),
        *("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),  # vLLM
        *("grammar", "json_schema"),  # llama.cpp
    )
    unplain_fields = (
        *("functions", "parallel_tool_calls", "modalities", "logprobs", "top_logprobs"),
        *("continue_final_message", "add_generation_prompt", *_SEARCH_FIELDS),
    )
    tuning_fields = ("reasoning_effort", "verbosity", "frequency_penalty", "presence_penalty")
    cache_settings = ("reasoning_effort", "response_format", "verbosity", "thinking", *CACHE_SETTINGS)

    def _decode(self, item: Any) -> Message:
        role = as_text(as_object(item).get("role"))
        if role in ("tool", "function"):
            answers = item.get("tool_call_id") if role == "tool" else item.get("name")
            return Message(Role.TOOL, results=(read_result(answers, item.get("content")),))
        if role not in _ROLES:
            return unknown_item(item)
        calls = [_call(as_object(call)) for call in as_list(item.get("tool_calls"))]
        if legacy := as_object(item.get("function_call")):
            calls.append(_call({"id": legacy.get("name"), "function": legacy}))
        return Message(
            _ROLES[role],
            read_parts(item.get("content") or item.get("refusal")),
            tuple(calls),
            reasoning=as_text(item.get("reasoning_content")),
            hidden_tokens=_hidden_tokens(item) if role == "assistant" else 0,
            name=as_text(item.get("name")),
        )

    def decode_system(self, value: Any) -> Message:
        return Message(Role.SYSTEM, (text_of(as_object(value).get("json_schema")),))

    def choices(self, request: RequestData) -> int:
        return max(1, as_count(request.field("n")), as_count(request.field("best_of")))

    def user_message(self, parts: Sequence[Part]) -> JsonObject:
        # A plain string where possible: some servers' templates take nothing else.
        texts = [part for part in parts if isinstance(part, str)]
        return {
            "role": "user",
            "content": "\n\n".join(texts) if len(texts) == len(parts) else self.content(parts),
        }

    def lacks_cache_marker(self, request: RequestData) -> bool:
        if not _CLAUDE.search(request.model):
            return super().lacks_cache_marker(request)
        return not (request.field("cache_control") or history_holds(request, _MARKER_KEY))

    def with_cache_markers(self, request: RequestData) -> bytes | None:
        if not _CLAUDE.search(request.model) or _MARKER_KEY in request.history.body:
            return None
        return request.compose(marked_history(request.history))

    def usage_changes(self, request: RequestData) -> JsonObject:
        if not request.stream:
            return {}
        options = as_object(request.field("stream_options"))
        return {} if options.get("include_usage") else {"stream_options": options | {"include_usage": True}}

    def can_answer_freely(self, request: RequestData) -> bool:
        kinds = (as_object(tool).get("type") for tool in as_list(request.field("tools")))
        searches = any(request.field(name) not in (None, False) for name in _SEARCH_FIELDS)
        return not searches and all(k in _CLIENT_TOOLS for k in kinds) and super().can_answer_freely(request)

    def reply_limit_changes(self, request: RequestData, tokens: int) -> JsonObject:
        return {_limit_field(request.model, request): limit_with_thinking(request, tokens)}

    def plain_request(
        self, model: str, prompt: str, reply_tokens: int, like: RequestData | None
    ) -> JsonObject:
        limit = limit_with_thinking(like, reply_tokens) if like and like.model == model else reply_tokens
        own = {"messages": [self.user_message([prompt])], _limit_field(model, like): limit}
        return self.plain_fields(model, like) | own

    def read_reply(self, whole: JsonObject) -> Reply:
        reply = openai_reply(whole, _counts(whole))
        choice = _first_choice(whole)
        reply.items = [message] if (message := as_object(choice.get("message"))) else []
        reply.finished = choice.get("finish_reason") in _NORMAL_ENDS
        reply.error = self.error_in(whole) or silent_overflow(
            choice.get("finish_reason"), _has_output(message)
        )
        return reply

    def read_events(self, events: Sequence[JsonObject]) -> Reply:
        head: JsonObject = {}
        counts: JsonObject = {}
        finish = error = None
        deltas = []
        for event in events:
            head |= {name: event[name] for name in ("model", "service_tier") if event.get(name)}
            counts = _counts(event) or counts  # Gemini repeats them in every chunk
            error = error or self.error_in(event) or self.error_in(as_object(event.get("x_groq")))
            choice = _first_choice(event)
            if not choice.get("index"):
                finish = choice.get("finish_reason") or finish
                deltas.append(as_object(choice.get("delta")))
        reply = openai_reply(head, counts)
        reply.items, reply.error = (
            [_assembled(deltas)],
            error or silent_overflow(finish, any(map(_has_output, deltas))),
        )
        reply.finished, reply.closed = finish in _NORMAL_ENDS, finish is not None
        return reply

    def is_preamble(self, event: JsonObject) -> bool:
        choice = _first_choice(event)
        says_more = choice.get("finish_reason") or _has_output(as_object(choice.get("delta")))
        return "choices" in event and not (says_more or self.error_in(event))

    def text_in(self, event: JsonObject) -> str:
        delta = as_object(_first_choice(event).get("delta"))
        calls = [as_object(as_object(call).get("function")) for call in as_list(delta.get("tool_calls"))]
        texts = [delta.get("reasoning_content"), delta.get("content"), *(c.get("arguments") for c in calls)]
        return "".join(map(as_text, texts))


CHAT = Chat()


def _call(call: JsonObject) -> ToolCall:
    body = as_object(call.get("function") or call.get("custom"))
    arguments = body.get("arguments", body.get("input"))
    return ToolCall(text_of(call.get("id")), text_of(body.get("name")), text_of(arguments))


def _hidden_tokens(message: JsonObject) -> int:
    """A guess at what a reply holds beside its text: audio by its id, or a gateway's copy of reasoning."""
    signatures = [as_object(call).get("extra_content") for call in as_list(message.get("tool_calls"))]
    return sum(map(sealed_tokens, [*map(message.get, _HIDING_FIELDS), *signatures]))


def _limit_field(model: str, like: RequestData | None) -> str:
    if _REFUSES_MAX_TOKENS.search(model.lower()) and not (
        like and like.model == model and like.field("max_tokens")
    ):
        return "max_completion_tokens"
    return "max_completion_tokens" if like and like.field("max_completion_tokens") else "max_tokens"


def _has_output(message: JsonObject) -> bool:
    return any(value for name, value in message.items() if name != "role")


def _first_choice(payload: JsonObject) -> JsonObject:
    choices = as_list(payload.get("choices"))
    return as_object(choices[0]) if choices else {}


def _counts(payload: JsonObject) -> JsonObject:
    """The `usage` object, which Groq and Moonshot put in other places."""
    return as_object(
        payload.get("usage")
        or as_object(payload.get("x_groq")).get("usage")
        or _first_choice(payload).get("usage")
    )


def _assembled(deltas: Sequence[JsonObject]) -> JsonObject:
    message: JsonObject = {"role": "assistant", "content": "".join(as_text(d.get("content")) for d in deltas)}
    if reasoning := "".join(as_text(delta.get("reasoning_content")) for delta in deltas):
        message["reasoning_content"] = reasoning
    pieces: dict[int, list[JsonObject]] = {}
    for delta in deltas:
        for piece in map(as_object, as_list(delta.get("tool_calls"))):
            pieces.setdefault(as_count(piece.get("index")), []).append(piece)
    if pieces:
        message["tool_calls"] = [_assembled_call(call) for call in pieces.values()]
    return message


def _assembled_call(pieces: Sequence[JsonObject]) -> JsonObject:
    functions = [as_object(piece.get("function")) for piece in pieces]
    function = {name: "".join(as_text(f.get(name)) for f in functions) for name in ("name", "arguments")}
    return {"id": as_text(pieces[0].get("id")), "type": "function", "function": function}
