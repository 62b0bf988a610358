"""The name under which a conversation's erased rows are kept, so that its budget still finds them."""

import hashlib
import re

_PREFIX, _DIGITS = "erased:", 16
_ALIAS = re.compile(f"{_PREFIX}[0-9a-f]{{{_DIGITS}}}")
ALIAS_LIKE = _PREFIX + "_" * _DIGITS
"""The pattern of an alias, for SQL."""


def alias(conversation: str) -> str:
    """A hash of a conversation's name. An alias and the empty name stand for themselves."""
    if not conversation or is_alias(conversation):
        return conversation
    return _PREFIX + hashlib.sha256(conversation.encode(errors="replace")).hexdigest()[:_DIGITS]


def is_alias(name: str) -> bool:
    return _ALIAS.fullmatch(name) is not None
