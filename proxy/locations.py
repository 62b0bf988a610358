"""Where the settings put the ledger, found without validating them.

For `pleat status`, which has no time to, and for `pleat reload`, which must find a server whose file is bad.
"""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

ENV_PREFIX = "PLEAT_"
CONFIG_VARIABLE = "PLEAT_CONFIG"
PRESETS = Path(__file__).with_name("presets")


class StoreLocation(NamedTuple):
    """Two of the settings, and the file that was read for them."""

    data_dir: Path
    database: str | None
    config: Path | None = None


def default_data_dir() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share") / "pleat"


def settings_file(named: Path | str) -> Path:
    """The file of that name, or else the preset, such as `frugal`."""
    path = Path(named).expanduser()
    presets = {preset.stem: preset for preset in PRESETS.iterdir()}
    return presets[str(path).lower()] if str(path).lower() in presets and not path.is_file() else path


def setting_name(written: str) -> str:
    """A name may be written in any letter case, with dashes or underscores."""
    return written.strip().lower().replace("-", "_")


def find_store(config: Path | None, data_dir: str | None, database: str | None) -> StoreLocation:
    """By the flags, else the environment, else the file. A file that cannot be read counts as empty."""
    named = config or os.environ.get(CONFIG_VARIABLE)
    config = settings_file(named) if named else None
    in_file = _table(config) if config else {}

    def value(name: str, flag: str | None) -> str | None:
        found = flag or os.environ.get(ENV_PREFIX + name.upper()) or in_file.get(name)
        return found if isinstance(found, str) else None

    folder = Path(value("data_dir", data_dir) or default_data_dir()).expanduser()
    return StoreLocation(folder, value("database", database), config)


def _table(config: Path) -> dict[str, object]:
    import json  # noqa: TID251  # jsonio's libraries take too long to load
    import tomllib

    with contextlib.suppress(OSError, ValueError):
        data = config.read_bytes()
        table = tomllib.loads(data.decode(json.detect_encoding(data)))
        return {setting_name(name): value for name, value in table.items()}
    return {}
