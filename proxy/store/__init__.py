"""SQLite and PostgreSQL behind one interface."""

from proxy.store.claims import Cap
from proxy.store.database import StoreUnavailable
from proxy.store.opening import open_store
from proxy.store.reader import Reader, Scope
from proxy.store.store import Store

__all__ = ["Cap", "Reader", "Scope", "Store", "StoreUnavailable", "open_store"]
