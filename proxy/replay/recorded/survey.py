"""The first reading of the logs: each call once, with its cost. It builds no history."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from proxy.replay.logs.reader import Found, RecordedCall, RecordedUsage, Unread, Wanted
from proxy.replay.recorded.finding import Flaw, LogFile

_FLAWS_PER_FILE = 1000


class Thread(NamedTuple):
    """A session's main line of calls, or that of one of its sub-agents."""

    agent: str
    session: str
    subagent: str = ""


@dataclass(slots=True, eq=False)
class SurveyedCall:
    """A call without its history, and the file that has the history."""

    id: str
    file: LogFile
    thread: Thread
    project: str
    at_seconds: float
    model: str
    service_tier: str
    usage: RecordedUsage
    aside: bool
    output_is_short: bool
    counted: bool = True
    """False before the period. Such a call is played, as what led up to later ones, and is in no figure."""
    cost_nanos: int | None = None

    def outranks(self, copy: "SurveyedCall") -> bool:
        return self._rank() > copy._rank()

    def _rank(self) -> tuple[int, float, bool, float]:
        return self.usage.total_tokens, -self.at_seconds, not self.thread.subagent, -self.file.changed_seconds


@dataclass
class Survey:
    """What the logs hold."""

    calls: list[SurveyedCall] = field(default_factory=list)
    """In order of time."""
    forks: dict[Thread, Thread] = field(default_factory=dict)
    """For each thread that began with another's history, that other."""
    flaws: list[Flaw] = field(default_factory=list)
    empty_files: list[LogFile] = field(default_factory=list)
    """Those without a call."""
    unfinished_files: list[LogFile] = field(default_factory=list)
    """Those that there was no time to read to the end."""


def survey(
    files: Sequence[LogFile], since_seconds: float, deadline: float, on_file: Callable[[LogFile], None]
) -> Survey:
    """Read the files until the deadline, which is on the monotonic clock.

    They are taken in a shuffled order, so that those that are read are a fair sample.
    """
    result, best = Survey(), dict[tuple[str, str], SurveyedCall]()
    threads: dict[Thread, Thread] = {}
    copies: list[tuple[Thread, tuple[str, str]]] = []
    for file in sorted(files, key=lambda file: shuffled(file.path.name)):
        if time.monotonic() > deadline:
            result.unfinished_files.append(file)
            continue
        calls = flaws = 0
        for found in read_safely(file, Wanted(since_seconds, histories_of=())):
            if isinstance(found, Unread):
                if (flaws := flaws + 1) <= _FLAWS_PER_FILE:
                    result.flaws.append(Flaw(file.reader.agent, file.path, found))
                continue
            calls += 1
            thread = Thread(file.reader.agent, found.session, found.subagent)
            call, key = _surveyed(found, file, threads.setdefault(thread, thread)), (thread.agent, found.id)
            if found.forked_from:
                result.forks[thread] = Thread(thread.agent, found.forked_from)
            if (other := best.setdefault(key, call)) is not call:
                best[key], copy = (call, other) if call.outranks(other) else (other, call)
                copies.append((copy.thread, key))
            if time.monotonic() > deadline:
                result.unfinished_files.append(file)
                break
        if not calls:
            result.empty_files.append(file)
        on_file(file)
    for thread, key in sorted(copies, key=lambda copy: best[copy[1]].at_seconds):
        if best[key].thread != thread:
            result.forks[thread] = best[key].thread
    result.calls = sorted(best.values(), key=lambda call: call.at_seconds)
    return result


def read_safely(file: LogFile, wanted: Wanted) -> Iterator[Found]:
    """What the file's reader yields. Whatever stops it counts as unread, and no other file suffers."""
    try:
        yield from file.reader.read(file.path, wanted)
    except OSError as fault:
        yield Unread(f"cannot be read ({fault.strerror})")
    except Exception as fault:
        yield Unread(f"a record that stopped the reader ({type(fault).__name__})")


def shuffled(name: str) -> float:
    """A number between 0 and 1 that is as good as random, and the same on every run."""
    return (xxh3_64_intdigest(name.encode("utf-8", "surrogatepass")) + 1) / 2**64


def _surveyed(call: RecordedCall, file: LogFile, thread: Thread) -> SurveyedCall:
    return SurveyedCall(
        id=call.id,
        file=file,
        thread=thread,
        project=sys.intern(call.project),
        at_seconds=call.at_seconds,
        model=sys.intern(call.model),
        service_tier=sys.intern(call.service_tier),
        usage=call.usage,
        aside=call.aside,
        output_is_short=call.output_is_short,
    )
