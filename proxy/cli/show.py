"""`pleat show`: one conversation's calls, checkpoints and messages."""

import re
from collections.abc import Iterator

import click
from rich.console import Console

from proxy.cli import output
from proxy.cli.options import STORE, json_flag, with_settings
from proxy.compaction import CheckpointRecord
from proxy.ledger.write_queue import open_ledger
from proxy.reports.conversation import breakdown, checkpoint_text
from proxy.reports.figures import LedgerRow, unfolded_by
from proxy.reports.periods import local
from proxy.settings import Settings
from proxy.store import Conversation, Sums
from proxy.store.records import CallRecord
from proxy.textfile import printable

_MAIN = ("main", "")
_DONE = {"none: ": "not compacted: ", "reused: ": "checkpoint reused: "}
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

    CONVERSATION is a name, the start of one, or last. In its place, the x-pleat-call-id of a reply shows
    that one call.
    """
    with open_ledger(settings) as store:
        with store.read() as reader:
            call = None if reader.knows(conversation) else reader.call(conversation.strip())
        if call and checkpoint is None:
            row = LedgerRow.of(call)
            return output.print_json(row) if as_json else _print_call(output.console(), row)
        conversation = call.conversation if call else conversation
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
        console.print(_signs_of_forgetting(report.totals))
    output.print_avoidable(console, report.avoidable, report.totals.cost_nanos)
    _print_calls(console, found.calls)
    _print_checkpoints(console, report.checkpoints)
    if found.messages is not None:
        rows = [[row.number, row.role, row.tokens, row.preview] for row in found.messages]
        output.print_table(console, [">Message", "Role", ">~Tokens", "Starts with"], rows)
    return None


def _print_heading(console: Console, found: Conversation) -> None:
    labels = {
        name: getattr(found, name) for name in ("agent", "project", "model", "tag", "caller", "end_user")
    }
    period = " to ".join(f"{local(at_ms):%Y-%m-%d %H:%M:%S}" for at_ms in (found.first_ms, found.last_ms))
    console.print(output.one_line(found.name), style="bold")
    if found.title:
        console.print(output.one_line(found.title))
    facts = [period, *(f"{name.replace('_', ' ')} {value}" for name, value in labels.items() if value)]
    console.print(output.one_line(", ".join(facts)), style="dim")


def _signs_of_forgetting(sums: Sums) -> str:
    counts = {
        "folded files read again": sums.files_reread,
        "failed edits of folded files": sums.edits_failed,
        "unfoldings": sums.unfoldings,
    }
    signs = [f"{what} {count:,}" for what, count in counts.items() if count]
    return f"\nSigns of forgetting: {', '.join(signs) or 'none'}"


def _print_calls(console: Console, calls: list[LedgerRow]) -> None:
    rows, remarks = [], ["", *(_remark(row.call) for row in calls)]
    for row, remark, before in zip(calls, remarks[1:], remarks, strict=False):
        call = row.call
        sizes = [_original(call), call.input_tokens, call.cache_read_tokens, call.output_tokens]
        rows.append(
            [row.time[11:19], call.turn, *sizes, _cost(call), "the same" if remark == before else remark]
        )
    headings = ["Time", ">Turn", ">Original", ">Input", ">Cached", ">Output", ">Cost", "What happened"]
    output.print_table(console, headings, rows)


def _print_call(console: Console, row: LedgerRow) -> None:
    call = row.call
    labels = ("conversation", "project", "end_user", "tag", "caller", "trace_id", "provider_request_id")
    lines = {
        "Call": f"{call.id}, {row.time[:19].replace('T', ' ')}, turn {call.turn}",
        "Model": call.request_model,
        "What happened": _remark(call),
        "Message": call.error_message,
        "Input": f"{call.input_tokens:,} tokens, {call.cache_read_tokens:,} of them cached",
        "Original": f"{_original(call)} tokens",
        "Output": output.count(call.output_tokens, "token"),
        "Cost": f"{_cost(call)}, and {output.amount(call.saved_nanos)} saved",
    }
    console.print(
        output.facts_table(
            lines | {name.replace("_", " ").capitalize(): getattr(call, name) for name in labels}
        )
    )


def _original(call: CallRecord) -> str:
    """No provider has counted the original of a compacted call."""
    return f"{'~' if call.checkpoint_id and not call.shadow else ''}{call.tokens_original:,}"


def _cost(call: CallRecord) -> str:
    if call.cost_source == "none":
        return "-"
    is_priced = call.cost_nanos is not None
    estimated = "~" if is_priced and call.usage_source == "estimated" else ""
    partial = "+" if is_priced and call.cost_omits else ""
    return f"{estimated}{output.amount(call.cost_nanos)}{partial}{'*' if call.subscription else ''}"


def _remark(call: CallRecord) -> str:
    """What was done and why, and what went wrong."""
    note = "" if call.outcome == "refused" else _in_words(call.compaction)
    remarks = [note if call.purpose == "client" else f"({call.purpose} call)"]
    if call.thread not in _MAIN:
        remarks.insert(0, call.thread)
    if call.cache_miss_cause not in ("", "compaction"):
        remarks.append(f"cache miss: {call.cache_miss}")
    if call.in_loop:
        remarks.append("in a loop")
    if call.outcome != "ok":
        cause = f"{call.error_class} {call.status or ''}".strip()
        remarks.append(f"{call.outcome} ({cause})" if cause else call.outcome)
    return ", ".join(filter(None, remarks))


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


def _in_words(note: str) -> str:
    for word, words in _DONE.items():
        note = note.replace(word, words, 1)
    return re.sub(r"(tokens\): )[\d,]+ tokens are ", r"\1", note)  # it has just been given
