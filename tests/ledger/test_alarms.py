"""The events for a loop and for a rate of spend."""

import json
import time

import pytest
from aiohttp import web

from proxy.store import Scope
from tests.support.proxy import eventually

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "bash", "parameters": {"type": "object"}}}]


@pytest.fixture
async def webhook(aiohttp_server):
    posted = []

    async def take(request):
        posted.append(await request.json())
        return web.Response()

    app = web.Application()
    app.router.add_post("/", take)
    return str((await aiohttp_server(app)).make_url("/")), posted


async def play(proxy, steps):
    messages = [{"role": "user", "content": "Mend the tests."}]
    for n, (command, output) in enumerate(steps):
        function = {"name": "bash", "arguments": json.dumps({"command": command})}
        messages += [
            {"role": "assistant", "tool_calls": [{"id": f"c{n}", "type": "function", "function": function}]},
            {"role": "tool", "tool_call_id": f"c{n}", "content": output},
        ]
        assert (await proxy.chat(messages, tools=TOOLS)).status == 200
    await proxy.stop()


@pytest.mark.parametrize("round_of", [["pytest hush"], ["pytest hush", "cat hush.py"]])
async def test_a_loop_is_posted_once_without_its_text(start_proxy, webhook, round_of):
    url, posted = webhook
    proxy = await start_proxy(webhook_url=url, shutdown_grace_seconds=2)
    steps = [(command, f"1 failed in 0.{n}1s") for n in range(9) for command in round_of]
    await play(proxy, [("ls", "a b"), *steps])
    (event,) = posted
    assert (event["kind"], event["detail"]["tools"]) == ("loop", ["bash"])
    assert event["detail"]["times"] >= 4 and event["conversation"] and "hush" not in json.dumps(event)


@pytest.mark.parametrize(
    ("steps", "settings"),
    [
        ([("pytest", f"{9 - n} failed") for n in range(9)], {}),
        ([(f"touch file{n}", "") for n in range(9)], {}),
        ([("pytest", "1 failed")] * 3, {}),
        ([("pytest", "1 failed")] * 9, {"loop_repeats": 0}),
    ],
)
async def test_progress_is_no_loop(start_proxy, steps, settings):
    await play(proxy := await start_proxy(**settings), steps)
    assert not proxy.read(lambda reader: reader.events(Scope()))


async def test_replicas_spending_fast_together_raise_one_event_for_each_stretch(start_proxy, webhook):
    (url, posted), now = webhook, [time.time() // 600 * 600 + 590]
    prices = {"*": {"input_usd_per_mtok": 0, "output_usd_per_mtok": 10**6}}
    common = {"webhook_url": url, "models": prices, "clock": lambda: now[0], "shutdown_grace_seconds": 2}
    first = await start_proxy(**common)
    await first.chat(HELLO, {"x-pleat-conversation": "small"})
    each_usd = first.rows()[0].cost_nanos / 10**9
    one, two = [await start_proxy(spend_rate_usd=2.5 * each_usd, **common) for _ in range(2)]
    for proxy in (one, two):
        await proxy.chat(HELLO, {"x-pleat-conversation": "large"})
    await eventually(lambda: posted)
    assert (posted[0]["kind"], posted[0]["conversation"]) == ("spend_rate", "large")
    assert float(posted[0]["detail"]["spent_usd"]) == 3 * each_usd
    now[0] += 20  # a process that knows nothing of the first event looks as it starts
    late = await start_proxy(spend_rate_usd=each_usd, **common)
    await late.stop()
    now[0] += 700
    for _ in range(3):
        await one.chat(HELLO)
    await eventually(lambda: len(posted) > 1)
    assert [event["at_ms"] for event in posted[1:]] == [int(now[0] * 1000)]
