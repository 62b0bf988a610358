"""Each caller's latest sessions, for the calls that carry nothing else to tie them to one."""

import re

from proxy.agents.general import OWN_SUMMARY
from proxy.bounded import Cache, Memory
from proxy.conversations.description import first_words, project_of
from proxy.conversations.trail import HistoryKeys
from proxy.store.gateway import StoreGateway
from proxy.wire.request import Request

_ACTIVE_MS = 60 * 60 * 1000
_QUOTE_CHARS = 200
_SUMMARY = "side summary"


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
        caller, agent, project = keys.caller, keys.sender.name, project_of(request, keys)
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
