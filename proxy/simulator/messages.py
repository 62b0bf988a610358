"""Anthropic Messages, from the provider's side.

A tool with `defer_loading` is no part of the prompt. Its definition appears where a reference loads it.

A signature binds a thinking block to its prompt, as current Claude models do. It holds three hashes: of the
thinking, of everything before it apart from thinking, and of the previous thinking block's signature. So
thinking may be removed from the start or the end, but not the middle.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, pairwise

from xxhash import xxh3_64, xxh3_64_hexdigest

from proxy import jsonio
from proxy.jsonio import JsonObject, as_object, as_text
from proxy.simulator import exchange
from proxy.simulator.billing import SimulatedUsage
from proxy.simulator.exchange import (
    Event,
    Prompt,
    PromptBlock,
    Received,
    ScriptedReply,
    canonical,
    digest_of,
    objects,
)

_MAX_MARKERS = 4
_NO_SAMPLING_VERSION = "2026-10-21"
_BINDING_BETA = "thinking-binding-controls-2026-08-01"
_TOOL_CHANGES = ("tool_addition", "tool_removal")
_ASSISTANT_ONLY = ("_tool_use", "_tool_result", "mcp_tool_listing", "fallback", "compaction")
_Turn = tuple[object, list[JsonObject]]
MODIFIED = "`thinking` or `redacted_thinking` blocks cannot be modified."
UNBOUND = "Invalid `signature` in `thinking` block. The block is bound to a different conversation."


def read(body: JsonObject, headers: Mapping[str, str]) -> Prompt:
    thinking = as_object(body.get("thinking"))
    prompt = _prompt_of(body)
    prompt.must_think = thinking.get("type") == "enabled"
    prompt.reply_limit_tokens = exchange.reply_limit(body, "max_tokens")
    _check_markers(prompt, body)
    sent = objects(body.get("messages"))
    prompt.faults += [f"messages.{at}: {fault}" for at, m in enumerate(sent) for fault in _message_faults(m)]
    # A system message that only changes a setting may stand between any two. Those of one role count as one.
    placed = [m for at, m in enumerate(sent) if not at or m.get("role") != "system" or _parts(m)]
    grouped = groupby(placed, lambda message: message.get("role"))
    turns = [(role, [part for message in group for part in _parts(message)]) for role, group in grouped]
    on_server = bool(as_object(body.get("thread")).get("previous_message_id"))
    token = as_text(as_object(body.get("resumption")).get("token") or body.get("fallback_credit_token"))
    if token and not exchange.continues(token, prompt.blocks):
        prompt.faults.append("resumption_request_changed: `messages` differs from the paused request's.")
    elif not token and turns and turns[-1][0] == "assistant":
        prompt.faults.append("This model does not support assistant message prefill.")
    prompt.faults += _order_faults(turns)
    prompt.faults += () if on_server else _pairing_faults(turns)
    prompt.faults += _parameter_faults(body, headers)
    if any(block.kind == "text" and not block.text.strip() for block in prompt.blocks):
        prompt.faults.append("messages: text content blocks must be non-empty.")
    if prompt.must_think and not _opens_with_thinking(turns):
        prompt.faults.append("Expected `thinking`: the current assistant turn must start with such a block.")
    drops = as_object(thinking.get("block_binding")).get("prefix_mismatch_behavior") == "drop_block"
    if drops and _BINDING_BETA not in headers.get("anthropic-beta", ""):
        prompt.faults.append("thinking.block_binding: Extra inputs are not permitted.")
    for block, reason in list(_broken_signatures(prompt.blocks)):
        if drops and reason == UNBOUND:
            prompt.blocks.remove(block)
        else:
            prompt.faults.append(reason)
    return prompt


def blocks_of(body: JsonObject) -> list[PromptBlock]:
    return _prompt_of(body).blocks


def _prompt_of(body: JsonObject) -> Prompt:
    tools = objects(body.get("tools"))
    toolbox = MessagesTools(tools)
    shown = [tool for tool in tools if not tool.get("defer_loading")]
    prompt = Prompt(list(map(_marked, exchange.tool_blocks(shown), shown)))
    sent = [{"role": "system", "content": body.get("system") or []}, *objects(body.get("messages"))]
    last_user = max((at for at, message in enumerate(sent) if message.get("role") == "user"), default=0)
    for at, message in enumerate(sent):
        blocks = []
        for part in _parts(message):
            blocks += [*toolbox.read(part), _marked(_block(as_text(message.get("role")), part), part)]
        for block in blocks:
            block.expired = at < last_user and message.get("clear_at") == "next_user_message"
        prompt.add_message(blocks)
    prompt.faults += toolbox.faults
    prompt.hidden_tools = toolbox.hidden
    return prompt


def _parts(message: JsonObject) -> list[JsonObject]:
    content = message.get("content")
    return [{"type": "text", "text": content}] if isinstance(content, str) else objects(content)


def _block(role: str, part: JsonObject) -> PromptBlock:
    match part.get("type"):
        case "thinking":
            return PromptBlock(role, "thinking", *thinking_in(part))
        case "tool_use":
            text = f"{part.get('name')} {canonical(part.get('input'))}"
            return PromptBlock(role, "call", text, str(part.get("id")), exchange.MESSAGE_TOKENS)
        case "tool_result":
            return exchange.result_block(part.get("tool_use_id"), part.get("content"))
    return exchange.part_block(role, part)


def thinking_in(part: JsonObject) -> tuple[str, str]:
    """A thinking block's text, be it shown or hidden, and the hashes that sign it."""
    hashes, _, hidden = as_text(part.get("signature")).partition(".")
    return as_text(part.get("thinking")) or exchange.unsealed(hidden), hashes


def with_thinking_hidden(part: JsonObject) -> JsonObject:
    return part | {"thinking": "", "signature": f"{part['signature']}.{exchange.sealed(part['thinking'])}"}


def _marked(block: PromptBlock, part: JsonObject) -> PromptBlock:
    block.marker_seconds = max(map(_marker_seconds, [part, *objects(part.get("content"))]))
    return block


def _marker_seconds(holder: JsonObject) -> int:
    marker = holder.get("cache_control")
    return 0 if not marker else 3600 if as_object(marker).get("ttl") == "1h" else 300


def _check_markers(prompt: Prompt, body: JsonObject) -> None:
    lifetimes = [block.marker_seconds for block in prompt.blocks if block.marker_seconds]
    if (automatic := _marker_seconds(body)) and prompt.blocks and not prompt.blocks[-1].marker_seconds:
        prompt.blocks[-1].marker_seconds = automatic
        lifetimes.append(automatic)
    if len(lifetimes) > _MAX_MARKERS:
        prompt.faults.append(
            f"A maximum of 4 blocks with cache_control may be provided. Found {len(lifetimes)}."
        )
    if lifetimes != sorted(lifetimes, reverse=True):
        prompt.faults.append("A ttl='1h' cache_control block must not come after a ttl='5m' one.")
    if any(block.marker_seconds and block.kind == "thinking" for block in prompt.blocks):
        prompt.faults.append("thinking.cache_control: Extra inputs are not permitted.")


def _message_faults(message: JsonObject) -> Iterator[str]:
    role, parts = message.get("role"), _parts(message)
    kinds = {as_text(part.get("type")) for part in parts}
    if "tool_reference" in kinds:
        yield "Input tag 'tool_reference' is only permitted in the content of a `tool_result`."
    if role != "assistant" and any(kind.endswith(_ASSISTANT_ONLY) for kind in kinds):
        yield "server tool blocks can only be in `assistant` messages."
    if role != "system":
        misplaced = [name for name in ("clear_at", "output_config") if message.get(name) is not None]
        for name in [*misplaced, *kinds.intersection(_TOOL_CHANGES)]:
            yield f"{name} is only permitted on role 'system' messages."
    elif not kinds <= {"text", *_TOOL_CHANGES}:
        yield "a system message can hold only text, tool_addition and tool_removal blocks."
    elif not parts and not message.get("output_config"):
        yield "a system message needs content or output_config."
    elif message.get("clear_at") == "next_user_message":
        if kinds != {"text"} or message.get("output_config") or any(map(_marker_seconds, parts)):
            yield "a turn-scoped system message holds text only, with no cache_control or output_config."
    elif message.get("clear_at") not in (None, "never"):
        yield "clear_at: Input should be 'next_user_message' or 'never'."


def _order_faults(turns: list[_Turn]) -> Iterator[str]:
    roles = [role for role, _ in turns]
    compacted = bool(turns) and [part.get("type") for part in turns[0][1][:1]] == ["compaction"]
    if roles[:1] != ["user"] and not compacted:
        yield 'messages: the first message must use the "user" role.'
    if any(role not in ("user", "assistant", "system") for role in roles):
        yield "messages: Unexpected role."
    if ("system", "user") in pairwise(roles):
        yield "messages: a system message must be followed by an assistant turn or by nothing."
    for (before, parts), (role, _) in pairwise(turns):
        paused = bool(parts) and as_text(parts[-1].get("type")).endswith("_tool_result")
        if (before, role) == ("assistant", "system") and not paused:
            yield "messages: a system message must follow a user turn, or a server tool's result."
    if any(not parts and role != "system" for role, parts in turns):
        yield "messages: all messages must have non-empty content."


def _pairing_faults(turns: list[_Turn]) -> Iterator[str]:
    waiting: list[str] = []
    used: set[str] = set()
    running: set[str] = set()
    for at, (_, parts) in enumerate([*turns, ("end", [])]):
        results = [str(part.get("tool_use_id")) for part in parts if part.get("type") == "tool_result"]
        leading = [str(part.get("tool_use_id")) for part in parts[: len(results)]]
        if missing := [call_id for call_id in waiting if call_id not in leading]:
            yield f"messages.{at}: `tool_use` ids were found without `tool_result` blocks next: {missing}."
        elif sorted(name for name in results if name not in running) != sorted(waiting):
            yield f"messages.{at}: unexpected `tool_use_id` found in `tool_result` blocks: {results}."
        running.difference_update(results)
        running.update(str(part.get("tool_use_id")) for part in parts if part.get("status") == "running")
        waiting = [str(part.get("id")) for part in parts if part.get("type") == "tool_use"]
        if used.intersection(waiting):
            yield f"messages.{at}: `tool_use` ids must be unique."
        used.update(waiting)
        used.update(str(part.get("id")) for part in parts if as_text(part.get("type")).endswith("_tool_use"))
        for part in parts:
            kind = as_text(part.get("type"))
            if kind.endswith("_tool_result") and str(part.get("tool_use_id")) not in used:
                yield f"messages.{at}: a `{kind}` must have a `server_tool_use` before it."


def _opens_with_thinking(turns: list[_Turn]) -> bool:
    """Whether the latest assistant turn begins with thinking.

    A tool loop is one assistant turn, which lasts until the user says something without a result.
    """
    opening = None
    for role, parts in turns:
        if role == "user" and not any(part.get("type") == "tool_result" for part in parts):
            opening = None
        elif role == "assistant" and parts:
            opening = opening or parts[0].get("type")
    return opening in (None, "thinking", "redacted_thinking")


def _parameter_faults(body: JsonObject, headers: Mapping[str, str]) -> Iterator[str]:
    if "anthropic-version" not in headers:
        yield "anthropic-version: header is required."
    refused = ["stream_options", "max_completion_tokens", "max_output_tokens"]
    if headers.get("anthropic-version", "") >= _NO_SAMPLING_VERSION:
        refused += ["temperature", "top_p", "top_k"]
    yield from (f"{name}: Extra inputs are not permitted." for name in refused if name in body)
    budget, limit = as_object(body.get("thinking")).get("budget_tokens"), body.get("max_tokens")
    if isinstance(budget, int) and isinstance(limit, int) and budget >= limit:
        yield "`max_tokens` must be greater than `thinking.budget_tokens`."
    edits = [
        as_text(edit.get("type")) for edit in objects(as_object(body.get("context_management")).get("edits"))
    ]
    if any(edit.startswith("clear_thinking") for edit in edits) and not body.get("thinking"):
        yield "`clear_thinking` requires `thinking` to be enabled."


def error(message: str, code: str | None = None) -> JsonObject:
    kind = "authentication_error" if code == "invalid_api_key" else "invalid_request_error"
    return {"type": "error", "error": {"type": kind, "message": message}}


def overflow(tokens: int, window_tokens: int) -> JsonObject:
    return error(f"prompt is too long: {tokens} tokens > {window_tokens} maximum")


def token_count(tokens: int) -> JsonObject:
    return {"input_tokens": tokens}


def output_parts(reply: ScriptedReply, signature: str, name: str = "") -> list[JsonObject]:
    if reply.compacts:
        return [{"type": "compaction", "content": reply.text}]
    parts: list[JsonObject] = []
    if reply.thinking:
        thinking = {"type": "thinking", "thinking": reply.thinking, "signature": signature}
        parts.append(with_thinking_hidden(thinking) if reply.hides_thinking else thinking)
    if reply.found_tools:
        parts += _server_search(reply.found_tools, f"srvtoolu_{name}")
    if reply.text.strip():
        parts.append({"type": "text", "text": reply.text})
    for call in reply.calls:
        parts.append(
            {
                "type": "tool_use",
                "id": call.id,
                "name": call.name,
                "input": exchange.as_arguments(call.arguments),
            }
        )
    return parts


def _server_search(names: tuple[str, ...], call_id: str) -> list[JsonObject]:
    query = {"query": "|".join(names)}
    references = [{"type": "tool_reference", "tool_name": name} for name in names]
    found = {"type": "tool_search_tool_search_result", "tool_references": references}
    return [
        {"type": "server_tool_use", "id": call_id, "name": "tool_search_tool_regex", "input": query},
        {"type": "tool_search_tool_result", "tool_use_id": call_id, "content": found},
    ]


def respond(received: Received, reply: ScriptedReply, usage: SimulatedUsage) -> JsonObject:
    signature = sign(received.prompt.blocks, reply.thinking) if reply.thinking else ""
    stop_reason = "max_tokens" if reply.cut_short else "tool_use" if reply.calls else "end_turn"
    return {
        "id": f"msg_{received.number}",
        "type": "message",
        "role": "assistant",
        "model": received.model,
        "content": output_parts(reply, signature, str(received.number)),
        "stop_reason": "compaction" if reply.compacts else "pause_turn" if reply.paused else stop_reason,
        "stop_details": _pause_details(received) if reply.paused else None,
        "stop_sequence": None,
        "usage": {
            "input_tokens": usage.uncached_tokens,
            "cache_read_input_tokens": usage.cache_read_tokens,
            "cache_creation_input_tokens": usage.cache_write_tokens,
            "cache_creation": {
                "ephemeral_5m_input_tokens": usage.cache_write_tokens - usage.long_cache_write_tokens,
                "ephemeral_1h_input_tokens": usage.long_cache_write_tokens,
            },
            "output_tokens": usage.output_tokens,
        },
    }


def _pause_details(received: Received) -> JsonObject:
    token = exchange.pause_token(received.prompt.blocks)
    return {"type": "pause_turn", "resumption": {"type": "available", "token": token}}


def events(received: Received, reply: ScriptedReply, usage: SimulatedUsage) -> Iterator[Event]:
    final = respond(received, reply, usage)
    started: JsonObject = final | {
        "content": [],
        "stop_reason": None,
        "stop_details": None,
        "usage": final["usage"] | {"output_tokens": 1},
    }
    steps: list[JsonObject] = [{"type": "message_start", "message": started}, {"type": "ping"}]
    for index, part in enumerate(final["content"]):
        blank = {
            name: type(part[name])() for name in ("text", "thinking", "signature", "input") if name in part
        }
        steps.append({"type": "content_block_start", "index": index, "content_block": part | blank})
        steps += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in _deltas(part)]
        steps.append({"type": "content_block_stop", "index": index})
    totals = {name: count for name, count in final["usage"].items() if name != "cache_creation"}
    stop = {name: final[name] for name in ("stop_reason", "stop_details", "stop_sequence")}
    steps += [{"type": "message_delta", "delta": stop, "usage": totals}, {"type": "message_stop"}]
    return ((step["type"], step) for step in steps)


def _deltas(part: JsonObject) -> list[JsonObject]:
    kind = part["type"]
    if kind in ("tool_search_tool_result", "compaction"):
        return []
    if kind in ("tool_use", "server_tool_use"):
        text = jsonio.dumps(part["input"]).decode()
        return [{"type": "input_json_delta", "partial_json": piece} for piece in exchange.pieces(text)]
    deltas = [{"type": f"{kind}_delta", kind: piece} for piece in exchange.pieces(part[kind])]
    return deltas + (
        [{"type": "signature_delta", "signature": part["signature"]}] if kind == "thinking" else []
    )


class MessagesTools:
    """The declared tools, and which of them the model can call, as a history is read from its start."""

    def __init__(self, tools: list[JsonObject]) -> None:
        self._defined = {as_text(tool.get("name")): tool for tool in tools}
        deferred = [tool for tool in tools if tool.get("defer_loading")]
        self.hidden = {as_text(tool.get("name")) for tool in deferred}
        self.faults: list[str] = []
        if tools and len(deferred) == len(tools):
            self.faults.append("At least one tool must have defer_loading=false.")
        if any(tool.get("cache_control") for tool in deferred):
            self.faults.append("A tool cannot have both defer_loading=true and cache_control set.")

    def read(self, part: JsonObject) -> list[PromptBlock]:
        """Take in the next part of the history. Returns the definitions that it brings into the prompt."""
        tool = as_object(part.get("tool"))
        match part.get("type"):
            case "tool_result":
                content = objects(part.get("content"))
                references = [inner for inner in content if inner.get("type") == "tool_reference"]
                if 0 < len(references) < len(content):
                    self.faults.append("Tool definitions cannot be mixed with other content in a result.")
                return self._load([reference.get("tool_name") for reference in references])
            case "tool_search_tool_result":
                references = objects(as_object(part.get("content")).get("tool_references"))
                return self._load([reference.get("tool_name") for reference in references])
            case "tool_addition" if tool.get("type") == "tool_definition":
                definition = as_object(tool.get("definition"))
                self._defined[as_text(definition.get("name"))] = definition
                self.hidden.discard(as_text(definition.get("name")))
            case "tool_addition" if tool.get("type") == "tool_reference":
                return self._load([tool.get("name")])
            case "tool_removal" if tool.get("type") == "tool_reference":
                self.hidden.update(self._resolved([tool.get("name")]))
        return []

    def _load(self, names: list[object]) -> list[PromptBlock]:
        loaded = [name for name in self._resolved(names) if name in self.hidden]
        self.hidden.difference_update(loaded)
        return exchange.tool_blocks([self._defined[name] for name in loaded], "loaded")

    def _resolved(self, names: list[object]) -> list[str]:
        written = list(map(as_text, names))
        unknown = [name for name in written if name not in self._defined]
        self.faults += [f"Tool reference '{name}' not found in available tools." for name in unknown]
        return [name for name in written if name in self._defined]


def _thinking_in_context(blocks: Sequence[PromptBlock]) -> Iterator[tuple[PromptBlock, list[str]]]:
    """Each thinking block, with the three hashes that a signature made in its place would hold."""
    prefix = xxh3_64(b"".join(sorted(block.digest() for block in blocks if block.kind == "tool")))
    previous = ""
    for block in blocks:
        if block.kind == "thinking":
            yield block, [digest_of(block.text).hex()[:16], prefix.hexdigest(), previous]
            previous = xxh3_64_hexdigest(digest_of(block.label))
        elif block.kind != "tool":
            prefix.update(block.digest())


def sign_missing(blocks: Sequence[PromptBlock]) -> list[str]:
    """Sign the thinking blocks that have no signature. Returns all signatures, in order."""
    signatures = []
    for block, hashes in _thinking_in_context(blocks):
        block.label = block.label or "-".join(hashes)
        signatures.append(block.label)
    return signatures


def sign(blocks: Sequence[PromptBlock], thinking: str) -> str:
    return sign_missing([*blocks, PromptBlock("assistant", "thinking", thinking)])[-1]


def _broken_signatures(blocks: Sequence[PromptBlock]) -> Iterator[tuple[PromptBlock, str]]:
    """The thinking blocks that do not verify, each with the reason."""
    if not any(block.kind == "thinking" for block in blocks):
        return
    for block, (text, prefix, previous) in _thinking_in_context(blocks):
        signed = block.label.split("-")
        if len(signed) != 3 or signed[0] != text:
            yield block, MODIFIED
        elif signed[1] != prefix or (previous and signed[2] != previous):
            yield block, UNBOUND
