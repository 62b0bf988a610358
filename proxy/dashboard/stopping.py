"""The API's side of `pleat stop` and `pleat resume`."""

from collections.abc import Mapping

from msgspec.structs import asdict

from proxy import jsonio
from proxy.errors import UserError
from proxy.jsonio import JsonObject
from proxy.reports.periods import now_ms
from proxy.spend.stops import lifted_by
from proxy.store import Store
from proxy.store.records import Stop, StopKind
from proxy.text.lines import label

_NAMED: tuple[StopKind, ...] = ("conversation", "tag", "caller")


def is_from_another_site(headers: Mapping[str, str]) -> bool:
    """Whether a browser says that another origin's page made the request. No page can forge this header."""
    return headers.get("sec-fetch-site", "same-origin") != "same-origin"


def parse(body: bytes) -> tuple[StopKind, str]:
    """What a request's body names. Raises UserError."""
    try:
        fields = jsonio.as_object(jsonio.loads(body))
    except ValueError:
        fields = {}
    if len(fields) == 1:
        if fields.get("all") is True:
            return "total", ""
        for per in _NAMED:
            if isinstance(subject := fields.get(per), str) and subject:
                return per, label(subject)
    raise UserError('Send one of {"conversation": NAME}, {"tag": NAME}, {"caller": NAME} and {"all": true}.')


def listing(store: Store) -> JsonObject:
    return {"items": [asdict(stop) for stop in store.stops()], "next_offset": None}


def stop(store: Store, per: StopKind, subject: str) -> JsonObject:
    store.add_stop(Stop(per, subject, now_ms()))
    return listing(store)


def resume(store: Store, per: StopKind, subject: str) -> JsonObject:
    store.lift_stops(lifted_by(per, subject, store.stops()))
    return listing(store)
