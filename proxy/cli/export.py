"""`pleat export`"""

from pathlib import Path

import click

from proxy.cli import output
from proxy.cli.filters import Filters, with_filters
from proxy.cli.options import STORE, out_flag, with_settings
from proxy.errors import UserError
from proxy.ledger.transcripts import Transcripts
from proxy.ledger.write_queue import open_ledger
from proxy.reports.figures import LedgerRow, as_csv, as_jsonl
from proxy.settings import Settings
from proxy.store.records import CallRecord


@click.command("export")
@with_settings(*STORE)
@click.option(
    "--format",
    "form",
    type=click.Choice(["csv", "jsonl"], case_sensitive=False),
    help="Default: jsonl for a file named .jsonl or .json, else csv.",
)
@out_flag
@with_filters
@click.option("--request", metavar="CONVERSATION", help="Write its transcript as a request body instead.")
@click.option(
    "--at-compaction",
    type=int,
    metavar="N",
    help="With --request: the whole history that compaction N folded.",
)
def command(
    settings: Settings,
    form: str | None,
    out: Path | None,
    filters: Filters,
    request: str | None,
    at_compaction: int | None,
) -> None:
    """Write the ledger as CSV or JSON Lines, a row for each upstream call."""
    if request is not None and (form or filters.are_given):
        raise UserError(
            "--request writes one whole conversation as JSON; leave out the other filters and --format."
        )
    if request is None and at_compaction is not None:
        raise UserError("--at-compaction needs a conversation; name it with --request.")
    with open_ledger(settings) as store, store.read() as reader:
        output.warn_if_missing(store)
        scope = filters.scope(reader)
        if request is not None:
            transcript = Transcripts(settings.data_dir).load(reader.resolve(request))
            output.write([transcript.request_body(at_compaction), b"\n"], out)
        elif form == "jsonl" or (not form and out and out.suffix.lower() in (".jsonl", ".ndjson", ".json")):
            output.write(as_jsonl(reader.each_call(scope)), out)
        else:
            output.write(
                as_csv(LedgerRow.of(CallRecord(id="", at_ms=0)), map(LedgerRow.of, reader.each_call(scope))),
                out,
            )
