"""`pleat run` as a process: its child, its signals and what it prints."""

import asyncio
import json
import os
import pty
import signal
import sys

import pytest

from proxy.server import serving
from proxy.settings import Settings
from proxy.simulator import Simulator, Tariff, stand_in_summary
from tests.support.histories import agent_run, user

AGENT = """
import json, sys, urllib.request
from os import environ as env
body = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": "four" * 996}]}
headers = {"content-type": "application/json", "anthropic-version": "2023-06-01"}
for url in (env["OPENAI_BASE_URL"] + "/chat/completions", env["ANTHROPIC_BASE_URL"] + "/v1/messages"):
    print(urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)).status)
sys.exit(3)
"""
# It lists the signals that it gets, up to SIGTERM. Lower numbers are delivered first.
LISTENER = """
import signal, os
wanted = {signal.SIGINT, signal.SIGTERM}
assert not signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print("ready", flush=True)
while (number := signal.sigwait(wanted)) != signal.SIGTERM:
    print("got", number.name, flush=True)
signal.pthread_sigmask(signal.SIG_UNBLOCK, wanted)
os.kill(os.getpid(), signal.SIGTERM)
"""
TAKE_TERMINAL = """
import fcntl, os, sys, termios
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
"""
# It runs `pleat` with the given limits of open files.
LIMITED = """
import os, resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (256, int(os.environ["HARD"])))
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
"""
PARALLEL_AGENT = """
import asyncio, os, resource, aiohttp
async def call():
    body = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    async with aiohttp.request("POST", url, json=body) as reply:
        return reply.status
async def main():
    statuses = await asyncio.gather(*(call() for _ in range(200)))
    print(*resource.getrlimit(resource.RLIMIT_NOFILE), *set(statuses))
asyncio.run(main())
"""
ENDLESS_EXIT = """
import asyncio, sys
from proxy.cli import main
from proxy.compactor.engine import Engine
async def close(*_):
    print("waiting", flush=True)
    await asyncio.Event().wait()
Engine.close = close
main(sys.argv[3:])
"""
PRICED = '{"*": {"input_usd_per_mtok": 100, "output_usd_per_mtok": 0}}'


@pytest.fixture
async def provider():
    async with Simulator(prices=Tariff.of("100", "0")) as running:
        yield running


@pytest.fixture
async def start(provider, tmp_path):
    processes = []

    async def started(*command, before=(), flags=(), stdin=asyncio.subprocess.DEVNULL, **variables):
        environment = {
            "PATH": os.defpath,
            "HOME": str(tmp_path),
            "OPENAI_BASE_URL": provider.url,
            "ANTHROPIC_BASE_URL": provider.origin,
            "PLEAT_DOWNLOAD_VOCABULARY": "false",
            "PLEAT_DATA_DIR": str(tmp_path / "data"),
            "PLEAT_MODELS": PRICED,
        }
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, *before, "-m", "proxy", "run", *flags, "--", *command),
            env=environment | variables,
            stdin=stdin,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            start_new_session=True,
        )
        processes.append(process)
        return process

    yield started
    for process in processes:
        if process.returncode is None:
            os.killpg(process.pid, signal.SIGKILL)


async def ended(process):
    return [printed.decode() for printed in await asyncio.wait_for(process.communicate(), 60)]


async def next_line(process):
    return await asyncio.wait_for(process.stdout.readline(), 60)


async def test_each_run_prints_its_own_cost_and_nothing_else(start, provider, tmp_path):
    runs = [await start(sys.executable, "-c", AGENT) for _ in range(2)]
    for process in runs:
        out, err = await ended(process)
        assert (process.returncode, out) == (3, "200\n200\n")
        assert err.startswith("pleat: 2 calls, cost $0.2000, net savings $0.00.\n") and err.count("\n") == 2
    assert len(provider.calls) == 4
    assert (tmp_path / "data" / "run.log").read_text().count('"event":"call"') == 4


async def test_a_run_says_that_its_threshold_cannot_be_met(start):
    later = '{"role": "assistant", "content": "Yes?"}, {"role": "user", "content": "Go on."}]}'
    agent = AGENT.replace('"four" * 996}]}', f'"four " * 996}}, {later}')
    _, err = await ended(await start(sys.executable, "-c", agent, flags=["--threshold", "500"]))
    assert "the threshold of 500 cannot be met" in err


async def test_runs_may_share_a_tag_of_the_users(start):
    for _ in range(2):
        _, err = await ended(await start(sys.executable, "-c", AGENT, flags=["--tag", "team a/é"]))
        assert err.startswith("pleat: 2 calls, cost $0.2000") and "under the tag team a/é;" in err
    out, err = await ended(await start(sys.executable, "-c", AGENT, flags=["--tag", ".."]))
    assert not out and "choose another --tag" in err


async def test_a_pleat_that_is_already_there_is_not_doubled(start, provider, tmp_path):
    settings = Settings(port=0, upstream=provider.url, data_dir=tmp_path / "other", download_vocabulary=False)
    async with serving(settings) as origin:
        _, err = await ended(await start(sys.executable, "-c", AGENT, OPENAI_BASE_URL=f"{origin}/v1"))

    assert f"already leads to the Pleat at {origin}" in err
    assert "1 call, cost $0.1000" in err and len(provider.calls) == 2


async def test_ctrl_c_reaches_the_agent_once_and_other_signals_are_passed_on(start):
    terminal, agents_end = pty.openpty()
    process = await start(sys.executable, "-c", LISTENER, before=("-c", TAKE_TERMINAL), stdin=agents_end)
    assert await next_line(process) == b"ready\n"
    # With Pleat stopped, a second copy of the signal cannot merge with the first.
    process.send_signal(signal.SIGSTOP)
    os.write(terminal, b"\x03")
    assert await next_line(process) == b"got SIGINT\n"
    process.send_signal(signal.SIGCONT)
    process.terminate()
    out, err = await ended(process)
    assert (process.returncode, out) == (128 + signal.SIGTERM, "")
    assert "No call came through" in err
    os.close(terminal), os.close(agents_end)


async def test_an_interrupt_from_another_process_is_passed_on(start):
    process = await start(sys.executable, "-c", LISTENER)
    assert await next_line(process) == b"ready\n"
    process.send_signal(signal.SIGINT)
    process.terminate()
    assert (await ended(process))[0] == "got SIGINT\n"


async def test_a_missing_command_is_named(start):
    process = await start("no-such-agent")
    _, err = await ended(process)
    assert process.returncode == 127
    assert err == "pleat: Cannot run no-such-agent: No such file or directory; check its name and PATH.\n"


async def test_200_calls_at_once_pass_and_the_command_keeps_its_limit_of_open_files(start, provider):
    all_here, arrived = asyncio.Event(), []

    async def together(request, received):
        if received.api:
            arrived.append(received)
            if len(arrived) == 200:
                all_here.set()
            await all_here.wait()

    provider.intercept = together
    process = await start(sys.executable, "-c", PARALLEL_AGENT, before=("-c", LIMITED), HARD="1000")
    printed, told = await ended(process)
    assert printed == "256 1000 200\n" and "200 calls, " in told


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
async def test_a_signal_ends_the_wait_after_the_command_and_keeps_its_status_and_cost(start, number):
    process = await start(sys.executable, "-c", AGENT, before=("-c", ENDLESS_EXIT))
    assert [await next_line(process) for _ in range(3)][-1] == b"waiting\n"
    process.send_signal(number)
    _, told = await ended(process)
    assert process.returncode == 3 and told.startswith("pleat: 2 calls, cost $0.2")


SENDER = """
import os, sys, urllib.error, urllib.request
body, url = open(sys.argv[1], "rb").read(), os.environ["OPENAI_BASE_URL"] + "/chat/completions"
try:
    for _ in range(int(sys.argv[2])):
        request = urllib.request.Request(url, body, {"content-type": "application/json"})
        print(urllib.request.urlopen(request).headers["x-pleat-compaction"])
except urllib.error.HTTPError as refusal:
    print(refusal.code)
"""


async def test_runs_that_start_together_pass_a_cap_by_one_call_at_most(start, provider, tmp_path):
    async def slow(request, received):
        await asyncio.sleep(0.3)

    provider.intercept = slow
    (body := tmp_path / "body").write_text(json.dumps({"model": "m", "messages": [user("four " * 800)]}))
    budgets = '{"cap": {"usd": 0.5}}'
    runs = [await start(sys.executable, "-c", SENDER, body, "9", PLEAT_BUDGETS=budgets) for _ in range(8)]
    assert [out.split()[-1] for out, _ in await asyncio.gather(*map(ended, runs))] == ["429"] * 8
    assert 0.5 <= provider.billed_usd < 0.5 + float(provider.calls[0].cost_usd)


async def test_a_summary_that_a_run_began_is_finished_and_serves_the_next(start, provider, tmp_path):
    async def slow(received):
        await asyncio.sleep(3)
        return stand_in_summary(received)

    provider.summary_script, printed = slow, []
    for turns in (20, 21, 22):
        (body := tmp_path / "body").write_text(json.dumps({"model": "m", "messages": agent_run(turns)}))
        flags, wait = ["--threshold", "5k"], {"PLEAT_SUMMARY_WAIT_SECONDS": "0.1"}
        printed.append(await ended(await start(sys.executable, "-c", SENDER, body, "1", flags=flags, **wait)))
    assert "finishing a summary" in printed[0][1] and [asked.status for asked in provider.summaries] == [200]
    (body := tmp_path / "body").write_text(json.dumps({"model": "m", "messages": agent_run(40)}))
    await ended(await start(sys.executable, "-c", SENDER, body, "1", flags=flags, PLEAT_SUMMARIZER="none"))
    assert provider.summaries[0].reply.text[:40] in provider.calls[-1].prompt.text
