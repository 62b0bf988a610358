"""The public form of the ledger's figures, shared by reports, exports and the API. Dollars are exact."""

from datetime import tzinfo
from functools import cache

from msgspec import Struct
from msgspec.structs import asdict, astuple

from proxy.compaction import CheckpointRecord
from proxy.jsonio import JsonObject, dumps_decimals
from proxy.reports.periods import iso
from proxy.spend.money import plain_number, usd
from proxy.store import Conversation, Sums
from proxy.store.records import CallRecord

_UNPUBLISHED = ("prefix", "result_hashes", "layout", "text", "summary", "digest", "details")


@cache
def _public_names(kind: type[Struct]) -> tuple[list[str], list[str]]:
    """The names of all fields, and of those that hold money."""
    names = [name.replace("_nanos", "_usd") for name in kind.__struct_fields__]
    return names, [name for name in names if name.endswith("_usd")]


def _in_dollars(record: Struct) -> JsonObject:
    names, money = _public_names(type(record))
    fields = dict(zip(names, astuple(record), strict=True))
    for name in money:
        if fields[name] is not None:
            fields[name] = usd(fields[name])
    return fields


def sums_fields(sums: Sums) -> JsonObject:
    fields = _in_dollars(sums)
    fields["input_tokens"] = sums.input_tokens
    fields["cached_tokens"] = fields.pop("cache_read_tokens")
    fields["cache_hit_rate"] = (
        round(sums.cache_read_tokens / sums.input_tokens, 4) if sums.input_tokens else None
    )
    return fields


def call_fields(call: CallRecord, zone: tzinfo | None = None) -> JsonObject:
    fields = {"id": call.id, "time": iso(call.at_ms, zone)} | _in_dollars(call)
    del fields["exchange"], fields["unused_tools"]
    return fields


def conversation_fields(conversation: Conversation) -> JsonObject:
    fields = conversation._asdict()
    return {"conversation": fields.pop("name")} | fields


def checkpoint_fields(checkpoint: CheckpointRecord) -> JsonObject:
    """A checkpoint's public fields, without its texts."""
    fields = {name: value for name, value in asdict(checkpoint).items() if name not in _UNPUBLISHED}
    ratio = round(checkpoint.tokens_after / checkpoint.tokens_before, 4) if checkpoint.tokens_before else None
    return fields | {"ratio": ratio, "recalled": [_unfolded(item) for item in checkpoint.recalled]}


def _unfolded(item: JsonObject) -> JsonObject:
    """One thing that an unfolding brought back. Only a passage, which a search has ranked, has a score."""
    trigger, score = item.get("trigger", "recall"), item.get("score")
    is_passage = trigger == "recall" or (trigger == "request" and score not in (0, 1))
    return item | {"trigger": trigger, "score": score if is_passage else None}


def to_json(document: object, *, indent: bool = False) -> bytes:
    """A public document as JSON, with its dollars as exact numbers."""
    return dumps_decimals(document, plain_number, indent=indent)
