"""A request as the simulated model sees it, and its reply, in no wire format."""

import base64
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from typing import Any, Literal
from urllib.parse import parse_qsl

from xxhash import xxh3_128_digest

from proxy import jsonio
from proxy.history.message import ToolCall
from proxy.jsonio import JsonObject
from proxy.simulator.billing import SimulatedUsage

Api = Literal["chat", "responses", "messages", "gemini"]
APIS: tuple[Api, ...] = ("chat", "responses", "messages")
"""The formats that name the model in the body."""
Cloud = Literal["", "bedrock", "vertex"]
"""Who serves a format in place of its maker."""
Event = tuple[str, JsonObject | str]
"""A server-sent event's name, which may be empty, and its data."""

MESSAGE_TOKENS = 4
MEDIA_TOKENS = 765
MARKER_SECONDS = 300
_MARKERS = ("cache_control", "prompt_cache_breakpoint")
_REASONING_MODEL = re.compile(r"o\d|gpt-[5-9]")
_MEDIA_PART = re.compile("image|audio|file|document|screenshot")


@dataclass(slots=True)
class PromptBlock:
    """The unit of counting and caching."""

    role: str
    kind: Literal["tool", "loaded", "text", "media", "call", "result", "thinking", "other"]
    """A tool's definition is `tool` at the prompt's head, and `loaded` where the history brings it in."""
    text: str
    label: str = ""
    """What tells it from another with the same text: a call id, an image's data, a signature."""
    fixed_tokens: int = 0
    marker_seconds: int = 0
    """The lifetime of the cache marker on it, or 0."""
    expired: bool = False
    """The model no longer reads it and nobody pays for it, but signatures still cover it."""

    def digest(self) -> bytes:
        return digest_of(f"{self.role}\0{self.kind}\0{self.label}\0{self.text}")


@dataclass
class Prompt:
    """All that a request gives the model to read, as blocks."""

    blocks: list[PromptBlock] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    """Why a strict provider would refuse it, in that provider's words."""
    reply_limit_tokens: int | None = None
    custom_tools: set[str] = field(default_factory=set)
    """On Chat, the tools that take free text in place of JSON arguments."""
    hidden_tools: set[str] = field(default_factory=set)
    """The declared tools that the model cannot call: deferred and not loaded, or removed."""
    must_think: bool = False

    @cached_property
    def text(self) -> str:
        """Everything that the model reads."""
        return "\n".join(block.text for block in self.blocks if not block.expired)

    def add_message(self, blocks: list[PromptBlock]) -> None:
        if blocks:
            blocks[0].fixed_tokens += MESSAGE_TOKENS
        self.blocks += blocks


@dataclass(frozen=True, slots=True)
class ScriptedReply:
    """What the simulated model says."""

    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    thinking: str = ""
    cut_short: bool = False
    """It stopped at the reply limit."""
    found_tools: tuple[str, ...] = ()
    """The deferred tools that it first loads through the provider's own tool search."""
    compacts: bool = False
    """Its text stands for the whole history, as the provider's own compaction."""
    hides_thinking: bool = False
    """Its thinking is only in a signature, from which the provider restores it."""
    paused: bool = False
    """It has more to say, which a request with its token asks for."""
    is_async: bool = False
    """On Responses, its calls may be answered in any later request."""


@dataclass(frozen=True, slots=True)
class ServedRoute:
    """What a request's path says."""

    api: Api
    counts_only: bool = False
    model: str = ""
    streamed: bool = False
    cloud: Cloud = ""


@dataclass
class Received:
    """One request. The fields from `status` on are filled in as it is answered."""

    number: int
    method: str
    path: str
    query: str
    headers: Mapping[str, str]
    raw: bytes
    """After any content encoding was undone."""
    body: JsonObject
    """Empty unless the request held a JSON object. Stored items stand in place of the ids that name them."""
    route: ServedRoute | None
    prompt: Prompt
    tokens: int
    not_found: JsonObject | None = None
    """The error for an id that it names, and that is not kept."""
    status: int = 0
    error: str = ""
    reply: ScriptedReply | None = None
    usage: SimulatedUsage | None = None
    cost_usd: Decimal = Decimal(0)

    @property
    def api(self) -> Api | None:
        return self.route.api if self.route else None

    @property
    def counts_only(self) -> bool:
        """Whether it came to a token-count route."""
        return bool(self.route and self.route.counts_only)

    @property
    def asks_for_compaction(self) -> bool:
        """Whether the client wants the provider's own compaction, in any of its three forms."""
        triggered = any(item.get("type") == "compaction_trigger" for item in objects(self.body.get("input")))
        return triggered or self.path.endswith("/compact") or bool(self.body.get("compaction"))

    @property
    def cloud(self) -> Cloud:
        return self.route.cloud if self.route else ""

    @property
    def purpose(self) -> str:
        """Why Pleat made this call. Empty for a client's call."""
        return self.headers.get("x-pleat-purpose", "")

    @property
    def model(self) -> str:
        return (self.route.model if self.route else "") or jsonio.as_text(self.body.get("model"))

    @property
    def streamed(self) -> bool:
        return bool(self.route and self.route.streamed) or self.body.get("stream") is True

    @property
    def credential(self) -> str:
        bearer = self.headers.get("authorization", "").removeprefix("Bearer ")
        keys = [self.headers.get(name, "") for name in ("x-api-key", "api-key", "x-goog-api-key")]
        return next(filter(None, [bearer, *keys, dict(parse_qsl(self.query)).get("key")]), "")


def digest_of(text: str) -> bytes:
    return xxh3_128_digest(text.encode("utf-8", "surrogatepass"))


def sealed(text: str) -> str:
    return base64.b64encode(text.encode("utf-8", "surrogatepass")).decode()


def unsealed(text: str) -> str:
    """The text that `sealed` was given. Empty if this is nothing that it made."""
    try:
        return base64.urlsafe_b64decode(text).decode("utf-8", "surrogatepass")
    except ValueError:
        return ""


def pause_token(blocks: Sequence[PromptBlock]) -> str:
    """The token that continues a reply to this prompt, and to no other."""
    return sealed(f"{len(blocks)} {xxh3_128_digest(b''.join(block.digest() for block in blocks)).hex()}")


def continues(token: str, blocks: Sequence[PromptBlock]) -> bool:
    """Whether a prompt is that of a paused reply, with nothing added but what the model has said."""
    ends = [at for at in range(len(blocks) + 1) if unsealed(token).startswith(f"{at} ")]
    return any(
        unsealed(pause_token(blocks[:at])) == unsealed(token)
        and all(block.role == "assistant" for block in blocks[at:])
        for at in ends
    )


def canonical(value: object) -> str:
    return jsonio.dumps(value, sort_keys=True).decode()


def objects(value: object) -> list[JsonObject]:
    return [jsonio.as_object(item) for item in jsonio.as_list(value)]


def without_marker(part: JsonObject) -> JsonObject:
    return {name: value for name, value in part.items() if name not in _MARKERS}


def is_marked(part: JsonObject) -> bool:
    return any(map(part.get, _MARKERS))


def part_block(role: str, part: JsonObject) -> PromptBlock:
    text = part.get("text", part.get("refusal"))
    if isinstance(text, str):
        return PromptBlock(role, "text", text, marker_seconds=MARKER_SECONDS if is_marked(part) else 0)
    if _MEDIA_PART.search(str(part.get("type"))):
        return PromptBlock(role, "media", "", digest_of(canonical(without_marker(part))).hex(), MEDIA_TOKENS)
    return PromptBlock(role, "other", canonical(without_marker(part)))


def content_blocks(role: str, content: Any) -> list[PromptBlock]:
    if isinstance(content, str):
        return [PromptBlock(role, "text", content)]
    return [part_block(role, part) for part in objects([content] if isinstance(content, dict) else content)]


def result_block(call_id: object, content: Any) -> PromptBlock:
    parts = content_blocks("tool", content)
    text = "\n".join(part.text for part in parts if part.text)
    label = str(call_id) + "".join(part.label for part in parts)
    marker_seconds = max((part.marker_seconds for part in parts), default=0)
    return PromptBlock(
        "tool", "result", text, label, sum(part.fixed_tokens for part in parts), marker_seconds
    )


def tool_blocks(tools: object, kind: Literal["tool", "loaded"] = "tool") -> list[PromptBlock]:
    return [PromptBlock("system", kind, canonical(without_marker(tool))) for tool in objects(tools)]


def as_arguments(arguments: str) -> JsonObject:
    """A call's arguments, for a format in which they must be an object."""
    try:
        parsed = jsonio.loads_exact(arguments)
    except ValueError:
        parsed = None
    return parsed if isinstance(parsed, dict) else {"input": arguments}


def reply_limit(body: JsonObject, *names: str) -> int | None:
    return next((body[name] for name in names if isinstance(body.get(name), int)), None)


def openai_parameter_faults(body: JsonObject, effort: object, has_tools: bool) -> list[str]:
    faults = []
    if body.get("tool_choice") not in (None, "auto", "none") and not has_tools:
        faults.append("Invalid value for 'tool_choice': it is only allowed when 'tools' are specified.")
    if _REASONING_MODEL.match(jsonio.as_text(body.get("model"))):
        if body.get("max_tokens") is not None:
            faults.append("Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
        if body.get("temperature") not in (None, 1) and effort != "none":
            faults.append("Unsupported parameter: 'temperature' is not supported with this model.")
    return faults


def openai_error(message: str, code: str | None = None) -> JsonObject:
    return {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": code}}


def pieces(text: str) -> list[str]:
    """A text as a stream delivers it: in a few deltas."""
    size = max(8, len(text) // 4 + 1)
    return [text[at : at + size] for at in range(0, len(text), size)]


def input_ends(blocks: Sequence[PromptBlock]) -> list[int]:
    """The positions of the blocks that end a stretch of the user's words or of results."""
    is_input = [block.role in ("user", "tool") or block.kind == "result" for block in blocks]
    roles = [block.role for block in blocks]
    return [at for at, role in enumerate(roles) if is_input[at] and roles[at + 1 : at + 2] != [role]]
