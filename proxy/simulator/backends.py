"""Rules that depend on the host, the model or a header, rather than on the wire format alone."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from proxy.jsonio import as_object
from proxy.simulator.exchange import Received, canonical

LITE_HEADER = "x-openai-internal-codex-responses-lite"
_DAY_SECONDS = 86_400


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
    for_a_day = received.model.startswith("gpt-5.5") or received.body.get("prompt_cache_retention") == "24h"
    return max(usual_seconds, _DAY_SECONDS) if for_a_day else usual_seconds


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
