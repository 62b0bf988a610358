"""The Responses API, from the provider's side."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise

from proxy import jsonio
from proxy.history.message import ToolCall
from proxy.jsonio import JsonObject, as_object, as_text
from proxy.simulator import exchange
from proxy.simulator.billing import SimulatedUsage
from proxy.simulator.exchange import Event, Prompt, PromptBlock, Received, ScriptedReply, canonical, objects

error = exchange.openai_error

# The calls that the client answers. The server runs the other kinds itself.
_CALLS = (
    "function_call",
    "custom_tool_call",
    "computer_call",
    "shell_call",
    "apply_patch_call",
    "program",
    "local_shell_call",
    "tool_search_call",
    "mcp_approval_request",
    "clock_call",
    "video_metadata_call",
    "video_read_call",
)
_ANSWERS = (*(f"{kind}_output" for kind in _CALLS), "tool_search_output", "mcp_approval_response")
_ANSWER_IDS = ("call_id", "approval_request_id", "id")
_SEALED = "sealed."
_OVERFLOW = "Your input exceeds the context window of this model. Please adjust your input and try again."


@dataclass(frozen=True, slots=True)
class Declared:
    """One tool, out of its namespace."""

    definition: JsonObject
    namespace: str = ""


def name_of(tool: JsonObject) -> str:
    return as_text(tool.get("name") or tool.get("server_label") or tool.get("type"))


def without_deferred(tools: object) -> list[JsonObject]:
    """What the model reads of these tools before it searches."""
    return [
        tool | {"tools": without_deferred(tool["tools"])} if "tools" in tool else tool
        for tool in objects(tools)
        if not tool.get("defer_loading")
    ]


class ResponsesTools:
    """The declared tools, and which of them the model can call, as the input is read from its start."""

    def __init__(self, tools: object) -> None:
        self.declared: dict[str, Declared] = {}
        self.hidden: set[str] = set()
        self.faults: list[str] = []
        self._declare(tools)

    def read(self, item: JsonObject) -> None:
        match item.get("type"):
            case "additional_tools":
                self._declare(item.get("tools"))
                if item.get("role") != "developer":
                    self.faults.append("Invalid 'role' of an 'additional_tools' item: expected 'developer'.")
            case "tool_search_output":
                self._declare(item.get("tools"), loaded=True)
            case "configuration_update":
                self._update(as_object(item.get("tools")))

    def _declare(self, tools: object, *, loaded: bool = False, namespace: str = "") -> None:
        for tool in objects(tools):
            if tool.get("type") == "namespace":
                self._declare(tool.get("tools"), loaded=loaded, namespace=name_of(tool))
                continue
            self.declared[name_of(tool)] = Declared(tool, namespace)
            self.hidden.discard(name_of(tool))
            if tool.get("defer_loading") and not loaded:
                self.hidden.add(name_of(tool))

    def _update(self, change: JsonObject) -> None:
        if "replace" in change:
            self.hidden.update(self.declared)
            if len(change) > 1:
                self.faults.append("'tools.replace' cannot be used together with 'add' or 'remove'.")
        for entry in objects(change.get("replace") or change.get("add")):
            if "reference" in entry:
                self.hidden.difference_update(self._resolved(as_object(entry["reference"])))
            else:
                self._declare([entry.get("definition")])
        for reference in objects(change.get("remove")):
            self.hidden.update(self._resolved(reference))

    def _resolved(self, reference: JsonObject) -> list[str]:
        wanted = name_of(reference)
        names = [name for name, tool in self.declared.items() if wanted in (name, tool.namespace)]
        if not names:
            self.faults.append(f"Tool reference '{wanted}' does not name a tool that was declared before it.")
        return names


def read(body: JsonObject, headers: Mapping[str, str], *, is_whole: bool = False) -> Prompt:
    """`is_whole`: the items of any previous response have been put into the body."""
    items, toolbox = _items(body), _toolbox(body)
    prompt = Prompt(exchange.tool_blocks(without_deferred(body.get("tools"))), toolbox.faults)
    prompt.reply_limit_tokens = exchange.reply_limit(body, "max_output_tokens")
    prompt.add_message(exchange.content_blocks("system", body.get("instructions")))
    for item in items:
        prompt.add_message(_blocks(item))
    prompt.hidden_tools = toolbox.hidden
    on_server = bool(body.get("conversation") or (body.get("previous_response_id") and not is_whole))
    if not items and not on_server and body.get("generate") is not False:
        prompt.faults.append("One of 'input', 'previous_response_id' or 'conversation' must be provided.")
    prompt.faults += _pairing_faults(items, on_server)
    prompt.faults += _reasoning_faults(items, stored=body.get("store") is not False)
    effort = as_object(body.get("reasoning")).get("effort")
    prompt.faults += exchange.openai_parameter_faults(body, effort, bool(toolbox.declared))
    if ("configuration_update", "configuration_update") in pairwise(item.get("type") for item in items):
        prompt.faults.append("Two 'configuration_update' items cannot be adjacent.")
    if any(item.get("type") == "compaction_trigger" for item in items[:-1]):
        prompt.faults.append("A 'compaction_trigger' item must be the last item of the input.")
    for name in ("max_tokens", "max_completion_tokens", "messages"):
        if name in body:
            prompt.faults.append(f"Unknown parameter: '{name}'.")
    if "include_usage" in as_object(body.get("stream_options")):
        prompt.faults.append("Unknown parameter: 'stream_options.include_usage'.")
    prompt.faults += _part_faults(items)
    return prompt


def _items(body: JsonObject) -> list[JsonObject]:
    given = body.get("input")
    return [{"role": "user", "content": given}] if isinstance(given, str) else objects(given)


def _toolbox(body: JsonObject) -> ResponsesTools:
    toolbox = ResponsesTools(body.get("tools"))
    for item in _items(body):
        toolbox.read(item)
    return toolbox


def _blocks(item: JsonObject) -> list[PromptBlock]:
    kind = item.get("type", "message")
    if kind == "message":
        return exchange.content_blocks(as_text(item.get("role")), item.get("content"))
    if kind == "reasoning":
        return [PromptBlock("assistant", "thinking", _unsealed(item), str(item.get("id")))]
    if kind == "compaction":
        return [PromptBlock("", "other", _unsealed(item))]
    if kind in ("function_call", "custom_tool_call"):
        text = f"{item.get('name')} {item.get('arguments', item.get('input'))}"
        return [PromptBlock("assistant", "call", text, str(item.get("call_id")))]
    if kind in ("function_call_output", "custom_tool_call_output", "computer_call_output"):
        return [exchange.result_block(item.get("call_id"), item.get("output"))]
    if kind == "additional_tools":
        return exchange.tool_blocks(without_deferred(item.get("tools")))
    if kind in _CALLS:
        return [PromptBlock("assistant", "call", canonical(item))]
    return [
        PromptBlock("tool", "result", canonical(item))
        if kind in _ANSWERS
        else PromptBlock("", "other", canonical(item))
    ]


def _sealed(text: str) -> str:
    return _SEALED + exchange.sealed(text)


def _unsealed(item: JsonObject) -> str:
    sealed = as_text(item.get("encrypted_content"))
    if sealed.startswith(_SEALED):
        return exchange.unsealed(sealed.removeprefix(_SEALED))
    return "\n".join(as_text(part.get("text")) for part in objects(item.get("summary")))


def _pairing_faults(items: list[JsonObject], on_server: bool) -> Iterator[str]:
    waiting: list[object] = []
    for item in items:
        if item.get("type") in _CALLS and item.get("execution") != "server":
            waiting.append(item.get("call_id") or item.get("id"))
        elif item.get("type") in _ANSWERS and item.get("execution") != "server":
            names = ("call_id",) if item["type"] == "function_call_output" else _ANSWER_IDS
            call_id = next(filter(None, map(item.get, names)), waiting[0] if waiting else None)
            if call_id in waiting:
                waiting.remove(call_id)
            elif not on_server:
                yield f"No tool call found for function call output with call_id {call_id}."
    is_async = [item.get("call_id") for item in items if item.get("async")]
    yield from (f"No tool output found for function call {name}." for name in waiting if name not in is_async)


def _reasoning_faults(items: list[JsonObject], stored: bool) -> Iterator[str]:
    """What the provider refuses about reasoning items.

    An item's id ends in the id of the reasoning that it came with, so nothing needs remembering.
    """
    seen = set()
    for at, item in enumerate(items):
        item_id = as_text(item.get("id"))
        if item.get("type") == "reasoning":
            seen.add(item_id)
            if not any(map(_is_generated, items[at + 1 : at + 2])):
                yield f"Reasoning '{item_id}' was provided without its required following item."
            if not stored and not item.get("encrypted_content"):
                yield f"Item with id '{item_id}' not found. Items are not persisted when `store` is false."
        elif "_rs_" in item_id and item_id[item_id.index("_rs_") + 1 :] not in seen:
            yield f"Item '{item_id}' was provided without its required 'reasoning' item."


def _is_generated(item: JsonObject) -> bool:
    kind = as_text(item.get("type"))
    return item.get("role") == "assistant" or kind in (*_CALLS, "reasoning") or kind.endswith("_call")


def _part_faults(items: list[JsonObject]) -> Iterator[str]:
    for at, item in enumerate(items):
        wrong = "input_text" if item.get("role") == "assistant" else "output_text"
        for part in objects(item.get("content")) if "role" in item else ():
            if part.get("type") in (wrong, "text"):
                yield f"Invalid value for 'input[{at}].content': '{part['type']}' does not suit this role."


def overflow(tokens: int, window_tokens: int) -> JsonObject:
    return error(_OVERFLOW, "context_length_exceeded")


def overflow_events(received: Received) -> Iterator[Event]:
    started = _envelope(received)
    failed = started | {
        "status": "failed",
        "error": {"code": "context_length_exceeded", "message": _OVERFLOW},
    }
    steps = [("created", started), ("in_progress", started), ("failed", failed)]
    return _numbered([{"type": f"response.{name}", "response": response} for name, response in steps])


def token_count(tokens: int) -> JsonObject:
    return {"object": "response.input_tokens", "input_tokens": tokens}


def respond(received: Received, reply: ScriptedReply, usage: SimulatedUsage) -> JsonObject:
    whole = _response(received, reply, usage)
    if not received.path.endswith("/compact"):
        return whole
    # The user's messages come back before the item that stands for everything else.
    output = [item for item in _items(received.body) if item.get("role") == "user"] + whole["output"]
    return {name: whole[name] for name in ("id", "created_at", "usage")} | {
        "object": "response.compaction",
        "output": output,
    }


def _response(received: Received, reply: ScriptedReply, usage: SimulatedUsage) -> JsonObject:
    return _envelope(received) | {
        "status": "incomplete" if reply.cut_short else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if reply.cut_short else None,
        "output": output_items(reply, str(received.number), _toolbox(received.body).declared),
        "usage": {
            "input_tokens": usage.input_tokens,
            "input_tokens_details": {
                "cached_tokens": usage.cache_read_tokens,
                "cache_write_tokens": usage.cache_write_tokens,
            },
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.input_tokens + usage.output_tokens,
        },
    }


def output_items(
    reply: ScriptedReply, name: str, tools: Mapping[str, Declared] | None = None
) -> list[JsonObject]:
    if reply.compacts:
        return [{"type": "compaction", "id": f"cmp_{name}", "encrypted_content": _sealed(reply.text)}]
    tools = tools or {}
    items: list[JsonObject] = []
    if reply.thinking:
        name = "rs_" + exchange.digest_of(name + reply.thinking).hex()[:24]
        items.append(
            {"type": "reasoning", "id": name, "summary": [], "encrypted_content": _sealed(reply.thinking)}
        )
    if reply.found_tools:
        search = {"call_id": None, "execution": "server", "status": "completed"}
        paths, found = {"paths": list(reply.found_tools)}, [tools[n].definition for n in reply.found_tools]
        items.append({"type": "tool_search_call", "id": f"tsc_{name}", **search, "arguments": paths})
        items.append({"type": "tool_search_output", "id": f"tso_{name}", **search, "tools": found})
    if reply.text or not reply.calls:
        content = [{"type": "output_text", "text": reply.text, "annotations": []}]
        message = {"type": "message", "id": f"msg_{name}", "role": "assistant", "status": "completed"}
        items.append(message | {"content": content})
    for at, call in enumerate(reply.calls):
        item = _call_item(call, f"fc_{at}_{name}", tools.get(call.name, Declared({})))
        items.append(item | {"async": True} if reply.is_async else item)
    return items


def _call_item(call: ToolCall, item_id: str, tool: Declared) -> JsonObject:
    item = {"id": item_id, "call_id": call.id, "name": call.name, "status": "completed"}
    if tool.namespace:
        item["namespace"] = tool.namespace
    match tool.definition.get("type"):
        case "custom":
            return {"type": "custom_tool_call", **item, "input": call.arguments}
        case "tool_search":
            del item["name"]
            arguments = jsonio.loads_exact(call.arguments)
            return {"type": "tool_search_call", **item, "execution": "client", "arguments": arguments}
    return {"type": "function_call", **item, "arguments": call.arguments}


def warmed_up(received: Received) -> JsonObject:
    """The response to a frame with `generate: false`."""
    return _envelope(received) | {"status": "completed"}


def events(received: Received, reply: ScriptedReply, usage: SimulatedUsage) -> Iterator[Event]:
    return events_of(received, respond(received, reply, usage))


def events_of(received: Received, final: JsonObject) -> Iterator[Event]:
    steps: list[JsonObject] = [
        {"type": f"response.{n}", "response": _envelope(received)} for n in ("created", "in_progress")
    ]
    for index, item in enumerate(final["output"]):
        steps += [step | {"output_index": index} for step in _item_events(item)]
    return _numbered([*steps, {"type": f"response.{final['status']}", "response": final}])


def _item_events(item: JsonObject) -> Iterator[JsonObject]:
    blank = {name: type(item[name])() for name in ("content", "arguments", "input") if name in item}
    yield {"type": "response.output_item.added", "item": item | blank}
    where: JsonObject = {"item_id": item["id"]}
    if item["type"] == "message":
        part, where = item["content"][0], where | {"content_index": 0}
        yield {"type": "response.content_part.added", **where, "part": part | {"text": ""}}
        yield from _deltas("output_text", where | {"logprobs": []}, "text", part["text"])
        yield {"type": "response.content_part.done", **where, "part": part}
    elif item["type"] == "function_call":
        yield from _deltas("function_call_arguments", where, "arguments", item["arguments"])
    elif item["type"] == "custom_tool_call":
        yield from _deltas("custom_tool_call_input", where, "input", item["input"])
    yield {"type": "response.output_item.done", "item": item}


def _deltas(kind: str, where: JsonObject, field: str, text: str) -> Iterator[JsonObject]:
    for piece in exchange.pieces(text):
        yield {"type": f"response.{kind}.delta", **where, "delta": piece}
    yield {"type": f"response.{kind}.done", **where, field: text}


def _numbered(steps: list[JsonObject]) -> Iterator[Event]:
    return ((step["type"], step | {"sequence_number": number}) for number, step in enumerate(steps))


def _envelope(received: Received) -> JsonObject:
    return {
        "id": f"resp_{received.number}",
        "object": "response",
        "created_at": 1,
        "model": received.model,
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        "previous_response_id": received.body.get("previous_response_id"),
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": None,
    }
