"""Read the logs: first every call once, for its cost, and later the histories of those that are played."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from proxy.errors import UserError
from proxy.replay.finding import FoundLogs, Omission
from proxy.replay.logs import saved
from proxy.replay.logs.reader import Flaw, LogFile, LoggedCall, MessageChain, ThreadKey, Wanted, total_tokens
from proxy.replay.offline import FindPrice
from proxy.replay.sample import Stretch, shuffled
from proxy.store import Scope

Progress = Callable[[str, float], None]
"""A callback that is told what is being done, and the share of it that is done."""

_DEFAULT_MODEL = "gpt-5.4"
_LEAD_SECONDS = 86_400
"""Calls this long before the period are played too, if they lead up to calls in it."""


@dataclass
class Survey:
    """What the logs hold."""

    found: FoundLogs
    calls: list[LoggedCall] = field(default_factory=list)
    """Those that agents logged, in order of time."""
    saved_calls: list[LoggedCall] = field(default_factory=list)
    """Those of saved conversations, which have no period and are never sampled."""
    forks: dict[ThreadKey, ThreadKey] = field(default_factory=dict)
    """For each thread that began with another's history, that other."""
    unfinished_files: int = 0
    """How many there was no time to read to the end."""
    notes: list[str] = field(default_factory=list)


def survey(found: FoundLogs, period: Scope, deadline: float, progress: Progress) -> Survey:
    """Read the logs, those of agents until the deadline on the monotonic clock.

    Raises UserError if all that the user named had to be left out.
    """
    result = Survey(found)
    since_seconds, until_seconds = period.since_ms / 1000, period.until_ms / 1000
    lead_seconds = max(0, since_seconds - _LEAD_SECONDS)
    calls = _without_copies(_read_usage(result, lead_seconds, deadline, progress), result.forks)
    result.calls = [call for call in calls if lead_seconds <= call.at_seconds < until_seconds]
    for call in result.calls:
        call.counted = call.at_seconds >= since_seconds
    for path in found.others:
        if problems := _read_saved(result, path):
            found.left_out.append(f"{path}: {'; '.join(problems)}")
    if found.left_out and not (found.files or found.older_files or result.saved_calls):
        raise UserError("\n".join(f"{why}." for why in found.left_out))
    result.notes += (f"Left out: {why}." for why in found.left_out)
    if short := sum(1 for call in result.calls if call.output_is_short and call.counted):
        result.notes.append(
            f"For {short:,} of the calls the log lacks the output's final count, so they cost more."
        )
    return result


def _read_usage(
    result: Survey, since_seconds: float, deadline: float, progress: Progress
) -> list[LoggedCall]:
    """The files are taken in a shuffled order, so that those that there is time for are a fair sample."""
    found, calls = result.found, list[LoggedCall]()
    total_bytes, done_bytes = sum(file.size_bytes for file in found.files), 0
    for file in sorted(found.files, key=lambda file: shuffled(file.path.name)):
        progress(f"Reading {total_bytes / 1e6:,.1f} MB of logs", done_bytes / max(1, total_bytes))
        done_bytes, calls_before = done_bytes + file.size_bytes, len(calls)
        if time.monotonic() > deadline or not _read_file(found, file, since_seconds, deadline, calls):
            result.unfinished_files += 1
        elif file.named and len(calls) == calls_before and file.path in found.omissions:
            _try_as_saved(result, file)
    return calls


def _read_file(
    found: FoundLogs, file: LogFile, since_seconds: float, deadline: float, calls: list[LoggedCall]
) -> bool:
    """Add a file's calls to `calls`. False if the deadline came first."""
    for call in file.read(Wanted(since_seconds, histories_of=())):
        if isinstance(call, Flaw):
            found.add_flaw(file.reader.agent, file.path, call)
        else:
            call.file, call.model, call.session = file, sys.intern(call.model), sys.intern(call.session)
            calls.append(call)
        if time.monotonic() > deadline:
            return False
    return True


def _without_copies(calls: Sequence[LoggedCall], forks: dict[ThreadKey, ThreadKey]) -> list[LoggedCall]:
    """Each call once, in order of time. A thread that holds a copy is added to `forks`."""
    originals: dict[tuple[str, str], LoggedCall] = {}
    for call in calls:
        key = call.file.reader.agent, call.id
        originals[key] = max(originals.get(key, call), call, key=_rank)
        if call.forked_from:
            forks[call.thread] = call.file.reader.agent, call.forked_from, ""
    copies = [(call, originals[call.file.reader.agent, call.id]) for call in calls]
    for copy, original in sorted(copies, key=lambda pair: pair[1].at_seconds):
        if copy.thread != original.thread:
            forks[copy.thread] = original.thread
    return sorted(originals.values(), key=lambda call: call.at_seconds)


def _rank(call: LoggedCall) -> tuple[int, float, bool, float]:
    return total_tokens(call.usage), -call.at_seconds, not call.subagent, -call.file.changed_seconds


def _try_as_saved(result: Survey, file: LogFile) -> None:
    """A file in an agent's form whose replies have no usage can still be played as a saved conversation."""
    omissions = result.found.omissions.pop(file.path)
    if _read_saved(result, file.path):
        result.found.omissions[file.path] = omissions
    else:
        result.found.files.remove(file)
        why = _in_words(next(iter(omissions.values())))
        result.notes.append(f"{file.path.name}: its bill is simulated, as no usage could be read ({why})")


def _read_saved(result: Survey, path: Path) -> list[str]:
    """Take in a file's conversations. If it has none, returns why."""
    calls_before = len(result.saved_calls)
    for call in LogFile(saved.READER, path).read(Wanted()):
        if isinstance(call, Flaw):
            result.found.add_flaw("", path, call)
        else:
            result.saved_calls.append(call)
    problems = list(map(_in_words, result.found.omissions.pop(path, {}).values()))
    if len(result.saved_calls) == calls_before:
        return problems
    result.notes += (f"{path.name}: {problem}" for problem in problems)
    return []


def _in_words(omission: Omission) -> str:
    first = omission.first
    if omission.count > 1:
        return f"{first.problem}, {omission.count:,} times (the first is {first.where})"
    return f"{first.where}: {first.problem}" if first.where else first.problem


def price_calls(result: Survey, find_price: FindPrice, model: str, *, always: bool) -> None:
    """Give each call its price, as `model` if there is one, and note which prices are missing.

    A model without a price counts as the default one in a saved conversation, or `always`.
    """
    missing: Counter[str] = Counter()
    for call in (*result.calls, *result.saved_calls):
        at_seconds = time.time() if call.saved else call.at_seconds
        call.model = model or call.model
        call.price = find_price(call.model, at_seconds, call.service_tier) if call.model else None
        if not call.price or call.price.stand_in:
            problem = f"No price is known for {call.model}" if call.model else "The log names no model"
            if not call.price and (always or call.saved):
                call.model = _DEFAULT_MODEL
                call.price = find_price(call.model, at_seconds, call.service_tier)
            way = f"priced as {call.price.stand_in or call.model}" if call.price else "left out of the costs"
            if call.counted:
                missing[f"{problem}: {way}"] += 1
        call.cost_nanos = call.cost_of(call.usage)
    for note, count in missing.items():
        calls = "1 call" if count == 1 else f"{count:,} calls"
        result.notes.append(f"{note} ({calls}). Set a price under [models], or use --model.")
    for conversation, its_model in {call.saved: call.model for call in result.saved_calls}.items():
        if conversation and saved.send_to(conversation, its_model):
            result.notes.append(
                f"{conversation.name}: its images and files were left out, as the model has another format"
            )


def read_histories(stretch: Stretch, deadline: float) -> dict[LoggedCall, MessageChain] | None:
    """The second reading: the histories of those of a stretch's calls that have one, in order.

    None if that takes until the deadline, which is on the monotonic clock.
    """
    histories = {}
    for file in dict.fromkeys(call.file for call in stretch.calls):
        missing = {call.id: call for call in stretch.calls if call.file is file}
        sessions = {call.session for call in missing.values()}
        for again in file.read(Wanted(stretch.calls[0].at_seconds, sessions)):
            if time.monotonic() > deadline:
                return None
            if isinstance(again, LoggedCall) and (call := missing.pop(again.id, None)):
                if again.history and again.history.before:
                    histories[call] = again.history
                if not missing:
                    break
    return {call: histories[call] for call in stretch.calls if call in histories}
