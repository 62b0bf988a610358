"""The conversations that clients name. A name belongs to its caller, and a sub-agent's to its session."""

import re
from collections.abc import Mapping

from msgspec.structs import replace

from proxy.bounded import Cache, Memory
from proxy.faults import contained
from proxy.spend.labels import Labels
from proxy.spend.write_queue import WriteQueue
from proxy.store.gateway import StoreGateway
from proxy.store.records import NameRecord
from proxy.text.lines import label
from proxy.wire.headers import parent_name

_UNIQUE = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?=[a-z]*\d)[0-9a-z]{24}", re.IGNORECASE)
_HASH = re.compile("[0-9a-f]{12}")
_STEM_CHARS = 90


def is_credential_hash(caller: str) -> bool:
    """Whether a caller is known only by its credential, and so changes when that does."""
    return _HASH.fullmatch(caller) is not None


class Names:
    """Gives the first caller to use a name that very name, and later ones `NAME@CALLER`."""

    def __init__(self, gateway: StoreGateway, queue: WriteQueue, memory: Memory) -> None:
        self._gateway, self._queue = gateway, queue
        self._known: Cache[tuple[str, str] | str, str] = Cache(memory)
        """By a name and a caller, their conversation. By a conversation, its caller."""

    async def resolved(self, labels: Labels, headers: Mapping[str, str]) -> Labels:
        """The labels with the conversation that their caller means by its name. Fallback: that name."""
        if not labels.conversation:
            return labels
        with contained("finding the conversation"):
            parent = parent_name(headers)
            session = parent and await self._conversation(label(parent), labels)
            return replace(
                labels, conversation=await self._conversation(labels.conversation, labels, session)
            )
        return labels

    async def _conversation(self, name: str, labels: Labels, session: str = "") -> str:
        # Nobody else has a session's random id, so its session outlives a token that rotates.
        caller = "" if is_credential_hash(labels.caller) and _UNIQUE.search(name) else labels.caller
        if known := self._known.get((name, caller)):
            return known
        stem = f"{name[:_STEM_CHARS]}@{caller[:24]}"
        *spellings, free = (
            [session or name] if session or not caller else [name, stem, f"{stem}-{labels.id[-8:]}"]
        )
        spellings = [spelling for spelling in spellings if self._known.get(spelling) in (None, caller)] + [
            free
        ]
        wanted = NameRecord(name, caller, spellings[0], labels.at_ms)
        found = (
            await self._gateway.read(lambda store: store.named(name, caller))
            or await self._queue.write_now(lambda store: store.claim_name(wanted, spellings), wanted)
            or wanted.conversation
        )
        self._known.put((name, caller), found)
        self._known.put(found, caller)
        return found
