"""Events: each is stored once, logged once, and posted to the webhook."""

import asyncio
import hashlib
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

import structlog
from msgspec.structs import asdict

from proxy.bounded import Cache, Memory
from proxy.ledger.money import plain_number, usd
from proxy.ledger.rows import Labels
from proxy.ledger.webhook import event_text, post
from proxy.ledger.write_queue import WriteQueue
from proxy.settings import Settings
from proxy.settings.values import EventKind
from proxy.store import Scope, Store
from proxy.store.records import SUBJECTS, EventRecord, Record
from proxy.upstream.client import UpstreamClient
from proxy.upstream.failures import BACKOFF_SECONDS

_WAITING_EVENTS = 2000
_POSTERS = 4
_CALM = ("compaction_done", "context_level")
log = structlog.get_logger()


class Events:
    """Raises events, and announces those that this process was the first to store."""

    def __init__(self, queue: WriteQueue, client: UpstreamClient, settings: Settings, memory: Memory) -> None:
        self._queue, self._client = queue, client
        self.settings = settings
        """They say where events go from now on. One that is already waiting keeps its address."""
        self._raised: Cache[object, bool] = Cache(memory)
        """The events and warnings that this process need not repeat."""
        self._to_post: asyncio.Queue[tuple[str, EventRecord]] = asyncio.Queue(_WAITING_EVENTS)

    def raise_once(self, kind: EventKind, identity: object, labels: Labels, **detail: object) -> bool:
        """Raise an event, unless this process has one of that kind and `identity`. Returns whether it did."""
        event_id = hashlib.sha256(repr((kind, identity)).encode()).hexdigest()[:32]
        if self._raised.get(event_id):
            return False
        self._raised.put(event_id, True)
        scope = {per: getattr(labels, per) for per in SUBJECTS}
        self._queue.append(EventRecord(id=event_id, at_ms=labels.at_ms, kind=kind, detail=detail, **scope))
        return True

    def warn_once(self, warning: str, **subject: str) -> None:
        """Log a warning that would otherwise repeat on every call."""
        if not self._raised.get(key := (warning, *subject.values())):
            self._raised.put(key, True)
            log.warning(warning, **subject)

    def announce(self, stored: Sequence[Record]) -> None:
        for event in stored:
            if not isinstance(event, EventRecord):
                continue
            calm = event.kind in _CALM and event.detail.get("level") != "critical"
            # `pleat forget` cannot reach a log.
            detail = event.detail | ({"subject": ""} if event.detail.get("per") == "end_user" else {})
            (log.info if calm else log.warning)(event.kind, conversation=event.conversation, detail=detail)
            url, kinds = self.settings.webhook_url, self.settings.webhook_events
            if not url or (kinds and event.kind not in kinds):
                continue
            if self._to_post.full():
                log.warning("the webhook is too far behind; an event is not posted", event_id=event.id)
            else:
                self._to_post.put_nowait((url, event))

    async def keep_posting(self) -> None:
        await asyncio.gather(*(self._post_each() for _ in range(_POSTERS)))

    async def finish_posting(self, seconds: float) -> None:
        await asyncio.wait([waiting := asyncio.create_task(self._to_post.join())], timeout=seconds)
        waiting.cancel()

    async def _post_each(self) -> None:
        while True:
            url, event = await self._to_post.get()
            for pause in (0, *BACKOFF_SECONDS):
                await asyncio.sleep(pause)
                status = await post(self._client, url, asdict(event), event_text(event))
                if 0 < status < 500 and status not in (408, 429):
                    break
            if not 200 <= status < 300:
                log.warning(
                    "the webhook did not take an event; check webhook_url", event_id=event.id, status=status
                )
            self._to_post.task_done()


class _Excess(NamedTuple):
    spent_usd: Decimal
    costliest: Labels


async def raise_if_spending_fast(store: Store, events: Events, settings: Settings, now_ms: int) -> None:
    """Raise `spend_rate` if all replicas together have spent too much lately. Raises StoreUnavailable."""
    limit_usd, window_ms = settings.spend_rate_usd, round(settings.spend_rate_seconds * 1000)
    if limit_usd is None:
        return
    window = Scope(max(0, now_ms - window_ms))
    if excess := await asyncio.to_thread(_untold_excess, store, window, limit_usd, now_ms):
        events.raise_once(
            "spend_rate",
            now_ms // window_ms,  # replicas that notice together raise the same event
            excess.costliest,
            spent_usd=plain_number(excess.spent_usd),
            limit_usd=plain_number(limit_usd),
            seconds=settings.spend_rate_seconds,
        )


def _untold_excess(store: Store, window: Scope, limit_usd: Decimal, now_ms: int) -> _Excess | None:
    """The window's spend, as budgets count it, if that reaches the limit and no event in it has said so."""
    with store.read() as reader:
        sums = reader.totals(window)
        spent_usd = usd(sums.cost_nanos + sums.stand_in_nanos)
        if not spent_usd or spent_usd < limit_usd or reader.has_event("spend_rate", window.since_ms):
            return None
        name = next((name for name, _ in reader.costliest("conversation", window, 1)), "")
        found = reader.conversation(name)
    tag, caller = (found.tag, found.caller) if found else ("", "")
    return _Excess(spent_usd, Labels(id="", at_ms=now_ms, conversation=name, tag=tag, caller=caller))
