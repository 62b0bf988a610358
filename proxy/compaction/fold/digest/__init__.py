"""The part of a checkpoint that code writes from the original messages: the outline and what follows."""

from proxy.compaction.fold.digest.writer import Digest, DigestNeeds, DigestWriter

__all__ = ["Digest", "DigestNeeds", "DigestWriter"]
