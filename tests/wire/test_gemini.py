"""Gemini's own API: what is peculiar to it. The promises and the SDK have tests of their own."""

import json

import pytest
from aiohttp import web

from proxy.history.message import Role
from proxy.ledger.transcripts import Transcripts
from proxy.settings import Settings
from proxy.simulator import coding_run
from proxy.upstream.routing import parse_route
from proxy.wire import WIRES, error_wire
from proxy.wire.errors import Overflow, read_error
from proxy.wire.framing import JSON_ARRAY
from proxy.wire.reader import RequestReader
from proxy.wire.reply import Usage
from proxy.wire.stream_tap import StreamTap
from tests.support.histories import prose
from tests.support.log_reading import saved_conversations

GEMINI = WIRES["gemini"]
CALL = "/v1beta/models/gemini-3.5-flash:generateContent"
STREAM = "/v1beta/models/gemini-3.5-flash:streamGenerateContent"
SIGNATURE = {"thoughtSignature": "skip_thought_signature_validator"}


def said(role, *parts):
    return {"role": role, "parts": [{"text": part} if isinstance(part, str) else part for part in parts]}


def step(number, output=None):
    call = {"functionCall": {"name": "bash", "args": {"command": f"cat {number}"}}} | SIGNATURE
    result = {"functionResponse": {"name": "bash", "response": {"output": output or prose(300, number)}}}
    return [said("model", call), said("user", result)]


def run_of(turns):
    return [said("user", "Fix the parser."), *(content for n in range(turns) for content in step(n))]


def read(body, path=CALL):
    route = parse_route(path)
    return RequestReader(Settings()).read(route.wire, json.dumps(body).encode(), b"", route.info)


@pytest.mark.parametrize(
    ("path", "model", "stream"),
    [
        ("/t/night/v1beta/models/gemini-9:streamGenerateContent", "gemini-9", True),
        ("/v1/models/gemini-9:generateContent", "gemini-9", False),
        (
            "/v1beta1/projects/p/locations/global/publishers/google/models/gemini-9:generateContent",
            "gemini-9",
            False,
        ),
        ("/v1/projects/p/locations/us-east1/endpoints/123:streamGenerateContent", "123", True),
        ("/v1beta/tunedModels/my%20own:generateContent", "my own", False),
    ],
)
def test_the_model_and_the_stream_flag_come_from_the_path(path, model, stream):
    request = read({"contents": run_of(0), "generationConfig": {"maxOutputTokens": 50}}, path)
    assert (request.model, request.stream, request.reply_limit) == (model, stream, 50)


def test_both_spellings_of_a_field_read_alike():
    camel = {
        "systemInstruction": said("user", prose(100)),
        "contents": [
            *run_of(2),
            said("user", {"inlineData": {"mimeType": "image/png", "data": "A" * 10**5}}),
        ],
        "generationConfig": {"maxOutputTokens": 50},
    }
    text = json.dumps(camel)
    for name in (
        "system_instruction",
        "function_call",
        "function_response",
        "inline_data",
        "mime_type",
        "generation_config",
        "max_output_tokens",
    ):
        first, *others = name.split("_")
        text = text.replace(first + "".join(map(str.title, others)), name)
    one, other = read(camel), read(json.loads(text))
    assert (other.tokens, other.reply_limit, other.history.key(5)) == (one.tokens, 50, one.history.key(5))
    assert one.tokens < 3000


def test_ids_signatures_and_thoughts_that_a_client_adds_or_drops_change_no_hash():
    plain, dressed = run_of(2), run_of(2)
    for content in dressed[1:]:
        (part,) = content["parts"]
        part.pop("thoughtSignature", None)
        next(iter(part.values()))["id"] = "made-up"
    dressed[1]["parts"].insert(0, {"text": "Hmm.", "thought": True})
    assert read({"contents": plain}).history.key(5) == read({"contents": dressed}).history.key(5)


def test_parallel_calls_of_one_function_are_paired_with_their_results_in_order():
    (call_1, result_1), (call_2, result_2) = step(1, "one"), step(2, "two")
    result_2["parts"][0]["functionResponse"]["response"] = {"error": "two"}
    contents = [
        said("user", "Go."),
        said("model", *call_1["parts"], *call_2["parts"]),
        said("user", *result_1["parts"], *result_2["parts"]),
    ]
    steps = read({"contents": contents}).history.turns()[1].steps
    assert [(json.loads(s.call.arguments)["command"], s.result.text, s.result.failed) for s in steps] == [
        ("cat 1", "one", False),
        ("cat 2", "two", True),
    ]


@pytest.mark.parametrize("odd", [None, 7, "text", [], {"role": 1}, {"role": "user", "parts": [3, None, {}]}])
def test_any_value_decodes(odd):
    assert GEMINI.decode(odd).role in (Role.OTHER, Role.USER)
    assert GEMINI.read_reply({"candidates": odd, "usageMetadata": odd, "promptFeedback": odd}).usage is None


def test_usage_adds_thoughts_and_tool_prompts_and_takes_the_cache_out_of_the_prompt():
    counts = {
        "promptTokenCount": 1000,
        "cachedContentTokenCount": 600,
        "toolUsePromptTokenCount": 30,
        "candidatesTokenCount": 20,
        "thoughtsTokenCount": 5,
        "promptTokensDetails": [{"modality": "AUDIO", "tokenCount": 300}],
        "cacheTokensDetails": [{"modality": "AUDIO", "tokenCount": 200}],
        "trafficType": "ON_DEMAND_FLEX",
    }
    whole = {"usageMetadata": counts, "candidates": [{"groundingMetadata": {"webSearchQueries": ["a", "b"]}}]}
    reply = GEMINI.read_reply(whole | {"modelVersion": "gemini-3.5-flash"})
    assert reply.usage == Usage(
        430, 600, input_audio_tokens=100, output_tokens=25, reasoning_tokens=5, web_searches=2
    )
    assert reply.service_tier == "flex"
    assert GEMINI.read_reply(whole | {"modelVersion": "gemini-2.5-pro"}).usage.web_searches == 1


CHUNKS = [
    {"candidates": [{"content": said("model", 'a "}{ \\')}], "usageMetadata": {"promptTokenCount": 700}},
    {
        "candidates": [{"content": said("model", {"text": "b"} | SIGNATURE), "finishReason": "STOP"}],
        "usageMetadata": {"promptTokenCount": 700, "candidatesTokenCount": 2},
    },
]


@pytest.mark.parametrize(
    ("framing", "stream"),
    [
        (None, b"".join(b"data: %s\r\n\r\n" % json.dumps(chunk).encode() for chunk in CHUNKS)),
        (JSON_ARRAY, json.dumps(CHUNKS, indent=1).encode()),
    ],
    ids=["events", "array"],
)
def test_a_stream_is_read_however_it_is_split(framing, stream):
    for cut in range(len(stream)):
        tap = StreamTap(GEMINI, framing)
        assert tap.feed(stream[:cut]) + tap.feed(stream[cut:]) == stream
        assert tap.opening() == CHUNKS[0]
        reply = tap.reply()
        assert (reply.closed, reply.usage) == (True, Usage(700, output_tokens=2))
        assert reply.items == [said("model", {"text": 'a "}{ \\b'} | SIGNATURE)]


def test_a_stream_is_whole_only_with_a_finish_reason_or_a_blocked_prompt():
    cut = GEMINI.read_events(CHUNKS[:1])
    assert (cut.closed, cut.output_counted) == (False, False)
    assert GEMINI.read_events([{"promptFeedback": {"blockReason": "SAFETY"}}]).closed


@pytest.mark.parametrize(
    "message",
    [
        "The input token count (1200293) exceeds the maximum number of tokens allowed (1048576).",
        "The input token count is 1200293 but model only supports up to 1048576.",
    ],
)
def test_an_overflow_names_both_sizes(message):
    body = json.dumps([{"error": {"code": 400, "message": message, "status": "INVALID_ARGUMENT"}}]).encode()
    assert read_error(body).overflow == Overflow(limit=1048576, sent=1200293)


@pytest.mark.parametrize("path", [CALL, STREAM, f"{STREAM}?alt=sse"])
async def test_an_overflow_is_compacted_and_resent(start_proxy, provider, path):
    provider.window_tokens = 4000
    proxy = await start_proxy()
    reply = await proxy.post({"contents": run_of(20)}, path)
    assert (reply.status, [call.status for call in provider.calls]) == (200, [400, 200])
    assert provider.calls[-1].body["contents"][-2:] == step(19)
    row = next(row for row in proxy.rows("client") if row.outcome == "ok")
    assert (row.api, row.usage_source, row.output_tokens) == ("gemini", "reported", 2)
    assert [checkpoint.method for checkpoint in proxy.checkpoints()] == ["summary"]


async def test_a_body_that_pleat_cannot_read_is_still_booked(start_proxy, provider):
    proxy = await start_proxy()
    reply = await proxy.post({"contents": said("user", "Hi.")}, STREAM)
    assert json.loads(reply.data)[-1]["usageMetadata"]["candidatesTokenCount"] == 2
    assert [(row.request_model, row.usage_source) for row in proxy.rows()] == [
        ("gemini-3.5-flash", "reported")
    ]


async def test_a_clipped_call_keeps_its_signature(start_proxy, provider):
    provider.window_tokens = 4000
    proxy = await start_proxy(context_window=4000, summarizer="none")
    contents = [*run_of(3), *step(3, prose(9000))]
    assert (await proxy.post({"contents": contents}, CALL)).status == 200
    assert [call.status for call in provider.calls] == [200]
    assert provider.calls[-1].body["contents"][-2] == contents[-2]


async def test_an_unfolded_turn_goes_into_the_result_and_is_repeated(start_proxy, provider):
    proxy = await start_proxy(threshold=5000, summarizer="none")
    asking = step(21, "ok")
    asking[0]["parts"][0]["functionCall"]["args"] = {"command": "echo pleat:unfold 3"}
    for contents in (run_of(20), [*run_of(20), *asking], [*run_of(20), *asking, *step(22, "ok")]):
        assert (await proxy.post({"contents": contents}, CALL)).status == 200
    folded, unfolded, later = provider.calls
    assert prose(300, 2) not in folded.prompt.text
    (part,) = unfolded.body["contents"][-1]["parts"]
    assert prose(300, 2).strip() in part["functionResponse"]["response"]["output"]
    assert later.body["contents"][:-2] == unfolded.body["contents"]


@pytest.mark.parametrize(
    "note",
    [
        "<tool_output_masked>\n{}\n\nOutput too large.\n</tool_output_masked>",
        "{}\n... [Tool output collapsed from previous turn: 6418 bytes omitted to conserve memory] ...",
    ],
)
async def test_a_checkpoint_outlasts_gemini_clis_masking_of_old_output(start_proxy, provider, note):
    proxy = await start_proxy(threshold=5000, summarizer="none")
    masked = run_of(20)
    masked[1:3] = step(0, note.format(prose(100) * 12))
    await proxy.post({"contents": run_of(20)}, CALL)
    await proxy.post({"contents": masked}, CALL)
    assert len(proxy.checkpoints()) == 1 and provider.calls[1].raw == provider.calls[0].raw


def test_an_image_gives_way_to_a_note_in_a_message_and_in_a_result():
    image = {"inlineData": {"mimeType": "image/png", "data": "AAAA"}}
    _, result = step(0, "shot")
    result["parts"][0]["functionResponse"]["parts"] = [image]
    for item in (said("user", "Look.", image), result):
        raw = GEMINI.with_media_replaced(json.dumps(item).encode(), lambda media: f"[{media.kind} removed]")
        assert GEMINI.decode(item).media and not GEMINI.decode(json.loads(raw)).media
        assert b"[image removed]" in raw


async def test_a_transcript_gives_back_a_request_a_handoff_and_a_run_to_replay(
    start_proxy, provider, play, pleat
):
    proxy = await start_proxy(transcripts=True, context_window=3000)
    run = coding_run(10, seed=2, file_functions=10)
    answers = await play(proxy, run, "job", "gemini", stream=True)
    await proxy.stop()
    assert json.loads((await pleat("export", "--request", "job")).stdout) == json.loads(answers[-1].sent)
    assert run.messages[1].text in (await pleat("handoff", "job")).stdout
    path = Transcripts(proxy.settings.data_dir).path("job")
    assert path.read_text().count(run.messages[-1].text) == 1
    (log,) = saved_conversations(path)
    assert (log.api, log.model, log.tools) == ("gemini", "gemini-3.5-flash", list(run.tools))
    assert [m.text for m in log.messages[:2]] == [m.text for m in run.messages[:2]]


async def test_a_prompt_that_starts_in_an_explicit_cache_is_left_alone(start_proxy, provider):
    proxy = await start_proxy(threshold=2000)
    body = json.dumps({"cachedContent": "cachedContents/x", "contents": run_of(20)}).encode()
    assert (await proxy.post(body, CALL)).status == 200
    assert [call.raw for call in provider.received] == [body]


@pytest.mark.parametrize(
    "forcing",
    [
        {"tools": [{"googleSearch": {}}]},
        {"toolConfig": {"functionCallingConfig": {"mode": "ANY"}}},
        {"generationConfig": {"responseMimeType": "application/json", "temperature": 0.5}},
        {"generation_config": {"stop_sequences": ["##"], "temperature": 0.5}},
    ],
)
async def test_a_summary_keeps_the_clients_restrictions_but_not_its_tools_or_format(
    start_proxy, provider, forcing
):
    proxy = await start_proxy(threshold=3000)
    kept = {"safetySettings": [{"category": "HARM_CATEGORY_HARASSMENT"}], "labels": {"team": "a"}}
    assert not GEMINI.can_answer_freely(read({"contents": run_of(1)} | forcing))
    await proxy.post({"contents": run_of(12)} | kept | forcing, CALL)
    body = provider.summaries[0].body
    assert body.keys() == {"contents", "generationConfig", *kept}
    assert body["generationConfig"].keys() <= {"maxOutputTokens", "temperature"}


async def test_another_summarizer_is_named_in_the_path_and_gets_the_held_key(
    start_proxy, provider, monkeypatch
):
    monkeypatch.setenv("HELD_KEY", "held")
    proxy = await start_proxy(
        gemini_upstream=provider.origin,
        gemini_key_env="HELD_KEY",
        client_keys={"ci": "made-up-key"},
        threshold=3000,
        summarizer="gemini-3.5-flash-lite",
    )
    await proxy.post({"contents": run_of(12)}, f"{STREAM}?alt=sse")
    assert [(call.model, call.headers["x-goog-api-key"], call.status) for call in provider.received] == [
        ("gemini-3.5-flash-lite", "held", 200),
        ("gemini-3.5-flash", "held", 200),
    ]


async def test_the_window_comes_from_the_list_of_models(start_proxy, provider):
    async def models(request, received):
        if request.path == "/v1beta/models":
            return web.json_response({"models": [{"name": "models/gemini-9", "inputTokenLimit": 4000}]})
        return None

    provider.intercept, provider.window_tokens = models, 4000
    proxy = await start_proxy(gemini_upstream=provider.origin, discover_window=True, summarizer="none")
    await proxy.post({"contents": run_of(20)}, "/v1beta/models/gemini-9:generateContent")
    assert [call.status for call in provider.calls] == [200]


@pytest.mark.parametrize(
    ("path", "headers", "name"),
    [
        (f"/t/night{CALL}", {"anthropic-version": "1"}, "gemini"),
        ("/v1beta/files", {"x-goog-api-key": "k"}, "gemini"),
        ("/u/other/v1/messages", {}, "messages"),
        ("/v1/models", {"anthropic-version": "1"}, "messages"),
        ("/v1/responses", {}, "chat"),
        ("", {}, "chat"),
    ],
)
def test_errors_are_answered_in_the_clients_format(path, headers, name):
    assert error_wire(path, headers).name == name
