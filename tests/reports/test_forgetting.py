"""Signs of forgetting and unfoldings, from a real call to what `pleat show` prints."""

import json
import re

from tests.reports.test_commands import document, ledger, pleat
from tests.support.histories import TOOLS, assistant, prose, system, tool_turn, tool_turns, user
from tests.support.ledger import call, checkpoint


def step(number, tool, result, **arguments):
    function = {"name": tool, "arguments": json.dumps(arguments)}
    return [
        assistant("Next.", tool_calls=[{"id": f"step_{number}", "type": "function", "function": function}]),
        {"role": "tool", "tool_call_id": f"step_{number}", "content": result},
    ]


async def test_each_sign_is_booked_and_shown(start_proxy):
    proxy = await start_proxy(threshold=12_000, summarizer="none")
    history = [system(), user("Fix the parser.")]
    history += step(0, "read_file", prose(1500, 1), path="lexer.txt")
    history += step(1, "read_file", prose(1500, 2), path="grammar.txt") + tool_turns(100, 130)
    asking = tool_turn(131, words=5)
    asking[0]["content"] = "pleat:unfold 5"
    failure = "Error: String to replace not found in file."
    for turn in (
        [],
        step(2, "read_file", "the parser reads", path="lexer.txt"),
        step(3, "edit_file", failure, path="grammar.txt", old_string="open brackets", new_string="tags"),
        asking,
    ):
        history += turn
        assert (await proxy.chat(history, tools=TOOLS)).status == 200
    await proxy.stop()

    shown = document(proxy.settings, "show")
    names = ("files_reread", "edits_failed", "unfoldings")
    signs = [[row[name] for name in names] for row in shown["calls"]]
    assert signs == [[0, 0, 0], [1, 0, 0], [0, 1, 1], [0, 0, 1]]
    assert [shown["totals"][name] for name in (*names, "compactions")] == [1, 1, 2, 1]
    items = [(item["trigger"], item["score"]) for one in shown["checkpoints"] for item in one["recalled"]]
    assert items == [("failed edit", None), ("request", None)]
    text = pleat(proxy.settings, "show")
    assert "folded files read again 1, failed edits of folded files 1, unfoldings 2" in text
    assert re.search(r"(?s)compacted \(.*checkpoint reused.*; unfolded 1.*the same", text)
    assert "recall" not in text


def test_an_older_recall_has_its_trigger_and_a_retry_counts_once(tmp_path):
    rows = [call(files_reread=1, outcome=outcome) for outcome in ("error", "refused", "ok")]
    recall = checkpoint(method="recall", recalled=[{"source": "turn 3, user", "score": 0.5}])
    shown = document(ledger(tmp_path, *rows, recall), "show")
    assert shown["checkpoints"][0]["recalled"] == [
        {"source": "turn 3, user", "score": 0.5, "trigger": "recall"}
    ]
    assert (shown["totals"]["files_reread"], shown["totals"]["compactions"]) == (1, 0)
