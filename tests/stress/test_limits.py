"""Long runs with default settings, under limits of the provider's that Pleat is not told."""

import hashlib

import pytest

from proxy.history.message import Message, Role
from proxy.simulator import Client, Limits, Simulator, coding_run
from tests.support.histories import prose
from tests.support.processes import Pleat
from tests.support.screenshots import take_screenshots

WINDOW_TOKENS = {"small": 32_000, "large": 1_000_000}


async def coding(client, provider, turns):
    run = coding_run(turns, seed=1)
    provider.script = run.script
    for number, history in enumerate(run.histories()):
        yield number, await client.send(history, run.tools)


@pytest.mark.parametrize("name", ["bytes", "nginx", "images", "rate"])
async def test_a_limit_is_learned_from_a_refusal_or_two(name, tmp_path, size):
    image_bytes = size(30_000, 10**6)
    api, limits = {
        "bytes": ("messages", Limits(body_bytes=size(600_000, 32 * 10**6))),
        "nginx": ("chat", Limits(body_bytes=size(300_000, 10 * 2**20), behind_nginx=True)),
        "images": ("responses", Limits(images=20)),
        "rate": ("chat", Limits(tokens_per_minute=30_000)),
    }[name]
    async with (
        Simulator(limits=limits, recording=False) as provider,
        Pleat(provider.url, tmp_path / "data") as pleat,
        Client(pleat.url, api=api, stream=True) as client,
    ):
        if name == "rate":
            calls = coding(client, provider, size(60, 200))
        else:
            calls = take_screenshots(client, provider, size(40, 100), image_bytes)
        compactions = 0
        async for _, answer in calls:
            assert not answer.error
            if answer.headers["x-pleat-compaction"].startswith("compacted"):
                compactions += 1
        rows, memory_mb = pleat.rows(), pleat.memory_mb("VmHWM")
    refusals = sum(row.outcome == "error" for row in rows)
    summaries = sum(row.purpose == "summary" for row in rows)
    print(
        f"{name}: {refusals} refusals, {compactions} compactions, {summaries} summaries, {memory_mb:.0f} MB"
    )
    assert refusals in (1, 2) and not pleat.faults()


async def test_callers_with_different_windows_send_what_they_send_alone(tmp_path, size):
    run, limits = coding_run(size(50, 100), seed=1), Limits(window_tokens_by_key=WINDOW_TOKENS)
    histories = [*run.histories(), [Message(Role.USER, (prose(size(40_000, 400_000)),))]]

    async def hashes_sent_by(*keys):
        sent = {key: [] for key in keys}

        async def note(request, received):
            sent[received.credential].append(hashlib.sha256(received.raw).digest())

        # No summary is bought, since the call that first finds it ready would depend on timing.
        async with (
            Simulator(limits=limits, intercept=note, recording=False) as provider,
            Pleat(provider.url, tmp_path / "-".join(keys), summarizer="none") as pleat,
            Client(pleat.url, api="messages") as client,
        ):
            for history in histories:
                for client.key in keys:
                    assert not (await client.send(history, run.tools)).error
        return sent

    together = await hashes_sent_by("small", "large")
    assert together == await hashes_sent_by("small") | await hashes_sent_by("large")
