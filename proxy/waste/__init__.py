"""What a call spent for nothing: a miss of the provider's cache, and tools that fail or are never called."""

from proxy.waste.cache_misses import compare_with_previous
from proxy.waste.tool_use import ToolSets, count_steps

__all__ = ["ToolSets", "compare_with_previous", "count_steps"]
