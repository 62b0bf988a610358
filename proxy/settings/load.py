"""Gather the settings from files, the environment and flags, name their faults, and find their changes."""

import os
import tomllib
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from proxy import jsonio
from proxy.errors import UserError
from proxy.locations import (
    CONFIG_VARIABLE,
    ENV_PREFIX,
    ConfigNames,
    named_files,
    setting_name,
    settings_files,
)
from proxy.settings.model import Budget, ModelSettings, NamedUpstream, Settings, Table
from proxy.textfile import read_text

TABLES: dict[str, type[Table]] = {"models": ModelSettings, "upstreams": NamedUpstream, "budgets": Budget}
_MERGED = (*TABLES, "client_keys")
_SECRET = ("admin_token", "client_keys", "database", "url", "upstream")

_Layer = dict[str, tuple[Any, str]]
"""The settings of one source: by its name, each value and the words that say where it was given."""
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


def load_settings(
    config: ConfigNames = None,
    flags: Mapping[str, object] | None = None,
    environ: Mapping[str, str] | None = None,
) -> Settings:
    """The settings of the user's file, PLEAT_CONFIG, `config`, the environment and flags. The later wins.

    Flags that are None count as not given. Raises UserError.
    """
    return _load(config, flags or {}, os.environ if environ is None else environ)[0]


def _load(
    config: ConfigNames, flags: Mapping[str, object], environ: Mapping[str, str]
) -> tuple[Settings, list[_Layer]]:
    files = settings_files(config, environ)
    layers = [_from_file(path) for path in files]
    layers.append(_from_environment(environ))
    layers.append({k: (v, "--" + k.replace("_", "-")) for k, v in flags.items() if v is not None})
    if faults := [fault for layer in layers for fault in _faults(layer)]:
        raise UserError("\n".join(faults))
    if files and files[0] not in named_files(config, environ):
        _check_keys_stay(layers[0], layers[1:])
    merged: dict[str, Any] = {}
    for layer in layers:
        for name, (value, _) in layer.items():
            merged[name] = _merged_table(name, merged.get(name, {}), value) if name in _MERGED else value
    return Settings.model_validate(merged), layers


def load_again(config: ConfigNames, flags: Mapping[str, object]) -> tuple[Settings, dict[str, str]]:
    """`load_settings`, for a process that has done so before. Raises UserError.

    Also returns, for each value in a file that does not apply, the flag or variable that wins over it.
    """
    for path in settings_files(config, os.environ):
        if path.exists() and not path.is_file():
            # A pipe would now read as empty, and so take away every key and budget.
            raise UserError(f"{path} is not a file that can be read again; restart Pleat instead.")
    settings, (*files, variables, flagged) = _load(config, flags, os.environ)
    written = Settings.model_validate({name: value for file in files for name, (value, _) in file.items()})
    return settings, {
        name: source
        for name, (_, source) in (variables | flagged).items()
        if name in written.model_fields_set - {*_MERGED} and getattr(written, name) != getattr(settings, name)
    }


def _faults(layer: _Layer) -> list[str]:
    try:
        Settings.model_validate({name: value for name, (value, _) in layer.items()})
    except ValidationError as faults:
        return [_explain(fault, layer[str(fault["loc"][0])][1]) for fault in faults.errors()]
    return []


def _check_keys_stay(own: _Layer, later: list[_Layer]) -> None:
    """Raise UserError if a key in the user's own file, which nobody named, would go to another upstream."""
    overriding = {name: given for layer in later for name, given in layer.items()}
    for key_setting in (name for name in own if name.endswith("_key_env") and name not in overriding):
        url_setting = key_setting.replace("_key_env", "_upstream").removeprefix("upstream_")
        url, source = overriding.get(url_setting, (None, ""))
        if url and url != own.get(url_setting, (None,))[0]:
            raise UserError(
                f"{own[key_setting][1]} names a key for another server than {source} does; to send it there, "
                f"give {ENV_PREFIX}{key_setting.upper()} too. Otherwise move it to a file for --config."
            )


def _merged_table(table: str, earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    """The entries of both tables. The later ones stand first, since the first match wins."""
    if table == "models":
        later = {pattern: _merged_model(earlier.get(pattern, {}), entry) for pattern, entry in later.items()}
    return later | {name: entry for name, entry in earlier.items() if name not in later}


def _merged_model(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    """Two tables of one pattern, combined as those of two patterns are: a price is taken whole."""
    priced = "price_as" in later or "input_usd_per_mtok" in later
    return {name: value for name, value in earlier.items() if not (priced and name.endswith("_mtok"))} | later


def _from_file(path: Path) -> _Layer:
    text = read_text(path)
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as fault:
        advice = 'write name = value, with straight quotes around text such as "128k"'
        advice += ", and plain spaces in place of the no-break ones" if "\xa0" in text else ""
        raise UserError(f"{path} is not valid TOML: {fault}; {advice}.") from None
    return {name: (value, f"{name} in {path}") for name, value in _respelled(table, path).items()}


def _respelled(table: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Setting names in any letter case, with dashes or underscores. Names that the user chose stay."""
    result: dict[str, Any] = {}
    for written, value in table.items():
        name = setting_name(written)
        if name in result:
            raise UserError(f"The setting {name} is given twice in {path}; remove one.")
        if name in TABLES and isinstance(value, dict):
            value = {k: _respelled(v, path) if isinstance(v, dict) else v for k, v in value.items()}
        result[name] = value
    return result


def _from_environment(environ: Mapping[str, str]) -> _Layer:
    given: _Layer = {}
    for variable, text in environ.items():
        name = variable.removeprefix(ENV_PREFIX).lower()
        if not variable.startswith(ENV_PREFIX) or variable == CONFIG_VARIABLE or not text:
            continue
        # Kubernetes describes a service named "pleat" in variables of this prefix.
        if name.startswith(("service_", "port_")) or (name == "port" and text.startswith("tcp://")):
            continue
        value: object = text
        if name in _MERGED or (name.endswith("_patterns") and text.startswith('["')):
            try:
                value = jsonio.loads_exact(text)
            except ValueError:
                raise UserError(f"{variable} is not valid JSON; write its table as a JSON object.") from None
        given[name] = (value, variable)
    return given


def _explain(fault: ErrorDetails, source: str) -> str:
    path = [str(step) for step in fault["loc"]]
    where = source if len(path) == 1 else f"{source}, at {'.'.join(path[1:])}"
    if fault["type"] == "extra_forbidden":
        table = TABLES[path[-3]] if len(path) > 2 else Settings
        return f"{where}: no such setting; {_suggestion(path[-1], table.model_fields, fault['input'])}."
    if fault["type"] == "missing":
        return f"{where}: this is required; add it."
    problem = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    hidden = isinstance(fault["input"], dict) or any(step.endswith(_SECRET) for step in path)
    return f"{where}: {'the value' if hidden else repr(fault['input'])} will not do; {problem}."


def _suggestion(name: str, known: Iterable[str], value: object) -> str:
    names = list(known)
    if name in Settings.model_fields:
        return "move it above the first [table]"
    if isinstance(value, dict) and any(key in names for key in value):
        return f"remove the line [{name}], since these settings stand at the top of the file"
    close = get_close_matches(name, names, 1) or [known for known in names if name in known]
    return f"did you mean {close[0]}? If not, remove it" if close else "remove it, or see docs/settings.md"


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
