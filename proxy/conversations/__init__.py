"""Which calls belong together, and what a conversation is about."""

from proxy.conversations.audience import audience_of
from proxy.conversations.finder import Conversation, Conversations, Placement
from proxy.conversations.objects import ProviderObjects

__all__ = ["Conversation", "Conversations", "Placement", "ProviderObjects", "audience_of"]
