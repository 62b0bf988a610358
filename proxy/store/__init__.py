"""SQLite and PostgreSQL behind one interface.

Other packages use these names and three modules: `records` (what is stored), `gateway` (the store, for the
event loop) and `journal` (records that wait for the database).
"""

from proxy.store.copying import adopt_secret, copy_records
from proxy.store.database import StoreUnavailable, storable
from proxy.store.forgetting import Erasure, Forgotten
from proxy.store.holdouts import Compared, Sample, SizeSums
from proxy.store.opening import inspect_store, open_store
from proxy.store.reader import ALL, Assignment, Conversation, Description, Reader
from proxy.store.rollups import Grouping, Sums
from proxy.store.scope import DAY_MS, FOREVER_MS, QUARTER_MS, Scope
from proxy.store.sqlite import SQLITE_FILE
from proxy.store.store import Cap, Link, Store

__all__ = [
    "ALL",
    "DAY_MS",
    "FOREVER_MS",
    "QUARTER_MS",
    "SQLITE_FILE",
    "Assignment",
    "Cap",
    "Compared",
    "Conversation",
    "Description",
    "Erasure",
    "Forgotten",
    "Grouping",
    "Link",
    "Reader",
    "Sample",
    "Scope",
    "SizeSums",
    "Store",
    "StoreUnavailable",
    "Sums",
    "adopt_secret",
    "copy_records",
    "inspect_store",
    "open_store",
    "storable",
]
