"""The file in which the figures of `pleat status` lie ready, and the line that it prints from them.

Loading the settings and the store takes longer than a shell prompt can wait, so this imports neither.
"""

import contextlib
import json  # noqa: TID251  # jsonio's libraries take too long to load
import math
import os
import time
import zlib
from decimal import Decimal
from pathlib import Path
from typing import Any

from proxy.locations import ENV_PREFIX, StoreLocation
from proxy.spend.money import dollars, marked_cost

REFRESH_SECONDS = 5
_KEPT_UP_SECONDS = 3 * REFRESH_SECONDS
_LAST = "last"
_DAY_SECONDS = 24 * 3600
SUMS = [
    "cost_usd",
    "saved_usd",
    "shadow_saved_usd",
    "calls",
    "estimated_calls",
    "unpriced_calls",
    "subscription_calls",
]
VALIDITY = ("since_ms", "valid_until_ms")
"""The fields that say for which day, and how long, a saved status holds."""
Status = dict[str, Any]


def path_of(store: StoreLocation) -> Path:
    """One file for each database, as with the journal."""
    address = (store.database or "").partition("?")[0].rpartition("@")[2]
    return store.data_dir / (
        f"status-{zlib.crc32(os.fsencode(address)):08x}.json" if address else "status.json"
    )


def settings_mark(store: StoreLocation) -> str:
    """Tells apart the budgets of commands that were given different settings."""
    sources = ([file.absolute() for file in store.files], os.environ.get(f"{ENV_PREFIX}BUDGETS"))
    return f"{zlib.crc32(ascii(sources).encode()):08x}"


def save(store: StoreLocation, status: bytes, mark: str = "") -> None:
    """Keep a status, if the folder allows it. A server's has no mark, and serves every command."""
    path, data = path_of(store), b'{"mark":"%s","status":%s}' % (mark.encode(), status)
    with contextlib.suppress(OSError):
        if path.exists() and path.read_bytes() == data:
            os.utime(path)
        elif store.data_dir.is_dir():
            from proxy.textfile import write_privately

            write_privately(path, data)


def confirm(store: StoreLocation) -> None:
    """Say that the server's last status holds, but is no longer kept up. Closing SQLite touches its file."""
    with contextlib.suppress(OSError):
        path = path_of(store)
        path.write_bytes(path.read_bytes().replace(b'{"mark":""', b'{"mark":"%s"' % _LAST.encode(), 1))


def before_any_ledger(store: StoreLocation) -> Status | None:
    """Where Pleat has never run and there is no file of settings to check, a status of zeros."""
    if store.files or store.database or os.path.lexists(store.data_dir):
        return None
    return {"day": time.strftime("%Y-%m-%d"), **dict.fromkeys(SUMS, 0), "nearest": None, "stops": 0}


def saved(store: StoreLocation, now_ms: int) -> Status | None:
    """The saved status, if it is today's, and is either being kept up or newer than all that it came from."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        path = path_of(store)
        saved_at, found = path.stat().st_mtime, parse(path.read_bytes())
        status: Status = found["status"]
        midnight = time.mktime((*time.localtime(now_ms / 1000)[:3], 0, 0, 0, 0, 0, -1))
        is_current = status["since_ms"] == midnight * 1000 and now_ms < status["valid_until_ms"]
        is_recent = 0 <= now_ms / 1000 - saved_at + 1 < _KEPT_UP_SECONDS
        is_kept_up = is_recent and (not found["mark"] or store.database)
        if is_current and found["mark"] in ("", _LAST, settings_mark(store)):
            return status if is_kept_up or _unchanged_since(store, saved_at) else None
    return None


def parse(document: bytes) -> Status:
    found: Status = json.loads(document, parse_float=Decimal)
    return found


def _unchanged_since(store: StoreLocation, saved_at: float) -> bool:
    sources = [*store.data_dir.glob("pleat.db-wal"), *store.data_dir.glob("journal/*")]
    sources += [store.data_dir / "pleat.db", *store.files]
    return not store.database and all(
        facts.st_mtime <= saved_at or not facts.st_size for facts in map(os.stat, sources)
    )


def line(status: Status, now_ms: int) -> str:
    """Such as `$4.12 today | saved $1.30 | budget daily 41% of $10.00`."""
    spent = marked_cost(status | {"cost_usd": Decimal(status["cost_usd"])})
    parts = [f"{spent} today", f"saved {dollars(Decimal(status['saved_usd']))}"]
    if status["shadow_saved_usd"]:
        parts[1] = f"would save {dollars(Decimal(status['shadow_saved_usd']))}"
    if limit := status["nearest"]:
        share = f"{math.floor(round(limit['used_share'] * 100, 6))}%"  # 100% only once it is used up
        if "budget" in limit:
            name = "".join(char if char.isprintable() else "?" for char in limit["budget"])
            parts.append(f"budget {name} {share} of {dollars(Decimal(limit['limit_usd']))}")
        else:
            parts.append(f"{limit['plan']} {limit['window']} {share}{_reset(limit['resets_at_ms'], now_ms)}")
    if status["stops"]:
        parts.append(f"{status['stops']} stopped")
    return " | ".join(parts)


def _reset(at_ms: int | None, now_ms: int) -> str:
    if at_ms is None:
        return ""
    layout = "%H:%M" if at_ms - now_ms < _DAY_SECONDS * 1000 else "%a %H:%M"
    return f", resets {time.strftime(layout, time.localtime(at_ms / 1000))}"
