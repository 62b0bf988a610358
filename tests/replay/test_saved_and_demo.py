"""`pleat replay` and `pleat demo`, through the real proxy."""

import asyncio
import json
import os
import pty
import re
import signal
import sys
from decimal import Decimal

import aiohttp
import pytest

from proxy.errors import UserError
from proxy.history.message import Message, Role, ToolCall, ToolResult
from proxy.replay import Replay, ReplayOptions
from proxy.replay.offline import load_tokenizer
from proxy.server import serving
from proxy.settings import Settings, Threshold
from proxy.simulator import APIS, Client, Simulator, coding_run, request_body
from tests.support.log_reading import save, saved_conversations
from tests.support.proxy import eventually

PRICE = {"input_usd_per_mtok": 2, "output_usd_per_mtok": 10, "cache_read_usd_per_mtok": "0.2"}


def log_of(turns, api="chat", pause_seconds=5):
    run = coding_run(turns, seed=4, file_functions=12, thinking=True)
    body = request_body(api, run.messages, run.tools, model="m")
    items = body.get("messages") or body["input"]
    return body | {"seconds": [at * pause_seconds for at in range(len(items))]}


async def replay(bodies, settings, thresholds=(), model=""):
    home = settings.data_dir.parent
    paths = [save(home / f"run-{number}.json", body) for number, body in enumerate(bodies)]
    return await Replay(
        ReplayOptions(home=home, paths=paths, thresholds=thresholds, model=model), settings
    ).play()


@pytest.fixture
def settings(tmp_path):
    return Settings(data_dir=tmp_path / "data", models={"m": PRICE}, download_vocabulary=False)


@pytest.mark.parametrize("api", APIS)
async def test_thresholds_are_compared_on_one_direct_bill(settings, api):
    document = await replay([log_of(40, api)], settings, [Threshold(500_000), Threshold(6000)])
    untouched, compacted = (result["totals"] for result in document["results"])
    assert untouched["pleat_usd"] == untouched["direct_usd"] == compacted["direct_usd"] > 0
    assert (untouched["compactions"], untouched["names_in_view"], untouched["lines_in_view"]) == (0, 1, 1)
    assert compacted["compactions"] >= 2 and compacted["summary_usd"] > 0 and not compacted["failed_calls"]
    assert compacted["pleat_largest_prompt_tokens"] < compacted["direct_largest_prompt_tokens"] / 2


async def test_a_reread_is_charged_one_more_call_and_its_text(settings):
    """The last reply edits a file that was read at the start, and has long been folded."""
    run = coding_run(40, seed=4, file_functions=12)
    notes = "\n".join(f"Note {number} on the tariffs, which nothing else repeats." for number in range(400))
    read = ToolCall("first", "read_file", json.dumps({"path": "notes.txt"}))
    change = {"path": "notes.txt", "old_text": notes.splitlines()[200], "new_text": "Gone."}
    run.messages[2:2] = [
        Message(Role.ASSISTANT, calls=(read,)),
        Message(Role.TOOL, results=(ToolResult("first", notes),)),
    ]
    edit = Message(Role.ASSISTANT, calls=(ToolCall("last", "edit_file", json.dumps(change)),))
    bodies = [
        request_body("chat", [*run.messages[:-1], last], model="m") for last in (run.messages[-1], edit)
    ]
    plain, editing = (await replay(bodies, settings, [Threshold(12_000)]))["results"][0]["logs"]
    assert editing["rereads"] == plain["rereads"] + 1
    text_usd = Decimal(load_tokenizer(settings).count(notes)) * 2 / 10**6
    output_usd, most_prompt_usd = Decimal("0.001"), Decimal(12_000) * Decimal("0.2") / 10**6
    assert 0 < editing["reread_usd"] - plain["reread_usd"] - text_usd - output_usd < most_prompt_usd
    assert editing["net_saved_usd"] == editing["saved_usd"] - editing["reread_usd"]


async def test_a_bad_file_is_left_out_with_a_note_and_the_rest_is_replayed(settings, tmp_path):
    good = save(tmp_path / "chats/good.json", log_of(3))
    save(tmp_path / "chats/unanswered.json", [{"role": "user", "content": "Hello?"}])
    save(tmp_path / "chats/older/nested.json", log_of(2))
    (tmp_path / "chats/cut.json").write_text(good.read_text()[:-50])
    (tmp_path / "chats/good.jsonl").write_text("name,cost\n")
    for paths in ([good.parent], [*sorted(good.parent.glob("*.*")), tmp_path / "missing.json"]):
        document = await Replay(ReplayOptions(home=tmp_path, paths=paths), settings).play()
        assert [row["log"] for row in document["results"][0]["logs"]] == ["good.json"]
        notes = "\n".join(document["notes"])
        assert "unanswered.json: it holds no reply" in notes and "cut.json: line 1: a half-written" in notes
        assert "good.jsonl: line 1: text that is not JSON" in notes
        assert "missing.json: cannot be read" in notes or "nested.json" in document["read_in_part"][0]["file"]


async def test_long_pauses_empty_the_cache(settings):
    document = await replay([log_of(12), log_of(12, pause_seconds=3600)], settings)
    brisk, slow = document["results"][0]["logs"]
    assert slow["direct_cache_hit_rate"] == 0 and brisk["direct_cache_hit_rate"] > 0.5
    assert slow["direct_usd"] > brisk["direct_usd"]


async def test_failed_calls_are_not_counted_as_savings(settings):
    totals = (await replay([log_of(3)], settings.model_copy(update={"context_window": 50})))["results"][0][
        "totals"
    ]
    assert totals["failed_calls"] == 3 and totals["saved_usd"] is None and totals["first_error"]


async def test_a_model_needs_a_price(settings):
    with pytest.raises(UserError, match="No price is known for 'made-up'"):
        await replay([log_of(3)], settings, model="made-up")


async def test_nothing_that_the_settings_name_is_contacted(tmp_path, monkeypatch):
    async with Simulator() as real:
        monkeypatch.setenv("http_proxy", real.origin)
        monkeypatch.setenv("no_proxy", "")
        settings = Settings(
            data_dir=tmp_path / "data",
            database=f"postgresql://127.0.0.1:{real.port}/ledger",
            upstream=real.url,
            anthropic_upstream=real.origin,
            summarizer_upstream=real.url,
            summarizer_key_env="UNSET_KEY",
            webhook_url=real.url,
            upstreams={"work": {"url": real.url, "serves": ["m"], "models": {"m": PRICE}}},
            budgets={"tiny": {"usd": "0.0001"}},
            client_keys={"me": "secret-key"},
            threshold="6k",
        )
        totals = (await replay([log_of(30)], settings))["results"][0]["totals"]
    assert totals["summary_calls"] and not totals["failed_calls"]
    assert not real.received and not settings.data_dir.exists()


@pytest.mark.parametrize("api", APIS)
async def test_pleats_own_transcripts_are_read_with_their_timing(settings, api):
    run, now = coding_run(5, file_functions=2), [1_800_000_000]
    async with Simulator(script=run.script) as provider:
        recording = settings.model_copy(update={"port": 0, "upstream": provider.url, "transcripts": True})
        async with (
            serving(recording, clock=lambda: now[0]) as origin,
            Client(f"{origin}/v1", api, "m") as client,
        ):
            for history in run.histories():
                now[0] += 70
                await client.send(history, run.tools)
    folder = settings.data_dir / "transcripts"
    document = await Replay(ReplayOptions(home=folder, paths=[folder]), settings).play()
    assert (document["results"][0]["totals"]["calls"], document["notes"]) == (5, [])
    (log,) = saved_conversations(next(folder.glob("*.jsonl")))
    assert (log.api, log.model, log.tools) == (api, "m", list(run.tools))
    assert [m.text for m in log.messages if m.text] == [m.text for m in run.messages if m.text]
    assert [log.seconds[at] - now[0] for at in log.replies] == [-280, -210, -140, -70, 0]


async def pleat(home, *arguments, **streams):
    environment = {"HOME": str(home), "TMPDIR": str(home), "TERM": "dumb"}
    command = (sys.executable, "-m", "proxy", *arguments)
    return await asyncio.create_subprocess_exec(*command, cwd=home, env=environment, **streams)


async def test_the_command_prints_json(tmp_path):
    (tmp_path / "log.json").write_text(
        json.dumps(request_body("chat", coding_run(20).messages, model="unheard-of"))
    )
    process = await pleat(tmp_path, "replay", "log.json", "--threshold", "auto,6k", "--json", stdout=-1)
    document = json.loads((await process.communicate())[0], parse_float=Decimal)
    assert process.returncode == 0 and "priced as gpt-5.4" in document["notes"][0]
    assert [(r["threshold"], bool(r["logs"][0]["checkpoints"])) for r in document["results"]] == [
        ("auto", False),
        ("6000", True),
    ]


async def test_on_a_terminal_the_demo_shows_both_bills_and_leaves_the_dashboard_running(tmp_path):
    terminal, demos_end = pty.openpty()
    process = await pleat(tmp_path, "demo", stdin=demos_end, stdout=demos_end, stderr=demos_end)
    os.close(demos_end)
    try:
        shown = ""
        while "Ctrl-C" not in shown:
            shown += (await asyncio.to_thread(os.read, terminal, 2**16)).decode(errors="ignore")
        async with (
            aiohttp.ClientSession() as session,
            session.get(re.search(r"http://\S+", shown)[0]) as page,
        ):
            assert (page.status, page.content_type) == (200, "text/html")
            token = re.search(r"#token=(\w+)", shown)[1]
            listing = page.url.with_path("/pleat/api/conversations")
            async with session.get(listing, headers={"authorization": f"Bearer {token}"}) as reply:
                assert "Refunds are a cent short" in await reply.text()
    finally:
        process.send_signal(signal.SIGINT)
    assert await process.wait() == 0 and not list(tmp_path.iterdir())
    os.close(terminal)
    billed, booked = re.findall(r"\$\d+\.\d{6}", shown)
    direct, proxied = re.search(r"All .*?\$([\d.]+) +\$([\d.]+)", shown).groups()
    assert "simulated" in shown and billed == booked and Decimal(proxied) < Decimal(direct)


@pytest.mark.parametrize(
    ("command", "number"), [("replay", signal.SIGTERM), ("replay", signal.SIGHUP), ("demo", signal.SIGTERM)]
)
async def test_a_signal_leaves_no_database_and_the_users_ledger_is_not_used(tmp_path, command, number):
    (own := tmp_path / ".config/pleat/pleat.toml").parent.mkdir(parents=True)
    own.write_text(
        'data_dir = "~/ledger"\ndatabase = "postgresql://127.0.0.1:9/x"\nupstream = "http://127.0.0.1:9"'
    )
    (tmp_path / "log.json").write_text(json.dumps(request_body("chat", coding_run(150).messages)))
    process = await pleat(tmp_path, command, *(["log.json"] if command == "replay" else []), stdout=-1)
    try:
        await eventually(lambda: list(tmp_path.glob("pleat-*/pleat.db")), 90)
    finally:
        process.send_signal(number)
        await process.communicate()
    assert process.returncode == 128 + number
    assert sorted(path.name for path in tmp_path.iterdir()) == [".config", "log.json"]
