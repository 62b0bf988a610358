"""OpenAI Chat Completions, and the many servers that speak it."""

import re
from collections.abc import Sequence
from typing import Any

from proxy.history.message import Message, Part, Role, ToolCall
from proxy.jsonio import JsonObject, as_count, as_list, as_object, as_text
from proxy.wire.base import RequestData, UsageEvent
from proxy.wire.content import read_parts, read_result, text_of
from proxy.wire.formats.openai import OpenAIWire, openai_reply
from proxy.wire.formats.role_content import unknown_item
from proxy.wire.reply import Reply

_ROLES = {"system": Role.SYSTEM, "developer": Role.SYSTEM, "user": Role.USER, "assistant": Role.ASSISTANT}
_REFUSES_MAX_TOKENS = re.compile(r"(^|/)(o\d|gpt-[5-9])")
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
    output_shaping_fields = ("response_format", "n", "stop", "audio", "prediction", "function_call")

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
        )

    def decode_system(self, value: Any) -> Message:
        return Message(Role.SYSTEM, (text_of(as_object(value).get("json_schema")),))

    def user_message(self, parts: Sequence[Part]) -> JsonObject:
        # A plain string where possible: some servers' templates take nothing else.
        texts = [part for part in parts if isinstance(part, str)]
        return {
            "role": "user",
            "content": "\n\n".join(texts) if len(texts) == len(parts) else self.content(parts),
        }

    def usage_changes(self, request: RequestData) -> JsonObject:
        if not request.stream:
            return {}
        options = as_object(request.field("stream_options"))
        return {} if options.get("include_usage") else {"stream_options": options | {"include_usage": True}}

    def reply_limit_changes(self, request: RequestData, tokens: int) -> JsonObject:
        return {_limit_field(request.model, request): tokens} | self.usage_changes(request)

    def plain_request(
        self, model: str, prompt: str, reply_tokens: int, like: RequestData | None
    ) -> JsonObject:
        return {
            "model": model,
            "messages": [self.user_message([prompt])],
            _limit_field(model, like): reply_tokens,
        }

    def read_reply(self, whole: JsonObject) -> Reply:
        reply = openai_reply(whole, _counts(whole))
        choice = _first_choice(whole)
        reply.items = [message] if (message := as_object(choice.get("message"))) else []
        reply.finished = choice.get("finish_reason") in _NORMAL_ENDS
        reply.error = self.error_in(whole)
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
        reply.items, reply.error = [_assembled(deltas)], error
        reply.finished, reply.closed = finish in _NORMAL_ENDS, finish is not None
        return reply


CHAT = Chat()


def _call(call: JsonObject) -> ToolCall:
    body = as_object(call.get("function") or call.get("custom"))
    arguments = body.get("arguments", body.get("input"))
    return ToolCall(text_of(call.get("id")), text_of(body.get("name")), text_of(arguments))


def _limit_field(model: str, like: RequestData | None) -> str:
    if _REFUSES_MAX_TOKENS.search(model.lower()) and not (
        like and like.model == model and like.field("max_tokens")
    ):
        return "max_completion_tokens"
    return "max_completion_tokens" if like and like.field("max_completion_tokens") else "max_tokens"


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
