"""`pleat serve`, and its file of variables: `NAME=value` on each line, literal but for quotes around it."""

import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import Path

import click

from proxy.cli.options import SERVER, name_unread_file, setting_flags
from proxy.errors import UserError
from proxy.locations import ConfigNames
from proxy.server.sockets import ReloadRequests, listen
from proxy.settings import load_again, load_settings
from proxy.textfile import read_text

_ASSIGNMENT = re.compile(r"""\s*(?:export\s+)?(?P<name>\w+)\s*=\s*(['"]?)(?P<value>[^\0]*?)\2\s*""")


def read_env_file(path: Path) -> dict[str, str]:
    """Raises UserError, which never quotes a line: it may hold a key."""
    variables = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if found := _ASSIGNMENT.fullmatch(line):
            variables[found["name"]] = found["value"]
        elif line.strip() and not line.lstrip().startswith("#"):
            raise UserError(f"{path}, line {number}: write NAME=value, or start a comment with #.")
    return variables


def with_variables(text: str, variables: Mapping[str, str]) -> str:
    """A file's text with these values in place of the old ones. Its other lines stay."""
    kept = [
        line
        for line in (text.rstrip("\n").split("\n") if text else [])
        if not ((found := _ASSIGNMENT.fullmatch(line)) and found["name"] in variables)
    ]
    # Only JSON has line breaks, and there they are as good as spaces.
    added = [f"{name}='{' '.join(value.splitlines())}'" for name, value in variables.items()]
    return "\n".join([*kept, *added, ""])


@click.command("serve")
@setting_flags(*SERVER, notice=False)
@click.option(
    "--env-file",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Set the variables in this file first: NAME=value on each line.",
)
def command(config: ConfigNames, env_file: Path | None, **flags: object) -> None:
    """Run the proxy."""
    if env_file:
        os.environ.update(read_env_file(env_file.expanduser()))
    name_unread_file(config)  # only now, since PLEAT_CONFIG may be among those variables
    settings = load_settings(config, flags)
    sockets = listen(settings, settings.workers)
    with contextlib.closing(ReloadRequests(settings.data_dir)) as requests:
        # The server loads only now, so that a client which comes early waits and is not refused.
        from proxy.server.process import Reloader, serve

        address = sockets[0].getsockname()[:2]
        serve(Reloader(settings, lambda: load_again(config, flags), address, requests), sockets)
