"""Keep what replies say of a subscription's quota."""

from collections.abc import Mapping

from proxy.spend.write_queue import WriteQueue
from proxy.store.records import QuotaRecord
from proxy.wire.quotas import read_quotas


def note_quotas(queue: WriteQueue, caller: str, headers: Mapping[str, str], now_ms: int) -> None:
    """Queue a record for each window in a reply's headers. Most replies have none."""
    for plan, window_minutes, used_share, resets_at_ms in read_quotas(headers):
        queue.append_soon(
            QuotaRecord(caller, plan, window_minutes, round(used_share * 10**6), resets_at_ms, now_ms)
        )
