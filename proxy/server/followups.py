"""What follows a call without holding it up: its transcript, its context level, and a handoff brief."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import structlog

from proxy.compaction.call import Call, Plan
from proxy.faults import contained
from proxy.handoff import handoff_from_turns
from proxy.history.entry import encoded
from proxy.jsonio import JsonObject
from proxy.settings import Settings
from proxy.spend.accounting import Accounting
from proxy.textfile import write_privately
from proxy.transcripts import Transcriber, Transcripts

_WAITING_BYTES = 2**28
log = structlog.get_logger()


class FollowUps:
    def __init__(self, settings: Settings, books: Accounting) -> None:
        self._settings, self._books = settings, books
        self._transcripts = Transcripts(settings.data_dir)
        self._transcriber = Transcriber(self._transcripts)
        self._thread = ThreadPoolExecutor(1, "pleat-files")
        self._waiting_bytes = 0

    def follow(self, call: Call, plan: Plan, reply_items: list[JsonObject]) -> None:
        if self._settings.transcripts:
            made = plan.compaction
            self._later(
                call,
                "the transcript",
                lambda: self._transcriber.append(
                    call.request, call.row, reply_items, made, call.target.upstream.base_url
                ),
            )
        if self._entered_level(call) == "critical" and self._settings.handoff_on_critical:
            self._later(call, "the handoff brief", lambda: self._write_handoff(call, plan))

    async def close(self) -> None:
        await asyncio.to_thread(self._thread.shutdown)

    def _entered_level(self, call: Call) -> str | None:
        """Levels go by the client's own history, which is what would be sent without Pleat."""
        row, settings = call.row, self._settings
        share = row.tokens_original / row.window_tokens if row.window_tokens else 0
        level = "warning" if share >= settings.context_warning_at else "normal"
        level = "critical" if share >= settings.context_critical_at else level
        if level == call.session.context_level:
            return None
        call.session.context_level = level
        sizes = {"tokens": row.tokens_original, "window_tokens": row.window_tokens}
        is_new = self._books.events.raise_once(
            "context_level", (row.conversation, level), row, level=level, **sizes
        )
        return level if is_new else None

    def _write_handoff(self, call: Call, plan: Plan) -> None:
        conversation, checkpoint = call.row.conversation, plan.view.checkpoint
        brief = handoff_from_turns(
            conversation, call.request.history.turns(), checkpoint.record if checkpoint else None
        )
        write_privately(path := self._transcripts.handoff_path(conversation), encoded(brief))
        log.info("a handoff brief was written", conversation=conversation, file=str(path))

    def _later(self, call: Call, what: str, work: Callable[[], None]) -> None:
        size_bytes = len(call.request.body)
        if self._waiting_bytes + size_bytes > _WAITING_BYTES:
            # The next call brings the same messages again.
            log.warning(
                f"{what} is skipped for one call, since the disk is behind",
                conversation=call.row.conversation,
            )
            return

        def run() -> None:
            with contained(what):
                work()

        def done(_: object) -> None:
            self._waiting_bytes -= size_bytes

        self._waiting_bytes += size_bytes
        asyncio.get_running_loop().run_in_executor(self._thread, run).add_done_callback(done)
