"""`pleat serve`"""

import contextlib
import os
from pathlib import Path

import click

from proxy.cli.options import SERVER, name_unread_file, setting_flags
from proxy.locations import ConfigNames
from proxy.server.runtime.sockets import ReloadRequests, listen
from proxy.settings import load_again, load_settings
from proxy.settings.env_file import read_env_file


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
        from proxy.server.runtime.process import serve
        from proxy.server.runtime.reloading import Reloader

        address = sockets[0].getsockname()[:2]
        serve(Reloader(settings, lambda: load_again(config, flags), address, requests), sockets)
