"""Make out what a provider's error says, and read the numbers of an overflow."""

import re
from dataclasses import dataclass, field
from enum import StrEnum

from proxy import jsonio
from proxy.jsonio import JsonObject, as_count, as_object

_READ_CHARS = 8000
_QUOTA = re.compile(
    r"insufficient_quota|credit.balance|spend.limit|usage.limit|insufficient (?:balance|credits)"
)
_ABOUT_HISTORY = re.compile(
    r"messages\.?[\d\[]|input\[|\broles?\b|signature|without its required|reasoning_content"
    r"|must be passed back"
    r"|cache_control|tool.?(?:call|use|result|output)|system message|user query|function call turn"
    r"|function.?response|contents[.\[]"
)
_ABOUT_OTHER = re.compile(
    r"(?:unsupported|unknown|unrecognized) (?:parameter|value|field|request argument|model)|extra inputs"
    r"|max_\w*tokens|temperature|top_[pk]|stream_options|schema|api.?key"
    r"|content.?(?:policy|filter|management)|safety|moderation"
    r"|overloaded|unavailable|timed?.?out|internal.(?:server.)?error|server_error|'api_error"
)
_TAG = re.compile(r"<[^<>]*>")
_HISTORY_PARAMETERS = ("messages", "input", "prompt")


class LimitKind(StrEnum):
    """What a limit counts."""

    WINDOW = "tokens"
    RATE = "tokens a minute"
    """A rate cap. A request that is over it by itself never goes through, however long it waits."""
    BYTES = "bytes"
    IMAGES = "images"


@dataclass(frozen=True, slots=True)
class Overflow:
    """A provider's report that a request is over one of its limits."""

    kind: LimitKind = LimitKind.WINDOW
    limit: int | None = None
    sent: int | None = None
    """The request's size, by the provider's count."""
    counts_reply: bool = False
    """The prompt and the request's reply limit together must fit the limit."""
    shares_reply: bool = False
    """The reply gets whatever the prompt leaves of the limit."""


def _any_of(*patterns: str) -> re.Pattern[str]:
    """One pattern for several wordings. A `#` stands for a number, which is captured."""
    return re.compile("|".join(patterns).replace("#", r"(?<![\d.])(\d{1,3}(?:,\d{3}){1,3}|\d{1,12})(?!,?\d)"))


_RATE = _any_of(r"tokens per (?:min|hour|day)", r"\btp[mhd]\b")
_RATE_LIMIT, _RATE_SENT = _any_of(r"limit:? #"), _any_of(r"requested:? ~?#")
_THROTTLED = _any_of(r"rate.?limit", r"throttl", r"please wait", r"quota")

_IMAGES = _any_of(
    r"too (?:many|much) (?:image|media)",
    r"many-image request",
    r"\d images?, exceeding",
    r"(?:image count|number of images).{0,40}(?:exceed|limit|max)",
    r"(?:max\w*|exceed\w*).{0,30}number of (?:input )?images",
    r"(?:at most|maximum of|up to|only include|more than|limit of) \d+ image",
)
_IMAGES_LIMIT = _any_of(
    r"(?:at most|maximum of|max(?:imum)?(?: allowed)?(?: is|:)|up to|only include|more than) #",
    r"(?:limit(?: of| is|:)?|>) #",
    r"number of images \(#\)",
)
_FEW_IMAGES = 20  # with more than this, Anthropic takes only small ones

_WINDOW = _any_of(
    r"context[_ ](?:length|window)[_ ](?:exceed|limit)",
    r"exceed_context_size|tokens_limit_reached|context overflow|configured context size",
    r"max(?:imum)? (?:context|prompt|model|allowed input) length",
    r"(?:exceeds?|than) (?:the )?(?:model'?s? |available )?context (?:window|size|length|limit)",
    r"(?:prompt|input) (?:is )?too long|too long for requested model|prompt exceeds max",
    r"(?:input|prompt) token count.{0,40}(?:exceeds|only supports)",
    r"prompt contains [\d,]+ tokens|configured limit of [\d,]+ tokens",
    r"reduce the length of the messages|loaded with context length|range of input length",
    r"exceeded model token limit|token limit exceeded|too many (?:input )?tokens",
    r"more than max tokens? allowed|`inputs` (?:tokens \+|must have less)",
)
_REPLY_TOO_LONG = _any_of(r"maximum allowed number of output tokens|max_(?:completion_)?tokens is too large")
_WINDOW_LIMIT = _any_of(
    r"(?:context|prompt|model|allowed input) (?:length|size)(?: is| of only| of| \() ?#",
    r"(?:limit of|token limit:|while limit is|max size:|model with|cannot exceed|supports up to) #",
    r"(?:tokens >|\+ \d+ >|allowed \(?|must be <=|must have less than|should be \[\d+,) ?#",
)
# The most specific wording comes first. vLLM's "at least" is left out: it is only a lower bound.
_WINDOW_SENT = [
    _any_of(r"\(# in (?:the|your) (?:messages|prompt)"),
    _any_of(
        r"(?:resulted in|too long:|token count (?:\(|of|is)|contains|(?:request|input|input length) \("
        r"|(?:request|prompt) has|input length|given:) ?#(?! char| bytes)"
    ),
]
_COUNTS_REPLY = _any_of(r"requested(?! model)|output tokens|completion|max_(?:new_)?tokens")

_BYTES = _any_of(
    r"request_too_large|function_payload_too_large",
    r"(?:entity|payload|content|body|request)(?: size)? (?:is )?too (?:large|big)",
    r"(?:payload|body|request) (?:size|length).{0,30}exceed",
    r"request exceeds the maximum (?:size|allowed number of bytes)",
    r"exceeded limit on max bytes|maximum request (?:body )?size",
)
_BYTES_LIMIT = re.compile(r"(?:limit|max)[^\d]{0,40}(\d{1,12}(?:\.\d{1,3})?) ?(bytes|[km]i?b)\b")
_UNIT_BYTES = {"b": 1, "k": 10**3, "m": 10**6}  # the smaller reading of "MB" is the safe one


def read_overflow(text: str, error: JsonObject) -> Overflow | None:
    """The overflow that an error reports, if any. `text` is all of the error, in lower case."""
    if _RATE.search(text):
        limit, sent = _number(_RATE_LIMIT, text), _number(_RATE_SENT, text)
        return Overflow(LimitKind.RATE, limit, sent) if limit and sent and sent > limit else None
    if _THROTTLED.search(text) or _REPLY_TOO_LONG.search(text):
        return None
    if _IMAGES.search(text):
        limit = _FEW_IMAGES if "many-image" in text else _number(_IMAGES_LIMIT, text)
        return Overflow(LimitKind.IMAGES, limit)
    if _WINDOW.search(text):
        return _window_overflow(text, error)
    if _BYTES.search(text):
        found = _BYTES_LIMIT.search(text)
        return Overflow(LimitKind.BYTES, int(float(found[1]) * _UNIT_BYTES[found[2][0]]) if found else None)
    return None


def _window_overflow(text: str, error: JsonObject) -> Overflow:
    if window := as_count(error.get("n_ctx")):
        return Overflow(limit=window, sent=as_count(error.get("n_prompt_tokens")) or None, shares_reply=True)
    return Overflow(
        limit=_number(_WINDOW_LIMIT, text),
        sent=next(filter(None, (_number(pattern, text) for pattern in _WINDOW_SENT)), None),
        counts_reply=bool(_COUNTS_REPLY.search(text)),
        shares_reply="loaded with" in text,
    )


def _number(pattern: re.Pattern[str], text: str) -> int | None:
    found = pattern.search(text)
    return as_count(int(next(filter(None, found.groups())).replace(",", ""))) or None if found else None


@dataclass(frozen=True)
class ProviderError:
    """What kind of error a provider sent."""

    overflow: Overflow | None = None
    quota: bool = False
    rate_limit: bool = False
    bad_key: bool = False
    """It refuses the key, as Google does with status 400."""
    refuses_usage_option: bool = False
    refuses_markers: bool = False
    """It objects to cache markers, or to the list of parts that carries one."""
    unbound_thinking: bool = False
    """Signed thinking no longer matches the history before it."""
    about_history: bool = False
    """It objects to the messages, rather than to a parameter."""
    about_other: bool = False
    """It names a parameter, the key, a policy or an outage, which no other form of the history cures."""
    said: str = field(default="", repr=False, compare=False)
    """Its own words. They can quote messages and keys, so only `storable_message` may pass them on."""

    @property
    def recognised(self) -> bool:
        """Whether Pleat can tell what the provider objects to."""
        kinds = (self.quota, self.rate_limit, self.unbound_thinking, self.about_history, self.about_other)
        return bool(self.overflow) or any(kinds)


def _words(error: object) -> str:
    fields = as_object(error)
    said = next(filter(None, map(fields.get, ("message", "Message", "detail"))), error)
    # OpenRouter says only "Provider returned error", and puts the provider's words beside that.
    passed_on = jsonio.as_text(as_object(fields.get("metadata")).get("raw"))
    text = f"{said or ''} {passed_on}"[:_READ_CHARS]
    return _TAG.sub(" ", text) if text.lstrip().startswith("<") else text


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
        said = _words(error)
    except RecursionError:
        return ProviderError()
    parameter = jsonio.as_text(as_object(error).get("param"))
    return ProviderError(
        said=said,
        overflow=read_overflow(text, as_object(error)),
        quota=bool(_QUOTA.search(text)),
        rate_limit=bool(re.search(r"rate.?limit|too many tokens", text)),
        bad_key=bool(re.search("api_key_invalid|api key (?:not valid|expired)", text)),
        refuses_usage_option="stream_options" in text or "include_usage" in text,
        refuses_markers=bool(re.search(r"cache.?control|caching|content.*\bstring", text)),
        unbound_thinking="bound to a different conversation" in text,
        about_history=bool(_ABOUT_HISTORY.search(text)),
        about_other=bool(
            _ABOUT_OTHER.search(text) or (parameter and not parameter.startswith(_HISTORY_PARAMETERS))
        ),
    )


def silent_overflow(finish_reason: object, has_output: bool) -> JsonObject | None:
    """The error that a reply stands for, if it ended at the window before it had said anything."""
    is_full = finish_reason == "model_context_window_exceeded" and not has_output
    return {"error": {"message": f"The reply ended at once with {finish_reason}."}} if is_full else None
