"""The providers' URL paths."""

import re
from urllib.parse import quote, unquote

from proxy.wire import WIRES, Wire

_API = re.compile(r"/(?:chat|completions|responses|messages|embeddings|models|files|audio|images)(?:/|$)")
_COUNTING = {"/messages/count_tokens": "messages", "/responses/input_tokens": "responses"}
_GENERATING = (
    "/completions",
    "/embeddings",
    "/speech",
    "/transcriptions",
    "/translations",
    "/generations",
    "/edits",
)
# A route is known by its whole path after one of these: /threads/ID/messages is another API altogether.
_GATEWAY = re.compile(r"^/openai(/v1|/deployments/[^/]+)?|^/(api|anthropic)/v1")
_DEPLOYMENT = re.compile(r"(?<=/deployments/)[^/]+(?=/)")


def is_api_path(path: str) -> bool:
    """Whether it belongs below a base URL, though it came without /v1."""
    return bool(_API.match(path))


def counting_wire(path: str) -> Wire | None:
    return next((WIRES[name] for end, name in _COUNTING.items() if path.endswith(end)), None)


def calling_wire(path: str) -> Wire | None:
    return next((wire for wire in WIRES.values() if _GATEWAY.sub("", path) == wire.path), None)


def generates(path: str) -> bool:
    return path.endswith(_GENERATING)


def deployment_in(path: str) -> str:
    """Azure names the model in the path."""
    found = _DEPLOYMENT.search(path)
    return unquote(found[0]) if found else ""


def for_deployment(url: str, model: str) -> str:
    return _DEPLOYMENT.sub(quote(model, safe=""), url)
