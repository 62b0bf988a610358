"""What names a call: in its row, its budgets and its events."""

import os
import random

from msgspec import Struct

from proxy.store.records import HoldoutGroup, Purpose

# Quicker than the system's source, and apart from the one that a program around Pleat may seed.
_RANDOM = random.Random()
os.register_at_fork(after_in_child=_RANDOM.seed)


class Labels(Struct, frozen=True, kw_only=True):
    """The columns of a row that are known before the call is sent. `CallRecord` describes them."""

    id: str
    at_ms: int
    purpose: Purpose = "client"
    conversation: str = ""
    task: str = ""
    turn: int = 0
    thread: str = ""
    exchange: str = ""
    caller: str = ""
    tag: str = ""
    upstream: str = ""
    api: str = ""
    request_model: str = ""
    shadow: bool = False
    subscription: str = ""
    holdout_group: HoldoutGroup = ""
    holdout_ppm: int = 0
    holdout_due: bool = False


def new_call_id(at_ms: int) -> str:
    """A unique id. Ids sort by time, which keeps inserts at the end of the index."""
    return f"{at_ms:011x}{random_hex(14)}"


def random_hex(chars: int) -> str:
    """Digits for an id. They are no secret."""
    return _RANDOM.randbytes(chars // 2).hex()
