"""Read the settings again on SIGHUP or `pleat reload`. One process does it, so all workers get the same."""

import importlib
import os
import signal
import socket
from collections.abc import Callable

from proxy.errors import UserError
from proxy.reload_mail import Mailbox, Outcome
from proxy.server.runtime.sockets import check_upstreams_are_elsewhere, origin_of
from proxy.settings import Settings
from proxy.settings.changes import changes

LOOK_EVERY_SECONDS = 0.2
Apply = Callable[[Settings], str]
"""Hands settings to whatever serves the calls. Returns what went wrong, if anything did."""


def import_checks() -> None:
    """Import what a reload needs. A supervisor does so before it forks, or its first reload would be slow."""
    for module in ("proxy.logs", "proxy.server.access"):
        importlib.import_module(module)


class Reloader:
    """Holds the settings in force, and replaces them on request. From its making on, it handles SIGHUP."""

    def __init__(self, settings: Settings, load: Callable[[], Settings], sock: socket.socket) -> None:
        self.settings, self._load = settings, load
        self._origin, self._address = origin_of(sock), sock.getsockname()[:2]
        self._mailbox, self._hung_up = Mailbox(settings.data_dir), False
        signal.signal(signal.SIGHUP, self._on_hangup)

    def is_due(self) -> bool:
        return bool(self._mailbox.requests()) or self._hung_up

    def reload(self, apply: Apply) -> None:
        """Read, check and apply the settings, and tell the log and whoever asked. This blocks."""
        # Imported late, like those below, so that the server listens before they have loaded.
        import structlog

        from proxy.faults import whereabouts
        from proxy.logs import configure_logging

        if not structlog.is_configured():  # a supervisor has had nothing to say so far
            configure_logging(self.settings)
        # A request that comes from now on may follow a later edit, so it gets a reload of its own.
        requests, self._hung_up, log = self._mailbox.requests(), False, structlog.get_logger()
        try:
            outcome = self._reloaded(apply)
        except UserError as fault:
            outcome = Outcome(self._origin, error=f"Nothing was changed. {fault}")
        except Exception as fault:
            log.error("reloading failed", **whereabouts(fault))
            outcome = Outcome(self._origin, error="Pleat failed to reload; see its log.")
        if outcome.error:
            log.error("the settings were not reloaded", cause=outcome.error)
        else:
            log.info("the settings were reloaded", applied=outcome.applied)
        if outcome.need_restart:
            log.warning("some changed settings need a restart", settings=outcome.need_restart)
        self._mailbox.answer(requests, outcome)

    def close(self) -> None:
        self._mailbox.close()

    def _reloaded(self, apply: Apply) -> Outcome:
        from proxy.server.access import check_keys_are_guarded
        from proxy.upstream.routing import Router

        settings, applied, need_restart = changes(self.settings, self._load())
        check_keys_are_guarded(settings, Router(settings, os.environ))
        check_upstreams_are_elsewhere(settings, self._address)
        self.settings = settings
        return Outcome(self._origin, applied, need_restart, apply(settings))

    def _on_hangup(self, number: int, frame: object) -> None:
        self._hung_up = True
