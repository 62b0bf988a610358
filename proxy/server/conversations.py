"""Find the conversation that a call belongs to. `docs/costs.md` has the rules.

A call whose thread is known has that thread's conversation. The others look for a tie in memory and in the
database: the tables `runs` (a history's root) and `starts` (a first call), and the calls' column `exchange`.
"""

import asyncio
import copy
import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass

from msgspec import Struct
from msgspec.structs import replace

from proxy.agents.general import OWN_SUMMARY
from proxy.agents.registry import MAIN
from proxy.bounded import Cache, Memory
from proxy.call import Call
from proxy.faults import contained
from proxy.ledger.events import Events
from proxy.ledger.rows import Labels
from proxy.ledger.write_queue import WriteQueue
from proxy.server.history_keys import HistoryKeys, chosen_tag, first_words, title_from
from proxy.server.starts import Start, Starts
from proxy.store import Assignment, Link
from proxy.store.gateway import StoreGateway
from proxy.store.records import NameRecord, StartRecord, alias
from proxy.text import label
from proxy.wire.headers import parent_name
from proxy.wire.request import Request

_LINKS_PER_EXCHANGE, _LINK_BYTES = 64, 300
_CALLER_CHANGED = (
    "A conversation went on under another credential, so it counts as another caller's and is compacted "
    "afresh. If a token rotates, name the caller: set caller_identity, caller_header or client_keys."
)

_ACTIVE_MS = 60 * 60 * 1000
_QUOTE_CHARS = 200
_SUMMARY = "side summary"

_UNIQUE = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?=[a-z]*\d)[0-9a-z]{24}", re.IGNORECASE)
_HASH = re.compile("[0-9a-f]{12}")
_STEM_CHARS = 90


@dataclass(slots=True)
class LiveConversation:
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

    conversation: LiveConversation
    start: Start | None = None
    """Set on a conversation's first call."""
    storing: asyncio.Task[None] | None = None
    """Ends once other processes can find that call."""


class _Tie(Struct, frozen=True):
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
        self._conversations: Cache[str, LiveConversation] = Cache(memory)
        self._links: Cache[str, dict[tuple[str, str], Link]] = Cache(memory)
        """By an exchange, and then a caller and task: the latest call, whose row may not be stored yet."""

    def named(self, name: str) -> LiveConversation:
        if (conversation := self._conversations.get(name)) is None:
            self._conversations.put(name, conversation := LiveConversation(name))
        return conversation

    async def place(self, call: Call, folder: str) -> tuple[Call, Placement]:
        """The call with its conversation's labels, and its place there. `folder` is the default project."""
        keys = HistoryKeys(call.request, call.labels.caller, call.labels.project)
        name, thread = call.labels.conversation, call.thread
        known = thread.conversation
        # A second call that has been seen before may be that of another run with the same first reply.
        if known and (keys.turns > 1 or name or thread.last_call_failed):
            found = _Tie(known)
        else:
            found = await (self._in_named(call, keys) if name else self._look_up(call, keys, known))
        thread.conversation = found.name if found.owns_root and keys.turns else ""
        is_main, conversation = keys.thread == MAIN, self.named(found.name)
        labels = replace(
            call.labels,
            conversation=found.name,
            thread=keys.thread,
            exchange=_latest_exchange(keys, is_first=bool(found.start)) if is_main else "",
            task=keys.task,
            turn=len(keys.history.turn_starts) + 1,
        )
        call, storing = replace(call, labels=labels, is_first=found.is_new), None
        if labels.exchange:
            self._note(Link(labels.exchange, keys.caller, found.name, keys.task, labels.at_ms))
        if conversation.project is None and (is_main or found.start):
            storing = self._describe(call, keys, conversation, found.start, folder)
        if not name and (keys.sender.agent or labels.exchange):
            project = conversation.project if is_main or found.start else ""
            self._latest.note(call.request, keys, found.name, project or "", labels.at_ms)
        return call, Placement(conversation, found.start, storing)

    async def _in_named(self, call: Call, keys: HistoryKeys) -> _Tie:
        name = call.labels.conversation
        if not keys.replies or keys.thread != MAIN:
            return _Tie(name)
        if any(link.caller == keys.caller for link in self._known_links(keys)):
            return _Tie(name)
        links = await self._all_links(keys)
        self._notice_new_caller(call.labels, keys, links)
        return _Tie(name, is_new=not links)

    async def _look_up(self, call: Call, keys: HistoryKeys, known: str) -> _Tie:
        at_ms, request = call.labels.at_ms, call.request
        links: list[Link] = []
        if keys.sender.helper:
            links = await self._all_links(keys)
            name = known or _linked(links, keys, keys.exchanges)
            if name := name or await self._latest.of_helper(request, keys, at_ms):
                return _Tie(name)
        elif keys.replies:
            if name := known or await self._of_root(keys):
                return _Tie(await self.starts.go_on(keys, at_ms, name) if keys.turns == 1 else name)
            links = await self._all_links(keys)
            if name := await self._continued(keys, links, at_ms):
                return _Tie(name, owns_root=keys.turns == 1)
            if name := await self._before_audiences(keys, call.labels):
                return _Tie(name)
        if name := await self._latest.after_own_summary(request, keys, at_ms):
            return _Tie(name, owns_root=False)
        found = await self._begin(call, keys)
        if links:
            self._notice_new_caller(replace(call.labels, conversation=found.name), keys, links)
        return found

    async def _continued(self, keys: HistoryKeys, links: list[Link], at_ms: int) -> str:
        """The conversation of a history whose root is new, by the strongest sign first."""
        return (
            _linked(links, keys, keys.exchanges[1:])
            or await self.starts.go_on(keys, at_ms)
            or _linked(links, keys, keys.earlier_wholes)
            or _linked([link for link in links if link.task == keys.task], keys, keys.exchanges[:1])
        )

    async def _begin(self, call: Call, keys: HistoryKeys) -> _Tie:
        at_ms = call.labels.at_ms
        start = await self.starts.begin(keys, at_ms, shared=call.settings.shares_traffic)
        if keys.turns and keys.history.calls_tools(1):  # a run that began before Pleat saw it
            name = await self.starts.claim(keys, 1, [start], at_ms, again=False)
            return _Tie(name or start.record.conversation, is_new=True)
        return _Tie(start.record.conversation, start, is_new=True, owns_root=False)

    def _describe(
        self, call: Call, keys: HistoryKeys, conversation: LiveConversation, start: Start | None, folder: str
    ) -> asyncio.Task[None] | None:
        """Store what a conversation is about. Returns a task if other processes must be waited for."""
        settings, conversation.project = call.settings, keys.project
        record = replace(
            start.record if start else StartRecord(conversation.id, call.labels.at_ms, keys.caller),
            audience=keys.audience,
            end_user=alias(call.labels.end_user),
            tag=alias(call.labels.tag),
            agent=keys.sender.name,
            project=conversation.project or folder,
            title=title_from(first_words(keys)) if settings.titles and keys.thread == MAIN else "",
        )
        # The next call may reach another process long before the ledger has this one.
        return self.starts.store(record, at_once=bool(start) and settings.shares_traffic)

    async def _of_root(self, keys: HistoryKeys) -> str:
        run = await self._gateway.read(lambda store: store.run_of(keys.root))
        return run.conversation if run else ""

    async def _before_audiences(self, keys: HistoryKeys, labels: Labels) -> str:
        """The conversation of a history that a release booked before keys depended on audiences."""
        if not keys.history.audience:
            return ""
        history = copy.copy(keys.history)
        history.audience = b""
        plain = HistoryKeys(dataclasses.replace(keys.request, history=history), keys.caller)
        name = _linked(await self._all_links(plain), plain, plain.exchanges + plain.earlier_wholes)
        name = name or await self._of_root(plain)
        last = (
            await self._gateway.read(lambda store: store.last_call_before_audiences(name)) if name else None
        )
        if not last:
            return ""
        last_turn, tag = last
        return name if last_turn <= keys.turns + 1 and chosen_tag(tag) == chosen_tag(labels.tag) else ""

    def _note(self, link: Link) -> None:
        links = self._links.get(link.exchange) or {}
        links.pop((link.caller, link.task), None)
        links[link.caller, link.task] = link
        if len(links) > _LINKS_PER_EXCHANGE:
            del links[next(iter(links))]
        self._links.put(link.exchange, links, _LINK_BYTES * len(links))

    def _known_links(self, keys: HistoryKeys) -> list[Link]:
        known = filter(None, map(self._links.get, keys.exchanges + keys.earlier_wholes))
        return [link for links in known for link in links.values()]

    async def _all_links(self, keys: HistoryKeys) -> list[Link]:
        """The calls that had one of the history's exchanges last, whoever made them, latest first."""
        wanted = keys.exchanges + keys.earlier_wholes
        stored = await self._gateway.read(lambda store: store.links(wanted)) if wanted else None
        return sorted([*self._known_links(keys), *(stored or ())], key=lambda link: -link.at_ms)

    def _notice_new_caller(self, labels: Labels, keys: HistoryKeys, links: list[Link]) -> None:
        callers = [link.caller for link in links if is_credential_hash(link.caller)]
        if callers and keys.caller not in callers and is_credential_hash(keys.caller):
            detail = {"previous_caller": callers[0], "advice": _CALLER_CHANGED}
            self._events.raise_once("caller_changed", (callers[0], keys.caller), labels, **detail)


def _latest_exchange(keys: HistoryKeys, *, is_first: bool) -> str:
    if not keys.replies:
        return ""
    # The replies in a first call may be examples, which other jobs have too, in any order.
    reply = keys.replies[0]
    may_be_example = is_first and not keys.history.calls_tools(reply)
    return keys.whole_exchange(reply) if may_be_example else keys.exchange(reply)


def _linked(links: list[Link], keys: HistoryKeys, exchanges: list[str]) -> str:
    """The caller's conversation that has one of these exchanges. One with the same task comes first."""
    own = [link for link in links if link.caller == keys.caller and link.exchange in exchanges]
    best = min(own, key=lambda link: (link.task != keys.task, exchanges.index(link.exchange)), default=None)
    return best.conversation if best else ""


class LatestSessions:
    """Knows which conversation a caller's agent was last in, overall and by what a call may hint at."""

    def __init__(self, gateway: StoreGateway, memory: Memory) -> None:
        self._gateway = gateway
        self._latest: Cache[tuple[tuple[str, str], str, object], tuple[int, str]] = Cache(memory)

    def note(self, request: Request, keys: HistoryKeys, conversation: str, project: str, at_ms: int) -> None:
        """Take in a call whose conversation no header named."""
        sender = keys.sender
        hints: list[object] = [project, ""] if sender.agent else [request.system_key]
        if sender.helper:
            hints = [sender.thread]
        elif any(helper.quote for helper in sender.sessions.helpers):
            hints.append(_quoted(keys.words_before(keys.turns + 1)))
        for hint in hints:
            self._latest.put((_sent_by(keys), sender.name, hint), (at_ms, conversation))

    async def of_helper(self, request: Request, keys: HistoryKeys, at_ms: int) -> str:
        """The session that a sub-agent or side call belongs to, or empty."""
        helper, history = keys.sender.helper, request.history
        if helper and helper.quote:
            found = re.search(helper.quote, history.message(len(history) - 1).text)
            if found and (known := self._recall(keys, _quoted(found["text"]))):
                return known[1]
        return await self._of_agent(request, keys, at_ms)

    async def after_own_summary(self, request: Request, keys: HistoryKeys, at_ms: int) -> str:
        """The session that a client has replaced with its own summary, if this history opens with one."""
        if not keys.sender.agent:
            known = self._recall(keys, request.system_key, at_ms)
            return known[1] if known and re.match(OWN_SUMMARY, first_words(keys)) else ""
        pattern = keys.sender.sessions.own_summary
        if not (pattern and re.search(pattern, first_words(keys))):
            return ""
        known = self._recall(keys, _SUMMARY, at_ms)
        return known[1] if known else await self._of_agent(request, keys, at_ms)

    async def _of_agent(self, request: Request, keys: HistoryKeys, at_ms: int) -> str:
        caller, agent, project = keys.caller, keys.sender.name, keys.project
        stored = await self._gateway.read(
            lambda store: store.latest_of_agent(caller, keys.audience, agent, project)
        )
        last_ms, conversation = max(filter(None, (stored, self._recall(keys, project))), default=(0, ""))
        return conversation if at_ms - last_ms < _ACTIVE_MS else ""

    def _recall(self, keys: HistoryKeys, hint: object, at_ms: int = 0) -> tuple[int, str] | None:
        known = self._latest.get((_sent_by(keys), keys.sender.name, hint))
        return known if known and at_ms - known[0] < _ACTIVE_MS else None


def _sent_by(keys: HistoryKeys) -> tuple[str, str]:
    return keys.caller, keys.audience


def _quoted(words: str) -> tuple[str]:
    return (words.strip().partition("\n")[0][:_QUOTE_CHARS],)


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
