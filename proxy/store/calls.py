"""Writing the ledger's rows, and the events and scores that go with them."""

from collections.abc import Sequence

import msgspec
from msgspec.structs import astuple

from proxy import jsonio
from proxy.store import holdouts, rollups
from proxy.store.database import Session, Values, marks, storable
from proxy.store.records import CallRecord, EventRecord, ScoreRecord

COLUMNS: tuple[str, ...] = CallRecord.__struct_fields__
_COST_COLUMNS = [
    name for name in COLUMNS if name.endswith("_nanos") or name.startswith(("cost_", "stand_in_"))
]
_IDS_PER_QUERY = 1024
# The `|| ''` keeps SQLite from grouping along the index of all conversations.
_NOTE_CONVERSATIONS = """
    INSERT INTO conversations (name, task, first_ms, last_ms)
    SELECT name, max(task), min(at_ms), max(at_ms)
    FROM (SELECT conversation || '' AS name, CASE WHEN thread IN ('', 'main') THEN task ELSE '' END AS task,
        at_ms FROM calls WHERE seq > ? AND seq <= ?) AS added
    WHERE name <> '' GROUP BY name
    ON CONFLICT (name) DO UPDATE SET
        task = coalesce(nullif(conversations.task, ''), excluded.task),
        first_ms = CASE WHEN excluded.first_ms < conversations.first_ms
            THEN excluded.first_ms ELSE conversations.first_ms END,
        last_ms = CASE WHEN excluded.last_ms > conversations.last_ms
            THEN excluded.last_ms ELSE conversations.last_ms END"""


def load(session: Session, rest: str, values: Values) -> tuple[list[CallRecord], int]:
    """The rows that the rest of a query selects, oldest first, and the last one's `seq`."""
    page = f"(SELECT * FROM calls WHERE {rest}) AS page"
    rows = sorted(map(tuple, session.select(f"at_ms, seq, {', '.join(COLUMNS)}", page, values)))
    fields = [dict(zip(COLUMNS, row[2:], strict=True)) for row in rows]
    return msgspec.convert(fields, list[CallRecord], strict=False), rows[-1][1] if rows else 0


def add_calls(session: Session, calls: Sequence[CallRecord]) -> list[CallRecord]:
    """Insert those that are absent, and return them. The caller holds the ledger's lock."""
    absent = {call.id: call for call in reversed(calls)}
    ids = list(absent)
    for start in range(0, len(ids), _IDS_PER_QUERY):
        some = _padded(ids[start : start + _IDS_PER_QUERY])
        session.run(f"DELETE FROM holds WHERE id IN ({marks(len(some))})", some)
        for (known,) in session.select("id", f"calls WHERE id IN ({marks(len(some))})", some):
            del absent[known]
    new = [call for call in calls if absent.pop(call.id, None)]
    if new:
        last_seq = session.value("SELECT coalesce(max(seq), 0) FROM calls")
        rows = [(seq, *astuple(call)) for seq, call in enumerate(new, last_seq + 1)]
        session.insert("calls", ("seq", *COLUMNS), rows)
        # The upper bound tells both planners that these are few rows.
        added = [last_seq, last_seq + len(new)]
        rollups.add(session, "seq > ? AND seq <= ?", added)
        session.run(_NOTE_CONVERSATIONS, added)
        if any(call.holdout_group for call in new):
            holdouts.add(session, "seq > ? AND seq <= ?", added)
        for job in {call.job for call in new if call.job and call.usage_source != "none"}:
            _close_job(session, job)
    return new


def _close_job(session: Session, job: str) -> None:
    """The calls that began a job have no cost of their own, once its usage has a row."""
    awaiting = "job = ? AND job <> '' AND usage_source = 'none' AND cost_nanos IS NULL"
    for (call_id,) in session.select("id", f"calls WHERE {awaiting}", [job]):
        set_costs(session, [CallRecord(id=call_id, at_ms=0, cost_source="none", cost_nanos=0)])


def set_costs(session: Session, calls: Sequence[CallRecord]) -> None:
    """Give stored rows the costs that these have. The caller holds the ledger's lock."""
    ids = _padded([call.id for call in calls])
    which, changes = f"id IN ({marks(len(ids))})", ", ".join(f"{name} = ?" for name in _COST_COLUMNS)
    rollups.subtract(session, which, ids)
    holdouts.subtract(session, which, ids)
    for call in calls:
        costs = [getattr(call, name) for name in _COST_COLUMNS]
        session.run(f"UPDATE calls SET {changes} WHERE id = ?", [*costs, call.id])
    rollups.add(session, which, ids)
    holdouts.add(session, which, ids)


def _padded(ids: list[str]) -> list[str]:
    """Repeat an id up to a power of two, so that only a few different statements are ever compiled."""
    return ids + ids[:1] * ((1 << (len(ids) - 1).bit_length()) - len(ids))


def add_event(session: Session, event: EventRecord) -> bool:
    labels = [storable(text) for text in (event.id, event.kind, event.conversation, event.caller, event.tag)]
    sql = f"""INSERT INTO events (id, kind, conversation, caller, tag, at_ms, detail) VALUES ({marks(7)})
        ON CONFLICT DO NOTHING"""
    return session.run(sql, [*labels, event.at_ms, jsonio.dumps_spaced(event.detail, default=str)]) > 0


def set_score(session: Session, score: ScoreRecord) -> bool:
    """Store a score, and say whether that changed anything.

    One that is replayed never replaces a later one.
    """
    key = [score.conversation, score.call_id]
    stored = session.rows(
        "SELECT at_ms, score, success FROM scores WHERE conversation = ? AND call_id = ?", key
    )
    given = (score.at_ms, score.score, score.success)
    if stored and (stored[0][0] > score.at_ms or tuple(stored[0]) == given):
        return False
    session.run(
        f"""INSERT INTO scores (conversation, call_id, at_ms, score, success) VALUES ({marks(5)})
        ON CONFLICT (conversation, call_id)
        DO UPDATE SET at_ms = excluded.at_ms, score = excluded.score, success = excluded.success""",
        [*key, *given],
    )
    return True
