"""The parts of a request that every format has: content, media and tool definitions.

OpenAI shows functions to its models as TypeScript types, which is much shorter than their JSON.
"""

import binascii
import io
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from proxy import jsonio
from proxy.history.message import Media, Part, ToolResult
from proxy.jsonio import JsonObject, as_list, as_object, as_text

_UNSEEN_IMAGE = (1024, 1024)
_GEMINI_IMAGE_TOKENS = 1120  # at Gemini 3's default resolution, whatever the size
_HEADER_CHARS = 96_000  # a JPEG's size can stand behind 64 kB of camera data
_MOST_PIXELS = 2**32  # on a side
_UNSEEN_FILE_TOKENS, _MOST_FILE_TOKENS = 1500, 20_000  # a scan is large in bytes and small in tokens
_BASE64_CHARS_PER_TOKEN = {"audio": 4000, "file": 60}

_TEXT_TYPES = ("text", "input_text", "output_text", "summary_text", "reasoning_text")
_SEALED_CHARS_PER_TOKEN = 8
_REFERENCE_TOKENS = 10

_GROUPS = ("functionDeclarations", "function_declarations", "tools")  # Gemini's, and a namespace's


def media(part: JsonObject) -> Media:
    """Classify a `content` part that is not text, and estimate its tokens."""
    kind = as_text(part.get("type"))
    source = as_object(part.get("source") or part.get(kind) or part.get("image_url")) or part
    data = next(
        (
            v
            for key in ("data", "url", "file_data", "image_url", "audio_url")
            if (v := as_text(source.get(key)))
        ),
        "",
    )
    if "image" in kind or kind == "computer_screenshot":
        size = image_size(data) or _UNSEEN_IMAGE
        if "source" in part:
            return Media("image", part, _area_tokens(*size))
        return Media("image", part, 85 if source.get("detail") == "low" else _tile_tokens(*size))
    if "audio" in kind:
        return _audio(part, data)
    if kind in ("file", "input_file", "document") and source.get("type") not in ("text", "content"):
        return _file(part, data)
    encoded = data.startswith("data:")
    return Media("attachment", part, _UNSEEN_FILE_TOKENS if encoded else len(jsonio.dumps(part)) // 4)


def blob_media(part: JsonObject, mime_type: str, data: str) -> Media:
    """Classify a part of Gemini's by its MIME type. `data` is empty for a file on the server."""
    if mime_type.startswith("image/"):
        return Media("image", part, _GEMINI_IMAGE_TOKENS)
    return _audio(part, data) if mime_type.startswith("audio/") else _file(part, data)


def _audio(part: JsonObject, data: str) -> Media:
    return Media("audio", part, 20 + len(data) // _BASE64_CHARS_PER_TOKEN["audio"])


def _file(part: JsonObject, data: str) -> Media:
    tokens = max(_UNSEEN_FILE_TOKENS, len(data) // _BASE64_CHARS_PER_TOKEN["file"])
    return Media("file", part, min(_MOST_FILE_TOKENS, tokens))


def _tile_tokens(width: int, height: int) -> int:
    """OpenAI: fit into 2048 pixels, bring the short side down to 768, and count 512-pixel tiles."""
    scale = min(1, 2048 / max(width, height), 768 / min(width, height))
    return 85 + 170 * math.ceil(width * scale / 512) * math.ceil(height * scale / 512)


def _area_tokens(width: int, height: int) -> int:
    """Anthropic: 750 pixels a token, after scaling large images down."""
    scale = min(1, 1568 / max(width, height))
    return min(1600, math.ceil(width * height * scale**2 / 750))


def image_size(data: str) -> tuple[int, int] | None:
    """The width and height in pixels of an image in base64 or a data URL, where its header gives them."""
    import imagesize  # imported on first use: it brings in urllib and XML, which slow every start-up

    start = data[:_HEADER_CHARS].rpartition(",")[2]
    try:
        head = binascii.a2b_base64(start[: len(start) // 4 * 4])
    except ValueError:
        return None
    # Always a file object: the library would open a string or bytes as a path or a URL.
    width, height = imagesize.get(io.BytesIO(head), exif_rotation=False)
    return (int(width), int(height)) if 1 <= width < _MOST_PIXELS and 1 <= height < _MOST_PIXELS else None


def read_part(part: Any) -> Part:
    if not isinstance(part, dict):
        return text_of(part)
    if part.get("type") in _TEXT_TYPES:
        return text_of(part.get("text"))
    if part.get("type") == "tool_reference":
        return Media("tool", unmarked(part), _REFERENCE_TOKENS)
    return text_of(part.get("refusal")) if part.get("type") == "refusal" else media(unmarked(part))


def read_parts(content: Any) -> tuple[Part, ...]:
    if isinstance(content, list):
        return tuple(filter(None, map(read_part, content)))
    return (text_of(content),) if content else ()


def read_result(call_id: Any, content: Any, failed: bool = False) -> ToolResult:
    if isinstance(content, str):
        return ToolResult(text_of(call_id), content, failed)
    parts = read_parts(content)
    text = "\n".join(part for part in parts if isinstance(part, str))
    found = tuple(part for part in parts if isinstance(part, Media))
    loads = tuple(text_of(media.part.get("tool_name")) for media in found if media.loads)
    return ToolResult(text_of(call_id), text, failed, found, loads)


def unmarked(part: Mapping[str, Any]) -> JsonObject:
    """The part without the cache markers that clients move from call to call."""
    return {
        key: value for key, value in part.items() if key not in ("cache_control", "prompt_cache_breakpoint")
    }


def text_of(value: Any) -> str:
    """A string as it is, and any other value as JSON."""
    if isinstance(value, str):
        return value
    return "" if value is None else jsonio.dumps(value).decode()


def schema_text(tools: list[Any]) -> str:
    if not tools:
        return ""
    body = "".join(_function(as_object(tool)) for tool in tools)
    return f"# Tools\n\n## functions\n\nnamespace functions {{\n\n{body}}} // namespace functions"


def _function(tool: dict[str, Any]) -> str:
    function = as_object(tool.get("function")) or tool
    schema = function.get("parameters")
    if "name" not in function or (schema is None and tool.get("type") != "function"):
        return jsonio.dumps(tool).decode()
    schema = as_object(schema)
    argument = f"_: {_type(schema)}" if schema.get("properties") else ""
    shared = "".join(
        f"type {name} = {_type(as_object(inner))};\n"
        for name, inner in as_object(schema.get("$defs")).items()
    )
    return f"{shared}{_comment(function)}type {function['name']} = ({argument}) => any;\n\n"


def _comment(schema: dict[str, Any]) -> str:
    return "".join(f"// {line}\n" for line in as_text(schema.get("description")).splitlines())


def _type(schema: dict[str, Any]) -> str:
    if choices := as_list(schema.get("enum")):
        return " | ".join(jsonio.dumps(choice).decode() for choice in choices)
    if choices := as_list(schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")):
        return " | ".join(_type(as_object(choice)) for choice in choices)
    if properties := as_object(schema.get("properties")):
        required = {name for name in as_list(schema.get("required")) if isinstance(name, str)}
        lines = (
            f"{_comment(inner)}{name}{'' if name in required else '?'}: {_type(inner)},\n"
            for name, inner in zip(properties, map(as_object, properties.values()), strict=True)
        )
        return f"{{\n{''.join(lines)}}}"
    if schema.get("type") == "array":
        return f"{_type(as_object(schema.get('items')))}[]"
    return as_text(schema.get("type")) or "any"


class ToolDefinition(NamedTuple):
    name: str
    """Empty for a provider's own tool that has none."""
    fingerprint: int
    size_bytes: int


def tool_definitions(tools: Any) -> Iterator[ToolDefinition]:
    """The definitions in a request's field of tools, in order. Deferred ones are no part of the prompt."""
    for tool in map(as_object, as_list(tools)):
        if tool.get("defer_loading"):
            continue
        if group := next(filter(None, map(tool.get, _GROUPS)), None):
            yield from tool_definitions(group)
        else:
            named, written = tool.get("function") or tool.get("custom") or tool, jsonio.dumps(unmarked(tool))
            yield ToolDefinition(
                as_text(as_object(named).get("name")), xxh3_64_intdigest(written), len(written)
            )


def sealed_tokens(sealed: object) -> int:
    """A guess at the tokens behind a signature or an encrypted text. The provider's usage corrects it."""
    return max(1, len(text_of(sealed)) // _SEALED_CHARS_PER_TOKEN) if sealed else 0
