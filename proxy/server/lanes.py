"""A call's place on a WebSocket, which stands in for both ends of an HTTP exchange."""

from collections.abc import Awaitable, Callable, Collection

from aiohttp import web
from msgspec import Struct

from proxy.upstream.client import NotifyingBody
from proxy.upstream.target import Target
from proxy.upstream.websocket import FramedResponse, UpstreamSocket
from proxy.wire.frames import ClientFrame, frames_in

Write = Callable[[bytes], Awaitable[None]]


class Lane(Struct, frozen=True):
    """One frame of a client's, and the sockets that its call goes through."""

    frame: ClientFrame
    connect: Callable[[Target], Awaitable[UpstreamSocket]]
    write: Write
    """Sends a frame to the client."""
    steered: Collection[str]
    """The responses of this socket for which the provider holds input that no call has carried."""

    async def send(self, target: Target, body: NotifyingBody) -> FramedResponse:
        """Like `UpstreamClient.send`."""
        upstream = await self.connect(target)
        response = upstream.expect(self.frame.lane)
        try:
            await upstream.send(self.frame.with_body(body.data))
            body.on_written()
            return await response.begin()
        except BaseException:
            response.release()
            raise


class FrameWriter(web.StreamResponse):
    """A stream whose events reach the client as frames."""

    def __init__(self, write: Write) -> None:
        super().__init__()
        self._write_frame = write

    async def prepare(self, request: web.BaseRequest) -> None:
        pass

    async def write(self, data: bytes | bytearray | memoryview) -> None:
        for frame in frames_in(bytes(data)):
            await self._write_frame(frame)

    async def write_eof(self, data: bytes = b"") -> None:
        await self.write(data)
