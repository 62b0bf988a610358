"""Messages on Bedrock and Vertex, from the provider's side. The errors and counts here are Bedrock's."""

import re
import struct
from base64 import b64decode, b64encode
from collections.abc import Mapping
from zlib import crc32

from proxy import jsonio
from proxy.jsonio import JsonObject, as_list, as_object, as_text
from proxy.simulator import messages
from proxy.simulator.exchange import Cloud, Prompt, ServedRoute

EVENT_STREAM = "application/vnd.amazon.eventstream"
_BEDROCK = re.compile(r"(?<!/v1)/model/(.+)/(invoke|invoke-with-response-stream|count-tokens)$")
_VERTEX = re.compile(
    r"/v1/projects/[^/]+/locations/[^/]+/publishers/anthropic/models/([^/:]+):(rawPredict|streamRawPredict)$"
)
_VERSIONS = {"bedrock": "bedrock-2023-05-31", "vertex": "vertex-2023-10-16"}
_NOT_IN_BODY = {"bedrock": ("model", "stream"), "vertex": ("model",)}
_PRELUDE = struct.Struct(">III")
_STRING_HEADER = 7


def route(path: str) -> ServedRoute | None:
    if found := _BEDROCK.search(path):
        return ServedRoute(
            "messages", found[2] == "count-tokens", found[1], found[2].endswith("stream"), "bedrock"
        )
    if found := _VERTEX.search(path):
        counts = found[1] == "count-tokens"
        return ServedRoute("messages", counts, "" if counts else found[1], cloud="vertex")
    return None


def read(body: JsonObject, headers: Mapping[str, str], called: ServedRoute) -> Prompt:
    if called.cloud == "bedrock" and called.counts_only:
        wrapped = as_object(as_object(body.get("input")).get("invokeModel"))
        body = as_object(jsonio.loads_exact(b64decode(as_text(wrapped.get("body"))) or b"{}"))
    version = as_text(body.get("anthropic_version"))
    betas = ",".join([headers.get("anthropic-beta", ""), *map(str, as_list(body.get("anthropic_beta")))])
    prompt = messages.read(body, {"anthropic-version": version[-10:], "anthropic-beta": betas})
    if version != _VERSIONS[called.cloud] and not re.fullmatch(r"\d{4}-\d\d-\d\d", version):
        prompt.faults.append("anthropic_version: Field required.")
    if called.model:
        refused = [name for name in _NOT_IN_BODY[called.cloud] if name in body]
        prompt.faults += [f"{name}: Extra inputs are not permitted." for name in refused]
    return prompt


def client_body(body: JsonObject, cloud: Cloud) -> JsonObject:
    """A Messages request as a client of this cloud writes it."""
    kept = {name: value for name, value in body.items() if name not in _NOT_IN_BODY[cloud]}
    return kept | {"anthropic_version": _VERSIONS[cloud]}


def error(message: str, code: str | None = None) -> JsonObject:
    return {"message": message}


def overflow(tokens: int, window_tokens: int) -> JsonObject:
    return error("Input is too long for requested model.")


def token_count(tokens: int) -> JsonObject:
    return {"inputTokens": tokens}


def chunk_frame(event: object) -> bytes:
    headers = {":event-type": "chunk", ":content-type": "application/json", ":message-type": "event"}
    return frame(headers, {"bytes": b64encode(jsonio.dumps(event)).decode(), "p": "abcdefgh"})


def frame(headers: Mapping[str, str], payload: JsonObject) -> bytes:
    head = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", _STRING_HEADER, len(value)) + value.encode()
        for name, value in headers.items()
    )
    data = jsonio.dumps(payload)
    lengths = struct.pack(">II", _PRELUDE.size + len(head) + len(data) + 4, len(head))
    frame = lengths + struct.pack(">I", crc32(lengths)) + head + data
    return frame + struct.pack(">I", crc32(frame))


def events_in(stream: bytes) -> list[JsonObject]:
    """The events of a whole stream, as its client reads them."""
    events, at = [], 0
    while at < len(stream):
        size_bytes, head_bytes, _ = _PRELUDE.unpack_from(stream, at)
        said = jsonio.loads(stream[at + _PRELUDE.size + head_bytes : at + size_bytes - 4])
        events.append(jsonio.loads(b64decode(said["bytes"])) if "bytes" in said else {"error": said})
        at += size_bytes
    return events
