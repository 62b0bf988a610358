"""Gemini's own API, by key and on Vertex.

A thought signature is bound to its part and not to the prompt before it, so a signed turn can follow a
checkpoint. Pleat forwards a call with its signature or flattens it, and never writes a call of its own.
"""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any
from urllib.parse import quote, unquote

from proxy import jsonio
from proxy.history.message import Media, Message, Part, Role, ToolCall, ToolResult
from proxy.jsonio import JsonObject, as_count, as_list, as_object, as_text
from proxy.wire.base import PathInfo, RequestData, Wire
from proxy.wire.content import blob_media, sealed_tokens, text_of
from proxy.wire.framing import EVENTS_OR_ARRAY
from proxy.wire.reply import Reply, Usage
from proxy.wire.vendor import Vendor, vertex_origin

_VERSION = r"/v1(?:alpha|beta)\d*"
_ON_VERTEX = re.compile(rf"(?:{_VERSION})?/(?:projects|publishers)/")
GOOGLE = Vendor(
    name="gemini",
    key_header="x-goog-api-key",
    key_variable="GEMINI_API_KEY",
    url_variable="GOOGLE_GEMINI_BASE_URL",
    default_url="https://generativelanguage.googleapis.com",
    regional_url=lambda path: vertex_origin(path) if _ON_VERTEX.match(path) else "",
    version="/v1beta",
    models_path="/models?pageSize=1000",
    probe_model=None,
    url_setting="gemini_upstream",
    key_setting="gemini_key_env",
    client_header="x-goog-api-key",
    own_paths=re.compile(
        rf"(?:/upload|/download)?{_VERSION}/(?!openai/)|/projects/[^/]+/locations/|/publishers/google/"
    ),
    model_prefixes=("gemini",),
)
_CALL = re.compile(r"/([^/:]+):(generateContent|streamGenerateContent|countTokens)/?$")
_MODEL = re.compile(r"(?<=/)[^/:?]+(?=:\w+/?(?:\?|$))")
_ROLES = {"": Role.USER, "user": Role.USER, "function": Role.USER, "tool": Role.USER, "model": Role.ASSISTANT}
_PART_NOTES = {"text", "thought", "thoughtSignature", "thought_signature"}
_SHAPING_OPTIONS = (
    "responseMimeType",
    "responseSchema",
    "responseJsonSchema",
    "responseFormat",
    "responseModalities",
    "speechConfig",
    "imageConfig",
    "stopSequences",
    "candidateCount",
)
_UNSHAPED: tuple[object, ...] = (None, 1, [], ["TEXT"], "text/plain")
_TUNING_OPTIONS = ("temperature", "topP", "topK", "thinkingConfig", "presencePenalty", "frequencyPenalty")
_THINKING_TOKENS = 4096  # thoughts count against the reply limit, and most models think unasked
_STATUSES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    413: "INVALID_ARGUMENT",
    429: "RESOURCE_EXHAUSTED",
    504: "DEADLINE_EXCEEDED",
}
_UNLISTED_TIERS = ("ON_DEMAND_OFFPEAK", "PROVISIONED_THROUGHPUT")
_BILLS_WRITES, _BILLS_WRITES_FROM = re.compile("gemini-[4-9]"), "2027-01-12"
_TIERS = {"ON_DEMAND": "", "ON_DEMAND_FLEX": "flex", "ON_DEMAND_PRIORITY": "priority"}


class Gemini(Wire):
    name = "gemini"
    vendor = GOOGLE
    history_field, system_field, tools_field = "contents", "systemInstruction", "tools"
    system_field_alias = "system_instruction"
    cache_settings = ("toolConfig", "tool_config", "cachedContent", "cached_content")
    framing = EVENTS_OR_ARRAY

    def match_path(self, path: str) -> PathInfo | None:
        if not (found := _CALL.search(path)):
            return None
        model, verb = unquote(found[1]), found[2]
        return PathInfo(counts_tokens=verb == "countTokens", model=model, stream=verb.startswith("stream"))

    def model_in_path(self, path: str) -> str:
        found = _MODEL.search(path) if "/models/" in path else None
        return unquote(found[0]) if found else ""

    def call_path(self, model: str) -> str:
        return f"/models/{_in_path(model)}:generateContent"

    def url_for_model(self, url: str, model: str) -> str:
        return _MODEL.sub(_in_path(model), url, count=1)

    def read_options(self, request: RequestData, path: PathInfo) -> tuple[str, bool, int]:
        return path.model, path.stream, as_count(_get(_options(request), "maxOutputTokens"))

    def _decode(self, item: Any) -> Message:
        role = _ROLES.get(as_text(as_object(item).get("role")).lower())
        if role is None or "parts" not in as_object(item):
            return Message(Role.OTHER, (jsonio.dumps(item, sort_keys=True).decode(),))
        parts: list[Part] = []
        calls: list[ToolCall] = []
        results: list[ToolResult] = []
        thoughts: list[str] = []
        # Ids are optional, and clients add or drop them. A result answers the call of its name and rank.
        ranks: Counter[str] = Counter()
        for part in _parts(item):
            call, response = _get(part, "functionCall"), _get(part, "functionResponse")
            if call or response:
                name = text_of(as_object(call or response).get("name"))
                ranks[name] += 1
                if call:
                    arguments = text_of(as_object(call).get("args") or {})
                    calls.append(ToolCall(f"{name}#{ranks[name]}", name, arguments))
                else:
                    results.append(_result(f"{name}#{ranks[name]}", as_object(response)))
            elif part.get("thought") is True:
                thoughts.append(as_text(part.get("text")))
            elif shown := _read_part(part):
                parts.append(shown)
        if role is Role.USER and results and not parts:
            role = Role.TOOL
        elif role is Role.ASSISTANT and parts and all(isinstance(part, str) for part in parts):
            parts = ["".join(map(str, parts))]  # a stream's pieces, which only some clients join
        hidden_tokens = sum(sealed_tokens(_get(part, "thoughtSignature")) for part in _parts(item))
        return Message(role, tuple(parts), tuple(calls), tuple(results), "".join(thoughts), hidden_tokens)

    def decode_system(self, value: Any) -> Message:
        parts = [value] if isinstance(value, str) else map(_read_part, _parts(value))
        return Message(Role.SYSTEM, tuple(filter(None, parts)))

    def decode_tools(self, value: Any) -> Message:
        return Message(Role.SYSTEM, (text_of(value),))

    def why_left_alone(self, request: RequestData) -> str:
        return "the start of the prompt is on the server" if _field(request, "cachedContent") else ""

    def continues_reply(self, request: RequestData) -> bool:
        return bool(_field(request, "continuationToken"))

    def choices(self, request: RequestData) -> int:
        return max(1, as_count(_get(_options(request), "candidateCount")))

    def stored_history(self, request: RequestData) -> str | None:
        return "" if _field(request, "cachedContent") else None  # many conversations share one cache

    def can_answer_freely(self, request: RequestData) -> bool:
        options, tools = _options(request), request.field("tools")
        shaped = any(_get(options, name) not in _UNSHAPED for name in _SHAPING_OPTIONS)
        mode = _get(_get(_field(request, "toolConfig"), "functionCallingConfig"), "mode")
        runs_tools = any(_without(tool, "functionDeclarations") for tool in _objects(tools))
        return not shaped and not runs_tools and as_text(mode).upper() != "ANY"

    def user_message(self, parts: Sequence[Part]) -> JsonObject:
        written = [p.part if isinstance(p, Media) else {"text": p} for p in parts if _is_something(p)]
        return {"role": "user", "parts": written}

    def assistant_message(self, text: str) -> JsonObject:
        return {"role": "model", "parts": [{"text": text}]}

    def system_value(self, text: str) -> object:
        return {"parts": [{"text": text}]}

    def with_text(self, raw: bytes, text: str) -> bytes:
        item = jsonio.loads_exact(raw)
        return jsonio.dumps(item | {"parts": [*_parts(item), {"text": text}]})

    def merged(self, first: bytes, second: bytes) -> bytes:
        item = jsonio.loads_exact(first)
        return jsonio.dumps(item | {"parts": [*_parts(item), *_parts(jsonio.loads_exact(second))]})

    def continued(self, raw: bytes, text: str) -> list[bytes]:
        if self.decode(jsonio.loads(raw)).role in (Role.USER, Role.TOOL):
            return [self.with_text(raw, text)]
        return [raw, jsonio.dumps(self.user_message([text]))]

    def with_texts_rewritten(self, raw: bytes, rewrite: Callable[[str], str]) -> bytes:
        item = jsonio.loads_exact(raw)
        if "parts" not in as_object(item):
            return raw
        return jsonio.dumps(item | {"parts": [_rewritten_part(part, rewrite) for part in _parts(item)]})

    def with_media_replaced(self, raw: bytes, replace: Callable[[Media], str | None]) -> bytes:
        item = jsonio.loads_exact(raw)
        parts = [_with_media_replaced(part, replace) for part in _parts(item)]
        return raw if parts == _parts(item) else jsonio.dumps(item | {"parts": parts})

    def reply_limit_changes(self, request: RequestData, tokens: int) -> JsonObject:
        options = _without(_options(request), "maxOutputTokens")
        name = "generation_config" if request.field("generation_config") else "generationConfig"
        return {name: options | {"maxOutputTokens": _limit(options, tokens, request.reply_limit)}}

    def plain_request(
        self, model: str, prompt: str, reply_tokens: int, like: RequestData | None
    ) -> JsonObject:
        given, options = (like.other_fields(), _options(like)) if like else ({}, {})
        body = _without(given, "model", "tools", "toolConfig", "cachedContent", "generationConfig")
        options = _without(options, "maxOutputTokens", *_SHAPING_OPTIONS)
        same_model = like if like and like.model == model else None
        if not same_model:
            options = _without(options, *_TUNING_OPTIONS)
        options["maxOutputTokens"] = _limit(
            options, reply_tokens, same_model.reply_limit if same_model else 0
        )
        return body | {"contents": [self.user_message([prompt])], "generationConfig": options}

    def read_reply(self, whole: JsonObject) -> Reply:
        reply = self.read_events([whole])
        reply.closed = reply.output_counted = True
        return reply

    def read_events(self, events: Sequence[JsonObject]) -> Reply:
        candidates = [found for event in events for found in _objects(event.get("candidates"))]
        first = [candidate for candidate in candidates if not candidate.get("index")]
        parts = _joined([part for candidate in first for part in _parts(candidate.get("content"))])
        reason = _last([candidate.get("finishReason") for candidate in first])
        blocked = any(_get(event.get("promptFeedback"), "blockReason") for event in events)
        # The counts are cumulative. On Vertex, only the last chunk's hold any tokens.
        counts = as_object(_last([event.get("usageMetadata") for event in events]))
        model, traffic = as_text(_last([e.get("modelVersion") for e in events])), counts.get("trafficType")
        return Reply(
            model=model.removeprefix("models/"),
            usage=_usage(counts, _searches(candidates, model)) if "promptTokenCount" in counts else None,
            service_tier=as_text(counts.get("serviceTier")).lower() or _TIERS.get(as_text(traffic), ""),
            items=[{"role": "model", "parts": parts}] if parts else [],
            finished=reason == "STOP",
            closed=bool(reason or blocked),
            output_counted=bool(reason or blocked),
            cost_omits=_omitted_charges(model, events, candidates),
            prompt_tokens=as_count(counts.get("promptTokenCount")),  # what its tools read is counted apart
            error=_last([self.error_in(event) for event in events]),
        )

    def text_in(self, event: JsonObject) -> str:
        parts = (part for item in _objects(event.get("candidates")) for part in _parts(item.get("content")))
        return "".join(text_of(part.get("text") or _get(part, "functionCall")) for part in parts)

    def error_in(self, payload: JsonObject) -> object:
        return payload if payload.get("error") else None

    def error_body(self, status: int, code: str, message: str) -> JsonObject:
        if status == 402:  # Gemini CLI retries a 429 that does not speak of a spending cap
            status, message = 429, f"{message} This is a spending cap of Pleat's."
        name = _STATUSES.get(status, "FAILED_PRECONDITION" if status < 500 else "UNAVAILABLE")
        return {"error": {"code": status, "message": message, "status": name}}


GEMINI = Gemini()


@cache
def _snake_case(name: str) -> str:
    return re.sub("[A-Z]", lambda capital: f"_{capital[0].lower()}", name)


def _get(holder: object, name: str) -> Any:
    """A field in either of the spellings that Google accepts."""
    fields = as_object(holder)
    return fields[name] if name in fields else fields.get(_snake_case(name))


def _without(holder: JsonObject, *names: str) -> JsonObject:
    dropped = {*names, *map(_snake_case, names)}
    return {name: value for name, value in holder.items() if name not in dropped}


def _field(request: RequestData, name: str) -> Any:
    return request.field(name) or request.field(_snake_case(name))


def _options(request: RequestData) -> JsonObject:
    return as_object(_field(request, "generationConfig"))


def _objects(value: object) -> list[JsonObject]:
    """A repeated field, for which Google also takes a single object."""
    return [value] if isinstance(value, dict) else [as_object(inner) for inner in as_list(value)]


def _parts(content: object) -> list[JsonObject]:
    return _objects(as_object(content).get("parts"))


def _last(values: Sequence[object]) -> object:
    return next(filter(None, reversed(values)), None)


def _in_path(model: str) -> str:
    return quote(model.removeprefix("models/"), safe="")


def _is_something(part: Part) -> bool:
    return isinstance(part, Media) or bool(part.strip())


def _read_part(part: JsonObject) -> Part:
    if part.get("text") is not None or part.keys() <= _PART_NOTES:
        return text_of(part.get("text"))
    unsigned = _without(part, "thoughtSignature")
    if blob := _get(part, "inlineData") or _get(part, "fileData"):
        return blob_media(unsigned, as_text(_get(blob, "mimeType")), as_text(_get(blob, "data")))
    return Media("attachment", unsigned, len(jsonio.dumps(unsigned)) // 4)


def _result(call_id: str, response: JsonObject) -> ToolResult:
    """A function's response. Clients put plain output in a lone field, such as `output` or `error`."""
    fields = as_object(response.get("response"))
    said = next(iter(fields.values())) if len(fields) == 1 else None
    media = tuple(part for part in map(_read_part, _parts(response)) if isinstance(part, Media))
    text = said if isinstance(said, str) else jsonio.dumps(fields, sort_keys=True).decode()
    return ToolResult(call_id, text, bool(fields.get("error")), media)


def _rewritten_part(part: JsonObject, rewrite: Callable[[str], str]) -> JsonObject:
    result = dict(part)
    for name, value in part.items():
        if name == "text":
            result[name] = _rewritten(value, rewrite)
        elif name.startswith("function") and isinstance(value, dict):
            said = {key: _rewritten(value[key], rewrite) for key in ("args", "response") if key in value}
            result[name] = value | said
    return result


def _rewritten(value: Any, rewrite: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _rewritten(inner, rewrite) for key, inner in value.items()}
    if isinstance(value, list):
        return [_rewritten(inner, rewrite) for inner in value]
    return rewrite(value) if isinstance(value, str) else value


def _with_media_replaced(part: JsonObject, replace: Callable[[Media], str | None]) -> JsonObject:
    def note_for(inner: JsonObject) -> str | None:
        media = _read_part(inner)
        return replace(media) if isinstance(media, Media) and media.kind != "attachment" else None

    response = as_object(_get(part, "functionResponse"))
    if not response:
        return {"text": note} if (note := note_for(part)) else part
    # A response's own parts cannot be text, so the notes join its fields.
    notes = [(inner, note_for(inner)) for inner in _parts(response)]
    if not (removed := [note for _, note in notes if note]):
        return part
    fields = as_object(response.get("response")) | {"removed_media": removed}
    kept = [inner for inner, note in notes if not note]
    response = _without(response, "parts") | {"response": fields} | ({"parts": kept} if kept else {})
    return _without(part, "functionResponse") | {"functionResponse": response}


def _limit(options: JsonObject, tokens: int, client_limit: int) -> int:
    """A reply limit with room for `tokens` after the thoughts, within the client's where that is larger."""
    budget = _get(_get(options, "thinkingConfig"), "thinkingBudget")
    wanted = tokens + (0 if budget == 0 else as_count(budget) or _THINKING_TOKENS)
    return max(tokens, min(wanted, client_limit or wanted))


def _joined(pieces: Sequence[JsonObject]) -> list[JsonObject]:
    """A stream's parts, with each run of text as one part. A signature ends a run."""
    parts: list[JsonObject] = []
    for piece in pieces:
        last = parts[-1] if parts else {}
        open_text = isinstance(last.get("text"), str) and "thoughtSignature" not in last
        if open_text and isinstance(piece.get("text"), str) and last.get("thought") == piece.get("thought"):
            parts[-1] = piece | {"text": last["text"] + piece["text"]}
        elif piece != {"text": ""}:
            parts.append(piece)
    return parts


def _searches(candidates: Sequence[JsonObject], model: str) -> int:
    """The searches that are billed: each query from Gemini 3 on, and before that one for a prompt."""
    found = (as_list(_get(c.get("groundingMetadata"), "webSearchQueries")) for c in candidates)
    queries = {as_text(query) for listed in found for query in listed} - {""}
    return min(1, len(queries)) if "gemini-2" in model else len(queries)


def _omitted_charges(
    model: str, events: Sequence[JsonObject], candidates: Sequence[JsonObject]
) -> tuple[str, ...]:
    """What the call was charged for, and no count of its usage shows."""
    omitted = ["grounding"] if any(map(_used_other_grounding, candidates)) else []
    traffic = _get(_last([event.get("usageMetadata") for event in events]), "trafficType")
    if traffic in _UNLISTED_TIERS:
        omitted.append("service_tier")
    made_on_vertex = as_text(_last([event.get("createTime") for event in events]))
    if _BILLS_WRITES.search(model) and made_on_vertex >= _BILLS_WRITES_FROM:
        omitted.append("cache_writes")
    return tuple(omitted)


def _used_other_grounding(candidate: JsonObject) -> bool:
    """Whether it drew on Maps, a search for images or a store of documents, which are billed apart."""
    chunks = _objects(_get(candidate.get("groundingMetadata"), "groundingChunks"))
    found_images = _get(candidate.get("groundingMetadata"), "imageSearchQueries")
    return bool(found_images) or any("maps" in chunk or "retrievedContext" in chunk for chunk in chunks)


def _usage(counts: JsonObject, searches: int) -> Usage:
    def total(name: str) -> int:
        return as_count(counts.get(name))

    def of_kind(name: str, modality: str) -> int:
        details = _objects(counts.get(name))
        return sum(as_count(d.get("tokenCount")) for d in details if d.get("modality") == modality)

    prompt, thoughts = total("promptTokenCount"), total("thoughtsTokenCount")
    cached, said = min(prompt, total("cachedContentTokenCount")), total("candidatesTokenCount")
    audio, images = (
        max(0, of_kind("promptTokensDetails", kind) - of_kind("cacheTokensDetails", kind))
        for kind in ("AUDIO", "IMAGE")
    )
    return Usage(
        uncached_tokens=prompt - cached + total("toolUsePromptTokenCount"),
        cache_read_tokens=cached,
        input_audio_tokens=min(audio, prompt - cached),
        input_image_tokens=min(images, prompt - cached),
        output_tokens=said + thoughts,
        reasoning_tokens=thoughts,
        output_audio_tokens=min(said, of_kind("candidatesTokensDetails", "AUDIO")),
        output_image_tokens=min(said, of_kind("candidatesTokensDetails", "IMAGE")),
        web_searches=searches,
    )
