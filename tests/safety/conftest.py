import asyncio
import contextlib

import pytest
from yarl import URL


@pytest.fixture
async def connect():
    """`reader, writer = await connect(origin, data)`: a plain socket that has sent these bytes."""
    writers = []

    async def open_one(origin, data):
        reader, writer = await asyncio.open_connection("127.0.0.1", URL(origin).port)
        writers.append(writer)
        writer.write(data)
        return reader, writer

    yield open_one
    for writer in writers:
        writer.transport.abort()


@pytest.fixture
def send_raw(connect):
    """What comes back for these bytes until the connection ends, or `last` has come."""

    async def send(origin, data, last=None):
        reader, answer = (await connect(origin, data))[0], b""
        with contextlib.suppress(ConnectionError):
            while chunk := await asyncio.wait_for(reader.read(2**16), 20):
                answer += chunk
                if last and last in answer:
                    break
        return answer

    return send
