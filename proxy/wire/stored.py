"""What a Responses call names in place of a history, and how the provider gives that history back."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Self
from urllib.parse import quote, urlencode

from msgspec import Struct

from proxy import jsonio
from proxy.jsonio import JsonObject, as_list, as_object, as_text
from proxy.wire.base import Wire
from proxy.wire.formats.responses import RESPONSES
from proxy.wire.request import Request, find_spans

_PREVIOUS = "previous_response_id"
_PATH_ID = re.compile(r"[\w+=-]{1,2000}", re.ASCII)
_IMAGES = ("message.input_image.image_url", "computer_call_output.output.image_url")
_PAGE = [("order", "asc"), ("limit", "100"), *(("include[]", name) for name in _IMAGES)]


def has_chains(wire: Wire | None) -> bool:
    """Whether it is the format that this module is about, which also has a WebSocket."""
    return wire is RESPONSES


def is_stored(request: Request) -> bool:
    return RESPONSES.is_stored(request)


class Parts(Struct, frozen=True):
    """A body, taken apart into JSON values."""

    items: list[bytes]
    fields: dict[str, bytes]
    """All but the items and the previous response's id."""
    previous_id: str = ""

    @classmethod
    def of(cls, body: bytes, most_items: int) -> Self:
        """Raises Unreadable."""
        spans = find_spans(body, RESPONSES.history_field, most_items, may_lack_history=True)
        fields = {n: body[a:b] for n, (a, b) in spans.fields.items() if n != RESPONSES.history_field}
        items = [body[start:end] for start, end in spans.items]
        if items and items[0].startswith(b'"'):
            items = [b'{"type":"message","role":"user","content":%s}' % items[0]]
        return cls(items, fields, as_text(jsonio.loads(fields.pop(_PREVIOUS, b"null"))))

    def body(self) -> bytes:
        """The items come first, so that the body of a longer history begins with the same bytes."""
        fields = self.fields | ({_PREVIOUS: jsonio.dumps(self.previous_id)} if self.previous_id else {})
        members = [b",%s:%s" % (jsonio.dumps(name), value) for name, value in fields.items()]
        return b"".join(
            [b'{"%s":[' % RESPONSES.history_field.encode(), b",".join(self.items), b"]", *members, b"}"]
        )

    @property
    def is_stored(self) -> bool:
        return self.fields.get("store") != b"false"

    @property
    def is_providers_own(self) -> bool:
        """Whether the provider adds to this history or compacts it, so that Pleat cannot know it."""
        return self._has("conversation") or self._has("context_management")

    @property
    def has_template(self) -> bool:
        """Whether a saved prompt may bring messages that Pleat does not see."""
        return self._has("prompt")

    def _has(self, name: str) -> bool:
        return bool(jsonio.loads(self.fields.get(name, b"null")))


def references_in(request: Request) -> dict[bytes, str]:
    """The items that only name one of the provider's, each with that name."""
    history = request.history
    raws = [history.raw(at) for at, entry in enumerate(history.entries) if entry.server_side]
    return {raw: id_of(as_object(jsonio.loads(raw))) for raw in raws}


class StoredResponse(NamedTuple):
    """A response as the provider gives it back."""

    output: list[JsonObject]
    previous_id: str

    @classmethod
    def of(cls, whole: JsonObject) -> Self:
        """Raises ValueError if a history cannot be rebuilt from it."""
        if whole.get("status") not in ("completed", "incomplete") or whole.get("conversation"):
            raise ValueError
        return cls(_objects(whole["output"]), as_text(whole.get(_PREVIOUS)))


def response_url(call_url: str, response_id: str) -> str:
    """Where a call's provider shows a response. Raises ValueError for an id that could lead elsewhere."""
    if not _PATH_ID.fullmatch(response_id):
        raise ValueError
    path, mark, query = call_url.partition("?")
    return f"{path.rstrip('/').removesuffix('/compact')}/{quote(response_id)}{mark}{query}"


def input_url(call_url: str, response_id: str, after: str) -> str:
    """Where it lists what that response has read, from the item after this one on."""
    path, _, query = response_url(call_url, response_id).partition("?")
    page = urlencode([*_PAGE, ("after", after)] if after else _PAGE)
    return f"{path}/input_items?{'&'.join(filter(None, (query, page)))}"


def read_page(whole: JsonObject) -> tuple[list[JsonObject], str]:
    """A page's items, and the id after which the next page begins. That is empty on the last."""
    items = _objects(whole["data"])
    return items, as_text(items[-1]["id"]) if whole.get("has_more") else ""


def id_of(item: Mapping[str, object]) -> str:
    return as_text(item.get("id"))


def ids_of(items: Iterable[JsonObject]) -> set[str]:
    return set(filter(None, map(id_of, items)))


def written(items: Sequence[JsonObject]) -> list[bytes]:
    return list(map(jsonio.dumps, items))


def _objects(items: object) -> list[JsonObject]:
    return list(map(as_object, as_list(items)))
