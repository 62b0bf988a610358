"""What real clients put in a request besides its history, each with the backend that demands it."""

import re
from dataclasses import dataclass, field

from proxy.jsonio import as_text
from proxy.simulator import LITE_HEADER, Backend
from proxy.simulator.exchange import objects

MARKED_FIELD = {"never_heard_of": {"keep": ["this", 1]}, "provider": {"zdr": True, "only": ["eu"]}}
_GEMINI_FIELDS = {"labels": {"team": "billing"}, "store": False}  # Google refuses any that it does not know
MARKED_HEADER = {"x-never-heard-of": "keep this"}


@dataclass
class Demand:
    name: str
    fields: dict = field(default_factory=dict)
    headers: dict = field(default_factory=dict)
    tools: list = field(default_factory=list)
    backend: Backend = field(default_factory=Backend)
    marked: dict = field(default_factory=MARKED_FIELD.copy)
    """Fields that Pleat does not know, and must keep on its own calls."""

    async def send(self, client, history, tools):
        extra = self.marked | self.fields
        if self.tools:
            extra["tools"] = client.body(history[:1], tools).get("tools", []) + self.tools
        return await client.send(history, tools, extra=extra, headers=MARKED_HEADER | self.headers)


DEMANDS = {
    "gemini": [
        Demand("plain", marked=_GEMINI_FIELDS),
        Demand("search", tools=[{"googleSearch": {}}], marked=_GEMINI_FIELDS),
        Demand("forced", {"toolConfig": {"functionCallingConfig": {"mode": "ANY"}}}, marked=_GEMINI_FIELDS),
        Demand(
            "thinking",
            {
                "generation_config": {
                    "max_output_tokens": 65_536,
                    "thinking_config": {"thinking_budget": 65_000},
                }
            },
            marked=_GEMINI_FIELDS,
        ),
    ],
    "chat": [
        Demand("plain"),
        Demand("parallel", {"parallel_tool_calls": True, "tool_choice": "auto"}, {"x-initiator": "user"}),
        Demand("search", {"web_search_options": {}, "plugins": [{"id": "web"}]}),
        Demand("online", {"model": "gpt-4o:online"}),
        Demand("no usage", {"stream": True}, backend=Backend(without_usage_option=["gpt-4o"])),
    ],
    "responses": [
        Demand("plain"),
        Demand(
            "lite",
            {
                "instructions": "Be Codex.",
                "reasoning": {"context": "all_turns"},
                "parallel_tool_calls": False,
            },
            {LITE_HEADER: "true"},
            backend=Backend(needs_instructions=True),
        ),
        Demand("search", tools=[{"type": "web_search"}]),
        Demand("mcp", tools=[{"type": "mcp", "server_label": "shop", "require_approval": "never"}]),
    ],
    "messages": [
        Demand("plain", {"inference_geo": "us"}),
        Demand("mcp", {"mcp_servers": [{"type": "url", "name": "shop", "url": "https://shop.invalid"}]}),
        Demand("search", tools=[{"type": "web_search_20260209", "name": "web_search"}]),
        Demand(
            "clearing",
            {
                "thinking": {"type": "adaptive"},
                "context_management": {"edits": [{"type": "clear_thinking_20251015"}]},
            },
        ),
    ],
}


_PROVIDER_TOOL = re.compile(
    r"mcp|web_search|web_fetch|file_search|code_interpreter|code_execution|image_generation|advisor"
)


def runnable_tools(received):
    """The tools that the provider itself could run, or reach, in answer to this request."""
    body = received.body
    added = [item for item in objects(body.get("input")) if item.get("type") == "additional_tools"]
    kinds = [as_text(tool.get("type")) for holder in [body, *added] for tool in objects(holder.get("tools"))]
    found = list(filter(_PROVIDER_TOOL.match, kinds))
    if body.get("tool_choice") in ("none", {"type": "none"}):
        found = [kind for kind in found if kind.startswith("mcp")]  # its server is still asked for its tools
    found += [name for name in ("mcp_servers", "web_search_options") if body.get(name) is not None]
    if received.api == "gemini":
        found += [
            kind for tool in objects(body.get("tools")) for kind in tool if not kind.startswith("function")
        ]
    searches = received.model.endswith(":online") or {"id": "web"} in objects(body.get("plugins"))
    return [*found, "web"] if searches else found
