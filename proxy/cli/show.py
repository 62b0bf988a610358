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

_MAIN = ("main", "")
_GROUPS = {
    "held_out": "Hold-out: held out, so compacted only to fit the window",
    "compacted": "Hold-out: in the group that is compacted as usual",
}
_SIGNS = {
    "files_reread": "folded files read again",
    "edits_failed": "failed edits of folded files",
    "unfoldings": "unfoldings",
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
        found = inspect(store, settings.data_dir, conversation)
    if as_json:
        return output.print_json(found)
    console = output.console()
    labels = [
        f"{name} {found[name]}" for name in ("agent", "project", "model", "tag", "caller") if found[name]
    ]
    period = " to ".join(f"{local(found[end]):%Y-%m-%d %H:%M:%S}" for end in ("first_ms", "last_ms"))
    console.print(output.one_line(found["conversation"]), style="bold")
    if found["title"]:
        console.print(output.one_line(found["title"]))
    console.print(output.one_line(", ".join([period, *labels])), style="dim")
    if found["holdout_group"]:
        console.print(_GROUPS[found["holdout_group"]])
    console.print(output.totals_table(found["totals"]))
    for notice in found["notices"]:
        console.print(output.one_line(notice))
    _print_threads(console, found["threads"])
    if found["checkpoints"]:
        console.print(_signs_of_forgetting(found["totals"]))
    output.print_avoidable(console, found["avoidable"], found["totals"]["cost_usd"])
    _print_calls(console, found["calls"], found["checkpoints"])
    _print_checkpoints(console, found["checkpoints"])
    return _print_history(console, found)


def _print_threads(console: Console, threads: list[JsonObject]) -> None:
    if any(one["thread"] not in _MAIN for one in threads):
        rows = ([one["thread"] or "(none)", one["calls"], output.cost(one)] for one in threads)
        console.print("", output.table(["Thread", ">Calls", ">Cost"], rows))


def _signs_of_forgetting(totals: JsonObject) -> str:
    signs = [f"{what} {totals[name]:,}" for name, what in _SIGNS.items() if totals[name]]
    return f"\nSigns of forgetting: {', '.join(signs) or 'none'}"


def _print_calls(console: Console, calls: list[JsonObject], checkpoints: list[JsonObject]) -> None:
    made: dict[str, dict[str, None]] = {}
    for found in checkpoints:
        made.setdefault(found["call_id"], {})["unfolded" if found["method"] == "recall" else "compacted"] = (
            None
        )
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
            _remark(call, ", ".join(made.get(call["id"], ()))),
        ]
        for call in calls
    )
    headings = ["Time", ">Turn", ">Original", ">Sent", ">Input", ">Cached", ">Output", ">Cost", "Note"]
    console.print("", output.table(headings, rows))


def _cost(call: JsonObject) -> str:
    estimated = call["usage_source"] == "estimated" and call["cost_usd"] is not None
    marks = "+" * bool(call["cost_omits"] and call["cost_usd"] is not None) + "*" * bool(call["subscription"])
    return "~" * estimated + output.dollars(call["cost_usd"]) + marks


def _what_was_done(call: JsonObject, made: str) -> str:
    """`made` names the checkpoints that the call made, which the provider may still have refused."""
    if call["purpose"] != "client":
        return f"({call['purpose']} call)"
    if call["shadow"]:
        return "shadow" if call["turn"] else ""
    if not call["checkpoint_id"]:
        return ""
    return made or "reused"


def _remark(call: JsonObject, made: str) -> str:
    """What was done, and what went wrong. The reason for a compaction is long, so only `--json` has it."""
    remarks = [what] if (what := _what_was_done(call, made)) else []
    if call["thread"] not in _MAIN:
        remarks.insert(0, call["thread"])
    if call["cache_miss_cause"] not in ("", "compaction"):
        remarks.append(f"cache miss: {call['cache_miss']}")
    if call["in_loop"]:
        remarks.append("in a loop")
    if call["outcome"] != "ok":
        cause = f"{call['error_class']} {call['status'] or ''}".strip()
        remarks.append(f"{call['outcome']} ({cause})" if cause else call["outcome"])
    return ", ".join(remarks)


def _print_checkpoints(console: Console, checkpoints: list[JsonObject]) -> None:
    rows = [
        [
            number,
            found["turn"],
            found["method"].replace("recall", "unfolded") + " (shadow)" * found["shadow"],
            f"{found['messages_before']:,} > {found['messages_after']:,}",
            f"{found['tokens_before']:,} > {found['tokens_after']:,}",
            "; ".join(found["topics"] or map(_unfolded, found["recalled"])),
        ]
        for number, found in enumerate(checkpoints, 1)
    ]
    if rows:
        headings = [">Checkpoint", ">Turn", "Method", ">Messages", ">Tokens", "About"]
        console.print("", output.table(headings, rows))
        console.print("For the text that the model was given: --checkpoint N", style="dim")


def _unfolded(item: JsonObject) -> str:
    score = "" if item["score"] is None else f" (score {item['score']:.2f})"
    return f"{item['trigger']}: {item.get('source')}{score}"


def _print_history(console: Console, found: JsonObject) -> None:
    if found["messages"] is not None:
        rows = ([row["number"], row["role"], row["tokens"], row["preview"]] for row in found["messages"])
        console.print("", output.table([">Message", "Role", ">~Tokens", "Starts with"], rows))
        return
    headings = [">Turn", ">System", ">Tool schemas", ">Tool results", ">Dialogue"]
    console.print("\nNo transcript was kept (set transcripts = true for one), so here are the tokens that")
    console.print("each request added, from the ledger.")
    console.print(output.table(headings, (list(row.values()) for row in found["growth"])))
