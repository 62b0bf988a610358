"""Models without a price: what to tell the user, and pricing their rows once there is one."""

from typing import NamedTuple

from msgspec.structs import replace

from proxy import jsonio
from proxy.spend.costs import priced
from proxy.store import Store
from proxy.store.records import CallRecord
from proxy.upstream.prices import Prices

_BATCH_ROWS = 256


class Repriced(NamedTuple):
    """What came of pricing the rows that lacked a price."""

    rows: int
    cost_nanos: int


def no_price_notice(model: str, stand_in: str) -> str:
    """That a model has no price, what follows from it, and the remedy."""
    meanwhile = (
        f"Budgets and compaction go by the prices of {stand_in}"
        if stand_in
        else "Budgets cannot count its calls, and refuse them unless budget_unpriced is allow"
    )
    return f"{model} has no price, so its cost is unknown. {meanwhile}. To mend that, {price_remedy(model)}."


def price_remedy(model: str) -> str:
    table = f"[models.{jsonio.dumps(model).decode()}]"
    return (
        "run `pleat prices --refresh`, or set price_as, or input_usd_per_mtok and output_usd_per_mtok, "
        f"under {table}; then run `pleat reload` and `pleat prices --reprice`"
    )


def reprice(store: Store, prices: Prices) -> Repriced:
    """Price the rows that have usage but no cost. Those that still have no price get today's stand-in."""
    prices.catalogue.load()
    rows = cost_nanos = after_seq = 0
    while True:
        with store.read() as reader:
            page, after_seq = reader.calls_without_price(after_seq, _BATCH_ROWS)
        if not page:
            return Repriced(rows, cost_nanos)
        changed = [new for old in page if (new := _priced_afresh(old, prices)) != old]
        if changed:
            store.set_costs(changed)
        costs = [row.cost_nanos for row in changed if row.cost_nanos is not None]
        rows, cost_nanos = rows + len(costs), cost_nanos + sum(costs)


def _priced_afresh(row: CallRecord, prices: Prices) -> CallRecord:
    new = priced(replace(row, stand_in_model="", stand_in_nanos=0), prices)
    # Other settings than the server's may not know the family. That must not give a budget its money back.
    return new if new.cost_nanos is not None or new.stand_in_model else row
