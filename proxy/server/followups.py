"""What follows a call without holding it up: its transcript, its events, and a handoff brief."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import structlog

from proxy.bounded import Memory
from proxy.call import Call
from proxy.compactor import Plan
from proxy.faults import contained
from proxy.handoff import handoff_from_turns
from proxy.hashing import encoded
from proxy.server.loop_watch import LoopWatch
from proxy.spend.events import Events
from proxy.store.gateway import StoreGateway
from proxy.store.records import CallRecord
from proxy.textfile import write_privately
from proxy.transcripts import Transcriber, Transcripts
from proxy.wire.reply import Reply

_WAITING_BYTES = 2**28
log = structlog.get_logger()


class FollowUps:
    """Raises a conversation's context events, and writes its files in a thread."""

    def __init__(self, data_dir: Path, events: Events, gateway: StoreGateway, memory: Memory) -> None:
        self._gateway = gateway
        self._events, self.loops = events, LoopWatch(events)
        self._transcripts = Transcripts(data_dir)
        self._transcriber = Transcriber(self._transcripts, memory)
        self._thread = ThreadPoolExecutor(1, "pleat-files")
        self._waiting_bytes = 0

    def start(self, plan: Plan, row: CallRecord, reply: Reply | None) -> None:
        call = plan.call
        if call.settings.transcripts:
            items, url = reply.items if reply else [], call.target.upstream.base_url
            append = partial(
                self._transcriber.append, call.request, row, items, plan.compaction, url, call.target.headers
            )
            self._later(call, row, "the transcript", append)
        if row.outcome == "ok":
            self.loops.consider(call)
        if self._entered_level(call, row) == "critical" and call.settings.handoff_on_critical:
            self._later(call, row, "the handoff brief", lambda: self._write_handoff(plan))

    async def close(self) -> None:
        await self.loops.close()
        await asyncio.to_thread(self._thread.shutdown)

    def _entered_level(self, call: Call, row: CallRecord) -> str | None:
        """The context level that the client's own history has newly reached, which is raised as an event."""
        share = row.tokens_original / row.window_tokens if row.window_tokens else 0
        level = "warning" if share >= call.settings.context_warning_at else "normal"
        level = "critical" if share >= call.settings.context_critical_at else level
        if level == call.thread.context_level:
            return None
        call.thread.context_level = level
        sizes = {"tokens": row.tokens_original, "window_tokens": row.window_tokens}
        identity = (row.conversation, level)
        return (
            level
            if self._events.raise_once("context_level", identity, call.labels, level=level, **sizes)
            else None
        )

    def _write_handoff(self, plan: Plan) -> None:
        conversation, checkpoint = plan.call.labels.conversation, plan.view.checkpoint
        turns = plan.call.request.history.turns()
        brief = handoff_from_turns(conversation, turns, checkpoint.record if checkpoint else None)
        write_privately(path := self._transcripts.handoff_path(conversation), encoded(brief))
        log.info("a handoff brief was written", conversation=conversation, file=str(path))

    def _later(self, call: Call, row: CallRecord, what: str, work: Callable[[], None]) -> None:
        size_bytes = len(call.request.body)
        if self._waiting_bytes + size_bytes > _WAITING_BYTES:
            # The next call brings the same messages again.
            log.warning(
                f"{what} is skipped for one call, since the disk is behind",
                conversation=call.labels.conversation,
            )
            return

        loop = asyncio.get_running_loop()

        def is_forgotten() -> bool:
            asking = self._gateway.read(lambda store: store.is_forgotten(row))
            return bool(asyncio.run_coroutine_threadsafe(asking, loop).result())  # an outage costs no file

        def run() -> None:
            with contained(what):
                if not is_forgotten():
                    work()
                    if is_forgotten():  # `pleat forget` came in between, and may have missed the file
                        self._transcripts.delete(row.conversation)

        def done(_: object) -> None:
            self._waiting_bytes -= size_bytes

        self._waiting_bytes += size_bytes
        loop.run_in_executor(self._thread, run).add_done_callback(done)
