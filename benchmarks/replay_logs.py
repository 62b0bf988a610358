"""Time `pleat replay` on a made-up home with 500 MB of Claude Code's and Codex's logs, and weigh its memory.

With `--one-file`, all of it is one session that has compacted itself many times.
"""

import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.traffic import conclude, failed
from tests.support.agent_logs import ClaudeLog, CodexLog, claude_session, codex_session, coding_messages

_BYTES = 500 * 10**6
_MOST_SECONDS, _MOST_MB = 60, 500
_TURNS = (4, 8, 15, 30, 50, 80, 120, 170)


def write_logs(home: Path, *, one_file: bool) -> int:
    """Returns the number of calls."""
    chance, runs = random.Random(1), {turns: coding_messages(turns, turns) for turns in _TURNS}
    size_bytes = calls = 0
    while size_bytes < _BYTES:
        turns, name = chance.choice(_TURNS), f"s{calls}"
        options = {"project": f"/work/project-{chance.randrange(12)}", "hours_ago": chance.uniform(3, 160)}
        pauses = [chance.choices((8, 40, 900), (80, 18, 2))[0] for _ in range(turns)]
        if one_file:
            log = ClaudeLog(name, hours_ago=160 - calls / 1000)
            log.line("system", subtype="compact_boundary")
            claude_session(log, runs[turns], pauses=[3] * turns)
            path = ClaudeLog("one").home_path(home)
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a") as file:
                size_bytes += sum(
                    file.write(json.dumps(r | {"sessionId": "one"}) + "\n") for r in log.records
                )
        else:
            if chance.random() < 0.7:
                log = claude_session(ClaudeLog(name, **options), runs[turns], pauses=pauses)
            else:
                log = codex_session(CodexLog(name, **options), runs[turns])
            size_bytes += log.save(log.home_path(home)).stat().st_size
        calls += turns
    return calls


def measure() -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        calls = write_logs(Path(folder), one_file="--one-file" in sys.argv)
        environment = {"HOME": folder, "TIKTOKEN_CACHE_DIR": os.environ.get("TIKTOKEN_CACHE_DIR", "")}
        command, start = [sys.executable, "-m", "proxy", "replay", "--json"], time.monotonic()
        document = json.loads(
            subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
        )
        seconds = time.monotonic() - start
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    most_mb = used.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    found, totals, sample = document["found"], document["totals"], document["sample"]
    print(f"{found['bytes'] / 1e6:.0f} MB in {found['logs']:,} logs: {totals['calls']:,} of {calls:,} calls")
    print(f"{seconds:.0f} s, of which {used.ru_utime + used.ru_stime:.0f} s of CPU; at most {most_mb:.0f} MB")
    print(f"Played {sample['played']} of {sample['stretches']:,} stretches")
    print(f"Saved ${totals['net_saved_usd']} ± {totals['net_margin_usd']} of ${totals['recorded_usd']:,.0f}")
    return failed(
        {
            f"it took over {_MOST_SECONDS} s": seconds < _MOST_SECONDS,
            f"it took over {_MOST_MB} MB": most_mb < _MOST_MB,
            "not every call was found": totals["calls"] == calls,
            "no saving was estimated": bool(totals["saved_usd"]),
        }
    )


if __name__ == "__main__":
    conclude(measure())
