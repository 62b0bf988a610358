"""Write a made-up log, and see what its reader makes of it."""

import json
from datetime import UTC, datetime

from proxy.replay.finding import reader_of
from proxy.replay.logs import READERS, saved
from proxy.replay.logs.files import first_records
from proxy.replay.logs.reader import Flaw, LoggedCall, Wanted

START_MS = 1_790_000_000_000


def iso(seconds):
    return datetime.fromtimestamp(START_MS / 1000 + seconds, UTC).isoformat(timespec="milliseconds")


def ms(seconds):
    return START_MS + 1000 * seconds


def save(path, value, indent=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, indent=indent))
    return path


def save_lines(path, records):
    """A record that is a text is written as it is."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{one if isinstance(one, str) else json.dumps(one)}\n" for one in records))
    return path


def read(path, agent):
    """The calls and the problems. Both are checked to be the same when no history is wanted."""
    reader = reader_of(path, first_records(path), READERS)
    path = reader.main_file(path)
    assert reader.agent == agent
    found, bare = (list(reader.read(path, wanted)) for wanted in (Wanted(), Wanted(histories_of=())))
    assert [one for one in found if isinstance(one, Flaw)] == [one for one in bare if isinstance(one, Flaw)]
    calls, bare = ([one for one in some if isinstance(one, LoggedCall)] for some in (found, bare))
    assert [(call.id, call.usage, call.session) for call in calls] == [
        (c.id, c.usage, c.session) for c in bare
    ]
    assert not any(call.history for call in bare)
    return calls, [one.problem for one in found if isinstance(one, Flaw)]


def read_whole(path, agent):
    calls, problems = read(path, agent)
    assert problems == []
    return calls


def saved_conversations(path):
    """The conversations in a file that is no agent's log, which must have no flaw."""
    return list(dict.fromkeys(call.saved for call in saved.READER.read(path, Wanted())))


def gist(call):
    """For each message of the call's history: its words, its calls' ids and its results."""
    return [
        " ".join(filter(None, [m.text, *(c.id for c in m.calls), *(r.text for r in m.results)]))
        for m in call.history.messages()
    ]


def with_one_odd_value(value):
    """Each copy of some JSON that has one value missing, or of another type."""
    for key in value if isinstance(value, dict) else range(len(value) if isinstance(value, list) else 0):
        without = value.copy()
        del without[key]
        yield without
        for odd in (None, -1, "xy\0", [[]], {"x": {}}, *with_one_odd_value(value[key])):
            changed = value.copy()
            changed[key] = odd
            yield changed


def check_odd_values_stay_contained(reader, records, last, write):
    """Whatever is wrong in the records, the call in the `last` ones is still read. `write` makes the log."""
    expected = list(reader.read(write(records + last), Wanted()))[-1].usage
    for odd in with_one_odd_value(records):
        found = list(reader.read(write(odd + last), Wanted()))
        assert expected in [call.usage for call in found if isinstance(call, LoggedCall)], odd
