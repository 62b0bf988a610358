"""Rules and limits that depend on the host, the model or a header, rather than on the wire format alone."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field

from proxy import jsonio
from proxy.jsonio import JsonObject, as_object
from proxy.simulator.exchange import Received, canonical

LITE_HEADER = "x-openai-internal-codex-responses-lite"
_RETAINED_SECONDS, _LONG_SECONDS = 1800, 43_200
_NGINX_PAGE = (
    b"<html>\r\n<head><title>413 Request Entity Too Large</title></head>\r\n<body>\r\n"
    b"<center><h1>413 Request Entity Too Large</h1></center>\r\n"
    b"<hr><center>nginx</center>\r\n</body>\r\n</html>"
)
_IMAGE_TYPES = ("image", "image_url", "input_image", "computer_screenshot")
_ASKS_FOR_LONG = re.compile(rb'"ttl": ?"12h"')
_LONG_CONTEXT_BETA = "context-1m"


@dataclass(frozen=True, slots=True, kw_only=True)
class Backend:
    """What sets one host apart from the next."""

    needs_instructions: bool = False
    """On Responses, as ChatGPT's backend has."""
    reply_cap_tokens: int | None = None
    without_usage_option: Collection[str] = ()
    """The models that refuse `stream_options`."""
    caches_by_markers: bool = False
    """On Chat, as Claude does behind a gateway."""

    def faults(self, received: Received) -> Iterator[str]:
        body, limit = received.body, received.prompt.reply_limit_tokens or 0
        if self.reply_cap_tokens and limit > self.reply_cap_tokens:
            cap = self.reply_cap_tokens
            yield f"max_tokens: {limit} > {cap}, which is the maximum allowed number of output tokens."
        if received.model in self.without_usage_option and "stream_options" in body:
            yield "Unrecognized request argument supplied: stream_options"
        if received.api == "responses" and self.needs_instructions and not body.get("instructions"):
            yield "Instructions are required"
        if received.api == "responses" and LITE_HEADER in received.headers:
            if body.get("parallel_tool_calls") is not False:
                yield f"{LITE_HEADER} requires `parallel_tool_calls` to be false."
            if as_object(body.get("reasoning")).get("context") != "all_turns":
                yield f"{LITE_HEADER} requires `reasoning.context` to be all_turns."
        if received.api == "chat" and "parallel_tool_calls" in body and not body.get("tools"):
            yield "'parallel_tool_calls' is only allowed when 'tools' are specified."


def cache_lifetime_seconds(received: Received, usual_seconds: float) -> float:
    """How long OpenAI keeps a prompt. A retention of "24h" is a bound, and usually ends far sooner."""
    if _ASKS_FOR_LONG.search(received.raw):
        return max(usual_seconds, _LONG_SECONDS)
    by_default = "24h" if received.model.startswith(("gpt-4.1", "gpt-5", "gpt-6")) else ""
    is_retained = received.body.get("prompt_cache_retention", by_default) == "24h"
    return max(usual_seconds, _RETAINED_SECONDS) if is_retained else usual_seconds


def with_settings(received: Received, digests: list[bytes]) -> list[bytes]:
    """The blocks' digests, with the settings that the cache depends on mixed in.

    Claude keeps its tools and system text when thinking or the tool choice changes. OpenAI keeps nothing
    when the reasoning effort does.
    """
    body, blocks = received.body, received.prompt.blocks
    if received.api == "messages":
        first = next((at for at, block in enumerate(blocks) if block.role != "system"), 0)
        settings = [body.get("thinking"), body.get("tool_choice")]
    else:
        first, settings = 0, [body.get("reasoning_effort"), as_object(body.get("reasoning")).get("effort")]
    salt = canonical(settings).encode()
    return [digest + salt if at == first else digest for at, digest in enumerate(digests)]


@dataclass(frozen=True, slots=True)
class TooLarge:
    """A refusal."""

    status: int
    message: str
    body: bytes
    content_type: str = "application/json"


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """The limits on one request."""

    body_bytes: int | None = None
    behind_nginx: bool = False
    """A body that is too large is refused in HTML."""
    images: int | None = None
    tokens_per_minute: int | None = None
    """Only a request that is over it by itself, with its reply limit, is refused."""
    window_tokens_by_key: Mapping[str, int] = field(default_factory=dict)
    beta_window_tokens: int | None = None
    """The window with Anthropic's long-context beta header."""

    def window_tokens(self, received: Received, usual_tokens: int | None) -> int | None:
        if self.beta_window_tokens and _LONG_CONTEXT_BETA in received.headers.get("anthropic-beta", ""):
            return self.beta_window_tokens
        return self.window_tokens_by_key.get(received.credential, usual_tokens)

    def refusal(self, received: Received, error: Callable[[str, str], JsonObject]) -> TooLarge | None:
        """The refusal that a request earns, if any. `error` writes a message and a code in its format."""

        def refused(status: int, message: str, code: str) -> TooLarge:
            return TooLarge(status, message, jsonio.dumps(error(message, code)))

        if self.body_bytes and len(received.raw) > self.body_bytes:
            if self.behind_nginx:
                return TooLarge(413, "Request Entity Too Large", _NGINX_PAGE, "text/html")
            return refused(413, "Request exceeds the maximum size", "request_too_large")
        if self.images and (images := images_in(received.body)) > self.images:
            said = f"Request contains {images} images, exceeding the maximum of {self.images} allowed"
            return refused(400, said, "invalid_request")
        requested = received.tokens + (received.prompt.reply_limit_tokens or 0)
        if self.tokens_per_minute and requested > self.tokens_per_minute and not received.counts_only:
            said = (
                f"Request too large for {received.model} in organization org-1 on tokens per min (TPM): "
                f"Limit {self.tokens_per_minute}, Requested {requested}. "
                "The input or output tokens must be reduced in order to run successfully."
            )
            return refused(429, said, "rate_limit_exceeded")
        return None


def images_in(value: object) -> int:
    """The images anywhere in a body."""
    if isinstance(value, dict):
        inline = jsonio.as_text(value.get("mimeType") or value.get("mime_type")).startswith("image/")
        return 1 if inline or value.get("type") in _IMAGE_TYPES else images_in(list(value.values()))
    return sum(map(images_in, value)) if isinstance(value, list) else 0
