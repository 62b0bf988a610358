"""Whom a call is for, among those that share a caller's key: its tag and its end user."""

import re
from collections.abc import Mapping

from proxy.agents import agent_by_headers
from proxy.agents.general import SESSION_HEADERS
from proxy.hashing import encoded
from proxy.wire.request import Request

_RUN_TAG = re.compile(r"run-\d{4}-\d{4}-[0-9a-f]{6}")
# Claude Code's `metadata.user_id`: a JSON object with `session_id`, or text that ends in `_session_ID`.
_SESSION_IN_FIELD = re.compile(r',?\s?"\w{0,20}session_id": ?"[^"]{0,80}"|_session_[0-9a-f-]{36}$')


def audience_of(request: Request, tag: str, headers: Mapping[str, str]) -> bytes:
    """The tag and the end user as one value. Empty for a call that has neither."""
    end_users = [_without_session(name, headers) for name in request.wire.end_users(request)]
    parts = [chosen_tag(tag), *dict.fromkeys(filter(None, end_users))]
    return encoded(repr(parts)) if any(parts) else b""


def chosen_tag(tag: str) -> str:
    """The tag, unless `pleat run` made it up: the run that resumes a session gets another."""
    return "" if _RUN_TAG.fullmatch(tag) else tag


def _without_session(end_user: str, headers: Mapping[str, str]) -> str:
    """An end user's id without a coding agent's session id, which its forks and sub-agents change."""
    end_user = _SESSION_IN_FIELD.sub("", end_user)
    if end_user and (agent := agent_by_headers(headers)):
        for header in (agent.sessions.id_header, agent.sessions.parent_header, *SESSION_HEADERS):
            end_user = end_user.replace(headers.get(header, ""), "")
    return end_user
