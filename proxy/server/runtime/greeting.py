"""What a server prints as it starts."""

from proxy.errors import UserError
from proxy.server.token_file import sign_in_address, token_of
from proxy.settings import Settings
from proxy.upstream.routing import DEFAULT, base_urls, is_loopback


def greeting(settings: Settings, origin: str, *, on_terminal: bool = False) -> str:
    """Where calls go, and how to point an agent and a browser at the server."""
    return (
        f"Pleat is forwarding to {base_urls(settings)[DEFAULT].partition('?')[0]}"
        f"{', in shadow mode' if settings.shadow else ''}. Point your agent at it:\n\n"
        f"    export OPENAI_BASE_URL={origin}/v1\n"
        f"    export ANTHROPIC_BASE_URL={origin}\n\n" + _dashboard(settings, origin, on_terminal)
    )


def _dashboard(settings: Settings, origin: str, on_terminal: bool) -> str:
    is_local = is_loopback(settings.host)
    if not is_local and not settings.admin_token:
        return "The dashboard and metrics are off until admin_token is set."
    # Other output may be a log. So may the terminal of a container, which listens beyond loopback.
    if not (on_terminal and is_local):
        return f"Dashboard: {origin}/pleat/ (to sign in, run `pleat dashboard`)"
    try:
        return f"Dashboard: {sign_in_address(origin, token_of(settings))}"
    except UserError as fault:
        return f"Dashboard: {origin}/pleat/ (figures only). {fault}"
