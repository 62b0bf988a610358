"""Put the service in place and take it away, touching no file but Pleat's own."""

import contextlib
import http.client
import os
import time
from collections.abc import Iterator, Mapping
from urllib.parse import urlsplit

from proxy.errors import UserError
from proxy.server.access import check_keys_are_guarded
from proxy.server.runtime.sockets import listen, origin_at
from proxy.service.job import ServeJob
from proxy.service.manager import MARK, ServiceManager
from proxy.settings.env_file import read_env_file, with_variables
from proxy.textfile import read_text, write_privately
from proxy.upstream.routing import Router

_START_SECONDS = 45
_LOOK_EVERY_SECONDS = 0.2


def install(manager: ServiceManager, job: ServeJob, *, save_secrets: bool) -> str:
    """Write the file, start the service, and return its origin once it answers. Raises UserError.

    All that can be checked beforehand is, so that a refusal changes nothing.
    """
    with _file_errors():
        text, replaces = manager.render(job), _has_own_file(manager)
        manager.check()
        saving = job.secrets if save_secrets else {}
        _check_keys(job, saving)
        if not (replaces and manager.is_running()):
            listen(job.settings)[0].close()
        if saving:
            before = read_text(job.env_file) if job.env_file.exists() else ""
            write_privately(job.env_file.resolve(), os.fsencode(with_variables(before, saving)))
        write_privately(manager.path, text.encode())
        manager.start()
    origin = origin_at(job.settings.host, job.settings.port)
    if not _comes_up(origin):
        raise UserError(
            f"The service is installed, but does not answer at {origin}. For why: {manager.hints['Logs']}\n"
            "It keeps trying until you run `pleat service remove`."
        )
    return origin


def remove(manager: ServiceManager) -> bool:
    """Stop and remove the service. Says whether there was one. Raises UserError."""
    with _file_errors():
        if not _has_own_file(manager):
            return False
        try:
            manager.check()
        except UserError as fault:
            raise UserError(f"{fault}\nIf the service is not running, just delete {manager.path}.") from None
        manager.remove()
    return True


def what_is_lacking(job: ServeJob) -> str:
    """How the variables in `job.lacking` can reach the service."""
    can_save = set(job.lacking) <= set(job.secrets)
    return (
        f"The service needs {', '.join(job.lacking)}, and its own file holds no secret. "
        f"Add NAME=value for each to {job.env_file}, readable by you alone. Or "
        f"{'' if can_save else 'export them, and '}have `pleat service install --save-secrets` do that."
    )


def _check_keys(job: ServeJob, saving: Mapping[str, str]) -> None:
    if not set(job.lacking) <= set(saving):
        raise UserError(what_is_lacking(job))
    saved = read_env_file(job.env_file) if job.env_file.exists() else {}
    check_keys_are_guarded(job.settings, Router(job.settings, {**saved, **saving}))


def _has_own_file(manager: ServiceManager) -> bool:
    """Raises UserError if something else is in its place."""
    path = manager.path
    if not os.path.lexists(path):
        return False
    if path.is_symlink() or not path.is_file() or MARK.encode() not in path.read_bytes():
        raise UserError(f"{path} was not written by `pleat service`, so it stays; move it away first.")
    return True


@contextlib.contextmanager
def _file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as fault:
        raise UserError(f"Cannot use {fault.filename}: {fault.strerror}; check that it is yours.") from None


def _comes_up(origin: str) -> bool:
    deadline = time.monotonic() + _START_SECONDS
    while time.monotonic() < deadline:
        connection = http.client.HTTPConnection(urlsplit(origin).netloc, timeout=_START_SECONDS)
        with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
            connection.request("GET", "/healthz")
            if connection.getresponse().status == http.client.OK:
                return True
        time.sleep(_LOOK_EVERY_SECONDS)
    return False
