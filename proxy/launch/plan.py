"""Where a command's calls went before, and how to send them through Pleat instead."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from pydantic import TypeAdapter, ValidationError

from proxy.errors import UserError
from proxy.launch import codex
from proxy.settings import Settings
from proxy.settings.values import BaseUrl
from proxy.upstream.routing import ANTHROPIC_URL

# LiteLLM and LangChain read the second of each pair.
_VARIABLES = {
    "upstream": ("OPENAI_BASE_URL", "OPENAI_API_BASE"),
    "anthropic_upstream": ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE"),
}
_KEY_SETTINGS = {"upstream": "upstream_key_env", "anthropic_upstream": "anthropic_key_env"}
_SHUTDOWN_SECONDS = 2
_BASE_URL: TypeAdapter[str] = TypeAdapter(BaseUrl)


@dataclass(frozen=True)
class Launch:
    """A command to run behind Pleat, and where its calls went before."""

    words: Sequence[str]
    environment: Mapping[str, str]
    earlier_urls: Mapping[str, str]
    """The base URLs that the command had, by the setting that each stands for."""
    codex: codex.CodexCommand | None

    def settings(self, given: Settings, chained: Collection[str]) -> Settings:
        """The settings of the run's proxy.

        `chained` names the base URLs that already lead to a Pleat. Those calls bypass this one.
        """
        changes: dict[str, object] = {"host": "127.0.0.1", "port": 0, "workers": 1}
        changes["shutdown_grace_seconds"] = min(given.shutdown_grace_seconds, _SHUTDOWN_SECONDS)
        for name, url in self.earlier_urls.items():
            if name not in chained and url != getattr(given, name):
                # A key that the settings hold was meant for the upstream that they name.
                changes |= {name: url, _KEY_SETTINGS[name]: None}
        # OPENAI_BASE_URL never took an Anthropic client's calls, so it must not get that client's key now.
        if "upstream" in changes and not (given.upstream or given.anthropic_upstream):
            changes.setdefault("anthropic_upstream", ANTHROPIC_URL)
        elif "upstream" in changes and not given.anthropic_upstream:
            changes.setdefault("anthropic_upstream", given.upstream)
            changes.setdefault("anthropic_key_env", given.upstream_key_env)
        return given.model_copy(update=changes)

    def pointed_at(self, origin: str, tag: str, chained: Collection[str]) -> tuple[list[str], dict[str, str]]:
        """The command and its environment, with their base URLs leading to the proxy."""
        urls = {"upstream": f"{origin}/t/{tag}/v1", "anthropic_upstream": f"{origin}/t/{tag}"}
        urls |= {name: _tagged(self.earlier_urls[name], tag) for name in chained}
        environment = {**self.environment, **{v: urls[name] for name in urls for v in _VARIABLES[name]}}
        if any(
            environment.get(spelling(v)) for v in ("http_proxy", "all_proxy") for spelling in (str, str.upper)
        ):
            bypassed = environment.get("no_proxy") or environment.get("NO_PROXY")
            wider = bypassed if bypassed == "*" else ",".join(filter(None, (bypassed, "127.0.0.1")))
            environment |= {"no_proxy": wider, "NO_PROXY": wider}
        return self.codex.pointed_at(urls["upstream"]) if self.codex else list(self.words), environment


def prepare_launch(words: Sequence[str], environment: Mapping[str, str], flagged: Collection[str]) -> Launch:
    """Find the base URLs that a command would use.

    `flagged` names the upstream settings given as flags. Those and PLEAT_ variables beat a base URL.
    """
    agent = codex.recognise(words, environment)
    urls = {}
    for name, variables in _VARIABLES.items():
        if name in flagged or environment.get(f"PLEAT_{name.upper()}"):
            continue
        written = {variable: environment.get(variable, "") for variable in variables}
        if name == "upstream" and agent and agent.earlier_url:
            written = {f"Codex's {agent.url_key}": agent.earlier_url}
        found = {_checked(url, source) for source, url in written.items() if url.strip()}
        if len(found) > 1:
            flag = "--" + name.replace("_", "-")
            raise UserError(f"{' and '.join(variables)} name different servers; unset one, or give {flag}.")
        if found:
            urls[name] = found.pop()
    return Launch(words, environment, urls, agent)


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
