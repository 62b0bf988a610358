"""How fast a ledger is written and read, and whether calls in flight notice.

    python -m benchmarks.ledger [--rows 1000000] [--data-dir DIR] [--database URL]

It fills a ledger with made-up rows, starts a real `pleat serve` on it in front of the simulated provider,
and times the dashboard's overview, with and without filters, each other route and each reporting command.
It then sends calls one after another, in alternating rounds with and without that reading. The provider
answers at once, so any delay shows in full. Last, it times the writing of calls to an empty SQLite ledger.
"""

import argparse
import asyncio
import os
import random
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from functools import partial
from itertools import chain, islice
from pathlib import Path
from urllib.parse import urlencode

import aiohttp

from proxy.compaction import CheckpointRecord, Prefix
from proxy.reports.periods import now_ms
from proxy.server.admin import token_of
from proxy.settings import Settings
from proxy.simulator import Client, Simulator, coding_run
from proxy.store import DAY_MS, Scope, open_store
from proxy.store.records import CallRecord, EventRecord, StartRecord
from tests.support.processes import Pleat, without_settings

DAYS, TAGS, CALLERS, PROJECTS, MEAN_CALLS, COMPACTED_EVERY_TURNS = 120, 40, 100, 60, 25, 40
VERBS = ["Fix", "Review", "Explain", "Simplify", "Profile", "Port"]
TOPICS = "invoice refund coupon parcel tariff receipt basket depot login search export upload audit billing"
MODELS = "gpt-5 gpt-5-mini gpt-4.1 gpt-4o claude-sonnet-4-5 claude-haiku-4-5 o3 o4-mini"
BUDGETS = {
    "monthly": {"usd": 1_000_000, "period": "month"},
    "runaway": {"usd": 1000, "per": "conversation"},
    "teams": {"usd": 10_000, "per": "tag", "period": "day"},
}
FILTERED = {
    "all time, one tag": {"tag": "team-7"},
    "all time, one model": {"model": "gpt-5"},
    "all time, one project": {"project": "/srv/project-7"},
    "all time, three filters": {"tag": "team-7", "model": "gpt-5", "project": "project-7"},
    "all time, no project": {"project": "(none)"},
    "a search that finds none": {"q": "zebra"},
    "a search that finds 2%": {"q": "refund fix"},
    "a search that finds 17%": {"q": "fix"},
    "a search that finds half": {"q": "po"},
    "a search that finds 63%": {"q": "f"},
    "a search that finds all": {"q": "tests"},
    "finds 2%, one tag": {"q": "refund fix", "tag": "team-7"},
    "finds half, one model": {"q": "po", "model": "gpt-5"},
    "finds all, three filters": {"q": "tests", "tag": "team-7", "model": "gpt-5", "project": "project-7"},
}
ROUTES = [
    *(f"report?by={by}" for by in ("model", "tag", "caller", "day", "conversation", "turn", "project")),
    *("conversations?order=recent", "conversation?name=last", "calls", "calls?tag=nobody", "avoidable"),
    *("errors", "events?model=o3", "holdout", "holdout?since=30d", "labels", "budgets", "quotas", "stops"),
]
COMMANDS = [
    *("report", "report --since 30d", "report --by tag --json", "report --tag team-7", "report --by turn"),
    *("report --by conversation --json", "show", "errors", "status", "export --since 1d"),
    "export --since 1d --format jsonl",
]


def made_up_conversations(rows):
    """The records of each conversation, until there are so many calls."""
    source, start_ms = random.Random(0), now_ms() - (DAYS + 0.1) * DAY_MS
    made = 0
    while made < rows:
        at_ms, name = int(start_ms + made / rows * DAYS * DAY_MS), f"{source.getrandbits(48):012x}"
        tag, caller = f"team-{source.randrange(TAGS)}", f"caller-{source.randrange(CALLERS)}"
        labels, model = {"conversation": name, "tag": tag, "caller": caller}, source.choice(MODELS.split())
        title = (
            f"{source.choice(VERBS)} the {' '.join(source.sample(TOPICS.split(), 2))} code, and run the tests"
        )
        project = f"/srv/project-{source.randrange(PROJECTS)}"
        group = "held_out" if source.random() < 0.2 else "compacted"
        records = [StartRecord(name, at_ms, caller, agent="codex", project=project, title=title)]
        for turn in range(1, 1 + min(rows - made, 1 + int(source.expovariate(1 / MEAN_CALLS)))):
            made, at_ms = made + 1, at_ms + source.randrange(2000, 40_000)
            cached, fresh, output = 900 * turn, source.randrange(2000), source.randrange(600)
            call = CallRecord(
                id=f"{at_ms:011x}{made:014x}",
                at_ms=at_ms,
                turn=turn,
                thread="main",
                request_model=model,
                status=200,
                usage_source="reported",
                cost_source="catalogue",
                cache_read_tokens=cached,
                uncached_tokens=fresh,
                output_tokens=output,
                cost_nanos=cached * 125 + fresh * 1250 + output * 10_000,
                saved_nanos=cached * 40,
                tokens_original=cached + fresh,
                outcome="error" if source.random() < 0.005 else "ok",
                cache_miss_cause="expired" if source.random() < 0.01 else "",
                cache_miss_nanos=fresh,
                tool_set=f"tools of {caller}" if turn > 1 else "",
                holdout_group=group,
                holdout_ppm=200_000,
                holdout_due=turn >= COMPACTED_EVERY_TURNS,
                **labels,
            )
            records.append(call)
            if turn % COMPACTED_EVERY_TURNS == 0:
                records += [
                    checkpoint_at(call),
                    EventRecord(id=call.id, at_ms=at_ms, kind="compaction_done", **labels),
                ]
        yield records


def checkpoint_at(call):
    return CheckpointRecord(
        **{name: getattr(call, name) for name in ("id", "at_ms", "conversation", "turn")},
        **dict.fromkeys(
            ("generation", "messages_before", "messages_after", "tokens_before", "tokens_after"), 1
        ),
        **dict.fromkeys(("reason", "text", "summary", "digest"), ""),
        call_id=call.id,
        prefix=Prefix(call.conversation, call.id, call.turn),
        method="summary",
        result_hashes=b"",
        layout=b"",
    )


def fill(settings, rows):
    with open_store(settings) as store:
        with store.read() as reader:
            present = reader.totals(Scope()).calls
        if present:
            print(f"The ledger has {present:,} rows already, and is used as it is.")
            return
        conversations, seconds, cpu_seconds = made_up_conversations(rows), 0.0, 0.0
        while batch := list(chain.from_iterable(islice(conversations, 20))):
            started, cpu_started = time.perf_counter(), time.process_time()
            store.write(batch)
            seconds += time.perf_counter() - started
            cpu_seconds += time.process_time() - cpu_started
        with store.read() as reader:
            count = len(reader.recent(Scope()))
    print(f"Wrote {rows:,} rows of {count:,} conversations in {seconds:.0f} s ({cpu_seconds:.0f} s of CPU).")


async def overview(session, since, **filters):
    """The requests that the page makes."""

    def filtered(route, **query):
        return get(
            session, f"{route}?{urlencode({'since': since, 'tz': 'Europe/Berlin', **filters, **query})}"
        )

    await asyncio.gather(
        filtered("overview"),
        filtered("conversations", limit=8),
        get(session, f"labels?since={since}"),
        filtered("events", limit=5),
        filtered("report", by="project", limit=6),
    )


async def open_tab(session):
    """One refresh, and the pause that the page leaves before the next."""
    await asyncio.sleep(max(2, 10 * await seconds_for(overview(session, ""))))


async def get(session, route):
    async with session.get(f"/pleat/api/{route}") as reply:
        await reply.read()


async def command(words, flags):
    arguments = [sys.executable, "-m", "proxy", *words.split(), *flags]
    process = await asyncio.create_subprocess_exec(
        *arguments, env=without_settings(), stdout=asyncio.subprocess.DEVNULL
    )
    if await process.wait():
        raise SystemExit(f"pleat {words} failed")


async def seconds_for(work):
    started = time.perf_counter()
    await work
    return time.perf_counter() - started


async def wall_and_cpu_seconds(work, server):
    """The processor's time is that of the server and of any command together."""

    def used():
        return server.cpu_seconds() + os.times().children_user + os.times().children_system

    before = used()
    return await seconds_for(work), used() - before


async def repeat_until(end, work):
    while work and time.perf_counter() < end:
        await work()


async def latencies(client, loads, rounds=5, round_seconds=2.0):
    """The seconds that each call took, by what ran beside it."""
    run = coding_run(turns=12, seed=1)
    body = client.body(list(run.histories())[-1], run.tools)
    found = defaultdict(list)
    for _ in range(rounds):
        for name, load in loads.items():
            end = time.perf_counter() + round_seconds
            reading = asyncio.create_task(repeat_until(end, load))
            while time.perf_counter() < end:
                started = time.perf_counter()
                answer = await client.post(body)
                found[name].append(time.perf_counter() - started)
                assert answer.status == 200, answer.body
                await asyncio.sleep(0.005)
            await reading
    return found


async def measure(data_dir, database):
    flags = ["--data-dir", data_dir, "--database", database]
    async with (
        Simulator(recording=False) as provider,
        Pleat(provider.url, data_dir, database=database, budgets=BUDGETS) as server,
        aiohttp.ClientSession(
            server.origin,
            headers={"authorization": f"Bearer {token_of(Settings(data_dir=data_dir))}"},
            raise_for_status=True,
        ) as session,
    ):
        readings = {
            "overview, 24 hours": lambda: overview(session, "24h"),
            "overview, 30 days": lambda: overview(session, "30d"),
            "overview, all time": lambda: overview(session, ""),
            **{name: partial(overview, session, "", **filters) for name, filters in FILTERED.items()},
            **{route: partial(get, session, route) for route in ROUTES},
            **{f"pleat {words}": partial(command, words, flags) for words in COMMANDS},
        }
        print(f"\n{'Reading':40}{'median of 3':>12}{'CPU':>12}")
        for name, reading in readings.items():
            times = [await wall_and_cpu_seconds(reading(), server) for _ in range(3)]
            seconds, cpu_seconds = map(statistics.median, zip(*times, strict=True))
            print(f"{name:40}{seconds:10.2f} s{cpu_seconds:10.2f} s", flush=True)
        loads = {
            "nothing": None,
            "an open tab, all time": lambda: open_tab(session),
            "overviews without pause": readings["overview, all time"],
            "reports without pause": readings["pleat report"],
        }
        async with Client(server.url, model="gpt-4o") as client:
            print_latencies(await latencies(client, loads))


def print_latencies(found):
    cuts = {name: statistics.quantiles(seconds, n=100) for name, seconds in found.items()}
    print(f"\n{'Calls beside':28}{'median':>12}{'ratio':>7}{'99th':>12}{'ratio':>7}")
    for name, own in cuts.items():
        cells = (f"{own[at] * 1000:9.2f} ms{own[at] / cuts['nothing'][at]:7.2f}" for at in (49, 98))
        print(f"{name:28}{''.join(cells)}")


def time_writing(data_dir, batches=80, size=250):
    """Each call begins a conversation, which is the dearest kind to write."""
    seconds = []
    with open_store(Settings(data_dir=data_dir)) as store:
        for _ in range(batches):
            records, at_ms = [], now_ms()
            for _ in range(size):
                name, key = os.urandom(8).hex(), os.urandom(16).hex()
                labels = {"conversation": name, "task": key[:16], "caller": "ann", "request_model": "gpt-5"}
                usage = {"uncached_tokens": 900, "output_tokens": 40, "cost_nanos": 10**6}
                records += [
                    StartRecord(name, at_ms, "ann", key, key, title="Say hello"),
                    CallRecord(id=f"{at_ms:011x}{key[:14]}", at_ms=at_ms, turn=1, **labels, **usage),
                ]
            started = time.process_time()
            store.write(records)
            seconds.append(time.process_time() - started)
    each_us = statistics.median(seconds) / size * 1e6
    print(f"\nWriting a first call and its start, {size} at a time: {each_us:.0f} µs of CPU")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--data-dir", type=Path, help="keep the made-up ledger here, and use it again")
    parser.add_argument("--database", default="", help="the URL of an empty PostgreSQL database")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        settings = Settings(data_dir=given.data_dir or Path(scratch, "data"), database=given.database)
        fill(settings, given.rows)
        asyncio.run(measure(settings.data_dir, given.database))
        time_writing(Path(scratch, "written"))


if __name__ == "__main__":
    main()
