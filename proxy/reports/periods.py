"""Periods and filters as people type them, and the steps of a time zone. A zone of None is the local one."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from typing import Any

from proxy.errors import UserError
from proxy.store import DAY_MS, FOREVER_MS, Scope, storable
from proxy.text import end_user_label

MINUTE_MS = 60_000
HOUR_MS = 60 * MINUTE_MS
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_UNITS_MS = {
    "s|secs?|seconds?": 1000,
    "m|mins?|minutes?": MINUTE_MS,
    "h|hrs?|hours?": HOUR_MS,
    "d|days?": DAY_MS,
    "w|wks?|weeks?": 7 * DAY_MS,
    "mo|months?": 30 * DAY_MS,
    "y|yrs?|years?": 365 * DAY_MS,
}
_AGO = re.compile(r"(?:last |past |-)?(\d{1,9}(?:\.\d{1,9})?|an?(?= )) ?([a-z]+)(?: ago)?")
_CLOCK = re.compile(r"(?:(.*?) )??(?:at )?(\d\d?)(?=:| ?[ap]m)(?::(\d\d))?(?::(\d\d))? ?([ap]m)?")
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_DAY_FORMATS = ("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_MONTH_FORMATS = ("%Y-%m", "%Y/%m", "%b %Y", "%B %Y")

Days = tuple[date, date]
"""The first day, and the day after the last."""
LABELS = ("tag", "model", "caller", "end_user", "project")
_NO_LABEL = "(none)"
_MOST_SEARCH_WORDS = 20
_MOST_SEARCH_CHARS = 500


def parse_period(since: str | None, until: str | None, now_ms: int, zone: tzinfo | None = None) -> Scope:
    """The period between two typed times.

    A day, week or month that is named as `until` is included. Raises UserError.
    """
    since_ms = 0 if since is None else parse_span(since, now_ms, zone)[0]
    until_ms = FOREVER_MS if until is None else parse_span(until, now_ms, zone)[1]
    if since_ms > until_ms:
        raise UserError(f"The period starts ({since!r}) after it ends ({until!r}); swap the two.")
    return Scope(since_ms, until_ms)


def parse_span(typed: str, now_ms: int, zone: tzinfo | None = None) -> tuple[int, int]:
    """The start and end of what the text names. For a moment they are equal. Raises UserError."""
    text = " ".join(typed.lower().replace(",", " ").split())
    today = local(now_ms, zone).date()
    with suppress(ValueError, OverflowError):
        if days := _days(text, today):
            return midnight_ms(days[0], zone), midnight_ms(days[1], zone)
        moment_ms = _ago(text, now_ms)
        if moment_ms is None:
            moment_ms = _to_ms(_moment(text, today), zone)
        return moment_ms, moment_ms
    raise UserError(
        f"{typed!r} is not a time that Pleat knows; write 7d, 12h, yesterday, 2025-06-16 or 14:30."
    )


def _ago(text: str, now_ms: int) -> int | None:
    if text == "now":
        return now_ms
    if found := _AGO.fullmatch(text):
        for unit, unit_ms in _UNITS_MS.items():
            if re.fullmatch(unit, found[2]):
                count = float(found[1]) if found[1][0].isdigit() else 1
                return max(0, now_ms - round(count * unit_ms))
    return None


def _moment(text: str, today: date) -> datetime:
    found = _CLOCK.fullmatch(text)
    if not found:
        return datetime.fromisoformat(text.upper())
    days = _days(found[1] or "today", today)
    hour = int(found[2])
    if not days or (found[5] and hour > 12):
        raise ValueError(text)
    if found[5]:
        hour = hour % 12 + (12 if found[5] == "pm" else 0)
    return datetime.combine(days[0], time(hour, int(found[3] or 0), int(found[4] or 0)))


def _days(text: str, today: date) -> Days | None:
    if day := _day(text, today):
        return day, day + timedelta(1)
    back = 1 if text.startswith("last ") else 0
    unit = text.removeprefix("last " if back else "this ")
    if unit == "week":
        monday = today - timedelta(today.weekday() + 7 * back)
        return monday, monday + timedelta(7)
    if unit == "year" or re.fullmatch(r"20\d\d", text):
        year = today.year - back if unit == "year" else int(text)
        return date(year, 1, 1), date(year + 1, 1, 1)
    first = today.replace(day=1)
    month = (
        (first - timedelta(back)).replace(day=1) if unit == "month" else _dated(text, _MONTH_FORMATS, today)
    )
    return (month, (month + timedelta(31)).replace(day=1)) if month else None


def _day(text: str, today: date) -> date | None:
    if text in ("today", "yesterday"):
        return today if text == "today" else today - timedelta(1)
    for number, name in enumerate(_WEEKDAYS):
        if text.removeprefix("last ") in (name, name[:3]):
            return today - timedelta((today.weekday() - number) % 7 or (7 if text.startswith("last ") else 0))
    if re.fullmatch(r"\d{8}", text):
        return date.fromisoformat(text)
    return _dated(re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", text), _DAY_FORMATS, today)


def _dated(text: str, formats: tuple[str, ...], today: date) -> date | None:
    """The date that the text spells. Without a year, the latest such date that is not in the future."""
    for year in ("", f" {today.year}", f" {today.year - 1}"):
        for form in formats:
            with suppress(ValueError):
                found = datetime.strptime(text + year, form).date()
                if not year or found <= today:
                    return found
    return None


def _to_ms(moment: datetime, zone: tzinfo | None) -> int:
    if moment.year < 1970:
        return 0
    placed = moment if moment.tzinfo else moment.replace(tzinfo=zone)
    return max(0, min(round(placed.timestamp() * 1000), FOREVER_MS))


def now_ms() -> int:
    return round(datetime.now(UTC).timestamp() * 1000)


def local(at_ms: int, zone: tzinfo | None = None) -> datetime:
    return (_EPOCH + timedelta(milliseconds=at_ms)).astimezone(zone)


def midnight_ms(day: date, zone: tzinfo | None = None) -> int:
    return _to_ms(datetime.combine(day, time()), zone)


def iso(at_ms: int, zone: tzinfo | None = None) -> str:
    return local(at_ms, zone).isoformat(timespec="milliseconds")


def step_edges(first_ms: int, last_ms: int, step_ms: int, zone: tzinfo | None = None) -> list[int]:
    """The bounds of the steps that cover both times. They follow the clock, so a day may have 23 hours."""
    day = local(first_ms, zone).date()
    if step_ms >= DAY_MS:
        edges = [midnight_ms(day, zone)]
        while edges[-1] <= min(last_ms, FOREVER_MS - 1):
            day += timedelta(step_ms // DAY_MS)
            edges.append(midnight_ms(day, zone))
        return edges
    start_ms = first_ms - (first_ms - midnight_ms(day, zone)) % step_ms
    return list(range(start_ms, last_ms + step_ms + 1, step_ms))


def filtered(scope: Scope, typed: Mapping[str, str | None], search: str | None) -> Scope:
    """The scope with the filters that were typed for any of `LABELS`, and a search. Raises UserError."""
    search = storable(search or "").strip()
    if len(search) > _MOST_SEARCH_CHARS or len(search.split()) > _MOST_SEARCH_WORDS:
        raise UserError(
            f"A search has at most {_MOST_SEARCH_WORDS} words and {_MOST_SEARCH_CHARS} characters."
        )
    labels: dict[str, Any] = {name: _label(typed.get(name)) for name in LABELS}
    labels["end_user"] = labels["end_user"] and end_user_label(typed.get("end_user") or "")
    return scope._replace(**labels, search=search or None)


def _label(typed: str | None) -> str | None:
    if not typed:
        return None
    return "" if typed == _NO_LABEL else storable(typed)


def filter_fields(scope: Scope) -> dict[str, str]:
    """The filters in force, as they are typed."""
    values = {name: getattr(scope, name) for name in (*LABELS, "search")}
    return {name: value or _NO_LABEL for name, value in values.items() if value is not None}
