"""Find the dashboard of a running server, and hand a browser its token."""

import contextlib
import html
import http.client
import os
import sys
import webbrowser
from pathlib import Path

from proxy.dashboard import WITHHELD_HEADER
from proxy.errors import UserError
from proxy.hashing import encoded
from proxy.server.admin import sign_in_address, token_of
from proxy.server.sockets import announced_origins
from proxy.settings import Settings
from proxy.textfile import write_privately

_REDIRECT_FILE = "sign-in.html"
_WAIT_SECONDS = 10


def find_dashboard(settings: Settings) -> str:
    """The sign-in address of the data folder's oldest server that takes the token. Raises UserError."""
    problems = []
    for origin in announced_origins(settings.data_dir):
        token = token_of(settings)
        if not (problem := _problem_with(origin, token)):
            return sign_in_address(origin, token)
        problems.append(problem)
    raise UserError(
        "\n".join(problems)
        or f"No Pleat is running on {settings.data_dir}; start `pleat serve`, "
        "or give this command the server's --config or --data-dir."
    )


def open_in_browser(address: str, data_dir: Path) -> bool:
    """Whether a browser was started. It gets a private file, since other users can see its command line."""
    # Without a desktop Python would pick a text browser, which cannot run the page.
    if sys.platform != "darwin" and not any(map(os.environ.get, ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY"))):
        return False
    path = data_dir.absolute() / _REDIRECT_FILE
    page = f'<!doctype html><meta http-equiv="refresh" content="0;url={html.escape(address)}">'
    try:
        write_privately(path, page.encode())
    except OSError:
        return False
    return webbrowser.open(path.as_uri())


def _problem_with(origin: str, token: str) -> str:
    """Why a browser would not be signed in there. Empty if it would."""
    connection = http.client.HTTPConnection(origin.removeprefix("http://"), timeout=_WAIT_SECONDS)
    try:
        with contextlib.closing(connection):
            connection.request(
                "GET", "/pleat/api/stops", headers={"Authorization": b"Bearer " + encoded(token)}
            )
            reply = connection.getresponse()
    except (OSError, ValueError, http.client.HTTPException):
        return f"The server at {origin} does not answer; see its log."
    if reply.status == 403:
        return f"{origin} listens beyond loopback, so its dashboard is off until admin_token is set."
    if reply.status == 401 or reply.getheader(WITHHELD_HEADER):
        return (
            f"The server at {origin} has another token; give this command the same --config and "
            f"PLEAT_ADMIN_TOKEN as the server, or enter the token at {origin}/pleat/."
        )
    return ""
