"""Find the conversation that a call belongs to. `docs/costs.md` has the rules.

A call whose thread is known has that thread's conversation. The others look for a tie in memory and in the
database: the tables `runs` (a history's root) and `starts` (a first call), and the calls' column `exchange`.
"""

import asyncio
import copy
import dataclasses
from dataclasses import dataclass

from msgspec import Struct
from msgspec.structs import replace

from proxy.agents.senders import MAIN
from proxy.bounded import Cache, Memory
from proxy.call import Call
from proxy.conversations.audience import chosen_tag
from proxy.conversations.description import first_words, project_of, title_from
from proxy.conversations.latest import LatestSessions
from proxy.conversations.names import Names, is_credential_hash
from proxy.conversations.starts import Start, Starts
from proxy.conversations.trail import Trail
from proxy.spend.events import Events
from proxy.spend.labels import Labels
from proxy.spend.write_queue import WriteQueue
from proxy.store import Assignment, Link
from proxy.store.gateway import StoreGateway
from proxy.store.records import StartRecord

_LINKS_PER_EXCHANGE, _LINK_BYTES = 64, 300
_CALLER_CHANGED = (
    "A conversation went on under another credential, so it counts as another caller's and is compacted "
    "afresh. If a token rotates, name the caller: set caller_identity, caller_header or client_keys."
)


@dataclass(slots=True)
class Conversation:
    """What this process knows of a conversation, whichever thread of it calls."""

    id: str
    project: str | None = None
    """None until this process has stored what the conversation is about."""
    group: Assignment | None = None
    """In the hold-out."""
    group_is_final: bool = False
    """Until the ledger has it, another process may yet store a different one first."""


class Placement(Struct, frozen=True):
    """A call's place in its conversation."""

    conversation: Conversation
    start: Start | None = None
    """Set on a conversation's first call."""
    storing: asyncio.Task[None] | None = None
    """Ends once other processes can find that call."""


class _Found(Struct, frozen=True):
    name: str
    start: Start | None = None
    is_new: bool = False
    owns_root: bool = True
    """Later histories with this root are of it too. A root that was only linked to it may be stock text."""


class Conversations:
    """Ties each call to the earlier one that it continues, or begins a conversation with it."""

    def __init__(self, gateway: StoreGateway, queue: WriteQueue, events: Events, memory: Memory) -> None:
        self.names, self.starts = Names(gateway, queue, memory), Starts(gateway, queue, memory)
        self._gateway, self._events, self._latest = gateway, events, LatestSessions(gateway, memory)
        self._conversations: Cache[str, Conversation] = Cache(memory)
        self._links: Cache[str, dict[tuple[str, str], Link]] = Cache(memory)
        """By an exchange, and then a caller and task: the latest call, whose row may not be stored yet."""

    def named(self, name: str) -> Conversation:
        if (conversation := self._conversations.get(name)) is None:
            self._conversations.put(name, conversation := Conversation(name))
        return conversation

    async def place(self, call: Call) -> tuple[Call, Placement]:
        """The call with the labels of its conversation, and its place there."""
        trail, name, thread = Trail(call.request, call.labels.caller), call.labels.conversation, call.thread
        known = thread.conversation
        # A second call that has been seen before may be that of another run with the same first reply.
        if known and (trail.turns > 1 or name or thread.last_call_failed):
            found = _Found(known)
        else:
            found = await (self._in_named(call, trail) if name else self._look_up(call, trail, known))
        thread.conversation = found.name if found.owns_root and trail.turns else ""
        is_main, conversation = trail.thread == MAIN, self.named(found.name)
        labels = replace(
            call.labels,
            conversation=found.name,
            thread=trail.thread,
            exchange=_latest_exchange(trail, is_first=bool(found.start)) if is_main else "",
            task=trail.task,
            turn=len(trail.history.turn_starts) + 1,
        )
        call, storing = replace(call, labels=labels, is_first=found.is_new), None
        if labels.exchange:
            self._note(Link(labels.exchange, trail.caller, found.name, trail.task, labels.at_ms))
        if conversation.project is None and (is_main or found.start):
            storing = self._describe(call, trail, conversation, found.start)
        if not name and (trail.sender.agent or labels.exchange):
            project = conversation.project if is_main or found.start else ""
            self._latest.note(call.request, trail, found.name, project or "", labels.at_ms)
        return call, Placement(conversation, found.start, storing)

    async def _in_named(self, call: Call, trail: Trail) -> _Found:
        name = call.labels.conversation
        if not trail.replies or trail.thread != MAIN:
            return _Found(name)
        if any(link.caller == trail.caller for link in self._known_links(trail)):
            return _Found(name)
        links = await self._all_links(trail)
        self._notice_new_caller(call.labels, trail, links)
        return _Found(name, is_new=not links)

    async def _look_up(self, call: Call, trail: Trail, known: str) -> _Found:
        at_ms, request = call.labels.at_ms, call.request
        links: list[Link] = []
        if trail.sender.helper:
            links = await self._all_links(trail)
            name = known or _linked(links, trail, trail.exchanges)
            if name := name or await self._latest.of_helper(request, trail, at_ms):
                return _Found(name)
        elif trail.replies:
            if name := known or await self._of_root(trail):
                return _Found(await self.starts.go_on(trail, at_ms, name) if trail.turns == 1 else name)
            links = await self._all_links(trail)
            if name := await self._continued(trail, links, at_ms):
                return _Found(name, owns_root=trail.turns == 1)
            if name := await self._before_audiences(trail, call.labels):
                return _Found(name)
        if name := await self._latest.after_own_summary(request, trail, at_ms):
            return _Found(name, owns_root=False)
        found = await self._begin(call, trail)
        if links:
            self._notice_new_caller(replace(call.labels, conversation=found.name), trail, links)
        return found

    async def _continued(self, trail: Trail, links: list[Link], at_ms: int) -> str:
        """The conversation of a history whose root is new, by the strongest sign first."""
        return (
            _linked(links, trail, trail.exchanges[1:])
            or await self.starts.go_on(trail, at_ms)
            or _linked(links, trail, trail.earlier_wholes)
            or _linked([link for link in links if link.task == trail.task], trail, trail.exchanges[:1])
        )

    async def _begin(self, call: Call, trail: Trail) -> _Found:
        at_ms = call.labels.at_ms
        start = await self.starts.begin(trail, at_ms, shared=call.settings.shares_traffic)
        if trail.turns and trail.history.calls_tools(1):  # a run that began before Pleat saw it
            name = await self.starts.claim(trail, 1, [start], at_ms, again=False)
            return _Found(name or start.record.conversation, is_new=True)
        return _Found(start.record.conversation, start, is_new=True, owns_root=False)

    def _describe(
        self, call: Call, trail: Trail, conversation: Conversation, start: Start | None
    ) -> asyncio.Task[None] | None:
        """Store what a conversation is about. Returns a task if other processes must be waited for."""
        settings, conversation.project = call.settings, project_of(call.request, trail)
        record = replace(
            start.record if start else StartRecord(conversation.id, call.labels.at_ms, trail.caller),
            audience=trail.audience,
            agent=trail.sender.name,
            project=conversation.project,
            title=title_from(first_words(trail)) if settings.titles and trail.thread == MAIN else "",
        )
        # The next call may reach another process long before the ledger has this one.
        return self.starts.store(record, at_once=bool(start) and settings.shares_traffic)

    async def _of_root(self, trail: Trail) -> str:
        run = await self._gateway.read(lambda store: store.run_of(trail.root))
        return run.conversation if run else ""

    async def _before_audiences(self, trail: Trail, labels: Labels) -> str:
        """The conversation of a history that a release booked before keys depended on audiences."""
        if not trail.history.audience:
            return ""
        history = copy.copy(trail.history)
        history.audience = b""
        plain = Trail(dataclasses.replace(trail.request, history=history), trail.caller)
        name = _linked(await self._all_links(plain), plain, plain.exchanges + plain.earlier_wholes)
        name = name or await self._of_root(plain)
        last = (
            await self._gateway.read(lambda store: store.last_call_before_audiences(name)) if name else None
        )
        if not last:
            return ""
        last_turn, tag = last
        return name if last_turn <= trail.turns + 1 and chosen_tag(tag) == chosen_tag(labels.tag) else ""

    def _note(self, link: Link) -> None:
        links = self._links.get(link.exchange) or {}
        links.pop((link.caller, link.task), None)
        links[link.caller, link.task] = link
        if len(links) > _LINKS_PER_EXCHANGE:
            del links[next(iter(links))]
        self._links.put(link.exchange, links, _LINK_BYTES * len(links))

    def _known_links(self, trail: Trail) -> list[Link]:
        known = filter(None, map(self._links.get, trail.exchanges + trail.earlier_wholes))
        return [link for links in known for link in links.values()]

    async def _all_links(self, trail: Trail) -> list[Link]:
        """The calls that had one of the history's exchanges last, whoever made them, latest first."""
        keys = trail.exchanges + trail.earlier_wholes
        stored = await self._gateway.read(lambda store: store.links(keys)) if keys else None
        return sorted([*self._known_links(trail), *(stored or ())], key=lambda link: -link.at_ms)

    def _notice_new_caller(self, labels: Labels, trail: Trail, links: list[Link]) -> None:
        callers = [link.caller for link in links if is_credential_hash(link.caller)]
        if callers and trail.caller not in callers and is_credential_hash(trail.caller):
            detail = {"previous_caller": callers[0], "advice": _CALLER_CHANGED}
            self._events.raise_once("caller_changed", (callers[0], trail.caller), labels, **detail)


def _latest_exchange(trail: Trail, *, is_first: bool) -> str:
    if not trail.replies:
        return ""
    # The replies in a first call may be examples, which other jobs have too, in any order.
    reply = trail.replies[0]
    may_be_example = is_first and not trail.history.calls_tools(reply)
    return trail.whole_exchange(reply) if may_be_example else trail.exchange(reply)


def _linked(links: list[Link], trail: Trail, exchanges: list[str]) -> str:
    """The caller's conversation that has one of these exchanges. One with the same task comes first."""
    own = [link for link in links if link.caller == trail.caller and link.exchange in exchanges]
    best = min(own, key=lambda link: (link.task != trail.task, exchanges.index(link.exchange)), default=None)
    return best.conversation if best else ""
