"""Fields and items of the SDKs' types that bind a prompt, a summary's request or a price."""

import base64

import pytest

from proxy.wire import WIRES
from tests.support.folding import request_of
from tests.support.histories import user

SEARCH = {"type": "tool_definition", "definition": {"type": "web_search_20260209", "name": "web_search"}}


@pytest.mark.parametrize(
    ("api", "item", "is_free"),
    [
        ("responses", {"type": "configuration_update", "reasoning": {"effort": "low"}}, True),
        ("responses", {"type": "configuration_update", "text": {"format": {"type": "json_object"}}}, False),
        (
            "responses",
            {"type": "configuration_update", "tools": {"add": [{"definition": {"type": "mcp"}}]}},
            False,
        ),
        ("messages", {"role": "system", "content": [{"type": "tool_addition", "tool": SEARCH}]}, False),
    ],
)
def test_what_the_history_has_changed_keeps_a_summary_from_the_cached_prompt(api, item, is_free):
    request = request_of({"model": "m", WIRES[api].history_field: [user("Hi"), item]}, api)
    assert request.wire.can_answer_freely(request) == is_free


def test_a_summary_is_neither_truncated_nor_only_a_warm_up():
    fields = {"truncation": "auto", "prompt_cache_options": {"prewarm": True, "ttl": "30m"}}
    request = request_of({"model": "m", "input": "Hi", **fields}, "responses")
    changes = request.wire.reply_limit_changes(request, 100)
    assert (changes["truncation"], changes["prompt_cache_options"]) == ("disabled", {"ttl": "30m"})
    assert fields.keys().isdisjoint(request.wire.plain_request("other", "Summarize.", 100, request))


def test_a_program_is_never_parted_from_its_calls():
    items = [user("Go."), {"type": "program", "call_id": "p"}]
    for number in range(50):
        caller = {"type": "program", "caller_id": "p"}
        items.append({"type": "function_call", "call_id": f"c{number}", "name": "f", "caller": caller})
        items.append({"type": "function_call_output", "call_id": f"c{number}", "output": "ok"})
    assert request_of({"model": "m", "input": items}, "responses").history.turn_starts == [1]


def test_a_videos_frames_and_sound_are_media():
    data = base64.b64encode(bytes(300_000)).decode()
    output = {
        "frames": [{"image_url": f"data:image/png;base64,{data}"}],
        "audio": {"audio_url": f"data:audio/wav;base64,{data}"},
    }
    (result,) = (
        WIRES["responses"]
        .decode({"type": "video_read_call_output", "call_id": "c", "output": output})
        .results
    )
    assert not result.text and [media.kind for media in result.media] == ["image", "audio"]
    assert all(50 < media.tokens < 5000 for media in result.media)


def test_googles_unlisted_tiers_and_searches_are_marked():
    found = [{"groundingMetadata": {"imageSearchQueries": ["cats"]}}]
    reply = WIRES["gemini"].read_reply(
        {"candidates": found, "usageMetadata": {"trafficType": "ON_DEMAND_OFFPEAK"}}
    )
    assert reply.cost_omits == ("grounding", "service_tier")
