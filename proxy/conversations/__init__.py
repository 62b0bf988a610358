"""Which calls belong together, and what a conversation is about."""

from proxy.conversations.audience import audience_of
from proxy.conversations.finder import Conversations, LiveConversation, Placement
from proxy.conversations.objects import ProviderObjects

__all__ = ["Conversations", "LiveConversation", "Placement", "ProviderObjects", "audience_of"]
