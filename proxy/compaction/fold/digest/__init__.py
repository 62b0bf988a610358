"""The part of a checkpoint that code extracts from the original messages."""

from proxy.compaction.fold.digest.writer import Digest, DigestWriter

__all__ = ["Digest", "DigestWriter"]
