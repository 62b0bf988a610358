"""`pleat replay` on agents' own logs, through the real proxy."""

import asyncio
import json
import os
import random
import sys
import time
from dataclasses import replace
from decimal import Decimal

import pytest

from proxy.cli.replay import show_sessions
from proxy.errors import UserError
from proxy.replay import Replay, ReplayOptions, finding, offline_proxy, run
from proxy.replay.logs import claude_code, pi
from proxy.replay.logs.reader import LogFile, LoggedCall
from proxy.replay.offline import load_prices
from proxy.replay.sample import Stretch, estimate_saving, in_sample_order
from proxy.reports.periods import now_ms, parse_period
from proxy.server import serving
from proxy.settings import Settings, Threshold
from proxy.simulator import Client, Simulator, Tariff, coding_run, request_body
from proxy.wire.reply import Usage
from tests.support.agent_logs import (
    CLAUDE,
    GPT,
    ClaudeLog,
    CodexLog,
    claude_session,
    codex_session,
    coding_messages,
)
from tests.support.histories import prose

PRICE = {
    "input_usd_per_mtok": 2,
    "output_usd_per_mtok": 10,
    "cache_read_usd_per_mtok": "0.8",
    "cache_write_usd_per_mtok": "2.5",
}
SHORT, LONG = coding_messages(3, file_functions=4), coding_messages(40, 4, file_functions=12)


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


@pytest.fixture
def settings(tmp_path):
    return Settings(data_dir=tmp_path / "data", models={CLAUDE: PRICE, GPT: PRICE}, threshold="9k")


@pytest.fixture
def replay(home, settings):
    def replayed(*paths, since=None, settings=settings, **options):
        period = parse_period(since, None, now_ms())
        return Replay(ReplayOptions(home=home, paths=paths, period=period, **options), settings).play()

    return replayed


@pytest.fixture
def claude(home):
    def saved(session, messages=SHORT, agent="", project="/work/shop", hours_ago=5, **options):
        log = ClaudeLog(session, project, hours_ago)
        log.agent = agent
        claude_session(log, messages, **{"fixed_tokens": 2000} | options).save(log.home_path(home))
        return log

    return saved


async def both_bills(work, pauses, settings, **options):
    """The providers of one run made directly, and of the same run through Pleat."""
    now = [time.time()]

    async def call(url, proxy=None):
        async with Client(url, "messages", CLAUDE) as client:
            for history, pause_seconds in zip(work.histories(), pauses, strict=True):
                now[0] += pause_seconds
                await client.send(history, work.tools)
                if proxy:
                    await proxy.summaries_done()

    options |= {"script": work.script, "cache_seconds": 300, "clock": lambda: now[0]}
    async with Simulator(**options) as direct, Simulator(**options) as behind:
        await call(direct.url)
        async with offline_proxy(settings, behind.url, behind.clock) as proxy:
            await call(f"{proxy.origin}/v1", proxy)
    return direct, behind


def shown(document, home, capsys):
    capsys.readouterr()
    show_sessions(document, home)
    text = capsys.readouterr().out
    assert max(map(len, text.splitlines())) <= 80
    return " ".join(text.split())


async def test_it_finds_each_agents_logs_and_sums_them_by_project(replay, claude, home, capsys):
    claude("long", LONG)
    claude("long", agent="a1")
    claude("short", project=f"{home}/blog")
    codex = codex_session(CodexLog("t1"), SHORT, fixed_tokens=2000)
    codex.save(codex.home_path(home))
    codex.save(codex.home_path(home, "archived_sessions"))
    before = {path: path.stat().st_mtime_ns for path in home.rglob("*")}
    document = await replay(since="7d")

    assert before == {path: path.stat().st_mtime_ns for path in home.rglob("*")}
    ours, theirs = document["agents"]
    assert [(row["agent"], row["sessions"], row["calls"]) for row in (ours, theirs)] == [
        ("claude-code", 2, 46),
        ("codex", 1, 3),
    ]
    shop, blog = ours["projects"]
    assert shop["saved_usd"] == document["totals"]["saved_usd"] > 0 == blog["saved_usd"]
    assert shop["compactions"] and 0 < shop["names_in_view"] <= 1 and blog["names_in_view"] is None
    total = codex.total
    uncached = total["input_tokens"] - total["cached_input_tokens"]
    micros = 2 * uncached + Decimal("0.8") * total["cached_input_tokens"] + 10 * total["output_tokens"]
    assert theirs["recorded_usd"] == micros / 10**6
    text = shown(document, home, capsys)
    assert (
        "Found 3 sessions" in text
        and "~/blog" in text
        and f"would have saved ${shop['net_saved_usd']:.2f}" in text
    )
    assert "Re-reads" in text and "Names" not in text
    assert "subscription" in text and text.endswith("pleat run -- claude")
    ours["own_setup"] = pi.READER.own_setup  # `pleat run` would not reach an agent such as this
    text = shown(document, home, capsys)
    assert "models.json" in text and "pleat run" not in text
    assert [row["agent"] for row in (await replay(agents=["Codex"]))["agents"]] == ["codex"]


@pytest.mark.parametrize(("factor", "pause_seconds"), [(1.0, 5), (1.35, 1000)])
async def test_the_saving_is_what_pleat_saves_live(replay, settings, home, factor, pause_seconds):
    """The log lacks the system text and tools, the provider counts in its own way, and its cache expires."""
    work = coding_run(50, 3)
    work.messages[0] = replace(work.messages[0], parts=(prose(3000),))
    pauses = [pause_seconds if at % 15 == 14 else 5 for at in range(50)]
    settings = settings.model_copy(update={"threshold": Threshold(22_000)})
    prices = Tariff.of("2", "10", cache_read="0.8", cache_write="2.5")
    direct, behind = await both_bills(work, pauses, settings, prices=prices, count_factor=factor)
    log = claude_session(ClaudeLog("s1"), work.messages[1:], billed=direct.calls, pauses=pauses)
    totals = (await replay(log.save(home / "log"), settings=settings))["totals"]
    live = float(1 - behind.billed_usd / direct.billed_usd)
    print(f"saved live {live:.1%}, predicted {totals['saved_share']:.1%}")
    assert totals["recorded_usd"] == direct.billed_usd and live > 0.15
    assert totals["saved_share"] == pytest.approx(live, abs=0.05)


async def test_a_replay_compacts_as_a_server_with_the_same_settings_does(tmp_path):
    """Compacting for money goes deeper while `keep_turns` and `keep_share` are unset."""
    work, forwarded = coding_run(70), []
    async with Simulator(script=work.script) as provider:
        offline = {"download_vocabulary": False, "discover_window": False, "summarizer": "none"}
        settings = Settings(data_dir=tmp_path, port=0, upstream=provider.url, **offline)
        async with serving(settings) as origin, offline_proxy(settings, provider.url, time.time) as proxy:
            for key, url in (("offline", proxy.origin), ("server", origin)):
                async with Client(f"{url}/v1", model=GPT, key=key) as client:
                    for history in work.histories():
                        await client.send(history, work.tools)
                forwarded.append(provider.calls[-1].raw)
    assert forwarded[0] == forwarded[1]
    assert provider.calls[-1].tokens < max(received.tokens for received in provider.calls)


async def test_a_large_system_text_makes_the_saving_a_smaller_share(replay, claude, settings, home):
    shares = []
    for fixed in (1000, 30_000):
        log = claude(f"s{fixed}", LONG, fixed_tokens=fixed, cached=False)
        document = await replay(log.home_path(home), thresholds=[Threshold(fixed + 8000)])
        shares.append(document["totals"]["saved_share"])
    assert 0 < shares[1] < shares[0] / 2


async def test_copies_in_a_fork_are_counted_once_and_the_fork_keeps_the_checkpoint(replay, claude, home):
    parent = claude("s1", LONG)
    alone = (await replay())["totals"]
    fork = ClaudeLog("s2", hours_ago=4)
    fork.records = [line | {"sessionId": "s2", "requestId": "new"} for line in parent.records]
    fork.last, fork.seconds = parent.last, parent.seconds
    last = next(line["message"]["usage"] for line in parent.records[::-1] if line["type"] == "assistant")
    tokens = last["cache_read_input_tokens"] + last["cache_creation_input_tokens"]
    fork.user("Another way.")
    fork.reply("forked", "Tried.", cache_read_input_tokens=tokens, cache_creation_input_tokens=90)
    fork.save(fork.home_path(home))
    document = await replay()
    both = document["totals"]
    assert (both["sessions"], both["calls"], document["sample"]["stretches"]) == (2, alone["calls"] + 1, 1)
    assert both["compactions"] == alone["compactions"] and both["saved_usd"] > alone["saved_usd"]


async def test_only_the_period_counts_but_what_led_up_to_it_is_played(replay, claude, home):
    old = claude("old", hours_ago=400)
    os.utime(old.home_path(home), (old.seconds, old.seconds))
    claude("across", LONG, hours_ago=2 + 35.5 * 200 / 3600, pauses=[200] * 40)
    document = await replay(since="2h")
    assert (document["totals"]["calls"], document["found"]["older_logs"]) == (5, 1)
    assert document["totals"]["saved_usd"] > 0
    assert (await replay(home / ".claude/projects"))["totals"]["calls"] == 43


async def test_a_log_read_in_part_is_never_shown_as_no_saving(replay, claude, home, capsys):
    path = claude("damaged").home_path(home)
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join([*lines[:2], b"\xff{oops\n", *lines[2:], b'{"type": "assi']))
    (path.parent / "noise.jsonl").write_bytes(random.Random(1).randbytes(500))
    (path.parent / "empty.jsonl").touch()
    os.mkfifo(path.parent / "pipe.jsonl")
    document = await replay()
    assert (document["totals"]["calls"], document["totals"]["saved_share"]) == (3, None)
    assert {(row["file"].rpartition("/")[2], row["problem"]) for row in document["read_in_part"]} == {
        ("damaged.jsonl", "text that is not UTF-8"),
        ("damaged.jsonl", "text that is not JSON, or is cut off"),
        ("damaged.jsonl", "a half-written or damaged line"),
        ("noise.jsonl", "text that is not UTF-8"),
    }
    text = shown(document, home, capsys)
    assert "2 logs could be read only in part" in text and "0%" not in text


async def test_a_reader_that_breaks_loses_only_the_rest_of_that_file(replay, claude, monkeypatch):
    reader = claude_code.READER

    def read(path, wanted):
        for at, found in enumerate(reader.read(path, wanted)):
            yield found if at < 1 or path.stem == "good" else {}["field"]

    monkeypatch.setattr(finding, "READERS", [replace(reader, read=read)])
    claude("good"), claude("bad")
    document = await replay()
    assert document["totals"]["calls"] == 4 and "KeyError" in document["read_in_part"][0]["problem"]


@pytest.mark.parametrize("usage", [{"factor": 0.05}, {"factor": 12}, {"fixed_tokens": 2 * 10**9}])
async def test_no_saving_is_claimed_for_a_history_that_was_not_what_was_sent(replay, claude, usage):
    claude("s1", LONG, **usage)
    totals = (await replay())["totals"]
    assert totals["saved_usd"] is None and totals["unmatched_usd"] > totals["recorded_usd"] / 2


@pytest.mark.parametrize("others", [SHORT, LONG])
async def test_a_session_that_cannot_be_replayed_hides_no_others_saving(replay, claude, home, capsys, others):
    claude("plain", others)
    alone = (await replay())["totals"]
    log = claude("through-pleat", coding_messages(90, 5, file_functions=12))
    for line in log.records[20:]:  # the prompts stay small while the logged history grows
        if usage := line["message"].get("usage"):
            usage |= {"cache_read_input_tokens": 0, "cache_creation_input_tokens": 2500}
    log.save(log.home_path(home))
    document = await replay()
    totals, (project,) = document["totals"], document["agents"][0]["projects"]
    assert totals["unmatched_usd"] > totals["recorded_usd"] / 2
    assert totals["net_saved_usd"] == project["net_saved_usd"] == alone["net_saved_usd"] is not None
    text = shown(document, home, capsys)
    assert "is not known" not in text and "%?" in text and "history is not what was sent" in text


async def test_a_folder_is_one_project_however_windows_spells_it(replay, claude):
    spellings = ["C:\\Work\\shop", "c:\\work\\Shop\\", "c:/Work/shop", "\\\\?\\C:\\Work\\shop"]
    for number, project in enumerate([*spellings, "/work/shop", "/work/shop/", "/work/Shop"]):
        claude(f"s{number}", project=project, hours_ago=20 - number)
    projects = (await replay())["agents"][0]["projects"]
    assert {row["project"]: row["sessions"] for row in projects} == {
        spellings[0]: 4,
        "/work/shop": 2,
        "/work/Shop": 1,
    }


async def test_a_model_without_a_price_is_left_out_unless_its_file_is_named(replay, home, capsys):
    log = codex_session(CodexLog("t1", model=""), SHORT)
    path = log.save(log.home_path(home))
    document = await replay()
    assert (document["totals"]["recorded_usd"], document["totals"]["unpriced_calls"]) == (None, 3)
    assert "names no model" in shown(document, home, capsys)
    named = await replay(path)
    assert named["results"][0]["logs"][0]["model"] == GPT and "priced as gpt-5.4" in named["notes"][0]
    assert (await replay(model=CLAUDE))["totals"]["recorded_usd"] > 0


async def test_named_logs_of_both_kinds_have_the_released_fields_for_each_threshold(replay, claude, home):
    folder = claude("s1", LONG).home_path(home).parent
    body = request_body("chat", SHORT, model=GPT)
    (folder / "saved.json").write_text(json.dumps(body))
    (folder / "settings.json").write_text("{}")
    document = await replay(folder, thresholds=[Threshold(500_000), Threshold(9000)])
    untouched, compacted = document["results"]
    recorded, saved = compacted["logs"]
    assert (recorded["log"], saved["log"]) == ("s1.jsonl", "saved.json") and recorded.keys() == saved.keys()
    assert untouched["totals"]["pleat_usd"] == untouched["totals"]["direct_usd"]
    assert recorded["checkpoints"] and recorded["saved_usd"] == compacted["recorded"]["saved_usd"] > 0
    assert "settings.json: it holds no messages" in document["notes"][0]


async def test_a_named_log_without_usage_is_still_replayed(replay, home):
    log = codex_session(CodexLog("t1"), SHORT)
    log.records = [line for line in log.records if line["type"] in ("response_item", "turn_context")]
    document = await replay(log.save(home / "run.jsonl"))
    assert document["results"][0]["totals"]["calls"] == 3 and not document["read_in_part"]
    assert "its bill is simulated, as no usage could be read (replies without usage)" in document["notes"][1]


async def test_when_time_is_short_it_samples_and_says_so(replay, claude, home, capsys, monkeypatch):
    for number in range(4):
        claude(f"s{number}", LONG)
    monkeypatch.setattr(run, "_STARTING_SHARE", 0)
    document = await replay(time_limit_seconds=600)
    totals = document["totals"]
    assert document["sample"] == {"stretches": 4, "played": 1} and totals["calls"] == 160
    assert totals["estimated_usd"] == 3 * totals["played_usd"]
    assert float(totals["saved_usd"]) == pytest.approx(
        4 * float(document["results"][0]["totals"]["saved_usd"])
    )
    text = shown(document, home, capsys)
    assert "a random sample: 1 of 4 histories" in text and totals["sample_too_small"]
    assert "The sample is too small to tell" in text and "~$" not in text and "%" not in text
    assert "Time ran out with 4 of 4 logs" in shown(await replay(time_limit_seconds=1e-6), home, capsys)


@pytest.mark.parametrize(
    ("rates", "too_small"), [((0.4, 0.41, 0.39), False), ((0.4, -0.1, 0.05), True), ((0, 0, 0), True)]
)
def test_a_sample_is_too_small_while_its_margin_is_as_large_as_the_saving(rates, too_small):
    calls = [
        LoggedCall(id=str(n), at_seconds=0, model="m", usage=Usage(9000), session=str(n)) for n in range(50)
    ]
    for call in calls:
        call.cost_nanos = 10**9
    stretches = sorted((Stretch([call]) for call in calls), key=lambda stretch: -stretch.priority)
    played = {
        stretch.calls[0]: round(rate * stretch.weight)
        for stretch, rate in zip(stretches, rates, strict=False)
    }
    assert estimate_saving(stretches, 3, played, ()).is_too_uncertain(calls) == too_small


def test_a_samples_estimate_is_unbiased_and_its_margin_holds(settings, home):
    """Sessions of all sizes, of which the long ones save most. Each trial draws twelve of 150."""
    errors, covered, file, price = [], 0, LogFile(pi.READER, home), load_prices(settings)(GPT, 0, "")
    for trial in range(100):
        chance, calls, true = random.Random(trial), [], {}
        for session in range(150):
            length, luck = int(chance.paretovariate(1.2) * 3) % 60 + 1, chance.uniform(0.6, 1.4)
            for at in range(length):
                usage, name = Usage(20_000 + 4000 * at), f"{trial} {session} {at}"
                calls.append(
                    call := LoggedCall(id=name, at_seconds=at, model="m", usage=usage, session=str(session))
                )
                call.file, call.price, call.cost_nanos = file, price, usage.input_tokens
                true[call] = round(luck * 0.6 * max(0, usage.input_tokens - 50_000))
        stretches = in_sample_order(sorted(calls, key=lambda call: call.at_seconds), {})
        played = {call: true[call] for stretch in stretches[:12] for call in stretch.calls}
        found = estimate_saving(stretches, 12, played, ())
        error = found.saved_nanos(calls) - sum(true.values())
        errors.append(error / sum(true.values()))
        covered += abs(error) <= found.margin_nanos(calls)
    print(f"mean error {sum(errors) / 100:.1%}, covered {covered}")
    assert abs(sum(errors) / 100) < 0.04 and covered >= 88


async def test_an_unknown_agent_is_refused(replay):
    with pytest.raises(UserError, match="choose from claude-code, "):
        await replay(agents=["clod"])


async def command(home, *arguments):
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "proxy", "replay", *arguments), env={"HOME": str(home)}, stdout=-1
    )
    printed = (await process.communicate())[0].decode()
    assert process.returncode == 0
    return printed


async def test_the_command_says_where_it_looked_and_keeps_a_logs_text_as_text(claude, home):
    claude("old", hours_ago=200, project="/work/[red]\x1b[2J\n\u202e\udc80")
    printed = await command(home)
    assert "Found no calls" in printed and "~/.codex/sessions" in printed and "--since 1y" in printed
    printed = await command(home, "--since", "30d")
    assert (
        "/work/[red]" in printed and "None was long enough" in printed and not {"\x1b", "\u202e"} & {*printed}
    )
