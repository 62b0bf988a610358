"""Find a call's sizes, and correct them by what the provider answers."""

import asyncio

from msgspec.structs import replace

from proxy.call import Call, Sizes
from proxy.conversations import Warnings
from proxy.settings import Threshold
from proxy.sizing.calibration import MOST_RATIO, Calibration, looks_truncated
from proxy.sizing.counter import TokenCounter
from proxy.sizing.margins import lowest_limit_tokens
from proxy.store.records import CallRecord
from proxy.upstream.windows import Window, Windows
from proxy.wire.errors import Overflow

_WORST_ROUGH_ERROR = 2.5  # base64 and hex have this many times the tokens that their length suggests
_SMALL_BYTES = 3000  # fits every window, so there is nothing to wait for
_TELLING_TOKENS = 500
_TRUNCATED = "the server read far fewer tokens than it was sent; set context_window to its real limit"


class Sizer:
    """Gives a call its `Sizes`, from the windows and the calibration that this process has learned."""

    def __init__(self, counter: TokenCounter, windows: Windows, warnings: Warnings) -> None:
        self._counter, self._windows, self._warnings = counter, windows, warnings
        self._calibration = Calibration()

    async def measure(self, call: Call) -> Call:
        """The call with its sizes. One that is far from every limit is counted while the provider works."""
        request, model_settings = call.request, call.model_settings
        probe = self._windows.discover(call.target, call.labels.request_model, model_settings)
        if probe and len(request.body) > _SMALL_BYTES:
            await asyncio.shield(probe)
        sizes, uncounted = self._sizes(call, self._calibration.ratio(call.labels)), request.uncounted
        most = request.tokens + (_WORST_ROUGH_ERROR - 1) * sum([entry.tokens for entry in uncounted])
        limit = lowest_limit_tokens(model_settings.threshold or Threshold(), sizes.window_tokens)
        if sizes.scaled(int(most)) > limit:
            sizes = replace(sizes, near_limit=True)
        if sizes.near_limit or _is_capped(call):
            await self._counter.count(request)
        else:
            await self._counter.count_in_background(request, uncounted)
        return replace(call, sizes=sizes)

    async def estimate(self, call: Call) -> Call:
        """The call with the sizes that are known already. Only a budget makes it wait, for its count."""
        if _is_capped(call):
            await self._counter.count(call.request)
        return replace(call, sizes=self._sizes(call, self._calibration.ratio(call.labels)))

    def after_overflow(self, call: Call, sent_tokens: int, overflow: Overflow) -> Call | None:
        """The call with the sizes that an overflow implies. None if a shorter prompt is no cure."""
        if overflow.counts_reply and 0 < (overflow.limit_tokens or 0) <= call.request.reply_limit:
            return None
        ratio = call.sizes.ratio
        if overflow.sent_tokens:
            ratio = min(MOST_RATIO, max(ratio, overflow.sent_tokens / sent_tokens))
            self._calibration.observe(call.labels, sent_tokens, overflow.sent_tokens)
        again = call.sizes.overflow_window is not None
        sizes = self._sizes(call, ratio, Window.after(overflow, round(sent_tokens * ratio), again=again))
        assert sizes.window_tokens is not None
        if sizes.scaled(sent_tokens) <= sizes.window_tokens:  # it did not fit, whatever Pleat had counted
            sizes = replace(sizes, ratio=1.1 * sizes.window_tokens / sent_tokens)
        return replace(call, sizes=sizes) if sizes.ratio <= MOST_RATIO else None

    def remember_window(self, call: Call) -> None:
        """Let later calls use the window that an overflow on this one implied."""
        if window := call.sizes.overflow_window:
            self._windows.learn(call.target, call.labels.request_model, call.labels.caller, window)

    def calibrate(self, call: Call, counted_tokens: int, row: CallRecord) -> None:
        """Compare Pleat's count of what was sent with the usage that the provider reported."""
        request, reported = call.request, row.input_tokens
        # A server-side tool makes the provider read the prompt several times over.
        if reported < _TELLING_TOKENS or row.web_searches or request.wire.why_left_alone(request):
            return
        typical = not request.history.has_media()
        self._calibration.observe(call.labels, counted_tokens, reported, typical=typical)
        if looks_truncated(counted_tokens, reported):
            self._warnings.once(row.conversation, _TRUNCATED)

    def _sizes(self, call: Call, ratio: float, overflow_window: Window | None = None) -> Sizes:
        labels, reply_limit = call.labels, call.request.reply_limit
        window = self._windows.find(
            call.target, labels.request_model, call.model_settings, labels.caller, reply_limit
        )
        if overflow_window and (
            not window
            or window.unverified
            or overflow_window.usable(reply_limit) < window.usable(reply_limit)
        ):
            window = overflow_window
        # What an image costs is a guess too.
        sure = window and not window.unverified and not call.request.history.has_media()
        return Sizes(
            ratio,
            window.usable(reply_limit) if window else None,
            call.sizes.near_limit,
            bool(overflow_window or sure),
            overflow_window,
        )


def _is_capped(call: Call) -> bool:
    """Whether a budget may refuse it. A reservation on a rough size would let parallel calls past a cap."""
    budgets = call.settings.budgets
    return bool(budgets) and any(budget.action == "refuse" for budget in budgets.values())
