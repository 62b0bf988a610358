"""Give each conversation its group in the hold-out, once. `docs/holdout.md` has the rules."""

import contextlib
import hashlib
from typing import NamedTuple

from msgspec.structs import replace

from proxy.bounded import BoundedCache
from proxy.call import Call
from proxy.history.entry import encoded
from proxy.settings import Settings
from proxy.store import Assignment, StoreUnavailable
from proxy.store.gateway import StoreGateway

_MILLION = 10**6


class _Known(NamedTuple):
    assignment: Assignment
    is_stored: bool
    """Until the ledger has it, another process may yet store a different one first."""


def drawn(conversation: str, settings: Settings) -> Assignment:
    """The group of a conversation that begins under these settings. It depends on nothing else."""
    share_ppm = round(settings.holdout_share * _MILLION)
    if not share_ppm or settings.shadow:
        return Assignment()
    lot = int.from_bytes(hashlib.sha256(b"holdout:" + encoded(conversation)).digest()[:8]) % _MILLION
    return Assignment("held_out" if lot < share_ppm else "compacted", share_ppm)


class HoldoutGroups:
    """Keeps a conversation in the group that it began in, or in none, whatever the share has become."""

    def __init__(self, gateway: StoreGateway) -> None:
        self._gateway = gateway
        self._known: BoundedCache[str, _Known] = BoundedCache(2**23)

    async def grouped(self, call: Call, *, is_first: bool) -> Call:
        """The call with its conversation's group. `is_first` says that the conversation is surely new."""
        name = call.labels.conversation
        if not name or (is_first and not call.settings.holdout_share):
            return call
        known = self._known.get(name)
        if not (known and known.is_stored):
            stored = None if is_first else await self._stored(name)
            # Another call may have drawn meanwhile, under other settings.
            known = self._known.get(name) or _Known(drawn(name, call.settings), False)
            known = known if stored is None else _Known(stored, True)
            self._known.put(name, known)
        group, share_ppm = known.assignment
        if not group:
            return call
        return replace(call, labels=replace(call.labels, holdout_group=group, holdout_ppm=share_ppm))

    async def _stored(self, name: str) -> Assignment | None:
        with contextlib.suppress(StoreUnavailable):
            return await self._gateway.read_inline(lambda store: store.holdout_of(name))
        return None
