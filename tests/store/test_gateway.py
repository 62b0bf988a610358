"""The event loop's way to the store."""

import threading
from contextlib import closing

from proxy.store import Store, StoreUnavailable
from proxy.store.gateway import StoreGateway
from tests.support.ledger import call


def spend_and_thread(store):
    return store.spent_nanos("total", "", 0), threading.current_thread()


async def test_a_read_sees_each_write_and_is_never_made_on_the_event_loop(store):
    with closing(StoreGateway(store)) as gateway:
        for calls in (1, 2, 3):
            store.write([call()])
            spent_nanos, thread = await gateway.read(spend_and_thread)
            assert spent_nanos == 1000 * calls
            assert thread is not threading.current_thread()


async def test_after_an_outage_reads_give_none_until_the_database_is_seen_to_work(store):
    def away(_):
        raise StoreUnavailable("away")

    with closing(StoreGateway(store)) as gateway:
        assert await gateway.read(away) is None
        assert await gateway.read(Store.stops) is None
        gateway.resume()
        assert await gateway.read(Store.stops) == []
