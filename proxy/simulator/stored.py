"""The responses and items that the simulated provider keeps, and the routes that show them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from proxy.jsonio import JsonObject, as_list, as_text
from proxy.simulator.exchange import Received, objects, openai_error

_SHOWN = re.compile(r"/responses/(?P<id>resp_\w+)(?P<input>/input_items)?$")
_USUAL_PAGE = 20


class NotFound(Exception):
    """A request names something that is not kept. Its argument is the error's body."""


@dataclass(frozen=True, slots=True)
class Kept:
    """A response, with all that it has read."""

    input: list[JsonObject]
    response: JsonObject


@dataclass
class StoredResponses:
    """By credential and id."""

    responses: dict[tuple[str, str], Kept] = field(default_factory=dict)
    items: dict[tuple[str, str], JsonObject] = field(default_factory=dict)

    def whole(self, body: JsonObject, credential: str, on_socket: Mapping[str, Kept]) -> JsonObject:
        """The body with the items that it stands for. Raises NotFound."""
        given, earlier = body.get("input"), []
        items = [{"role": "user", "content": given}] if isinstance(given, str) else objects(given)
        if name := as_text(body.get("previous_response_id")):
            if not (kept := on_socket.get(name) or self.responses.get((credential, name))):
                message = f"Previous response with id '{name}' not found."
                raise NotFound(openai_error(message, "previous_response_not_found"))
            earlier = [*kept.input, *kept.response["output"]]
        return body | {"input": [*earlier, *(self._item(item, credential) for item in items)]}

    def _item(self, item: JsonObject, credential: str) -> JsonObject:
        kept = self.items.get((credential, as_text(item.get("id"))))
        if item.get("type") == "item_reference" and not kept:
            raise NotFound(openai_error(f"Item with id '{item.get('id')}' not found."))
        return kept if kept and item.get("type") in ("item_reference", "reasoning") else item

    def keep(self, received: Received, response: JsonObject) -> JsonObject:
        """Keep a response. Returns it as the client gets it: stored reasoning comes only if asked for."""
        if received.body.get("store") is False:
            return response
        self.responses[received.credential, response["id"]] = Kept(objects(received.body["input"]), response)
        self.items.update({(received.credential, item["id"]): item for item in response["output"]})
        if "reasoning.encrypted_content" in as_list(received.body.get("include")):
            return response
        return response | {"output": list(map(_unsealed, response["output"]))}

    def shown(self, received: Received, query: Mapping[str, str]) -> JsonObject | None:
        """The answer to a GET of a response or of its input. None if there is no such thing."""
        found = _SHOWN.search(received.path) if received.method == "GET" else None
        if not (found and (kept := self.responses.get((received.credential, found["id"])))):
            return None
        if not found["input"]:
            return kept.response | {"output": list(map(_unsealed, kept.response["output"]))}
        items = [_listed(item, f"{found['id']}_{at}") for at, item in enumerate(kept.input)]
        items = items if query.get("order") == "asc" else items[::-1]
        start = next((at for at, item in enumerate(items, 1) if item["id"] == query.get("after")), 0)
        end = start + int(query.get("limit", _USUAL_PAGE))
        return {"object": "list", "data": items[start:end], "has_more": end < len(items)}


def _unsealed(item: JsonObject) -> JsonObject:
    return {
        key: value for key, value in item.items() if key != "encrypted_content" or item["type"] != "reasoning"
    }


def _listed(item: JsonObject, name: str) -> JsonObject:
    """An item as it is listed: with an id, a type and a status, and its text as a part."""
    if isinstance(text := item.get("content"), str):
        kind = "output_text" if item.get("role") == "assistant" else "input_text"
        item = item | {"content": [{"type": kind, "text": text}]}
    return _unsealed({"id": f"item_{name}", "type": "message", "status": "completed"} | item)
