"""What a transcript keeps of a request besides its messages, so that a later call can start from it."""

import re
from collections.abc import Mapping
from typing import Any

from proxy.wire.credentials import REMOVED
from proxy.wire.headers import GATEWAY_CREDENTIAL

_SETTING = re.compile(r"^(anthropic-(beta|version)|openai-beta|x-initiator)$|\b(region|geo|retention|zdr)\b")
_SWITCHES = frozenset({"true", "false", "yes", "no", "on", "off", "0", "1"})
_LOGIN_BETA = re.compile(r"\s*oauth-[^,]*,?")


def recordable_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """The headers that cannot hold a credential: known settings, and any whose value is a mere switch."""
    kept: dict[str, str] = {}
    for name, value in ((name.lower(), value) for name, value in headers.items()):
        is_setting = _SETTING.search(name) or value.lower() in _SWITCHES
        if is_setting and not (GATEWAY_CREDENTIAL.search(name) or name.startswith("x-stainless-")):
            kept[name] = f"{kept[name]},{value}" if name in kept else value
    if betas := _LOGIN_BETA.sub("", kept.pop("anthropic-beta", "")).strip(", "):
        kept["anthropic-beta"] = betas
    return kept


def without_masks(value: Any) -> Any:
    """Recorded fields without those whose credential was masked."""
    if isinstance(value, dict):
        return {name: without_masks(inner) for name, inner in value.items() if inner != REMOVED}
    return list(map(without_masks, value)) if isinstance(value, list) else value
