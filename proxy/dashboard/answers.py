"""What each GET of the API answers. These run off the event loop."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, TypeVar

from msgspec import Struct

from proxy.compaction import CheckpointRecord
from proxy.dashboard.budgets import BudgetState, budget_states
from proxy.dashboard.query import ApiPage, NotFound, Query
from proxy.dashboard.timeline import Timeline, timeline
from proxy.errors import UserError
from proxy.reports import totals as reports
from proxy.reports.avoidable import AvoidableCost, avoidable_costs
from proxy.reports.conversation import ConversationReport, conversation_report
from proxy.reports.failures import FailedCall, failed_calls
from proxy.reports.figures import Inline, LedgerRow
from proxy.reports.holdout import HoldoutReport, holdout_report
from proxy.reports.status import QuotaState, quota_states
from proxy.reports.totals import Report, ReportRow
from proxy.settings import Settings
from proxy.spend.unpriced import no_price_notice
from proxy.store import Conversation, Grouping, Reader, Scope, Store
from proxy.store.records import EventRecord, Stop
from proxy.upstream.routing import serving_vendor
from proxy.wire.registry import VENDORS

T = TypeVar("T")
Answer = Callable[[Store, Query], Struct]
_OVERVIEW_ROWS = 6
_GROUPINGS: tuple[reports.By, ...] = ("model", "tag", "caller", "day", "conversation", "turn", "project")
_MOST_LABELS = 200


class Titled(Struct, Generic[T]):
    """An item with the title of its conversation."""

    item: Inline[T]
    title: str


class UnpricedModel(Struct):
    """A model whose calls were booked without a price."""

    model: str
    stand_in_model: str
    notice: str


class Overview(Struct):
    """The figures of the first page."""

    report: Inline[Report]
    timeline: Timeline | None
    budgets: list[BudgetState]
    unpriced_models: list[UnpricedModel]
    quotas: list[QuotaState]
    stops: list[Titled[Stop]]
    empty: bool
    client_key: dict[str, str | None]
    shadow: bool
    has_holdout: bool
    now_ms: int


class ListedConversation(Struct):
    """A conversation's row in a list."""

    row: Inline[ReportRow]
    conversation: Inline[Conversation | None]
    """None for the calls that have no history, such as embeddings."""
    compactions: int
    subagents: int
    subagents_nanos: int


class ConversationAnswer(Struct):
    report: Inline[ConversationReport]
    now_ms: int


class HoldoutAnswer(Struct):
    holdout: HoldoutReport | None


class CheckpointAnswer(Struct):
    checkpoint: Inline[CheckpointRecord]
    text: str
    summary: str
    digest: str


class FilterChoices(Struct):
    tag: list[str]
    model: list[str]
    caller: list[str]
    project: list[str]


def overview(store: Store, query: Query) -> Overview:
    scope, zone, in_force = query.scope, query.zone, store.stops()
    with store.read() as reader:
        found = reports.report(reader, scope, ("model", "tag", "caller"), _OVERVIEW_ROWS, zone)
        sums, models = found.totals.sums, [str(row.labels["model"]) for row in found.rows("model")]
        unpriced = reader.unpriced_models(scope) if sums.unpriced_calls else {}
        return Overview(
            report=found,
            timeline=timeline(reader, scope, sums.calls, models, query.now_ms, zone),
            budgets=_budgets(reader, query),
            unpriced_models=[UnpricedModel(*pair, no_price_notice(*pair)) for pair in unpriced.items()],
            quotas=quota_states(reader, query.now_ms),
            stops=_titled(reader, in_force, lambda stop: stop.subject if stop.per == "conversation" else ""),
            empty=reader.extent(Scope()) is None,
            client_key=_where_client_keys_go(query.settings),
            shadow=query.settings.shadow,
            has_holdout=query.settings.holdout_share > 0 or reader.has_holdout(),
            now_ms=query.now_ms,
        )


def _where_client_keys_go(settings: Settings) -> dict[str, str | None]:
    """For each of two vendors' APIs: as the API key if Pleat holds the provider's, else in a header."""
    places: dict[str, str | None] = dict.fromkeys(("openai", "anthropic"))
    for name in places if settings.client_keys else ():
        vendor = serving_vendor(settings, VENDORS[name])
        holds_key = vendor and vendor.key_setting and getattr(settings, vendor.key_setting)
        places[name] = "api_key" if holds_key else "header"
    return places


def _titled(reader: Reader, items: Sequence[T], conversation_of: Callable[[T], str]) -> list[Titled[T]]:
    described = reader.descriptions(list(map(conversation_of, items)))
    return [Titled(item, described[conversation_of(item)].title) for item in items]


def report(store: Store, query: Query) -> ApiPage[ReportRow]:
    by = query.choice("by", _GROUPINGS)
    with store.read() as reader:
        return query.page(partial(reports.rows_by, reader, by, query.scope, zone=query.zone))


def conversations(store: Store, query: Query) -> ApiPage[ListedConversation]:
    order, scope = query.choice("order", ("cost", "recent")), query.scope

    def fetch(limit: int, offset: int) -> list[ListedConversation]:
        if task := query.text("task"):
            names = reader.runs_of(task, limit, offset)
        elif order == "recent":
            names = reader.recent(scope, limit, offset)
        else:
            names = [name for name, _ in reader.costliest("conversation", scope, limit, offset)]
        return list(map(listed, names, reports.subject_rows(reader, "conversation", scope, names)))

    def listed(name: str, row: ReportRow) -> ListedConversation:
        found, own = reader.conversation(name), scope.within(name)
        threads = reader.sums("thread", own, names=["cost_nanos"]) if found else {}
        costs = [sums.cost_nanos for thread, sums in threads.items() if thread.startswith("subagent")]
        return ListedConversation(row, found, reader.compactions(own), len(costs), sum(costs))

    with store.read() as reader:
        return query.page(fetch)


def conversation(store: Store, query: Query) -> ConversationAnswer:
    typed, match = query.required("name"), query.choice("match", ("start", "exact"))
    with store.read() as reader:
        try:
            name = typed if match == "exact" else reader.resolve(typed)
            return ConversationAnswer(conversation_report(reader, name), query.now_ms)
        except UserError as fault:
            raise NotFound(str(fault)) from None


def calls(store: Store, query: Query) -> ApiPage[LedgerRow]:
    scope, zone = query.scope, query.zone
    with store.read() as reader:
        return query.page(lambda *page: [LedgerRow.of(call, zone) for call in reader.calls(scope, *page)])


def avoidable(store: Store, query: Query) -> ApiPage[AvoidableCost]:
    with store.read() as reader:
        found = avoidable_costs(reader, query.scope)
    return query.page(lambda limit, offset: found[offset : offset + limit])


def holdout(store: Store, query: Query) -> HoldoutAnswer:
    is_on = query.settings.holdout_share > 0
    with store.read() as reader:
        return HoldoutAnswer(holdout_report(reader, query.scope, query.now_ms, is_on=is_on))


def errors(store: Store, query: Query) -> ApiPage[Titled[FailedCall]]:
    own = query.choice("calls", ("clients", "all")) == "all"

    def fetch(limit: int, offset: int) -> list[Titled[FailedCall]]:
        found = failed_calls(reader, query.scope, limit, offset, own=own, zone=query.zone)
        return _titled(reader, found, lambda failed: failed.row.call.conversation)

    with store.read() as reader:
        return query.page(fetch)


def checkpoint(store: Store, query: Query) -> CheckpointAnswer:
    found = store.checkpoint(query.required("id"))
    if found is None:
        raise NotFound("There is no such checkpoint; it may have been forgotten, or dropped as damaged.")
    return CheckpointAnswer(found, found.text, found.summary, found.digest)


def events(store: Store, query: Query) -> ApiPage[Titled[EventRecord]]:
    def fetch(limit: int, offset: int) -> list[Titled[EventRecord]]:
        return _titled(reader, reader.events(query.scope, limit, offset), lambda event: event.conversation)

    with store.read() as reader:
        return query.page(fetch)


def budgets(store: Store, query: Query) -> ApiPage[BudgetState]:
    with store.read() as reader:
        return ApiPage(_budgets(reader, query))


def _budgets(reader: Reader, query: Query) -> list[BudgetState]:
    return budget_states(reader, query.settings.budgets, query.now_ms, query.scope, query.budget_subjects)


def labels(store: Store, query: Query) -> FilterChoices:
    def costliest(per: Grouping) -> list[str]:
        return [subject for subject, _ in reader.costliest(per, query.scope, _MOST_LABELS)]

    with store.read() as reader:
        projects = reader.projects(_MOST_LABELS)
        return FilterChoices(costliest("tag"), costliest("model"), costliest("caller"), projects)


def quotas(store: Store, query: Query) -> ApiPage[QuotaState]:
    with store.read() as reader:
        return ApiPage(quota_states(reader, query.now_ms))


def stops(store: Store, query: Query) -> ApiPage[Stop]:
    return ApiPage(store.stops())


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
