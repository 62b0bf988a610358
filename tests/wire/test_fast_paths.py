"""Each fast path agrees with the plain one."""

import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import astuple

from proxy import jsonio
from proxy.settings import Settings
from proxy.wire import WIRES
from proxy.wire.formats.chat import CHAT
from proxy.wire.reader import RequestReader
from proxy.wire.stream_tap import StreamTap
from tests.support.histories import TOOLS, agent_run, assistant, system, tool_turn, user

NEW = st.sampled_from(
    [user("Go \ud83d"), assistant('"]}'), system(), *tool_turn(1), *tool_turn(2, "a", "b"), 7, {}]
)
EDITS = st.lists(
    st.tuples(st.integers(0, 10), st.lists(NEW, max_size=4), st.booleans()), min_size=1, max_size=5
)


def described(request):
    outline = request.history.index
    entries = [astuple(entry) for entry in request.entries]
    return (
        list(request.fields.items()),
        outline.spans,
        outline.chain,
        outline.turn_starts,
        outline.leading,
        entries,
    )


@settings(max_examples=60)
@given(EDITS, st.sampled_from([None, 1]))
def test_taking_up_an_earlier_request_gives_what_reading_it_whole_does(edits, indent):
    reader, messages = RequestReader(Settings()), agent_run(12)
    for dropped, added, with_tools in [(0, [], True), *edits]:
        messages = messages[: max(1, len(messages) - dropped)] + added
        body = json.dumps(
            {"model": "m", "messages": messages} | ({"tools": TOOLS} if with_tools else {}), indent=indent
        )
        request = reader.read(CHAT, body.encode(), b"caller")
        assert described(request) == described(RequestReader(Settings()).read(CHAT, body.encode(), b"caller"))
        assert json.loads(request.compose([request.history.raw(0, len(messages))], {"n": 1})) == json.loads(
            body
        ) | {"n": 1}


def test_a_continued_history_is_not_parsed_again(monkeypatch):
    from proxy.wire import reader as module

    parsed, find_spans = [], module.find_spans
    monkeypatch.setattr(
        module, "find_spans", lambda body, *rest: parsed.append(len(body)) or find_spans(body, *rest)
    )
    reader = RequestReader(Settings())
    for turns in range(30, 90):
        reader.read(CHAT, json.dumps({"messages": agent_run(turns), "model": "m"}).encode(), b"caller")
    assert parsed[0] > 50_000 and max(parsed[1:]) < 3000


def _chat(words):
    head = {"model": "m"}
    deltas = [head | {"choices": [{"delta": {"content": word}}], "usage": None} for word in words]
    end = head | {"choices": [{"delta": {}, "finish_reason": "stop"}]}
    return [
        *deltas,
        end,
        head | {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 4}},
        "[DONE]",
    ]


def _responses(words):
    whole = {"model": "m", "status": "completed", "usage": {"input_tokens": 9, "output_tokens": 4}}
    deltas = [
        {"type": "response.output_text.delta", "delta": word, "also": {"type": "error"}} for word in words
    ]
    return [
        {"type": "response.created", "response": {}},
        *deltas,
        {"type": "response.completed", "response": whole},
    ]


def _messages(words):
    start = {
        "type": "message_start",
        "message": {"model": "m", "usage": {"input_tokens": 9, "output_tokens": 1}},
    }
    deltas = [{"type": "content_block_delta", "index": 0, "delta": {"text": word}} for word in words]
    end = {
        "type": "message_delta",
        "delta": {"stop_reason": "end_turn"},
        "usage": {"output_tokens": 4, "input_tokens": None},
    }
    return [{"type": "ping"}, start, *deltas, end, {"type": "message_stop"}]


@pytest.mark.parametrize(
    ("api", "events"), [("chat", _chat), ("responses", _responses), ("messages", _messages)]
)
@given(
    words=st.lists(st.sampled_from(["好", "🙂", "\n\n", "data: [DONE]\n", '"usage":{']), max_size=14),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    sizes=st.lists(st.integers(1, 150), min_size=1, max_size=6),
    hide=st.booleans(),
)
def test_a_stream_gives_one_result_however_it_is_split(api, events, words, newline, sizes, hide):
    wire = WIRES[api]
    frames = [
        f"data: {e if isinstance(e, str) else json.dumps(e, ensure_ascii=False)}{newline * 2}"
        for e in events(words)
    ]
    frames.insert(1, f": a comment{newline * 2}")
    stream = "".join(frames).encode()
    tap, passed, at = StreamTap(wire, hide_usage=hide), b"", 0
    while at < len(stream):
        assert not tap.ended
        sizes = sizes[1:] + sizes[:1]
        passed, at = passed + tap.feed(stream[at : at + sizes[0]]), at + sizes[0]
    assert tap.ended
    assert passed + tap.rest() == "".join(f for f in frames if not (hide and '"choices": []' in f)).encode()
    plain = wire.read_events(wire.framing.payloads(stream))
    assert (plain.usage.input_tokens, plain.usage.output_tokens) == (9, 4)
    assert tap.reply(whole=True) == replace(plain, has_all_items=True)
    assert (tap.reply().usage, tap.reply().model) == (plain.usage, "m")


def test_conversations_that_are_mostly_alike_are_each_taken_up(monkeypatch):
    reader, whole = RequestReader(Settings()), []
    monkeypatch.setattr(
        reader, "_read_whole", lambda *a, read=reader._read_whole: whole.append(a) or read(*a)
    )
    for turns in (30, 31, 32):
        for task in ("Task one.", "Task two."):
            reader.read(CHAT, json.dumps({"messages": agent_run(turns, task)}).encode(), b"caller")
    assert len(whole) == 2


SCALARS = (
    st.integers()
    | st.integers(2**62, 2**68)
    | st.integers(-(2**68), -(2**62))
    | st.floats()
    | st.text(st.characters(codec=None))
)
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner))


@settings(max_examples=300)
@given(VALUES, st.booleans())
def test_exact_json_reads_what_the_standard_library_does(value, escaped):
    text = json.dumps(value, ensure_ascii=escaped)
    assert repr(jsonio.loads_exact(text)) == repr(json.loads(text))


@pytest.mark.parametrize(
    ("api", "events"), [("chat", _chat), ("responses", _responses), ("messages", _messages)]
)
@pytest.mark.parametrize("chunk_bytes", [97, 70_000])
def test_a_long_stream_is_read_from_its_ends(api, events, chunk_bytes):
    wire, words = WIRES[api], [f" word{number % 1000}" for number in range(20_000)]
    stream = "".join(
        f"data: {e if isinstance(e, str) else json.dumps(e)}\n\n" for e in events(words)
    ).encode()
    plain, half = wire.read_events(wire.framing.payloads(stream)), len(stream) // 2
    taps = [StreamTap(wire), StreamTap(wire, whole=True), cut_short := StreamTap(wire)]
    for tap in taps:
        fed = stream[:half] if tap is cut_short else stream
        for at in range(0, len(fed), chunk_bytes):
            tap.feed(fed[at : at + chunk_bytes])
    assert taps[0].reply().usage == plain.usage and taps[1].reply(whole=True) == replace(
        plain, has_all_items=True
    )
    said_chars = sum(len(wire.text_in(event)) for event in wire.framing.payloads(stream[:half]))
    reply = cut_short.reply()
    assert 0 < reply.unread_chars < said_chars
    assert len(wire.decode(reply.items[0]).text) + reply.unread_chars == pytest.approx(said_chars, rel=0.05)
