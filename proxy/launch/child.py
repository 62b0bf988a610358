"""Run a command as if nothing stood between it and the shell.

It stays in Pleat's process group, so the terminal, job control and pipes work as they always do.
"""

import os
import resource
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

_FROM_KEYS = {signal.SIGINT, signal.SIGQUIT}
_PASSED_ON = _FROM_KEYS | {signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
_AWAITED = _PASSED_ON | {signal.SIGCHLD}
_ENDING = _FROM_KEYS | {signal.SIGTERM, signal.SIGHUP}
_KILLED_BY = 128


@contextmanager
def signals_held() -> Iterator[None]:
    """Keep signals for `run_to_end`. Enter before any thread starts, since threads inherit the mask."""
    # Without a handler, some systems discard SIGCHLD even while it is blocked.
    handler = signal.signal(signal.SIGCHLD, lambda *_: None)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    try:
        yield
    finally:
        while signal.sigpending() & _AWAITED:
            signal.sigwait(_AWAITED)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        signal.signal(signal.SIGCHLD, handler)


def take_ending_signal() -> bool:
    """Whether a signal to end is being held. Each one counts once."""
    return bool(signal.sigpending() & _ENDING and signal.sigwait(_ENDING))


def run_to_end(command: Sequence[str], environment: Mapping[str, str], open_files: tuple[int, int]) -> int:
    """Run the command with these limits of open files, and return its exit status as a shell gives it.

    Blocks. Raises OSError if the command cannot be started.
    """
    if early := signal.sigpending() & _PASSED_ON:
        return _KILLED_BY + int(min(early))
    pid = _spawn(command, environment, open_files)
    while True:
        number, typed = _next_signal()
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            code = os.waitstatus_to_exitcode(status)
            return code if code >= 0 else _KILLED_BY - code
        # The terminal has sent Ctrl-C to the whole group, and many agents quit at a second one.
        if number in _PASSED_ON and not typed:
            os.kill(pid, number)


def _spawn(command: Sequence[str], environment: Mapping[str, str], open_files: tuple[int, int]) -> int:
    # Python ignores these two, and a child would inherit that.
    restored = (signal.SIGPIPE, signal.SIGXFSZ)
    # posix_spawn cannot set a limit, so Pleat takes on the child's for this moment.
    own = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, open_files)
    try:
        return os.posix_spawnp(command[0], list(command), environment, setsigmask=(), setsigdef=restored)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, own)


def _next_signal() -> tuple[int, bool]:
    """A signal, and whether a key on the terminal sent it."""
    if sys.platform == "linux":
        info = signal.sigwaitinfo(_AWAITED)
        return info.si_signo, info.si_signo in _FROM_KEYS and info.si_code > 0
    number = signal.sigwait(_AWAITED)
    return number, number in _FROM_KEYS and _in_foreground()


def _in_foreground() -> bool:
    return any(os.isatty(descriptor) and os.tcgetpgrp(descriptor) == os.getpgrp() for descriptor in (0, 1, 2))
