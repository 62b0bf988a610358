"""Make out what a provider's error says, in whichever of their many shapes it comes."""

import re
from dataclasses import dataclass, field

from proxy import jsonio
from proxy.jsonio import as_object
from proxy.wire.overflows import Overflow as Overflow
from proxy.wire.overflows import read_overflow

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
)
_TAG = re.compile(r"<[^<>]*>")
_HISTORY_PARAMETERS = ("messages", "input", "prompt")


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
    """It names a parameter, the key or a content policy: nothing that another form of the history cures."""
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
