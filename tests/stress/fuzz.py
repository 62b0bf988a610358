"""Coverage-guided fuzzing of every parser that Pleat has. Needs `pip install atheris`.

    python -m tests.stress.fuzz [--seconds 600] [--folder DIR] [TARGET ...]

The targets run one after another. A fault does not end a run: its input is saved under `findings/`,
and the exit status is 1. Name the same folder again to go on from its corpus.
"""

import argparse
import random
import re
import resource
import subprocess
import sys
import tempfile
import traceback
import zlib
from pathlib import Path

TARGETS = ("chat", "responses", "messages", "sse", "errors", "transcripts")
_LARGEST_INPUT_BYTES = 20_000
_HANG_SECONDS = 120


def fuzz_here(target: str, folder: Path, seconds: int) -> None:
    """libFuzzer ends the process."""
    import atheris

    with atheris.instrument_imports(include=["proxy"], exclude=["proxy.simulator", "proxy.settings"]):
        from tests.stress.fuzz_checks import CHECKS
    from tests.stress.fuzz_seeds import JsonMutator, seeds, words

    for number, seed in enumerate(seeds(target)):
        (folder / "corpus" / f"seed-{number}").write_bytes(seed)
    tokens = [*words(), r"\x0a\x0a", r"\x0d\x0d", r"\x0d\x0a", "data: ", "[DONE]", r"\\ud800", r"\xff"]
    (folder / "dictionary").write_text("".join(f'"{token}"\n' for token in tokens if token.isascii()))
    mutator = JsonMutator()

    def mutate(data: bytes, max_size: int, seed: int) -> bytes:
        chance = random.Random(seed)
        changed = mutator.mutate(data, chance) if chance.random() < 0.75 else data
        return changed if changed != data and len(changed) <= max_size else atheris.Mutate(data, max_size)

    def run(data: bytes) -> None:
        try:
            CHECKS[target](data)
        except Exception as fault:
            _save(folder / "findings", data, fault)

    options = {"max_total_time": seconds, "max_len": _LARGEST_INPUT_BYTES, "timeout": _HANG_SECONDS}
    options["report_slow_units"] = _HANG_SECONDS  # by the clock, so a busy machine makes any input slow
    options |= {"dict": folder / "dictionary", "artifact_prefix": f"{folder}/findings/"}
    arguments = [f"-{name}={value}" for name, value in options.items()]
    atheris.Setup([target, *arguments, str(folder / "corpus")], run, custom_mutator=mutate)
    atheris.Fuzz()


def _save(findings: Path, data: bytes, fault: Exception) -> None:
    """The shortest input for each place that fails."""
    frames = traceback.extract_tb(fault.__traceback__)
    place = [(f.filename, f.lineno) for f in frames if "/proxy/" in f.filename][-2:] or str(fault)[:120]
    path = findings / f"{type(fault).__name__}-{zlib.crc32(repr(place).encode()):08x}"
    if not path.exists() or len(data) < path.stat().st_size:
        path.write_bytes(data)
        path.with_suffix(".txt").write_text(
            "".join(traceback.format_exception(fault, limit=-8)), errors="replace"
        )


def fuzz(target: str, folder: Path, seconds: int) -> bool:
    for name in ("corpus", "findings"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    command = [
        sys.executable,
        "-m",
        "tests.stress.fuzz",
        "--here",
        f"--seconds={seconds}",
        f"--folder={folder}",
    ]
    before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
    with (folder / "log").open("w") as log:
        status = subprocess.run([*command, target], stdout=log, stderr=log, check=False).returncode
    cpu_seconds = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before
    done = re.search(r"#(\d+)\s+DONE\s+cov: (\d+)", (folder / "log").read_text(errors="replace"))
    findings = [path for path in (folder / "findings").iterdir() if not path.suffix]
    figures = f"{int(done[1]):,} executions, {done[2]} edges" if done else "did not finish"
    print(f"{target}: {figures}, {cpu_seconds:.0f} CPU s, {len(findings)} findings ({folder})", flush=True)
    return bool(done) and not status and not findings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=int, default=600, help="for each target")
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    asked = parser.parse_args()
    if asked.seconds < 1 or set(asked.targets) - set(TARGETS):
        parser.error(f"give at least one second, and targets out of {', '.join(TARGETS)}")
    if asked.here:
        fuzz_here(asked.targets[0], asked.folder, asked.seconds)
    folder = asked.folder or Path(tempfile.mkdtemp(prefix="pleat-fuzz-"))
    passed = [fuzz(target, folder / target, asked.seconds) for target in asked.targets or TARGETS]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
