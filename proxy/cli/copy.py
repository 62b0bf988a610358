"""`pleat copy`"""

import click
from rich.console import Console

from proxy.cli import output
from proxy.cli.options import STORE, with_settings
from proxy.errors import UserError
from proxy.ledger.write_queue import open_ledger
from proxy.settings import Settings
from proxy.store import StoreUnavailable, adopt_secret, copy_records, open_store

_SAME_SECRET = (
    "Both now have the same secret, so callers keep their ids and conversations their checkpoints. "
    "Restart any replica that was already running on this database."
)
_OTHER_SECRET = (
    "The target was in use with another secret, and keeps it. Costs are complete, but a caller who is known "
    "by a hash has another id from now on, so its budget starts afresh, and running conversations get new "
    "names and checkpoints."
)


@click.command("copy")
@with_settings(*STORE)
def command(settings: Settings) -> None:
    """Copy the data folder's SQLite ledger and checkpoints into PostgreSQL.

    It can be repeated, and adds only what is missing. Transcripts stay in the data folder.
    """
    if not settings.database:
        raise UserError("Name the database to copy into, with --database postgresql://USER@HOST/NAME.")
    with open_ledger(settings.model_copy(update={"database": None})) as source:
        if not source.exists:
            raise UserError(
                f"There is no ledger at {source.database.location}; name its folder with --data-dir."
            )
        with open_store(settings) as target, Console(stderr=True).status("Copying") as status:
            try:
                same_secret = adopt_secret(source, target)
                copied = copy_records(source, target, lambda done: status.update(f"Copied {done:,} records"))
            except StoreUnavailable as fault:
                raise UserError(f"The copy stopped: {fault}; run it again to carry on.") from None
    added = ", ".join(f"{kind} {number:,}" for kind, number in copied.new.items())
    click.echo(f"Copied {output.count(copied.new.total(), 'record')} to {target.database.location}", nl=False)
    click.echo(f"{f' ({added})' if added else ''}; {copied.present:,} were there already.")
    click.echo(_SAME_SECRET if same_secret else _OTHER_SECRET)
