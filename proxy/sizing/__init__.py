"""How large a call is in the provider's tokens, and how large it may be."""

from proxy.sizing.counter import HEAD_START_SECONDS, TokenCounter
from proxy.sizing.margins import AUTO_SHARE, FULL_SHARE
from proxy.sizing.sizer import Sizer

__all__ = ["AUTO_SHARE", "FULL_SHARE", "HEAD_START_SECONDS", "Sizer", "TokenCounter"]
