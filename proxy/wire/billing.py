"""Which requests may cost money. Every one that changes something may, unless it is known to be free."""

import re

from proxy import jsonio
from proxy.jsonio import as_list, as_object, as_text
from proxy.wire.spans import model_named_in

_READING_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "DELETE"})
_FREE_ACTIONS = (
    *("cancel", "pause", "stop", "archive", "hangup", "reject", "ack", "heartbeat", "validate"),
    *("count[_-]tokens", "input_tokens", "countTokens", "computeTokens", "(?:de)?tokenize", "apply-template"),
    *("fetchPredictOperation", "moderations"),
)
# These keep things, or manage the account. No model runs anywhere below them.
_FREE_ROOTS = (
    *("files", "uploads", "assistants", "skills", "vaults", "credentials", "memory_stores", "user_profiles"),
    *("organizations?", "projects/[^/]+/(?:groups|roles|users)", "compliance", "tunnels", "oauth"),
    *("webhooks", "webhook_endpoints", "conversations", "threads(?!.*/runs)"),
    *("api/(?:event_logging|eval|oauth|show|pull)", "analytics-events"),  # agents' telemetry, and Ollama's
)
_FREE = re.compile(
    rf"[/:](?:{'|'.join(_FREE_ACTIONS)})/?$"
    rf"|^(?:/openai|/upload)?(?:/v1[a-z\d]*)?/(?:{'|'.join(_FREE_ROOTS)})(?:[/:]|$)"
)
_FORM_MODEL = re.compile(rb'name="?model"?\r\n(?:[^\r\n]{1,100}\r\n){0,2}\r\n([^\r\n]{1,200})\r\n')
_REPLY_LIMIT = re.compile(rb'"max_?(?:output_?|completion_|new_)?tokens"\s*:\s*(\d{1,9})', re.IGNORECASE)
_CHOICES = re.compile(rb'"(?:n|best_of|sampleCount)"\s*:\s*(\d{1,6})')


def may_cost(method: str, path: str, body_start: bytes = b"") -> bool:
    """Whether a request can start billed work. The path is without Pleat's prefixes."""
    if method in _READING_METHODS or _FREE.search(path):
        return False
    return not (path.endswith("/events") and _only_interrupts(body_start))


def model_in_body(start: bytes, content_type: str) -> str:
    """The model that the start of a JSON body or of a form names."""
    if "multipart" not in content_type:
        return model_named_in(start)
    found = _FORM_MODEL.search(start)
    return found[1].decode(errors="replace") if found else ""


def reply_size_in_body(start: bytes) -> tuple[int, int]:
    """The reply limit (0 for none) and the number of replies that a JSON body of any format asks for."""
    limits, choices = ([int(found) for found in kind.findall(start)] for kind in (_REPLY_LIMIT, _CHOICES))
    return max(limits, default=0), max([1, *choices])


def _only_interrupts(body: bytes) -> bool:
    """Whether these events for a hosted agent's session do nothing but stop it."""
    try:
        events = as_list(as_object(jsonio.loads(body)).get("events"))
    except ValueError:
        return False
    kinds = [as_text(as_object(event).get("type")) for event in events]
    return bool(kinds) and all(kind.endswith((".interrupt", ".cancel")) for kind in kinds)
