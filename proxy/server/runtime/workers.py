"""Several processes on one port: a supervisor that keeps them alive, and hands them newer settings."""

import contextlib
import multiprocessing
import signal
import socket
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from proxy.errors import UserError
from proxy.server.runtime.reloading import Reloader
from proxy.settings import Settings

_REFUSED_TO_START = 3
_APPLY_SECONDS = 20
_RESTART_PAUSE_SECONDS = 0.5


@dataclass(frozen=True)
class Supervisor:
    """A worker's view of the process that started it."""

    sentinel: int
    """A descriptor that becomes readable when it dies."""
    pipe: Connection
    """Brings a number and settings. The worker sends the number back once they are in force."""


Run = Callable[[Settings, socket.socket, bool, Supervisor], None]
"""Serves one socket until it is told to stop. The flag says whether to print the greeting."""


@dataclass(frozen=True)
class _Worker:
    process: BaseProcess
    pipe: Connection


class Workers:
    """Keeps a worker on each socket. One that dies is replaced, and the next gets its waiting connections."""

    def __init__(self, reloader: Reloader, sockets: list[socket.socket], run: Run) -> None:
        self._reloader, self._sockets, self._run = reloader, sockets, run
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
            self._run(
                self._reloader.settings, self._sockets[number], greets, Supervisor(parent.sentinel, pipe)
            )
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
