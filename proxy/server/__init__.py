"""The aiohttp application, and a call's path through it."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from proxy.server.app import serving

__all__ = ["serving"]


def __getattr__(name: str) -> Any:
    """Imported late, so that `pleat serve` has its port before aiohttp has loaded."""
    if name != "serving":
        raise AttributeError(name)
    from proxy.server.app import serving

    return serving
