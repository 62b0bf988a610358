"""Limits on the size of one request: those that providers document, and those learned from refusals."""

from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import urlsplit

from proxy.wire.errors import LimitKind, Overflow

_USUAL_REPLY_TOKENS = 8192
_FIRST_GUESS_SHARE, _LATER_GUESS_SHARE = 0.9, 0.5
_CLOSE_SHARE = 0.75  # of a refused size; a size above this that has passed is the best guess at the limit
_DOCUMENTED = {
    "api.anthropic.com": {LimitKind.BYTES: 32_000_000, LimitKind.IMAGES: 600},
    "api.openai.com": {LimitKind.BYTES: 512_000_000, LimitKind.IMAGES: 1500},
}


class PromptSize(NamedTuple):
    """A request's size in each unit that providers limit."""

    tokens: int = 0
    """By the provider's count."""
    bytes: int = 0
    images: int = 0

    def of(self, kind: LimitKind) -> int:
        return {LimitKind.BYTES: self.bytes, LimitKind.IMAGES: self.images}.get(kind, self.tokens)


@dataclass(frozen=True, slots=True)
class Limit:
    """The most that one request may hold of something, and where that is known from."""

    amount: int
    source: str
    counts_reply: bool = False
    """The prompt and the request's reply limit together must fit."""
    shares_reply: bool = False
    """The reply gets whatever the prompt leaves."""
    unverified: bool = False
    """No provider has said it to this caller, so nothing is clipped for it."""
    kind: LimitKind = LimitKind.WINDOW
    is_guess: bool = False
    """All that is known is that a larger request was refused."""
    refused: int = 0
    """The size of that request, where the refusal did not even say that it was too large."""

    def usable(self, reply_limit: int) -> int:
        """What the prompt may take of it."""
        if not (self.counts_reply or self.shares_reply):
            return self.amount
        if self.counts_reply and 0 < reply_limit < self.amount:
            return self.amount - reply_limit
        return self.amount - min(reply_limit or _USUAL_REPLY_TOKENS, self.amount // 4)


def implied_limit(
    overflow: Overflow, sent: PromptSize, passed: PromptSize, reply_limit: int, *, again: bool = False
) -> Limit:
    """What an overflow says of a limit. `again`: a smaller form of the same call was refused too."""
    kind, limit, source = overflow.kind, overflow.limit, "an overflow error"
    if kind is LimitKind.RATE and limit and overflow.sent:
        return _rate_cap(limit, overflow.sent, sent.tokens, reply_limit)
    # Pleat's count of tokens can be corrected. Its count of images cannot: it sees no PDF's pages.
    if limit and (kind is LimitKind.WINDOW or limit < sent.of(kind)):
        return Limit(limit, source, overflow.counts_reply, overflow.shares_reply, kind=kind)
    amount = guess(sent.of(kind), passed.of(kind), again=again)
    return Limit(amount, f"{source} without a limit", kind=kind, is_guess=amount != passed.of(kind))


def guess(refused: int, passed: int, *, again: bool = False) -> int:
    """A limit, from one size that was refused and the largest that has passed."""
    if not again and _CLOSE_SHARE * refused <= passed < refused:
        return passed
    return max(1, int(refused * (_LATER_GUESS_SHARE if again else _FIRST_GUESS_SHARE)))


def _rate_cap(cap: int, requested: int, sent_tokens: int, reply_limit: int) -> Limit:
    """A rate limiter has an estimate of its own for a prompt, and may add the reply limit to it."""
    counts_reply = 0 < reply_limit < min(cap, 2 * (requested - sent_tokens))
    reply = reply_limit if counts_reply else 0
    amount = reply + (cap - reply) * min(1, sent_tokens / (requested - reply))
    return Limit(max(1, int(amount)), "a rate cap", counts_reply, kind=LimitKind.RATE)


def documented_limit(base_url: str, kind: LimitKind) -> Limit | None:
    """A provider's own figure. Only its own host is held to it, not every server that speaks its API."""
    amount = _DOCUMENTED.get(urlsplit(base_url).hostname or "", {}).get(kind)
    return Limit(amount, "the provider's documentation", unverified=True, kind=kind) if amount else None
