"""`pleat run`: start a proxy, run one command behind it, and say what that cost.

The command must run as if nothing stood between it and the shell. It stays in Pleat's process group, so the
terminal, job control and pipes work as they always do. Pleat blocks the signals in all its threads, and
passes on those that the terminal has not already sent.
"""

import asyncio
import os
import re
import resource
import secrets
import signal
import sys
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TextIO
from urllib.parse import quote, urlsplit

import aiohttp
import click

from proxy.agents import AGENTS
from proxy.agents.agent import Command, LaunchConfig, Launcher
from proxy.cli import output
from proxy.cli.options import COMPACTION, STORE, UPSTREAM, with_settings
from proxy.compactor import Engine
from proxy.connecting.records import given_urls
from proxy.errors import UserError
from proxy.jsonio import JsonObject, as_object
from proxy.ledger.costs import no_price_notice
from proxy.ledger.money import dollars, marked_cost
from proxy.ledger.write_queue import open_ledger
from proxy.locations import RUN_LOG
from proxy.logs import configure_logging
from proxy.reports.figures import fields_of
from proxy.reports.periods import now_ms
from proxy.reports.totals import notices
from proxy.server.app import serving_on
from proxy.server.history_keys import project_label
from proxy.server.process import run_loop, set_up_process
from proxy.server.sockets import listen, origin_of
from proxy.settings import Settings
from proxy.settings.values import checked_base_url
from proxy.store import Scope
from proxy.text import label
from proxy.upstream.routing import base_urls, parse_route, serving_vendor, vendor_upstream_name
from proxy.wire.registry import VENDORS

# By the setting that each stands for. LiteLLM and LangChain read the second of the first two pairs.
_VARIABLES = {
    "upstream": ("OPENAI_BASE_URL", "OPENAI_API_BASE"),
    "anthropic_upstream": ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE"),
    "gemini_upstream": ("GOOGLE_GEMINI_BASE_URL", "GOOGLE_VERTEX_BASE_URL"),
    "bedrock_upstream": ("ANTHROPIC_BEDROCK_BASE_URL",),
    "vertex_upstream": ("ANTHROPIC_VERTEX_BASE_URL",),
}
_WITH_VERSION = ("upstream", "vertex_upstream")
"""The settings whose variables end in `/v1`."""
_ON_VERTEX = ("GOOGLE_GENAI_USE_VERTEXAI", "GOOGLE_GENAI_USE_ENTERPRISE")
_VERTEX_BYPASSES = (
    "Calls of Google's SDK to Vertex bypass Pleat. docs/providers.md says how to bring them in."
)
_UNSIGNED = ("AWS_BEARER_TOKEN_BEDROCK", "CLAUDE_CODE_SKIP_BEDROCK_AUTH")
_RUNNERS = ("npx", "bunx", "pnpx")
_HINT = "If the agent ignores OPENAI_BASE_URL and ANTHROPIC_BASE_URL, see docs/agents.md for its recipe."
_SHUTDOWN_SECONDS = 2
_FROM_KEYS = {signal.SIGINT, signal.SIGQUIT}
_PASSED_ON = _FROM_KEYS | {signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
_AWAITED = _PASSED_ON | {signal.SIGCHLD}
_ENDING = _FROM_KEYS | {signal.SIGTERM, signal.SIGHUP}
_KILLED_BY = 128
_LOG_BYTES = 10 * 2**20
_PROBE_SECONDS = 2
_SILENT_SECONDS = 0.5
_LOOK_EVERY_SECONDS = 0.05
_NOT_FOUND, _NOT_EXECUTABLE = 127, 126


def _variables_to_set(environment: Mapping[str, str], flagged: Collection[str]) -> dict[str, tuple[str, ...]]:
    """By their settings, the variables that can point at Pleat without breaking a call that worked."""
    chosen = dict(_VARIABLES)
    # Google's two lead to different services, so a server that is named in one gets no calls of the other.
    named = tuple(name for name in _VARIABLES["gemini_upstream"] if environment.get(name))
    # Given a base URL for Vertex, Google's SDK drops the project and the token that it would have found.
    chosen["gemini_upstream"] = named or _VARIABLES["gemini_upstream"][:1]
    # AWS's signatures cover the URL and the body, so a signed call cannot pass through a proxy.
    unsigned = any(map(environment.get, _UNSIGNED))
    located = environment.get(_VARIABLES["bedrock_upstream"][0]) or _bedrock_origin(environment)
    if "bedrock_upstream" not in flagged and not (unsigned and located):
        chosen["bedrock_upstream"] = ()
    return chosen


def _with_upstreams(given: Settings, urls: Mapping[str, str], environment: Mapping[str, str]) -> Settings:
    """The settings with these upstreams, each of which gets only the calls that its variable took before."""
    changes: dict[str, object] = {}
    for vendor in VENDORS.values():
        if (url := urls.get(vendor.url_setting)) and url != getattr(given, vendor.url_setting):
            # A key that the settings hold was meant for the upstream that they name.
            changes |= {vendor.url_setting: url, vendor.key_setting: None}
    moved = set(changes)
    for vendor in VENDORS.values():
        if vendor.url_setting in moved or getattr(given, vendor.url_setting):
            continue
        before = serving_vendor(given, vendor)
        if before is None:
            changes[vendor.url_setting] = _bedrock_origin(environment)
        elif "upstream" in moved or (vendor.resells and vendor.resells.url_setting in moved):
            url = base_urls(given)[vendor_upstream_name(before)]
            key_env = getattr(given, before.key_setting) if before.key_setting else None
            changes |= {vendor.url_setting: url, vendor.key_setting: key_env}
    return given.model_copy(update={name: value for name, value in changes.items() if name})


def _bedrock_origin(environment: Mapping[str, str]) -> str | None:
    region = environment.get("AWS_REGION") or environment.get("AWS_DEFAULT_REGION") or ""
    return (
        f"https://bedrock-runtime.{region}.amazonaws.com"
        if re.fullmatch(r"[a-z]+(-[a-z]+)+-\d+", region)
        else None
    )


@dataclass(frozen=True)
class LaunchPlan:
    """A command to run behind Pleat, and where its calls went before."""

    program: Sequence[str]
    """The words up to the agent's name, such as `npx @openai/codex`."""
    command: Command
    earlier_urls: Mapping[str, str]
    """The base URLs that the command had, by the setting that each stands for."""
    launcher: Launcher | None
    launch_config: LaunchConfig | None
    agent_environment: Mapping[str, str]
    """The variables as the agent will see them, with those from its own settings."""
    variables: Mapping[str, Sequence[str]]
    """The base URL variables to set, by the setting that each stands for."""

    @property
    def hint(self) -> str:
        """What to tell the user when no call came through."""
        return self.launcher.hint if self.launcher else _HINT

    @property
    def notice(self) -> str:
        """What to tell the user before the command starts, if any of its calls are known to bypass Pleat."""
        on_vertex = any(self.agent_environment.get(name, "").lower() in ("1", "true") for name in _ON_VERTEX)
        comes_through = self.launcher or "GOOGLE_VERTEX_BASE_URL" in self.variables["gemini_upstream"]
        return _VERTEX_BYPASSES if on_vertex and not comes_through else ""

    def settings(self, given: Settings, chained: Collection[str]) -> Settings:
        """The settings of the run's proxy.

        `chained` names the base URLs that already lead to a Pleat. Those calls bypass this one.
        """
        changes: dict[str, object] = {"host": "127.0.0.1", "port": 0, "workers": 1}
        changes["shutdown_grace_seconds"] = min(given.shutdown_grace_seconds, _SHUTDOWN_SECONDS)
        urls = {name: url for name, url in self.earlier_urls.items() if name not in chained}
        return _with_upstreams(given, urls, self.agent_environment).model_copy(update=changes)

    def pointed_at(
        self, origin: str, tag: str, chained: Collection[str], scratch: Path
    ) -> tuple[list[str], dict[str, str]]:
        """The command and its environment, with their base URLs leading to the proxy.

        Files that the command needs for that are written to `scratch`.
        """
        urls = dict.fromkeys(self.variables, f"{origin}/t/{tag}")
        urls |= {name: f"{urls[name]}/v1" for name in _WITH_VERSION}
        urls |= {name: _tagged(self.earlier_urls[name], tag) for name in chained}
        environment = {
            **self.command.environment,
            **{v: urls[name] for name in urls for v in self.variables[name]},
        }
        if any(map(environment.get, ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"))):
            bypassed = environment.get("no_proxy") or environment.get("NO_PROXY")
            wider = bypassed if bypassed == "*" else ",".join(filter(None, (bypassed, "127.0.0.1")))
            environment |= {"no_proxy": wider, "NO_PROXY": wider}
        if not (self.launcher and self.launch_config):
            return [*self.program, *self.command.arguments], environment
        changes = self.launch_config.changes(urls[self.launcher.upstream_setting], scratch)
        return [*self.program, *changes.arguments], {**environment, **changes.variables}


def prepare_launch(
    words: Sequence[str],
    environment: Mapping[str, str],
    flagged: Collection[str],
    folder: Path,
    *,
    on_terminal: bool = False,
) -> LaunchPlan:
    """Find the base URLs that a command would use.

    `flagged` names the upstream settings given as flags. Those and PLEAT_ variables beat a base URL.
    """
    at = 0
    if Path(words[0]).name in _RUNNERS:
        at = next((at for at, word in enumerate(words) if at and not word.startswith("-")), 0)
    command, launcher = Command(words[at + 1 :], environment, folder, on_terminal), _launcher_of(words[at])
    launch_config = launcher.hook_up(command) if launcher else None
    seen = {**environment, **launch_config.own_variables} if launch_config else environment
    flagged = {*flagged, *(name for name in _VARIABLES if environment.get(f"PLEAT_{name.upper()}"))}
    urls, to_set = {}, _variables_to_set(seen, flagged)
    for name, variables in to_set.items():
        if name in flagged:
            continue
        written = {variable: environment.get(variable, "") for variable in variables}
        flag = "--" + name.replace("_", "-")
        if launcher and name == launcher.upstream_setting and launch_config and launch_config.earlier_url:
            if launch_config.objection:
                raise UserError(
                    f"{launch_config.url_source} is not used: {launch_config.objection}, or give {flag}."
                )
            written = {launch_config.url_source: launch_config.earlier_url}
        found = {checked_base_url(url, source) for source, url in written.items() if url.strip()}
        if len(found) > 1:
            raise UserError(f"{' and '.join(variables)} name different servers; unset one, or give {flag}.")
        if found:
            urls[name] = found.pop()
    return LaunchPlan(words[: at + 1], command, urls, launcher, launch_config, seen, to_set)


def _launcher_of(word: str) -> Launcher | None:
    program = Path(word).name.partition("@")[0].removesuffix(".exe")
    launchers = (agent.launcher for agent in AGENTS.values() if agent.launcher)
    return next((launcher for launcher in launchers if program in launcher.programs), None)


def _tagged(url: str, tag: str) -> str:
    """The URL with the run's tag. A tag that is already there stays, since somebody is counting by it."""
    parts = urlsplit(url)
    return url if "/t/" in parts.path else parts._replace(path=f"/t/{tag}{parts.path}").geturl()


@contextmanager
def _signals_held() -> Iterator[None]:
    """Keep signals for `_run_to_end`. Enter before any thread starts, since threads inherit the mask."""
    # Without a handler, some systems discard SIGCHLD even while it is blocked.
    handler = signal.signal(signal.SIGCHLD, lambda *_: None)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    try:
        yield
    finally:
        while signal.sigpending() & _AWAITED:
            signal.sigwait(_AWAITED)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        signal.signal(signal.SIGCHLD, handler)


def _take_ending_signal() -> bool:
    """Whether a signal to end is being held. Each one counts once."""
    return bool(signal.sigpending() & _ENDING and signal.sigwait(_ENDING))


def _run_to_end(command: Sequence[str], environment: Mapping[str, str], open_files: tuple[int, int]) -> int:
    """Run the command with these limits of open files, and return its exit status as a shell gives it.

    Blocks. Raises OSError if the command cannot be started.
    """
    if early := signal.sigpending() & _PASSED_ON:
        return _KILLED_BY + int(min(early))
    pid = _spawn(command, environment, open_files)
    while True:
        number, typed = _next_signal()
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            code = os.waitstatus_to_exitcode(status)
            return code if code >= 0 else _KILLED_BY - code
        # The terminal has sent Ctrl-C to the whole group, and many agents quit at a second one.
        if number in _PASSED_ON and not typed:
            os.kill(pid, number)


def _spawn(command: Sequence[str], environment: Mapping[str, str], open_files: tuple[int, int]) -> int:
    # Python ignores these two, and a child would inherit that.
    restored = (signal.SIGPIPE, signal.SIGXFSZ)
    # posix_spawn cannot set a limit, so Pleat takes on the child's for this moment.
    own = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, open_files)
    try:
        return os.posix_spawnp(command[0], list(command), environment, setsigmask=(), setsigdef=restored)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, own)


def _next_signal() -> tuple[int, bool]:
    """A signal, and whether a key on the terminal sent it."""
    if sys.platform == "linux":
        info = signal.sigwaitinfo(_AWAITED)
        return info.si_signo, info.si_signo in _FROM_KEYS and info.si_code > 0
    number = signal.sigwait(_AWAITED)
    return number, number in _FROM_KEYS and _in_foreground()


def _in_foreground() -> bool:
    return any(os.isatty(descriptor) and os.tcgetpgrp(descriptor) == os.getpgrp() for descriptor in (0, 1, 2))


@dataclass
class RunResult:
    """How a run ended, and where its rows and its log are."""

    tag: str
    started_ms: int
    log_path: Path
    hint: str
    """What to tell the user if no call came through."""
    status: int = 0
    start_failure: str = ""
    other_pleats: Sequence[str] = ()
    """The origins of those that the command's base URLs already led to."""


def _run(
    words: Sequence[str], given: Settings, flagged: Collection[str], tag: str | None = None
) -> RunResult:
    """Run the command to its end. Without a tag, its calls get one that is new. Raises UserError."""
    if tag is None:
        tag = time.strftime("run-%m%d-%H%M-") + secrets.token_hex(3)
    elif not tag.strip(". ") or label(tag) != tag:
        raise UserError("A tag has 1 to 128 printable characters, and more than dots; choose another --tag.")
    plan = prepare_launch(words, dict(os.environ), flagged, Path.cwd(), on_terminal=os.isatty(1))
    plan = replace(plan, earlier_urls=_before_connecting(plan.earlier_urls, given))
    if plan.notice:
        click.echo(f"pleat: {plan.notice}", err=True)
    finished = RunResult(tag, now_ms(), given.data_dir / RUN_LOG, plan.hint)
    with _signals_held(), tempfile.TemporaryDirectory(prefix="pleat-run-") as scratch:
        # The log stays open until the process ends, since reading the ledger may still write to it.
        configure_logging(given, _open_log(finished.log_path))
        open_files = set_up_process()
        with suppress(asyncio.CancelledError):  # by a signal, after the command has ended
            run_loop(_supervise(plan, given, finished, Path(scratch), open_files))
    return finished


def _before_connecting(urls: Mapping[str, str], settings: Settings) -> dict[str, str]:
    """The base URLs without what `pleat connect` has put in their place. Its server need not be running."""
    given, earlier = given_urls(), {}
    for name, url in urls.items():
        if url not in given:
            earlier[name] = url
        elif upstream_name := parse_route(urlsplit(url).path).upstream_name:
            upstream = settings.upstreams.get(upstream_name)
            earlier[name] = upstream.url if upstream else url
    return earlier


def _run_totals(settings: Settings, finished: RunResult) -> JsonObject:
    """The totals, `unpriced_models` and `notices` of the calls that have had the run's tag since it began."""
    scope = Scope(finished.started_ms, tag=finished.tag)
    with open_ledger(settings) as store, store.read() as reader:
        refusal = reader.latest_refusal(scope)
        return fields_of(reader.totals(scope)) | {
            "unpriced_models": reader.unpriced_models(scope),
            "notices": notices(reader, scope) + ([refusal.error_message] if refusal else []),
        }


async def _supervise(
    plan: LaunchPlan, given: Settings, finished: RunResult, scratch: Path, open_files: tuple[int, int]
) -> None:
    chained = await _leading_to_pleat(plan.earlier_urls)
    finished.other_pleats = sorted(set(chained.values()))
    for other in finished.other_pleats:
        click.echo(
            f"pleat: A base URL already leads to the Pleat at {other}; its settings and ledger apply.",
            err=True,
        )
    with ExitStack() as afterwards:
        settings = plan.settings(given, chained)
        origin = origin_of(sock := listen(settings)[0])
        async with serving_on(sock, settings, is_lasting=False) as services:
            services.folder = project_label(str(plan.command.folder))
            words, environment = plan.pointed_at(origin, quote(finished.tag, safe=""), chained, scratch)
            try:
                finished.status = await asyncio.to_thread(_run_to_end, words, environment, open_files)
            except OSError as fault:
                finished.status = _NOT_FOUND if isinstance(fault, FileNotFoundError) else _NOT_EXECUTABLE
                finished.start_failure = f"Cannot run {words[0]}: {fault.strerror}; check its name and PATH."
            afterwards.callback(asyncio.create_task(_cancel_on_signals(asyncio.current_task())).cancel)
            await _finish_summaries(services.engine, settings.summary_timeout_seconds)


async def _finish_summaries(engine: Engine, seconds: float) -> None:
    """Wait for a summary that is already paid for, since the run that resumes the session can use it."""
    finishing = asyncio.create_task(engine.summaries_done())
    await asyncio.wait([finishing], timeout=_SILENT_SECONDS)
    if not finishing.done():
        with suppress(OSError):  # the terminal may have closed
            print("pleat: finishing a summary for this session's next run; Ctrl-C skips it.", file=sys.stderr)
        await asyncio.wait([finishing], timeout=seconds or None)


async def _cancel_on_signals(task: asyncio.Task[None] | None) -> None:
    """End whatever the proxy waits for on its way out. Signals are held, so no handler would see one."""
    while task:
        await asyncio.sleep(_LOOK_EVERY_SECONDS)
        if _take_ending_signal():
            task.cancel()


async def _leading_to_pleat(urls: Mapping[str, str]) -> dict[str, str]:
    """The origins of those URLs that already lead to a Pleat.

    Two Pleats in a row would compact twice, and book each call twice where they share a ledger.
    """
    origins = {name: urlsplit(url)._replace(path="", query="").geturl() for name, url in urls.items()}
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=_PROBE_SECONDS)) as session:
        found = await asyncio.gather(*(_is_pleat(session, origin) for origin in origins.values()))
    return {name: origin for (name, origin), pleat in zip(origins.items(), found, strict=True) if pleat}


async def _is_pleat(session: aiohttp.ClientSession, origin: str) -> bool:
    try:
        async with session.get(f"{origin}/healthz", allow_redirects=False) as reply:
            return as_object(await reply.json()).get("service") == "pleat"
    except (aiohttp.ClientError, TimeoutError, ValueError):
        return False


def _open_log(path: Path) -> TextIO:
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        if path.exists() and path.stat().st_size > _LOG_BYTES:
            path.replace(path.with_suffix(".log.1"))
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    except OSError as fault:
        raise UserError(f"Cannot write {path}: {fault.strerror}; choose another --data-dir.") from None
    return os.fdopen(descriptor, "a", buffering=1, encoding="utf-8", errors="backslashreplace")


@click.command(
    "run",
    context_settings={"allow_interspersed_args": False},
)
@with_settings(*STORE, *UPSTREAM, *COMPACTION)
@click.option("--tag", metavar="NAME", help="The tag of the run's calls. Default: a new one for each run.")
@click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True)
def command(settings: Settings, tag: str | None, words: Sequence[str]) -> None:
    """Run an agent behind a proxy of its own, and print what the run cost.

    A base URL that is already in the environment, or in the agent's settings, becomes the upstream.
    The exit status is the agent's.
    """
    flags = click.get_current_context().params
    finished = _run(words, settings, [name for name in UPSTREAM if flags[name]], tag)
    with suppress(OSError):  # the terminal may be gone
        for line in _closing_lines(finished, settings):
            click.echo(f"pleat: {output.one_line(line)}", err=True)
    sys.exit(finished.status)


def _closing_lines(finished: RunResult, settings: Settings) -> Iterator[str]:
    if finished.start_failure:
        yield finished.start_failure
        return
    try:
        totals = _run_totals(settings, finished)
    except UserError as fault:
        yield str(fault)
        return
    if totals["calls"]:
        counts = {"failed": totals["errors"], "refused": totals["refused"]}
        failed = "".join(f" ({calls:,} {what})" for what, calls in counts.items() if calls)
        saved = f"net savings {dollars(totals['saved_usd'])}"
        if settings.shadow:
            saved = f"compaction would have saved {dollars(totals['shadow_saved_usd'])}"
        yield f"{output.count(totals['calls'], 'call')}{failed}, cost {marked_cost(totals)}, {saved}."
        if note := output.subscription_note(totals):
            yield f"* {note}."
        for model, stand_in in totals["unpriced_models"].items():
            yield no_price_notice(model, stand_in)
        yield from totals["notices"]
        yield f"The ledger has them under the tag {finished.tag}; the log is {finished.log_path}."
    elif not finished.other_pleats:
        yield f"No call came through. {finished.hint}"
