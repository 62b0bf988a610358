"""A job of the user's own launchd."""

import os
import plistlib
import shlex
import time
from pathlib import Path

from proxy.errors import UserError
from proxy.service.job import ServeJob
from proxy.service.manager import MARK, check_answers, run_manager, succeeds

_LABEL = "local.pleat"
_LOOK_EVERY_SECONDS = 0.2
_LONGEST_STOP_SECONDS = 600


class Launchd:
    """The `ServiceManager` of macOS."""

    def __init__(self) -> None:
        self._domain = f"gui/{os.getuid()}"
        self._target = f"{self._domain}/{_LABEL}"
        self._log = Path.home() / "Library" / "Logs" / "pleat" / "pleat.log"
        self.path = Path.home() / "Library" / "LaunchAgents" / f"{_LABEL}.plist"
        self.hints = {
            "Logs": f"tail -f {shlex.quote(str(self._log))}",
            "Restart": f"launchctl kickstart -k {self._target}",
        }

    def render(self, job: ServeJob) -> str:
        fields = {
            "Label": _LABEL,
            "ProgramArguments": job.serve_command,
            "EnvironmentVariables": job.environment,
            **({"WorkingDirectory": str(job.folder)} if job.folder else {}),
            "RunAtLoad": True,
            "KeepAlive": {"SuccessfulExit": False},
            "ExitTimeOut": job.stop_seconds,
            "ProcessType": "Interactive",  # any other is throttled, and agents wait for this one
            "StandardOutPath": str(self._log),
            "StandardErrorPath": str(self._log),
        }
        return plistlib.dumps(fields).decode().replace("<plist", f"<!-- {MARK} -->\n<plist", 1)

    def check(self) -> None:
        check_answers("launchd", ("launchctl", "print", self._domain), "Log in at the Mac's screen first.")

    def is_running(self) -> bool:
        return succeeds("launchctl", "print", self._target)

    def start(self) -> None:
        self._log.parent.mkdir(0o700, parents=True, exist_ok=True)
        self._stop()
        run_manager("launchctl", "enable", self._target)
        run_manager("launchctl", "bootstrap", self._domain, str(self.path))

    def remove(self) -> None:
        self._stop()
        self.path.unlink()

    def _stop(self) -> None:
        """`bootout` returns while calls are still ending, and until they have, the job cannot be loaded."""
        if not self.is_running():
            return
        succeeds("launchctl", "bootout", self._target)  # it also fails for a stop that is under way
        deadline = time.monotonic() + _LONGEST_STOP_SECONDS
        while self.is_running():
            if time.monotonic() > deadline:
                raise UserError(f"The service does not stop; see `launchctl print {self._target}`.")
            time.sleep(_LOOK_EVERY_SECONDS)
