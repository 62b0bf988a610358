"""Start a proxy, run the command behind it, and find what the run cost."""

import asyncio
import os
import secrets
import sys
import tempfile
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO
from urllib.parse import quote, urlsplit

import aiohttp

from proxy.compactor import Engine
from proxy.errors import UserError
from proxy.jsonio import JsonObject, as_object
from proxy.launch import child
from proxy.launch.plan import Launch, prepare_launch
from proxy.logs import configure_logging
from proxy.reports.figures import fields_of
from proxy.reports.periods import now_ms
from proxy.reports.totals import notices
from proxy.server.app import serving_on
from proxy.server.runtime.process import run_loop, set_up_process
from proxy.server.runtime.sockets import listen, origin_of
from proxy.settings import Settings
from proxy.spend.labels import label
from proxy.spend.ledger import open_ledger
from proxy.store import Scope

_LOG_FILE = "run.log"
_LOG_BYTES = 10 * 2**20
_PROBE_SECONDS = 2
_SILENT_SECONDS = 0.5
_LOOK_EVERY_SECONDS = 0.05
_NOT_FOUND, _NOT_EXECUTABLE = 127, 126


@dataclass
class RunResult:
    """How a run ended, and where its rows and its log are."""

    tag: str
    started_ms: int
    log_path: Path
    hint: str
    """What to tell the user if no call came through."""
    status: int = 0
    start_failure: str = ""
    other_pleats: Sequence[str] = ()
    """The origins of those that the command's base URLs already led to."""


def run(words: Sequence[str], given: Settings, flagged: Collection[str], tag: str | None = None) -> RunResult:
    """Run the command to its end. Without a tag, its calls get one that is new. Raises UserError."""
    if tag is None:
        tag = time.strftime("run-%m%d-%H%M-") + secrets.token_hex(3)
    elif not tag.strip(". ") or label(tag) != tag:
        raise UserError("A tag has 1 to 128 printable characters, and more than dots; choose another --tag.")
    plan = prepare_launch(words, dict(os.environ), flagged, Path.cwd(), on_terminal=os.isatty(1))
    finished = RunResult(tag, now_ms(), given.data_dir / _LOG_FILE, plan.hint)
    with child.signals_held(), tempfile.TemporaryDirectory(prefix="pleat-run-") as scratch:
        # The log stays open until the process ends, since reading the ledger may still write to it.
        configure_logging(given, _open_log(finished.log_path))
        open_files = set_up_process()
        with suppress(asyncio.CancelledError):  # by a signal, after the command has ended
            run_loop(_supervise(plan, given, finished, Path(scratch), open_files))
    return finished


def run_totals(settings: Settings, finished: RunResult) -> JsonObject:
    """The totals, `unpriced_models` and `notices` of the calls that have had the run's tag since it began."""
    scope = Scope(finished.started_ms, tag=finished.tag)
    with open_ledger(settings) as store, store.read() as reader:
        return fields_of(reader.totals(scope)) | {
            "unpriced_models": reader.unpriced_models(scope),
            "notices": notices(reader, scope),
        }


async def _supervise(
    plan: Launch, given: Settings, finished: RunResult, scratch: Path, open_files: tuple[int, int]
) -> None:
    chained = await _leading_to_pleat(plan.earlier_urls)
    finished.other_pleats = sorted(set(chained.values()))
    with ExitStack() as afterwards:
        settings = plan.settings(given, chained)
        origin = origin_of(sock := listen(settings)[0])
        async with serving_on(sock, settings) as services:
            words, environment = plan.pointed_at(origin, quote(finished.tag, safe=""), chained, scratch)
            try:
                finished.status = await asyncio.to_thread(child.run_to_end, words, environment, open_files)
            except OSError as fault:
                finished.status = _NOT_FOUND if isinstance(fault, FileNotFoundError) else _NOT_EXECUTABLE
                finished.start_failure = f"Cannot run {words[0]}: {fault.strerror}; check its name and PATH."
            afterwards.callback(asyncio.create_task(_cancel_on_signals(asyncio.current_task())).cancel)
            await _finish_summaries(services.engine, settings.summary_timeout_seconds)


async def _finish_summaries(engine: Engine, seconds: float) -> None:
    """Wait for a summary that is already paid for, since the run that resumes the session can use it."""
    finishing = asyncio.create_task(engine.summaries_done())
    await asyncio.wait([finishing], timeout=_SILENT_SECONDS)
    if not finishing.done():
        with suppress(OSError):  # the terminal may have closed
            print("pleat: finishing a summary for this session's next run; Ctrl-C skips it.", file=sys.stderr)
        await asyncio.wait([finishing], timeout=seconds or None)


async def _cancel_on_signals(task: asyncio.Task[None] | None) -> None:
    """End whatever the proxy waits for on its way out. Signals are held, so no handler would see one."""
    while task:
        await asyncio.sleep(_LOOK_EVERY_SECONDS)
        if child.take_ending_signal():
            task.cancel()


async def _leading_to_pleat(urls: Mapping[str, str]) -> dict[str, str]:
    """The origins of those URLs that already lead to a Pleat.

    Two Pleats in a row would compact twice, and book each call twice where they share a ledger.
    """
    origins = {name: urlsplit(url)._replace(path="", query="").geturl() for name, url in urls.items()}
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=_PROBE_SECONDS)) as session:
        found = await asyncio.gather(*(_is_pleat(session, origin) for origin in origins.values()))
    return {name: origin for (name, origin), pleat in zip(origins.items(), found, strict=True) if pleat}


async def _is_pleat(session: aiohttp.ClientSession, origin: str) -> bool:
    try:
        async with session.get(f"{origin}/healthz", allow_redirects=False) as reply:
            return as_object(await reply.json()).get("service") == "pleat"
    except (aiohttp.ClientError, TimeoutError, ValueError):
        return False


def _open_log(path: Path) -> TextIO:
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        if path.exists() and path.stat().st_size > _LOG_BYTES:
            path.replace(path.with_suffix(".log.1"))
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    except OSError as fault:
        raise UserError(f"Cannot write {path}: {fault.strerror}; choose another --data-dir.") from None
    return os.fdopen(descriptor, "a", buffering=1, encoding="utf-8", errors="backslashreplace")
