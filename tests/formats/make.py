"""Archive a data folder of the current format, when that is released: python -m tests.formats.make"""

import asyncio
import json
import shutil
from pathlib import Path

from msgspec.structs import replace

from proxy.cli.serve import with_variables
from proxy.cli.service import ServeJob, Systemd, default_env_file
from proxy.connecting import records
from proxy.connecting.files import EditedFile
from proxy.server import serving
from proxy.settings import Settings
from proxy.simulator import APIS, Client, Simulator, coding_run
from proxy.store import Erasure, open_store
from proxy.store.journal import Journal
from proxy.store.migrations import MIGRATIONS
from proxy.store.records import CallRecord, QuotaRecord, ScoreRecord, Stop
from proxy.textfile import write_privately
from proxy.upstream.catalogue import Catalogue

SETTINGS = {
    "threshold": 3000,
    "transcripts": True,
    "download_vocabulary": False,
    "discover_window": False,
    "port": 0,
}
HOLDOUT_SHARE = 0.1
GROUPS = {"chat": "compacted", "responses": "compacted", "messages": "compacted", "held-22": "held_out"}
MODEL = {"id": "listed", "match": {"equals": "listed"}, "prices": {"input_mtok": 1000, "output_mtok": 2000}}
PRICES = [
    {"id": "openai", "name": "OpenAI", "api_pattern": "x", "model_match": MODEL["match"], "models": [MODEL]}
]
AGENTS_SETTINGS = '# My own.\nmodel = "gpt-5"\n'
SECRETS = {"UPSTREAM_KEY": "made up"}


async def make(folder):
    """calls.json has each conversation's last request, and what was forwarded for it."""
    calls = {}
    async with Simulator() as provider:
        settings = Settings(
            data_dir=folder / "data", upstream=provider.url, holdout_share=HOLDOUT_SHARE, **SETTINGS
        )
        async with serving(settings) as origin:
            for name, group in GROUPS.items():
                run = coding_run(14, file_functions=8, thinking=True)
                provider.script = run.script
                async with Client(f"{origin}/v1", api=api_of(name)) as client:
                    for history in run.histories():
                        answer = await client.send(history, run.tools, headers={"x-pleat-conversation": name})
                assert answer.headers["x-pleat-compaction"].startswith("none") == (group == "held_out")
                calls[name] = {"sent": answer.sent.decode(), "forwarded": provider.calls[-1].raw.decode()}
    with open_store(settings) as store:
        store.write(
            [
                CallRecord(
                    id="gone", at_ms=1, purpose="extra", end_user="gone", cost_source="provider", cost_nanos=7
                )
            ]
        )
        store.forget(Erasure("end_user", "gone"))
        store.add_stop(Stop("tag", "stopped", 1))
        store.write([QuotaRecord("me", "claude", 300, 250_000, None, 1)])
        store.write([ScoreRecord(at_ms=1, conversation="chat", score=0.5, success=True)])
    waiting = CallRecord(id="waiting", at_ms=1, conversation="journal", cost_source="provider", cost_nanos=5)
    Journal(settings).append(waiting)
    Catalogue(settings.data_dir).replace(json.dumps(PRICES).encode())
    add_service({"XDG_CONFIG_HOME": str(folder.absolute() / "config")})
    add_connection(folder)
    (folder / "calls.json").write_text(json.dumps(calls))


def api_of(conversation):
    return conversation if conversation in APIS else "chat"


def add_connection(folder):
    """What `pleat connect` leaves, with a path that starts at the folder."""
    (folder / "agent.toml").write_text(AGENTS_SETTINGS)
    (file := EditedFile(folder / "agent.toml")).set(("openai_base_url",), "http://127.0.0.1:8787/v1")
    change = replace(file.change(), path="agent.toml")
    file.save()
    records.save({"codex": [change]}, {"XDG_CONFIG_HOME": str(folder.absolute() / "config")})


def add_service(environ):
    """The files that `pleat service install --save-secrets` leaves."""
    manager, env_file = Systemd(environ), default_env_file(environ)
    job = ServeJob(["pleat"], [], {}, None, Settings(data_dir="/data"), env_file, SECRETS, [])
    write_privately(manager.path, manager.render(job).encode())
    write_privately(env_file, with_variables("", SECRETS).encode())


if __name__ == "__main__":
    version = Path(__file__).parent / str(len(MIGRATIONS))
    version.mkdir()
    asyncio.run(make(version))
    shutil.make_archive(str(version), "gztar", version, owner="root", group="root")
    shutil.rmtree(version)
