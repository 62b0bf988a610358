"""The credentials that are plainly one vendor's, by their form."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from proxy.wire.logins import CLAUDE, subscription_of


@dataclass(frozen=True, slots=True)
class KeyOwner:
    """A company that issues credentials of a known form."""

    name: str
    form: re.Pattern[str]
    """Matches the start of its credentials, and not a dummy such as `sk-ant-dummy`."""
    domains: tuple[str, ...]
    url_settings: tuple[str, ...]
    """The settings with which a user names a server that is to have them."""

    def runs(self, host: str) -> bool:
        return any(host == domain or host.endswith(f".{domain}") for domain in self.domains)


_ANTHROPIC = KeyOwner(
    "Anthropic", re.compile(r"sk-ant-(?:api|oat|admin)"), ("anthropic.com",), ("anthropic_upstream",)
)
_OPENAI = KeyOwner(
    "OpenAI",
    re.compile(r"sk-(?:proj-|svcacct-|admin-|\w{20}T3BlbkFJ)"),
    ("openai.com", "chatgpt.com"),
    ("upstream",),
)
_OWNERS = (
    _ANTHROPIC,
    _OPENAI,
    KeyOwner(
        "Google", re.compile(r"AIza|ya29\.|AQ\."), ("googleapis.com",), ("gemini_upstream", "vertex_upstream")
    ),
    KeyOwner("AWS", re.compile("ABSK|bedrock-api-key-"), ("amazonaws.com", "api.aws"), ("bedrock_upstream",)),
)


def key_owners(keys: Iterable[str], headers: Mapping[str, str]) -> list[KeyOwner]:
    """The companies that issued these keys, or the login in these headers, where that is plain."""
    owners = [owner for key in keys for owner in _OWNERS if owner.form.match(key)]
    if not owners and (login := subscription_of(headers)):
        return [_ANTHROPIC if login is CLAUDE else _OPENAI]
    return owners
