"""A client that writes neutral histories in any of the formats, the way real clients do, and sends them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Self

import aiohttp

from proxy import jsonio
from proxy.history.message import Message, Part, Role, ToolResult
from proxy.jsonio import JsonObject, as_object, as_text
from proxy.simulator import chat, clouds, gemini, messages, responses
from proxy.simulator.exchange import Api, Cloud, ScriptedReply, objects

DEFAULT_MODELS: dict[Api, str] = {
    "chat": "gpt-4o",
    "responses": "gpt-4o",
    "messages": "claude-sonnet-4-6",
    "gemini": "gemini-3.5-flash",
}
_MARKER = {"cache_control": {"type": "ephemeral"}}
_LONG_MARKER = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
_PATHS = {"chat": "/chat/completions", "responses": "/responses", "messages": "/messages"}


@dataclass(frozen=True, slots=True)
class Tool:
    """A tool that a request offers the model."""

    name: str
    description: str = ""
    parameters: JsonObject = field(default_factory=lambda: {"type": "object", "properties": {}})


def request_body(
    api: Api,
    history: Sequence[Message],
    tools: Sequence[Tool] = (),
    *,
    model: str = "",
    stream: bool = False,
    signed: Mapping[tuple[int, str], str] | None = None,
    long_cache: bool = False,
    hides_thinking: bool = False,
) -> JsonObject:
    """A history as a request body in one format.

    Media parts are written as they are, so they must already be in the format of `api`.

    `signed` holds the signatures that the provider gave, by a message's position and its reasoning.
    Other reasoning is signed as if the provider had written it after this very history.
    With `long_cache`, the cache markers of Messages ask for an hour.
    """
    if api == "gemini":
        return _gemini_body(history, tools, hides_thinking)
    body: JsonObject = {"model": model or DEFAULT_MODELS[api], **({"stream": True} if stream else {})}
    if api == "messages":
        return body | _messages_body(history, tools, signed or {}, long_cache, hides_thinking)
    declared = [{"name": t.name, "description": t.description, "parameters": t.parameters} for t in tools]
    if api == "chat":
        body["messages"] = [item for message in history for item in _chat_items(message)]
        declared = [{"function": tool} for tool in declared]
    else:
        body["input"] = [item for at, m in enumerate(history) for item in _responses_items(m, at)]
        body["store"] = False
    return body | ({"tools": [{"type": "function", **tool} for tool in declared]} if tools else {})


def _role(message: Message) -> str:
    return message.role.value if message.role in (Role.SYSTEM, Role.ASSISTANT) else "user"


def _content(parts: Sequence[Part], text_type: str) -> str | list[JsonObject]:
    if len(parts) <= 1 and all(isinstance(part, str) for part in parts):
        return "".join(map(str, parts))
    return _typed(parts, text_type)


def _typed(parts: Sequence[Part], text_type: str) -> list[JsonObject]:
    return [{"type": text_type, "text": p} if isinstance(p, str) else dict(p.part) for p in parts if p]


def _output(result: ToolResult, text_type: str) -> str | list[JsonObject]:
    return _content([result.text, *result.media], text_type)


def _chat_items(message: Message) -> list[JsonObject]:
    items: list[JsonObject] = [
        {"role": "tool", "tool_call_id": result.call_id, "content": _output(result, "text")}
        for result in message.results
    ]
    if message.parts or not message.results:
        item: JsonObject = {"role": _role(message), "content": _content(message.parts, "text")}
        if message.reasoning:
            item["reasoning_content"] = message.reasoning
        if message.calls:
            item["content"] = item["content"] or None
            item["tool_calls"] = [chat.write_call(call) for call in message.calls]
        items.append(item)
    return items


def _responses_items(message: Message, at: int) -> list[JsonObject]:
    if message.role is Role.ASSISTANT:
        reply = ScriptedReply(message.text, message.calls, message.reasoning, is_async=message.is_async)
        return responses.output_items(reply, str(at))
    items: list[JsonObject] = [
        {"type": "function_call_output", "call_id": result.call_id, "output": _output(result, "input_text")}
        for result in message.results
    ]
    if message.parts or not message.results:
        role = "developer" if message.role is Role.SYSTEM else "user"
        items.append({"type": "message", "role": role, "content": _typed(message.parts, "input_text")})
    return items


def _messages_body(
    history: Sequence[Message],
    tools: Sequence[Tool],
    signed: Mapping[tuple[int, str], str],
    long_cache: bool,
    hides_thinking: bool,
) -> JsonObject:
    leading = next((at for at, m in enumerate(history) if m.role is not Role.SYSTEM), len(history))
    system = _typed([part for message in history[:leading] for part in message.parts], "text")
    written = [
        (_role(message), _messages_parts(message, signed.get((at, message.reasoning), "")))
        for at, message in enumerate(history[leading:], leading)
    ]
    turns: list[JsonObject] = [
        {"role": role, "content": [part for _, parts in group for part in parts]}
        for role, group in groupby((pair for pair in written if pair[1]), lambda pair: pair[0])
    ]
    # One marker stays on the system prompt. The others move along with the last two user messages.
    for parts in [system, *[turn["content"] for turn in turns if turn["role"] == "user"][-2:]]:
        if parts:
            parts[-1] |= _LONG_MARKER if long_cache else _MARKER
    body: JsonObject = {"max_tokens": 8192, **({"system": system} if system else {}), "messages": turns}
    if tools:
        body["tools"] = [
            {"name": t.name, "description": t.description, "input_schema": t.parameters} for t in tools
        ]
    thinking = [part for turn in turns for part in turn["content"] if part.get("type") == "thinking"]
    if not all(part["signature"] for part in thinking):
        made = messages.sign_missing(messages.blocks_of(body))
        for part, signature in zip(thinking, made, strict=True):
            part["signature"] = signature
    for part in thinking if hides_thinking else ():
        part.update(messages.with_thinking_hidden(part))
    return body


def _messages_parts(message: Message, signature: str) -> list[JsonObject]:
    if message.role is Role.ASSISTANT:
        return messages.output_parts(ScriptedReply(message.text, message.calls, message.reasoning), signature)
    results: list[JsonObject] = [
        {"type": "tool_result", "tool_use_id": result.call_id, "content": _output(result, "text")}
        | ({"is_error": True} if result.failed else {"status": "running"} if result.is_running else {})
        for result in message.results
    ]
    return results + _typed(message.parts, "text")


def _gemini_body(history: Sequence[Message], tools: Sequence[Tool], hides_thinking: bool) -> JsonObject:
    leading = next((at for at, m in enumerate(history) if m.role is not Role.SYSTEM), len(history))
    names: dict[str, str] = {}
    contents: list[JsonObject] = []
    for message in history[leading:]:
        names |= {call.id: call.name for call in message.calls}
        role = "model" if message.role is Role.ASSISTANT else "user"
        parts = _gemini_parts(message, names, message.reasoning if hides_thinking else "")
        if contents and contents[-1]["role"] == role:
            contents[-1]["parts"] += parts
        elif parts:
            contents.append({"role": role, "parts": parts})
    body: JsonObject = {"contents": contents}
    if system := [part for message in history[:leading] for part in _gemini_parts(message, names)]:
        body["systemInstruction"] = {"parts": system}
    declared = [
        {"name": t.name, "description": t.description, "parametersJsonSchema": t.parameters} for t in tools
    ]
    return body | ({"tools": [{"functionDeclarations": declared}]} if tools else {})


def _gemini_parts(message: Message, call_names: Mapping[str, str], hidden: str = "") -> list[JsonObject]:
    if message.role is Role.ASSISTANT:
        return gemini.output_parts(ScriptedReply(message.text, message.calls, hidden, hides_thinking=True))
    parts: list[JsonObject] = []
    for result in message.results:
        response = {"error" if result.failed else "output": result.text}
        said = {"id": result.call_id, "name": call_names.get(result.call_id, ""), "response": response}
        parts.append(
            {"functionResponse": said | ({"parts": [m.part for m in result.media]} if result.media else {})}
        )
    return parts + [{"text": p} if isinstance(p, str) else dict(p.part) for p in message.parts if p]


@dataclass
class Answer:
    """What came back for one request."""

    status: int
    headers: Mapping[str, str]
    body: bytes
    sent: bytes
    """The request's body."""

    @cached_property
    def objects(self) -> list[JsonObject]:
        """A stream's events, or the one object of a plain reply."""
        if self.headers.get("content-type") == clouds.EVENT_STREAM:
            return clouds.events_in(self.body)
        if not self.headers.get("content-type", "").startswith("text/event-stream"):
            return [as_object(jsonio.loads(self.body))]
        data = [line[5:].strip() for line in self.body.splitlines() if line.startswith(b"data:")]
        return [as_object(jsonio.loads(payload)) for payload in data if payload != b"[DONE]"]

    @property
    def error(self) -> str:
        """Why the call failed, also inside a 200. Empty when it went through."""
        try:
            holders = [as_object(found.get("response", found)) for found in self.objects]
        except ValueError:
            return f"HTTP {self.status} without JSON"
        errors = [as_text(as_object(holder.get("error")).get("message")) for holder in holders]
        return next(filter(None, errors), "" if self.status == 200 else f"HTTP {self.status}")


@dataclass
class Client:
    """Sends histories to a provider or a proxy.

    Use it with `async with`. It sends thinking back with the signature that the provider gave it.
    """

    url: str
    """The base URL, with its `/v1`."""
    api: Api = "chat"
    model: str = ""
    stream: bool = False
    key: str = "made-up-key"
    cloud: Cloud = ""
    hides_thinking: bool = False
    _signed: dict[tuple[int, str], str] = field(default_factory=dict, init=False, repr=False)

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout()
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    def body(self, history: Sequence[Message], tools: Sequence[Tool] = ()) -> JsonObject:
        body = request_body(
            self.api,
            history,
            tools,
            model=self.model,
            stream=self.stream,
            signed=self._signed,
            hides_thinking=self.hides_thinking,
        )
        return clouds.client_body(body, self.cloud) if self.cloud and self.api == "messages" else body

    async def send(
        self,
        history: Sequence[Message],
        tools: Sequence[Tool] = (),
        *,
        extra: JsonObject | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Answer:
        """Send a history. `extra` holds further top-level fields for the body."""
        answer = await self.post(self.body(history, tools) | (extra or {}), headers=headers)
        if self.api == "messages" and answer.status == 200:
            thinking, signature = _signed_thinking(answer.objects)
            self._signed[len(history), thinking] = signature
        return answer

    async def post(
        self, body: JsonObject | bytes, *, suffix: str = "", headers: Mapping[str, str] | None = None
    ) -> Answer:
        """Send a body as it is. `suffix` extends the format's path, as in `/count_tokens`."""
        sent = body if isinstance(body, bytes) else jsonio.dumps(body)
        all_headers = {"authorization": f"Bearer {self.key}"}
        if self.api == "messages" and not self.cloud:
            all_headers = {"x-api-key": self.key, "anthropic-version": "2023-06-01"}
        elif self.api == "gemini" and not self.cloud:
            all_headers = {"x-goog-api-key": self.key}
        all_headers |= {"content-type": "application/json", **(headers or {})}
        url = self._call_url() + suffix
        async with self._session.post(url, data=aiohttp.BytesPayload(sent), headers=all_headers) as response:
            return Answer(response.status, response.headers, await response.read(), sent)

    def _call_url(self) -> str:
        origin, model = self.url.removesuffix("/v1"), self.model or DEFAULT_MODELS[self.api]
        project = f"{self.url}/projects/made-up/locations/us-east5/publishers"
        if self.api == "gemini":
            base = f"{project}/google" if self.cloud else f"{origin}/v1beta"
            verb = "streamGenerateContent?alt=sse" if self.stream else "generateContent"
            return f"{base}/models/{model}:{verb}"
        if self.cloud == "bedrock":
            return f"{origin}/model/{model}/invoke{'-with-response-stream' if self.stream else ''}"
        if self.cloud == "vertex":
            return f"{project}/anthropic/models/{model}:{'streamRawPredict' if self.stream else 'rawPredict'}"
        return self.url + _PATHS[self.api]


def _signed_thinking(found: list[JsonObject]) -> tuple[str, str]:
    parts = [part for item in found for part in [as_object(item.get("delta")), *objects(item.get("content"))]]
    return messages.thinking_in(
        {name: "".join(as_text(part.get(name)) for part in parts) for name in ("thinking", "signature")}
    )
