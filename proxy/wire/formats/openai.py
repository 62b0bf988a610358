"""What OpenAI's two formats share: the vendor, tool definitions, cache lifetimes, usage and errors."""

from typing import Any

from proxy.history.message import Message, Role
from proxy.jsonio import JsonObject, as_count, as_list, as_object, as_text
from proxy.wire.base import RequestData
from proxy.wire.formats.role_content import RoleContentWire, reported_cost_nanos
from proxy.wire.reply import Reply, Usage
from proxy.wire.schemas import schema_text
from proxy.wire.vendor import Vendor

OPENAI = Vendor(
    name="openai",
    key_header="authorization",
    key_variable="OPENAI_API_KEY",
    url_variable="OPENAI_BASE_URL",
    default_url="https://api.openai.com/v1",
    url_setting="upstream",
    key_setting="upstream_key_env",
    host_key_headers={".azure.com": "api-key"},
    api_roots=("chat", "completions", "responses", "embeddings", "models", "files", "audio", "images"),
    generating_paths=(
        "/completions",
        "/embeddings",
        "/speech",
        "/transcriptions",
        "/translations",
        "/generations",
        "/edits",
    ),
)
_ERROR_TYPES = {401: "authentication_error", 402: "insufficient_quota"}
_CACHE_SECONDS = {"24h": 86_400, "12h": 43_200, "30m": 1800}


class OpenAIWire(RoleContentWire):
    """The base of Chat Completions and Responses."""

    vendor = OPENAI

    def decode_tools(self, value: Any) -> Message:
        return Message(Role.SYSTEM, (schema_text(as_list(value)),))

    def cache_lifetime_seconds(self, request: RequestData, *, writes_billed: bool) -> int | None:
        lifetime = request.field("prompt_cache_retention") or as_object(
            request.field("prompt_cache_options")
        ).get("ttl")
        usual = 1800 if writes_billed else None  # OpenAI's models that charge for writes keep them this long
        return _CACHE_SECONDS.get(as_text(lifetime), usual)

    def error_body(self, status: int, code: str, message: str) -> JsonObject:
        kind = _ERROR_TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
        return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def openai_reply(whole: JsonObject, counts: JsonObject) -> Reply:
    """A reply with the fields that every OpenAI route has in common."""
    return Reply(
        model=as_text(whole.get("model")),
        usage=openai_usage(counts),
        cost_nanos=reported_cost_nanos(counts),
        service_tier=as_text(whole.get("service_tier")),
    )


def openai_usage(counts: JsonObject) -> Usage | None:
    """Usage in the Chat Completions or Responses shape, with the variations of compatible servers."""
    if "prompt_tokens" in counts:
        prompt, output = as_count(counts["prompt_tokens"]), as_count(counts.get("completion_tokens"))
        inward, outward = counts.get("prompt_tokens_details"), counts.get("completion_tokens_details")
    else:
        prompt, output = as_count(counts.get("input_tokens")), as_count(counts.get("output_tokens"))
        inward, outward = counts.get("input_tokens_details"), counts.get("output_tokens_details")
    total, inward, outward = as_count(counts.get("total_tokens")), as_object(inward), as_object(outward)
    if not (total or "prompt_tokens" in counts or "input_tokens" in counts):
        return None
    prompt = prompt or max(0, total - output)
    # DeepSeek and Moonshot have their own names for cache reads.
    read = inward.get("cached_tokens") or counts.get("prompt_cache_hit_tokens") or counts.get("cached_tokens")
    read = min(prompt, as_count(read))
    written = inward.get("cache_write_tokens") or counts.get("cache_creation_input_tokens")
    written = min(prompt - read, as_count(written))
    long_lived = as_count(as_object(inward.get("cache_write_tokens_details")).get("ttl_12h_tokens"))
    # xAI and Gemini leave reasoning out of the completion, and show it in the total.
    unlisted = max(0, total - prompt - output)
    return Usage(
        uncached_tokens=prompt - read - written,
        cache_read_tokens=read,
        cache_write_tokens=written,
        long_cache_write_tokens=min(written, long_lived),
        input_audio_tokens=min(prompt - read - written, as_count(inward.get("audio_tokens"))),
        output_tokens=output + unlisted,
        reasoning_tokens=as_count(outward.get("reasoning_tokens")) or unlisted,
        output_audio_tokens=min(output, as_count(outward.get("audio_tokens"))),
    )
