"""A client that sends neutral histories in any of the formats."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import aiohttp

from proxy import jsonio
from proxy.history.message import Message
from proxy.jsonio import JsonObject, as_object, as_text
from proxy.simulator import clouds
from proxy.simulator.bodies import DEFAULT_MODELS, Tool, request_body
from proxy.simulator.exchange import Api, Cloud, objects

_PATHS = {"chat": "/chat/completions", "responses": "/responses", "messages": "/messages"}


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
            self.api, history, tools, model=self.model, stream=self.stream, signed=self._signed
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
    thinking = "".join(as_text(part.get("thinking")) for part in parts)
    return thinking, "".join(as_text(part.get("signature")) for part in parts)
