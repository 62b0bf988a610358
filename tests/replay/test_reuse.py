import json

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
    reuse = ReuseMeter([Tool("read_file")]).measure(history, "parseAmounts in src/shop/tax.py")
    assert reuse == Reuse(names=4, names_in_view=1, lines=1, lines_in_view=0)
