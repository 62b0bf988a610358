"""The latest that providers have said of each caller's subscription."""

from proxy.store.database import Session
from proxy.store.records import QuotaRecord

_COLUMNS = ", ".join(QuotaRecord.__struct_fields__)


def set_quota(session: Session, quota: QuotaRecord) -> bool:
    """Store a reading, unless a later one is there. Says whether it did."""
    sql = f"""INSERT INTO quotas ({_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?)
        ON CONFLICT (caller, plan, window_minutes) DO UPDATE
        SET used_ppm = excluded.used_ppm, resets_at_ms = excluded.resets_at_ms, at_ms = excluded.at_ms
        WHERE excluded.at_ms > quotas.at_ms"""
    return session.run(sql, [getattr(quota, name) for name in QuotaRecord.__struct_fields__]) > 0


def quotas(session: Session) -> list[QuotaRecord]:
    """All readings, latest first."""
    sql = f"SELECT {_COLUMNS} FROM quotas ORDER BY at_ms DESC, caller, plan, window_minutes"
    return [QuotaRecord(*row) for row in session.rows(sql)]
