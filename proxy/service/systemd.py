"""A unit of the user's own systemd."""

import re
from collections.abc import Mapping, Sequence

from proxy.errors import UserError
from proxy.locations import config_home
from proxy.service.job import ServeJob
from proxy.service.manager import MARK, check_answers, run_manager, succeeds

_UNIT = "pleat.service"
_CONTROL = ("systemctl", "--user")
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\t": "\\t", "%": "%%"})


class Systemd:
    """The `ServiceManager` of Linux."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self.path = config_home(environ) / "systemd" / "user" / _UNIT
        self.hints = {
            "Logs": "journalctl --user -u pleat",
            "Restart": "systemctl --user restart pleat",
            "Outlast logout": "loginctl enable-linger",
        }

    def render(self, job: ServeJob) -> str:
        lines = [
            f"# {MARK}",
            "[Unit]",
            "Description=Pleat, an LLM proxy",
            "# Never give up: its database may be away for a while.",
            "StartLimitIntervalSec=0",
            "",
            "[Service]",
            f"ExecStart={_command_line(job.serve_command)}",
            f"ExecReload={_command_line(job.reload_command)}",
            *_working_directory(job),
            *(f"Environment={_quoted(f'{name}={value}')}" for name, value in sorted(job.environment.items())),
            "SyslogIdentifier=pleat",
            "Restart=on-failure",
            "RestartSec=5",
            "# SIGTERM goes to the main process, which stops its workers.",
            "KillMode=mixed",
            f"TimeoutStopSec={job.stop_seconds}",
            "",
            "[Install]",
            "WantedBy=default.target",
        ]
        return "\n".join(lines) + "\n"

    def check(self) -> None:
        advice = "Containers have none, nor does a shell from su or sudo; log in as the user."
        check_answers("systemd", (*_CONTROL, "show-environment"), advice)

    def is_running(self) -> bool:
        return succeeds(*_CONTROL, "is-active", _UNIT)

    def start(self) -> None:
        run_manager(*_CONTROL, "daemon-reload")
        run_manager(*_CONTROL, "enable", _UNIT)
        run_manager(*_CONTROL, "restart", _UNIT)

    def remove(self) -> None:
        run_manager(*_CONTROL, "disable", "--now", _UNIT)
        self.path.unlink()
        run_manager(*_CONTROL, "daemon-reload")


def _quoted(text: str) -> str:
    return f'"{text.translate(_ESCAPES)}"'


def _command_line(words: Sequence[str]) -> str:
    # However they are escaped, systemd takes these only in an argument, and not in the program's path.
    if re.search(r"""["'\\$\n\t]""", words[0]):
        words = ["/bin/sh", "-c", 'exec "$0" "$@"', *words]
    return " ".join(_quoted(word).replace("$", "$$") for word in words)


def _working_directory(job: ServeJob) -> list[str]:
    if job.folder is None:
        return []
    if "\n" in str(job.folder):
        raise UserError("systemd cannot name this folder; give the paths in the settings in full.")
    # This setting has no quotes. The last slash keeps a space or a backslash from ending the line.
    return [f"WorkingDirectory={str(job.folder).replace('%', '%%')}/"]
