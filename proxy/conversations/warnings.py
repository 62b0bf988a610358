"""Warnings that would otherwise repeat on every call."""

import structlog

from proxy.bounded import BoundedCache

log = structlog.get_logger()


class Warnings:
    """Logs each warning once for a conversation."""

    def __init__(self) -> None:
        self._logged: BoundedCache[tuple[str, str], bool] = BoundedCache(2**22)

    def once(self, conversation: str, warning: str) -> None:
        if warning and not self._logged.get(key := (conversation, warning)):
            self._logged.put(key, True)
            log.warning(warning, conversation=conversation)
