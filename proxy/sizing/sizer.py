"""Find a call's sizes, and correct them by what the provider answers."""

import asyncio

from msgspec.structs import replace

from proxy.call import Call
from proxy.compaction import Sizes, hard_limit_tokens
from proxy.conversations import Warnings
from proxy.sizing.calibration import MOST_RATIO, Calibration, looks_truncated
from proxy.sizing.counter import TokenCounter
from proxy.upstream.limits import Experience, Limit, PromptSize, documented_limit, guess, implied_limit
from proxy.upstream.windows import Windows
from proxy.wire.overflows import LimitKind, Overflow

_WORST_ROUGH_ERROR = 2.5  # base64 and hex have this many times the tokens that their length suggests
_SMALL_BYTES = 3000  # fits every window, so there is nothing to wait for
_TELLING_TOKENS = 500
_LEAST_TRIED_SHARE = 0.25  # of a prompt that was refused for no known reason
_TRUNCATED = "the server read far fewer tokens than it was sent; set context_window to its real limit"
_WARNING_SHARE = 0.6  # of max_body_bytes
_NEAR_BODY_LIMIT = (
    "the client's requests are nearing max_body_bytes, beyond which Pleat refuses them; "
    "compact the history in the client (/compact) while it still fits, or raise that setting"
)


class Sizer:
    """Gives a call its `Sizes`, from the limits and the calibration that this process has learned."""

    def __init__(self, counter: TokenCounter, windows: Windows, warnings: Warnings) -> None:
        self._counter, self._windows, self._warnings = counter, windows, warnings
        self._calibration = Calibration()

    async def measure(self, call: Call) -> Call:
        """The call with its sizes. One that is far from every limit is counted while the provider works."""
        request, model_settings = call.request, call.model_settings
        if len(request.body) > _WARNING_SHARE * call.settings.max_body_bytes:
            self._warnings.once(call.labels.conversation, _NEAR_BODY_LIMIT)
        probe = self._windows.discover(
            call.target, call.labels.request_model, model_settings, call.labels.caller
        )
        if probe and len(request.body) > _SMALL_BYTES:
            await asyncio.shield(probe)
        sizes, uncounted = self._sizes(call, self._calibration.ratio(call)), request.uncounted
        most = request.tokens + (_WORST_ROUGH_ERROR - 1) * sum([entry.tokens for entry in uncounted])
        limit = hard_limit_tokens(sizes.window_tokens, call.threshold)
        if limit and sizes.scaled(int(most)) > limit:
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
        return replace(call, sizes=self._sizes(call, self._calibration.ratio(call)))

    def after_overflow(
        self, call: Call, counted_tokens: int, sent: PromptSize, overflow: Overflow
    ) -> Call | None:
        """The call with the sizes that an overflow implies. None if a shorter prompt is no cure."""
        kind, reply_limit, ratio = overflow.kind, call.request.reply_limit, call.sizes.ratio
        if (overflow.counts_reply or kind is LimitKind.RATE) and 0 < (overflow.limit or 0) <= reply_limit:
            return None
        if kind is LimitKind.WINDOW and overflow.sent:
            ratio = min(MOST_RATIO, max(ratio, overflow.sent / counted_tokens))
            self._calibration.observe(call, counted_tokens, overflow.sent)
            sent = sent._replace(tokens=round(counted_tokens * ratio))
        others = [limit for limit in call.sizes.implied if limit.kind is not kind]
        again, passed = len(others) < len(call.sizes.implied), self._experience(call).passed
        sizes = self._sizes(
            call, ratio, (*others, implied_limit(overflow, sent, passed, reply_limit, again=again))
        )
        if kind is LimitKind.WINDOW and sizes.window_tokens and sent.tokens <= sizes.window_tokens:
            # It did not fit, whatever Pleat had counted.
            sizes = replace(sizes, ratio=1.1 * sizes.window_tokens / counted_tokens)
        return replace(call, sizes=sizes) if sizes.ratio <= MOST_RATIO else None

    def after_unknown_refusal(self, call: Call, sent: PromptSize, *, about_bytes: bool) -> Call | None:
        """The call with the sizes for one smaller try. None if a prompt as large as this has passed."""
        passed = self._experience(call).passed
        about_bytes = about_bytes and sent.bytes > passed.bytes  # some servers answer 413 for tokens
        kinds = [LimitKind.BYTES] if about_bytes else _suspects(sent, passed)
        kinds = [kind for kind in kinds if sent.of(kind) > passed.of(kind)]
        if call.sizes.implied or not kinds or (sent.bytes < _SMALL_BYTES and not sent.images):
            return None
        # There is only one try, so it goes by what has passed. What it teaches is less cautious.
        to_try, to_learn = [], []
        for kind in dict.fromkeys([*kinds, LimitKind.BYTES if about_bytes else LimitKind.WINDOW]):
            limit = Limit(guess(sent.of(kind), passed.of(kind)), "a refusal", unverified=True, kind=kind)
            if kind in kinds:
                to_learn.append(limit)
            if sent.of(kind) > passed.of(kind):
                amount = max(1, passed.of(kind), int(_LEAST_TRIED_SHARE * sent.of(kind)))
                to_try.append(Limit(amount, limit.source, kind=kind))
        sizes = self._sizes(call, call.sizes.ratio, tuple(to_try))
        return replace(call, sizes=replace(sizes, implied=tuple(to_learn)))

    def note_passed(self, call: Call, sent: PromptSize) -> None:
        """Take in a call that went through: its size is no cause for a refusal."""
        self._experience(call).note_passed(sent)

    def remember_limits(self, call: Call) -> None:
        """Let the caller's later calls use the limits that this one's refusals implied."""
        for limit in call.sizes.implied:
            self._experience(call).learn(limit)

    def calibrate(self, call: Call, counted_tokens: int, reported_tokens: int) -> None:
        """Compare Pleat's count of what was sent with the provider's."""
        request = call.request
        if reported_tokens < _TELLING_TOKENS or request.wire.why_left_alone(request):
            return
        self._calibration.observe(
            call, counted_tokens, reported_tokens, typical=not request.history.has_media()
        )
        if looks_truncated(counted_tokens, reported_tokens):
            self._warnings.once(call.labels.conversation, _TRUNCATED)

    def _experience(self, call: Call) -> Experience:
        return self._windows.experiences.of(call.target, call.labels.request_model, call.labels.caller)

    def _sizes(self, call: Call, ratio: float, implied: tuple[Limit, ...] = ()) -> Sizes:
        labels, reply_limit = call.labels, call.request.reply_limit
        known = self._windows.find(
            call.target, labels.request_model, call.model_settings, labels.caller, reply_limit
        )
        windows = [limit for limit in implied if limit.kind in (LimitKind.WINDOW, LimitKind.RATE)]
        corrected = known and known.unverified and any(limit.kind is LimitKind.WINDOW for limit in implied)
        known = None if corrected else known
        window = min(filter(None, (*windows, known)), key=lambda w: w.usable(reply_limit), default=None)
        # What an image costs is a guess too.
        has_media = call.request.history.has_media()
        sure = window and not window.unverified and not has_media
        return Sizes(
            ratio,
            window.usable(reply_limit) if window else None,
            call.sizes.near_limit,
            bool(windows or sure),
            self._cap(call, LimitKind.BYTES, implied)
            if implied or len(call.request.body) > _SMALL_BYTES
            else None,
            self._cap(call, LimitKind.IMAGES, implied) if has_media else None,
            implied,
            bool(window and window.is_guess),
        )

    def _cap(self, call: Call, kind: LimitKind, implied: tuple[Limit, ...]) -> Limit | None:
        """The limit on bytes or images: by this call's refusals, by earlier ones, or as documented."""
        return (
            next((limit for limit in implied if limit.kind is kind), None)
            or self._experience(call).limit(kind)
            or documented_limit(call.target.upstream.base_url, kind)
        )


def _suspects(sent: PromptSize, passed: PromptSize) -> list[LimitKind]:
    """The limits that a refusal of unknown wording is put down to."""
    if sent.images > max(1, passed.images):
        return [LimitKind.IMAGES, LimitKind.BYTES]
    return [LimitKind.WINDOW if sent.tokens > passed.tokens else LimitKind.BYTES]


def _is_capped(call: Call) -> bool:
    """Whether a budget may refuse it. A reservation on a rough size would let parallel calls past a cap."""
    budgets = call.settings.budgets
    return bool(budgets) and any(budget.action == "refuse" for budget in budgets.values())
