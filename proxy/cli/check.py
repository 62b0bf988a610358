"""`pleat check`: would the proxy work with these settings? Nothing is written, downloaded or paid for."""

import asyncio
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from decimal import Decimal
from difflib import get_close_matches
from pathlib import Path
from typing import Literal
from urllib.parse import quote

import click
from rich.table import Table
from rich.text import Text

from proxy import jsonio
from proxy.cli import output
from proxy.cli.options import COMPACTION, STORE, UPSTREAM, json_flag, with_settings
from proxy.compaction import hard_limit_tokens
from proxy.compactor.endpoints import Endpoint, EndpointResolver
from proxy.errors import UserError
from proxy.history.tokens import VOCABULARY, Tokenizer, VocabularyMissing
from proxy.ledger.costs import no_price_notice, price_remedy
from proxy.ledger.money import plain_number
from proxy.ledger.rows import random_hex
from proxy.ledger.webhook import post
from proxy.locations import settings_files, user_file
from proxy.logs import log_errors_only
from proxy.reports.periods import now_ms
from proxy.server.access import check_keys_are_guarded
from proxy.server.sockets import is_own_address
from proxy.settings import Settings, Threshold
from proxy.store import SQLITE_FILE, inspect_store
from proxy.upstream.catalogue import REFRESHED_FILE, Catalogue
from proxy.upstream.client import TransportError, UpstreamClient
from proxy.upstream.failures import Failure, classify, describe_exception
from proxy.upstream.limits import Limit
from proxy.upstream.model_facts import KnownModels, ModelFacts
from proxy.upstream.prices import Prices, Rates
from proxy.upstream.routing import Upstream, is_loopback
from proxy.upstream.target import Target
from proxy.wire.errors import read_error
from proxy.wire.listings import Served, served_models
from proxy.wire.reply import NANOS_PER_USD

Level = Literal["ok", "note", "problem"]
_PATIENCE_SECONDS = 10
_PAGE_BYTES = 2**24
_NO_SUCH_ROUTE = (404, 405, 501)
_NAMES_SHOWN = 5
_STYLES = {"ok": "green", "note": "yellow", "problem": "bold red"}


@dataclass(frozen=True, slots=True)
class CheckResult:
    """What one check found."""

    subject: str
    level: Level
    text: str


@dataclass(frozen=True, slots=True)
class _ProbeReply:
    """An upstream's answer to a probe."""

    status: int
    body: bytes

    @property
    def content(self) -> object:
        """The parsed body. None unless it is a success, in JSON."""
        try:
            return jsonio.loads(self.body) if self.status == 200 else None
        except ValueError:
            return None

    @property
    def served(self) -> Served | None:
        return served_models(self.content)


class UpstreamProbe:
    """Checks one upstream, and then whether it serves a model."""

    def __init__(self, client: UpstreamClient, endpoint: Endpoint) -> None:
        self._client, self._endpoint, self._upstream = client, endpoint, endpoint.upstream
        self.served: Served | None = None

    async def upstream(self) -> CheckResult:
        level: Level = "problem"
        try:
            level, text = await self._verdict()
        except TransportError as fault:
            text = f"cannot be reached: {describe_exception(fault)}; {Failure.NETWORK.advice}."
        except ValueError:
            text = "cannot be asked: its URL or key holds a line break or the like; retype it."
        return CheckResult("Upstream", level, f"{self._upstream.base_url} {text}")

    async def model(self, model: str) -> CheckResult:
        served, where = self.served, self._upstream.base_url
        if served is None:
            return CheckResult("Model", "note", f"{model}: there is no list of models to look it up in.")
        if served.has(model) or await self._knows_alias(model):
            return CheckResult("Model", "ok", f"{model} is served by {where}.")
        if not served.exhaustive:
            return CheckResult(
                "Model", "note", f"{model} is not listed, but {where} may take other names too."
            )
        if close := get_close_matches(model, served.names, 1):
            advice = f"did you mean {close[0]}?"
        elif served.names:
            more = f" or {len(served.names) - _NAMES_SHOWN} more" if served.names[_NAMES_SHOWN:] else ""
            advice = f"use one of {', '.join(served.names[:_NAMES_SHOWN])}{more}."
        else:
            advice = "it has none yet, so load one there."
        return CheckResult("Model", "problem", f"{where} does not list the model {model}; {advice}")

    async def _verdict(self) -> tuple[Level, str]:
        page = await self._deciding_page(self._upstream)
        variable = self._endpoint.key_variable
        if _is_no_api(page):
            return "problem", await self._why_no_api()
        if 300 <= page.status < 400:
            return "problem", "redirects, and Pleat follows no redirect; use the final URL (https, perhaps)."
        if page.status in (401, 403) and not variable:
            return "note", f"answers, and wants a key; to try one, {self._endpoint.key_advice}."
        failure = classify(page.status, read_error(page.body)) if page.status != 200 else None
        if failure is Failure.AUTHENTICATION:
            return "problem", f"refused the key in {variable}; export a valid key for this provider there."
        if failure not in (None, Failure.VALIDATION):
            level: Level = "note" if failure is Failure.RATE_LIMIT else "problem"
            return level, f"answers with status {page.status}: {failure.advice}."
        return "ok", f"answers, and did not refuse the key in {variable}." if variable else "answers."

    async def _deciding_page(self, upstream: Upstream) -> _ProbeReply:
        wire = self._endpoint.wire
        call_path = wire.call_path(wire.vendor.probe_model or "")
        if not wire.vendor.models_path:
            return await self._fetch(upstream, call_path, b"{}")
        listing = await self._fetch(upstream, wire.vendor.models_path)
        self.served = listing.served
        keyless = self.served and not self._endpoint.key_variable
        if 300 <= listing.status < 400 or keyless or wire.vendor.probe_model is None:
            return listing
        # Some servers have no list, show it to anyone, or keep it from a key that may still call. A call
        # that has no model and no messages tells more, and there is nothing in it to bill.
        call = await self._fetch(upstream, call_path, b"{}")
        if self.served:
            return call if call.status in (401, 402) else listing
        return listing if _is_no_api(call) and listing.status in (401, 403) else call

    async def _why_no_api(self) -> str:
        base = self._upstream.base_url
        if not base.endswith("/v1") and self._endpoint.wire.vendor.version == "/v1":
            page = await self._deciding_page(replace(self._upstream, base_url=f"{base}/v1"))
            self.served = None
            if not _is_no_api(page):
                return f"lacks its /v1; write {base}/v1."
        return "answers, but not as a model API; copy the base URL from the provider's documentation."

    async def _knows_alias(self, model: str) -> bool:
        models_path = self._endpoint.wire.vendor.models_path.partition("?")[0]
        try:
            page = await self._fetch(self._upstream, f"{models_path}/{quote(model, errors='replace')}")
        except TransportError:
            return False
        described = jsonio.as_object(page.content)
        return bool(described) and page.served is None and not self._endpoint.wire.error_in(described)

    async def _fetch(self, upstream: Upstream, path: str, body: bytes | None = None) -> _ProbeReply:
        url = upstream.own_url(self._endpoint.wire.vendor, path)
        target = Target(upstream, url, self._endpoint.target.for_internal_call("check").headers)
        async with (
            asyncio.timeout(_PATIENCE_SECONDS),
            await self._client.send(target, body, method="POST" if body else "GET") as reply,
        ):
            read = bytearray()
            while len(read) < _PAGE_BYTES and (chunk := await reply.content.readany()):
                read += chunk
            return _ProbeReply(reply.status, bytes(read))


def _is_no_api(page: _ProbeReply) -> bool:
    """Whether the answer to an empty call shows that this is no model API.

    A web site answers anything with 200, and a model API refuses an empty call.
    """
    return page.status in _NO_SUCH_ROUTE or (page.status == 200 and page.served is None)


def _window_findings(
    settings: Settings, model: str, upstream: Upstream, window: Limit | None
) -> list[CheckResult]:
    for_model = settings.for_model(model, upstream.name)
    usable = window.usable(0) if window else None
    if window is None:
        text = "unknown, so Pleat learns it from the first overflow error; set context_window to say it now."
    else:
        source = _table_with("context_window", settings, model, upstream) or window.source
        text = f"{window.amount:,} tokens, from {source}. Usable input: {usable:,}"
        text += "." if usable == window.amount else ", or the window less a request's own reply limit."
    threshold = for_model.threshold or Threshold()
    limit = hard_limit_tokens(usable, threshold)
    named = f"{threshold}, from {_table_with('threshold', settings, model, upstream) or 'the defaults'}."
    rule = (
        f"At most {limit:,} tokens are forwarded" if limit else "There is no limit until the window is known"
    )
    rule += "; Pleat compacts sooner where that saves money." if threshold == Threshold() else "."
    if threshold.is_off:
        rule = "No request is changed."
    return [
        CheckResult("Window", "ok" if window else "note", text),
        CheckResult("Threshold", "ok" if limit else "note", f"{named} {rule}"),
    ]


def _price_finding(settings: Settings, model: str, upstream: Upstream, prices: Prices) -> CheckResult:
    price, for_model = prices.likely(upstream.name, model, now_ms()), settings.for_model(model, upstream.name)
    if price and price.stand_in:
        rates = f"The stand-in: {_rates(price.base)} for a million tokens."
        return CheckResult("Prices", "note", f"{no_price_notice(model, price.stand_in)} {rates}")
    if price is None:
        fix = price_remedy(model)
        if for_model.price_as:
            return CheckResult(
                "Prices", "problem", f"price_as names {for_model.price_as}, which has none; {fix}."
            )
        has_cap = any(budget.action == "refuse" for budget in settings.budgets.values())
        if has_cap and settings.budget_unpriced == "refuse":
            return CheckResult("Prices", "problem", f"unknown, so your budgets refuse its calls; {fix}.")
        return CheckResult("Prices", "note", f"unknown, so its calls are booked without a cost; {fix}.")
    listed = prices.catalogue.find(model, upstream.base_url, for_model.price_as)
    if price.source == "catalogue" and listed:
        source = f"{prices.catalogue.source} ({listed.provider.id}, {listed.model.id})"
    else:
        source = _table_with("input_usd_per_mtok", settings, model, upstream)
    tiers = "".join(f" Above {start:,} tokens: {_rates(rates)}." for start, rates in price.tiers.items())
    return CheckResult("Prices", "ok", f"{_rates(price.base)} for a million tokens, from {source}.{tiers}")


def _tokenizer_finding(settings: Settings) -> CheckResult:
    """Which tokenizer counts. It never downloads one, since that would write into the data folder."""
    variable = "TIKTOKEN_CACHE_DIR"
    folder = Path(os.environ.get(variable) or settings.data_dir / "tiktoken")
    corrected = "Counts are corrected by the usage that the provider reports."
    try:
        Tokenizer().load(settings.data_dir, download=False)
    except VocabularyMissing:
        if settings.download_vocabulary:
            text = f"{VOCABULARY}, which `pleat serve` downloads into {folder}; until then, an estimate."
        else:
            text = f"an estimate, since {folder} lacks {VOCABULARY} and download_vocabulary is off."
        return CheckResult("Tokenizer", "note", f"{text} {corrected}")
    return CheckResult("Tokenizer", "ok", f"{VOCABULARY}, from {folder}. {corrected}")


def _table_with(setting: str, settings: Settings, model: str, upstream: Upstream) -> str:
    """The place in the settings that gives this model the setting. Empty if none does."""
    for heading, table in settings.tables_for(model, upstream.name).items():
        if getattr(table, setting) is not None:
            return heading
    return f"the setting {setting}" if setting in settings.model_fields_set else ""


def _rates(rates: Rates) -> str:
    kinds = {"input": rates.input, "cache read": rates.cache_read}
    kinds |= {"cache write": rates.cache_write} if rates.cache_write != rates.input else {}
    return ", ".join(
        f"{kind} {_usd_a_million(rate)}" for kind, rate in (kinds | {"output": rates.output}).items()
    )


def _usd_a_million(nanos_a_token: Decimal) -> str:
    amount = nanos_a_token * 10**6 / NANOS_PER_USD
    return f"${amount:.2f}" if amount == round(amount, 2) else f"${plain_number(amount)}"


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
    return [*of_settings, *storage, *remote, _tokenizer_finding(settings)]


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
    known, facts = KnownModels(settings, client, catalogue), ModelFacts()
    if asks_server and (probe := known.discover_window(facts, endpoint.target, model, for_model)):
        await probe
    found = _window_findings(
        settings, model, endpoint.upstream, known.window(facts, endpoint.target, model, for_model, 0)
    )
    found.append(_price_finding(settings, model, endpoint.upstream, Prices(settings, catalogue)))
    if catalogue.ignores_refreshed:
        path = settings.data_dir / REFRESHED_FILE
        text = f"{path} is unreadable and is not used; run `pleat prices --refresh` or `--reset`."
        found.append(CheckResult("Prices", "note", text))
    return found


@click.command("check")
@with_settings("host", "port", *STORE, *UPSTREAM, *COMPACTION)
@click.argument("model", required=False)
@click.option("--webhook", is_flag=True, help="Post a line to webhook_url, to try it.")
@json_flag
def command(settings: Settings, model: str | None, webhook: bool, as_json: bool) -> None:
    """Check the settings, the database and the upstream.

    Give it the flags that you give `pleat serve`. With a MODEL, it checks the upstream that the model goes
    to, and says which window, threshold, prices and tokenizer apply and where each came from. Without one,
    it checks every upstream that you named.

    It changes, downloads and spends nothing: it asks for the list of models, and may send an empty request,
    which a provider refuses. It tries the key from the upstream's key variable, else from OPENAI_API_KEY or
    ANTHROPIC_API_KEY, and sends those two only where an agent's key would go.

    Each line is ok, a note or a problem. The exit status is 1 if there is a problem.
    """
    log_errors_only(settings)
    findings = [_files_read(), *asyncio.run(check(settings, model, os.environ))]
    if webhook or settings.webhook_url:
        findings.append(asyncio.run(_webhook(settings, posts=webhook)))
    failed = any(finding.level == "problem" for finding in findings)
    if as_json:
        output.print_json({"ok": not failed, "findings": [asdict(finding) for finding in findings]})
    else:
        table = Table.grid(padding=(0, 2))
        table.add_column(no_wrap=True)
        table.add_column(no_wrap=True, style="bold")
        table.add_column(overflow="fold")
        for found in findings:
            level = Text(found.level, _STYLES[found.level])
            table.add_row(level, found.subject, Text(output.one_line(found.text)))
        output.console().print(table)
    sys.exit(int(failed))


async def _webhook(settings: Settings, *, posts: bool) -> CheckResult:
    """Its URL is a secret, so the finding does not show it."""
    if not settings.webhook_url:
        return CheckResult("Webhook", "problem", "there is none; set webhook_url.")
    if not posts:
        return CheckResult("Webhook", "note", "not tried; give --webhook to post a line to it.")
    client, trial = (
        UpstreamClient(settings),
        {"id": random_hex(32), "at_ms": now_ms(), "kind": "check", "detail": {}},
    )
    try:
        status = await post(client, settings.webhook_url, trial, "Pleat: This webhook works.")
    finally:
        await client.close()
    if 200 <= status < 300:
        return CheckResult(
            "Webhook", "ok", f"took a post. It gets {', '.join(settings.webhook_events) or 'all events'}."
        )
    answer = f"answered with status {status}" if status else "did not answer"
    return CheckResult("Webhook", "problem", f"{answer}; check webhook_url.")


def _files_read() -> CheckResult:
    files = settings_files(click.get_current_context().params["config"], os.environ)
    if not files:
        return CheckResult("Files", "ok", f"none was read; your settings can go in {user_file(os.environ)}.")
    return CheckResult("Files", "ok", f"read {', then '.join(str(file.absolute()) for file in files)}.")
