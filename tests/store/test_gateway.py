"""The event loop's way to the store."""

import asyncio
import sqlite3
import threading
from contextlib import closing

from proxy.settings import Settings
from proxy.store import open_store
from proxy.store.gateway import StoreGateway
from tests.support.ledger import call


def spend_and_thread(store):
    return store.spent_nanos("total", "", 0), threading.current_thread()


async def test_a_glance_sees_each_write_and_leaves_the_loop_only_for_a_server(store, store_settings):
    with closing(StoreGateway(store)) as gateway:
        for calls in (1, 2, 3):
            store.write([call()])
            spent_nanos, thread = await gateway.read_inline(spend_and_thread)
            assert spent_nanos == 1000 * calls == (await gateway.read(spend_and_thread))[0]
            assert (thread is threading.current_thread()) == (not store_settings.database)


async def test_a_glance_at_a_file_that_cannot_be_read_yet_waits_off_the_loop(tmp_path):
    settings = Settings(data_dir=tmp_path)
    with open_store(settings) as store:
        store.write([call()])
    with closing(sqlite3.connect(tmp_path / "pleat.db", isolation_level=None)) as other:
        other.execute("PRAGMA journal_mode = DELETE")  # in which a writer shuts readers out
        with open_store(settings, create=False) as store, closing(StoreGateway(store)) as gateway:
            other.execute("BEGIN EXCLUSIVE")
            asyncio.get_running_loop().call_soon(other.execute, "COMMIT")
            spent_nanos, thread = await gateway.read_inline(spend_and_thread)
    assert spent_nanos == 1000
    assert thread is not threading.current_thread()
