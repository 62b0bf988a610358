"""Signatures that bind a thinking block to the prompt that produced it, as current Claude models do.

A signature holds three hashes: of the thinking, of everything before it apart from thinking, and of the
previous thinking block's signature. So thinking may be removed from the start or the end, but not the middle.
"""

from collections.abc import Iterator, Sequence

from xxhash import xxh3_64, xxh3_64_hexdigest

from proxy.simulator.exchange import Block, digest_of

MODIFIED = "`thinking` or `redacted_thinking` blocks cannot be modified."
UNBOUND = "Invalid `signature` in `thinking` block. The block is bound to a different conversation."


def _thinking_in_context(blocks: Sequence[Block]) -> Iterator[tuple[Block, list[str]]]:
    """Each thinking block, with the three hashes that a signature made in its place would hold."""
    prefix = xxh3_64(b"".join(sorted(block.digest() for block in blocks if block.kind == "tool")))
    previous = ""
    for block in blocks:
        if block.kind == "thinking":
            yield block, [digest_of(block.text).hex()[:16], prefix.hexdigest(), previous]
            previous = xxh3_64_hexdigest(digest_of(block.label))
        elif block.kind != "tool":
            prefix.update(block.digest())


def sign_missing(blocks: Sequence[Block]) -> list[str]:
    """Sign the thinking blocks that have no signature. Returns all signatures, in order."""
    signatures = []
    for block, hashes in _thinking_in_context(blocks):
        block.label = block.label or "-".join(hashes)
        signatures.append(block.label)
    return signatures


def sign(blocks: Sequence[Block], thinking: str) -> str:
    return sign_missing([*blocks, Block("assistant", "thinking", thinking)])[-1]


def broken(blocks: Sequence[Block]) -> Iterator[tuple[Block, str]]:
    """The thinking blocks that do not verify, each with the reason."""
    if not any(block.kind == "thinking" for block in blocks):
        return
    for block, (text, prefix, previous) in _thinking_in_context(blocks):
        signed = block.label.split("-")
        if len(signed) != 3 or signed[0] != text:
            yield block, MODIFIED
        elif signed[1] != prefix or (previous and signed[2] != previous):
            yield block, UNBOUND
