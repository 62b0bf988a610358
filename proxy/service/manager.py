"""What a service manager must be able to do."""

import subprocess
from pathlib import Path
from typing import Protocol

from proxy.errors import UserError
from proxy.service.job import ServeJob
from proxy.textfile import printable

MARK = "Written by `pleat service`. Without this line, Pleat neither replaces nor removes the file."
_ELSEWHERE = "You can also run `pleat serve` under a supervisor of your own."


class ServiceManager(Protocol):
    """The user's own systemd or launchd. Its methods raise UserError."""

    @property
    def path(self) -> Path:
        """The service's file."""

    @property
    def hints(self) -> dict[str, str]:
        """Commands for the user, by what they are for. One is `Logs`."""

    def render(self, job: ServeJob) -> str:
        """The file's text, with `MARK` in a comment."""

    def check(self) -> None:
        """Make sure that the manager answers."""

    def is_running(self) -> bool: ...

    def start(self) -> None:
        """Run what the file now says, in place of what ran before, and again at each login."""

    def remove(self) -> None:
        """Stop the service, wait for its end, and delete its file."""


def succeeds(*command: str) -> bool:
    return _run(command).returncode == 0


def run_manager(*command: str) -> None:
    if (done := _run(command)).returncode:
        raise UserError(f"`{' '.join(command)}` failed: {_complaint(done)}")


def check_answers(name: str, command: tuple[str, ...], advice: str) -> None:
    if (done := _run(command)).returncode:
        raise UserError(f"No {name} of this user's answers: {_complaint(done)}\n{advice} {_ELSEWHERE}")


def _run(command: tuple[str, ...]) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    except OSError:
        raise UserError(
            f"There is no service manager here: {command[0]} cannot be run. {_ELSEWHERE}"
        ) from None


def _complaint(done: subprocess.CompletedProcess[str]) -> str:
    return printable(done.stderr.strip()) or f"it exited with {done.returncode}"
