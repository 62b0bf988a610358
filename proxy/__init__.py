"""Pleat: a transparent LLM proxy that compacts long agent histories and keeps exact books."""

__version__ = "0.2.0"
