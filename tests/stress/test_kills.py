"""kill -9 at random moments under load, while summaries and checkpoints are being written too."""

import asyncio
import contextlib
import random
import sqlite3

from proxy.simulator import Simulator
from tests.stress.load import check_each_has_one_row, under_load
from tests.support.processes import Pleat

AGENTS = 18


async def test_no_completed_call_is_lost_to_a_kill(store_settings, size, seed):
    chance, kills, database = random.Random(seed), size(2, 20), store_settings.database
    async with (
        Simulator(recording=False) as provider,
        Pleat(provider.url, store_settings.data_dir, threshold=3000, database=database or "") as pleat,
        under_load(pleat.url, AGENTS) as load,
    ):
        for number in range(1, kills + 1):
            await load.more_calls(AGENTS)
            await asyncio.sleep(chance.uniform(0, size(0.3, 4)))
            await pleat.kill()
            if number % 5 == 0:  # and one more during start-up
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(pleat.start(), chance.uniform(0.2, 1.5))
                await pleat.kill()
            if number < kills:
                await pleat.start(loaded=False)  # raises if the store does not open
    rows = pleat.rows()
    print(f"{kills} kills: {len(load.answered):,} calls completed, and {len(load.cut_off)} were cut off")
    check_each_has_one_row(rows, load.answered)
    assert load.cut_off and not load.errors and not pleat.faults()
    assert all(row.cost_nanos is not None for row in rows)
    if not database:
        with contextlib.closing(sqlite3.connect(store_settings.data_dir / "pleat.db")) as connection:
            assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
