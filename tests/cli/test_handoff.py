import re

import pytest

from proxy.ledger.transcripts import Transcripts
from proxy.simulator import APIS, ScriptedReply, coding_run

TODOS = [
    {"content": "Round with Decimal", "status": "completed"},
    {"content": "Update the changelog", "status": "pending"},
]
STEPS = [
    ("todo_write", {"todos": TODOS}, "ok"),
    ("edit_file", {"path": "src/money.py", "old_text": "float", "new_text": "Decimal"}, "Edited."),
    "Never touch vendor/.",
    ("bash", {"command": "ruff check src"}, "All checks passed!"),
    ("bash", {"command": "pytest tests"}, "FAILED tests/test_tax.py - AssertionError: 5 != 6"),
]
SUMMARY = (
    "Task: exact amounts\nProgress: half of the modules\nOpen items:\n- Convert the depot\nTopics: money"
)


def sections(brief):
    found = re.findall(r"^## ([^\n]+)\n((?:(`{3,})text\n.*?\n\3\n|(?!## )[^\n]*\n)*)", brief, re.M | re.S)
    return {name: text.strip() for name, text, _ in found}


@pytest.mark.parametrize("api", APIS)
async def test_a_brief_from_a_transcript(start_proxy, play, run_of, pleat, tmp_path, api):
    proxy = await start_proxy(transcripts=True)
    await play(proxy, run_of(*STEPS), "job-17", api)
    await proxy.stop()
    brief = (await pleat("handoff", "job")).stdout
    found = sections(brief)
    assert found["Task"] == "```text\nFix the rounding bug.\n```"
    assert "Never touch vendor/." in found["What the user said later"]
    assert found["Files changed"] == "- `src/money.py`"
    assert found["Remaining tasks"] == "- [ ] Update the changelog"
    assert found["Last successful step"] == "Turn 4: `bash ruff check src` gave `All checks passed!`"
    assert found["Errors"].startswith("- Turn 5: `bash pytest tests`") and "5 != 6" in found["Errors"]
    assert "All done." in found["The agent's last words"]

    assert (await pleat("handoff", "last", "--out", tmp_path / "brief.md")).stdout == ""
    assert (tmp_path / "brief.md").read_text() == brief
    assert "Cannot write" in (await pleat("handoff", "--out", tmp_path, status=1)).stderr


@pytest.mark.parametrize("transcripts", [False, True])
async def test_a_brief_after_compactions_says_what_it_was_made_from(
    start_proxy, provider, play, pleat, transcripts
):
    provider.summary_script = lambda received: ScriptedReply(SUMMARY)
    proxy = await start_proxy(transcripts=transcripts, context_window=6000)
    run = coding_run(60, file_functions=6)
    await play(proxy, run, "job")
    await proxy.stop()
    brief = (await pleat("handoff", "job")).stdout
    found, (task, *later) = sections(brief), [m.text for m in run.messages if m.role == "user"]
    assert ("There is no transcript" in brief) is not transcripts
    assert task in found["Task"] and SUMMARY in found["Summary"]
    assert later and all(words in found["What the user said later"] for words in later)
    assert found["Remaining tasks"] == "- [ ] Convert the depot"
    assert found["Files changed"].startswith("- `src/shop/")
    assert found["Last successful step"].startswith("Turn ")
    assert "<record-" not in brief


async def test_with_neither_transcript_nor_checkpoint_it_names_the_setting(start_proxy, play, run_of, pleat):
    proxy = await start_proxy()
    await play(proxy, run_of())
    await proxy.stop()
    assert "transcripts = true" in (await pleat("handoff", status=1)).stderr
    assert "No conversation starts with 'zz'" in (await pleat("handoff", "zz", status=1)).stderr


async def test_the_conversations_text_stays_text(start_proxy, play, run_of, pleat):
    proxy = await start_proxy(transcripts=True)
    todo = {"todos": [{"content": "<img src=x> [a](b)\n# Big", "status": "pending"}]}
    await play(proxy, run_of(("todo_write", todo, "ok"), task="```\n# Title \x1b[2J \ud83d"))
    await proxy.stop()
    found = sections((await pleat("handoff")).stdout_bytes.decode())
    assert found["Task"] == "````text\n```\n# Title \ufffd[2J \ufffd\n````"
    assert found["Remaining tasks"] == r"- [ ] \<img src=x> \[a\](b) # Big"


@pytest.mark.parametrize("wanted", [True, False])
async def test_a_brief_is_written_once_at_the_critical_level(start_proxy, play, wanted):
    proxy = await start_proxy(handoff_on_critical=wanted, context_window=4000)
    run = coding_run(20, file_functions=10)
    await play(proxy, run, "job")
    await proxy.stop()
    path = Transcripts(proxy.settings.data_dir).handoff_path("job")
    assert path.exists() is wanted
    if wanted:
        critical = next(row for row in proxy.rows("client") if row.tokens_original >= 0.9 * 4000)
        assert f"up to turn {critical.turn - 1}." in path.read_text()
        assert run.messages[1].text in sections(path.read_text())["Task"]
        assert len(proxy.logged("a handoff brief was written")) == 1
