"""Short runs whose prompts are large enough to be cached, and what Pleat makes of them."""

import json

from proxy.history.message import Message, Role, ToolCall, ToolResult
from proxy.simulator import Tool
from tests.support.histories import prose
from tests.support.tokens import signed_in

RULES = prose(1500, 1)
TOOLS = [Tool("bash", "Run a command."), Tool("edit", "Change a file.")]


def history(turns, *, system=RULES, task="Fix the parser.", tool="bash", words=1200):
    messages = [Message(Role.SYSTEM, (system,)), Message(Role.USER, (f"{task}\n{prose(words, 2)}",))]
    for turn in range(turns):
        call = ToolCall(f"call_{turn}", tool, json.dumps({"command": f"cat {task[:3]}{turn}.txt"}))
        result = ToolResult(call.id, prose(words, 10 + turn))
        messages += [Message(Role.ASSISTANT, calls=(call,)), Message(Role.TOOL, results=(result,))]
    return messages


def without_markers(value):
    if isinstance(value, dict):
        return {name: without_markers(inner) for name, inner in value.items() if name != "cache_control"}
    return list(map(without_markers, value)) if isinstance(value, list) else value


async def send(client, messages, tools=TOOLS, *, marked=True, headers=None, **fields):
    body = client.body(messages, tools)
    answer = await client.post((body if marked else without_markers(body)) | fields, headers=headers)
    assert answer.status == 200, answer.body
    return answer


async def api(proxy, route, **query):
    proxy.rows()  # writes what still waits in the journal
    async with proxy.http.get(
        f"{proxy.origin}/pleat/api/{route}", params=query, headers=signed_in(proxy.settings)
    ) as response:
        assert response.status == 200, await response.text()
        return await response.json()
