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

from proxy.logs import configure_logging
from proxy.server.runtime.greeting import greeting
from proxy.server.runtime.reloading import Reloader
from proxy.server.runtime.sockets import origin_of
from proxy.server.runtime.workers import Supervisor, Workers
from proxy.settings import Settings

if TYPE_CHECKING:
    from proxy.server.services import Services

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# A thread that counts or digests must hand the interpreter back to the event loop quickly.
_SWITCH_SECONDS = 0.0001
_M_ARENA_MAX = -8


def serve(reloader: Reloader, sockets: list[socket.socket]) -> None:
    """Serve with a process for each socket, until a signal says to stop."""
    if len(sockets) == 1:
        _run(reloader.settings, sockets[0], True, reloader)
        return
    with tempfile.TemporaryDirectory(prefix="pleat-metrics-") as folder:
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder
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
