"""The objects that providers keep: who made each, and the conversation and size of a stored history."""

import asyncio
from collections.abc import Collection

from msgspec.structs import replace

from proxy.hashing import encoded, short_hash
from proxy.ledger.rows import Labels
from proxy.ledger.write_queue import WriteQueue
from proxy.server.history_keys import ID_CHARS
from proxy.settings import Settings
from proxy.store.gateway import StoreGateway
from proxy.store.records import ObjectRecord
from proxy.wire.request import Request

_FLUSH_SECONDS = 2


class ProviderObjects:
    """Notes and looks up objects. Only a hash of each id is stored, since the id leads to the content."""

    def __init__(self, gateway: StoreGateway, queue: WriteQueue) -> None:
        self._gateway, self._queue = gateway, queue

    def remember(self, ids: Collection[str], labels: Labels, tokens: int = 0) -> None:
        for key in map(_key, ids):
            self._queue.append(ObjectRecord(key, labels.caller, labels.at_ms, labels.conversation, tokens))

    async def publish(self, settings: Settings) -> None:
        """Wait until the other processes that share the traffic, if any, can find what was remembered."""
        if settings.shares_traffic:
            await self._flush()

    async def makers(self, ids: Collection[str]) -> list[set[str]] | None:
        """For each of these objects that is known, the callers that made it. None if the database is away."""
        if (records := await self._find(ids)) is None:
            return None
        callers: dict[str, set[str]] = {}
        for record in records:
            callers.setdefault(record.key, set()).add(record.caller)
        return list(callers.values())

    async def continued(self, request: Request, labels: Labels) -> tuple[Labels, int | None]:
        """The labels in the conversation of the stored history that a request continues, and its tokens."""
        if not (stored_id := request.wire.stored_history(request)):
            return labels, 0 if stored_id is None else None
        records = await self._find([stored_id]) or []
        known = next((record for record in records if record.caller == labels.caller), None)
        name = labels.conversation or (known and known.conversation)
        labels = replace(labels, conversation=name or _key(labels.caller + stored_id)[:ID_CHARS])
        return labels, known.tokens if known and known.tokens else None

    async def _find(self, ids: Collection[str]) -> list[ObjectRecord] | None:
        await self._flush()  # a client goes on from a reply sooner than its record is written
        keys = list(map(_key, ids))
        return await self._gateway.read(lambda store: store.objects(keys))

    async def _flush(self) -> None:
        if not self._queue.outage:
            await asyncio.wait([asyncio.ensure_future(self._queue.flush())], timeout=_FLUSH_SECONDS)


def _key(provider_id: str) -> str:
    return short_hash(encoded(provider_id)).hex()
