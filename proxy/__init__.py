"""Pleat: a transparent LLM proxy that compacts long agent histories and records what they cost."""

__version__ = "0.3.0"
