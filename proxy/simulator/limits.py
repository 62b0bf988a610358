"""What a provider refuses for its size, apart from the model's window."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from proxy import jsonio
from proxy.jsonio import JsonObject
from proxy.simulator.exchange import Received

_NGINX_PAGE = (
    b"<html>\r\n<head><title>413 Request Entity Too Large</title></head>\r\n<body>\r\n"
    b"<center><h1>413 Request Entity Too Large</h1></center>\r\n"
    b"<hr><center>nginx</center>\r\n</body>\r\n</html>"
)
_IMAGE_TYPES = ("image", "image_url", "input_image", "computer_screenshot")
_LONG_CONTEXT_BETA = "context-1m"


@dataclass(frozen=True, slots=True)
class TooLarge:
    """A refusal."""

    status: int
    message: str
    body: bytes
    content_type: str = "application/json"


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """The limits on one request."""

    body_bytes: int | None = None
    behind_nginx: bool = False
    """A body that is too large is refused in HTML."""
    images: int | None = None
    tokens_per_minute: int | None = None
    """Only a request that is over it by itself, with its reply limit, is refused."""
    window_tokens_by_key: Mapping[str, int] = field(default_factory=dict)
    beta_window_tokens: int | None = None
    """The window with Anthropic's long-context beta header."""

    def window_tokens(self, received: Received, usual_tokens: int | None) -> int | None:
        if self.beta_window_tokens and _LONG_CONTEXT_BETA in received.headers.get("anthropic-beta", ""):
            return self.beta_window_tokens
        return self.window_tokens_by_key.get(received.credential, usual_tokens)

    def refusal(self, received: Received, error: Callable[[str, str], JsonObject]) -> TooLarge | None:
        """The refusal that a request earns, if any. `error` writes a message and a code in its format."""

        def refused(status: int, message: str, code: str) -> TooLarge:
            return TooLarge(status, message, jsonio.dumps(error(message, code)))

        if self.body_bytes and len(received.raw) > self.body_bytes:
            if self.behind_nginx:
                return TooLarge(413, "Request Entity Too Large", _NGINX_PAGE, "text/html")
            return refused(413, "Request exceeds the maximum size", "request_too_large")
        if self.images and (images := images_in(received.body)) > self.images:
            said = f"Request contains {images} images, exceeding the maximum of {self.images} allowed"
            return refused(400, said, "invalid_request")
        requested = received.tokens + (received.prompt.reply_limit_tokens or 0)
        if self.tokens_per_minute and requested > self.tokens_per_minute and not received.counts_only:
            said = (
                f"Request too large for {received.model} in organization org-1 on tokens per min (TPM): "
                f"Limit {self.tokens_per_minute}, Requested {requested}. "
                "The input or output tokens must be reduced in order to run successfully."
            )
            return refused(429, said, "rate_limit_exceeded")
        return None


def images_in(value: object) -> int:
    """The images anywhere in a body."""
    if isinstance(value, dict):
        inline = jsonio.as_text(value.get("mimeType") or value.get("mime_type")).startswith("image/")
        return 1 if inline or value.get("type") in _IMAGE_TYPES else images_in(list(value.values()))
    return sum(map(images_in, value)) if isinstance(value, list) else 0
