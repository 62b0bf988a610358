"""The Markdown document with which a conversation can be started afresh."""

from proxy.handoff.document import handoff_from_turns
from proxy.handoff.lookup import load_handoff

__all__ = ["handoff_from_turns", "load_handoff"]
