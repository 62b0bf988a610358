"""What must hold for each parser, whatever bytes it is given. A check raises when it does not."""

import json
import random
import zlib
from collections.abc import Callable
from functools import partial
from itertools import pairwise

from proxy import jsonio
from proxy.compaction import Case, Checkpoint, Sizes, Summary, View, compact_for_limit
from proxy.errors import UserError
from proxy.history.tokens import estimate_tokens
from proxy.ledger.transcripts import parse_transcript
from proxy.settings import Settings
from proxy.textfile import decode_text
from proxy.wire import WIRES, Wire
from proxy.wire.errors import read_error
from proxy.wire.listings import listed_window, loads_on_demand
from proxy.wire.reader import OverLimit, RequestReader
from proxy.wire.request import Request, Unreadable, model_named_in
from proxy.wire.stream_tap import StreamTap

_SETTINGS = [Settings(flatten_tool_calls=way, keep_turns=2) for way in ("completed", "all", "none")]
_SUMMARY = "## Task\nMove the shop to exact amounts.\n## Next steps\nRun the tests. " * 4
# It lives on between inputs, so that a request can be taken up from an earlier one.
_LASTING_READER = RequestReader(_SETTINGS[0])


def check_request(wire: Wire, body: bytes) -> None:
    model_named_in(body)
    request, resumed = _read(RequestReader(_SETTINGS[0]), wire, body), _read(_LASTING_READER, wire, body)
    assert _outline(request) == _outline(resumed), "what was read before changed the result"
    if request is None:
        return
    history = request.history
    history.turns()
    wire.why_left_alone(request)
    wire.cache_lifetime_seconds(request, writes_billed=True)
    wire.can_answer_freely(request)
    try:
        request.other_fields()
    except ValueError:
        pass  # no summary can be asked for, so a digest is made
    else:
        wire.plain_request(request.model, "Summarize.", 100, request)
    _valid(request.compose(None, wire.usage_changes(request) | wire.reply_limit_changes(request, 100)))
    if len(history) > history.leading:
        _valid(request.compose(wire.continued(history.raw(len(history) - 1), "Summarize.")))
        _valid(_folded(request, random.Random(zlib.crc32(body))))


def _read(reader: RequestReader, wire: Wire, body: bytes) -> Request | None:
    try:
        return reader.read(wire, body, b"caller")
    except (Unreadable, OverLimit):
        return None


def _outline(request: Request | None) -> object:
    outline = request and request.history.index
    return outline and (request.fields, outline.spans, outline.chain, outline.turn_starts, outline.leading)


def _folded(request: Request, chance: random.Random) -> bytes:
    history, limit = request.history, request.fixed_tokens + chance.choice((60, 200, 500, 1200))
    sizes = Sizes(window_tokens=chance.choice((None, limit, 2 * limit)), may_clip=True)
    summary = chance.choice((Summary(), Summary(_SUMMARY, history.newest_start)))
    case = Case(View(request), sizes, summary, chance.choice(_SETTINGS), estimate_tokens, limit)
    compaction = compact_for_limit(case, "", forced=True, repair=chance.random() < 0.1)
    return View(request, compaction and Checkpoint.of(compaction.record)).body()


def _valid(body: bytes) -> None:
    def refuse(constant: str) -> None:
        raise AssertionError(f"{constant} is not JSON")

    json.loads(body.decode(errors="replace"), parse_constant=refuse, parse_int=str)


def check_stream(stream: bytes) -> None:
    chance = random.Random(zlib.crc32(stream))
    cuts = sorted(chance.sample(range(len(stream) + 1), min(len(stream), chance.choice((1, 8, 200)))))
    chunks = [stream[a:b] for a, b in pairwise([0, *cuts, len(stream)]) if b > a]
    for wire in WIRES.values():
        for hide_usage in (False, True) if wire.name == "chat" else (False,):
            whole, split = _tapped(wire, [stream], hide_usage), _tapped(wire, chunks, hide_usage)
            for name in whole:
                assert whole[name] == split[name], f"the split changed {name}"
            assert hide_usage or whole["passed"] == stream


def _tapped(wire: Wire, chunks: list[bytes], hide_usage: bool) -> dict[str, object]:
    tap = StreamTap(wire, hide_usage=hide_usage)
    passed = b"".join(map(tap.feed, chunks)) + tap.rest()
    reply = tap.reply(whole=True)
    tap.reply()
    read_error(reply.error)
    for item in reply.items:
        wire.decode(item)
    return {"passed": passed, "ended": tap.ended, "opening": repr(tap.opening()), "reply": repr(reply)}


def check_answer(body: bytes) -> None:
    """Whatever an upstream sends in one piece: an error, a reply or a list of models."""
    read_error(body)
    try:
        page = jsonio.loads(body)
    except ValueError:
        return
    read_error(page)
    listed_window(page, "model")
    loads_on_demand(page)
    for wire in WIRES.values():
        reply = wire.read_reply(jsonio.as_object(page))
        for item in reply.items:
            wire.decode(item)
        if reply.usage:
            assert all(0 <= getattr(reply.usage, name) < 2**63 for name in reply.usage.__slots__)


def check_transcript(data: bytes) -> None:
    try:
        transcript = parse_transcript(decode_text(data, "transcript"), "transcript")
        _ = transcript.messages
        for compaction in (None, 1, 2):
            jsonio.loads(transcript.request_body(compaction))
    except UserError:
        pass


CHECKS: dict[str, Callable[[bytes], None]] = {
    **{name: partial(check_request, wire) for name, wire in WIRES.items()},
    "sse": check_stream,
    "errors": check_answer,
    "transcripts": check_transcript,
}
