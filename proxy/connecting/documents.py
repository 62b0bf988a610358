"""Change one value in the text of a TOML or JSON file, and keep its comments and layout."""

import contextlib
import re
from collections.abc import MutableMapping
from itertools import takewhile
from typing import Any

import json5
import tomlkit
from json5 import model
from json5.dumper import ModelDumper
from json5.loader import ModelLoader

from proxy import jsonio
from proxy.agents.agent import Keys
from proxy.jsonio import JsonObject

_Blanks = list[str | model.Comment]


def parsed(text: str, suffix: str, *, allows_comments: bool = True) -> JsonObject:
    """A file's settings. Raises ValueError."""
    if suffix == ".toml" or not text.strip():
        return tomlkit.parse(text).unwrap()
    found = json5.loads(text) if allows_comments else jsonio.loads_exact(text)
    if not isinstance(found, dict):
        raise ValueError("it is not an object")
    return found


def value_at(settings: object, keys: Keys) -> Any:
    """None if there is none. Raises ValueError if something other than a table is in the way."""
    for key in keys:
        if not isinstance(settings, dict):
            raise ValueError(f"{'.'.join(keys)} has no table to stand in")
        if key not in settings:
            return None
        settings = settings[key]
    return settings


def with_value(text: str, suffix: str, keys: Keys, value: str | None) -> str:
    """The text with this value, and any tables that it needs. None removes the key."""
    if suffix == ".toml":
        document = tomlkit.parse(text)
        if len(keys) == 1 and keys[0] not in document:  # tomlkit would part the first table from its comment
            directives = "".join(
                takewhile(lambda line: line.startswith("#:"), text.splitlines(keepends=True))
            )
            return directives + tomlkit.dumps({keys[0]: value}) + text.removeprefix(directives)
        table: MutableMapping[str, Any] = document
        for key in keys[:-1]:
            table = table.setdefault(key, {})
        if value is None:
            del table[keys[-1]]
        else:
            table[keys[-1]] = value
        return tomlkit.dumps(document)
    tree = json5.loads(text if text.strip() else "{}\n", loader=ModelLoader())
    _set(tree.value, keys, value, "\r\n" if "\r\n" in text else "\n")
    return json5.dumps(tree, dumper=ModelDumper())  # type: ignore[arg-type]


def _set(table: model.JSONObject, keys: Keys, value: str | None, margin: str) -> None:
    """`margin` is the line break and the indentation before the table's closing brace."""
    places = [at for at, key in enumerate(table.keys) if _name(key) == keys[0]]
    node = _node("{}" if keys[1:] else jsonio.dumps(value).decode())
    inner = _indentation(table, margin)
    if not places:
        _append(table, _node(jsonio.dumps(keys[0]).decode()), node, inner, margin)
    at = places[-1] if places else -1
    old = table.values[at]
    if keys[1:] and isinstance(old, model.JSONObject):
        _set(old, keys[1:], value, inner)
    elif value is None:
        _remove(table, at)
    else:
        node.wsc_before, node.wsc_after = old.wsc_before, old.wsc_after
        table.values[at] = node


def _append(table: model.JSONObject, key: Any, value: Any, inner: str, margin: str) -> None:
    tail = _tail(table)
    closing = tail.pop() if tail and isinstance(tail[-1], str) else "" if table.keys else margin
    key.wsc_before, value.wsc_before = _joined(tail, [inner]), [" "]
    tail.clear()
    table.keys.append(key)
    table.values.append(value)
    _tail(table).append(closing)


def _remove(table: model.JSONObject, at: int) -> None:
    """Comments around the member stay."""
    key, value = table.keys.pop(at), table.values.pop(at)
    before = [*table.leading_wsc, *key.wsc_before] if at == 0 else key.wsc_before
    table.leading_wsc = table.leading_wsc if at else []
    indentation = [before.pop()] if before and isinstance(before[-1], str) else []
    left = _joined(before, value.wsc_after)
    if at < len(table.keys):
        table.keys[at].wsc_before = _joined(left, table.keys[at].wsc_before or indentation)
    elif comma := table.trailing_comma:
        table.trailing_comma = comma if table.keys else None
        _tail(table)[:] = _joined(_joined(left, comma.wsc_after), [""])
    else:
        _tail(table).extend(_joined(left, [""]))


def _joined(first: _Blanks, second: _Blanks) -> _Blanks:
    """With a line break between them, if a comment would otherwise run on."""
    runs_on = first and second and isinstance(first[-1], model.LineComment)
    return [*first, *["\n"] * bool(runs_on and not str(second[0]).startswith(("\n", "\r"))), *second]


def _tail(table: model.JSONObject) -> _Blanks:
    """The white space and comments before a table's closing brace."""
    return (table.trailing_comma or table.values[-1]).wsc_after if table.values else table.leading_wsc


def _indentation(table: model.JSONObject, margin: str) -> str:
    """What stands before each of a table's members."""
    with contextlib.suppress(IndexError):
        if isinstance(last := (table.keys[-1].wsc_before or table.leading_wsc or [" "])[-1], str):
            line = re.search(r"\r?\n[ \t]*\Z", last)
            return line[0] if line else " "
    return margin + "  "


def _node(text: str) -> Any:
    return json5.loads(text, loader=ModelLoader()).value


def _name(key: model.Key) -> str:
    return str(key.name if isinstance(key, model.Identifier) else getattr(key, "characters", ""))
