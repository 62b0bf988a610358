"""What each GET of the API answers. These run off the event loop."""

from collections.abc import Callable
from functools import partial

from msgspec.structs import asdict

from proxy.dashboard import stopping
from proxy.dashboard.budgets import budget_states
from proxy.dashboard.query import NotFound, Query
from proxy.dashboard.timeline import timeline
from proxy.errors import UserError
from proxy.jsonio import JsonObject
from proxy.reports import totals as reports
from proxy.reports.avoidable import avoidable_costs
from proxy.reports.failures import failed_calls
from proxy.reports.figures import call_fields, checkpoint_fields, conversation_fields
from proxy.reports.quotas import quota_states
from proxy.spend.unpriced import no_price_notice
from proxy.store import Reader, Scope, Store

Answer = Callable[[Store, Query], JsonObject]
_OVERVIEW_ROWS = 6
_GROUPINGS: tuple[reports.By, ...] = ("model", "tag", "caller", "day", "conversation", "turn")


def overview(store: Store, query: Query) -> JsonObject:
    scope, zone = query.scope, query.zone
    with store.read() as reader:
        found = reports.report(reader, scope, ("model", "tag", "caller"), _OVERVIEW_ROWS, zone)
        models = [row["model"] for row in found["by_model"]]
        return found | {
            "timeline": timeline(reader, scope, models, query.now_ms, zone),
            "budgets": budget_states(reader, query.settings.budgets, query.now_ms),
            "unpriced_models": [
                {"model": model, "stand_in_model": stand_in, "notice": no_price_notice(model, stand_in)}
                for model, stand_in in reader.unpriced_models(scope).items()
            ],
            "quotas": quota_states(reader, query.now_ms),
            "stops": stopping.listing(store)["items"],
            "empty": reader.extent(Scope()) is None,
            "shadow": query.settings.shadow,
            "now_ms": query.now_ms,
        }


def report(store: Store, query: Query) -> JsonObject:
    by = query.choice("by", _GROUPINGS)
    with store.read() as reader:
        return query.page(partial(reports.rows_by, reader, by, query.scope, zone=query.zone))


def conversations(store: Store, query: Query) -> JsonObject:
    scope, order = query.scope, query.choice("order", ("cost", "recent"))

    def fetch(limit: int, offset: int) -> list[JsonObject]:
        if task := query.text("task"):
            names = reader.runs_of(task, limit, offset)
        elif order == "recent":
            names = reader.recent(scope, limit, offset)
        else:
            names = [name for name, _ in reader.costliest("conversation", scope, limit, offset)]
        return [
            _described(reader, row, scope)
            for row in reports.subject_rows(reader, "conversation", scope, names)
        ]

    with store.read() as reader:
        return query.page(fetch)


def _described(reader: Reader, row: JsonObject, scope: Scope) -> JsonObject:
    name = row["conversation"]
    found = reader.conversation(name)  # calls with no history, such as embeddings, have none
    compactions = reader.compactions(scope._replace(conversation=name))
    return row | (conversation_fields(found) if found else {}) | {"compactions": compactions}


def conversation(store: Store, query: Query) -> JsonObject:
    typed = query.required("name")
    with store.read() as reader:
        try:
            name = reader.resolve(typed)
        except UserError as fault:
            raise NotFound(str(fault)) from None
        return reports.conversation_report(reader, name) | {"now_ms": query.now_ms}


def calls(store: Store, query: Query) -> JsonObject:
    zone = query.zone
    with store.read() as reader:
        return query.page(
            lambda *page: [call_fields(call, zone) for call in reader.calls(query.scope, *page)]
        )


def avoidable(store: Store, query: Query) -> JsonObject:
    with store.read() as reader:
        found = avoidable_costs(reader, query.scope)
    return query.page(lambda limit, offset: found[offset : offset + limit])


def errors(store: Store, query: Query) -> JsonObject:
    own = query.choice("calls", ("clients", "all")) == "all"
    with store.read() as reader:
        return query.page(partial(failed_calls, reader, query.scope, own=own, zone=query.zone))


def checkpoint(store: Store, query: Query) -> JsonObject:
    found = store.checkpoint(query.required("id"))
    if found is None:
        raise NotFound("There is no such checkpoint; it may have been forgotten, or dropped as damaged.")
    return checkpoint_fields(found) | {"text": found.text, "summary": found.summary, "digest": found.digest}


def events(store: Store, query: Query) -> JsonObject:
    with store.read() as reader:
        return query.page(lambda *page: [asdict(event) for event in reader.events(query.scope, *page)])


def budgets(store: Store, query: Query) -> JsonObject:
    with store.read() as reader:
        return {"items": budget_states(reader, query.settings.budgets, query.now_ms), "next_offset": None}


def quotas(store: Store, query: Query) -> JsonObject:
    with store.read() as reader:
        return {"items": quota_states(reader, query.now_ms), "next_offset": None}


def stops(store: Store, query: Query) -> JsonObject:
    return stopping.listing(store)


ROUTES: dict[str, Answer] = {
    answer.__name__: answer
    for answer in (
        overview,
        report,
        conversations,
        conversation,
        calls,
        avoidable,
        errors,
        checkpoint,
        events,
        budgets,
        quotas,
        stops,
    )
}
