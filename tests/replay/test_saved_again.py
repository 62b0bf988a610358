"""Each kind of log, saved again as people do, gives the same figures or names the cause."""

import gzip
import json

import pytest

from proxy.errors import UserError
from proxy.replay import Replay, ReplayOptions
from proxy.settings import Settings
from tests.replay import test_cline_log as cline
from tests.replay import test_gemini_cli_log as gemini
from tests.replay import test_opencode_log as opencode
from tests.replay import test_pi_log as pi
from tests.replay import test_qwen_code_log as qwen
from tests.replay import test_saved_log as saved
from tests.support.agent_logs import ClaudeLog, CodexLog, claude_session, codex_session
from tests.support.log_reading import save, save_lines

MESSAGES = saved.RUN.messages[1:]
LOGS = {
    "claude-code": lambda folder: claude_session(ClaudeLog("s1"), MESSAGES).save(folder / "s1.jsonl"),
    "codex": lambda folder: codex_session(CodexLog("t1"), MESSAGES).save(folder / "rollout-t1.jsonl"),
    "cline": lambda folder: cline.session(folder, cline.START),
    "cline-task": lambda folder: cline.task(folder, [cline.request(1, -1), cline.request(2, 1)]),
    "gemini-cli": lambda folder: save_lines(folder / "session-1.jsonl", [gemini.HEADER, *gemini.START]),
    "gemini-cli-old": lambda folder: save(
        folder / "session-1.json", gemini.HEADER | {"messages": gemini.START}
    ),
    "opencode": lambda folder: opencode.in_export(folder, opencode.START),
    "pi": lambda folder: save_lines(folder / "x_s1.jsonl", pi.START),
    "qwen-code": lambda folder: save_lines(folder / "s1.jsonl", qwen.START),
    "saved-body": lambda folder: save(folder / "body.json", saved.BODY),
    "saved-lines": lambda folder: save_lines(folder / "chat.jsonl", saved.ITEMS),
}


def written(values, **options):
    return "".join(json.dumps(value, **{"ensure_ascii": False} | options) + "\n" for value in values)


WAYS = {
    "indented": lambda values: written(values, indent=2).encode(),
    "tabs and sorted keys": lambda values: written(values, indent="\t", sort_keys=True).encode(),
    "notepad": lambda values: written(values, indent=4).replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": lambda values: written(values).replace("\n", "\r").encode(),
    "powershell": lambda values: written(values).replace("\n", "\r\n").encode("utf-16"),
    "gzip": lambda values: gzip.compress(written(values, indent=2).encode()),
}


def values_in(path):
    try:
        return [json.loads(path.read_text())]
    except ValueError:
        return list(map(json.loads, path.read_text().splitlines()))


async def replayed(path, home):
    options = ReplayOptions(home=home, paths=[path], model="gpt-5.4")
    return await Replay(options, Settings(data_dir=home / "data")).play()


@pytest.mark.parametrize("kind", LOGS)
async def test_the_figures_stay_or_the_cause_is_named(tmp_path, kind):
    path = LOGS[kind](tmp_path)
    values, expected = values_in(path), await replayed(path, tmp_path)
    assert (
        expected["results"][0]["totals"]["calls"] and not expected["read_in_part"] and not expected["notes"]
    )
    for way, save_again in WAYS.items():
        path.write_bytes(save_again(values))
        document = await replayed(path, tmp_path)
        assert document | {"found": None} == expected | {"found": None}, way

    path.write_bytes(written(values).replace("{", '{"by": "René", ', 1).encode("cp1252", "replace"))
    try:
        said = str((await replayed(path, tmp_path))["read_in_part"])
    except UserError as fault:
        said = str(fault)
    assert "not UTF-8" in said and "line 1" in said
