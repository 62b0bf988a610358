"""Make a provider's error message fit to be stored: it can quote the key, and the request."""

import re
from collections.abc import Iterator

from aiohttp import RequestInfo

from proxy.wire import headers as names
from proxy.wire.credentials import credentials_in

_MASK = "[removed]"
_MOST_CHARS = 500
_QUOTED_CHARS = 8  # so much of a key counts as a quotation of it
_WORD = re.compile(r"[\w+/=*~%•-]+(?:\.+[\w+/=*~%•-]+)*")
# Keys that Pleat never saw, such as a gateway's own: known prefixes, masked ones, and long random words.
_LIKE_A_KEY = re.compile(
    r"\b(?:sk-|gsk_|xai-|hf_|AIza|AKIA|ASIA|ya29\.|eyJ)[\w*.-]{4}|\w(?:\*{3}|•{3})|\*{3}\w"
    r"|(?<![A-Za-z0-9])(?<!req_)(?=[A-Za-z]*\d)[A-Za-z0-9]{24}"
)
_USER_IN_URL = re.compile(r"(?<=://)[^/\s@]{1,500}@")
# Validators append the value that they refuse, which may be a whole message.
_ECHO = re.compile(r"""(?:['"](?:input|body)['"]\s*:|input_value=).*""", re.DOTALL)


def storable_message(text: str, request: RequestInfo, fields: object = None) -> str:
    """An error's text on one line, cut short, without the request's credentials or any word like a key.

    `fields` are those of the request's body.
    """
    secrets = sorted(filter(None, set(_credentials(request, fields))), key=len, reverse=True)
    text = _USER_IN_URL.sub("", _ECHO.sub(_MASK, text))
    for secret in secrets:
        if len(secret) < _QUOTED_CHARS:
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", _MASK, text)
        else:
            text = text.replace(secret, _MASK)
    ends = [end for s in secrets if len(s) > _QUOTED_CHARS for end in (s[:_QUOTED_CHARS], s[-_QUOTED_CHARS:])]

    def masked(word: re.Match[str]) -> str:
        return _MASK if _LIKE_A_KEY.search(word[0]) or any(end in word[0] for end in ends) else word[0]

    line = " ".join(_WORD.sub(masked, text).split())
    line = "".join(character if character.isprintable() else "?" for character in line[: _MOST_CHARS + 1])
    return line if len(line) <= _MOST_CHARS else f"{line[: _MOST_CHARS - 1]}…"


def _credentials(request: RequestInfo, fields: object) -> Iterator[str]:
    for name, value in request.headers.items():
        if name.lower() in (*names.CREDENTIALS, *names.ACCOUNT) or names.GATEWAY_CREDENTIAL.search(name):
            yield from (value, names.key_in(value))
    for name, value in request.url.query.items():
        if name in (*names.CREDENTIAL_PARAMETERS, "code", "sig") or names.GATEWAY_CREDENTIAL.search(name):
            yield value
    for value in credentials_in(fields):
        yield from (value, names.key_in(value))
