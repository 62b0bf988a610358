"""Carry out `proxy.compaction`'s plans for real calls: find and store checkpoints, and buy summaries."""

from proxy.compactor.engine import Engine
from proxy.compactor.plan import Plan

__all__ = ["Engine", "Plan"]
