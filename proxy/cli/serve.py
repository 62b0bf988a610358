"""`pleat serve`"""

from pathlib import Path

import click

from proxy.cli.options import COMPACTION, STORE, UPSTREAM, setting_flags
from proxy.server.runtime.process import serve
from proxy.settings import load_again, load_settings


@click.command("serve")
@setting_flags("host", "port", "workers", *STORE, *UPSTREAM, *COMPACTION)
def command(config: Path | None, **flags: object) -> None:
    """Run the proxy."""
    serve(load_settings(config, flags), lambda: load_again(config, flags))
