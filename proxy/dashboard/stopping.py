"""The API's side of `pleat stop` and `pleat resume`."""

from collections.abc import Mapping

from proxy import jsonio
from proxy.dashboard.query import ApiPage
from proxy.errors import UserError
from proxy.reports.periods import now_ms
from proxy.spend.labels import label
from proxy.spend.stops import lifted_by
from proxy.store import Store
from proxy.store.records import Stop, StopKind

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


def stop(store: Store, per: StopKind, subject: str) -> ApiPage[Stop]:
    store.add_stop(Stop(per, subject, now_ms()))
    return ApiPage(store.stops())


def resume(store: Store, per: StopKind, subject: str) -> ApiPage[Stop]:
    store.lift_stops(lifted_by(per, subject, store.stops()))
    return ApiPage(store.stops())
