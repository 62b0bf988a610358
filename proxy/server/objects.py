"""The objects that providers keep: who made each, and the conversation and size of a stored history."""

import asyncio
import hashlib
from collections.abc import Collection
from operator import xor

from msgspec.structs import replace

from proxy.hashing import encoded, short_hash
from proxy.ledger.rows import Labels
from proxy.ledger.write_queue import WriteQueue
from proxy.server.history_keys import ID_CHARS
from proxy.settings import Settings
from proxy.store.gateway import StoreGateway
from proxy.store.records import ObjectRecord, alias
from proxy.wire.request import Request

_FLUSH_SECONDS = 2


class ProviderObjects:
    """Notes and looks up objects. Only a hash of each id is stored, since the id leads to the content."""

    def __init__(self, gateway: StoreGateway, queue: WriteQueue) -> None:
        self._gateway, self._queue = gateway, queue

    def remember(self, ids: Collection[str], labels: Labels, tokens: int = 0, lead: str = "") -> None:
        """`lead` is the id of a response that holds these objects, or what came before them."""
        made = (alias(labels.caller), labels.at_ms, labels.conversation, tokens)
        end_user = labels.end_user if labels.conversation else ""  # forgetting finds it by its conversation
        if records := [
            ObjectRecord(_key(name), *made, _masked(encoded(lead), name).hex(), end_user) for name in ids
        ]:
            self._queue.append(*records)

    async def find(self, provider_id: str, caller: str) -> ObjectRecord | None:
        return next(
            (record for record in await self._find([provider_id]) or () if record.caller == alias(caller)),
            None,
        )

    async def leads(self, ids: Collection[str], caller: str) -> dict[str, str] | None:
        """The lead of each object that has one. None if one is another caller's, or the database is away."""
        if (records := await self._find(ids)) is None:
            return None
        own = {record.key: bytes.fromhex(record.lead) for record in records if record.caller == alias(caller)}
        if any(record.key not in own for record in records):
            return None
        return {name: _masked(lead, name).decode() for name in ids if (lead := own.get(_key(name)))}

    async def publish(self, settings: Settings) -> None:
        """Wait until the other processes that share the traffic, if any, can find what was remembered."""
        if settings.shares_traffic:
            await self._flush()

    async def are_own(self, ids: Collection[str], caller: str) -> list[bool] | None:
        """For each of these objects that is known, whether the caller made it. None in an outage."""
        if (records := await self._find(ids)) is None:
            return None
        own = {record.key for record in records if record.caller == alias(caller)}
        return [key in own for key in {record.key for record in records}]

    async def continued(self, request: Request, labels: Labels) -> tuple[Labels, int | None]:
        """The labels in the conversation of the stored history that a request continues, and its tokens."""
        if not (stored_id := request.wire.stored_history(request)):
            return labels, 0 if stored_id is None else None
        known = await self.find(stored_id, labels.caller)
        labels = replace(labels, end_user=labels.end_user or (known.end_user if known else ""))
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


def _masked(data: bytes, provider_id: str) -> bytes:
    """Encrypt or decrypt with an object's id, which is random and is not stored."""
    return bytes(map(xor, data, hashlib.shake_256(b"lead " + encoded(provider_id)).digest(len(data))))


def _key(provider_id: str) -> str:
    return short_hash(encoded(provider_id)).hex()
