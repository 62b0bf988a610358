"""Fetch stored responses from a provider, with the credential of the call that names them."""

import asyncio
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from proxy import jsonio
from proxy.jsonio import JsonObject, as_object
from proxy.settings import Settings
from proxy.upstream.client import TransportError, UpstreamClient
from proxy.upstream.target import Target
from proxy.wire.stored import StoredResponse, id_of, ids_of, input_url, read_page, response_url

_AT_ONCE = 8


class Unavailable(Exception):
    """A history cannot be had. The text says why, as part of a sentence."""

    def __init__(self, why: str, *, is_gone: bool = False) -> None:
        super().__init__(why)
        self.is_gone = is_gone
        """Asking again would not help."""


class Fetcher:
    """Fetches for one call, and no more in all than a request may hold. Its methods raise Unavailable."""

    def __init__(self, client: UpstreamClient, target: Target, settings: Settings) -> None:
        self._client, self._target, self._left_bytes = client, target, settings.max_body_bytes

    async def history(self, response_id: str) -> list[JsonObject]:
        """All that the provider holds under a response's id: what it has read, then what it has written."""
        items: list[JsonObject] = []
        with _reading():
            while response_id:
                response = await self._response(response_id)
                # Whether a response's input is listed with that of those before it depends on the server.
                if (seen := ids_of(items)) & ids_of(response.output):
                    break
                own = [*await self._input(response_id), *response.output]
                items[:0] = [item for item in own if id_of(item) not in seen]
                response_id = response.previous_id
        return items

    async def outputs(self, response_ids: Collection[str]) -> list[list[JsonObject]]:
        waiting, outputs = iter(response_ids), []

        async def work() -> None:
            for response_id in waiting:
                outputs.append((await self._response(response_id)).output)

        with _reading():
            for fault in await asyncio.gather(*(work() for _ in range(_AT_ONCE)), return_exceptions=True):
                if fault:
                    raise fault
        return outputs

    async def _response(self, response_id: str) -> StoredResponse:
        return StoredResponse.of(await self._get(response_url(self._target.url, response_id)))

    async def _input(self, response_id: str) -> list[JsonObject]:
        items, after = read_page(await self._get(input_url(self._target.url, response_id, "")))
        while after:
            page, after = read_page(await self._get(input_url(self._target.url, response_id, after)))
            items += page
        return items

    async def _get(self, url: str) -> JsonObject:
        target = self._target.for_internal_call("history")
        target.url = url
        async with await self._client.send(target, None, method="GET") as response:
            if response.status != 200:
                why = f"the provider answered {response.status} when it was asked for it"
                raise Unavailable(why, is_gone=response.status == 404)
            body = await response.read()
        self._left_bytes -= len(body)
        if self._left_bytes < 0:
            raise Unavailable("it is over max_body_bytes", is_gone=True)
        return as_object(jsonio.loads(body))


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except TransportError:
        raise Unavailable("the provider did not answer when it was asked for it") from None
    except (ValueError, LookupError):
        raise Unavailable("the provider does not show all of it", is_gone=True) from None
