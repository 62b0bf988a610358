"""Which files hold the settings, and where they put the ledger, found without validating them.

`pleat reload` must find a server whose file is bad.
"""

import contextlib
import io
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

ENV_PREFIX = "PLEAT_"
CONFIG_VARIABLE = "PLEAT_CONFIG"
PRESETS = Path(__file__).with_name("presets")
FILE_NAME = "pleat.toml"
RUN_LOG = "run.log"

ConfigNames = Path | Sequence[Path] | None
"""The files or presets that `--config` names."""


class StoreLocation(NamedTuple):
    """Two of the settings, and the files that were read for them."""

    data_dir: Path
    database: str | None
    files: tuple[Path, ...] = ()


def default_data_dir() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share") / "pleat"


def config_home(environ: Mapping[str, str]) -> Path:
    named = Path(environ.get("XDG_CONFIG_HOME", ""))
    return named if named.is_absolute() else Path(environ.get("HOME") or Path.home()) / ".config"


def user_file(environ: Mapping[str, str]) -> Path:
    return config_home(environ) / "pleat" / FILE_NAME


def named_files(config: ConfigNames, environ: Mapping[str, str]) -> list[Path]:
    """The file of PLEAT_CONFIG, and then those of `--config`."""
    flagged = [config] if isinstance(config, str | os.PathLike) else config or ()
    return [_file_or_preset(name) for name in (environ.get(CONFIG_VARIABLE), *flagged) if name]


def settings_files(config: ConfigNames, environ: Mapping[str, str]) -> list[Path]:
    """The files to read, the weakest first: the user's own if there is one, and then the named ones.

    An environment other than the process's has a user's file only if it says where the user's folders are.
    """
    files = named_files(config, environ)
    has_user = environ is os.environ or "HOME" in environ or "XDG_CONFIG_HOME" in environ
    if has_user and os.path.lexists(user_file(environ)):
        files.insert(0, user_file(environ))
    return [file for at, file in enumerate(files) if file not in files[at + 1 :]]


def _file_or_preset(named: Path | str) -> Path:
    """The file of that name, or else the preset, such as `frugal`."""
    path = Path(named).expanduser()
    presets = {preset.stem: preset for preset in PRESETS.iterdir()}
    return presets[str(path).lower()] if str(path).lower() in presets and not path.is_file() else path


def setting_name(written: str) -> str:
    """A name may be written in any letter case, with dashes or underscores."""
    return written.strip().lower().replace("-", "_")


def find_store(config: ConfigNames, data_dir: str | None, database: str | None) -> StoreLocation:
    """The location by the flags, else the environment, else the files. An unreadable file counts as empty."""
    files = settings_files(config, os.environ)
    in_files = {name: value for file in files for name, value in _table(file).items()}

    def value(name: str, flag: str | None) -> str | None:
        found = flag or os.environ.get(ENV_PREFIX + name.upper()) or in_files.get(name)
        return found if isinstance(found, str) else None

    folder = Path(value("data_dir", data_dir) or default_data_dir()).expanduser()
    return StoreLocation(folder, value("database", database), tuple(files))


def _table(config: Path) -> dict[str, object]:
    import json  # noqa: TID251  # jsonio's libraries take too long to load
    import tomllib

    with contextlib.suppress(OSError, ValueError):
        data = config.read_bytes()
        table = tomllib.loads(io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read())
        return {setting_name(name): value for name, value in table.items()}
    return {}
