"""What a server prints as it starts."""

from proxy.settings import Settings
from proxy.upstream.routing import DEFAULT, base_urls, is_loopback


def greet(settings: Settings, origin: str) -> None:
    print(greeting(settings, origin), flush=True)


def greeting(settings: Settings, origin: str) -> str:
    """Where calls go, and how to point an agent and a browser at the server."""
    shown = is_loopback(settings.host) or settings.admin_token
    return (
        f"Pleat is forwarding to {base_urls(settings)[DEFAULT].partition('?')[0]}"
        f"{', in shadow mode' if settings.shadow else ''}. Point your agent at it:\n\n"
        f"    export OPENAI_BASE_URL={origin}/v1\n"
        f"    export ANTHROPIC_BASE_URL={origin}\n\n"
        + (
            f"Dashboard: {origin}/pleat/"
            if shown
            else "The dashboard and metrics are off until admin_token is set."
        )
    )
