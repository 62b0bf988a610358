"""What recall costs for each of the user's messages, in a chat of 2,000 turns and in one of 20,000."""

import asyncio
import contextlib
import json
import random
import sqlite3
import tempfile
from pathlib import Path

from benchmarks.baselines import running
from benchmarks.traffic import conclude, failed, round_trip, session
from proxy.server.process import loop_factory
from tests.support.processes import Pleat

_QUESTIONS = 20


def _chat(turns: int) -> list[dict[str, str]]:
    draw, messages = random.Random(turns), [{"role": "user", "content": "Let us keep the ship's log."}]
    words = "wind tide rope sail deck cargo harbour crew night watch course depth anchor mast".split()  # noqa: SIM905
    for turn in range(turns):
        fact = f"The crate called box{turn}x holds {draw.randrange(10**4)} bolts."
        messages.append({"role": "assistant", "content": f"{' '.join(draw.choices(words, k=40))}. {fact}"})
        messages.append({"role": "user", "content": " ".join(draw.choices(words, k=12))})
    return messages


async def _per_message(pleat: Pleat, data_dir: Path, turns: int, question: str) -> tuple[float, float]:
    """Pleat's processor time in ms and the kB that it stores, for each message after the first."""
    messages, marks = _chat(turns), []
    async with session() as http:
        for number in range(_QUESTIONS + 1):
            asked = question.format(turn=number * 37 + 500)
            messages += [{"role": "assistant", "content": "Noted."}, {"role": "user", "content": asked}]
            body = json.dumps({"model": "gpt-5", "messages": messages}).encode()
            _, note = await round_trip(http, pleat.origin, body)
            assert ("unfolded" in note) == ("crate" in question) or not number, note
            marks.append((pleat.cpu_seconds(), _checkpoint_bytes(data_dir)))
    (first_seconds, first_bytes), (seconds, size_bytes) = marks[0], marks[-1]
    return 1000 * (seconds - first_seconds) / _QUESTIONS, (size_bytes - first_bytes) / 1000 / _QUESTIONS


def _checkpoint_bytes(data_dir: Path) -> int:
    with contextlib.closing(sqlite3.connect(data_dir / "pleat.db")) as database:
        return database.execute("SELECT sum(length(body) + length(details)) FROM checkpoints").fetchone()[0]


async def main() -> list[str]:
    problems = []
    async with running() as provider:
        for turns in 2000, 20_000:
            figures = []
            for passages, question in (0, "Is box{turn}x dry?"), (3, "What is in the crate box{turn}x?"):
                with tempfile.TemporaryDirectory() as folder:
                    settings = {"context_window": "110k", "summarizer": "none", "recall_passages": passages}
                    async with Pleat(f"{provider}/v1", Path(folder, "data"), **settings) as pleat:
                        figures.append(await _per_message(pleat, Path(folder, "data"), turns, question))
            (plain_ms, _), (recall_ms, stored_kb) = figures
            print(f"{turns:,} turns: {recall_ms:.0f} ms with recall, {plain_ms:.0f} ms without. ", end="")
            print(f"Each recall stores {stored_kb:.1f} kB.")
            problems += failed({f"a recall in {turns:,} turns stores over 10 kB": stored_kb < 10})
    return problems


if __name__ == "__main__":
    with asyncio.Runner(loop_factory=loop_factory()) as runner:
        conclude(runner.run(main()))
