"""A strict model provider on a loopback socket, and a client for it. Used by `demo`, `replay` and the tests.

It reads requests with its own code, not with `proxy.wire`, so that it checks the proxy independently.

    async with Simulator(window_tokens=8000, prices=Prices.of("2", "10", cache_read="0.2")) as provider:
        run = coding_run(turns=40, seed=1)
        provider.script = run.script                     # or any callable: Received -> Reply
        async with Client(provider.url, api="messages", stream=True) as client:
            for history in run.histories():              # the history before each model reply
                answer = await client.send(history, run.tools)
                assert answer.status == 200, answer.body
        provider.received[-1].prompt.text, provider.received[-1].usage, provider.billed_usd

`provider.url` ends in `/v1`; `provider.origin` does not. `request_body` writes a body without sending it.
To inject a fault, set `provider.intercept`; returning None lets the request go on:

    async def summaries_fail(request, received):
        return web.Response(status=500) if received.purpose else None
"""

from proxy.simulator.backends import LITE_HEADER, Backend, Limits
from proxy.simulator.billing import SimulatedUsage, Tariff
from proxy.simulator.client import Answer, Client, Tool, request_body
from proxy.simulator.exchange import APIS, Api, Prompt, PromptBlock, Received, ScriptedReply
from proxy.simulator.provider import RenderedReply, Simulator
from proxy.simulator.scripts import SUMMARY_HEADINGS, ScriptedRun, coding_run, stand_in_summary

__all__ = [
    "APIS",
    "LITE_HEADER",
    "SUMMARY_HEADINGS",
    "Answer",
    "Api",
    "Backend",
    "Client",
    "Limits",
    "Prompt",
    "PromptBlock",
    "Received",
    "RenderedReply",
    "ScriptedReply",
    "ScriptedRun",
    "SimulatedUsage",
    "Simulator",
    "Tariff",
    "Tool",
    "coding_run",
    "request_body",
    "stand_in_summary",
]
