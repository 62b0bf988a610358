"""What the service runs, worked out from the flags and the environment of the command that installs it."""

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from proxy.errors import UserError
from proxy.locations import (
    CONFIG_VARIABLE,
    ENV_PREFIX,
    PRESETS,
    ConfigNames,
    config_home,
    default_data_dir,
    named_files,
)
from proxy.settings import Settings, load_settings
from proxy.settings.env_file import read_env_file

_FINAL_WRITES_SECONDS = 15
# Beside Pleat's own: what its libraries read to reach a provider or PostgreSQL, and to know the day.
_CARRIED = re.compile(
    rf"{ENV_PREFIX}\w+|(?i:(https?|all|no)_proxy)|SSL_CERT_(FILE|DIR)|TIKTOKEN_CACHE_DIR|TZ"
    r"|PG(HOST|PORT|USER|DATABASE|PASSWORD|PASSFILE|SERVICE|SERVICEFILE|OPTIONS|SSL\w+)"
)
_ALWAYS_SECRET = re.compile(r".*(ADMIN_TOKEN|CLIENT_KEYS|WEBHOOK_URL|PASSWORD)")
_ADDRESS = re.compile(r".*(DATABASE|UPSTREAMS?|_PROXY)")
_UNWRITABLE = re.compile("[\0-\x08\x0b-\x1f\x7f\ud800-\udfff]")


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


def plan_job(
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
