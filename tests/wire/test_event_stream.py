"""Bedrock's binary frames, read beside AWS's own parser."""

import json
import struct
from zlib import crc32

from botocore.eventstream import EventStreamBuffer
from hypothesis import given
from hypothesis import strategies as st

from proxy.wire.framing import EVENT_STREAM


def sized(kind, value):
    return struct.pack(">BH", kind, len(value)) + value


def sealed(headers, payload):
    lengths = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    frame = lengths + crc32(lengths).to_bytes(4) + headers + payload
    return frame + crc32(frame).to_bytes(4)


def frame_of(headers, payload):
    return sealed(b"".join(bytes([len(name)]) + name + value for name, value in headers.items()), payload)


VALUES = st.one_of(
    *(
        st.binary(min_size=size, max_size=size).map(bytes([kind]).__add__)
        for kind, size in {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}.items()
    ),
    st.binary().map(lambda value: sized(6, value)),
    st.text().map(lambda value: sized(7, value.encode())),
)


@given(st.lists(VALUES), st.text(min_size=1), st.text())
def test_an_exception_is_read_after_headers_of_any_type(values, kind, message):
    headers = {b"header-%d" % number: value for number, value in enumerate(values)}
    headers[b":exception-type"] = sized(7, kind.encode())
    frame, reference = frame_of(headers, json.dumps({"message": message}).encode()), EventStreamBuffer()
    reference.add_data(frame)
    (expected,) = reference
    error = {"type": expected.headers[":exception-type"], **json.loads(expected.payload)}
    assert EVENT_STREAM.payloads(frame * 2) == [{"type": "error", "error": error}] * 2


def test_a_frame_that_is_cut_or_changed_anywhere_holds_nothing():
    frame = frame_of({b":event-type": sized(7, b"metadata")}, b'{"usage":1}')
    assert EVENT_STREAM.payload(frame) == {"usage": 1}
    for at in range(len(frame)):
        assert EVENT_STREAM.payload(frame[:at]) == {}
        assert EVENT_STREAM.payload(frame[:at] + bytes([frame[at] ^ 1]) + frame[at + 1 :]) == {}


@given(st.binary())
def test_nonsense_under_a_right_checksum_raises_nothing(headers):
    assert EVENT_STREAM.payload(sealed(headers, b"{}")) == {}
