"""What each GET of the API answers. These run off the event loop."""

from collections.abc import Callable, Mapping, Sequence
from datetime import tzinfo
from decimal import Decimal
from functools import partial
from typing import Generic, TypeVar
from zoneinfo import ZoneInfo

from msgspec import Struct

from proxy.compaction import CheckpointRecord
from proxy.dashboard.budgets import BudgetState, budget_states
from proxy.errors import UserError
from proxy.ledger.costs import no_price_notice
from proxy.ledger.money import usd
from proxy.reports import totals as reports
from proxy.reports.avoidable import AvoidableCost, avoidable_costs
from proxy.reports.conversation import ConversationReport, conversation_report
from proxy.reports.failures import FailedCall, failed_calls
from proxy.reports.figures import Inline, LedgerRow
from proxy.reports.holdout import HoldoutReport, holdout_report
from proxy.reports.periods import HOUR_MS, MINUTE_MS, filtered, now_ms, parse_period, step_edges
from proxy.reports.status import QuotaState, quota_states
from proxy.reports.totals import Report, ReportRow
from proxy.settings import Settings
from proxy.store import DAY_MS, QUARTER_MS, Conversation, Grouping, Reader, Scope, Store, Sums, storable
from proxy.store.records import EventRecord, Stop
from proxy.upstream.routing import serving_vendor
from proxy.wire.registry import VENDORS

T = TypeVar("T")
Choice = TypeVar("Choice", bound=str)
_BUDGET_SUBJECTS = 3
_PAGE_ROWS = 50
_MAX_PAGE_ROWS = 1000
_MOST_STEPS = 100
_FINE_STEPS_MS = (1000, 5000, 15_000, MINUTE_MS, 5 * MINUTE_MS)
_STEPS_MS = (QUARTER_MS, HOUR_MS, 3 * HOUR_MS, DAY_MS, 7 * DAY_MS, 28 * DAY_MS)
_MOST_CALLS_FOR_FINE_STEPS = 20_000  # these are read row by row
_OVERVIEW_ROWS = 6
_MOST_LABELS = 200


class NotFound(UserError):
    """What the request names does not exist. It is answered with 404."""


class ApiPage(Struct, Generic[T]):
    """Some items of a list, and the `offset` of the next ones if there are more."""

    items: Sequence[T]
    next_offset: int | None = None


class Query:
    """A request's parameters. Its methods raise UserError for one that will not do."""

    def __init__(self, parameters: Mapping[str, str], settings: Settings) -> None:
        self._parameters = parameters
        self.settings = settings
        self.now_ms = now_ms()

    def text(self, name: str) -> str | None:
        return storable(self._parameters.get(name, "")) or None

    def required(self, name: str) -> str:
        if text := self.text(name):
            return text
        raise UserError(f"The parameter {name} is required; add it to the query.")

    def choice(self, name: str, choices: Sequence[Choice]) -> Choice:
        """A parameter that is one of `choices`. The first is the default."""
        given = (self.text(name) or choices[0]).lower()
        for choice in choices:
            if choice == given:
                return choice
        raise UserError(f"The parameter {name} is one of {', '.join(choices)}.")

    @property
    def zone(self) -> tzinfo | None:
        """The time zone in `tz`. None, the server's, where this machine does not know the browser's."""
        try:
            return ZoneInfo(self.text("tz") or "")
        except (KeyError, ValueError, OSError):
            return None

    @property
    def scope(self) -> Scope:
        period = parse_period(self.text("since"), self.text("until"), self.now_ms, self.zone)
        return filtered(
            period._replace(conversation=self.text("conversation")), self._parameters, self.text("q")
        )

    @property
    def budget_subjects(self) -> int:
        return self._number("subjects", _BUDGET_SUBJECTS, range(1, _MAX_PAGE_ROWS + 1))

    def page(self, fetch: Callable[[int, int], Sequence[T]]) -> ApiPage[T]:
        """The page that `limit` and `offset` ask for. `fetch` takes those two."""
        limit = self._number("limit", _PAGE_ROWS, range(1, _MAX_PAGE_ROWS + 1))
        offset = self._number("offset", 0, range(10**12))
        items = fetch(limit + 1, offset)
        return ApiPage(items[:limit], offset + limit if len(items) > limit else None)

    def _number(self, name: str, default: int, allowed: range) -> int:
        text = self.text(name) or str(default)
        if not (text.isdecimal() and len(text) < 20 and int(text) in allowed):
            raise UserError(f"The parameter {name} is a whole number from {allowed[0]} to {allowed[-1]}.")
        return int(text)


class ModelSeries(Struct):
    """One model's cost in each step."""

    model: str
    cost_usd: list[Decimal]


class Timeline(Struct):
    """The bounds of some steps, and the figures of each."""

    step_ms: int
    edges_ms: list[int]
    cost_usd: list[Decimal]
    saved_usd: list[Decimal]
    calls: list[int]
    errors: list[int]
    models: list[ModelSeries]


def timeline(
    reader: Reader, scope: Scope, calls: int, models: Sequence[str], now_ms: int, zone: tzinfo | None
) -> Timeline | None:
    """Spend in each step of a period that has so many calls.

    None for a period without calls. It leaves out the time before the ledger began.
    """
    ledger, extent = reader.extent(Scope()), reader.extent(scope)
    if not ledger or not extent:
        return None
    first_ms = max(scope.since_ms, ledger[0])
    # An idle present is shown, as long as it does not squeeze all that happened into a corner.
    last_ms = max(extent[1], min(scope.until_ms - 1, now_ms, 2 * extent[1] - first_ms))
    fine = _FINE_STEPS_MS if calls <= _MOST_CALLS_FOR_FINE_STEPS else ()
    fitting = (step_ms for step_ms in (*fine, *_STEPS_MS) if last_ms - first_ms <= step_ms * _MOST_STEPS)
    step_ms = next(fitting, _STEPS_MS[-1])
    edges = step_edges(first_ms, last_ms, step_ms, zone)
    by_model = reader.series(["model"], scope, edges, names=("cost_nanos", "saved_nanos", "calls", "errors"))
    steps, nothing = range(len(edges) - 1), Sums()
    by_step: list[list[Sums]] = [[] for _ in steps]
    for (_, step), sums in by_model.items():
        by_step[step].append(sums)
    totals = list(map(Sums.together, by_step))
    return Timeline(
        step_ms=step_ms,
        edges_ms=edges,
        cost_usd=[usd(sums.cost_nanos) for sums in totals],
        saved_usd=[usd(sums.saved_nanos) for sums in totals],
        calls=[sums.calls for sums in totals],
        errors=[sums.errors for sums in totals],
        models=[
            ModelSeries(model, [usd(by_model.get((model, step), nothing).cost_nanos) for step in steps])
            for model in models
        ],
    )


Answer = Callable[[Store, Query], Struct]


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
    end_user: list[str]
    project: list[str]


def overview(store: Store, query: Query) -> Overview:
    scope, zone, in_force = query.scope, query.zone, store.stops()
    with store.read() as reader:
        found = reports.report(reader, scope, [("model",), ("tag",), ("caller",)], _OVERVIEW_ROWS, zone)
        sums, models = found.totals, [str(row.labels["model"]) for row in found.rows(("model",))]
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
    by = reports.parse_groupings(query.text("by") or "model")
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
        found, own = reader.conversation(name, scope), scope.within(name)
        threads = reader.sums("thread", own, names=["cost_nanos"]) if found else {}
        costs = [sums.cost_nanos for thread, sums in threads.items() if thread.startswith("subagent")]
        return ListedConversation(row, found, len(costs), sum(costs))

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
    refused = query.choice("refused", ("false", "true")) == "true"

    def fetch(limit: int, offset: int) -> list[Titled[FailedCall]]:
        found = failed_calls(reader, query.scope, limit, offset, own=own, refused=refused, zone=query.zone)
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
    kinds: tuple[Grouping, ...] = ("tag", "model", "caller", "end_user", "project")
    with store.read() as reader:
        return FilterChoices(
            *([who for who, _ in reader.costliest(per, query.scope, _MOST_LABELS)] for per in kinds)
        )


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
