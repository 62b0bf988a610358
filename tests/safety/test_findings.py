"""What fuzzing found."""

import json

import pytest

from proxy.errors import UserError
from proxy.ledger.transcripts import parse_transcript
from proxy.settings import Settings
from proxy.wire.base import Item
from proxy.wire.errors import ProviderError, read_error
from proxy.wire.formats.chat import CHAT
from proxy.wire.formats.messages import MESSAGES
from proxy.wire.formats.responses import RESPONSES
from proxy.wire.reader import RequestReader
from proxy.wire.stream_tap import StreamTap
from tests.support.histories import agent_run

USAGE = b'data: {"choices":[],"usage":{"prompt_tokens":5}}\n\n'
DONE = b"data: [DONE]\n\n"
MESSAGE = {"type": "message", "id": "m", "parent": "", "item": {"role": "user", "content": "Hello"}}
CALL = {"type": "call", "call": "c", "system": [], "last": "m", "length": 1, "root": "r"}


@pytest.mark.parametrize(
    "stream",
    [
        b'data: {"usage":{"n":1},"inner":{"choices":[{}]}}\n\n' + USAGE + DONE,
        b'data: {"usage":7}\n\n' + USAGE + DONE,
        b": ping\n\n\n" + USAGE + b"\n" + DONE,
    ],
)
def test_only_the_usage_event_is_hidden_wherever_the_stream_is_split(stream):
    for cut in range(len(stream)):
        tap = StreamTap(CHAT, hide_usage=True)
        assert tap.feed(stream[:cut]) + tap.feed(stream[cut:]) + tap.rest() == stream.replace(USAGE, b"")


def test_an_error_that_is_nested_too_deeply_says_nothing():
    assert read_error(b"[" * 1020 + b"]" * 1020) == ProviderError()


def test_an_error_is_read_at_every_depth_around_the_recursion_limit():
    for depth in range(800, 1030):
        body = b'{"error":["rate_limit",%s]}' % (b"[" * depth + b"]" * depth)
        error = read_error(body)
        assert error.rate_limit or error == ProviderError()


@pytest.mark.parametrize("value", [b'"caf\xe9"', b"9" * 5000], ids=["not UTF-8", "a huge number"])
async def test_a_field_that_cannot_be_read_is_passed_on_with_a_digest(start_proxy, provider, value):
    proxy = await start_proxy(threshold=3000, faults=True)
    history = json.dumps(agent_run(20)).encode()
    response = await proxy.post(b'{"model":"gpt-4o","messages":%s,"odd":%s}' % (history, value))
    compacted, *_ = provider.received
    assert b'"odd":' + value in compacted.raw and len(compacted.raw) < len(history)
    assert response.status == 400  # the simulator cannot read it either


def test_blocks_within_blocks_are_not_followed_for_ever():
    content = [{"type": "text", "text": "x"}]
    for _ in range(1000):
        content = [{"type": "thinking", "content": content}]
    assert MESSAGES.decode({"role": "assistant", "content": content}).signed


def _text(*lines):
    return "".join(json.dumps(line) + "\n" for line in lines)


@pytest.mark.parametrize(
    "lines",
    [
        [MESSAGE, CALL | {"system": [None]}],
        [MESSAGE, CALL | {"system": [[]]}],
        [MESSAGE, CALL | {"system": [""]}],
        [MESSAGE, CALL | {"last": []}],
        [MESSAGE, MESSAGE | {"id": "n", "parent": {}}],
        [MESSAGE, MESSAGE | {"item": json.loads("[" * 600 + "]" * 600)}],
    ],
)
def test_a_damaged_transcript_names_its_line(lines):
    with pytest.raises(UserError, match="line 2: the transcript is damaged"):
        parse_transcript(_text(*lines, CALL), "file")


def test_a_repeated_reply_does_not_undo_the_message_that_echoes_it():
    reply = {"type": "reply", "call": "earlier", "items": [MESSAGE["item"]]}
    echo = {"type": "message", "id": "m", "parent": "", "call": "earlier", "index": 0, "set": {}, "drop": []}
    assert parse_transcript(_text(reply, echo, reply | {"items": []}, CALL), "file").items() == [
        MESSAGE["item"]
    ]


def test_a_number_out_of_range_is_never_written_as_infinity():
    rewritten = CHAT.with_text(rb'{"role":"user","content":"\ud83d","weight":-1e999}', "More.")
    assert json.loads(rewritten)["weight"] is None


@pytest.mark.parametrize("raw", [b'[{"role":"user","content":"Hello"}]', b"7", b"null"])
def test_a_clipped_message_that_is_no_object_gets_no_cache_marker(raw):
    request = RequestReader(Settings()).read(MESSAGES, b'{"messages":[%s]}' % raw, b"")
    assert MESSAGES.arrange(request, [Item(raw, written=True)]) == [raw]


def test_an_echo_of_something_that_is_no_object_is_damage():
    reply = {"type": "reply", "call": "earlier", "items": [True]}
    echo = {"type": "message", "id": "m", "parent": "", "call": "earlier", "index": 0, "set": 1, "drop": []}
    with pytest.raises(UserError, match="line 2"):
        parse_transcript(_text(reply, echo, CALL), "file")


@pytest.mark.parametrize("wire", [CHAT, MESSAGES, RESPONSES])
def test_a_reply_too_deep_to_write_out_is_an_unknown_item(wire):
    deep = []
    for _ in range(20_000):
        deep = [deep]
    assert wire.decode({"role": "assistant", "content": [{"type": "odd", "inner": deep}]}).text == ""
