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
from proxy.reports.holdout import holdout_report
from proxy.reports.quotas import quota_states
from proxy.settings import Settings
from proxy.spend.money import usd
from proxy.spend.unpriced import no_price_notice
from proxy.store import Grouping, Reader, Scope, Store
from proxy.upstream.routing import serving_vendor
from proxy.wire.registry import VENDORS

Answer = Callable[[Store, Query], JsonObject]
_OVERVIEW_ROWS = 6
_GROUPINGS: tuple[reports.By, ...] = ("model", "tag", "caller", "day", "conversation", "turn", "project")
_LABELS_OF_CALLS: tuple[Grouping, ...] = ("tag", "model", "caller")
_MOST_LABELS = 200


def overview(store: Store, query: Query) -> JsonObject:
    with store.read() as reader:
        scope, zone = query.scope, query.zone
        found = reports.report(reader, scope, ("model", "tag", "caller"), _OVERVIEW_ROWS, zone)
        models = [row["model"] for row in found["by_model"]]
        unpriced = reader.unpriced_models(scope) if found["totals"]["unpriced_calls"] else {}
        return found | {
            "timeline": timeline(reader, scope, found["totals"]["calls"], models, query.now_ms, zone),
            "budgets": _budgets(reader, scope, query),
            "unpriced_models": [
                {"model": model, "stand_in_model": stand_in, "notice": no_price_notice(model, stand_in)}
                for model, stand_in in unpriced.items()
            ],
            "quotas": quota_states(reader, query.now_ms),
            "stops": _titled_stops(reader, stopping.listing(store)["items"]),
            "empty": reader.extent(Scope()) is None,
            "client_key": _where_client_keys_go(query.settings),
            "shadow": query.settings.shadow,
            "has_holdout": query.settings.holdout_share > 0 or reader.has_holdout(),
            "now_ms": query.now_ms,
        }


def _where_client_keys_go(settings: Settings) -> dict[str, str | None]:
    """For each of two vendors' APIs: as the API key if Pleat holds the provider's, else in a header."""
    places: dict[str, str | None] = dict.fromkeys(("openai", "anthropic"))
    for name in places if settings.client_keys else ():
        vendor = serving_vendor(settings, VENDORS[name])
        holds_key = vendor and vendor.key_setting and getattr(settings, vendor.key_setting)
        places[name] = "api_key" if holds_key else "header"
    return places


def _titled_stops(reader: Reader, stops: list[JsonObject]) -> list[JsonObject]:
    names = [stop["subject"] if stop["per"] == "conversation" else "" for stop in stops]
    return _titled(reader, stops, names)


def _titled(reader: Reader, items: list[JsonObject], names: list[str] | None = None) -> list[JsonObject]:
    """The items with the titles of their conversations."""
    names = [item["conversation"] for item in items] if names is None else names
    described = reader.descriptions(names)
    return [item | {"title": described[name].title} for item, name in zip(items, names, strict=True)]


def report(store: Store, query: Query) -> JsonObject:
    by = query.choice("by", _GROUPINGS)
    with store.read() as reader:
        return query.page(partial(reports.rows_by, reader, by, query.scope, zone=query.zone))


def conversations(store: Store, query: Query) -> JsonObject:
    order = query.choice("order", ("cost", "recent"))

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
        scope = query.scope
        return query.page(fetch)


def _described(reader: Reader, row: JsonObject, scope: Scope) -> JsonObject:
    name = row["conversation"]
    found = reader.conversation(name)  # calls with no history, such as embeddings, have none
    compactions = reader.compactions(scope.within(name))
    threads = reader.sums("thread", scope.within(name), names=["cost_nanos"]) if found else {}
    costs = [sums.cost_nanos for thread, sums in threads.items() if thread.startswith("subagent")]
    subagents, nanos = len(costs), sum(costs)
    counts = {"compactions": compactions, "subagents": subagents, "subagents_usd": usd(nanos)}
    return row | (conversation_fields(found) if found else {}) | counts


def conversation(store: Store, query: Query) -> JsonObject:
    typed, match = query.required("name"), query.choice("match", ("start", "exact"))
    with store.read() as reader:
        try:
            found = reports.conversation_report(reader, typed if match == "exact" else reader.resolve(typed))
        except UserError as fault:
            raise NotFound(str(fault)) from None
        return found | {"now_ms": query.now_ms}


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


def holdout(store: Store, query: Query) -> JsonObject:
    with store.read() as reader:
        scope, is_on = query.scope, query.settings.holdout_share > 0
        return {"holdout": holdout_report(reader, scope, query.now_ms, is_on=is_on)}


def errors(store: Store, query: Query) -> JsonObject:
    own = query.choice("calls", ("clients", "all")) == "all"
    with store.read() as reader:
        fetch = partial(failed_calls, reader, query.scope, own=own, zone=query.zone)
        return query.page(lambda *page: _titled(reader, fetch(*page)))


def checkpoint(store: Store, query: Query) -> JsonObject:
    found = store.checkpoint(query.required("id"))
    if found is None:
        raise NotFound("There is no such checkpoint; it may have been forgotten, or dropped as damaged.")
    return checkpoint_fields(found) | {"text": found.text, "summary": found.summary, "digest": found.digest}


def events(store: Store, query: Query) -> JsonObject:
    with store.read() as reader:
        return query.page(lambda *page: _titled(reader, list(map(asdict, reader.events(query.scope, *page)))))


def budgets(store: Store, query: Query) -> JsonObject:
    with store.read() as reader:
        return {"items": _budgets(reader, query.scope, query), "next_offset": None}


def _budgets(reader: Reader, scope: Scope, query: Query) -> list[JsonObject]:
    return budget_states(reader, query.settings.budgets, query.now_ms, scope, query.budget_subjects)


def labels(store: Store, query: Query) -> JsonObject:
    scope = query.scope
    with store.read() as reader:
        return {
            per: [subject for subject, _ in reader.costliest(per, scope, _MOST_LABELS)]
            for per in _LABELS_OF_CALLS
        } | {"project": reader.projects(_MOST_LABELS)}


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
        holdout,
        errors,
        checkpoint,
        events,
        labels,
        budgets,
        quotas,
        stops,
    )
}
