"""The hash that names messages and records. It is part of the stored format."""

from hashlib import sha256

HASH_BYTES = 16


def short_hash(data: bytes) -> bytes:
    return sha256(data).digest()[:HASH_BYTES]


def encoded(text: str) -> bytes:
    """The text as UTF-8, with any lone surrogates kept."""
    return text.encode("utf-8", "surrogatepass")
