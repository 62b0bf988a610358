"""Run the proxy as a process, or as several on one port, until it is told to stop.

Only the main process reads the settings again, so every worker gets the same ones. With workers it serves no
call itself: it keeps them alive, and hands them the settings through pipes.
"""

import asyncio
import contextlib
import ctypes
import gc
import multiprocessing
import os
import resource
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING, Any

import structlog

from proxy.errors import UserError
from proxy.faults import whereabouts
from proxy.logs import configure_logging
from proxy.server.access import check_keys_are_guarded
from proxy.server.admin import sign_in_address, token_of
from proxy.server.sockets import (
    ReloadRequests,
    ReloadResult,
    answer_reload,
    check_upstreams_are_elsewhere,
    origin_at,
    origin_of,
)
from proxy.settings import Settings
from proxy.settings.load import changes
from proxy.upstream.routing import DEFAULT, Router, base_urls, is_loopback

if TYPE_CHECKING:
    from proxy.server.services import Services

log = structlog.get_logger()

Apply = Callable[[Settings], str]
"""Hands settings to whatever serves the calls. Returns what went wrong, if anything did."""

_REFUSED_TO_START = 3
_APPLY_SECONDS = 20
_RESTART_PAUSE_SECONDS = 0.5
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# A thread that counts or digests must hand the interpreter back to the event loop quickly.
_SWITCH_SECONDS = 0.0001
_M_ARENA_MAX = -8


@dataclass
class Reloader:
    """The owner of the settings in force, which replaces them on request."""

    settings: Settings
    load: Callable[[], tuple[Settings, dict[str, str]]]
    address: tuple[str, int]
    requests: ReloadRequests

    def reload(self, apply: Apply) -> None:
        """Read, check and apply the settings, and tell the log and whoever asked. This blocks."""
        _start_log(self.settings)
        # A request that comes from now on may follow a later edit, so it gets a reload of its own.
        connections, origin = self.requests.take(), origin_at(*self.address)
        try:
            wanted, overridden = self.load()
            settings, applied, need_restart = changes(self.settings, wanted)
            check_keys_are_guarded(settings, Router(settings, os.environ))
            check_upstreams_are_elsewhere(settings, self.address)
            self.settings = settings
            result = ReloadResult(origin, applied, need_restart, apply(settings), overridden)
        except UserError as fault:
            result = ReloadResult(origin, error=f"Nothing was changed. {fault}")
        except Exception as fault:
            log.error("reloading failed", **whereabouts(fault))
            result = ReloadResult(origin, error="Pleat failed to reload; see its log.")
        if result.error:
            log.error("the settings were not reloaded", cause=result.error)
        else:
            log.info("the settings were reloaded", applied=result.applied, overridden=result.overridden)
        if result.need_restart:
            log.warning("some changed settings need a restart", settings=result.need_restart)
        answer_reload(connections, result)


@dataclass(frozen=True)
class Supervisor:
    """A worker's view of the process that started it."""

    sentinel: int
    """A descriptor that becomes readable when it dies."""
    pipe: Connection
    """Brings a number and settings. The worker sends the number back once they are in force."""


@dataclass(frozen=True)
class _Worker:
    process: BaseProcess
    pipe: Connection


class Workers:
    """Keeps a worker on each socket. One that dies is replaced, and the next gets its waiting connections."""

    def __init__(self, reloader: Reloader, sockets: list[socket.socket]) -> None:
        self._reloader, self._sockets = reloader, sockets
        self._workers: list[_Worker] = []
        self._reloads = 0

    def supervise(self) -> None:
        self._workers = [self._start(number, True) for number in range(len(self._sockets))]
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            while not any(worker.process.exitcode == _REFUSED_TO_START for worker in self._workers):
                self._replace_dead()
                requests = self._reloader.requests.descriptors
                ready = wait([*requests, *(worker.process.sentinel for worker in self._workers)])
                if set(ready) & set(requests):
                    self._reloader.reload(self._hand_out)
                else:
                    time.sleep(_RESTART_PAUSE_SECONDS)
            sys.exit(1)
        except KeyboardInterrupt:
            pass
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            for sock, worker in zip(self._sockets, self._workers, strict=True):
                sock.close()
                worker.process.terminate()
            self._join()

    def _replace_dead(self) -> None:
        for number, worker in enumerate(self._workers):
            if worker.process.exitcode not in (None, _REFUSED_TO_START):
                _start_log(self._reloader.settings)
                log.error(
                    "a worker has died, and is replaced",
                    pid=worker.process.pid,
                    status=worker.process.exitcode,
                )
                worker.pipe.close()
                self._workers[number] = self._start(number, False)

    def _start(self, number: int, first_start: bool) -> _Worker:
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe()
        process = context.Process(target=self._work, args=(number, first_start, theirs))
        process.start()
        theirs.close()
        return _Worker(process, ours)

    def _work(self, number: int, first_start: bool, pipe: Connection) -> None:
        """The main function of a worker process."""
        for passed_on in (signal.SIGINT, signal.SIGHUP):
            signal.signal(passed_on, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for other in self._sockets[:number] + self._sockets[number + 1 :]:
            other.close()
        parent = multiprocessing.parent_process()
        assert parent
        try:
            greets = first_start and not number
            _run(self._reloader.settings, self._sockets[number], greets, Supervisor(parent.sentinel, pipe))
        except UserError as fault:
            print(f"Error: {fault}", file=sys.stderr)
            sys.exit(_REFUSED_TO_START if first_start else 1)

    def _hand_out(self, settings: Settings) -> str:
        """Send every worker the settings, and wait until each has them. A replacement starts with them."""
        self._reloads += 1
        waiting, deadline = [worker.pipe for worker in self._workers], time.monotonic() + _APPLY_SECONDS
        for pipe in waiting:
            with contextlib.suppress(OSError):
                pipe.send((self._reloads, settings))
        while waiting and wait(waiting, max(0, deadline - time.monotonic())):
            waiting = [pipe for pipe in waiting if not self._is_done(pipe)]
        if not waiting:
            return ""
        return f"{len(waiting)} of the workers did not answer, and will take the new settings when they do."

    def _is_done(self, pipe: Connection) -> bool:
        try:
            return pipe.poll() and pipe.recv() == self._reloads
        except (EOFError, OSError):  # it has died
            return True

    def _join(self) -> None:
        try:
            for worker in self._workers:
                worker.process.join()
        except KeyboardInterrupt:  # a second Ctrl-C. The journal already has every finished call.
            for worker in self._workers:
                worker.process.kill()
            sys.exit(130)


def _start_log(settings: Settings) -> None:
    if not structlog.is_configured():  # a supervisor has had nothing to say so far
        configure_logging(settings)


def serve(reloader: Reloader, sockets: list[socket.socket]) -> None:
    """Serve with a process for each socket, until a signal says to stop."""
    if len(sockets) == 1:
        _run(reloader.settings, sockets[0], True, reloader)
        return
    with tempfile.TemporaryDirectory(prefix="pleat-metrics-") as folder:
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder
        Workers(reloader, sockets).supervise()


def loop_factory() -> Callable[[], asyncio.AbstractEventLoop] | None:
    """uvloop's event loop, where it is installed."""
    try:
        import uvloop
    except ImportError:
        return None
    return uvloop.new_event_loop


def set_up_process() -> tuple[int, int]:
    """Fit this process to serve calls, once its imports are done. Returns its former limits of open files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # every stream takes two descriptors
        most = 10_240 if hard == resource.RLIM_INFINITY else min(hard, 2**20)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))
    gc.freeze()
    gc.enable()
    gc.set_threshold(5000)
    sys.setswitchinterval(_SWITCH_SECONDS)
    with contextlib.suppress(AttributeError, OSError):
        # glibc gives each thread a heap of its own, and each would keep the peak of a compaction for good.
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
    return soft, hard


def run_loop(main: Coroutine[Any, Any, None]) -> None:
    """Run a server's main coroutine on the fastest event loop that is installed."""
    with asyncio.Runner(loop_factory=loop_factory()) as runner:
        runner.run(main)


def _run(settings: Settings, sock: socket.socket, greets: bool, source: Reloader | Supervisor) -> None:
    """Serve one socket in this process. Newer settings come from `source`."""
    gc.disable()  # imports make many objects and little garbage
    from proxy.server.app import serving_on  # prometheus_client reads its folder as it is imported

    set_up_process()
    finish_log = configure_logging(settings)

    async def until_stopped() -> None:
        stop, loop = asyncio.Event(), asyncio.get_running_loop()

        def on_signal(number: int) -> None:
            if stop.is_set() and number == signal.SIGINT:
                os._exit(130)  # a second Ctrl-C. The journal already has every finished call.
            stop.set()

        def on_orphaned(sentinel: int) -> None:
            loop.remove_reader(sentinel)
            stop.set()

        for number in _STOP_SIGNALS if isinstance(source, Reloader) else (signal.SIGTERM,):
            loop.add_signal_handler(number, on_signal, number)
        if isinstance(source, Supervisor):
            loop.add_reader(source.sentinel, on_orphaned, source.sentinel)
        async with serving_on(sock, settings) as services:
            reloading = asyncio.create_task(
                _keep_reloading(source, services)
                if isinstance(source, Reloader)
                else _keep_following(source, services)
            )
            if greets:
                print(greeting(settings, origin_of(sock), on_terminal=sys.stdout.isatty()), flush=True)
            await stop.wait()
            reloading.cancel()

    try:
        run_loop(until_stopped())
    finally:
        finish_log()


async def _keep_reloading(reloader: Reloader, services: "Services") -> None:
    """Reload on request, where one process is the whole server."""
    loop = asyncio.get_running_loop()

    def apply(settings: Settings) -> str:
        asyncio.run_coroutine_threadsafe(services.reconfigure(settings), loop).result()
        return ""

    while True:
        await _until_readable(*reloader.requests.descriptors)
        await asyncio.to_thread(reloader.reload, apply)


async def _keep_following(supervisor: Supervisor, services: "Services") -> None:
    """Apply the settings that the supervisor sends."""
    pipe = supervisor.pipe
    with contextlib.suppress(EOFError, OSError):  # it has died, and this worker is about to stop
        while True:
            await _until_readable(pipe.fileno())
            os.set_blocking(pipe.fileno(), True)  # uvloop has unset it, and a message can come in parts
            number, settings = pipe.recv()
            await services.reconfigure(settings)
            pipe.send(number)


async def _until_readable(*descriptors: int) -> None:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    with contextlib.ExitStack() as stack:
        for descriptor in descriptors:
            loop.add_reader(descriptor, readable.set)
            stack.callback(loop.remove_reader, descriptor)
        await readable.wait()


def greeting(settings: Settings, origin: str, *, on_terminal: bool = False) -> str:
    """Where calls go, and how to point an agent and a browser at the server."""
    return (
        f"Pleat is forwarding to {base_urls(settings)[DEFAULT].partition('?')[0]}"
        f"{', in shadow mode' if settings.shadow else ''}. Point your agent at it:\n\n"
        f"    export OPENAI_BASE_URL={origin}/v1\n"
        f"    export ANTHROPIC_BASE_URL={origin}\n\n" + _dashboard(settings, origin, on_terminal)
    )


def _dashboard(settings: Settings, origin: str, on_terminal: bool) -> str:
    is_local = is_loopback(settings.host)
    if not is_local and not settings.admin_token:
        return "The dashboard and metrics are off until admin_token is set."
    # Other output may be a log. So may the terminal of a container, which listens beyond loopback.
    if not (on_terminal and is_local):
        return f"Dashboard: {origin}/pleat/ (to sign in, run `pleat dashboard`)"
    try:
        return f"Dashboard: {sign_in_address(origin, token_of(settings))}"
    except UserError as fault:
        return f"Dashboard: {origin}/pleat/ (figures only). {fault}"
