import json

import pytest

from proxy.history.message import Message, Role, ToolCall, ToolResult
from proxy.replay.reuse import Reuse, ReuseMeter
from proxy.simulator import Tool

LINE = 'raise ValueError("the amount is négative")'


def reply(text="", name="edit", **arguments):
    return Message(Role.ASSISTANT, (text,), (ToolCall("1", name, json.dumps(arguments)),))


def result(text):
    return Message(Role.TOOL, results=(ToolResult("1", text),))


def test_only_what_came_from_the_history_counts():
    history = [
        Message(Role.SYSTEM, ("Use run_tests when ready.",)),
        result("src/shop/tax.py has parseAmount, run_tests, read_file, something and old_total_cents"),
        reply(text_to_add=f"x\nload_rate = 1\n{LINE}"),
        reply(
            "With run_tests and read_file, something about parseAmount, total_cents and brand_new.",
            edits=[{"path": "src/shop/tax.py", "old": f"    {LINE}\nload_rate"}],
        ),
    ]
    reuse = ReuseMeter([Tool("read_file")], len).measure(history, "parseAmounts in src/shop/tax.py")
    assert reuse == Reuse(names=4, names_in_view=1, lines=1, lines_in_view=0)


FILE = "\n".join(f"rate_{number} = rate_table.look_up({number})" for number in range(20))
READ = [reply(name="read", path="rates.py"), result(FILE)]


def edit(old):
    return reply(path="rates.py", old_string=old, new_string="rate = 0")


@pytest.mark.parametrize(
    ("answer", "forwarded", "is_reread"),
    [
        (edit("rate_3 ="), "", True),
        (
            reply(name="apply_patch", input="*** Begin Patch\n*** Update File: rates.py\n-rate_3 =\n+x"),
            "",
            True,
        ),
        (edit("rate_3 ="), FILE, False),
        (edit("a line that the history never held"), "", False),
        (reply("\n".join(FILE.splitlines()[:3])), "", True),
        (reply("\n".join(FILE.splitlines()[:2])), "", False),
    ],
)
def test_a_reply_that_needs_folded_text_is_a_reread(answer, forwarded, is_reread):
    reuse = ReuseMeter([], len).measure([*READ, answer], forwarded)
    assert reuse.reread_tokens == (len(FILE) if is_reread else 0)


def test_fetched_text_is_carried_until_the_next_compaction():
    meter = ReuseMeter([], len)
    prompts = ("a checkpoint", "a checkpoint and a turn", "the next")
    reuses = [meter.measure([*READ, edit(f"rate_{at} =")], prompt) for at, prompt in enumerate(prompts)]
    assert [(r.reread_tokens, r.carried_tokens) for r in reuses] == [
        (len(FILE), 0),
        (0, len(FILE)),
        (len(FILE), 0),
    ]
