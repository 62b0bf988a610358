"""What images, audio and files cost in tokens. The length of their base64 says little about that."""

import binascii
import math
import struct

from proxy import jsonio
from proxy.history.message import Media
from proxy.jsonio import JsonObject, as_object, as_text

_UNSEEN_IMAGE = (1024, 1024)
_HEADER_CHARS = 96_000  # a JPEG's size can stand behind 64 kB of camera data
_UNSEEN_FILE_TOKENS, _MOST_FILE_TOKENS = 1500, 20_000  # a scan is large in bytes and small in tokens
_BASE64_CHARS_PER_TOKEN = {"audio": 4000, "file": 60}


def media(part: JsonObject) -> Media:
    """Any content part that is not text, in any of the three formats."""
    kind = as_text(part.get("type"))
    source = as_object(part.get("source") or part.get(kind) or part.get("image_url")) or part
    data = next(
        (v for key in ("data", "url", "file_data", "image_url") if (v := as_text(source.get(key)))), ""
    )
    if "image" in kind or kind == "computer_screenshot":
        size = _image_size(data) or _UNSEEN_IMAGE
        if "source" in part:
            return Media("image", part, _area_tokens(*size))
        return Media("image", part, 85 if source.get("detail") == "low" else _tile_tokens(*size))
    if "audio" in kind:
        return Media("audio", part, 20 + len(data) // _BASE64_CHARS_PER_TOKEN["audio"])
    if kind in ("file", "input_file", "document") and source.get("type") not in ("text", "content"):
        return Media(
            "file",
            part,
            min(_MOST_FILE_TOKENS, max(_UNSEEN_FILE_TOKENS, len(data) // _BASE64_CHARS_PER_TOKEN["file"])),
        )
    encoded = data.startswith("data:")
    return Media("attachment", part, _UNSEEN_FILE_TOKENS if encoded else len(jsonio.dumps(part)) // 4)


def _tile_tokens(width: int, height: int) -> int:
    """OpenAI: fit into 2048 pixels, bring the short side down to 768, and count 512-pixel tiles."""
    scale = min(1, 2048 / max(width, height), 768 / min(width, height))
    return 85 + 170 * math.ceil(width * scale / 512) * math.ceil(height * scale / 512)


def _area_tokens(width: int, height: int) -> int:
    """Anthropic: 750 pixels a token, after scaling large images down."""
    scale = min(1, 1568 / max(width, height))
    return min(1600, math.ceil(width * height * scale**2 / 750))


def _image_size(data: str) -> tuple[int, int] | None:
    start = data[:_HEADER_CHARS].rpartition(",")[2]
    try:
        head = binascii.a2b_base64(start[: len(start) // 4 * 4])
        if head.startswith(b"\x89PNG"):
            width, height = struct.unpack_from(">II", head, 16)
        elif head.startswith(b"GIF8"):
            width, height = struct.unpack_from("<HH", head, 6)
        elif head.startswith(b"\xff\xd8"):
            at = 2
            while head[at + 1] not in (0xC0, 0xC1, 0xC2):
                at += 2 + struct.unpack_from(">H", head, at + 2)[0]
            height, width = struct.unpack_from(">HH", head, at + 5)
        else:
            return None
    except (ValueError, IndexError, struct.error):
        return None
    return (width, height) if width and height else None
