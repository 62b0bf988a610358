"""Make out what a provider's error says, in whichever of their many shapes it comes."""

import re
from dataclasses import dataclass

from proxy import jsonio
from proxy.jsonio import as_count, as_object

_READ_CHARS = 8000
_NUMBER = r"(\d[\d,]{0,11})"
_OVERFLOW = re.compile(
    r"context_length_exceeded|exceed_context_size|maximum context length|exceeds the context window"
    r"|prompt is too long|too long for requested model|input token count.{0,40}exceeds"
    r"|prompt contains [\d,]+ tokens|reduce the length of the messages|maximum prompt length"
    r"|exceeded model token limit|exceeds the available context size|than the context length"
    r"|loaded with context length|configured limit of [\d,]+ tokens|exceed context limit"
    r"|maximum model length"
)
_NOT_OVERFLOW = re.compile(
    r"rate.?limit|tokens per (?:min|day)|request_too_large|maximum allowed number of output tokens"
    r"|max_(?:completion_)?tokens is too large"
)
_LIMIT = re.compile(
    r"(?:configured limit of|maximum (?:context|prompt) length is|tokens >|allowed \(|model with"
    r"|token limit:|context length of(?: only)?|context size \(|model length of|\+ \d+ >) ?" + _NUMBER
)
# The most specific wording comes first. vLLM's "at least" is left out: it is only a lower bound.
_SENT = [
    re.compile(pattern.replace("#", _NUMBER))
    for pattern in (
        r"\(# in (?:the|your) (?:messages|prompt)",
        r"(?:resulted in|too long:|token count \(|contains|request \(|request has) ?#",
    )
]
_COUNTS_REPLY = re.compile(r"requested(?! model)|output tokens|completion|max_tokens")
_QUOTA = re.compile(
    r"insufficient_quota|credit.balance|spend.limit|usage.limit|insufficient (?:balance|credits)"
)
_ABOUT_HISTORY = re.compile(
    r"messages[.\[]|input\[|\broles?\b|signature|without its required|reasoning_content|must be passed back"
    r"|cache_control|tool.?(?:call|use|result|output)|system message|user query|function call turn"
)


@dataclass(frozen=True)
class Overflow:
    """A provider's report that a prompt is too large for the model's window."""

    limit_tokens: int | None = None
    sent_tokens: int | None = None
    counts_reply: bool = False
    """The prompt and the request's reply limit together must fit the limit."""
    shares_reply: bool = False
    """The reply gets whatever the prompt leaves of the limit."""


@dataclass(frozen=True)
class ProviderError:
    """What kind of error a provider sent. Its text can quote messages and keys, so it is not kept."""

    overflow: Overflow | None = None
    quota: bool = False
    rate_limit: bool = False
    refuses_usage_option: bool = False
    unbound_thinking: bool = False
    """Signed thinking no longer matches the history before it."""
    about_history: bool = False
    """It objects to the messages, rather than to a parameter."""


def read_error(body: object) -> ProviderError:
    """Classify an error, given as a reply's bytes or as the payload of a stream event."""
    if isinstance(body, bytes):
        try:
            body = jsonio.loads(body)
        except ValueError:
            body = body[:_READ_CHARS].decode(errors="replace")
    body = body[0] if isinstance(body, list) and body else body
    outer = as_object(as_object(body).get("response")) or as_object(body)
    error = outer.get("error") or outer or body
    try:
        text = (error if isinstance(error, str) else repr(error))[:_READ_CHARS].lower()
    except RecursionError:
        return ProviderError()
    return ProviderError(
        overflow=_overflow(text, as_object(error)),
        quota=bool(_QUOTA.search(text)),
        rate_limit=bool(re.search(r"rate.?limit|too many tokens", text)),
        refuses_usage_option="stream_options" in text or "include_usage" in text,
        unbound_thinking="bound to a different conversation" in text,
        about_history=bool(_ABOUT_HISTORY.search(text)),
    )


def _overflow(text: str, error: jsonio.JsonObject) -> Overflow | None:
    if not _OVERFLOW.search(text) or _NOT_OVERFLOW.search(text):
        return None
    if window := as_count(error.get("n_ctx")):
        return Overflow(window, as_count(error.get("n_prompt_tokens")) or None, shares_reply=True)
    sent = next(filter(None, (pattern.search(text) for pattern in _SENT)), None)
    counts_reply = bool(_COUNTS_REPLY.search(text))
    return Overflow(_number(_LIMIT.search(text)), _number(sent), counts_reply, "loaded with" in text)


def _number(found: re.Match[str] | None) -> int | None:
    return as_count(int(found[1].replace(",", ""))) or None if found else None
