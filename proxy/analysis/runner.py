"""Analyze several runs at once. One that fails does not stop the rest."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from proxy.analysis import findings
from proxy.analysis.account import RunReviewer, reviewing
from proxy.analysis.files import make_folder
from proxy.analysis.groups import group_by_task, metadata_of
from proxy.analysis.trajectory import spend_of, trace
from proxy.errors import UserError
from proxy.faults import contained
from proxy.jsonio import JsonObject
from proxy.reports.figures import to_json
from proxy.settings import Settings
from proxy.store import Reader, Scope, Store, StoreUnavailable
from proxy.store.records import CallRecord
from proxy.textfile import write_output
from proxy.transcripts import Recorded, file_stem, load_recorded

OnProgress = Callable[[int, int], None]
"""Hears how many runs are finished, and of how many."""


@dataclass(frozen=True, slots=True)
class AnalyzeOptions:
    """What the user asked `pleat analyze` for."""

    typed_names: Sequence[str]
    all_runs: bool
    asks_model: bool
    model: str | None
    """None for each run's own."""
    out: Path | None
    parallel: int


class Analysis:
    def __init__(
        self, settings: Settings, store: Store, options: AnalyzeOptions, on_progress: OnProgress
    ) -> None:
        self._settings, self._store, self._options, self._on_progress = settings, store, options, on_progress
        self._failures: list[JsonObject] = []
        self._slots = asyncio.Semaphore(options.parallel)
        self._finished = 0

    async def run(self, environ: Mapping[str, str]) -> JsonObject:
        """Analyze the runs. An unreadable one has only its metadata. Raises UserError if none can start."""
        with self._store.read() as reader:
            runs = [metadata_of(reader, name) for name in self._names(reader)]
            groups = group_by_task(reader, runs)
        if runs and self._options.out:  # before any money is spent
            make_folder(self._options.out)
            write_output(self._options.out / "tasks.json", [to_json(groups, indent=True) + b"\n"])
        self._on_progress(0, len(runs))
        asks = self._options.asks_model and runs
        async with (
            reviewing(self._settings, self._store, environ) if asks else contextlib.nullcontext() as reviewer
        ):
            await asyncio.gather(*(self._analyze(run, reviewer, len(runs)) for run in runs))
        spend = spend_of(reviewer.rows if reviewer else [])
        return {"runs": runs, "tasks": groups, "failures": self._failures, "model_calls": spend}

    def _names(self, reader: Reader) -> list[str]:
        names = []
        for typed in self._options.typed_names:
            try:
                names.append(reader.resolve(typed))
            except UserError as fault:
                self._fail(typed, str(fault))
        if self._options.all_runs:
            tasks = dict.fromkeys(found.task for found in map(reader.conversation, names) if found)
            names += [name for task in tasks for name in reader.runs_of(task)]
        return list(dict.fromkeys(names))

    async def _analyze(self, run: JsonObject, reviewer: RunReviewer | None, total: int) -> None:
        async with self._slots:
            if failure := await self._try_to_analyze(run, reviewer):
                self._fail(run["conversation"], failure)
        self._finished += 1
        self._on_progress(self._finished, total)

    async def _try_to_analyze(self, run: JsonObject, reviewer: RunReviewer | None) -> str:
        """Fill in a run. Returns what went wrong, or nothing."""
        metadata = dict(run)
        with contained("an analysis"):
            try:
                recorded, calls = await asyncio.to_thread(self._trace, run)
                if reviewer:
                    await self._add_account(run, reviewer, recorded, calls)
                if self._options.out:
                    _keep(run, metadata, self._options.out / file_stem(run["conversation"]))
            except UserError as fault:
                return str(fault)
            except StoreUnavailable as fault:
                return f"Cannot read the ledger: {fault}; try again when that is over."
            return ""
        return "Pleat failed to analyze this run; please report the log line above."

    def _trace(self, run: JsonObject) -> tuple[Recorded, list[CallRecord]]:
        recorded = load_recorded(self._settings, run["conversation"])
        with self._store.read() as reader:
            calls = reader.calls(Scope(conversation=run["conversation"]))
        run |= trace(recorded, calls, run["call_scores"]) | {"account": None, "account_model": None}
        main = [call for call in calls if call.id in recorded.call_turns]
        # The conversation's latest call may have been for a title, from a smaller model.
        run["model"] = main[-1].request_model if main else run["model"]
        return recorded, main or calls

    async def _add_account(
        self, run: JsonObject, reviewer: RunReviewer, recorded: Recorded, calls: Sequence[CallRecord]
    ) -> None:
        """Add a model's account. Without one, the rest of the analysis still stands."""
        model = self._options.model or run["model"]
        try:
            run["account"] = await reviewer.account(recorded, calls[-1], model, findings.for_model(run))
            run["account_model"] = model
        except UserError as fault:
            self._fail(run["conversation"], str(fault))

    def _fail(self, conversation: str, error: str) -> None:
        self._failures.append({"conversation": conversation, "error": error})


def _keep(run: JsonObject, metadata: JsonObject, folder: Path) -> None:
    traced = {name: value for name, value in run.items() if name not in metadata}
    metadata = {name: run[name] for name in metadata} | {"account_model": traced.pop("account_model")}
    del traced["account"]
    make_folder(folder)
    write_output(folder / "metadata.json", [to_json(metadata, indent=True) + b"\n"])
    write_output(folder / "trajectory.json", [to_json(traced, indent=True) + b"\n"])
    write_output(folder / "analysis.md", [findings.as_markdown(run).encode()])
