"""The checks of the settings, storage and upstreams. Nothing is written, downloaded or paid for."""

import asyncio
import os
from collections.abc import Iterator, Mapping

from proxy.checkup.finding import CheckResult
from proxy.checkup.model_facts import price_finding, tokenizer_finding, window_findings
from proxy.checkup.upstream_probe import UpstreamProbe
from proxy.cli import output
from proxy.errors import UserError
from proxy.model_calls import Endpoint, EndpointResolver
from proxy.server.access import check_keys_are_guarded
from proxy.server.runtime.sockets import is_own_address
from proxy.settings import Settings
from proxy.store import SQLITE_FILE, inspect_store
from proxy.upstream.catalogue import REFRESHED_FILE, Catalogue
from proxy.upstream.client import UpstreamClient
from proxy.upstream.prices import Prices
from proxy.upstream.routing import is_loopback
from proxy.upstream.windows import Windows


async def check(settings: Settings, model: str | None, environ: Mapping[str, str]) -> list[CheckResult]:
    """Run every check, and return the findings in the order of the report."""
    storage = [_data_folder(settings), _database(settings)]
    try:
        resolver, client = EndpointResolver(settings, environ), UpstreamClient(settings)
    except UserError as fault:
        return [CheckResult("Settings", "problem", str(fault)), *storage]
    of_settings = list(_settings(settings, resolver)) or [CheckResult("Settings", "ok", "valid.")]
    try:
        remote = await _upstreams(settings, resolver, client, model)
    finally:
        await client.close()
    return [*of_settings, *storage, *remote, tokenizer_finding(settings)]


def _settings(settings: Settings, resolver: EndpointResolver) -> Iterator[CheckResult]:
    try:
        check_keys_are_guarded(settings, resolver.router)
    except UserError as fault:
        yield CheckResult("Settings", "problem", str(fault))
    if settings.recall_folder and not settings.recall_folder.is_dir():
        text = f"recall_folder: {settings.recall_folder} is not a folder; check the path."
        yield CheckResult("Settings", "problem", text)
    if not is_loopback(settings.host) and not settings.admin_token:
        yield CheckResult(
            "Settings", "note", "beyond loopback, the dashboard is off until admin_token is set."
        )


def _data_folder(settings: Settings) -> CheckResult:
    folder = settings.data_dir.absolute()
    # Unlike Path.exists, this does not raise for a folder that may not be entered.
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    fix = "choose a writable folder with --data-dir"
    if not os.access(nearest, os.F_OK) or not nearest.is_dir():
        return CheckResult("Data folder", "problem", f"{nearest} is not a folder; {fix}.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        return CheckResult("Data folder", "problem", f"{nearest} is read-only for this user; {fix}.")
    state = "is writable" if nearest == folder else "will be made at the first start"
    return CheckResult("Data folder", "ok", f"{folder} {state}.")


def _database(settings: Settings) -> CheckResult:
    try:
        location, exists, outdated, calls = inspect_store(settings)
    except UserError as fault:
        return CheckResult("Database", "problem", str(fault))
    if not exists:
        return CheckResult("Database", "ok", f"{location} will be set up at the first start.")
    if not settings.database and not os.access(settings.data_dir / SQLITE_FILE, os.W_OK):
        return CheckResult("Database", "problem", f"{location} is read-only for this user; change its owner.")
    text = f"{location} holds {output.count(calls, 'call')}."
    if outdated:
        text += " It will be migrated at the next start or report, and older releases cannot open it then."
    return CheckResult("Database", "ok", text)


async def _upstreams(
    settings: Settings, resolver: EndpointResolver, client: UpstreamClient, model: str | None
) -> list[CheckResult]:
    endpoints = [resolver.for_model(model)] if model else upstreams_in_use(resolver)
    for url in (endpoint.upstream.base_url for endpoint in endpoints):
        if is_own_address(url, settings.host, settings.port):
            text = f"{url} is Pleat's own address; give the provider's URL as the upstream."
            return [CheckResult("Upstream", "problem", text)]
    probes = [UpstreamProbe(client, endpoint) for endpoint in endpoints]
    found = list(await asyncio.gather(*(probe.upstream() for probe in probes)))
    served = probes[0].served
    if not model and len(probes) == 1 and served and len(served.names) == 1:
        model = served.names[0]
    if not model:
        return [
            *found,
            CheckResult("Model", "note", "run `pleat check MODEL` for a model's window and prices."),
        ]
    reachable = found[0].level != "problem"
    if reachable:
        found.append(await probes[0].model(model))
    return found + await _model(settings, client, endpoints[0], model, asks_server=reachable)


def upstreams_in_use(resolver: EndpointResolver) -> list[Endpoint]:
    """The upstreams worth checking.

    Those that the user named. Failing that, the built-in ones that have a key, or else the default.
    """
    router = resolver.router
    every = [resolver.to(upstream) for upstream in (*router.upstreams, router.summarizer) if upstream]
    named = [
        endpoint
        for endpoint in every
        if not resolver.is_unconfigured(endpoint.upstream) or endpoint.upstream.key
    ]
    if any(endpoint.upstream != router.summarizer for endpoint in named):
        return named
    assumed = [endpoint for endpoint in every if endpoint not in named]
    return ([endpoint for endpoint in assumed if endpoint.key_variable] or assumed[:1]) + named


async def _model(
    settings: Settings, client: UpstreamClient, endpoint: Endpoint, model: str, *, asks_server: bool
) -> list[CheckResult]:
    catalogue, for_model = Catalogue(settings.data_dir), settings.for_model(model, endpoint.upstream.name)
    catalogue.load()
    windows = Windows(settings, client, catalogue)
    if asks_server and (probe := windows.discover(endpoint.target, model, for_model, "")):
        await probe
    found = window_findings(
        settings, model, endpoint.upstream, windows.find(endpoint.target, model, for_model, "", 0)
    )
    found.append(price_finding(settings, model, endpoint.upstream, Prices(settings, catalogue)))
    if catalogue.ignores_refreshed:
        path = settings.data_dir / REFRESHED_FILE
        text = f"{path} is unreadable and is not used; run `pleat prices --refresh` or `--reset`."
        found.append(CheckResult("Prices", "note", text))
    return found
