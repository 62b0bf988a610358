"""What images, audio and files cost in tokens. The length of their base64 says little about that."""

import binascii
import io
import math

from proxy import jsonio
from proxy.history.message import Media
from proxy.jsonio import JsonObject, as_object, as_text

_UNSEEN_IMAGE = (1024, 1024)
_GEMINI_IMAGE_TOKENS = 1120  # at Gemini 3's default resolution, whatever the size
_HEADER_CHARS = 96_000  # a JPEG's size can stand behind 64 kB of camera data
_MOST_PIXELS = 2**32  # on a side
_UNSEEN_FILE_TOKENS, _MOST_FILE_TOKENS = 1500, 20_000  # a scan is large in bytes and small in tokens
_BASE64_CHARS_PER_TOKEN = {"audio": 4000, "file": 60}


def media(part: JsonObject) -> Media:
    """Classify a `content` part that is not text, and estimate its tokens."""
    kind = as_text(part.get("type"))
    source = as_object(part.get("source") or part.get(kind) or part.get("image_url")) or part
    data = next(
        (v for key in ("data", "url", "file_data", "image_url") if (v := as_text(source.get(key)))), ""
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
