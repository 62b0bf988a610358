"""What is open without the token: routes, parameters and fields. Whatever is not named here is withheld.

Numbers and flags are figures, and pass in any object that does. A string, list or object that is not named
comes back empty, so that an answer keeps its form. Never name a field that can quote a conversation.
"""

from collections.abc import Mapping
from decimal import Decimal

from aiohttp import web

Shape = Mapping[str, "Shape"]
"""An object's open fields, each with the shape of the objects in it."""


def _shape(names: str = "", **nested: Shape) -> Shape:
    return {name: {} for name in names.split()} | nested


_ROW = _shape("conversation model billed_model tag caller day week month agent thread")
_FINDING = _shape("kind subject title remedy conversation call_id")
_STOP = _shape("per subject")
_QUOTA = _shape("plan window caller")
_SPENDER = _shape("subject state")
_BUDGET = _shape("name per only period action", subjects=_SPENDER, blocked=_SPENDER)
_CALL = _shape(
    "id time purpose conversation caller tag upstream api request_model response_model service_tier region "
    "usage_source compaction checkpoint_id outcome error_class advice cost_source cost_omits stand_in_model "
    "job subscription thread cache_miss_cause tool_set holdout_group trace_id provider_request_id"
)
_EVENT_DETAIL = _shape(
    "level method reason previous_caller advice budget per subject spent_usd limit_usd stand_in_model"
)
_MEASURE = _shape("name unit verdict", words=_shape("title held_out compacted finding range"))

ANSWERS: Mapping[str, Shape] = {
    "overview": _shape(
        "since until totals truncated",
        filters=_shape("tag model caller"),
        avoidable=_FINDING,
        by_model=_ROW,
        by_tag=_ROW,
        by_caller=_ROW,
        timeline=_shape("edges_ms cost_usd saved_usd calls errors", models=_shape("model cost_usd")),
        budgets=_BUDGET,
        unpriced_models=_shape("model stand_in_model notice"),
        quotas=_QUOTA,
        stops=_STOP,
        client_key=_shape("openai anthropic"),
    ),
    "report": _shape(items=_ROW),
    "conversations": _shape(items=_ROW),
    "conversation": _shape(
        "conversation model tag caller agent holdout_group totals",
        avoidable=_FINDING,
        threads=_ROW,
        checkpoints=_shape("id conversation call_id method reason", recalled=_shape("trigger")),
        scores=_shape("conversation call_id"),
    ),
    "calls": _shape(items=_CALL),
    "avoidable": _shape(items=_FINDING),
    "holdout": _shape(holdout=_shape("verdict headline notes conversations", measures=_MEASURE)),
    "errors": _shape(items=_CALL),
    "events": _shape(items=_shape("id kind conversation caller tag", detail=_EVENT_DETAIL)),
    "labels": _shape("tag model caller"),
    "budgets": _shape(items=_BUDGET),
    "quotas": _shape(items=_QUOTA),
    "stops": _shape(items=_STOP),
}
# A search or filter tells whether some text is stored, so parameters are closed by default too.
_PARAMETERS = _shape(
    "since until tz limit offset conversation tag model caller by order name match calls refused subjects"
)


def is_open(request: web.Request) -> bool:
    """Whether a request to the API may be answered without the token."""
    route = request.path.removeprefix("/pleat/api/")
    if request.method == "POST":
        return route == "scores"  # it takes a figure, and gives no text
    asked = {name for name, value in request.query.items() if value}
    return request.method in ("GET", "HEAD") and route in ANSWERS and asked <= _PARAMETERS.keys()


def open_part(value: object, shape: Shape | None) -> object:
    """A value with all emptied that its shape does not name. Without a shape, only a figure is left."""
    if value is None or isinstance(value, int | float | Decimal):
        return value
    if isinstance(value, str):
        return "" if shape is None else value
    if isinstance(value, list | tuple):
        return [] if shape is None else [open_part(item, shape) for item in value]
    if isinstance(value, dict):
        if shape and value.get("per") == "end_user":  # an end user's id can be a person's name
            shape = _without_subjects(shape)
        return {} if shape is None else {key: open_part(item, shape.get(key)) for key, item in value.items()}
    return None


def _without_subjects(shape: Shape) -> Shape:
    return {
        name: _without_subjects(inner) for name, inner in shape.items() if name not in ("subject", "only")
    }
