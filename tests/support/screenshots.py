"""An agent that gets a screenshot after each step."""

import base64
import random

from proxy.history.message import Media, Message, Role, ToolCall, ToolResult
from proxy.simulator import ScriptedReply, Tool

TOOLS = [Tool("click", "Click, and take a screenshot.")]
TASK = "Fill in the claim form, and do not press Submit."


def image_data(number, size_bytes):
    return base64.b64encode(random.Random(number).randbytes(size_bytes * 3 // 4)).decode()


def image(api, number, size_bytes):
    """An image whose base64 has this size."""
    data = image_data(number, size_bytes)
    part = {
        "chat": {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}},
        "responses": {"type": "input_image", "image_url": f"data:image/png;base64,{data}"},
        "messages": {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}},
        "gemini": {"inlineData": {"mimeType": "image/png", "data": data}},
    }[api]
    return Media("image", part, 0)


def step(api, number, size_bytes, thinking=""):
    """The reply of turn `number`, and its result. Only two formats take an image inside a result."""
    call, shot = ToolCall(f"call_{number}", "click", f'{{"field":{number}}}'), image(api, number, size_bytes)
    reply = Message(Role.ASSISTANT, (f"Next is field {number}.",), (call,), reasoning=thinking)
    text = f"Field {number} now reads V{number * 7919}."
    if api in ("responses", "messages"):
        return [reply, Message(Role.TOOL, results=(ToolResult(call.id, text, media=(shot,)),))]
    return [reply, Message(Role.TOOL, results=(ToolResult(call.id, text),)), Message(Role.USER, (shot,))]


async def take_screenshots(client, provider, steps, size_bytes, thinking=""):
    """Yield the answer to each call of the run, with the number of the newest screenshot."""
    history = [Message(Role.USER, (TASK,))]
    for number in range(steps + 1):
        following = step(client.api, number + 1, size_bytes, thinking)
        provider.script = lambda _, said=following[0]: ScriptedReply(said.text, said.calls, said.reasoning)
        yield number, await client.send(history, TOOLS)
        history += following
