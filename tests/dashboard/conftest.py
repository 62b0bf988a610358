from tests.support.ledger import store, store_settings  # noqa: F401
from tests.support.postgres import postgres  # noqa: F401
