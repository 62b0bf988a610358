"""`pleat reload`"""

import sys

import click

from proxy.cli.options import setting_flags
from proxy.errors import UserError
from proxy.locations import ConfigNames, find_store
from proxy.server.runtime.sockets import ReloadResult, ask_to_reload
from proxy.settings import load_settings

_WAIT_SECONDS = 30


@click.command("reload")
@setting_flags("data_dir")
def command(config: ConfigNames, data_dir: str | None) -> None:
    """Have the running server read its settings files again, as SIGHUP does.

    No call is dropped, and a bad file changes nothing. The flags here only say which server is meant:
    each one that uses this data folder.
    """
    folder = find_store(config, data_dir, None).data_dir
    results = ask_to_reload(folder, _WAIT_SECONDS)
    if not results:
        load_settings(config, {"data_dir": data_dir})  # a bad file may be what hides the folder
        raise UserError(
            f"No `pleat serve` is running on {folder}; give this command the server's --config or --data-dir."
        )
    for result in results:
        click.echo(_told(result), err=not result or bool(result.error))
    if not all(result and not result.error for result in results):
        sys.exit(1)


def _told(result: ReloadResult | None) -> str:
    if result is None:
        return f"Error: A server did not answer in {_WAIT_SECONDS} seconds; see its log."
    if result.error:
        return f"Error: {result.origin}: {result.error}"
    changes = f"Applied: {', '.join(result.applied)}." if result.applied else "There was nothing to apply."
    waiting = f" These need a restart: {', '.join(result.need_restart)}." if result.need_restart else ""
    return f"Reloaded {result.origin}. {changes}{waiting}"
