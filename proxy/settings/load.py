"""Gather the settings from a file, the environment and flags, and name whatever is wrong with them."""

import os
import tomllib
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from proxy import jsonio
from proxy.errors import UserError
from proxy.locations import CONFIG_VARIABLE, ENV_PREFIX, setting_name, settings_file
from proxy.settings.model import Budget, ModelSettings, NamedUpstream, Settings, Table
from proxy.textfile import read_text

TABLES: dict[str, type[Table]] = {"models": ModelSettings, "upstreams": NamedUpstream, "budgets": Budget}
_SECRET = ("admin_token", "client_keys", "database", "url", "upstream")


def load_settings(
    config: Path | None = None,
    flags: Mapping[str, object] | None = None,
    environ: Mapping[str, str] | None = None,
) -> Settings:
    """The settings of the file, overridden by the environment, overridden by flags.

    Flags that are None count as not given. Raises UserError.
    """
    environ = os.environ if environ is None else environ
    if config is None and environ.get(CONFIG_VARIABLE):
        config = Path(environ[CONFIG_VARIABLE])
    given = _from_file(settings_file(config)) if config else {}
    given |= _from_environment(environ)
    given |= {k: (v, "--" + k.replace("_", "-")) for k, v in (flags or {}).items() if v is not None}
    try:
        return Settings.model_validate({name: value for name, (value, _) in given.items()})
    except ValidationError as faults:
        lines = [_explain(fault, given[str(fault["loc"][0])][1]) for fault in faults.errors()]
        raise UserError("\n".join(lines)) from None


def load_again(config: Path | None, flags: Mapping[str, object]) -> Settings:
    """`load_settings`, for a process that has done so before. Raises UserError."""
    named = config or os.environ.get(CONFIG_VARIABLE)
    if named and (path := settings_file(named)).exists() and not path.is_file():
        # A pipe would now read as empty, and so take away every key and budget.
        raise UserError(f"{path} is not a file that can be read again; restart Pleat instead.")
    return load_settings(config, flags)


def _from_file(path: Path) -> dict[str, tuple[object, str]]:
    text = read_text(path)
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as fault:
        advice = 'write name = value, with straight quotes around text such as "128k"'
        advice += ", and plain spaces in place of the no-break ones" if "\xa0" in text else ""
        raise UserError(f"{path} is not valid TOML: {fault}; {advice}.") from None
    return {name: (value, f"{name} in {path}") for name, value in _respelled(table).items()}


def _respelled(table: Mapping[str, Any]) -> dict[str, Any]:
    """Setting names in any letter case, with dashes or underscores. Names that the user chose stay."""
    result: dict[str, Any] = {}
    for written, value in table.items():
        name = setting_name(written)
        if name in result:
            raise UserError(f"The setting {name} is given twice; remove one.")
        if name in TABLES and isinstance(value, dict):
            value = {k: _respelled(v) if isinstance(v, dict) else v for k, v in value.items()}
        result[name] = value
    return result


def _from_environment(environ: Mapping[str, str]) -> dict[str, tuple[object, str]]:
    given: dict[str, tuple[object, str]] = {}
    for variable, text in environ.items():
        name = variable.removeprefix(ENV_PREFIX).lower()
        if not variable.startswith(ENV_PREFIX) or variable == CONFIG_VARIABLE or not text:
            continue
        # Kubernetes describes a service named "pleat" in variables of this prefix.
        if name.startswith(("service_", "port_")) or (name == "port" and text.startswith("tcp://")):
            continue
        value: object = text
        if name in (*TABLES, "client_keys") or (name.endswith("_patterns") and text.startswith('["')):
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
