import json

from proxy.history.message import Message, Role, ToolCall
from proxy.replay.reuse import Reused, reused_by
from proxy.simulator import Block, Prompt

LINE = 'raise ValueError("the amount is négative")'


def test_only_what_came_from_the_history_counts():
    earlier_call = json.dumps({"text": f"x\nload_rate = 1\n{LINE}"})
    whole = Prompt(
        [
            Block("system", "text", "Use run_tests when ready."),
            Block(
                "tool", "result", "src/shop/tax.py has parseAmount, run_tests, something and old_total_cents"
            ),
            Block("assistant", "call", earlier_call),
        ]
    )
    arguments = json.dumps({"edits": [{"path": "src/shop/tax.py", "old": f"    {LINE}\nload_rate"}]})
    prose = "With run_tests, something about parseAmount, total_cents and brand_new."
    reply = Message(Role.ASSISTANT, (prose,), (ToolCall("1", "edit", arguments),))
    reused = reused_by(reply, whole)
    assert reused == Reused(["ValueError", "load_rate", "parseAmount", "src/shop/tax.py"], [LINE])
    assert reused.still_in("parseAmounts in src/shop/tax.py") == Reused(["src/shop/tax.py"], [])
