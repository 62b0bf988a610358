"""Where a command's calls went before, and how to send them through Pleat instead."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from pydantic import TypeAdapter, ValidationError

from proxy.agents import AGENTS
from proxy.agents.launcher import Command, LaunchConfig, Launcher
from proxy.errors import UserError
from proxy.launch.base_urls import VARIABLES, WITH_VERSION, variables_to_set, with_upstreams
from proxy.settings import Settings
from proxy.settings.values import BaseUrl

_RUNNERS = ("npx", "bunx", "pnpx")
_HINT = "If the agent ignores OPENAI_BASE_URL and ANTHROPIC_BASE_URL, see docs/agents.md for its recipe."
_SHUTDOWN_SECONDS = 2
_BASE_URL: TypeAdapter[str] = TypeAdapter(BaseUrl)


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

    def settings(self, given: Settings, chained: Collection[str]) -> Settings:
        """The settings of the run's proxy.

        `chained` names the base URLs that already lead to a Pleat. Those calls bypass this one.
        """
        changes: dict[str, object] = {"host": "127.0.0.1", "port": 0, "workers": 1}
        changes["shutdown_grace_seconds"] = min(given.shutdown_grace_seconds, _SHUTDOWN_SECONDS)
        urls = {name: url for name, url in self.earlier_urls.items() if name not in chained}
        return with_upstreams(given, urls, self.agent_environment).model_copy(update=changes)

    def pointed_at(
        self, origin: str, tag: str, chained: Collection[str], scratch: Path
    ) -> tuple[list[str], dict[str, str]]:
        """The command and its environment, with their base URLs leading to the proxy.

        Files that the command needs for that are written to `scratch`.
        """
        urls = dict.fromkeys(self.variables, f"{origin}/t/{tag}")
        urls |= {name: f"{urls[name]}/v1" for name in WITH_VERSION}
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
    flagged = {*flagged, *(name for name in VARIABLES if environment.get(f"PLEAT_{name.upper()}"))}
    urls, to_set = {}, variables_to_set(seen, flagged)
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
        found = {_checked(url, source) for source, url in written.items() if url.strip()}
        if len(found) > 1:
            raise UserError(f"{' and '.join(variables)} name different servers; unset one, or give {flag}.")
        if found:
            urls[name] = found.pop()
    return LaunchPlan(words[: at + 1], command, urls, launcher, launch_config, seen, to_set)


def _launcher_of(word: str) -> Launcher | None:
    program = Path(word).name.partition("@")[0].removesuffix(".exe")
    launchers = (agent.launcher for agent in AGENTS.values() if agent.launcher)
    return next((launcher for launcher in launchers if program in launcher.programs), None)


def _checked(url: str, source: str) -> str:
    try:
        return _BASE_URL.validate_python(url)
    except ValidationError as fault:
        advice = fault.errors()[0]["msg"].removeprefix("Value error, ")
        raise UserError(f"{source} will not do as an upstream; {advice}.") from None


def _tagged(url: str, tag: str) -> str:
    """The URL with the run's tag. A tag that is already there stays, since somebody is counting by it."""
    parts = urlsplit(url)
    return url if "/t/" in parts.path else parts._replace(path=f"/t/{tag}{parts.path}").geturl()
