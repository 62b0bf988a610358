"""Turns with every kind of item, block and part that the providers' SDKs define, as raw JSON.

Each maker takes a unique name and a text, and returns the messages of one whole turn.
"""

import json

PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"
URL = f"data:image/png;base64,{PNG}"
DONE = {"status": "completed"}


def typed(kind, **fields):
    return {"type": kind, **fields}


def text(words):
    return typed("text", text=words)


# Chat Completions


def _chat_call(call, output, *after):
    return [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": output},
        *after,
    ]


def _function(name):
    return {"name": "bash", "arguments": json.dumps({"command": f"cat {name}"})}


def _chat_asks(words, part):
    return [
        {"role": "assistant", "content": [text("Show me.")]},
        {"role": "user", "content": [text(words), part]},
    ]


CHAT = [
    lambda n, t: _chat_call(typed("function", id=n, function=_function(n)), [text(t)]),
    lambda n, t: _chat_call(typed("custom", id=n, custom={"name": "patch", "input": t}), "Done."),
    lambda n, t: _chat_call(
        typed("function", id=n, function=_function(n)), t, {"role": "developer", "content": n}
    ),
    lambda n, t: _chat_call(
        typed("function", id=n, function=_function(n)), t, {"role": "system", "content": n}
    ),
    lambda n, t: [
        {"role": "assistant", "function_call": _function(n)},
        {"role": "function", "name": "bash", "content": t},
    ],
    lambda n, t: [
        {"role": "assistant", "content": [typed("refusal", refusal="No.")]},
        {"role": "user", "content": t},
    ],
    lambda n, t: [{"role": "assistant", "audio": {"id": n}}, {"role": "user", "name": "ann", "content": t}],
    lambda n, t: _chat_asks(t, typed("image_url", image_url={"url": URL})),
    lambda n, t: _chat_asks(t, typed("input_audio", input_audio={"data": PNG, "format": "wav"})),
    lambda n, t: _chat_asks(t, typed("file", file={"file_id": n})),
]


# Responses


def _said(n, *parts):
    parts = parts or [typed("output_text", text="That is done.", annotations=[])]
    return typed("message", id=f"msg_{n}", role="assistant", content=list(parts), **DONE)


def _asked(words, *parts):
    return typed("message", role="user", content=[typed("input_text", text=words), *parts])


def _pair(kind, n, call, output):
    return [
        typed(kind, id=f"i_{n}", call_id=n, **call),
        typed(f"{kind}_output", id=f"o_{n}", call_id=n, **output),
    ]


def _run(n, output):
    return _pair("function_call", n, _function(n), {"output": output})


def _served(n, words, item):
    return [item | {"id": n}, _said(n), _asked(words)]


def _tool(n):
    return typed("function", name=f"tool_{n}", parameters={"type": "object"}, strict=False)


_MCP = {"name": "order", "server_label": "shop", "arguments": "{}"}
_IMAGE = typed("input_image", image_url=URL, detail="auto")
_CLIENT = {"execution": "client", **DONE}
RESPONSES = [
    _run,
    lambda n, t: _run(n, [typed("input_text", text=t), _IMAGE]),
    lambda n, t: [typed("reasoning", id=f"rs_{n}", summary=[], encrypted_content="x"), _run(n, t)[0] | {"id": f"fc_rs_{n}"}, _run(n, t)[1]],
    lambda n, t: [_said(n), _asked(t, _IMAGE, typed("input_file", file_id=n))],
    lambda n, t: [_said(n, typed("refusal", refusal="No.")), {"role": "user", "content": t}],
    lambda n, t: _pair("custom_tool_call", n, {"name": "patch", "input": t}, {"output": "Done."}),
    lambda n, t: _pair("computer_call", n, {"pending_safety_checks": [], **DONE}, {"output": typed("computer_screenshot", image_url=URL)}),
    lambda n, t: _pair("shell_call", n, {"action": {"commands": ["ls"]}}, {"output": [{"stdout": t, "stderr": "", "outcome": typed("exit", exit_code=0)}]}),
    lambda n, t: _pair("apply_patch_call", n, {"operation": typed("create_file", path=n, diff=t), **DONE}, DONE),
    lambda n, t: _pair("program", n, {"code": "run()", "fingerprint": n}, {"result": t, **DONE}),
    lambda n, t: _pair("clock_call", n, {}, {"output": "noon"}),
    lambda n, t: _pair("video_metadata_call", n, _CLIENT, {"output": t}),
    lambda n, t: _pair("video_read_call", n, {"start_seconds": 0, "end_seconds": 1, "modalities": ["frames"], **_CLIENT}, {"output": t, **_CLIENT}),
    lambda n, t: [
        typed("local_shell_call", id=f"i_{n}", call_id=n, action=typed("exec", command=["ls"], env={}), **DONE),
        typed("local_shell_call_output", id=n, output=t),
    ],
    lambda n, t: [
        typed("tool_search_call", call_id=n, arguments={"query": "x"}, **_CLIENT),
        typed("tool_search_output", call_id=n, tools=[_tool(n)], **_CLIENT),
    ],
    lambda n, t: [typed("mcp_approval_request", id=n, **_MCP), typed("mcp_approval_response", approval_request_id=n, approve=True)],
    lambda n, t: _served(n, "Go on.", typed("mcp_call", output=t, **_MCP)),
    lambda n, t: _served(n, t, typed("mcp_list_tools", server_label="shop", tools=[{"name": "order", "input_schema": {}}])),
    lambda n, t: _served(n, t, typed("web_search_call", action=typed("search", query="x"), **DONE)),
    lambda n, t: _served(n, t, typed("file_search_call", queries=["x"], **DONE)),
    lambda n, t: _served(n, t, typed("image_generation_call", result=PNG, **DONE)),
    lambda n, t: _served(n, "Go on.", typed("code_interpreter_call", code="1", container_id="c", outputs=[typed("logs", logs=t)], **DONE)),
    lambda n, t: [*_run(n, t), typed("additional_tools", role="developer", tools=[_tool(n)])],
    lambda n, t: [*_run(n, t), typed("configuration_update", reasoning={"effort": "low"})],
    lambda n, t: [*_run(n, t), typed("current_time_reminder", id=f"t_{n}", current_time="2026-01-01T00:00:00Z")],
    lambda n, t: [*_run(n, t), typed("reasoning_deadline", id=f"d_{n}", deadline="2026-01-01T00:00:00Z", reason="updated")],
    lambda n, t: [*_run(n, t), {"role": "developer", "content": n}],
]  # fmt: skip


# Messages


def _uses(n, content, *, before=(), beside=(), after=()):
    use = typed("tool_use", id=n, name="bash", input={"command": f"cat {n}"})
    return [
        {"role": "assistant", "content": [*before, use]},
        {"role": "user", "content": [typed("tool_result", tool_use_id=n, content=content), *beside]},
        *after,
    ]


def _server(n, words, name, content, kind=None):
    result = typed(f"{kind or name}_tool_result", tool_use_id=f"srv_{n}", content=content)
    return _uses(n, words, before=[typed("server_tool_use", id=f"srv_{n}", name=name, input={}), result])


def _shows(words, block):
    return [{"role": "assistant", "content": "Show me."}, {"role": "user", "content": [block, text(words)]}]


def _changes(n, words, kind, tool):
    change = typed(kind, tool=typed("tool_reference", name=tool))
    return _uses(n, words, after=[{"role": "system", "content": [change]}])


_PICTURE = typed("image", source=typed("base64", media_type="image/png", data=PNG))
_DOCUMENT = typed("document", source=typed("text", media_type="text/plain", data="A page."))
_FOUND = typed("search_result", source="s", title="t", content=[text("A hit.")])
_RAN = {"stdout": "1", "stderr": "", "return_code": 0, "content": []}
_LOADED = [typed("tool_reference", tool_name="deploy")]
MESSAGES = [
    _uses,
    lambda n, t: _uses(n, [text(t), _PICTURE]),
    lambda n, t: _uses(n, [text(t), _DOCUMENT]),
    lambda n, t: _uses(n, [_FOUND], beside=[text(t)]),
    lambda n, t: _uses(n, _LOADED),
    lambda n, t: _uses(n, t, before=[typed("redacted_thinking", data=n)]),
    lambda n, t: _uses(n, t, before=[typed("fallback", to={"model": "b"}, **{"from": {"model": "a"}})]),
    lambda n, t: _uses(n, t, before=[typed("mcp_tool_listing", mcp_server_name="shop", tools=[])]),
    lambda n, t: _uses(n, "Done.", before=[
        typed("mcp_tool_use", id=f"mcp_{n}", name="order", server_name="shop", input={}),
        typed("mcp_tool_result", tool_use_id=f"mcp_{n}", content=t),
    ]),
    lambda n, t: _server(n, t, "web_search", [typed("web_search_result", url="u", title="t", encrypted_content="x")]),
    lambda n, t: _server(n, t, "web_fetch", typed("web_fetch_result", url="u", content=_DOCUMENT)),
    lambda n, t: _server(n, t, "advisor", typed("advisor_result", text="Try it.")),
    lambda n, t: _server(n, t, "code_execution", typed("code_execution_result", **_RAN)),
    lambda n, t: _server(n, t, "bash_code_execution", typed("bash_code_execution_result", **_RAN)),
    lambda n, t: _server(n, t, "text_editor_code_execution", typed("text_editor_code_execution_create_result", is_file_update=False)),
    lambda n, t: _server(n, t, "tool_search_tool_regex", typed("tool_search_tool_search_result", tool_references=_LOADED), "tool_search"),
    lambda n, t: _shows(t, _PICTURE),
    lambda n, t: _shows(t, _DOCUMENT),
    lambda n, t: _shows(t, _FOUND),
    lambda n, t: _shows(t, typed("container_upload", file_id=n)),
    lambda n, t: _changes(n, t, "tool_addition", "deploy"),
    lambda n, t: _changes(n, t, "tool_removal", "deploy"),
    lambda n, t: _uses(n, t, after=[{"role": "system", "content": n, "clear_at": "next_user_message"}]),
    lambda n, t: _uses(n, t, after=[{"role": "system", "output_config": {"effort": "low"}}]),
]  # fmt: skip

TURNS = {"chat": CHAT, "responses": RESPONSES, "messages": MESSAGES}
_SCHEMA = {"type": "object", "properties": {}}


def body(api, history):
    """A request with a task and this history, and the tools that it refers to."""
    history = [{"role": "user", "content": "Fix the parser."}, *history]
    if api == "messages":
        tools = [
            {"name": "bash", "input_schema": _SCHEMA},
            {"name": "deploy", "input_schema": _SCHEMA, "defer_loading": True},
        ]
        return {"model": "claude-sonnet-4-6", "max_tokens": 900, "tools": tools, "messages": history}
    if api == "responses":
        return {
            "model": "gpt-5",
            "store": False,
            "tools": [_tool("bash") | {"name": "bash"}],
            "input": history,
        }
    return {"model": "gpt-4o", "tools": [typed("function", function={"name": "bash"})], "messages": history}
