"""What a filtered report works out once, so that its many questions need not each apply the filters.

It changes no answer, only the time that answers take. What it keeps lasts as long as the snapshot.
"""

from proxy.store.database import Session, Values
from proxy.store.scope import QUARTER_MS, Matches, Scope, Sifted, described_by, missed_by

# The shares from which it pays to go by the others, as benchmarks/ledger.py has shown.
_MOST_CONVERSATIONS = 0.8
_MOST_SLICES = 0.6
_SAMPLED_STARTS = 400
_SAMPLED_EVERY_QUARTERS = 61  # a prime, so that the sample has every time of day


def with_matches(session: Session, scope: Scope) -> Scope:
    """The scope with the conversations that its project and search choose."""
    if scope.matches or scope.conversation is not None or (scope.project is None and not scope.search):
        return scope
    if scope.search and scope.project is None and _finds_most(session, scope.search):
        return scope._replace(matches=Matches(*session.keep_names(*missed_by(scope.search)), inverted=True))
    return scope._replace(matches=Matches(*session.keep_names(*scope.chosen_conversations())))


def sifted(session: Session, scope: Scope) -> Scope:
    """The scope with its matches, and with the slices that pass its filters or those that do not."""
    if scope.conversation is not None or not scope.is_filtered:
        return scope
    scope = with_matches(session, scope)
    passes, chosen = scope.slice_filters()
    passing = scope.has_few_matches or not _most_slices_pass(session, scope)
    wanted = passes if passing else f"NOT ({passes})"
    table, values = session.keep(
        f"SELECT * FROM slices WHERE start_ms >= ? AND start_ms < ? AND {wanted}",
        [scope.since_ms, scope.until_ms, *chosen],
    )
    return scope._replace(sifted=Sifted(table, values, scope.since_ms, scope.until_ms, passing))


def _finds_most(session: Session, search: str) -> bool:
    """By a sample, which is a random one where names are generated."""
    described, words = described_by(search)
    sample = f"(SELECT * FROM starts ORDER BY conversation LIMIT {_SAMPLED_STARTS}) AS sample"
    return _share(session, described, sample, words) > _MOST_CONVERSATIONS


def _most_slices_pass(session: Session, scope: Scope) -> bool:
    passes, chosen = scope.slice_filters()
    step_ms = QUARTER_MS * _SAMPLED_EVERY_QUARTERS
    sample = f"slices WHERE start_ms >= ? AND start_ms < ? AND start_ms / {step_ms} * {step_ms} = start_ms"
    return _share(session, passes, sample, [*chosen, scope.since_ms, scope.until_ms]) > _MOST_SLICES


def _share(session: Session, condition: str, table: str, values: Values) -> float:
    """The share of a table's rows that meet a condition."""
    sql = f"SELECT count(CASE WHEN {condition} THEN 1 END), count(*) FROM {table}"
    meeting, rows = session.rows(sql, values)[0]
    return meeting / rows if rows else 0.0
