"""What a call spent for nothing: a miss of the provider's cache, and tools that are never called."""

from proxy.waste.watch import WasteWatch

__all__ = ["WasteWatch"]
