"""Stands in for systemctl and launchctl: it reads the service's file as they do, and really runs it.

Its first argument says which one it is. Its state is in the folder `manager` of HOME.
"""

import contextlib
import json
import os
import plistlib
import re
import signal
import subprocess
import sys
import time
from pathlib import Path


def _words(line):
    """By systemd.syntax(7), for words in double quotes."""
    assert re.fullmatch(r'("(\\.|[^"\\])*" ?)+', line), line
    unescaped = (json.loads(word) for word in re.findall(r'"(?:\\.|[^"\\])*"', line))
    return [_expanded(word, "%") for word in unescaped]


def _expanded(text, sign):
    assert sign not in text.replace(sign * 2, ""), f"systemd would expand {sign} in {text}"
    return text.replace(sign * 2, sign)


def read_unit(text):
    """In launchd's words, with the command of a reload."""
    pairs = re.findall(r"(?m)^(\w+)=(.*)$", text)
    named = dict(pairs)
    variables = [word for name, line in pairs if name == "Environment" for word in _words(line)]
    return {
        "ProgramArguments": [_expanded(word, "$") for word in _words(named["ExecStart"])],
        "Reload": [_expanded(word, "$") for word in _words(named["ExecReload"])],
        "EnvironmentVariables": dict(word.split("=", 1) for word in variables),
        "WorkingDirectory": _expanded(named.get("WorkingDirectory", "/").strip(), "%"),
        "ExitTimeOut": int(named["TimeoutStopSec"]),
    }


def running_pid(home):
    with contextlib.suppress(OSError):
        pid = int((home / "manager" / "pid").read_text())
        os.kill(pid, 0)
        return None if (home / "manager" / "status").exists() else pid
    return None


def _context(job):
    """A service gets nothing of the shell that installed it."""
    environment = {"HOME": str(HOME), "PYTHONDONTWRITEBYTECODE": "1"} | job["EnvironmentVariables"]
    return {"env": environment, "cwd": job.get("WorkingDirectory", "/")}


def _start(job):
    (STATE / "status").unlink(missing_ok=True)
    log = Path(job.get("StandardErrorPath", STATE / "journal")).open("ab")  # noqa: SIM115
    ready, tell = os.pipe()
    if os.fork():
        os.read(ready, 1)
        return
    for stream in (1, 2):
        os.dup2(log.fileno(), stream)
    try:
        server = subprocess.Popen(job["ProgramArguments"], **_context(job))
        (STATE / "pid").write_text(str(server.pid))
    finally:
        os.write(tell, b".")
    (STATE / "status").write_text(str(server.wait()))
    os._exit(0)


def _stop(*, wait):
    if pid := running_pid(HOME):
        os.kill(pid, signal.SIGTERM)
    while wait and (STATE / "pid").exists() and not (STATE / "status").exists():
        time.sleep(0.05)


def systemctl(arguments):
    unit, loaded = Path(os.environ["XDG_CONFIG_HOME"], "systemd/user/pleat.service"), STATE / "loaded"
    match arguments:
        case ["--user", "show-environment"]:
            pass
        case ["--user", "daemon-reload"]:
            loaded.write_bytes(unit.read_bytes()) if unit.exists() else loaded.unlink()
        case ["--user", "is-active", "pleat.service"]:
            return 0 if running_pid(HOME) else 3
        case ["--user", "enable", "pleat.service"] if unit.exists():
            (STATE / "enabled").touch()
        case ["--user", "restart", "pleat.service"]:
            _stop(wait=True)
            _start(read_unit(loaded.read_text()))
        case ["--user", "reload", "pleat.service"]:
            job = read_unit(loaded.read_text())
            return subprocess.run(job["Reload"], **_context(job)).returncode
        case ["--user", "disable", "--now", "pleat.service"] if unit.exists():
            (STATE / "enabled").unlink()
            _stop(wait=True)
        case _:
            return f"Unknown command: {arguments}"
    return 0


def launchctl(arguments):
    domain = f"gui/{os.getuid()}"
    job = f"{domain}/local.pleat"
    match arguments:
        case ["print", target] if target in (domain, job):
            return 0 if target == domain or running_pid(HOME) else 113
        case ["enable", target] if target == job:
            pass
        case ["bootout", target] if target == job:
            _stop(wait=False)
        case ["bootstrap", target, path] if target == domain:
            if running_pid(HOME):
                return "Bootstrap failed: 5: Input/output error"
            _start(plistlib.loads(Path(path).read_bytes()))
        case _:
            return f"Unknown command: {arguments}"
    return 0


if __name__ == "__main__":
    HOME = Path(os.environ["HOME"])
    STATE = HOME / "manager"
    if (STATE / "absent").exists():
        sys.exit("Failed to connect to bus: No medium found")
    sys.exit({"systemctl": systemctl, "launchctl": launchctl}[sys.argv[1]](sys.argv[2:]))
