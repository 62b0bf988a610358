"""Hold `pleat replay` against what a real agent was billed, and against what Pleat saves it live.

async def work(home, provider, url):     # the same steps each time; `url` ends in /v1
    provider.script = ...
    await Pi(installs, home, url).say("Go.")

runs = await run_twice(work, tmp_path, threshold=20_000)
runs.check_books("pi")
runs.check_saving()
"""

import asyncio
import json
import os
import sys
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from proxy.replay import offline_proxy
from proxy.settings import load_settings
from proxy.simulator import Simulator, Tariff

PRICES = Tariff.of("2", "10", cache_read="0.2", cache_write="2.5", long_cache_write="4")
_PRICE_TABLE = """[models."*"]
input_usd_per_mtok = 2
output_usd_per_mtok = 10
cache_read_usd_per_mtok = 0.2
cache_write_usd_per_mtok = 2.5
long_cache_write_usd_per_mtok = 4
"""


async def replayed(home, *arguments, **variables):
    """The JSON of `pleat replay`, for a user with this home and no other variables than these."""
    kept = {name: os.environ[name] for name in ("TIKTOKEN_CACHE_DIR",) if name in os.environ}
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "proxy", "replay", "--json", "--time-limit=0", *map(str, arguments)),
        cwd=home,
        env={"HOME": str(home), "PATH": os.defpath} | kept | variables,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )
    printed, errors = await process.communicate()
    assert process.returncode == 0, errors.decode() + printed.decode()[-3000:]
    return json.loads(printed, parse_float=Decimal)


@dataclass
class Runs:
    home: Path
    """Of the run without Pleat."""
    direct: Simulator
    proxied: Simulator
    replay: dict

    def check_books(self, agent, unlogged=lambda received: False):
        """Each call was found once, at the simulator's bill. `unlogged` tells those that the agent omits."""
        paid = [received for received in self.direct.calls if received.usage]
        logged = [received for received in paid if not unlogged(received)]
        (found,) = self.replay["agents"]
        print(f"{agent}: {found['calls']} of {len(paid)} calls logged, ${found['recorded_usd']}")
        assert (found["agent"], self.replay["read_in_part"]) == (agent, [])
        assert found["calls"] == len(logged)
        assert found["recorded_usd"] == sum(received.cost_usd for received in logged)

    def check_saving(self):
        """Pleat compacted, and the replay foretold the bill, which a tight threshold can also raise."""
        live = float(1 - self.proxied.billed_usd / self.direct.billed_usd)
        predicted = float(self.replay["totals"]["saved_share"])
        print(f"saved live {live:.1%}, predicted {predicted:.1%}")
        direct, proxied = (sum(call.tokens for call in side.calls) for side in (self.direct, self.proxied))
        assert proxied < 0.8 * direct
        assert abs(predicted - live) <= 0.05


async def run_twice(work, folder, *, threshold="auto", variables=lambda home: {}, **options):
    """Do the work straight against the simulator and through Pleat, then replay the first run's logs.

    `variables` gives what replay needs in its environment to find them. `options` go to the simulator.
    """
    config = folder / "pleat.toml"
    config.write_text(f"threshold = {json.dumps(threshold)}\n{_PRICE_TABLE}")
    settings = load_settings(config, {"data_dir": folder / "data"}, environ={})
    home, other_home = folder / "home-1", folder / "home-2"
    async with Simulator(prices=PRICES, **options) as direct:
        await work(home, direct, direct.url)
    async with (
        Simulator(prices=PRICES, **options) as proxied,
        offline_proxy(settings, proxied.url, proxied.clock) as proxy,
    ):
        await work(other_home, proxied, f"{proxy.origin}/v1")
    return Runs(home, direct, proxied, await replayed(home, "--config", config, **variables(home)))
