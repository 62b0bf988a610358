from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from proxy.errors import UserError
from proxy.reports.periods import local, parse_period, parse_span

BERLIN = ZoneInfo("Europe/Berlin")
NOW_MS = int(
    datetime(2025, 3, 31, 10, 30, tzinfo=BERLIN).timestamp() * 1000
)  # the Monday after a 23-hour day


@pytest.mark.parametrize(
    ("forms", "start", "end"),
    [
        (["now", "0h"], "2025-03-31 10:30", None),
        (["90m", "1.5h", "90 minutes ago", "last 90 min"], "2025-03-31 09:00", None),
        (["7d", " 7D ", "1w", "a week ago", "-7d", "past 7 days"], "2025-03-24 09:30", None),
        (["9:00", "09:00:00", "9am", "today at 9 AM", "2025-03-31T07:00Z"], "2025-03-31 09:00", None),
        (
            ["yesterday 14:30", "2025-03-30 14:30", "2025-03-30T14:30", "Mar 30 2:30pm"],
            "2025-03-30 14:30",
            None,
        ),
        (["2025-03-30T14:30:00+01:00", "2025-03-30 13:30:00.000+00:00"], "2025-03-30 15:30", None),
        (["today", "Monday"], "2025-03-31 00:00", "2025-04-01 00:00"),
        (["last monday"], "2025-03-24 00:00", "2025-03-25 00:00"),
        (
            ["Yesterday", "sun", "2025-03-30", "2025/3/30", "20250330", "30 March 2025", "March 30th, 2025"],
            "2025-03-30 00:00",
            "2025-03-31 00:00",
        ),
        (["dec 24"], "2024-12-24 00:00", "2024-12-25 00:00"),
        (["last week"], "2025-03-24 00:00", "2025-03-31 00:00"),
        (["this month", "2025-03", "march"], "2025-03-01 00:00", "2025-04-01 00:00"),
        (["last month", "Feb 2025"], "2025-02-01 00:00", "2025-03-01 00:00"),
        (["last year", "2024"], "2024-01-01 00:00", "2025-01-01 00:00"),
        (["999999999d", "1901-01-01"], "1970-01-01 01:00", None),
    ],
)
def test_times_as_people_type_them(forms, start, end):
    for typed in forms:
        span = [f"{local(at_ms, BERLIN):%Y-%m-%d %H:%M}" for at_ms in parse_span(typed, NOW_MS, BERLIN)]
        assert span == [start, end or start], typed


@pytest.mark.parametrize(
    "typed", ["", "7", "7x", "soon", "01/02/2025", "2025-02-30", "25:00", "13pm", "9999-12-31"]
)
def test_what_is_unclear_is_refused_with_examples(typed):
    with pytest.raises(UserError, match="write 7d"):
        parse_span(typed, NOW_MS, BERLIN)


def test_a_period_includes_the_day_that_ends_it():
    period = parse_period("yesterday", "yesterday", NOW_MS, BERLIN)
    assert period.until_ms - period.since_ms == 23 * 3_600_000
    with pytest.raises(UserError, match="swap"):
        parse_period("1d", "7d", NOW_MS, BERLIN)
