"""Chat Completions, from the provider's side."""

from collections.abc import Iterator, Mapping
from itertools import pairwise

from proxy.history.message import ToolCall
from proxy.jsonio import JsonObject, as_object, as_text
from proxy.simulator import exchange
from proxy.simulator.billing import SimulatedUsage
from proxy.simulator.exchange import Event, Prompt, PromptBlock, Received, ScriptedReply, objects

error = exchange.openai_error


def read(body: JsonObject, headers: Mapping[str, str]) -> Prompt:
    messages, tools = objects(body.get("messages")), objects(body.get("tools"))
    prompt = Prompt(exchange.tool_blocks(tools))
    prompt.reply_limit_tokens = exchange.reply_limit(body, "max_completion_tokens", "max_tokens")
    prompt.custom_tools = {as_text(as_object(tool.get("custom")).get("name")) for tool in tools}
    for message in messages:
        prompt.add_message(_blocks(message))
        if prompt.blocks and any(map(exchange.is_marked, [message, *objects(message.get("tool_calls"))])):
            prompt.blocks[-1].marker_seconds = exchange.MARKER_SECONDS
    prompt.faults += _message_faults(messages)
    prompt.faults += exchange.openai_parameter_faults(body, body.get("reasoning_effort"), bool(tools))
    if body.get("stream_options") is not None and body.get("stream") is not True:
        prompt.faults.append("The 'stream_options' parameter is only allowed when 'stream' is enabled.")
    return prompt


def _blocks(message: JsonObject) -> list[PromptBlock]:
    role = as_text(message.get("role"))
    if role in ("tool", "function"):
        return [exchange.result_block(message.get("tool_call_id"), message.get("content"))]
    thinking = as_text(message.get("reasoning_content"))
    blocks = [PromptBlock(role, "thinking", thinking)] if thinking else []
    blocks += exchange.content_blocks(role, message.get("content"))
    if audio := as_text(as_object(message.get("audio")).get("id")):
        blocks.append(PromptBlock(role, "media", "", audio, exchange.MEDIA_TOKENS))
    legacy = [{"function": message["function_call"]}] if message.get("function_call") else []
    for call in objects(message.get("tool_calls")) + legacy:
        inner = as_object(call.get("function") or call.get("custom"))
        text = f"{inner.get('name')} {inner.get('arguments', inner.get('input'))}"
        blocks.append(PromptBlock(role, "call", text, str(call.get("id")), exchange.MESSAGE_TOKENS))
    return blocks


def _message_faults(messages: list[JsonObject]) -> Iterator[str]:
    if not messages:
        yield "Invalid 'messages': expected an array with at least one message."
    waiting: list[object] = []
    previous: JsonObject = {}
    for at, message in enumerate([*messages, {"role": "end", "content": ""}]):
        role = message.get("role")
        if role == "tool":
            if message.get("tool_call_id") in waiting:
                waiting.remove(message.get("tool_call_id"))
            else:
                yield f"messages[{at}]: role 'tool' must be a response to a preceeding message with calls."
            continue
        if waiting:
            yield f"An assistant message with 'tool_calls' must be followed by tool messages for: {waiting}."
        if role == "function" and not previous.get("function_call"):
            yield f"messages[{at}]: role 'function' must be a response to a preceeding message with a call."
        if message.get("tool_calls") == []:
            yield f"Invalid 'messages[{at}].tool_calls': empty array."
        stand_ins = ("tool_calls", "function_call", "audio", "refusal")
        if message.get("content") in (None, []) and not any(map(message.get, stand_ins)):
            yield f"Invalid value for 'messages[{at}].content': expected a string or content parts."
        waiting, previous = [call.get("id") for call in objects(message.get("tool_calls"))], message


def template_faults(body: JsonObject) -> Iterator[str]:
    """What the chat templates of self-hosted models refuse."""
    roles = [message.get("role") for message in objects(body.get("messages"))]
    if "system" in roles[1:] or "developer" in roles[1:]:
        yield "System message must be at the beginning."
    dialogue = [role for role in roles if role not in ("system", "developer")]
    if "user" not in dialogue:
        yield "No user query found in messages."
    if dialogue[:1] != ["user"] or any(a == b != "tool" for a, b in pairwise(dialogue)):
        yield "Conversation roles must alternate user/assistant/user/assistant/..."


def overflow(tokens: int, window_tokens: int) -> JsonObject:
    return error(
        f"Input tokens exceed the configured limit of {window_tokens} tokens. "
        f"Your messages resulted in {tokens} tokens. Please reduce the length of the messages.",
        "context_length_exceeded",
    )


def respond(received: Received, reply: ScriptedReply, usage: SimulatedUsage) -> JsonObject:
    message: JsonObject = {"role": "assistant", "content": reply.text or (None if reply.calls else "")}
    if reply.thinking:
        message["reasoning_content"] = reply.thinking
    if reply.calls:
        message["tool_calls"] = [write_call(c, c.name in received.prompt.custom_tools) for c in reply.calls]
    choice = {"index": 0, "message": message, "finish_reason": _finish_reason(reply)}
    return _envelope(received, "chat.completion") | {"choices": [choice], "usage": _usage(usage)}


def events(received: Received, reply: ScriptedReply, usage: SimulatedUsage) -> Iterator[Event]:
    with_usage = as_object(received.body.get("stream_options")).get("include_usage")
    envelope = _envelope(received, "chat.completion.chunk") | ({"usage": None} if with_usage else {})
    deltas: list[JsonObject] = [{"role": "assistant", "content": ""}]
    deltas += [{"reasoning_content": piece} for piece in exchange.pieces(reply.thinking)]
    deltas += [{"content": piece} for piece in exchange.pieces(reply.text)]
    for index, call in enumerate(reply.calls):
        custom = call.name in received.prompt.custom_tools
        kind, field = ("custom", "input") if custom else ("function", "arguments")
        parts = [write_call(ToolCall(call.id, call.name, ""), custom)]
        parts += [{kind: {field: piece}} for piece in exchange.pieces(call.arguments)]
        deltas += [{"tool_calls": [{"index": index, **part}]} for part in parts]
    for delta in deltas:
        yield "", envelope | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield "", envelope | {"choices": [{"index": 0, "delta": {}, "finish_reason": _finish_reason(reply)}]}
    if with_usage:
        yield "", envelope | {"choices": [], "usage": _usage(usage)}
    yield "", "[DONE]"


def write_call(call: ToolCall, custom: bool = False) -> JsonObject:
    if custom:
        return {"id": call.id, "type": "custom", "custom": {"name": call.name, "input": call.arguments}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _envelope(received: Received, kind: str) -> JsonObject:
    return {"id": f"chatcmpl-{received.number}", "object": kind, "created": 1, "model": received.model}


def _finish_reason(reply: ScriptedReply) -> str:
    return "length" if reply.cut_short else "tool_calls" if reply.calls else "stop"


def _usage(usage: SimulatedUsage) -> JsonObject:
    writes = {"cache_write_tokens": usage.cache_write_tokens} if usage.cache_write_tokens else {}
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.input_tokens + usage.output_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cache_read_tokens, **writes},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
