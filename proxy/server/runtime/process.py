"""Run the proxy as a process, or as several, until it is told to stop."""

import asyncio
import contextlib
import ctypes
import gc
import os
import resource
import signal
import socket
import sys
import tempfile
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any

from proxy.server.runtime.reloading import LOOK_EVERY_SECONDS, Reloader, import_checks
from proxy.server.runtime.sockets import listen, origin_of
from proxy.server.runtime.workers import Supervisor, Workers
from proxy.settings import Settings

if TYPE_CHECKING:
    from proxy.server.services import Services

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# A thread that counts or digests must hand the interpreter back to the event loop quickly.
_SWITCH_SECONDS = 0.0001
_M_ARENA_MAX = -8


def serve(settings: Settings, load: Callable[[], Settings]) -> None:
    """Serve with one process or `workers` of them until a signal says to stop. A reload calls `load`."""
    sockets = listen(settings, settings.workers)
    with contextlib.closing(Reloader(settings, load, sockets[0])) as reloader:
        if len(sockets) == 1:
            _run(settings, sockets[0], True, reloader)
            return
        with tempfile.TemporaryDirectory(prefix="pleat-metrics-") as folder:
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder  # read when prometheus_client is imported
            import_checks()
            Workers(reloader, sockets, _run).supervise()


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
    from proxy.logs import configure_logging
    from proxy.server.app import serving_on
    from proxy.server.runtime.greeting import greet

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
                greet(settings, origin_of(sock))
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
        if reloader.is_due():
            await asyncio.to_thread(reloader.reload, apply)
        await asyncio.sleep(LOOK_EVERY_SECONDS)


async def _keep_following(supervisor: Supervisor, services: "Services") -> None:
    """Apply the settings that the supervisor sends."""
    loop, pipe, readable = asyncio.get_running_loop(), supervisor.pipe, asyncio.Event()
    with contextlib.suppress(EOFError, OSError):  # it has died, and this worker is about to stop
        while True:
            loop.add_reader(pipe.fileno(), readable.set)
            try:
                await readable.wait()
            finally:
                loop.remove_reader(pipe.fileno())
            readable.clear()
            os.set_blocking(pipe.fileno(), True)  # uvloop has unset it, and a message can come in parts
            number, settings = pipe.recv()
            await services.reconfigure(settings)
            pipe.send(number)
