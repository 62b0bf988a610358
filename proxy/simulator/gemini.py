"""Gemini's own API, from the provider's side."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from proxy import jsonio
from proxy.jsonio import JsonObject, as_object, as_text
from proxy.simulator import exchange
from proxy.simulator.billing import SimulatedUsage
from proxy.simulator.exchange import (
    Event,
    Prompt,
    PromptBlock,
    Received,
    ScriptedReply,
    ServedRoute,
    canonical,
    digest_of,
)

_PATH = re.compile(
    r"/v1(?:beta1?|alpha)?((?:/projects/[^/]+/locations/[^/]+)?/publishers/google)?"
    r"/models/([^/:]+):(generateContent|streamGenerateContent|countTokens)$"
)
_FIELDS = {"contents", "systemInstruction", "tools", "toolConfig", "generationConfig", "safetySettings"}
_FIELDS |= {"cachedContent", "labels", "model", "serviceTier", "store", "continuationToken"}
_DATA = ("text", "inlineData", "fileData", "functionCall", "functionResponse", "executableCode")
_DATA_FIELDS = {*_DATA, "codeExecutionResult", "toolCall", "toolResponse"}
_PART_FIELDS = {*_DATA_FIELDS, "thought", "thoughtSignature", "mediaResolution", "videoMetadata"}
# Below these keys the names are a tool's own.
_FOREIGN = ("args", "response", "parameters", "parametersJsonSchema", "responseJsonSchema", "labels")
_SKIP_VALIDATION = "skip_thought_signature_validator"
_MOST_REPLY_TOKENS = 65_536
_HOP_TOKENS = 3000  # a later hop's prompt is counted with the output so far
_HASH_CHARS = 24


def route(path: str) -> ServedRoute | None:
    if not (found := _PATH.search(path)):
        return None
    on_vertex, model, verb = found.groups()
    streamed = verb == "streamGenerateContent"
    return ServedRoute("gemini", verb == "countTokens", model, streamed, "vertex" if on_vertex else "")


def read(body: JsonObject, called: ServedRoute) -> Prompt:
    body = _in_camel_case(body)
    if called.counts_only:
        body = as_object(body.get("generateContentRequest")) or body
    contents, options = _listed(body.get("contents")), as_object(body.get("generationConfig"))
    declared = [
        d for tool in _listed(body.get("tools")) for d in _listed(tool.get("functionDeclarations", tool))
    ]
    prompt = Prompt(exchange.tool_blocks(declared))
    prompt.add_message([_block("system", part) for part in _parts(as_object(body.get("systemInstruction")))])
    for content in contents:
        role = "assistant" if content.get("role") == "model" else "user"
        hidden = (_read_signature(part)[1] for part in _parts(content))
        thoughts = [PromptBlock(role, "thinking", text) for text in hidden if text]
        prompt.add_message(
            thoughts + [_block(role, part) for part in _parts(content) if not part.get("thought")]
        )
    if token := as_text(body.get("continuationToken")):
        if not exchange.continues(token, prompt.blocks):
            prompt.faults.append("The continuationToken was issued for another request.")
        prompt.blocks.append(PromptBlock("assistant", "other", "", fixed_tokens=_HOP_TOKENS))
    prompt.reply_limit_tokens = exchange.reply_limit(options, "maxOutputTokens")
    prompt.must_think = as_object(options.get("thinkingConfig")).get("includeThoughts") is True
    prompt.faults += _field_faults(body, contents, prompt.reply_limit_tokens)
    if not called.counts_only:
        prompt.faults += _order_faults(contents)
        prompt.faults += _signature_faults(contents, required=not called.model.startswith("gemini-2"))
    return prompt


def _in_camel_case(value: Any) -> Any:
    """Google takes each field's name in two spellings."""
    if isinstance(value, list):
        return list(map(_in_camel_case, value))
    if not isinstance(value, dict):
        return value
    named = {re.sub("_([a-z])", lambda found: found[1].upper(), key): inner for key, inner in value.items()}
    return {key: inner if key in _FOREIGN else _in_camel_case(inner) for key, inner in named.items()}


def _listed(value: object) -> list[JsonObject]:
    return exchange.objects([value] if isinstance(value, dict) else value)


def _parts(content: JsonObject) -> list[JsonObject]:
    return _listed(content.get("parts"))


def _held(content: JsonObject, kind: str) -> list[JsonObject]:
    return [as_object(part[kind]) for part in _parts(content) if kind in part]


def _block(role: str, part: JsonObject) -> PromptBlock:
    if call := as_object(part.get("functionCall")):
        text = f"{call.get('name')} {canonical(call.get('args') or {})}"
        return PromptBlock(role, "call", text, as_text(call.get("id")), exchange.MESSAGE_TOKENS)
    if result := as_object(part.get("functionResponse")):
        values = as_object(result.get("response")).values()
        text = "\n".join(value if isinstance(value, str) else canonical(value) for value in values)
        return PromptBlock(
            "tool", "result", text, as_text(result.get("id")), exchange.MEDIA_TOKENS * len(_parts(result))
        )
    if "inlineData" in part or "fileData" in part:
        return PromptBlock(role, "media", "", digest_of(canonical(part)).hex(), exchange.MEDIA_TOKENS)
    return exchange.part_block(role, part)


def _field_faults(body: JsonObject, contents: Sequence[JsonObject], limit: int | None) -> Iterator[str]:
    parts = [part for content in contents for part in _parts(content)]
    unknown = body.keys() - _FIELDS
    unknown |= {name for content in contents for name in content.keys() - {"role", "parts"}}
    unknown |= {name for part in parts for name in part.keys() - _PART_FIELDS}
    yield from (
        f'Invalid JSON payload received. Unknown name "{name}": Cannot find field.' for name in unknown
    )
    if not isinstance(body.get("systemInstruction", {}), dict):
        yield "Invalid value at 'system_instruction' (Content)."
    if not contents:
        yield "GenerateContentRequest.contents: contents is not specified."
    if not all(map(_parts, contents)):
        yield "GenerateContentRequest.contents.parts: contents.parts must not be empty."
    if any(len(part.keys() & _DATA_FIELDS) != 1 or part == {"text": ""} for part in parts):
        yield "contents.parts: required oneof field 'data' must have one initialized field."
    if limit is not None and not 0 < limit <= _MOST_REPLY_TOKENS:
        yield f"Unable to submit request because it has a maxOutputTokens value of {limit}."


def _order_faults(contents: Sequence[JsonObject]) -> Iterator[str]:
    if any(content.get("role", "user") not in ("user", "model") for content in contents):
        yield "Please use a valid role: user, model."
    if contents and contents[-1].get("role") == "model":
        yield "Requests ending with a model turn are not supported."
    after_user = False
    for before, content in pairwise([{"role": "model"}, *contents]):
        calls, results = _held(before, "functionCall"), _held(content, "functionResponse")
        # A client may send one streamed reply as several contents.
        after_user = before.get("role") != "model" or (after_user and not calls)
        if _held(content, "functionCall") and not after_user:
            yield (
                "Please ensure that function call turn comes immediately after a user turn or after a "
                "function response turn."
            )
        if results and not calls:
            yield "Please ensure that function response turn comes immediately after a function call turn."
        elif sorted(str(c.get("name")) for c in calls) != sorted(str(r.get("name")) for r in results):
            yield (
                "Please ensure that the number of function response parts is equal to the number of "
                "function call parts of the function call turn."
            )


def _signature_faults(contents: Sequence[JsonObject], *, required: bool) -> Iterator[str]:
    """Only the current turn is checked. It starts at the last user's text that answers no call."""
    starts = [
        at
        for at, content in enumerate(contents)
        if content.get("role") != "model" and not _held(content, "functionResponse")
    ]
    for content in contents[max(starts, default=0) :]:
        first = next((part for part in _parts(content) if "functionCall" in part), None)
        if first is None:
            continue
        name, given = as_object(first["functionCall"]).get("name"), first.get("thoughtSignature")
        if not given and required:
            yield f"Function call is missing a thought_signature in functionCall parts: `{name}`."
        elif given and given != _SKIP_VALIDATION and _read_signature(first)[0] != _hash_of(str(name)):
            yield "Corrupted thought signature."


def _hash_of(call_name: str) -> str:
    return digest_of(call_name).hex()[:_HASH_CHARS]


def _read_signature(part: JsonObject) -> tuple[str, str]:
    """What a part's signature holds: a hash of its call's name, and the thoughts that it stands for."""
    held = exchange.unsealed(as_text(part.get("thoughtSignature")))
    return held[:_HASH_CHARS], held[_HASH_CHARS:]


def error(message: str, code: str | None = None) -> JsonObject:
    if code == "invalid_api_key":
        return {"error": {"code": 401, "message": message, "status": "UNAUTHENTICATED"}}
    return {"error": {"code": 400, "message": message, "status": "INVALID_ARGUMENT"}}


def overflow(tokens: int, window_tokens: int) -> JsonObject:
    return error(
        f"The input token count ({tokens}) exceeds the maximum number of tokens allowed ({window_tokens})."
    )


def token_count(tokens: int) -> JsonObject:
    return {"totalTokens": tokens}


def output_parts(reply: ScriptedReply) -> list[JsonObject]:
    shown, hidden = ("", reply.thinking) if reply.hides_thinking else (reply.thinking, "")
    parts: list[JsonObject] = [{"text": shown, "thought": True}] if shown else []
    parts += [{"text": reply.text}] if reply.text else []
    signed, name = len(parts) if reply.calls else -1, reply.calls[0].name if reply.calls else ""
    for call in reply.calls:
        called = {"id": call.id, "name": call.name, "args": exchange.as_arguments(call.arguments)}
        parts.append({"functionCall": called})
    if reply.calls or (hidden and parts):
        parts[signed]["thoughtSignature"] = exchange.sealed(_hash_of(name) + hidden)
    return parts


def respond(received: Received, reply: ScriptedReply, usage: SimulatedUsage) -> JsonObject:
    counts = {
        "promptTokenCount": usage.input_tokens,
        "cachedContentTokenCount": usage.cache_read_tokens,
        "candidatesTokenCount": usage.output_tokens - usage.reasoning_tokens,
        "thoughtsTokenCount": usage.reasoning_tokens,
        "totalTokenCount": usage.input_tokens + usage.output_tokens,
    }
    whole = _chunk(received, output_parts(reply), {name: count for name, count in counts.items() if count})
    whole["candidates"][0]["finishReason"] = "MAX_TOKENS" if reply.cut_short else "STOP"
    if reply.paused:
        token = exchange.pause_token(received.prompt.blocks)
        whole["candidates"][0] |= {"finishReason": "CONTINUATION", "continuationToken": token}
    return whole


def events(received: Received, reply: ScriptedReply, usage: SimulatedUsage) -> Iterator[Event]:
    """Text comes in pieces, and the calls come together. Until the end, the usage lacks the cache's share."""
    final = respond(received, reply, usage)
    early: JsonObject = (
        {"trafficType": "ON_DEMAND"} if received.cloud else {"promptTokenCount": usage.input_tokens}
    )
    content = final["candidates"][0]["content"]
    for part in content["parts"]:
        for piece in exchange.pieces(part.get("text", "")):
            shown = {name: value for name, value in part.items() if name != "thoughtSignature"}
            yield "", _chunk(received, [shown | {"text": piece}], early)
    last = [part for part in content["parts"] if "text" not in part or "thoughtSignature" in part]
    content["parts"] = [part | {"text": ""} if "text" in part else part for part in last] or [{"text": ""}]
    yield "", final


def _chunk(received: Received, parts: list[JsonObject], counts: JsonObject) -> JsonObject:
    return {
        "candidates": [{"content": {"role": "model", "parts": parts}, "index": 0}],
        "usageMetadata": counts,
        "modelVersion": received.model,
        "responseId": f"response-{received.number}",
    }


def framed(chunks: Sequence[object], query: str) -> tuple[str, list[bytes]]:
    """A stream's content type and bytes: events if the query asks for them, else a JSON array."""
    if "alt=sse" in query.split("&"):
        return "text/event-stream", [b"data: %s\r\n\r\n" % jsonio.dumps(chunk) for chunk in chunks]
    elements = [(b"\n,\r\n" if at else b"[") + jsonio.dumps(chunk) for at, chunk in enumerate(chunks)]
    return "application/json", [*elements, b"\n]"]
