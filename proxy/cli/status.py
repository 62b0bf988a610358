"""`pleat status`"""

import time

import click

from proxy import jsonio
from proxy.cli.options import STORE, setting_flags
from proxy.connecting.records import connected
from proxy.locations import ConfigNames
from proxy.reports import status_file
from proxy.server.sockets import announced_origins
from proxy.settings import Settings, load_settings


@click.command("status")
@setting_flags(*STORE, notice=False)  # a shell prompt runs this in every folder
@click.option("--json", "as_json", is_flag=True, help="Write JSON in place of the line.")
def command(config: ConfigNames, data_dir: str | None, database: str | None, as_json: bool) -> None:
    """Print today's spend and savings, the nearest limit, the server and the connected agents.

    It is one line, and quick enough for a shell prompt or an agent's status line.
    """
    settings = load_settings(config, {"data_dir": data_dir, "database": database})
    now_ms = time.time_ns() // 10**6
    output = status_file.load(settings, now_ms) or _from_ledger(settings, now_ms)
    origins, agents = announced_origins(settings.data_dir, only_lasting=True), connected()
    if as_json:
        here = jsonio.dumps({"servers": origins, "connected": agents}).decode()
        click.echo(f"{output.json[:-1]},{here[1:]}")
        return
    server = f"serving on {origins[0].removeprefix('http://')}" if origins else "no server"
    agents = agents if origins else [f"{agent} (its calls fail)" for agent in agents]
    click.echo(" | ".join([output.line, server, *[f"connected: {', '.join(agents)}"] * bool(agents)]))


def _from_ledger(settings: Settings, now_ms: int) -> status_file.StatusOutput:
    # These take longer to load than all the rest.
    from proxy.ledger.write_queue import open_ledger
    from proxy.reports.status import status_output

    with open_ledger(settings) as store:
        return status_output(store, settings.budgets, now_ms)
