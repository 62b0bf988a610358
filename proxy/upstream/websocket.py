"""A WebSocket to a provider, on which each response reads like a streamed HTTP response."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Self

import aiohttp
from multidict import CIMultiDict, CIMultiDictProxy

from proxy.wire.frames import ServerFrame

_WAITING_FRAMES = 256  # beyond these the provider waits for the client, as it would over HTTP


class HandshakeRefused(aiohttp.ClientError):
    """The provider has answered an upgrade with a plain response."""

    def __init__(self, response: aiohttp.ClientResponse, body: bytes) -> None:
        self.response, self.body = response, body


class FramedResponse:
    """The frames of one response, with the part of `aiohttp.ClientResponse` that a call's path uses."""

    reason = None

    def __init__(self, request_info: aiohttp.RequestInfo, idle_seconds: float | None) -> None:
        self.request_info, self.status, self._idle_seconds = request_info, 200, idle_seconds
        self.headers = CIMultiDictProxy(CIMultiDict[str]())
        self.id, self.is_whole = "", False
        """Its last frame has arrived."""
        self.released = asyncio.Event()
        self._frames: asyncio.Queue[ServerFrame | None] = asyncio.Queue(_WAITING_FRAMES)
        self._taken: list[ServerFrame] = []
        self._is_read = self._is_broken = False

    @property
    def content(self) -> Self:
        return self

    async def feed(self, frame: ServerFrame) -> None:
        self.is_whole, self.id = frame.closes, self.id or frame.response_id
        if not self.released.is_set():
            await self._frames.put(frame)

    def break_off(self) -> None:
        """Note that no more frames will come."""
        self._is_broken = True
        if self._frames.empty():
            self._frames.put_nowait(None)

    async def begin(self) -> Self:
        """Wait for the first frame, which gives the status."""
        await self._take()
        self.status = (first := self._taken[0]).status
        kind = "text/event-stream" if self.status == 200 else "application/json"
        self.headers = CIMultiDictProxy(CIMultiDict(first.headers | {"content-type": kind}))
        return self

    async def read(self) -> bytes:
        """The frame of a refusal."""
        self.release()
        return self._taken[0].raw

    async def readany(self) -> bytes:
        """The frames that have come, as server-sent events. Empty after the last."""
        if not (self._taken or self._is_read):
            await self._take()
        taken, self._taken = self._taken, []
        return b"".join([frame.as_event() for frame in taken])

    def release(self) -> None:
        self.released.set()
        while not self._frames.empty():
            self._frames.get_nowait()

    close = release

    async def _take(self) -> None:
        if self._frames.empty() and not self._is_broken:
            async with asyncio.timeout(self._idle_seconds):
                self._taken = list(filter(None, [await self._frames.get()]))
        self._taken += filter(None, [self._frames.get_nowait() for _ in range(self._frames.qsize())])
        if not self._taken:
            raise aiohttp.ServerDisconnectedError
        self._is_read = self._taken[-1].closes


class UpstreamSocket:
    """Hands each frame to the response that is open on its lane."""

    def __init__(
        self,
        socket: aiohttp.ClientWebSocketResponse,
        handshake: aiohttp.ClientResponse,
        idle_seconds: float | None,
    ) -> None:
        self.handshake, self._socket, self._idle_seconds = handshake, socket, idle_seconds
        self._responses: dict[str, FramedResponse] = {}
        self._failed: dict[str, str] = {}
        """By lane, the last response that an `error` has ended. Its `response.failed` may be yet to come."""

    @property
    def close_code(self) -> int | None:
        return self._socket.close_code

    async def send(self, frame: bytes) -> None:
        await self._socket.send_frame(frame, aiohttp.WSMsgType.TEXT)

    def expect(self, lane: str) -> FramedResponse:
        """The next response on a lane."""
        self._responses[lane] = response = FramedResponse(self.handshake.request_info, self._idle_seconds)
        return response

    async def strays(self) -> AsyncGenerator[ServerFrame, None]:
        """Read until the socket closes, and yield the frames that belong to no open response."""
        try:
            async for message in self._socket:
                if message.type is not aiohttp.WSMsgType.TEXT:
                    continue
                frame = ServerFrame.of(message.data.encode())
                if frame.response_id == self._failed.get(frame.lane):
                    continue
                response = self._responses.get(frame.lane)
                if response and response.is_whole:
                    await response.released.wait()  # the frame must not overtake those before it
                    self._drop(frame.lane, response)
                if frame.is_event and (response := self._responses.get(frame.lane)):
                    if frame.kind == "error" and response.id:
                        self._failed[frame.lane] = response.id
                    await response.feed(frame)
                else:
                    yield frame
        finally:
            for response in self._responses.values():
                response.break_off()

    async def close(self) -> None:
        await self._socket.close()

    def _drop(self, lane: str, response: FramedResponse) -> None:
        if self._responses[lane] is response:  # the next call may have begun meanwhile
            del self._responses[lane]


UpstreamResponse = aiohttp.ClientResponse | FramedResponse
