"""`pleat show`: one conversation's calls, checkpoints and messages."""

import click
from rich.console import Console

from proxy.cli import output
from proxy.cli.options import STORE, json_flag, with_settings
from proxy.jsonio import JsonObject
from proxy.reports.breakdown import checkpoint_text, inspect
from proxy.reports.periods import local
from proxy.settings import Settings
from proxy.spend.ledger import open_ledger
from proxy.textfile import printable


@click.command("show")
@with_settings(*STORE)
@click.argument("conversation", default="last")
@click.option("--checkpoint", type=int, metavar="N", help="Print only the text of its Nth checkpoint.")
@json_flag
def command(settings: Settings, conversation: str, checkpoint: int | None, as_json: bool) -> None:
    """List a conversation's calls, checkpoints and messages.

    CONVERSATION is a name, the start of one, or last.
    """
    with open_ledger(settings) as store:
        if checkpoint is not None:
            text = checkpoint_text(store, conversation, checkpoint)
            return output.print_json({"text": text}) if as_json else click.echo(printable(text))
        found = inspect(store, settings.data_dir, conversation)
    if as_json:
        return output.print_json(found)
    console = output.console()
    labels = [f"{name} {found[name]}" for name in ("model", "tag", "caller") if found[name]]
    period = " to ".join(f"{local(found[end]):%Y-%m-%d %H:%M:%S}" for end in ("first_ms", "last_ms"))
    console.print(output.one_line(found["conversation"]), style="bold")
    console.print(output.one_line(", ".join([period, *labels])), style="dim")
    console.print(output.totals_table(found["totals"]))
    _print_calls(console, found["calls"], found["checkpoints"])
    _print_checkpoints(console, found["checkpoints"])
    return _print_history(console, found)


def _print_calls(console: Console, calls: list[JsonObject], checkpoints: list[JsonObject]) -> None:
    compacting = {found["call_id"] for found in checkpoints if found["method"] != "recall"}
    rows = (
        [
            call["time"][11:19],
            call["turn"],
            call["tokens_original"],
            call["tokens_forwarded"],
            sum(call[f"{kind}_tokens"] for kind in ("uncached", "cache_read", "cache_write")),
            call["cache_read_tokens"],
            call["output_tokens"],
            "-" if call["cost_source"] == "none" else _cost(call),
            _remark(call, compacted=call["id"] in compacting),
        ]
        for call in calls
    )
    headings = ["Time", ">Turn", ">Original", ">Sent", ">Input", ">Cached", ">Output", ">Cost", "Note"]
    console.print("", output.table(headings, rows))


def _cost(call: JsonObject) -> str:
    estimated = call["usage_source"] == "estimated" and call["cost_usd"] is not None
    marks = "+" * bool(call["cost_omits"] and call["cost_usd"] is not None) + "*" * bool(call["subscription"])
    return "~" * estimated + output.dollars(call["cost_usd"]) + marks


def _what_was_done(call: JsonObject, *, compacted: bool) -> str:
    """`compacted` says that the call made a checkpoint, which the provider may still have refused."""
    if call["purpose"] != "client":
        return f"({call['purpose']} call)"
    if call["shadow"]:
        return "shadow" if call["turn"] else ""
    if not call["checkpoint_id"]:
        return ""
    return "compacted" if compacted else "reused"


def _remark(call: JsonObject, *, compacted: bool) -> str:
    """What was done, and what went wrong. The reason for a compaction is long, so only `--json` has it."""
    remarks = [what] if (what := _what_was_done(call, compacted=compacted)) else []
    if call["outcome"] != "ok":
        cause = f"{call['error_class']} {call['status'] or ''}".strip()
        remarks.append(f"{call['outcome']} ({cause})" if cause else call["outcome"])
    return ", ".join(remarks)


def _print_checkpoints(console: Console, checkpoints: list[JsonObject]) -> None:
    rows = [
        [
            number,
            found["turn"],
            found["method"] + " (shadow)" * found["shadow"],
            f"{found['messages_before']:,} > {found['messages_after']:,}",
            f"{found['tokens_before']:,} > {found['tokens_after']:,}",
            "; ".join(found["topics"] or [str(passage.get("source")) for passage in found["recalled"]]),
        ]
        for number, found in enumerate(checkpoints, 1)
    ]
    if rows:
        headings = [">Checkpoint", ">Turn", "Method", ">Messages", ">Tokens", "Topics"]
        console.print("", output.table(headings, rows))
        console.print("For the text that the model was given: --checkpoint N", style="dim")


def _print_history(console: Console, found: JsonObject) -> None:
    if found["messages"] is not None:
        rows = ([row["number"], row["role"], row["tokens"], row["preview"]] for row in found["messages"])
        console.print("", output.table([">Message", "Role", ">~Tokens", "Starts with"], rows))
        return
    headings = [">Turn", ">System", ">Tool schemas", ">Tool results", ">Dialogue"]
    console.print("\nNo transcript was kept (set transcripts = true for one), so here are the tokens that")
    console.print("each request added, from the ledger.")
    console.print(output.table(headings, (list(row.values()) for row in found["growth"])))
