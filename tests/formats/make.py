"""Archive a data folder of the current format, when that is released: python -m tests.formats.make"""

import asyncio
import json
import shutil
from pathlib import Path

from proxy.server import serving
from proxy.settings import Settings
from proxy.simulator import APIS, Client, Simulator, coding_run
from proxy.store.journal import Journal
from proxy.store.migrations import MIGRATIONS
from proxy.store.records import CallRecord

SETTINGS = {
    "threshold": 3000,
    "transcripts": True,
    "download_vocabulary": False,
    "discover_window": False,
    "port": 0,
}


async def make(folder):
    """calls.json has each format's last request, and what was forwarded for it."""
    calls = {}
    async with Simulator() as provider:
        settings = Settings(data_dir=folder / "data", upstream=provider.url, **SETTINGS)
        async with serving(settings) as origin:
            for api in APIS:
                run = coding_run(14, file_functions=8, thinking=True)
                provider.script = run.script
                async with Client(f"{origin}/v1", api=api) as client:
                    for history in run.histories():
                        answer = await client.send(history, run.tools, headers={"x-pleat-conversation": api})
                assert not answer.headers["x-pleat-compaction"].startswith("none")
                calls[api] = {"sent": answer.sent.decode(), "forwarded": provider.calls[-1].raw.decode()}
    waiting = CallRecord(id="waiting", at_ms=1, conversation="journal", cost_source="provider", cost_nanos=5)
    Journal(settings).append(waiting)
    (folder / "calls.json").write_text(json.dumps(calls))


if __name__ == "__main__":
    version = Path(__file__).parent / str(len(MIGRATIONS))
    version.mkdir()
    asyncio.run(make(version))
    shutil.make_archive(str(version), "gztar", version, owner="root", group="root")
    shutil.rmtree(version)
