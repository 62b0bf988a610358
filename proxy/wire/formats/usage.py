"""Read a `usage` object by its own shape. Gateways pass one vendor's on in another's format."""

import math

from proxy.jsonio import JsonObject, as_count, as_list, as_object, as_text
from proxy.wire.reply import Reply, Usage


def read_usage(counts: JsonObject) -> Usage | None:
    """The usage that these counts state. None if they are of no known shape."""
    if "prompt_tokens" in counts or "input_tokens_details" in counts:
        return _openai(counts)
    if counts.keys() & {"cache_read_input_tokens", "cache_creation_input_tokens"}:
        return _anthropic(counts)
    if "inputTokens" in counts:
        return _converse(counts)
    if "total_input_tokens" in counts:
        return _interaction(counts)
    if "billed_units" in counts:  # Cohere
        return _openai(as_object(counts["billed_units"]))
    if isinstance(seconds := counts.get("seconds"), int | float) and 0 < seconds < 2**31:
        return Usage(audio_seconds=math.ceil(seconds))
    return _openai(counts)


def messages_usage(counts: JsonObject) -> Usage | None:
    """Like `read_usage`, where counts that could be anyone's are most likely Anthropic's."""
    if counts.keys() & {"prompt_tokens", "input_tokens_details", "inputTokens"}:
        return read_usage(counts)
    return _anthropic(counts) if counts else None


def _anthropic(counts: JsonObject) -> Usage:
    """Usage in the Messages shape, whose `input_tokens` leaves out what was cached."""
    # The provider's own compaction is billed, but is missing from the totals.
    rounds = [counts, *(found for found in _iterations(counts) if found.get("type") == "compaction")]

    def total(name: str, within: str = "") -> int:
        return sum(as_count((as_object(r.get(within)) if within else r).get(name)) for r in rounds)

    long_lived = total("ephemeral_1h_input_tokens", "cache_creation")
    written = total("cache_creation_input_tokens")
    if "cache_creation_input_tokens" not in counts:  # a session's has only the parts
        written = long_lived + total("ephemeral_5m_input_tokens", "cache_creation")
    return Usage(
        uncached_tokens=total("input_tokens"),
        cache_read_tokens=total("cache_read_input_tokens"),
        cache_write_tokens=written,
        long_cache_write_tokens=min(written, long_lived),
        output_tokens=total("output_tokens"),
        reasoning_tokens=total("thinking_tokens", "output_tokens_details"),
        web_searches=total("web_search_requests", "server_tool_use"),
    )


def add_other_models(reply: Reply, counts: JsonObject) -> None:
    """Give a reply the `iterations` that its totals leave out: of an advisor, or a model that declined."""
    rounds = _iterations(counts)
    fallback = next((found for found in rounds if found.get("type") == "fallback_message"), None)
    for found in rounds:
        declined = fallback and found.get("type") == "message" and found.get("model") != fallback.get("model")
        if declined and not found.get("output_tokens"):
            reply.cost_omits = ("declined_attempt",)  # billed or not, by the reason for declining
        elif (declined or found.get("type") == "advisor_message") and reply.cost_nanos is None:
            tier = "batch" if reply.service_tier == "batch" else ""
            work = Reply(as_text(found.get("model")), _anthropic(found), None, tier, reply.region)
            reply.extras += (work,)


def add_hosted_tools(reply: Reply, whole: JsonObject) -> None:
    """Give a reply of Responses what its hosted tools used, which its `usage` leaves out."""
    if not reply.usage:
        return
    kinds = [item.get("type") for item in reply.items]
    actions = [as_object(item.get("action")) for item in reply.items if item.get("type") == "web_search_call"]
    measured = as_object(whole.get("tool_usage"))
    searches = sum(action.get("type", "search") == "search" for action in actions)  # opening a page is free
    reply.usage.web_searches = as_count(as_object(measured.get("web_search")).get("num_requests", searches))
    reply.usage.file_searches = kinds.count("file_search_call")
    if "code_interpreter_call" in kinds or ("shell_call" in kinds and "shell_call_output" in kinds):
        reply.cost_omits += ("container",)
    if "image_generation_call" in kinds and reply.cost_nanos is None:
        tools = map(as_object, as_list(whole.get("tools")))
        model = next((as_text(t.get("model")) for t in tools if t.get("type") == "image_generation"), "")
        usage = read_usage(as_object(measured.get("image_gen")))
        if model and usage and usage.output_tokens:
            reply.extras += (Reply(model, usage),)
        else:
            reply.cost_omits += ("image_generation",)


def _iterations(counts: JsonObject) -> list[JsonObject]:
    return list(map(as_object, as_list(counts.get("iterations"))))


def _openai(counts: JsonObject) -> Usage | None:
    """The Chat Completions or Responses shape, with the variations of other routes and servers."""
    if "prompt_tokens" in counts:
        prompt, output = (
            as_count(counts["prompt_tokens"]),
            as_count(counts.get("completion_tokens") or counts.get("output_tokens")),
        )
        inward, outward = counts.get("prompt_tokens_details"), counts.get("completion_tokens_details")
    else:
        prompt, output = as_count(counts.get("input_tokens")), as_count(counts.get("output_tokens"))
        inward, outward = counts.get("input_tokens_details"), counts.get("output_tokens_details")
        if not outward and {"image_tokens", "text_tokens"} <= as_object(inward).keys():
            outward = {"image_tokens": output}  # an image model's
    total, outward = as_count(counts.get("total_tokens")), as_object(outward)
    inward = as_object(inward or counts.get("input_token_details") or counts.get("prompt_token_details"))
    if not (total or "prompt_tokens" in counts or "input_tokens" in counts):
        return None
    prompt = prompt or max(0, total - output)
    # DeepSeek, Moonshot and Mistral have their own names for cache reads.
    read = (
        inward.get("cached_tokens")
        or counts.get("prompt_cache_hit_tokens")
        or counts.get("cached_tokens")
        or counts.get("num_cached_tokens")
        or counts.get("cache_read_input_tokens")
    )
    read = min(prompt, as_count(read))
    written = inward.get("cache_write_tokens") or counts.get("cache_creation_input_tokens")
    written = min(prompt - read, as_count(written))
    long_lived = as_count(as_object(inward.get("cache_write_tokens_details")).get("ttl_12h_tokens"))
    # xAI and Gemini leave reasoning out of the completion, and show it in the total.
    unlisted, uncached = max(0, total - prompt - output), prompt - read - written
    audio_in = min(uncached, as_count(inward.get("audio_tokens")))
    audio_out = min(output, as_count(outward.get("audio_tokens")))
    return Usage(
        uncached_tokens=uncached,
        cache_read_tokens=read,
        cache_write_tokens=written,
        long_cache_write_tokens=min(written, long_lived),
        input_audio_tokens=audio_in,
        output_tokens=output + unlisted,
        reasoning_tokens=as_count(outward.get("reasoning_tokens")) or unlisted,
        output_audio_tokens=audio_out,
        input_image_tokens=min(uncached - audio_in, as_count(inward.get("image_tokens"))),
        output_image_tokens=min(output - audio_out, as_count(outward.get("image_tokens"))),
    )


def _converse(counts: JsonObject) -> Usage:
    """The shape of Bedrock's Converse."""
    return Usage(
        uncached_tokens=as_count(counts.get("inputTokens")),
        cache_read_tokens=as_count(counts.get("cacheReadInputTokens")),
        cache_write_tokens=as_count(counts.get("cacheWriteInputTokens")),
        output_tokens=as_count(counts.get("outputTokens")),
    )


def _interaction(counts: JsonObject) -> Usage:
    """The shape of Google's Interactions."""

    def total(kind: str) -> int:
        return as_count(counts.get(f"total_{kind}_tokens"))

    def of_modality(kind: str, modality: str) -> int:
        listed = map(as_object, as_list(counts.get(f"{kind}_tokens_by_modality")))
        return sum(as_count(found.get("tokens")) for found in listed if found.get("modality") == modality)

    cached, grounding = min(total("input"), total("cached")), as_list(counts.get("grounding_tool_count"))
    return Usage(
        uncached_tokens=total("input") - cached + total("tool_use"),
        cache_read_tokens=cached,
        input_audio_tokens=min(total("input") - cached, of_modality("input", "audio")),
        output_tokens=total("output") + total("thought"),
        reasoning_tokens=total("thought"),
        output_audio_tokens=min(total("output"), of_modality("output", "audio")),
        output_image_tokens=min(total("output"), of_modality("output", "image")),
        web_searches=sum(as_count(as_object(tool).get("count")) for tool in grounding),
    )
