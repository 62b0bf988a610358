"""Chat Completions, Responses, Messages and SSE: the only code that knows a provider's field names."""

from proxy.wire.base import Wire
from proxy.wire.formats.chat import Chat
from proxy.wire.formats.messages import Messages
from proxy.wire.formats.responses import Responses

__all__ = ["CHAT", "MESSAGES", "RESPONSES", "WIRES", "Wire"]

CHAT, RESPONSES, MESSAGES = Chat(), Responses(), Messages()
WIRES: dict[str, Wire] = {wire.name: wire for wire in (CHAT, RESPONSES, MESSAGES)}
