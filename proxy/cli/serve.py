"""`pleat serve`"""

import os
from pathlib import Path

import click

from proxy.cli.options import SERVER, name_unread_file, setting_flags
from proxy.locations import ConfigNames
from proxy.server.runtime.process import serve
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
    serve(load_settings(config, flags), lambda: load_again(config, flags))
