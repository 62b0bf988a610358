"""Reloads under load, by the command and by SIGHUP in turn. No call may fail, and each worker follows."""

import signal

import aiohttp

from proxy.simulator import Simulator
from tests.stress.load import check_each_has_one_row, under_load
from tests.support.processes import Pleat, children
from tests.support.proxy import eventually

AGENTS = 9
STEADY_KEY = "the agents' own key"


def settings_text(number, upstream):
    return f"""upstream = "{upstream}"
threshold = {3000 + 100 * number}
client_keys = {{ agents = "{STEADY_KEY}", probe = "probe-key-{number}" }}
budgets.all.usd = {100_000 + number}
models."*" = {{ input_usd_per_mtok = {1 + number}, output_usd_per_mtok = 1 }}
"""


async def takes_key(server, key):
    """On a connection of its own, so that any worker may get it."""
    async with aiohttp.request("GET", f"{server.url}/models", headers={"x-pleat-key": key}) as reply:
        return b"client_keys" not in await reply.read()


async def reload_by_signal(server):
    def reloads():
        return server.log_path.read_text().count("the settings were reloaded")

    before = reloads()
    server.process.send_signal(signal.SIGHUP)
    await eventually(lambda: reloads() > before)


async def test_every_worker_reloads_under_load(pleat, tmp_path, size):
    file, workers = tmp_path / "pleat.toml", size(2, 3)
    async with Simulator(recording=False) as even, Simulator(recording=False) as odd:
        file.write_text(settings_text(0, even.url))
        async with Pleat("", tmp_path / "data", config=file, workers=workers) as server:
            processes = children(server.process.pid)
            async with under_load(server.url, AGENTS, {"x-pleat-key": STEADY_KEY}) as load:
                for number in range(1, size(2, 20) + 1):
                    await load.more_calls(2 * AGENTS)
                    file.write_text("threshold = [")
                    await pleat("reload", status=1)
                    file.write_text(settings_text(number, (odd if number % 2 else even).url))
                    await (pleat("reload") if number % 2 else reload_by_signal(server))
                    assert all([await takes_key(server, f"probe-key-{number}") for _ in range(5 * workers)])
            assert not await takes_key(server, "probe-key-0")
            assert children(server.process.pid) == processes
            server.process.terminate()
            await server.process.wait()
    print(f"{len(load.answered):,} calls")
    check_each_has_one_row(server.rows(), load.answered)
    assert not (load.errors or load.cut_off or load.refused_connections or server.faults())
    assert min(even.requests_seen, odd.requests_seen) > AGENTS
