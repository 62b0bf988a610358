"""Have a real model do the same tasks directly and through Pleat, and compare what it solves.

It needs a Chat Completions server whose model calls tools. Each run is saved in the results folder, with its
messages, and is not repeated: delete its file to run it again. Use a new folder for other options.
"""

import argparse
import asyncio
import json
import os
import shutil
import sys
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import aiohttp
import msgspec

from benchmarks.live_tasks import KINDS, MOST_SIZE, SYSTEM, TOOLS, Task, Workspace, make_task
from proxy.compaction.view import Layout
from proxy.ledger.write_queue import open_ledger
from proxy.settings import Settings
from proxy.store import Scope
from tests.support.processes import Pleat

SIDES = ("direct", "pleat")
THRESHOLD_TOKENS_PER_SIZE = 1400
_SPARE_CALLS = 4
"""Beyond one for each file: for the answer, and for mending a mistake or reading a file again."""
_CALL_SECONDS = 1800
_GO_ON = "Go on, and call a tool."


class ServerError(Exception):
    """A call got no reply, so its run says nothing about the model."""


@dataclass(frozen=True)
class Model:
    """How the model is asked, on either side."""

    fields: Mapping[str, object]
    """Of every request, beside its messages and tools."""
    system: str = SYSTEM
    headers: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Run:
    """One task done on one side."""

    solved: bool
    calls: int
    input_tokens: int
    output_tokens: int
    rereads: int
    failed_calls: int
    """Tool calls that got an error, such as an edit that quotes what is not in the file."""
    unfold_requests: int
    early_end: int | None
    """Where the last early turn that is needed ends, in messages after the system's. None if never read."""
    messages: list[dict]
    compactions: int = 0
    summary_calls: int = 0
    """Their tokens are counted with the others."""
    folded: bool = False
    """Whether those early turns had all been folded by the last call."""


async def play(task: Task, url: str, model: Model) -> Run:
    """Be the agent: call the model and run its tools until the task is finished or the calls are used up."""
    workspace, usages, early_end = Workspace(task), [], None
    messages = [{"role": "system", "content": model.system}, {"role": "user", "content": task.opening}]
    while not workspace.finished and len(usages) < len(task.files) + _SPARE_CALLS:
        reply, usage = await _complete(url, model, messages)
        usages.append(usage)
        messages += [reply, *_responses(workspace, reply)]
        if early_end is None and set(task.early_paths) <= set(workspace.reads):
            early_end = len(messages) - 1
    return Run(
        solved=workspace.solved,
        calls=len(usages),
        input_tokens=sum(usage.get("prompt_tokens", 0) for usage in usages),
        output_tokens=sum(usage.get("completion_tokens", 0) for usage in usages),
        rereads=len(workspace.reads) - len(set(workspace.reads)),
        failed_calls=workspace.failed_calls,
        unfold_requests=sum("pleat:unfold" in json.dumps(m) for m in messages if m["role"] == "assistant"),
        early_end=early_end,
        messages=messages,
    )


async def _complete(url: str, model: Model, messages: list[dict]) -> tuple[dict, dict]:
    """The model's reply as it is sent back to it, and the call's usage."""
    async with aiohttp.request(
        "POST",
        f"{url}/chat/completions",
        json={**model.fields, "tools": TOOLS, "messages": messages},
        headers=model.headers,
        timeout=aiohttp.ClientTimeout(total=_CALL_SECONDS),
    ) as response:
        text = await response.text()
    try:
        answer = json.loads(text)
        message = answer["choices"][0]["message"]
    except (ValueError, LookupError, TypeError):
        raise ServerError(f"HTTP {response.status}: {text[:500]}") from None
    calls = {"tool_calls": message["tool_calls"]} if message.get("tool_calls") else {}
    return {"role": "assistant", "content": message.get("content") or "", **calls}, answer.get("usage") or {}


def _responses(workspace: Workspace, reply: dict) -> list[dict]:
    """The results of a reply's calls, and what the user says then."""
    results = [
        {
            "role": "tool",
            "tool_call_id": call["id"],
            "content": workspace.call(call["function"]["name"], call["function"]["arguments"]),
        }
        for call in reply.get("tool_calls", [])
    ]
    said = "\n\n".join(workspace.due_remarks()) if results else _GO_ON
    return [*results, {"role": "user", "content": said}] if said else results


def with_ledger(run: Run, data_dir: Path) -> Run:
    """The run with what the agent could not see, from a data folder that holds no other run."""
    with open_ledger(Settings(data_dir=data_dir)) as store:
        with store.read() as reader:
            rows = list(reader.calls(Scope()))
            made = [
                found for name in {row.conversation for row in rows} for found in reader.checkpoints(name)
            ]
        made = [found for found in made if found.method != "recall"]  # These only attach text.
        layouts = [msgspec.msgpack.decode(store.checkpoint(found.id).layout, type=Layout) for found in made]
    summaries, folded_ends = [row for row in rows if row.purpose == "summary"], [0]
    folded_ends += [layout.folded_end for layout in layouts]
    return replace(
        run,
        input_tokens=run.input_tokens + sum(row.input_tokens for row in summaries),
        output_tokens=run.output_tokens + sum(row.output_tokens for row in summaries),
        compactions=len(made),
        summary_calls=len(summaries),
        folded=run.early_end is not None and run.early_end <= max(folded_ends),
    )


async def play_through_pleat(task: Task, url: str, model: Model, data_dir: Path, settings: dict) -> Run:
    """With a Pleat of its own, so that no checkpoint of an earlier try is used."""
    shutil.rmtree(data_dir, ignore_errors=True)
    async with Pleat(url, data_dir, shutdown_grace_seconds=0.1, **settings) as pleat:
        run = await play(task, pleat.url, model)
        pleat.process.terminate()  # A summary that is still being written gets its row.
        await pleat.process.wait()
    return with_ledger(run, data_dir)


_COLUMNS = {
    "solved": "solved",
    "calls": "calls",
    "input": "input_tokens",
    "output": "output_tokens",
    "rereads": "rereads",
    "errors": "failed_calls",
    "compactions": "compactions",
    "summaries": "summary_calls",
    "folded": "folded",
    "unfold": "unfold_requests",
}


def _line(title: str, cells: Iterable[object]) -> str:
    widths = (max(len(name), 7) + 2 for name in _COLUMNS)
    return f"{title:24}" + "".join(f"{cell:>{width}}" for cell, width in zip(cells, widths, strict=True))


def _sums(title: str, runs: list[Run]) -> str:
    return _line(title, (sum(getattr(run, name) for run in runs) for name in _COLUMNS.values()))


def totals(runs: Mapping[str, Mapping[str, Run]]) -> list[str]:
    """Each side's sums, then those of the tasks that can show a loss: solved directly, and run on both."""
    lines = [
        _sums(f"{side}, all {len(found)}", list(found.values())) for side, found in runs.items() if found
    ]
    if fair := [name for name, run in runs["direct"].items() if run.solved and name in runs["pleat"]]:
        lines.append(f"Tasks that were solved directly and also run through Pleat: {len(fair)}")
        lines += [_sums(side, [runs[side][name] for name in fair]) for side in SIDES]
    if whole := [name for name, run in runs["pleat"].items() if not run.folded]:
        lines.append(f"These show nothing about folding, as their early turns stayed: {', '.join(whole)}")
    return lines


async def compare(options: argparse.Namespace) -> None:
    fields = {"model": options.model, **options.fields}
    headers = {"authorization": f"Bearer {os.environ[options.key_env]}"} if options.key_env else {}
    model, url = Model(fields, f"{SYSTEM} {options.hint}".strip(), headers), options.url.rstrip("/")
    settings = {"threshold": options.threshold or THRESHOLD_TOKENS_PER_SIZE * options.size}
    settings |= {"summarizer": options.summarizer, "summary_timeout_seconds": _CALL_SECONDS // 2}
    settings |= {"summary_wait_seconds": _CALL_SECONDS // 2}  # A slow server's summaries are to count too.
    if options.summary_max_tokens:
        settings["summary_max_tokens"] = options.summary_max_tokens
    runs: dict[str, dict[str, Run]] = {side: {} for side in SIDES}
    options.results.mkdir(parents=True, exist_ok=True)
    print(_line("", _COLUMNS))
    for side in SIDES:
        for name in options.tasks:
            saved = options.results / f"{name}-size{options.size}-{side}.json"
            if not saved.exists() and options.only in (None, side):
                task = make_task(name, options.size)
                if side == "direct":
                    run = await play(task, url, model)
                else:
                    run = await play_through_pleat(task, url, model, saved.with_suffix(""), settings)
                saved.with_suffix(".part").write_text(json.dumps(asdict(run), indent=1))
                saved.with_suffix(".part").replace(saved)
            if saved.exists():
                runs[side][name] = Run(**json.loads(saved.read_text()))
                print(_sums(f"{name} {side}", [runs[side][name]]), flush=True)
    print("", *totals(runs), sep="\n")


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    usual = [f"{kind}-{seed}" for seed in (1, 2, 3) for kind in KINDS]
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--url", required=True, help="the server, with its /v1")
    add("--model", required=True)
    add("--key-env", metavar="NAME", help="the environment variable with the server's key")
    add("--results", type=Path, required=True, metavar="FOLDER")
    add(
        "--tasks",
        nargs="+",
        default=usual,
        metavar="KIND-SEED",
        help=f"default: 1 to 3 of {', '.join(KINDS)}",
    )
    add(
        "--size", type=int, default=1, choices=range(1, MOST_SIZE + 1), metavar="N", help="more, longer files"
    )
    add("--only", choices=SIDES, help="run one side; the other's saved runs are still shown")
    add("--threshold", help=f"Pleat's; default: {THRESHOLD_TOKENS_PER_SIZE} times the size")
    add("--summarizer", default="same", help="Pleat's: same, none or a model")
    add("--summary-max-tokens", type=int, metavar="N", help="Pleat's; a low one ends a runaway sooner")
    add("--fields", type=json.loads, default={}, metavar="JSON", help="more fields for every request")
    add("--hint", default="", metavar="TEXT", help="is added to the system text")
    options = parser.parse_args(arguments)
    if not isinstance(options.fields, dict):
        parser.error("--fields must be a JSON object")
    if options.key_env and options.key_env not in os.environ:
        parser.error(f"{options.key_env} is not set")
    try:
        for name in options.tasks:
            make_task(name)
    except ValueError as error:
        parser.error(str(error))
    return options


if __name__ == "__main__":
    try:
        asyncio.run(compare(parse()))
    except (ServerError, aiohttp.ClientError, TimeoutError) as error:
        sys.exit(
            f"A call failed: {str(error) or 'no reply in time'}\nThe same command goes on from this task."
        )
