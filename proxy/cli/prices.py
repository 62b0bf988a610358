"""`pleat prices`: replace the built-in price list with a newer one, on request only."""

import asyncio
import os
from datetime import datetime
from importlib.metadata import version
from pathlib import Path

import click
from yarl import URL

from proxy.cli import output
from proxy.cli.options import STORE, UPSTREAM, with_settings
from proxy.errors import UserError
from proxy.ledger.costs import no_price_notice, reprice
from proxy.ledger.money import dollars, usd
from proxy.ledger.write_queue import open_ledger
from proxy.logs import log_errors_only
from proxy.settings import Settings
from proxy.store import Scope
from proxy.textfile import read_text
from proxy.upstream.catalogue import REFRESHED_FILE, Catalogue
from proxy.upstream.client import TransportError, UpstreamClient
from proxy.upstream.failures import describe_exception
from proxy.upstream.prices import Prices

_PATIENCE_SECONDS = 60
_MOST_BYTES = 2**25
_KEPT = "The prices in use are unchanged."
_RELOAD = "Running servers take it up at `pleat reload`, or at their next start."


def _describe_list(settings: Settings) -> str:
    path, catalogue = settings.data_dir / REFRESHED_FILE, Catalogue(settings.data_dir)
    built_in = f"the list built into genai-prices {version('genai-prices')}"
    if not os.path.lexists(path):
        return f"Prices come from {built_in}; --refresh fetches the current one."
    catalogue.load()
    if catalogue.ignores_refreshed:
        return f"{path} is unreadable, so prices come from {built_in}; use --refresh or --reset."
    return f"Prices come from {path}, refreshed on {datetime.fromtimestamp(path.stat().st_mtime):%Y-%m-%d}."


def _refresh_list(settings: Settings, source: str | None) -> int:
    """`source` is a URL or a file. Returns the number of models. Raises UserError."""
    if source is None:
        from genai_prices.update_prices import DEFAULT_UPDATE_URL

        source = DEFAULT_UPDATE_URL
    if source.lower().startswith(("http://", "https://")):
        url = _url(source)
        shown, payload = _without_secrets(url), asyncio.run(_fetch(settings, url))
    else:
        shown, payload = source, read_text(Path(source).expanduser()).encode()
    try:
        settings.data_dir.mkdir(0o700, parents=True, exist_ok=True)
        return Catalogue(settings.data_dir).replace(payload)
    except ValueError:
        raise UserError(
            f"{shown} is not a price list that this genai-prices can read; "
            f"check the source, or upgrade Pleat. {_KEPT}"
        ) from None
    except OSError as fault:
        raise _unwritable(settings, fault) from None


def _reset_list(settings: Settings) -> bool:
    """Whether there was a refreshed list. Raises UserError."""
    try:
        (settings.data_dir / REFRESHED_FILE).unlink()
    except FileNotFoundError:
        return False
    except OSError as fault:
        raise _unwritable(settings, fault) from None
    return True


async def _fetch(settings: Settings, url: URL) -> bytes:
    client, body = UpstreamClient(settings), bytearray()
    try:
        async with (
            asyncio.timeout(_PATIENCE_SECONDS),
            client.session.get(url, proxy=client.proxy_for(url), headers={"user-agent": "pleat"}) as reply,
        ):
            if reply.status != 200:
                raise UserError(_not_fetched(url, f"it answers with status {reply.status}"))
            async for chunk in reply.content.iter_any():
                body += chunk
                if len(body) > _MOST_BYTES:
                    raise UserError(_not_fetched(url, "it is too large"))
            return bytes(body)
    except TransportError as fault:
        raise UserError(_not_fetched(url, describe_exception(fault))) from None
    finally:
        await client.close()


def _not_fetched(url: URL, cause: str) -> str:
    fix = "try again, or download it and use --from FILE"
    return f"Cannot fetch {_without_secrets(url)}: {cause}; {fix}. {_KEPT}"


def _url(source: str) -> URL:
    try:
        if (url := URL(source)).host:
            return url
    except ValueError:
        pass
    raise UserError("--from is not a valid URL; write https://HOST/PATH, or the path of a file.")


def _without_secrets(url: URL) -> str:
    return str(url.with_user(None).with_query(None))


def _unwritable(settings: Settings, fault: OSError) -> UserError:
    return UserError(
        f"Cannot write into {settings.data_dir}: {fault.strerror}; choose a writable folder with --data-dir."
    )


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
        models = _refresh_list(settings, source)
        click.echo(f"Kept a price list of {output.count(models, 'model')} in {settings.data_dir}. {_RELOAD}")
    elif reset and _reset_list(settings):
        click.echo(f"The built-in price list is back. {_RELOAD}")
    elif not reprice:
        click.echo(_describe_list(settings))
    if reprice:
        _reprice(settings)


def _reprice(settings: Settings) -> None:
    with open_ledger(settings) as store:
        output.warn_if_missing(store)
        done = reprice(store, Prices(settings, Catalogue(settings.data_dir)))
        click.echo(f"Priced {output.count(done.rows, 'row')}, at {dollars(usd(done.cost_nanos))}.")
        with store.read() as reader:
            for model, stand_in in reader.unpriced_models(Scope()).items():
                click.echo(output.one_line(no_price_notice(model, stand_in)))
