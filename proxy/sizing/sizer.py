"""Find out how large a call is, and how large it may be, without holding up other calls."""

import asyncio
import math
from concurrent.futures import ThreadPoolExecutor

import structlog

from proxy.bounded import BoundedCache
from proxy.compaction.call import Call, Plan
from proxy.compaction.policy.rules import AUTO_SHARE
from proxy.faults import contained
from proxy.history.counting import Tokenizer
from proxy.history.entry import Entry
from proxy.history.message import Role
from proxy.settings import Settings, Threshold
from proxy.sizing.calibration import MOST_RATIO, Calibration, looks_truncated
from proxy.spend.savings import Comparison, enter_comparison
from proxy.upstream.windows import Window, Windows
from proxy.wire.errors import Overflow
from proxy.wire.reply import Usage

HEAD_START_SECONDS = 0.01
"""Background work shares the interpreter with the call that caused it, so that call gets out first."""
_INLINE_CHARS = 12_000  # under a millisecond, which is less than a thread would cost
_BACKLOG_CHARS = 2**24
_WORST_ROUGH_ERROR = 2.5  # base64 and hex have this many times the tokens that their length suggests
_SMALL_TOKENS = 1000  # fits every window, so there is nothing to wait for
log = structlog.get_logger()


class Sizer:
    def __init__(self, settings: Settings, tokenizer: Tokenizer, windows: Windows) -> None:
        self.calibration = Calibration()
        self._settings, self._tokenizer, self._windows = settings, tokenizer, windows
        self._later = ThreadPoolExecutor(1, "pleat-count")
        self._backlog_chars = 0
        # A reservation made on a rough size would let parallel calls past a cap.
        self._capped = any(budget.action == "refuse" for budget in settings.budgets.values())
        self._warned: BoundedCache[tuple[str, str], bool] = BoundedCache(2**22)
        self._counting: set[asyncio.Task[None]] = set()

    async def measure(self, call: Call) -> None:
        request, row = call.request, call.row
        call.ratio = self.calibration.ratio(row.upstream, row.request_model, row.conversation)
        probe = self._windows.discover(call.target, row.request_model, call.own)
        if probe and len(request.body) > 3 * _SMALL_TOKENS:
            await asyncio.shield(probe)
        self.find_window(call)
        if call.session.last_call_ms is not None:
            stated = request.wire.cache_lifetime_seconds(request, writes_billed=call.session.writes_billed)
            lifetime = stated or self._settings.cache_lifetime_seconds
            call.cache_warm = row.at_ms - call.session.last_call_ms < 1000 * lifetime
        await self._count(call)

    def find_window(self, call: Call) -> None:
        row, reply_limit = call.row, call.request.reply_limit
        window = self._windows.find(call.target, row.request_model, call.own, row.caller, reply_limit)
        if call.lesson and (
            not window or window.unverified or call.lesson.usable(reply_limit) < window.usable(reply_limit)
        ):
            window = call.lesson
        call.window_tokens = window.usable(reply_limit) if window else None
        sure = (
            window and not window.unverified and not call.request.history.has_media()
        )  # its cost is a guess
        call.may_clip = bool(call.lesson or sure)

    def heed(self, call: Call, plan: Plan, overflow: Overflow) -> bool:
        """Take an overflow into this call's window and counts. False if a shorter prompt is no cure."""
        row, sent, limit = call.row, plan.view.tokens(), overflow.limit_tokens or 0
        if overflow.counts_reply and 0 < limit <= call.request.reply_limit:
            return False
        if overflow.sent_tokens:
            call.ratio = min(MOST_RATIO, max(call.ratio, overflow.sent_tokens / sent))
            self.calibration.observe(
                row.upstream, row.request_model, row.conversation, sent, overflow.sent_tokens
            )
        call.lesson = Window.after(overflow, call.scaled(sent), again=call.lesson is not None)
        self.find_window(call)
        assert call.window_tokens is not None
        if call.scaled(sent) <= call.window_tokens:  # it did not fit, whatever Pleat had counted
            if (ratio := 1.1 * call.window_tokens / sent) > MOST_RATIO:
                return False
            call.ratio = ratio
        return True

    def keep_lesson(self, call: Call) -> None:
        if call.lesson:
            self._windows.learn(call.target, call.row.request_model, call.row.caller, call.lesson)

    def warn_once(self, call: Call, warning: str) -> None:
        if warning and not self._warned.get(key := (call.row.conversation, warning)):
            self._warned.put(key, True)
            log.warning(warning, conversation=call.row.conversation)

    async def count_for_budgets(self, call: Call) -> None:
        """For a call that is reserved before it is measured."""
        if self._capped:
            await self._count_now(call)

    async def _count(self, call: Call) -> None:
        """A call that is clearly far from every limit is counted later, while the provider works."""
        request, entries = call.request, call.request.uncounted
        chars = sum([len(entry.uncounted or "") for entry in entries])
        most = request.tokens + (_WORST_ROUGH_ERROR - 1) * sum([entry.tokens for entry in entries])
        near = call.near_limit = call.scaled(int(most)) > _lowest_limit(call)
        long = chars > _INLINE_CHARS
        if near or self._capped or (long and self._backlog_chars > _BACKLOG_CHARS):
            await self._count_now(call)
        elif long:
            self._backlog_chars += chars
            task = asyncio.create_task(self._count_later(entries, chars))
            self._counting.add(task)
            task.add_done_callback(self._counting.discard)

    async def _count_now(self, call: Call) -> None:
        request = call.request
        if sum([len(entry.uncounted or "") for entry in request.uncounted]) <= _INLINE_CHARS:
            request.count(self._tokenizer)
        else:
            await asyncio.to_thread(request.count, self._tokenizer)

    async def _count_later(self, entries: list[Entry], chars: int) -> None:
        await asyncio.sleep(HEAD_START_SECONDS)
        with contained("counting"):
            await asyncio.get_running_loop().run_in_executor(self._later, self._tokenizer.settle, entries)
        self._backlog_chars -= chars

    def enter_sizes(self, call: Call, plan: Plan) -> None:
        request, row, waiting = call.request, call.row, call.request.uncounted
        if sum([len(entry.uncounted or "") for entry in waiting]) <= _INLINE_CHARS:
            self._tokenizer.settle(waiting)
            waiting = []
        request.history.add_up()
        call.counted = not waiting
        system = results = 0
        for entry in request.history.entries:
            if entry.is_tool_output:
                results += entry.tokens
            elif entry.role is Role.SYSTEM:
                system += entry.tokens
        row.tokens_original = call.scaled(request.tokens)
        compacted = plan.view.checkpoint and not row.shadow
        row.tokens_forwarded = call.scaled(plan.view.tokens()) if compacted else row.tokens_original
        row.window_tokens = call.window_tokens or 0
        row.system_tokens = call.scaled(system + (request.system.tokens if request.system else 0))
        row.tool_schema_tokens = call.scaled(request.tools.tokens if request.tools else 0)
        row.result_tokens = call.scaled(results)
        row.dialogue_tokens = max(
            0, row.tokens_original - row.system_tokens - row.tool_schema_tokens - row.result_tokens
        )
        row.checkpoint_id = plan.view.checkpoint.record.id if plan.view.checkpoint else ""
        row.compaction = plan.note

    def likely_usage(self, call: Call, plan: Plan) -> Usage:
        """For a call whose provider never said. Without the cache it could be booked ten times too high."""
        history, total = call.request.history, call.row.tokens_forwarded
        cached = call.cache_warm and not call.session.uncached_calls and not plan.switched
        read = (
            max(0, total - call.scaled(history.tokens(history.newest_start)))
            if cached and total > 2 * _SMALL_TOKENS
            else 0
        )
        return Usage(total - read, read)

    def learn_from_usage(self, call: Call, plan: Plan) -> None:
        """Correct the counts, and note in the row what the call that was not made would have used."""
        request, row, session, checkpoint = call.request, call.row, call.session, plan.view.checkpoint
        if checkpoint:
            sizes = Comparison(
                request.tokens,
                plan.view.tokens(),
                request.fixed_tokens,
                request.history.tokens(request.history.newest_start),
                plan.switched,
                cache_warm=call.cache_warm is not False and session.provider_caches,
                summary_tokens=checkpoint.layout.unseen_tokens if plan.switched else 0,
            )
            enter_comparison(row, sizes)
        if row.usage_source != "reported":
            return
        session.last_call_ms = row.at_ms
        session.writes_billed |= row.cache_write_tokens > 0
        reported = row.input_tokens
        if reported > 2 * _SMALL_TOKENS:
            session.uncached_calls = 0 if reported > row.uncached_tokens else session.uncached_calls + 1
        # A server-side tool makes the provider read the prompt several times over.
        if reported < _SMALL_TOKENS // 2 or row.web_searches or request.wire.why_left_alone(request):
            return
        if not call.counted:
            return
        counted = request.tokens if row.shadow else plan.view.tokens()
        self.calibration.observe(
            row.upstream,
            row.request_model,
            row.conversation,
            counted,
            reported,
            typical=not request.history.has_media(),
        )
        if looks_truncated(counted, reported):
            self.warn_once(
                call,
                "the server read far fewer tokens than it was sent; set context_window to its real limit",
            )

    def close(self) -> None:
        for task in self._counting:
            task.cancel()
        self._later.shutdown(wait=False, cancel_futures=True)


def _lowest_limit(call: Call) -> float:
    """No hard limit on this call lies below this."""
    threshold, window = call.own.threshold or Threshold(), call.window_tokens or math.inf
    return min(threshold.tokens or math.inf, window * min(threshold.share or 1, AUTO_SHARE))
