"""`pleat status`"""

import time

import click

from proxy.cli.options import STORE, setting_flags
from proxy.locations import ConfigNames, StoreLocation, find_store
from proxy.reports import status_file


@click.command("status")
@setting_flags(*STORE, notice=False)  # a shell prompt runs this in every folder
@click.option("--json", "as_json", is_flag=True, help="Write JSON in place of the line.")
def command(config: ConfigNames, data_dir: str | None, database: str | None, as_json: bool) -> None:
    """Print today's spend, savings and nearest limit in one line.

    It is quick enough for a shell prompt or an agent's status line.
    """
    location, now_ms = find_store(config, data_dir, database), time.time_ns() // 10**6
    status = status_file.saved(location, now_ms) or status_file.before_any_ledger(location)
    status = status or _from_ledger(location, now_ms)
    if as_json:
        from proxy.jsonio import dumps_decimals
        from proxy.spend.money import plain_number

        public = {name: value for name, value in status.items() if name not in status_file.VALIDITY}
        click.echo(dumps_decimals(public, plain_number, indent=False))
    else:
        click.echo(status_file.line(status, now_ms))


def _from_ledger(location: StoreLocation, now_ms: int) -> status_file.Status:
    """The slow way, which leaves its result for the next time."""
    from proxy.reports.status import status_json
    from proxy.settings import load_settings
    from proxy.spend.ledger import open_ledger

    settings = load_settings(location.files, {"data_dir": location.data_dir, "database": location.database})
    with open_ledger(settings) as store:
        status = status_json(store, settings.budgets, now_ms)
    status_file.save(location, status, status_file.settings_mark(location))
    return status_file.parse(status)
