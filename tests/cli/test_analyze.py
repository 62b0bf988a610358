import asyncio
import json
import os
import pty
import sys
from decimal import Decimal

import pytest
from aiohttp import web

from proxy.history.message import Message, Role
from proxy.ledger.transcripts import Transcripts
from proxy.simulator import APIS, ScriptedReply, ScriptedRun, Simulator, coding_run

FAILING = ("bash", {"command": "pytest tests"}, "FAILED tests/test_tax.py - AssertionError: 5 != 6")
STEPS = [
    ("Skill", {"skill": "money-rules"}, "Launching skill"),
    ("read_file", {"path": ".claude/skills/tax/SKILL.md"}, "# Tax"),
    *[FAILING] * 3,
    ("edit_file", {"path": ".claude/skills/tax/SKILL.md", "old_text": "a", "new_text": "b"}, "Edited."),
    ("bash", {"command": "pytest tests"}, "2 passed"),
]
ACCOUNT = "Goal: exact cents\nTurning points: turn 6\nResult: the tests pass"
KEYS = {"OPENAI_API_KEY": "openai-key", "ANTHROPIC_API_KEY": "anthropic-key"}


def parsed(result):
    return json.loads(result.stdout, parse_float=Decimal)


def analyses(provider):
    return [received for received in provider.received if received.purpose == "analysis"]


@pytest.fixture
def record(start_proxy, provider, play, run_of):
    """Put these conversations in the data folder, and stop the proxy."""

    async def run(*names, api="chat", **settings):
        proxy = await start_proxy(transcripts=True, **settings)
        for name in names:
            await play(proxy, run_of(*STEPS), name, api)
        await proxy.stop()
        provider.summary_script = lambda received: ScriptedReply(ACCOUNT)
        return proxy

    return run


@pytest.mark.parametrize("api", APIS)
async def test_a_run_is_explained_and_the_models_call_is_booked(record, provider, pleat, api):
    proxy = await record("job", api=api)
    result = parsed(await pleat("analyze", "job", "--upstream", provider.url, "--json", **KEYS))
    [run], [asked], [row] = result["runs"], analyses(provider), proxy.rows("analysis")

    steps = [step for turn in run["trajectory"] for step in turn["steps"]]
    assert [step["tool"] for step in steps] == [step[0] for step in STEPS]
    assert [turn["cost_usd"] * 10**9 for turn in run["trajectory"]] == [
        row.cost_nanos for row in proxy.rows("client")
    ]
    assert [error["turn"] for error in run["tool_errors"]] == [3, 4, 5]
    [loop] = run["loops"]
    assert (loop["first_turn"], loop["times"], loop["steps"]) == (3, 3, ["bash pytest tests"])
    assert loop["cost_usd"] == sum(turn["cost_usd"] for turn in run["trajectory"][2:5])
    uses = [(use["skill"], use["use"]) for use in run["skills"]]
    assert uses == [("money-rules", "read"), ("tax", "read"), ("tax", "changed")]

    assert run["account"] == ACCOUNT
    assert (asked.api, asked.model) == (api, provider.calls[0].model)
    assert asked.credential == ("anthropic-key" if api == "messages" else "openai-key")
    assert all(text in asked.prompt.text for text in ("Fix the rounding bug.", "5 != 6", "All done."))
    assert (row.tag, row.output_tokens) == ("pleat-analyze", asked.usage.output_tokens)
    assert result["model_calls"]["cost_usd"] * 10**9 == row.cost_nanos > 0
    totals = parsed(await pleat("report", "--json"))["totals"]
    assert totals["cost_usd"] == run["totals"]["cost_usd"] + result["model_calls"]["cost_usd"]


async def test_no_model_sends_nothing_and_prints_the_findings(record, provider, pleat):
    await record("job")
    seen = len(provider.received)
    text = (await pleat("analyze", "--no-model", "--upstream", provider.url, **KEYS)).stdout
    assert len(provider.received) == seen
    assert "FAILED: FAILED tests/test_tax.py" in text and "Tool errors: 3" in text
    assert "Turns 3 to 5: bash pytest tests ran 3 times" in text
    assert "Turn 6: changed tax" in text


async def test_every_row_is_counted_once_among_turns_summaries_and_side_branches(
    start_proxy, play, run_of, pleat
):
    proxy = await start_proxy(transcripts=True, context_window=4000)
    await play(proxy, coding_run(20, file_functions=10), "job")
    await play(proxy, run_of(task="Write a title."), "job", model="gpt-4o-mini")
    await proxy.stop()
    [run] = parsed(await pleat("analyze", "--no-model", "--json"))["runs"]
    assert [turn["calls"] for turn in run["trajectory"]] == [1] * 20
    assert run["summaries"]["calls"] == len(proxy.rows("summary")) > 0
    assert (run["other_calls"]["calls"], run["model"]) == (1, "gpt-4o")
    parts = [*run["trajectory"], run["summaries"], run["other_calls"]]
    assert sum(part["cost_usd"] for part in parts) == run["totals"]["cost_usd"]


async def test_a_retry_and_a_rebuilt_last_message_count_towards_their_turns(start_proxy, run_of, pleat):
    proxy = await start_proxy(transcripts=True)
    client, histories = await proxy.client(), list(run_of("one", "two", "three").histories())
    histories[2][-1] = Message(Role.USER, ("two, with the time of day",))
    for history in (*histories, histories[-1]):
        await client.send(history, headers={"x-pleat-conversation": "job"})
    await proxy.stop()
    [run] = parsed(await pleat("analyze", "--no-model", "--json"))["runs"]
    assert [turn["calls"] for turn in run["trajectory"]] == [1, 1, 1, 2]


async def test_an_analysis_is_booked_in_postgresql_too(record, provider, pleat, postgres):
    url = postgres.new_database()
    proxy = await record("job", database=url)
    assert ACCOUNT in (await pleat("analyze", "--database", url, "--upstream", provider.url)).stdout
    assert len(proxy.rows("analysis")) == 1


async def test_an_agent_that_writes_its_commands_in_prose_has_steps_too(start_proxy, play, pleat):
    proxy = await start_proxy(transcripts=True)
    turn = [
        Message(Role.ASSISTANT, ("Trying.\n```bash\nmake \x1b[2J[red]\n```",)),
        Message(Role.USER, ("<returncode>2</returncode>\n<output>\nerror: no rule\n</output>",)),
    ]
    messages = [Message(Role.USER, ("Build it.",)), *turn * 3, Message(Role.ASSISTANT, ("I give up.",))]
    await play(proxy, ScriptedRun(messages), model="a-local-model")
    await proxy.stop()
    text = (await pleat("analyze", "--no-model")).stdout
    assert "bash make \ufffd[2J[red] ran 3 times" in text and "\x1b" not in text
    assert "exit 2, error: no rule" in text and "unknown" in text and "$0" not in text


async def test_runs_of_one_task_are_compared_by_their_scores(start_proxy, play, run_of, pleat):
    proxy = await start_proxy(transcripts=True)
    for name in ("a", "b", "unscored"):
        answers = await play(proxy, run_of(*STEPS[:2]), name)
    await play(proxy, run_of(task="Another task."), "other")
    proxy.rows()
    for score in (
        {"conversation": "a", "score": 1, "success": True},
        {"conversation": "b", "score": 0.5, "success": False},
        {"call_id": answers[1].headers["x-pleat-call-id"], "score": 0.25},
    ):
        assert (await proxy.post(score, "/pleat/api/scores")).status < 300
    await proxy.stop()

    result = parsed(await pleat("analyze", "a", "other", "--all-runs", "--no-model", "--json"))
    group, other = result["tasks"]
    assert (group["conversations"], other["conversations"]) == (["a", "b", "unscored"], ["other"])
    figures = ("mean_score", "score_deviation", "min_score", "max_score", "successes", "judged_runs")
    assert [group[name] for name in figures] == [0.75, 0.25, 0.5, 1, 1, 2]
    cost_nanos = sum(row.cost_nanos for row in proxy.rows() if row.conversation != "other")
    assert group["cost_usd"] * 10**9 == cost_nanos
    assert [turn["score"] for turn in result["runs"][-1]["trajectory"]] == [None, 0.25, None]

    text = (await pleat("analyze", "a", "b", "--no-model")).stdout
    assert "Mean score 0.75 over 2" in text and "Successes 1 of 2" in text and "1 more run" in text


async def test_runs_go_in_parallel_and_a_failure_stops_no_other(record, provider, pleat, tmp_path):
    proxy = await record("one", "two", "three", "lost")
    Transcripts(proxy.settings.data_dir).delete("lost")
    together = asyncio.Barrier(3)

    async def refuse_one(request, received):
        if received.purpose == "analysis" and await asyncio.wait_for(together.wait(), 10) == 0:
            return web.json_response({"error": {"message": "no"}}, status=400)
        return None

    provider.intercept, out = refuse_one, tmp_path / "out" / "today"
    names = ["nowhere", "lost", "one", "two", "three"]
    done = await pleat("analyze", *names, "--upstream", provider.url, "--out", out, "--json", status=1)
    result = parsed(done)
    nowhere, lost, refused = result["failures"]
    assert "No conversation" in nowhere["error"] and "no transcript" in lost["error"]
    assert "gave no account" in refused["error"] and done.stderr.count("Error: ") == 3
    assert sorted(row.outcome for row in proxy.rows("analysis")) == ["error", "ok", "ok"]
    assert json.loads((out / "tasks.json").read_text())[0]["conversations"] == names[1:]
    for name in names[2:]:
        assert len(json.loads((out / name / "trajectory.json").read_text())["trajectory"]) == 8
        assert json.loads((out / name / "metadata.json").read_text())["totals"]["calls"] == 8
        analysis = (out / name / "analysis.md").read_text()
        assert "ran 3 times" in analysis and (ACCOUNT in analysis) is (name != refused["conversation"])


async def test_a_long_run_is_read_in_pieces_that_fit_a_window_learned_on_the_way(
    start_proxy, provider, play, pleat
):
    proxy = await start_proxy(transcripts=True)
    await play(proxy, coding_run(30, file_functions=10), "job")
    await proxy.stop()
    provider.window_tokens = 5000
    provider.summary_script = lambda received: ScriptedReply(f"Account {received.number}.")
    [run] = parsed(await pleat("analyze", "--upstream", provider.url, "--json"))["runs"]
    refused, first, *rest = analyses(provider)
    assert refused.status == 400 and rest and all(asked.status == 200 for asked in (first, *rest))
    assert "[turn 1]" in first.prompt.text and "[turn 30]" in rest[-1].prompt.text
    assert f"Account {first.number}." in rest[0].prompt.text
    assert run["account"] == f"Account {rest[-1].number}."


async def test_another_model_goes_to_its_own_upstream_without_the_usual_key(record, provider, pleat):
    await record("job")
    async with Simulator() as other:
        tables = {"open": {"url": other.url, "serves": "small"}}
        tables["held"] = {"url": other.url, "serves": "large", "key_env": "HELD"}
        for model in ("small", "large"):
            flags = ["--upstream", provider.url, "--model", model]
            await pleat("analyze", *flags, PLEAT_UPSTREAMS=json.dumps(tables), HELD="held-key", **KEYS)
    assert [(asked.model, asked.credential) for asked in analyses(other)] == [
        ("small", ""),
        ("large", "held-key"),
    ]
    assert not analyses(provider) and not any("openai-key" in str(r.headers) for r in other.received)


async def test_a_missing_or_wrong_key_and_a_full_budget_are_explained(record, provider, pleat, tmp_path):
    await record("job")
    provider.keys, command = {"right"}, ("analyze", "--upstream", provider.url)
    assert "export OPENAI_API_KEY" in (await pleat(*command, status=1)).stderr
    wrong = await pleat(*command, status=1, **KEYS)
    assert "refused the key in OPENAI_API_KEY" in wrong.stderr and "Tool errors: 3" in wrong.stdout
    seen, budget = len(analyses(provider)), json.dumps({"all": {"usd": "0.0001"}})
    assert "'all'" in (await pleat(*command, status=1, OPENAI_API_KEY="right", PLEAT_BUDGETS=budget)).stderr
    (tmp_path / "file").touch()
    assert "not a folder" in (await pleat(*command, "--out", tmp_path / "file", status=1)).stderr
    assert len(analyses(provider)) == seen


async def test_a_terminal_gets_a_progress_bar(record, tmp_path):
    await record("one", "two")
    ours, theirs = pty.openpty()
    flags = ["one", "two", "--no-model", "--json", "--data-dir", str(tmp_path / "data")]
    streams = {"stdout": asyncio.subprocess.PIPE, "stderr": theirs, "env": os.environ | {"TERM": "xterm"}}
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "proxy", "analyze", *flags, **streams
    )
    printed, _ = await process.communicate()
    os.set_blocking(ours, False)
    drawn = os.read(ours, 2**16)
    os.close(ours), os.close(theirs)
    assert b"Analyzing" in drawn and len(json.loads(printed)["runs"]) == 2


@pytest.mark.parametrize("api", APIS)
async def test_the_models_call_keeps_the_runs_restrictions_and_no_credential(
    start_proxy, provider, pleat, api
):
    proxy = await start_proxy(transcripts=True)
    fields = {"provider": {"zdr": True}, "never_heard_of": {"keep": 1, "api_key": "body-secret"}}
    headers = {
        "x-pleat-conversation": "job",
        "x-logging": "off",
        "x-data-region": "eu",
        "x-pass": "head-secret",
    }
    client = await proxy.client(api)
    await client.send([Message(Role.USER, ("Hello.",))], extra=fields, headers=headers)
    await proxy.stop()
    provider.summary_script = lambda received: ScriptedReply(ACCOUNT)
    await pleat("analyze", "job", "--upstream", provider.url, "--model", "smaller", **KEYS)
    await pleat("analyze", "job", "--upstream", provider.url, **KEYS)
    assert analyses(provider)[-1].api == api
    for asked in analyses(provider):
        assert (asked.body["provider"], asked.body["never_heard_of"]) == ({"zdr": True}, {"keep": 1})
        assert (asked.status, asked.headers["x-logging"], asked.headers["x-data-region"]) == (
            200,
            "off",
            "eu",
        )
    assert "-secret" not in Transcripts(proxy.settings.data_dir).path("job").read_text()
