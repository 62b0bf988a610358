"""What a filtered report works out once, so that its many questions need not each apply the filters.

It changes no answer, only the time that answers take. What it keeps lasts as long as the snapshot.
"""

from proxy.store.database import Session
from proxy.store.scope import QUARTER_MS, Matches, Scope, Sifted

_SAMPLED_EVERY_QUARTERS = 61  # a prime, so that the sample has every time of day


def with_matches(session: Session, scope: Scope) -> Scope:
    """The scope with the conversations that its project and search choose."""
    if scope.matches or scope.conversation is not None or (scope.project is None and not scope.search):
        return scope
    query, values, count = session.keep_names(*scope.chosen_conversations())
    return scope._replace(matches=Matches(query, values, count))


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


def _most_slices_pass(session: Session, scope: Scope) -> bool:
    """Whether over three fifths of a sample do. From there on, it pays to read the rollups as well."""
    passes, chosen = scope.slice_filters()
    step_ms = QUARTER_MS * _SAMPLED_EVERY_QUARTERS
    majority = session.value(
        f"""SELECT coalesce(sum(CASE WHEN {passes} THEN 2 ELSE -3 END), 0) FROM slices
        WHERE start_ms >= ? AND start_ms < ? AND start_ms / {step_ms} * {step_ms} = start_ms""",
        [*chosen, scope.since_ms, scope.until_ms],
    )
    return bool(majority > 0)
