"""What a key that Pleat holds may serve: calls to models, and the objects that the caller made."""

from proxy.server.inbound import Inbound
from proxy.server.refusal import ProxyError
from proxy.server.services import Services
from proxy.settings.model import matches
from proxy.wire.headers import NO_RETRY, RETRY_SOON
from proxy.wire.objects import is_model_call, object_in_path, objects_in_body

_OVERRIDES = ("x-http-method-override", "x-http-method", "x-method-override")
_REMEDY = 'To open a route to every client, add it to open_routes, as in open_routes = ["GET /files"].'


async def check_held_key(services: Services, inbound: Inbound, body: bytes) -> None:
    """Raise ProxyError unless this request may be sent with a key that Pleat holds."""
    http, route, caller = inbound.http, inbound.route, inbound.caller.name
    method = next(filter(None, map(http.headers.get, _OVERRIDES)), http.method)
    if any(matches(f"{method} {route.path}", opened) for opened in inbound.config.settings.open_routes):
        return
    if not ((route.wire and method == "POST") or is_model_call(method, route.path)):
        await _check_object(services, method, object_in_path(route.path), caller)
    if referred_to := objects_in_body(body):
        makers = await services.objects.makers(referred_to) or []  # an outage never fails a call to a model
        # An object that no caller made is the organisation's own, such as a shared vector store.
        if any(caller not in callers for callers in makers):
            raise _refusal("This request refers to an object that another caller made.")


async def _check_object(services: Services, method: str, object_id: str | None, caller: str) -> None:
    """Raise ProxyError unless the route makes an object, or is about one of the caller's."""
    if not object_id:
        if object_id is None or method != "POST":
            raise _refusal("Pleat's key serves only calls to models, and the objects that you have made.")
        return
    makers = await services.objects.makers([object_id])
    if makers and caller in makers[0]:
        return
    if makers is None or (not makers and services.accounting.queue.outage):
        message = "Pleat cannot tell whose object this is while its database is away. Try again."
        raise ProxyError(503, "database", message, RETRY_SOON)
    raise _refusal("You did not make this object through Pleat, so Pleat's key does not reach it.")


def _refusal(why: str) -> ProxyError:
    return ProxyError(403, "open_routes", f"{why} {_REMEDY}", NO_RETRY)
