"""The variables from which SDKs take their base URLs, and which of them a run can redirect."""

import re
from collections.abc import Collection, Mapping

from proxy.settings import Settings
from proxy.upstream.routing import base_urls, serving_vendor, vendor_upstream_name
from proxy.wire.registry import VENDORS

# By the setting that each stands for. LiteLLM and LangChain read the second of the first two pairs.
VARIABLES = {
    "upstream": ("OPENAI_BASE_URL", "OPENAI_API_BASE"),
    "anthropic_upstream": ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE"),
    "gemini_upstream": ("GOOGLE_GEMINI_BASE_URL", "GOOGLE_VERTEX_BASE_URL"),
    "bedrock_upstream": ("ANTHROPIC_BEDROCK_BASE_URL",),
    "vertex_upstream": ("ANTHROPIC_VERTEX_BASE_URL",),
}
WITH_VERSION = ("upstream", "vertex_upstream")
"""The settings whose variables end in `/v1`."""
_ON_VERTEX = ("GOOGLE_GENAI_USE_VERTEXAI", "GOOGLE_CLOUD_PROJECT")
_UNSIGNED = ("AWS_BEARER_TOKEN_BEDROCK", "CLAUDE_CODE_SKIP_BEDROCK_AUTH")


def variables_to_set(environment: Mapping[str, str], flagged: Collection[str]) -> dict[str, tuple[str, ...]]:
    """By their settings, the variables that can point at Pleat without breaking a call that worked."""
    chosen = dict(VARIABLES)
    # Google's two lead to different services, so a server that is named in one gets no calls of the other.
    if named := tuple(name for name in VARIABLES["gemini_upstream"] if environment.get(name)):
        chosen["gemini_upstream"] = named
    elif not any(map(environment.get, _ON_VERTEX)):
        # With a base URL for Vertex, Google's SDK no longer looks up the project by itself.
        chosen["gemini_upstream"] = VARIABLES["gemini_upstream"][:1]
    # AWS's signatures cover the URL and the body, so a signed call cannot pass through a proxy.
    unsigned = any(map(environment.get, _UNSIGNED))
    located = environment.get(VARIABLES["bedrock_upstream"][0]) or _bedrock_origin(environment)
    if "bedrock_upstream" not in flagged and not (unsigned and located):
        chosen["bedrock_upstream"] = ()
    return chosen


def with_upstreams(given: Settings, urls: Mapping[str, str], environment: Mapping[str, str]) -> Settings:
    """The settings with these upstreams, each of which gets only the calls that its variable took before."""
    changes: dict[str, object] = {}
    for vendor in VENDORS.values():
        if (url := urls.get(vendor.url_setting)) and url != getattr(given, vendor.url_setting):
            # A key that the settings hold was meant for the upstream that they name.
            changes |= {vendor.url_setting: url, vendor.key_setting: None}
    moved = set(changes)
    for vendor in VENDORS.values():
        if vendor.url_setting in moved or getattr(given, vendor.url_setting):
            continue
        before = serving_vendor(given, vendor)
        if before is None:
            changes[vendor.url_setting] = _bedrock_origin(environment)
        elif "upstream" in moved or (vendor.resells and vendor.resells.url_setting in moved):
            url = base_urls(given)[vendor_upstream_name(before)]
            key_env = getattr(given, before.key_setting) if before.key_setting else None
            changes |= {vendor.url_setting: url, vendor.key_setting: key_env}
    return given.model_copy(update={name: value for name, value in changes.items() if name})


def _bedrock_origin(environment: Mapping[str, str]) -> str | None:
    region = environment.get("AWS_REGION") or environment.get("AWS_DEFAULT_REGION") or ""
    return (
        f"https://bedrock-runtime.{region}.amazonaws.com"
        if re.fullmatch(r"[a-z]+(-[a-z]+)+-\d+", region)
        else None
    )
