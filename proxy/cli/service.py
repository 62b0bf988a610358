"""`pleat service`: keep `pleat serve` running under the user's own systemd or launchd.

It touches no file but Pleat's own, and the manager's file never holds a secret.
"""

import contextlib
import http.client
import os
import plistlib
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol
from urllib.parse import urlsplit

import click

from proxy.cli.options import SERVER, setting_flags
from proxy.cli.serve import read_env_file, with_variables
from proxy.errors import UserError
from proxy.locations import (
    CONFIG_VARIABLE,
    ENV_PREFIX,
    PRESETS,
    ConfigNames,
    config_home,
    default_data_dir,
    find_store,
    named_files,
)
from proxy.server.access import check_keys_are_guarded
from proxy.server.process import greeting
from proxy.server.sockets import listen, origin_at
from proxy.settings import Settings, load_settings
from proxy.textfile import printable, read_text, write_privately
from proxy.upstream.routing import Router

_FINAL_WRITES_SECONDS = 15
# Beside Pleat's own: what its libraries read to reach a provider or PostgreSQL, and to know the day.
_CARRIED = re.compile(
    rf"{ENV_PREFIX}\w+|(?i:(https?|all|no)_proxy)|SSL_CERT_(FILE|DIR)|TIKTOKEN_CACHE_DIR|TZ"
    r"|PG(HOST|PORT|USER|DATABASE|PASSWORD|PASSFILE|SERVICE|SERVICEFILE|OPTIONS|SSL\w+)"
)
_ALWAYS_SECRET = re.compile(r".*(ADMIN_TOKEN|CLIENT_KEYS|WEBHOOK_URL|PASSWORD)")
_ADDRESS = re.compile(r".*(DATABASE|UPSTREAMS?|_PROXY)")
_UNWRITABLE = re.compile("[\0-\x08\x0b-\x1f\x7f\ud800-\udfff]")
MARK = "Written by `pleat service`. Without this line, Pleat neither replaces nor removes the file."
_ELSEWHERE = "You can also run `pleat serve` under a supervisor of your own."
_UNIT = "pleat.service"
_CONTROL = ("systemctl", "--user")
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\t": "\\t", "%": "%%"})
_LABEL = "local.pleat"
_LOOK_EVERY_SECONDS = 0.2
_LONGEST_STOP_SECONDS = 600
_START_SECONDS = 45


@dataclass(frozen=True)
class ServeJob:
    """`pleat serve` as a service manager is to run it."""

    program: list[str]
    flags: list[str]
    environment: dict[str, str]
    """For the manager's file. It holds no secret."""
    folder: Path | None
    """The working folder, if a path in the settings is relative to it."""
    settings: Settings = field(repr=False)
    env_file: Path
    secrets: dict[str, str] = field(repr=False)
    """The values for `env_file` that the installing command has, and that file has not."""
    lacking: list[str]
    """The variables that `env_file` must get before the service can run as it was asked to."""

    @property
    def serve_command(self) -> list[str]:
        return [*self.program, "serve", *self.flags]

    @property
    def reload_command(self) -> list[str]:
        return [*self.program, "reload", f"--data-dir={self.settings.data_dir.absolute()}"]

    @property
    def stop_seconds(self) -> int:
        """How long the manager waits before it kills."""
        return round(self.settings.shutdown_grace_seconds) + _FINAL_WRITES_SECONDS


def default_env_file(environ: Mapping[str, str]) -> Path:
    return config_home(environ) / "pleat" / "service.env"


def _plan_job(
    config: ConfigNames, env_file: Path, flags: Mapping[str, object], environ: Mapping[str, str]
) -> ServeJob:
    """The job that has the settings which `pleat serve` would have here and now. Raises UserError."""
    saved = read_env_file(env_file) if env_file.exists() else {}
    typed = {name: value for name, value in flags.items() if value not in (None, "")}
    if "data_dir" in typed:
        typed["data_dir"] = Path(str(typed["data_dir"])).expanduser().absolute()
    # The manager's own may differ from the shell's, and the commands must find the same ledger and settings.
    folders = {
        "XDG_DATA_HOME": str(default_data_dir().parent.absolute()),
        "XDG_CONFIG_HOME": str(config_home(environ)),
    }
    files = named_files(config, environ)
    settings = load_settings(files, typed, {**environ, **folders, **saved})
    if not settings.port:
        raise UserError("A service needs a port that its agents can know; choose one with --port.")
    keys = _key_variables(settings)
    carried = {
        name: value
        for name, value in environ.items()
        if value and name != CONFIG_VARIABLE and (name in keys or _CARRIED.fullmatch(name))
    }
    secrets = {name: value for name, value in carried.items() if name in keys or _is_secret(name, value)}
    public = {name: value for name, value in carried.items() if name not in secrets}
    lacking = {name for name in (*keys, *secrets) if not saved.get(name, "").strip()}
    arguments = [_config_flag(file) for file in files]
    for name, value in typed.items():
        variable = ENV_PREFIX + name.upper()
        if not _is_secret(variable, str(value)):
            arguments.append(f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}"))
        else:
            secrets[variable] = str(value)
            lacking |= {variable} if saved.get(variable) != value else set()
    if lacking or env_file.exists():
        arguments.append(f"--env-file={env_file}")
    elif env_file != default_env_file(environ):
        raise UserError(f"There is no {env_file}; check --env-file.")
    has_relative_path = any(isinstance(value, Path) and not value.is_absolute() for _, value in settings)
    job = ServeJob(
        _own_program(),
        arguments,
        public | folders,
        Path.cwd() if has_relative_path else None,
        settings,
        env_file,
        {name: value for name, value in secrets.items() if saved.get(name) != value},
        sorted(lacking),
    )
    _check_writable(job)
    return job


def _key_variables(settings: Settings) -> set[str]:
    own = (value for name, value in settings if name.endswith("_key_env"))
    return set(filter(None, [*own, *(upstream.key_env for upstream in settings.upstreams.values())]))


def _is_secret(variable: str, value: str) -> bool:
    """An address counts if it has a user or any parameter, since those may be credentials."""
    name = variable.upper()
    return bool(_ALWAYS_SECRET.fullmatch(name) or (_ADDRESS.fullmatch(name) and re.search("[@?=]", value)))


def _config_flag(path: Path) -> str:
    if path.parent == PRESETS:  # by its name, since an upgrade may move the file
        return f"--config={path.stem}"
    if not path.is_file():
        raise UserError(f"{path} is not a file that can be read again; save the settings in one.")
    return f"--config={path.absolute()}"


def _own_program() -> list[str]:
    """This install's command, whichever another's PATH would find."""
    script = Path(sys.argv[0])
    if script.name == "pleat" and os.access(script, os.X_OK):
        return [str(script.resolve())]
    return [sys.executable, "-P", "-m", "proxy"]


def _check_writable(job: ServeJob) -> None:
    for text in (*job.serve_command, *job.reload_command, *job.environment.values(), str(job.folder)):
        if _UNWRITABLE.search(text):
            raise UserError(
                f"{text!r} has a control character or is not UTF-8, so a service's file cannot hold it; "
                "use another name."
            )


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


def _succeeds(*command: str) -> bool:
    return _run(command).returncode == 0


def _run_manager(*command: str) -> None:
    if (done := _run(command)).returncode:
        raise UserError(f"`{' '.join(command)}` failed: {_complaint(done)}")


def _check_answers(name: str, command: tuple[str, ...], advice: str) -> None:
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
        _check_answers("systemd", (*_CONTROL, "show-environment"), advice)

    def is_running(self) -> bool:
        return _succeeds(*_CONTROL, "is-active", _UNIT)

    def start(self) -> None:
        _run_manager(*_CONTROL, "daemon-reload")
        _run_manager(*_CONTROL, "enable", _UNIT)
        _run_manager(*_CONTROL, "restart", _UNIT)

    def remove(self) -> None:
        _run_manager(*_CONTROL, "disable", "--now", _UNIT)
        self.path.unlink()
        _run_manager(*_CONTROL, "daemon-reload")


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
        _check_answers("launchd", ("launchctl", "print", self._domain), "Log in at the Mac's screen first.")

    def is_running(self) -> bool:
        return _succeeds("launchctl", "print", self._target)

    def start(self) -> None:
        self._log.parent.mkdir(0o700, parents=True, exist_ok=True)
        self._stop()
        _run_manager("launchctl", "enable", self._target)
        _run_manager("launchctl", "bootstrap", self._domain, str(self.path))

    def remove(self) -> None:
        self._stop()
        self.path.unlink()

    def _stop(self) -> None:
        """`bootout` returns while calls are still ending, and until they have, the job cannot be loaded."""
        if not self.is_running():
            return
        _succeeds("launchctl", "bootout", self._target)  # it also fails for a stop that is under way
        deadline = time.monotonic() + _LONGEST_STOP_SECONDS
        while self.is_running():
            if time.monotonic() > deadline:
                raise UserError(f"The service does not stop; see `launchctl print {self._target}`.")
            time.sleep(_LOOK_EVERY_SECONDS)


def _install(manager: ServiceManager, job: ServeJob, *, save_secrets: bool) -> str:
    """Write the file, start the service, and return its origin once it answers. Raises UserError.

    All that can be checked beforehand is, so that a refusal changes nothing.
    """
    with _file_errors():
        text, replaces = manager.render(job), _has_own_file(manager)
        manager.check()
        saving = job.secrets if save_secrets else {}
        _check_keys(job, saving)
        if not (replaces and manager.is_running()):
            listen(job.settings)[0].close()
        if saving:
            before = read_text(job.env_file) if job.env_file.exists() else ""
            write_privately(job.env_file.resolve(), os.fsencode(with_variables(before, saving)))
        write_privately(manager.path, text.encode())
        manager.start()
    origin = origin_at(job.settings.host, job.settings.port)
    if not _comes_up(origin):
        raise UserError(
            f"The service is installed, but does not answer at {origin}. For why: {manager.hints['Logs']}\n"
            "It keeps trying until you run `pleat service remove`."
        )
    return origin


def _uninstall(manager: ServiceManager) -> bool:
    """Stop and remove the service. Says whether there was one. Raises UserError."""
    with _file_errors():
        if not _has_own_file(manager):
            return False
        try:
            manager.check()
        except UserError as fault:
            raise UserError(f"{fault}\nIf the service is not running, just delete {manager.path}.") from None
        manager.remove()
    return True


def _what_is_lacking(job: ServeJob) -> str:
    """How the variables in `job.lacking` can reach the service."""
    can_save = set(job.lacking) <= set(job.secrets)
    return (
        f"The service needs {', '.join(job.lacking)}, and its own file holds no secret. "
        f"Add NAME=value for each to {job.env_file}, readable by you alone. Or "
        f"{'' if can_save else 'export them, and '}have `pleat service install --save-secrets` do that."
    )


def _check_keys(job: ServeJob, saving: Mapping[str, str]) -> None:
    if not set(job.lacking) <= set(saving):
        raise UserError(_what_is_lacking(job))
    saved = read_env_file(job.env_file) if job.env_file.exists() else {}
    check_keys_are_guarded(job.settings, Router(job.settings, {**saved, **saving}))


def _has_own_file(manager: ServiceManager) -> bool:
    """Raises UserError if something else is in its place."""
    path = manager.path
    if not os.path.lexists(path):
        return False
    if path.is_symlink() or not path.is_file() or MARK.encode() not in path.read_bytes():
        raise UserError(f"{path} was not written by `pleat service`, so it stays; move it away first.")
    return True


@contextlib.contextmanager
def _file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as fault:
        raise UserError(f"Cannot use {fault.filename}: {fault.strerror}; check that it is yours.") from None


def _comes_up(origin: str) -> bool:
    deadline = time.monotonic() + _START_SECONDS
    while time.monotonic() < deadline:
        connection = http.client.HTTPConnection(urlsplit(origin).netloc, timeout=_START_SECONDS)
        with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
            connection.request("GET", "/healthz")
            if connection.getresponse().status == http.client.OK:
                return True
        time.sleep(_LOOK_EVERY_SECONDS)
    return False


@click.command("service")
@click.argument("action", type=click.Choice(["print", "install", "remove"], False), default="print")
@click.option(
    "--manager",
    "manager_name",
    type=click.Choice(["systemd", "launchd"], False),
    default="launchd" if sys.platform == "darwin" else "systemd",
    help="Default: launchd on macOS, else systemd.",
)
@click.option(
    "--env-file",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Where the service gets its secrets. Default: ~/.config/pleat/service.env.",
)
@click.option(
    "--save-secrets", is_flag=True, help="On install, copy those that it needs there from this shell."
)
@setting_flags(*SERVER)
def command(
    action: str,
    manager_name: str,
    env_file: Path | None,
    save_secrets: bool,
    config: ConfigNames,
    **flags: object,
) -> None:
    """Keep the proxy running, as a service of this user's.

    It runs `pleat serve` with these flags and this shell's PLEAT_ variables. With no argument, it prints the
    systemd unit or launchd job and changes nothing. Install again to change the flags.
    """
    manager: ServiceManager = Launchd() if manager_name == "launchd" else Systemd(os.environ)
    secrets_file = env_file.expanduser().absolute() if env_file else default_env_file(os.environ)
    if action == "remove":
        return _remove(manager, secrets_file)
    job = _plan_job(config, secrets_file, flags, os.environ)
    if action == "print":
        click.echo(manager.render(job).encode(), nl=False)
        click.echo(f"With `install`, Pleat saves this as {manager.path} and starts it.", err=True)
        if job.lacking:
            click.echo(_what_is_lacking(job), err=True)
        return None
    origin = _install(manager, job, save_secrets=save_secrets)
    if save_secrets and job.secrets:
        click.echo(f"Saved {', '.join(sorted(job.secrets))} in {job.env_file}.")
    elif job.secrets:
        click.echo(f"For {', '.join(sorted(job.secrets))}, {job.env_file} wins over this shell.")
    click.echo(f"Installed {manager.path}. It starts when you log in.\n\n{greeting(job.settings, origin)}\n")
    return _print_hints(manager, job)


def _remove(manager: ServiceManager, secrets_file: Path) -> None:
    if not _uninstall(manager):
        return click.echo(f"No service is installed at {manager.path}.")
    kept = f"The ledger stays, and so does {secrets_file}." if secrets_file.exists() else "The ledger stays."
    return click.echo(f"Stopped the service and removed {manager.path}. {kept}")


def _print_hints(manager: ServiceManager, job: ServeJob) -> None:
    folder = job.settings.data_dir.absolute()
    flag = (
        "" if folder == find_store(None, None, None).data_dir else f" --data-dir {shlex.quote(str(folder))}"
    )
    hints = {
        "Sign in": f"pleat dashboard{flag}",
        "Reload": f"pleat reload{flag}",
        **manager.hints,
        "Remove": "pleat service remove",
    }
    for purpose, words in hints.items():
        click.echo(f"{purpose + ':':16}{words}")
