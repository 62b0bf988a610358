"""Histories that the provider keeps, and that a Responses call only names.

Pleat puts the client's whole history together from the calls that it has seen, and the rest of a call's path
treats that as any other. Its invariants:

- The provider's copy is continued for as long as the forwarded prompt extends it. Otherwise the whole prompt
  is sent, and its reply begins a new copy, of which the client needs to know nothing.
- Items are only in memory. They are found by caller, upstream and id.
"""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain as chained

from msgspec import Struct
from msgspec.structs import replace

from proxy import jsonio
from proxy.bounded import Cache, Memory
from proxy.hashing import short_hash
from proxy.history.entry import Entry
from proxy.ledger.rows import Labels
from proxy.server.attempt import UnparsedBody
from proxy.server.fetching import Fetcher, Unavailable
from proxy.server.inbound import Inbound
from proxy.server.objects import ProviderObjects
from proxy.upstream.client import UpstreamClient
from proxy.upstream.target import Target
from proxy.wire.reader import RequestReader
from proxy.wire.reply import Reply
from proxy.wire.request import Request, Unreadable
from proxy.wire.stored import Parts, id_of, ids_of, is_stored, references_in, written

_FETCH_SECONDS, _REST_SECONDS = 20, 300
_TOO_SLOW = "the provider was slow to give it back"
_ITEM_BYTES = 50

Parse = Callable[[bytes, str], Awaitable[Request | UnparsedBody]]
"""Reads a body, as that of this end user if it names none."""


class Copy(Struct, frozen=True):
    """What the provider holds under a response's id, where that is not the client's history."""

    length: int
    key: bytes
    """A hash of its items as the model reads them."""


class Step(Struct, frozen=True):
    """What one response has added to the client's history."""

    previous_id: str
    items: Sequence[bytes]
    """Its call's own input, and its output."""
    copy: Copy | None = None
    left_at: str = ""
    """The last response before the provider's copy began."""
    end_user: str = ""
    retry_at: float = 0
    """Set if its history took too long to fetch: by `time.monotonic`, when to try again."""


class _Known:
    """The steps and the output items that this process has seen of one caller at one upstream."""

    def __init__(self, cache: Cache[object, Step], scope: object) -> None:
        self._cache, self._scope = cache, scope

    def get(self, name: str) -> Step | None:
        return self._cache.get((self._scope, name))

    def put(self, name: str, step: Step) -> None:
        self._cache.put((self._scope, name), step, sum(map(len, step.items)) + _ITEM_BYTES * len(step.items))

    def put_items(self, ids: Iterable[str], raws: Iterable[bytes]) -> None:
        for name, raw in zip(ids, raws, strict=True):
            if name:
                self.put(name, Step("", (raw,)))

    def steps(self, response_id: str) -> list[Step] | None:
        """The steps that lead to a response, its own first. None if one is missing."""
        steps: dict[str, Step] = {}
        while response_id:
            step = self.get(response_id)
            if not step or step.retry_at or response_id in steps:  # a server may repeat its ids
                return None
            steps[response_id], response_id = step, step.previous_id
        return list(steps.values())


@dataclass(slots=True)
class Chain:
    """One call's relation to what the provider keeps."""

    request: Request | UnparsedBody
    """With the client's whole history, unless there is a `why_not`."""
    known: _Known
    entries_of: Callable[[Sequence[bytes]], list[Entry]]
    is_stored: bool
    sent: Parts | None = None
    """As the client sent it. None if Pleat has no part in how it is sent."""
    keeps_step: bool = False
    new_items: Sequence[bytes] = ()
    references: dict[bytes, bytes] | None = None
    """For each item that the client only named, how it did."""
    previous: Step | None = None
    why_not: str = ""
    end_user: str = ""
    """The call's own, or else that of the response that it continues."""
    retry_at: float = 0
    """As in the `Step` of its reply."""
    is_warm_up: bool = False
    left_at: str = ""
    """As in the `Step` of its reply."""
    steered: Iterable[str] = ()
    is_held: bool = True
    """The provider still has the previous response."""
    _copy: list[Entry] | None = None
    """The prompt that was sent last, where it is not the client's history."""

    def to_send(self, changed: bytes | None) -> bytes | None:
        """What to send for the whole history's body as it was `changed`. None: the client's own bytes."""
        request, sent, previous = self.request, self.sent, self.previous
        if not sent or isinstance(request, UnparsedBody):
            return changed
        self._copy, self.left_at = None, previous.left_at if previous else ""
        if changed is None and not (previous and (previous.copy or not self.is_held)):
            return None
        prompt = Parts.of(changed or request.body, sys.maxsize)
        entries, left_at = self.entries_of(prompt.items), self.left_at
        if previous:
            own = request.history.entries[
                : len(request.history) + bool(request.trigger) - len(self.new_items)
            ]
            copy = previous.copy or _copy_of(own)
            if self.is_held and _copy_of(entries[: copy.length]) == copy:
                prompt = Parts(prompt.items[copy.length :], prompt.fields, sent.previous_id)
            else:
                left_at = sent.previous_id
        if references := self.references:
            prompt = replace(prompt, items=[references.get(raw, raw) for raw in prompt.items])
        body = None if prompt == sent else prompt.body()
        self._copy, self.left_at = entries, left_at
        return body

    def note_refusal(self, *, on_socket: bool) -> None:
        """A socket's provider forgets an unstored response once a call that continues it has failed."""
        self.is_held &= not (on_socket and not self.is_stored)

    def remember(self, reply: Reply) -> list[str]:
        """Take in a reply. Returns the ids of the items that a later call can name."""
        if not (reply.id and reply.closed and reply.has_all_items):
            return []
        ids, output = list(map(id_of, reply.items)), written(reply.items)
        compacts = isinstance(self.request, Request) and self.request.compacts
        if self.sent and self.keeps_step and reply.previous_id not in self.steered and not compacts:
            copy = None if self._copy is None else _copy_of([*self._copy, *self.entries_of(output)])
            self.known.put(
                reply.id,
                Step(self.sent.previous_id, [*self.new_items, *output], copy, self.left_at, self.end_user),
            )
        elif self.retry_at:
            self.known.put(reply.id, Step("", (), end_user=self.end_user, retry_at=self.retry_at))
        if not self.is_stored:
            return []
        self.known.put_items(ids, output)
        return list(filter(None, ids))


def _copy_of(entries: Sequence[Entry]) -> Copy:
    return Copy(len(entries), short_hash(b"".join([e.fingerprint + e.results_hash for e in entries])))


class Chains:
    """Gives a Responses call its whole history: from memory, or else from the provider."""

    def __init__(self, client: UpstreamClient, objects: ProviderObjects, memory: Memory) -> None:
        self._client, self._objects = client, objects
        self._steps: Cache[object, Step] = Cache(memory)

    async def follow(
        self,
        inbound: Inbound,
        body: bytes,
        request: Request | UnparsedBody,
        routed: tuple[Target, Labels],
        reader: RequestReader,
        parse: Parse,
    ) -> Chain:
        (target, labels), seed, lane = routed, inbound.caller.seed, inbound.lane
        known = _Known(self._steps, (seed, labels.upstream))
        sent = _parts(inbound, body, request)
        stored = sent.is_stored if sent else isinstance(request, Request) and is_stored(request)
        chain = Chain(request, known, lambda raws: reader.entries(inbound.wire, raws, seed), stored)
        chain.end_user = labels.end_user
        if lane:
            chain.steered, chain.is_warm_up = lane.steered, lane.frame.is_warm_up
        if not sent:
            return chain
        references = references_in(request) if isinstance(request, Request) else {}
        chain.keeps_step = bool(sent.previous_id or (_may_begin(inbound, request) and not sent.has_template))
        if not (sent.previous_id or references):
            chain.sent, chain.new_items = sent, sent.items
            return chain
        previous = known.get(sent.previous_id)
        if sent.previous_id and not chain.end_user:
            earlier = previous or await self._objects.find(sent.previous_id, labels.caller)
            chain.end_user = earlier.end_user if earlier else ""
        if previous and time.monotonic() < previous.retry_at:
            chain.why_not, chain.retry_at = _TOO_SLOW, previous.retry_at
            return chain
        if sent.previous_id in chain.steered:
            chain.why_not = "the provider holds input that steers it"
            return chain
        if lane and not (sent.is_stored or sent.has_template) and known.steps(sent.previous_id) is None:
            chain.why_not = "Pleat does not have all of it"
            return chain
        fetcher = Fetcher(self._client, target, inbound.config.settings)
        restorer = _Restorer(chain, self._objects, labels.caller, fetcher)
        try:
            async with asyncio.timeout(_FETCH_SECONDS):
                steps = await restorer.steps(sent.previous_id)
                named = await restorer.items(references)
        except (Unavailable, TimeoutError) as fault:
            chain.why_not = str(fault) or _TOO_SLOW
            chain.retry_at = time.monotonic() + _REST_SECONDS if isinstance(fault, TimeoutError) else 0
            return chain
        new_items = [named.get(raw, raw) for raw in sent.items]
        items = [*chained.from_iterable(step.items for step in reversed(steps)), *new_items]
        whole, settings = Parts(items, sent.fields).body(), inbound.config.settings
        if len(items) > settings.max_messages or len(whole) > settings.max_body_bytes:
            # With no way back to it, the next call takes the provider's copy for the history.
            chain.why_not, chain.left_at = "it is over max_messages or max_body_bytes", ""
        elif isinstance(rebuilt := await parse(whole, chain.end_user), Request) or not items:
            chain.request, chain.sent, chain.new_items = rebuilt, sent, new_items
            chain.previous = steps[0] if steps else None
            chain.references = {item: reference for reference, item in named.items()}
        return chain


def _parts(inbound: Inbound, body: bytes, request: Request | UnparsedBody) -> Parts | None:
    """A body's parts, if its call continues a chain or may begin one."""
    if (
        isinstance(request, Request)
        and request.wire.stored_history(request) is None
        and not _may_begin(inbound, request)
    ):
        return None
    try:
        parts = Parts.of(body, inbound.config.settings.max_messages)
    except Unreadable:
        return None
    return None if parts.is_providers_own else parts


def _may_begin(inbound: Inbound, request: Request | UnparsedBody) -> bool:
    """Whether to expect that the next call names this one's reply.

    A client that sends earlier turns over HTTP will do so again, and to keep each such body would be a waste.
    """
    if inbound.lane or isinstance(request, UnparsedBody):
        return True
    return not request.history.turn_starts and is_stored(request)


class _Restorer:
    """Finds what one call names. Each method raises Unavailable."""

    def __init__(self, chain: Chain, objects: ProviderObjects, caller: str, fetcher: Fetcher) -> None:
        self._chain, self._known = chain, chain.known
        self._objects, self._caller, self._fetcher = objects, caller, fetcher

    async def steps(self, response_id: str) -> list[Step]:
        """The steps that lead to a response, its own first.

        The provider's copy begins at the last checkpoint. What the client had before that is in the copy that
        was left there, and so on back.
        """
        fetched = []
        while (steps := self._known.steps(response_id)) is None:
            left_at = (await self._leads([response_id])).get(response_id, "")
            self._chain.left_at = self._chain.left_at or left_at  # it stays, should the call go untouched
            try:
                fetched.append((response_id, await self._fetcher.history(response_id), left_at))
            except Unavailable as fault:
                if not (fetched and fault.is_gone):
                    raise
                left_at = ""
            response_id = "" if any(left_at == name for name, *_ in fetched) else left_at
        for name, items, left_at in reversed(fetched):
            raws = written(items)
            earlier = ids_of(map(jsonio.loads, steps[0].items)) if steps else set()
            shared = max((at for at, item in enumerate(items, 1) if id_of(item) in earlier), default=0)
            copy = _copy_of(self._chain.entries_of(raws))
            step = Step(left_at, raws[shared:], copy, left_at) if shared else Step("", raws)
            self._known.put(name, step)
            steps = [step, *steps] if shared else [step]
        return steps

    async def items(self, references: dict[bytes, str]) -> dict[bytes, bytes]:
        """The item for each reference."""
        found = {name: step.items[0] for name in references.values() if (step := self._known.get(name))}
        if missing := set(references.values()) - found.keys():
            for output in await self._fetcher.outputs(set((await self._leads(missing)).values())):
                ids, raws = list(map(id_of, output)), written(output)
                self._known.put_items(ids, raws)
                found.update(zip(ids, raws, strict=True))
        if not found.keys() >= set(references.values()):
            raise Unavailable("Pleat has not seen an item that it names")
        return {raw: found[name] for raw, name in references.items()}

    async def _leads(self, ids: Iterable[str]) -> dict[str, str]:
        if (leads := await self._objects.leads(list(ids), self._caller)) is None:
            raise Unavailable("it is another caller's, or the database is away")
        return leads
