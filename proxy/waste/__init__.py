"""What a call spent for nothing: a miss of the provider's cache, and tools that fail or are never called."""

from proxy.waste.tool_errors import with_tool_errors
from proxy.waste.watch import WasteWatch

__all__ = ["WasteWatch", "with_tool_errors"]
