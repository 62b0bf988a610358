"""Run the proxy as a process, or as several, until it is told to stop."""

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
from collections.abc import Callable
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

from proxy.errors import UserError
from proxy.server.runtime.sockets import listen, origin_of
from proxy.settings import Settings

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_REFUSED_TO_START = 3
# A thread that counts or digests must hand the interpreter back to the event loop quickly.
_SWITCH_SECONDS = 0.0001
_M_ARENA_MAX = -8


def serve(settings: Settings) -> None:
    """Listen, and serve with one process or `workers` of them until a signal says to stop."""
    sockets = listen(settings, settings.workers)
    with contextlib.suppress(ValueError, OSError):  # every stream takes two descriptors
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 2**20) if most > 0 else 10_240, most))
    if len(sockets) == 1:
        _run(settings, sockets[0], greets=True)
        return
    with tempfile.TemporaryDirectory(prefix="pleat-metrics-") as folder:
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder  # read when prometheus_client is imported
        _supervise(settings, sockets)


def loop_factory() -> Callable[[], asyncio.AbstractEventLoop] | None:
    """uvloop's event loop, where it is installed."""
    try:
        import uvloop
    except ImportError:
        return None
    return uvloop.new_event_loop


def _run(settings: Settings, sock: socket.socket, *, greets: bool, parent: int | None = None) -> None:
    """Serve one socket in this process. `parent` is a descriptor that becomes readable when that one dies."""
    gc.disable()  # imports make many objects and little garbage
    from proxy.logs import configure_logging
    from proxy.server.app import serving

    gc.freeze()
    gc.enable()
    gc.set_threshold(5000)
    configure_logging(settings)
    sys.setswitchinterval(_SWITCH_SECONDS)
    with contextlib.suppress(AttributeError, OSError):
        # glibc gives each thread a heap of its own, and each would keep the peak of a compaction for good.
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)

    async def until_stopped() -> None:
        stop, loop = asyncio.Event(), asyncio.get_running_loop()

        def on_signal(number: int) -> None:
            if stop.is_set() and number == signal.SIGINT:
                os._exit(130)  # a second Ctrl-C. The journal already has every finished call.
            stop.set()

        def on_orphaned(sentinel: int) -> None:
            loop.remove_reader(sentinel)
            stop.set()

        for number in _STOP_SIGNALS if parent is None else (signal.SIGTERM,):
            loop.add_signal_handler(number, on_signal, number)
        if parent is not None:
            loop.add_reader(parent, on_orphaned, parent)
        async with serving(settings, sock=sock):
            if greets:
                print(_greeting(settings, origin_of(sock)), flush=True)
            await stop.wait()

    with asyncio.Runner(loop_factory=loop_factory()) as runner:
        runner.run(until_stopped())


def _greeting(settings: Settings, origin: str) -> str:
    from proxy.upstream.routing import DEFAULT, base_urls, is_loopback

    shown = is_loopback(settings.host) or settings.admin_token
    return (
        f"Pleat is forwarding to {base_urls(settings)[DEFAULT].partition('?')[0]}"
        f"{', in shadow mode' if settings.shadow else ''}. Point your agent at it:\n\n"
        f"    export OPENAI_BASE_URL={origin}/v1\n"
        f"    export ANTHROPIC_BASE_URL={origin}\n\n"
        + (
            f"Dashboard: {origin}/pleat/"
            if shown
            else "The dashboard and metrics are off until admin_token is set."
        )
    )


def _work(settings: Settings, sockets: list[socket.socket], number: int, first_start: bool) -> None:
    """The main function of a worker process."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the supervisor passes it on
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for other in sockets[:number] + sockets[number + 1 :]:
        other.close()
    parent = multiprocessing.parent_process()
    assert parent
    try:
        _run(settings, sockets[number], greets=first_start and not number, parent=parent.sentinel)
    except UserError as fault:
        print(f"Error: {fault}", file=sys.stderr)
        sys.exit(_REFUSED_TO_START if first_start else 1)


def _supervise(settings: Settings, sockets: list[socket.socket]) -> None:
    """Keep a worker on each socket. One that dies is replaced, and its waiting connections go to the next."""

    def start(number: int, first_start: bool) -> BaseProcess:
        worker = multiprocessing.get_context("fork").Process(
            target=_work, args=(settings, sockets, number, first_start)
        )
        worker.start()
        return worker

    workers = [start(number, True) for number in range(len(sockets))]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        while not any(worker.exitcode == _REFUSED_TO_START for worker in workers):
            workers = [worker if worker.is_alive() else start(at, False) for at, worker in enumerate(workers)]
            wait([worker.sentinel for worker in workers])
            time.sleep(0.5)
        sys.exit(1)
    except KeyboardInterrupt:
        pass
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        for sock, worker in zip(sockets, workers, strict=True):
            sock.close()
            worker.terminate()
        _join(workers)


def _join(workers: list[BaseProcess]) -> None:
    try:
        for worker in workers:
            worker.join()
    except KeyboardInterrupt:  # a second Ctrl-C. The journal already has every finished call.
        for worker in workers:
            worker.kill()
        sys.exit(130)
