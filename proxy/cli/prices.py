"""`pleat prices`"""

import click

from proxy.cli import output
from proxy.cli.options import STORE, UPSTREAM, with_settings
from proxy.errors import UserError
from proxy.logs import log_errors_only
from proxy.settings import Settings
from proxy.spend import unpriced
from proxy.spend.ledger import open_ledger
from proxy.spend.money import usd
from proxy.store import Scope
from proxy.upstream import price_list
from proxy.upstream.catalogue import Catalogue
from proxy.upstream.prices import Prices

_RELOAD = "Running servers take it up at `pleat reload`, or at their next start."


@click.command("prices")
@with_settings(*STORE, *UPSTREAM)
@click.option("--refresh", is_flag=True, help="Fetch genai-prices' current list, and keep it.")
@click.option("--from", "source", metavar="URL|FILE", help="Refresh from here instead.")
@click.option("--reset", is_flag=True, help="Go back to the built-in list.")
@click.option("--reprice", is_flag=True, help="Price the ledger's rows that lacked a price.")
def command(settings: Settings, refresh: bool, source: str | None, reset: bool, reprice: bool) -> None:
    """Say which price list is in use, refresh or reset it, or price rows that had no price.

    Prices and windows come from the list built into genai-prices. Pleat fetches a newer one only when you
    ask, and keeps it as prices.json in the data folder. That file wins until --reset, also after an upgrade.
    A list that cannot be read changes nothing.

    Running servers take it up at `pleat reload`. Your own prices under [models] always win.
    `pleat check MODEL` shows one model's prices.

    A row that has a cost keeps it. --reprice gives one to those that have none, from the list or from your
    settings. Give it the same settings as the server, since a price can depend on the upstream.
    """
    refreshes = refresh or source is not None
    if reset and refreshes:
        raise UserError("--reset undoes a refresh; use one or the other.")
    log_errors_only(settings)
    if refreshes:
        models = price_list.refresh(settings, source)
        click.echo(f"Kept a price list of {output.count(models, 'model')} in {settings.data_dir}. {_RELOAD}")
    elif reset and price_list.reset(settings):
        click.echo(f"The built-in price list is back. {_RELOAD}")
    elif not reprice:
        click.echo(price_list.describe(settings))
    if reprice:
        _reprice(settings)


def _reprice(settings: Settings) -> None:
    with open_ledger(settings) as store:
        output.warn_if_missing(store)
        done = unpriced.reprice(store, Prices(settings, Catalogue(settings.data_dir)))
        click.echo(f"Priced {output.count(done.rows, 'row')}, at {output.dollars(usd(done.cost_nanos))}.")
        with store.read() as reader:
            for model, stand_in in reader.unpriced_models(Scope()).items():
                click.echo(output.one_line(unpriced.no_price_notice(model, stand_in)))
