"""Which calls belong together, what a conversation is about, and what this process remembers of each."""

from proxy.conversations.audience import audience_of
from proxy.conversations.finder import Conversations
from proxy.conversations.objects import ProviderObjects
from proxy.conversations.state import CACHEABLE_TOKENS, ConversationState
from proxy.conversations.warnings import Warnings

__all__ = [
    "CACHEABLE_TOKENS",
    "ConversationState",
    "Conversations",
    "ProviderObjects",
    "Warnings",
    "audience_of",
]
