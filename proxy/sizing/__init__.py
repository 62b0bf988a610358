"""How large a call is in the provider's tokens, and how large it may be."""

from proxy.sizing.counter import HEAD_START_SECONDS, TokenCounter
from proxy.sizing.sizer import Sizer

__all__ = ["HEAD_START_SECONDS", "Sizer", "TokenCounter"]
