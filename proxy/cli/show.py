"""`pleat show`: one conversation's calls, checkpoints and messages."""

from collections.abc import Iterator

import click
from msgspec.structs import astuple
from rich.console import Console

from proxy.cli import output
from proxy.cli.options import STORE, json_flag, with_settings
from proxy.compaction import CheckpointRecord
from proxy.ledger.write_queue import open_ledger
from proxy.reports.conversation import Breakdown, breakdown, checkpoint_text
from proxy.reports.figures import LedgerRow, unfolded_by
from proxy.reports.periods import local
from proxy.settings import Settings
from proxy.store import Conversation, Sums
from proxy.store.records import CallRecord
from proxy.textfile import printable

_MAIN = ("main", "")
_GROUPS = {
    "held_out": "Hold-out: held out, so compacted only to fit the window",
    "compacted": "Hold-out: in the group that is compacted as usual",
}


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
        found = breakdown(store, settings.data_dir, conversation)
    if as_json:
        return output.print_json(found)
    console, report = output.console(), found.report
    _print_heading(console, report.conversation)
    if report.holdout_group:
        console.print(_GROUPS[report.holdout_group])
    console.print(output.totals_table(report.totals))
    for notice in found.notices:
        console.print(output.one_line(notice))
    if any(row.labels["thread"] not in _MAIN for row in report.threads):
        rows = [
            [row.labels["thread"] or "(none)", row.sums.calls, output.cost_of(row.sums)]
            for row in report.threads
        ]
        output.print_table(console, ["Thread", ">Calls", ">Cost"], rows)
    if report.checkpoints:
        console.print(_signs_of_forgetting(report.totals.sums))
    output.print_avoidable(console, report.avoidable, report.totals.sums.cost_nanos)
    _print_calls(console, found.calls, report.checkpoints)
    _print_checkpoints(console, report.checkpoints)
    return _print_history(console, found)


def _print_heading(console: Console, found: Conversation) -> None:
    labels = {name: getattr(found, name) for name in ("agent", "project", "model", "tag", "caller")}
    period = " to ".join(f"{local(at_ms):%Y-%m-%d %H:%M:%S}" for at_ms in (found.first_ms, found.last_ms))
    console.print(output.one_line(found.name), style="bold")
    if found.title:
        console.print(output.one_line(found.title))
    facts = [period, *(f"{name} {value}" for name, value in labels.items() if value)]
    console.print(output.one_line(", ".join(facts)), style="dim")


def _signs_of_forgetting(sums: Sums) -> str:
    counts = {
        "folded files read again": sums.files_reread,
        "failed edits of folded files": sums.edits_failed,
        "unfoldings": sums.unfoldings,
    }
    signs = [f"{what} {count:,}" for what, count in counts.items() if count]
    return f"\nSigns of forgetting: {', '.join(signs) or 'none'}"


def _print_calls(console: Console, calls: list[LedgerRow], checkpoints: list[CheckpointRecord]) -> None:
    made: dict[str, list[str]] = {}
    for found in checkpoints:
        made.setdefault(found.call_id, []).append("unfolded" if found.method == "recall" else "compacted")
    rows = [
        [
            row.time[11:19],
            row.call.turn,
            row.call.tokens_original,
            row.call.tokens_forwarded,
            row.call.input_tokens,
            row.call.cache_read_tokens,
            row.call.output_tokens,
            _cost(row.call),
            _remark(row.call, ", ".join(dict.fromkeys(made.get(row.id, ())))),
        ]
        for row in calls
    ]
    headings = ["Time", ">Turn", ">Original", ">Sent", ">Input", ">Cached", ">Output", ">Cost", "Note"]
    output.print_table(console, headings, rows)


def _cost(call: CallRecord) -> str:
    if call.cost_source == "none":
        return "-"
    is_priced = call.cost_nanos is not None
    estimated = "~" if is_priced and call.usage_source == "estimated" else ""
    partial = "+" if is_priced and call.cost_omits else ""
    return f"{estimated}{output.amount(call.cost_nanos)}{partial}{'*' if call.subscription else ''}"


def _what_was_done(call: CallRecord, made: str) -> str:
    """`made` names the checkpoints that the call made, which the provider may still have refused."""
    if call.purpose != "client":
        return f"({call.purpose} call)"
    if call.shadow:
        return "shadow" if call.turn else ""
    if not call.checkpoint_id:
        return ""
    return made or "reused"


def _remark(call: CallRecord, made: str) -> str:
    """What was done, and what went wrong. The reason for a compaction is long, so only `--json` has it."""
    remarks = [what] if (what := _what_was_done(call, made)) else []
    if call.thread not in _MAIN:
        remarks.insert(0, call.thread)
    if call.cache_miss_cause not in ("", "compaction"):
        remarks.append(f"cache miss: {call.cache_miss}")
    if call.in_loop:
        remarks.append("in a loop")
    if call.outcome != "ok":
        cause = f"{call.error_class} {call.status or ''}".strip()
        remarks.append(f"{call.outcome} ({cause})" if cause else call.outcome)
    return ", ".join(remarks)


def _print_checkpoints(console: Console, checkpoints: list[CheckpointRecord]) -> None:
    rows = [
        [
            number,
            found.turn,
            found.method.replace("recall", "unfolded") + (" (shadow)" if found.shadow else ""),
            f"{found.messages_before:,} > {found.messages_after:,}",
            f"{found.tokens_before:,} > {found.tokens_after:,}",
            "; ".join(found.topics or _unfolded(found)),
        ]
        for number, found in enumerate(checkpoints, 1)
    ]
    if rows:
        output.print_table(console, [">Checkpoint", ">Turn", "Method", ">Messages", ">Tokens", "About"], rows)
        console.print("For the text that the model was given: --checkpoint N", style="dim")


def _unfolded(checkpoint: CheckpointRecord) -> Iterator[str]:
    for item in unfolded_by(checkpoint):
        score = "" if item["score"] is None else f" (score {item['score']:.2f})"
        yield f"{item['trigger']}: {item.get('source')}{score}"


def _print_history(console: Console, found: Breakdown) -> None:
    if found.messages is not None:
        rows = [[row.number, row.role, row.tokens, row.preview] for row in found.messages]
        output.print_table(console, [">Message", "Role", ">~Tokens", "Starts with"], rows)
        return
    headings = [">Turn", ">System", ">Tool schemas", ">Tool results", ">Dialogue"]
    console.print("\nNo transcript was kept (set transcripts = true for one), so here are the tokens that")
    console.print("each request added, from the ledger.")
    output.print_table(console, headings, list(map(astuple, found.growth)))
