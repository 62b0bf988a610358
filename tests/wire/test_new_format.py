"""A format that is unlike the built-in ones needs only its own classes and a place in the registry.

This made-up one has the model and the stream flag in its path, a nested reply limit, no `content`, its own
key header and error shape, and a binary stream with no closing event.
"""

import json
import re

import pytest
from aiohttp import web

from proxy.history.message import Message, Role
from proxy.model_calls.endpoints import EndpointResolver
from proxy.settings import Settings
from proxy.upstream.routing import parse_route
from proxy.wire import WIRES, Wire, error_wire
from proxy.wire.base import PathInfo
from proxy.wire.framing import Framing
from proxy.wire.reader import RequestReader
from proxy.wire.registry import VENDORS
from proxy.wire.reply import Reply, Usage
from proxy.wire.stream import StreamTap
from proxy.wire.vendor import Vendor


def frame(event):
    data = json.dumps(event).encode()
    return bytes([len(data)]) + data


class LengthPrefixed(Framing):
    def is_stream(self, content_type, body):
        return content_type == "application/x-frames"

    def whole_events_end(self, block, searched):
        return sum(len(event) for event in self.split(block) if len(event) > event[0])

    def split(self, block, offset=0):
        while block:
            yield block[: block[0] + 1]
            block = block[block[0] + 1 :]

    def payload(self, event):
        return json.loads(event[1:]) if len(event) > event[0] else {}


class Acme(Wire):
    name = "acme"
    vendor = Vendor(
        name="acme",
        key_header="x-acme-key",
        key_variable="ACME_KEY",
        url_variable="ACME_URL",
        model_prefixes=("acme-",),
    )
    history_field, system_field, tools_field = "lines", "rules", "functions"
    framing = LengthPrefixed()

    def match_path(self, path):
        found = re.search(r"/models/([^/:]+):(say|stream)$", path)
        return found and PathInfo(model=found[1], stream=found[2] == "stream")

    def call_path(self, model):
        return f"/models/{model}:say"

    def url_for_model(self, url, model):
        return re.sub(r"/models/[^/:]+", f"/models/{model}", url)

    def read_options(self, request, path):
        return path.model, path.stream, (request.field("options") or {}).get("limit", 0)

    def _decode(self, item):
        return Message(Role.USER if item["by"] == "person" else Role.ASSISTANT, (item["says"],))

    def decode_system(self, value):
        return Message(Role.SYSTEM, (json.dumps(value),))

    decode_tools = decode_system

    def can_answer_freely(self, request):
        return True

    def user_message(self, parts):
        return {"by": "person", "says": "\n\n".join(parts)}

    def assistant_message(self, text):
        return {"by": "model", "says": text}

    def with_text(self, raw, text):
        return self.with_texts_rewritten(raw, lambda said: f"{said}\n\n{text}")

    def continued(self, raw, text):
        return [raw, json.dumps(self.user_message([text])).encode()]

    def with_texts_rewritten(self, raw, rewrite):
        item = json.loads(raw)
        return json.dumps(item | {"says": rewrite(item["says"])}).encode()

    def reply_limit_changes(self, request, tokens):
        return {"options": (request.field("options") or {}) | {"limit": tokens}}

    def plain_request(self, model, prompt, reply_tokens, like):
        return {"lines": [self.user_message([prompt])], "options": {"limit": reply_tokens}}

    def read_reply(self, whole):
        return self.read_events([whole])

    def read_events(self, events):
        used = events[-1].get("used") if events else None
        return Reply(
            usage=used and Usage(used[0], output_tokens=used[1]),
            items=[self.assistant_message("".join(event["says"] for event in events))],
            finished=bool(used),
            closed=bool(used),
        )

    def error_in(self, payload):
        return payload.get("trouble")

    def error_body(self, status, code, message):
        return {"trouble": code}


ACME = Acme()
SUMMARY = "The person asked about many things, and each was answered."
STREAM = frame({"says": "Hel"}) + frame({"says": "lo", "used": [700, 2]})


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(WIRES, ACME.name, ACME)
    monkeypatch.setitem(VENDORS, ACME.vendor.name, ACME.vendor)
    parse_route.cache_clear()
    yield
    parse_route.cache_clear()


def dialogue(turns):
    lines = [ACME.user_message(["Answer my questions."])]
    for turn in range(turns):
        lines += [
            ACME.assistant_message(f"Answer {turn}. " + "So it goes. " * 80),
            ACME.user_message(["And?"]),
        ]
    return lines


async def test_a_call_is_routed_compacted_relayed_and_booked(start_proxy, aiohttp_server, monkeypatch):
    received = []

    async def answer(request):
        received.append((request.path, request.headers["x-acme-key"], await request.json()))
        if request.headers.get("x-pleat-purpose") == "summary":
            said = frame({"says": SUMMARY, "used": [3000, 12]})
            return web.Response(body=said, content_type="application/x-frames")
        return web.Response(body=STREAM, content_type="application/x-frames")

    (app := web.Application()).router.add_post("/v1/models/{call}", answer)
    server = await aiohttp_server(app)
    monkeypatch.setenv("HELD_KEY", "held")
    proxy = await start_proxy(
        upstream=str(server.make_url("/v1")),
        upstream_key_env="HELD_KEY",
        client_keys={"ci": "made-up-key"},
        threshold=3000,
        summarizer="acme-0",
    )
    reply = await proxy.post({"lines": dialogue(20), "options": {"limit": 50}}, "/v1/models/acme-1:stream")
    assert (reply.status, reply.data) == (200, STREAM)
    assert received[0][:2] == ("/v1/models/acme-0:stream", "held")
    path, key, body = received[-1]
    assert (path, key, body["options"]) == ("/v1/models/acme-1:stream", "held", {"limit": 50})
    assert len(body["lines"]) < 20 and SUMMARY in json.dumps(body)
    (row,) = (row for row in proxy.rows() if row.purpose != "summary")
    assert (row.api, row.request_model, row.outcome, row.output_tokens) == ("acme", "acme-1", "ok", 2)


def test_options_come_from_the_path_and_from_nested_fields():
    route = parse_route("/t/night/v1/models/acme-1:stream")
    body = json.dumps({"lines": dialogue(1), "options": {"limit": 50}}).encode()
    request = RequestReader(Settings()).read(route.wire, body, b"", route.info)
    assert (request.model, request.stream, request.reply_limit) == ("acme-1", True, 50)


def test_a_stream_without_a_closing_event_is_read_however_it_is_split():
    for cut in range(len(STREAM)):
        tap = StreamTap(ACME)
        assert tap.feed(STREAM[:cut]) + tap.feed(STREAM[cut:]) == STREAM
        assert tap.opening() == {"says": "Hel"}
        assert (tap.reply().closed, tap.reply().usage) == (True, Usage(700, output_tokens=2))


def test_a_command_calls_the_model_with_its_vendors_key():
    resolver = EndpointResolver(Settings(upstream="http://localhost:1/v1"), {"ACME_KEY": "k"})
    target = resolver.for_model("acme-1").target
    assert (target.url, dict(target.headers)) == (
        "http://localhost:1/v1/models/acme-1:say",
        {"x-acme-key": "k"},
    )


@pytest.mark.parametrize(
    ("path", "headers", "name"),
    [
        ("/t/night/v1/models/acme-1:say", {"anthropic-version": "1"}, "acme"),
        ("/u/other/v1/messages", {}, "messages"),
        ("/v1/models", {"anthropic-version": "1"}, "messages"),
        ("/v1/responses", {}, "chat"),
        ("", {}, "chat"),
    ],
)
def test_errors_are_answered_in_the_clients_format(path, headers, name):
    assert error_wire(path, headers).name == name
