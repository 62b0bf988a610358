"""The header with which a test reads text from the API."""

from proxy.server.admin import token_of


def signed_in(settings):
    return {"authorization": f"Bearer {token_of(settings)}"}
