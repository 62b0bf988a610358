"""How large a call is in the provider's tokens and how large it may be, corrected by the answers."""

import asyncio
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from proxy.call import Call
from proxy.compaction import Sizes, View, hard_limit_tokens
from proxy.faults import contained
from proxy.history.entry import Entry, attribute
from proxy.history.tokens import Tokenizer
from proxy.ledger.events import Events
from proxy.upstream.limits import Limit, PromptSize, documented_limit, guess, implied_limit
from proxy.upstream.model_facts import KnownModels
from proxy.wire.errors import LimitKind, Overflow
from proxy.wire.request import Request

HEAD_START_SECONDS = 0.01
"""Background work shares the interpreter with the call that caused it, so that call gets out first."""
_INLINE_CHARS = 12_000  # under a millisecond, which is less than a thread would cost
_BACKLOG_CHARS = 2**24

_WORST_ROUGH_ERROR = 2.5  # base64 and hex have this many times the tokens that their length suggests
_SMALL_BYTES = 3000  # fits every window, so there is nothing to wait for
_TELLING_TOKENS = 1000  # in a shorter prompt, a template's fixed text would pass for a way of counting
# Far fewer tokens than were sent means that the server dropped some, not that it counts differently.
_LEAST_RATIO, _MOST_TYPICAL_RATIO = 0.6, 1.6
_MOST_RATIO = 16.0  # the worst tokenizer takes a token for each byte
_OVER_SHARE = 1.1  # of the window: the size that is assumed of a prompt that overflowed it
_LEAST_TRIED_SHARE = 0.25  # of a prompt that was refused for no known reason
_TRUNCATED = "the server read far fewer tokens than it was sent; set context_window to its real limit"
_WARNING_SHARE = 0.6  # of max_body_bytes
_NEAR_BODY_LIMIT = (
    "the client's requests are nearing max_body_bytes, beyond which Pleat refuses them; "
    "compact the history in the client (/compact) while it still fits, or raise that setting"
)


class TokenCounter:
    """Replaces rough sizes with counted ones. A count is cached with its message, so it is made once."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._thread = ThreadPoolExecutor(1, "pleat-count")
        self._backlog_chars = 0
        self._tasks: set[asyncio.Task[None]] = set()

    async def count(self, request: Request) -> None:
        """Count now: a long text in a thread."""
        if not self.count_if_short(request):
            await asyncio.to_thread(request.count, self._tokenizer)

    def count_if_short(self, request: Request) -> bool:
        """Count now if that is quick. Returns whether the whole request is counted."""
        entries = request.uncounted
        short = _chars(entries) <= _INLINE_CHARS
        if short:
            self._tokenizer.settle(entries)
        request.history.add_up()
        return short

    async def count_in_background(self, request: Request, entries: list[Entry]) -> None:
        """Have a long text counted while the provider works. With a large backlog, the call waits for it."""
        if (chars := _chars(entries)) <= _INLINE_CHARS:
            return
        if self._backlog_chars > _BACKLOG_CHARS:
            await self.count(request)
            return
        self._backlog_chars += chars
        self._tasks.add(task := asyncio.create_task(self._count_later(entries, chars)))
        task.add_done_callback(self._tasks.discard)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._thread.shutdown(wait=False, cancel_futures=True)

    async def _count_later(self, entries: list[Entry], chars: int) -> None:
        await asyncio.sleep(HEAD_START_SECONDS)
        with contained("counting"):
            await asyncio.get_running_loop().run_in_executor(self._thread, self._tokenizer.settle, entries)
        self._backlog_chars -= chars


def _chars(entries: Iterable[Entry]) -> int:
    return sum([len(entry.uncounted or "") for entry in entries])


class Sizer:
    """Gives a call its `Sizes`, from what is known of its model and its thread."""

    def __init__(self, counter: TokenCounter, models: KnownModels, events: Events) -> None:
        self._counter, self._models, self._events = counter, models, events

    async def measure(self, call: Call) -> Call:
        """The call with its sizes. One that is far from every limit is counted while the provider works."""
        request, model_settings = call.request, call.model_settings
        if len(request.body) > _WARNING_SHARE * call.settings.max_body_bytes:
            self._events.warn_once(_NEAR_BODY_LIMIT, conversation=call.labels.conversation)
        probe = self._models.discover_window(
            call.facts, call.target, call.labels.request_model, model_settings
        )
        if probe and len(request.body) > _SMALL_BYTES:
            await asyncio.shield(probe)
        sizes, uncounted = self._sizes(call, _token_ratio(call)), request.uncounted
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
        return replace(call, sizes=self._sizes(call, _token_ratio(call)))

    def after_overflow(self, call: Call, view: View, sent: PromptSize, overflow: Overflow) -> Call | None:
        """The call with the sizes that the refusal of `view` implies. None if a shorter prompt is no cure."""
        kind, reply_limit, ratio = overflow.kind, call.request.reply_limit, call.sizes.ratio
        if (overflow.counts_reply or kind is LimitKind.RATE) and 0 < (overflow.limit or 0) <= reply_limit:
            return None
        if kind is LimitKind.WINDOW and overflow.sent:
            ratio, sent = _believe(call, view, overflow.sent), sent._replace(tokens=overflow.sent)
            _keep_ratio(call, view, min(ratio, _MOST_RATIO))
        others = [limit for limit in call.sizes.implied if limit.kind is not kind]
        again, passed = len(others) < len(call.sizes.implied), call.facts.passed
        implied = (*others, implied_limit(overflow, sent, passed, reply_limit, again=again))
        sizes = self._sizes(call, max(_LEAST_RATIO, ratio), implied)
        if kind is LimitKind.WINDOW and sizes.window_tokens and sent.tokens <= sizes.window_tokens:
            # It did not fit, whatever Pleat had counted.
            sizes = replace(sizes, ratio=_believe(call, view, _OVER_SHARE * sizes.window_tokens))
        return replace(call, sizes=sizes) if sizes.ratio <= _MOST_RATIO else None

    def after_unknown_refusal(
        self, call: Call, sent: PromptSize, *, about_bytes: bool = False
    ) -> Call | None:
        """The call with the sizes for one smaller try. None if a prompt as large as this has passed."""
        passed = call.facts.passed
        about_bytes = about_bytes and sent.bytes > passed.bytes  # some servers answer 413 for tokens
        kinds = [LimitKind.BYTES] if about_bytes else _suspects(sent, passed)
        kinds = [kind for kind in kinds if sent.of(kind) > passed.of(kind)]
        if call.sizes.implied or not kinds or (sent.bytes < _SMALL_BYTES and not sent.images):
            return None
        # There is only one try, so it goes by what has passed. What it teaches is less cautious.
        to_try, to_learn = [], []
        for kind in dict.fromkeys([*kinds, LimitKind.BYTES if about_bytes else LimitKind.WINDOW]):
            limit = Limit(
                guess(sent.of(kind), passed.of(kind)),
                "a refusal",
                unverified=True,
                kind=kind,
                refused=sent.of(kind),
            )
            if kind in kinds:
                to_learn.append(limit)
            if sent.of(kind) > passed.of(kind):
                amount = max(1, passed.of(kind), int(_LEAST_TRIED_SHARE * sent.of(kind)))
                to_try.append(Limit(amount, limit.source, kind=kind))
        sizes = self._sizes(call, call.sizes.ratio, tuple(to_try))
        return replace(call, sizes=replace(sizes, implied=tuple(to_learn)))

    def remember_limits(self, call: Call, *, needs_confirming: bool = False) -> None:
        """Let the caller's later calls use the limits that this one's refusals implied."""
        for limit in call.sizes.implied:
            (call.facts.suspect if needs_confirming else call.facts.learn)(limit)

    def calibrate(self, call: Call, view: View, reported_tokens: int) -> None:
        """Believe the provider's count of what was sent."""
        request = call.request
        if (
            reported_tokens < _TELLING_TOKENS // 2
            or request.continues_reply
            or request.wire.why_left_alone(request)
        ):
            return
        ratio = _believe(call, view, reported_tokens)
        # A gateway's own long prompt can pass for a way of counting, so a high ratio takes several calls.
        _keep_ratio(call, view, min(ratio, 2 * max(2, _token_ratio(call))), is_typical=True)
        if view.tokens() >= 2 * _TELLING_TOKENS and ratio < _LEAST_RATIO:
            self._events.warn_once(_TRUNCATED, conversation=call.labels.conversation)

    def _sizes(self, call: Call, ratio: float, implied: tuple[Limit, ...] = ()) -> Sizes:
        model, reply_limit = call.labels.request_model, call.request.reply_limit
        known = self._models.window(call.facts, call.target, model, call.model_settings, reply_limit)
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
            or call.facts.limit(kind)
            or documented_limit(call.target.upstream.base_url, kind)
        )


def _token_ratio(call: Call) -> float:
    """The provider's tokens for each of Pleat's: on this thread's last call, or else for this caller."""
    own = call.thread.token_ratios.get((call.labels.upstream, call.labels.request_model))
    return own or call.facts.token_ratio or 1.0


def _believe(call: Call, view: View, provider_tokens: float) -> float:
    """Put the provider's count of a prompt down to its unseen parts. Returns the ratio for the rest."""
    attribute(round(provider_tokens / _token_ratio(call)) - view.tokens(), view.kept_entries())
    call.request.history.add_up()
    return provider_tokens / view.tokens()


def _keep_ratio(call: Call, view: View, ratio: float, *, is_typical: bool = False) -> None:
    """Let the thread's next calls use a ratio, and other threads too if it is typical of the model."""
    if view.tokens() < _TELLING_TOKENS or ratio < _LEAST_RATIO:
        return
    call.thread.token_ratios[call.labels.upstream, call.labels.request_model] = ratio
    if is_typical and ratio <= _MOST_TYPICAL_RATIO and not call.request.history.has_media():
        usual = call.facts.token_ratio
        call.facts.token_ratio = (3 * usual + ratio) / 4 if usual else ratio


def _suspects(sent: PromptSize, passed: PromptSize) -> list[LimitKind]:
    """The limits that a refusal of unknown wording is put down to."""
    if sent.images > max(1, passed.images):
        return [LimitKind.IMAGES, LimitKind.BYTES]
    return [LimitKind.WINDOW if sent.tokens > passed.tokens else LimitKind.BYTES]


def _is_capped(call: Call) -> bool:
    """Whether a budget may refuse it. A reservation on a rough size would let parallel calls past a cap."""
    budgets = call.settings.budgets
    return bool(budgets) and any(budget.action == "refuse" for budget in budgets.values())
