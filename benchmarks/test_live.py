"""The live benchmark, with a simulated model in place of a real one."""

import json

import pytest

from benchmarks import live
from benchmarks.live_tasks import KINDS, MOST_SIZE, Workspace, make_task
from proxy.history.message import ToolCall
from proxy.simulator import ScriptedReply

MODEL = live.Model({"model": "small"})


def solution(task):
    """The calls that solve a task."""
    reads = [("read_file", {"path": path}) for path in task.files]
    edits = [
        ("edit_file", {"path": path, "old_text": old, "new_text": new})
        for path, text in task.edited.items()
        for old, new in zip(task.files[path].split("\n\n"), text.split("\n\n"), strict=True)
        if old != new
    ]
    return reads + (edits or [("submit", {"answer": ", ".join(task.wanted)})])


def replies(calls, text=""):
    return [
        ScriptedReply(text, (ToolCall(f"call_{at}", name, json.dumps(arguments)),))
        for at, (name, arguments) in enumerate(calls)
    ]


def recite(provider, script):
    left = iter(script)
    provider.script = lambda received: next(left)


def solves(task, name, **arguments):
    workspace = Workspace(task)
    workspace.call(name, json.dumps(arguments))
    return workspace.solved


@pytest.mark.parametrize("kind", KINDS)
async def test_what_a_task_needs_is_folded_before_its_last_call(kind, provider, start_proxy):
    task, proxy = make_task(f"{kind}-1"), await start_proxy(threshold=1400, summarizer="none")
    recite(provider, replies(solution(task)))
    run = await live.play(task, proxy.url, MODEL)
    await proxy.stop()
    run = live.with_ledger(run, proxy.settings.data_dir)
    assert run.solved and run.folded and run.compactions
    assert run.input_tokens == sum(seen.tokens for seen in provider.calls)


async def test_an_unfolding_is_counted_and_is_no_compaction(provider, start_proxy):
    task, proxy = make_task("facts-1"), await start_proxy(threshold=1100, summarizer="none")
    *reads, answer = solution(task)
    recite(provider, replies([*reads, ("read_file", {"path": "pleat:unfold 2"}), answer]))
    run = await live.play(task, proxy.url, MODEL)
    await proxy.stop()
    run, methods = live.with_ledger(run, proxy.settings.data_dir), [c.method for c in proxy.checkpoints()]
    assert (run.unfold_requests, methods.count("recall")) == (1, 1)
    assert run.compactions == len(methods) - 1


async def test_a_run_whose_early_turns_stayed_is_named(provider, start_proxy):
    task, proxy = make_task("facts-1"), await start_proxy()
    recite(provider, replies(solution(task)))
    run = await live.play(task, proxy.url, MODEL)
    await proxy.stop()
    run = live.with_ledger(run, proxy.settings.data_dir)
    assert (run.folded, run.compactions) == (False, 0)
    assert live.totals({"direct": {}, "pleat": {"facts-1": run}})[-1].endswith("stayed: facts-1")


@pytest.mark.parametrize("size", [1, 3, MOST_SIZE])
@pytest.mark.parametrize("kind", KINDS)
def test_a_task_is_seeded_and_solvable(kind, size):
    task = make_task(f"{kind}-7", size)
    assert task == make_task(f"{kind}-7", size) != make_task(f"{kind}-8", size)
    assert len(task.files) == 4 + size
    assert make_task(f"{kind}-7b", size).files == task.files
    workspace = Workspace(task)
    for name, arguments in solution(task):
        assert not workspace.finished and not workspace.solved
        workspace.call(name, json.dumps(arguments))
    assert workspace.finished and workspace.solved


def test_wrong_work_is_not_counted_as_solved():
    rule, edit = make_task("rule-1"), make_task("edit-1")
    reference, value = rule.wanted
    assert solves(rule, "submit", answer=f"{reference}: it is {value}.")
    for answer in (value, f"{reference} {value}0", " ".join([*rule.wanted, *rule.wrong])):
        assert not solves(rule, "submit", answer=answer)
    right = solution(edit)[-1][1]
    assert solves(edit, "edit_file", **right | {"new_text": right["new_text"] + "  # changed"})
    for change in ({"new_text": right["new_text"] + "0"}, {"new_text": "def ("}, {"old_text": "return"}):
        assert not solves(edit, "edit_file", **right | change)
    assert not solves(edit, "submit", answer="Done.")


async def test_a_lost_model_is_stopped_and_its_mistakes_are_counted(provider):
    task = make_task("edit-1")
    read = solution(task)[0]
    mistakes = [("read_file", {"path": "nowhere"}), ("read_file", []), ("search", {}), read, read]
    recite(provider, [*replies(mistakes), ScriptedReply("pleat:unfold 1"), *[ScriptedReply("Hm.")] * 9])
    run = await live.play(task, provider.url, MODEL)
    assert (run.solved, run.calls, run.failed_calls, run.rereads, run.unfold_requests) == (False, 9, 3, 1, 1)


async def test_a_comparison_goes_on_where_it_stopped(provider, tmp_path, capsys):
    flags = ["--url", provider.url, "--model", "small", "--results", str(tmp_path), "--tasks", "rule-1"]
    script = replies(solution(make_task("rule-1")))
    recite(provider, script * 2)
    provider.keys = []
    with pytest.raises(live.ServerError, match="HTTP 401"):
        await live.compare(live.parse(flags))
    provider.keys, provider.received = None, []
    await live.compare(live.parse([*flags, "--only", "direct"]))
    assert len(provider.calls) == len(script)
    await live.compare(live.parse(flags))
    assert len(provider.calls) == 2 * len(script)
    saved = json.loads((tmp_path / "rule-1-size1-pleat.json").read_text())
    assert saved["solved"] and saved["folded"] and saved["summary_calls"] >= 1
    assert saved["input_tokens"] > sum(seen.tokens for seen in provider.calls[len(script) :])
    assert "also run through Pleat: 1" in capsys.readouterr().out
