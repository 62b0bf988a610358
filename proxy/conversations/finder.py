"""Find the conversation that a call belongs to. `docs/conversations.md` has the rules."""

import contextlib
import copy
import dataclasses
from collections.abc import Mapping

from msgspec.structs import replace

from proxy.bounded import BoundedCache
from proxy.call import Call
from proxy.conversations.audience import chosen_tag
from proxy.conversations.description import first_words, project_of, title_from
from proxy.conversations.holdout import HoldoutGroups
from proxy.conversations.latest import LatestSessions
from proxy.conversations.names import Names, is_credential_hash
from proxy.conversations.senders import MAIN, Sender, Senders
from proxy.conversations.starts import Start, Starts
from proxy.conversations.state import ConversationState
from proxy.conversations.trail import ID_CHARS, Trail
from proxy.history.entry import short_hash
from proxy.spend.events import Events
from proxy.spend.labels import Labels
from proxy.spend.write_queue import WriteQueue
from proxy.store import Link, StoreUnavailable
from proxy.store.gateway import StoreGateway
from proxy.store.records import RunRecord, StartRecord
from proxy.upstream.cache_lifetimes import CacheLifetimes

_STATE_BYTES = 400
_MOST_EXAMPLES = 12
_CALLER_CHANGED = (
    "A conversation went on under another credential, so it counts as another caller's and is compacted "
    "afresh. If a token rotates, name the caller: set caller_identity, caller_header or client_keys."
)


class Conversations:
    """Ties each call to the earlier one that it continues, or begins a conversation with it."""

    def __init__(self, gateway: StoreGateway, queue: WriteQueue, events: Events) -> None:
        self.names, self.holdout = Names(gateway, queue), HoldoutGroups(gateway)
        self._gateway, self._events = gateway, events
        self._senders, self._starts, self._latest = Senders(), Starts(gateway, queue), LatestSessions(gateway)
        self._lifetimes = CacheLifetimes()
        self._by_root: BoundedCache[tuple[str, str, str], ConversationState] = BoundedCache(2**24)
        """By the name that the client gave, the thread and the root."""
        self._by_exchange: BoundedCache[tuple[str, str, str], tuple[Link, ConversationState]]
        self._by_exchange = BoundedCache(2**24)
        """By the exchange, the caller and the task. An empty one of the last two stands for any."""
        self._projects: BoundedCache[str, str] = BoundedCache(2**23)
        """Of the conversations that this process has described."""

    def peek(self, call: Call, headers: Mapping[str, str]) -> Call:
        """The call in the conversation that this process knows for it, if any. Nothing is kept."""
        trail = self._trail(call, headers)
        state = self._remembered(trail, call.labels.conversation)
        return _within(call, trail, state or self._state(call.labels.conversation, trail), "")

    async def find(self, call: Call, headers: Mapping[str, str]) -> tuple[Call, ConversationState]:
        """The call in its conversation, and the state of its thread there."""
        trail, name = self._trail(call, headers), call.labels.conversation
        state = self._remembered(trail, name)
        # A second call that has been seen before may be that of another run with the same first reply.
        if state is None or (trail.turns == 1 and not name and not state.last_call_failed):
            state = await (self._in_named(call, trail) if name else self._look_up(call, trail, state))
        state.follow(trail.root)
        is_main = trail.sender.thread == MAIN
        call = _within(call, trail, state, _latest_exchange(trail, state) if is_main else "")
        if exchange := call.labels.exchange:
            link = Link(exchange, trail.caller, state.id, trail.task, call.labels.at_ms)
            for scope in ((trail.caller, trail.task), (trail.caller, ""), ("", "")):
                self._by_exchange.put((exchange, *scope), (link, state), _STATE_BYTES)
        project = self._describe(call, trail, state) if is_main or state.start else ""
        if not name and (trail.sender.agent or call.labels.exchange):
            self._latest.note(call.request, trail, state.id, project, call.labels.at_ms)
        return call, state

    def end(self, state: ConversationState, outcome: str) -> None:
        """Take in how a call ended."""
        state.last_call_failed = outcome != "ok"
        if state.start:
            self._starts.end(state.start, outcome)

    def _trail(self, call: Call, headers: Mapping[str, str]) -> Trail:
        trail = Trail(call.request, self._senders.of(call.request, headers), call.labels.caller)
        sender = trail.sender
        if sender.thread == "subagent":  # it has no id, but its task tells it from the others
            trail.sender = Sender(sender.agent, f"subagent {trail.task[:8]}", sender.helper)
        return trail

    def _state(self, conversation: str, trail: Trail, start: Start | None = None) -> ConversationState:
        return ConversationState(conversation, self._lifetimes, trail.root, start=start)

    def _rooted(self, state: ConversationState, trail: Trail, name: str = "") -> ConversationState:
        self._by_root.put((name, trail.sender.thread, trail.root), state, _STATE_BYTES)
        return state

    def _remembered(self, trail: Trail, name: str) -> ConversationState | None:
        return self._by_root.get((name, trail.sender.thread, trail.root)) if trail.turns else None

    async def _in_named(self, call: Call, trail: Trail) -> ConversationState:
        name = call.labels.conversation
        state = self._state(name, trail)
        if trail.replies and trail.sender.thread == MAIN:
            own = [(link, known) for link, known in self._known_links(trail) if link.caller == trail.caller]
            if own:
                state = next((known for link, known in own if link.conversation == name), state)
            else:
                self._notice_new_caller(call.labels, trail, await self._links(trail))
        return self._rooted(state, trail, name) if trail.turns else state

    async def _look_up(self, call: Call, trail: Trail, known: ConversationState | None) -> ConversationState:
        at_ms, request = call.labels.at_ms, call.request
        links: list[Link] = []
        if trail.sender.helper:
            links = await self._links(trail)
            name = _linked(links, trail, trail.exchanges) or await self._latest.of_helper(
                request, trail, at_ms
            )
            if name:
                state = known or self._state(name, trail)
                return self._rooted(state, trail) if trail.turns else state
        elif trail.replies:
            run = None if known else await self._stored_run(trail)
            if name := known.id if known else run.conversation if run else "":
                name = await self._starts.go_on(trail, at_ms, name) if trail.turns == 1 else name
                return known if known and known.id == name else self._rooted(self._state(name, trail), trail)
            links = await self._links(trail)
            if continued := await self._continued(trail, links, run, at_ms):
                return continued
            if request.history.audience and (name := await self._from_before_audiences(trail, call.labels)):
                return self._rooted(self._state(name, trail), trail)
        if name := await self._latest.after_own_summary(request, trail, at_ms):
            return self._state(name, trail)
        state = await self._begin(call, trail)
        self._notice_new_caller(replace(call.labels, conversation=state.id), trail, links)
        return state

    async def _continued(
        self, trail: Trail, links: list[Link], old_run: RunRecord | None, at_ms: int
    ) -> ConversationState | None:
        """The conversation of a history whose root is new, by the strongest sign first."""
        name = _linked(links, trail, trail.exchanges[1:])
        if not name and (name := await self._starts.go_on(trail, at_ms)):
            state = self._state(name, trail)
            return self._rooted(state, trail) if trail.turns == 1 else state
        name = name or (await self._of_old_run(old_run, trail) if old_run else "")
        name = name or _linked(links, trail, trail.earlier_wholes)
        name = name or _linked(
            [link for link in links if link.task == trail.task], trail, trail.exchanges[:1]
        )
        known = (state for link, state in self._known_links(trail) if link.conversation == name)
        return (next(known, None) or self._state(name, trail)) if name else None

    async def _begin(self, call: Call, trail: Trail) -> ConversationState:
        settings, at_ms = call.settings, call.labels.at_ms
        start = await self._starts.begin(trail, at_ms, shared=settings.shares_traffic)
        if trail.turns and trail.calls_tools(1):  # a run that began before Pleat saw it
            name = await self._starts.claim(trail, 1, [start], at_ms, again=False)
            state = self._remembered(trail, "") or self._state(name or start.record.conversation, trail)
            return self._rooted(state, trail)
        return self._state(start.record.conversation, trail, start)

    def _describe(self, call: Call, trail: Trail, state: ConversationState) -> str:
        """Store what a conversation is, once. Returns its project."""
        if (project := self._projects.get(state.id)) is not None:
            return project
        settings, project = call.settings, project_of(call.request, trail)
        self._projects.put(state.id, project)
        record = replace(
            state.start.record if state.start else StartRecord(state.id, call.labels.at_ms, trail.caller),
            audience=trail.audience,
            agent=trail.sender.name,
            project=project,
            title=title_from(first_words(trail)) if settings.titles and trail.sender.thread == MAIN else "",
        )
        # The next call may reach another process long before the ledger has this one.
        at_once = bool(state.start) and settings.shares_traffic
        state.storing = self._starts.store(record, at_once=at_once)
        return project

    async def _stored_run(self, trail: Trail) -> RunRecord | None:
        with contextlib.suppress(StoreUnavailable):
            return await self._gateway.read_inline(lambda store: store.run_of(trail.root))
        return None

    async def _of_old_run(self, run: RunRecord, trail: Trail) -> str:
        """The conversation of a run from before they were stored by name, unless only examples are shared."""
        numbered = short_hash(f"{run.opening}/{run.ordinal}".encode()).hex() if run.ordinal else run.opening
        name = numbered[:ID_CHARS]
        if trail.calls_tools(1) or trail.turns > _MOST_EXAMPLES:
            return name
        with contextlib.suppress(StoreUnavailable):
            if trail.turns < await self._gateway.read_inline(lambda store: store.last_turn(name)):
                return ""
        return name

    async def _from_before_audiences(self, trail: Trail, labels: Labels) -> str:
        """The conversation that a history was last booked in, while keys did not yet depend on audiences."""
        history = copy.copy(trail.history)
        history.audience = b""
        plain = Trail(dataclasses.replace(trail.request, history=history), trail.sender, trail.caller)
        name = _linked(await self._links(plain), plain, plain.exchanges + plain.earlier_wholes)
        if not name and (run := await self._stored_run(plain)):
            name = run.conversation or await self._of_old_run(run, plain)
        with contextlib.suppress(StoreUnavailable):
            if last := await self._gateway.read_inline(lambda store: store.last_call_before_audiences(name)):
                last_turn, tag = last
                return (
                    name if last_turn <= trail.turns + 1 and chosen_tag(tag) == chosen_tag(labels.tag) else ""
                )
        return ""

    def _known_links(self, trail: Trail) -> list[tuple[Link, ConversationState]]:
        scopes = ((trail.caller, trail.task), (trail.caller, ""), ("", ""))
        found = (
            self._by_exchange.get((key, *scope))
            for key in trail.exchanges + trail.earlier_wholes
            for scope in scopes
        )
        return list(filter(None, found))

    async def _links(self, trail: Trail) -> list[Link]:
        """The calls that had one of the history's exchanges last, whoever made them, latest first."""
        links = [link for link, _ in self._known_links(trail)]
        if keys := trail.exchanges + trail.earlier_wholes:
            with contextlib.suppress(StoreUnavailable):
                links += await self._gateway.read_inline(lambda store: store.links(keys))
        return sorted(links, key=lambda link: -link.at_ms)

    def _notice_new_caller(self, labels: Labels, trail: Trail, links: list[Link]) -> None:
        callers = [link.caller for link in links if is_credential_hash(link.caller)]
        if callers and trail.caller not in callers and is_credential_hash(trail.caller):
            detail = {"previous_caller": callers[0], "advice": _CALLER_CHANGED}
            self._events.raise_once("caller_changed", (callers[0], trail.caller), labels, **detail)


def _latest_exchange(trail: Trail, state: ConversationState) -> str:
    if not trail.replies:
        return ""
    # The replies in a first call may be examples, which other jobs have too, in any order.
    reply = trail.replies[0]
    return (
        trail.whole_exchange(reply) if state.start and not trail.calls_tools(reply) else trail.exchange(reply)
    )


def _linked(links: list[Link], trail: Trail, exchanges: list[str]) -> str:
    """The caller's conversation that has one of these exchanges. One with the same task comes first."""
    own = [link for link in links if link.caller == trail.caller and link.exchange in exchanges]
    best = min(own, key=lambda link: (link.task != trail.task, exchanges.index(link.exchange)), default=None)
    return best.conversation if best else ""


def _within(call: Call, trail: Trail, state: ConversationState, exchange: str) -> Call:
    labels = replace(
        call.labels,
        conversation=state.id,
        thread=trail.sender.thread,
        exchange=exchange,
        task=trail.task,
        turn=len(trail.history.turn_starts) + 1,
    )
    cache = state.cache_state(call.request, labels, call.settings.cache_lifetime_seconds)
    return replace(call, labels=labels, cache=cache, history_slides=state.new_roots > 1)
