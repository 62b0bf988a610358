"""Change one value in the text of a TOML or JSON file, and keep its comments and layout."""

import re
import sys
from collections.abc import MutableMapping
from itertools import takewhile
from typing import Any

import tomlkit

from proxy import jsonio
from proxy.agents.agent import Keys
from proxy.jsonio import JsonObject
from proxy.wire.request import Unreadable, find_spans

_STRING = rb'"(?:[^"\\]|\\.)*+"'
_COMMENT = re.compile(rb"%s|(//[^\r\n]*|/\*.*?\*/)" % _STRING, re.DOTALL)
_LAST_COMMA = re.compile(rb"%s|(,)(?=\s*[\]}])" % _STRING, re.DOTALL)


def parsed(text: str, suffix: str, *, allows_comments: bool = True) -> JsonObject:
    """A file's settings. Raises ValueError."""
    if suffix == ".toml" or not text.strip():
        return tomlkit.parse(text).unwrap()
    found = jsonio.loads_exact(_as_plain_json(text.encode()) if allows_comments else text)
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


def flattened(settings: JsonObject, way: Keys = ()) -> dict[Keys, str]:
    """Each value as text, by the way to it. An empty table has none."""
    flat: dict[Keys, str] = {}
    for key, value in settings.items():
        flat |= flattened(value, (*way, key)) if isinstance(value, dict) else {(*way, key): repr(value)}
    return flat


def with_value(text: str, suffix: str, keys: Keys, value: str | None) -> str:
    """The text with this value, and any tables that it needs. None removes the key. Raises ValueError."""
    if suffix != ".toml":
        try:
            return _in_json(text.encode() if text.strip() else b"{}\n", keys, value).decode()
        except Unreadable:
            raise ValueError("it names a setting twice") from None
    document = tomlkit.parse(text)
    if len(keys) == 1 and keys[0] not in document:  # tomlkit would part the first table from its comment
        directives = "".join(takewhile(lambda line: line.startswith("#:"), text.splitlines(keepends=True)))
        return directives + tomlkit.dumps({keys[0]: value}) + text.removeprefix(directives)
    table: MutableMapping[str, Any] = document
    for key in keys[:-1]:
        table = table.setdefault(key, {})
    if value is None:
        del table[keys[-1]]
    else:
        table[keys[-1]] = value
    return tomlkit.dumps(document)


def _as_plain_json(data: bytes) -> bytes:
    """With spaces in place of comments and trailing commas, so that all else stays where it is."""
    return _blanked(_LAST_COMMA, _blanked(_COMMENT, data))


def _blanked(extra: re.Pattern[bytes], data: bytes) -> bytes:
    return extra.sub(lambda found: b" " * len(found[1]) if found[1] else found[0], data)


def _in_json(data: bytes, keys: Keys, value: str | None) -> bytes:
    plain = _as_plain_json(data)
    start, end = plain.index(b"{"), len(plain.rstrip())
    for depth, key in enumerate(keys):
        is_empty = not plain[start + 1 : end - 1].strip()
        members = (
            {} if is_empty else find_spans(plain[start:end], "", sys.maxsize, may_lack_history=True).fields
        )
        if key not in members:
            return _inserted(data, start + 1, keys[depth:], value, is_alone=is_empty)
        earlier = [start + stop for _, stop in members.values() if stop < members[key][0]]
        member_start = max(earlier, default=start + 1)
        start, end = (start + at for at in members[key])
    if value is None:
        return _removed(data, member_start, plain.index(b'"', member_start), end)
    return data[:start] + jsonio.dumps(value) + data[end:]


def _inserted(data: bytes, at: int, keys: Keys, value: str | None, *, is_alone: bool) -> bytes:
    """With a new first member after a brace, indented like the others."""
    line_end = b"\r\n" if b"\r\n" in data else b"\n"
    margin = line_end + re.findall(rb"(?m)^[ \t]*", data[:at])[-1]
    step = next(iter(re.findall(rb"(?m)^[ \t]+", data)), b"  ")
    text = jsonio.dumps(value)
    for depth, key in reversed(list(enumerate(keys))):
        text = b"%s%s: %s" % (margin + step * (depth + 1), jsonio.dumps(key), text)
        text = b"{%s%s}" % (text, margin + step * depth) if depth else text
    closing = margin if data[at:].startswith(b"}") else b""
    return data[:at] + text + (closing if is_alone else b",") + data[at:]


def _removed(data: bytes, start: int, key_start: int, end: int) -> bytes:
    """Without a member and one of its commas. `start` is after what precedes it. Comments stay."""
    uncommented = _blanked(_COMMENT, data)
    before, after = data[:key_start], data[end:]
    if uncommented[end:].lstrip().startswith(b","):
        comma = uncommented.index(b",", end)
        after = data[end:comma] + data[comma + 1 :]
    elif (comma := uncommented.find(b",", start, key_start)) >= 0:
        before = data[:comma] + data[comma + 1 : key_start]
    return (before.rstrip() if after.startswith((b"\r", b"\n")) else before) + after
