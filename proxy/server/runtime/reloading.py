"""Read the settings again on SIGHUP or `pleat reload`. One process does it, so all workers get the same."""

import os
from collections.abc import Callable
from dataclasses import dataclass

import structlog

from proxy.errors import UserError
from proxy.faults import whereabouts
from proxy.logs import configure_logging
from proxy.server.access import check_keys_are_guarded
from proxy.server.runtime.sockets import (
    ReloadRequests,
    ReloadResult,
    answer_reload,
    check_upstreams_are_elsewhere,
    origin_at,
)
from proxy.settings import Settings
from proxy.settings.changes import changes
from proxy.upstream.routing import Router

log = structlog.get_logger()

Apply = Callable[[Settings], str]
"""Hands settings to whatever serves the calls. Returns what went wrong, if anything did."""


@dataclass
class Reloader:
    """The owner of the settings in force, which replaces them on request."""

    settings: Settings
    load: Callable[[], Settings]
    address: tuple[str, int]
    requests: ReloadRequests

    def reload(self, apply: Apply) -> None:
        """Read, check and apply the settings, and tell the log and whoever asked. This blocks."""
        if not structlog.is_configured():  # a supervisor has had nothing to say so far
            configure_logging(self.settings)
        # A request that comes from now on may follow a later edit, so it gets a reload of its own.
        connections, origin = self.requests.take(), origin_at(*self.address)
        try:
            settings, applied, need_restart = changes(self.settings, self.load())
            check_keys_are_guarded(settings, Router(settings, os.environ))
            check_upstreams_are_elsewhere(settings, self.address)
            self.settings = settings
            result = ReloadResult(origin, applied, need_restart, apply(settings))
        except UserError as fault:
            result = ReloadResult(origin, error=f"Nothing was changed. {fault}")
        except Exception as fault:
            log.error("reloading failed", **whereabouts(fault))
            result = ReloadResult(origin, error="Pleat failed to reload; see its log.")
        if result.error:
            log.error("the settings were not reloaded", cause=result.error)
        else:
            log.info("the settings were reloaded", applied=result.applied)
        if result.need_restart:
            log.warning("some changed settings need a restart", settings=result.need_restart)
        answer_reload(connections, result)
