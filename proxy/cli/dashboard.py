"""`pleat dashboard`"""

import sys

import click

from proxy.cli.options import with_settings
from proxy.server.signing_in import find_dashboard, open_in_browser
from proxy.settings import Settings


@click.command("dashboard")
@click.option("--print", "prints", is_flag=True, help="Print the address, and open no browser.")
@with_settings("data_dir")
def command(settings: Settings, prints: bool) -> None:
    """Open the running server's dashboard in a browser, which then stays signed in.

    Without a browser or a terminal it prints the address. That holds the token, so keep it to yourself.
    """
    address = find_dashboard(settings)
    if not prints and sys.stdout.isatty() and open_in_browser(address, settings.data_dir):
        click.echo(f"Opened {address.partition('#')[0]}. If it does not show, run this again with --print.")
    else:
        click.echo(address)
