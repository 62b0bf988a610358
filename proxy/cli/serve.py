"""`pleat serve`"""

import click

from proxy.cli.options import COMPACTION, STORE, UPSTREAM, with_settings
from proxy.server.runtime.process import serve
from proxy.settings import Settings


@click.command("serve")
@with_settings("host", "port", "workers", *STORE, *UPSTREAM, *COMPACTION)
def command(settings: Settings) -> None:
    """Run the proxy."""
    serve(settings)
