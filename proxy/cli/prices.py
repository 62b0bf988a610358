"""`pleat prices`"""

import click

from proxy.cli import output
from proxy.cli.options import with_settings
from proxy.errors import UserError
from proxy.logs import log_errors_only
from proxy.settings import Settings
from proxy.upstream import price_list

_RESTART = "Running servers take it up at their next start."


@click.command("prices")
@with_settings("data_dir")
@click.option("--refresh", is_flag=True, help="Fetch genai-prices' current list, and keep it.")
@click.option("--from", "source", metavar="URL|FILE", help="Refresh from here instead.")
@click.option("--reset", is_flag=True, help="Go back to the built-in list.")
def command(settings: Settings, refresh: bool, source: str | None, reset: bool) -> None:
    """Say which price list is in use, refresh it, or reset it.

    Prices and windows come from the list built into genai-prices. Pleat fetches a newer one only when you
    ask, and keeps it as prices.json in the data folder. That file wins until --reset, also after an upgrade.
    A list that cannot be read changes nothing.

    Running servers take it up at their next start. Calls that are already booked keep their cost, and your
    own prices under [models] always win. `pleat check MODEL` shows one model's prices.
    """
    refreshes = refresh or source is not None
    if reset and refreshes:
        raise UserError("--reset undoes a refresh; use one or the other.")
    log_errors_only(settings)
    if refreshes:
        models = price_list.refresh(settings, source)
        click.echo(f"Kept a price list of {output.count(models, 'model')} in {settings.data_dir}. {_RESTART}")
    elif reset and price_list.reset(settings):
        click.echo(f"The built-in price list is back. {_RESTART}")
    else:
        click.echo(price_list.describe(settings))
