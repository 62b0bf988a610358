"""What a running server can take over from newer settings."""

from typing import NamedTuple

from proxy.settings.model import Settings

NEED_RESTART = (
    "host",
    "port",
    "workers",
    "data_dir",
    "database",
    "log_level",
    "log_format",
    "shutdown_grace_seconds",
    "ca_bundle",
    "connect_timeout_seconds",
    "idle_timeout_seconds",
    "download_vocabulary",
    "max_header_bytes",
    "cache_bytes",
    "client_timeout_seconds",
)
"""They are built into sockets, connection pools, caches or the log."""


class SettingsChanges(NamedTuple):
    """The settings to go on with, and the names of those that differ."""

    settings: Settings
    applied: list[str]
    need_restart: list[str]


def changes(running: Settings, wanted: Settings) -> SettingsChanges:
    """The wanted settings, with the running values of those that need a restart."""
    differing = [name for name, value in wanted if _differs(value, getattr(running, name))]
    kept = {name: getattr(running, name) for name in differing if name in NEED_RESTART}
    return SettingsChanges(
        wanted.model_copy(update=kept), [name for name in differing if name not in kept], [*kept]
    )


def _differs(first: object, other: object) -> bool:
    # The order of tables counts, since the first match wins.
    return repr(first) != repr(other)
