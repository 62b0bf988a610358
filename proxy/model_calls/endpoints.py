"""Where a command's own calls go, and with which key. No client is there to bring one."""

from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit

from proxy.errors import UserError
from proxy.settings import Settings
from proxy.upstream.routing import ANTHROPIC, DEFAULT, SUMMARIZER, Router, Upstream, is_loopback
from proxy.upstream.target import Target, own_target
from proxy.wire import CHAT, MESSAGES, Wire
from proxy.wire.headers import usual_key_header


@dataclass(frozen=True, slots=True)
class _Family:
    """The names that go with one maker's SDK."""

    key_variable: str
    url_variable: str


_OPENAI = _Family("OPENAI_API_KEY", "OPENAI_BASE_URL")
_ANTHROPIC = _Family("ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL")


@dataclass(frozen=True, slots=True)
class Endpoint:
    target: Target
    wire: Wire
    key_variable: str = ""
    """Where its key came from. Empty without a key."""
    key_advice: str = ""
    """How to give it one."""

    @property
    def upstream(self) -> Upstream:
        return self.target.upstream


class EndpointResolver:
    def __init__(self, settings: Settings, environ: Mapping[str, str]) -> None:
        """Raises UserError for a key variable that is not set."""
        self._settings, self._environ = settings, environ
        self.router = Router(settings, environ)

    def for_model(self, model: str) -> Endpoint:
        """As the proxy would route a call from the model's own SDK."""
        router = self.router
        if router.summarizer and model == self._settings.summarizer:
            return self.to(router.summarizer)
        if served := router.serving(model):
            return self.to(served)
        # A gateway serves Claude in both formats, and the key at hand tells which one the agent uses.
        apart = router.anthropic != router.default
        if _is_claude(model) and (apart or self._environ.get(_ANTHROPIC.key_variable)):
            return self.to(router.anthropic, MESSAGES)
        return self.to(router.default)

    def for_run(self, model: str, run_model: str, upstream_name: str, wire: Wire) -> Endpoint:
        """Where the run went, unless `model` belongs elsewhere. Raises UserError."""
        router = self.router
        known = {DEFAULT: router.default, ANTHROPIC: router.anthropic} | router.named
        elsewhere = (
            router.serving(model)
            or router.serving(run_model)
            or _is_claude(model) != _is_claude(run_model)
            or (router.summarizer and model == self._settings.summarizer)
        )
        if model != run_model and elsewhere:
            return self.for_model(model)
        if upstream_name not in known:
            raise UserError(
                f"This run went to the upstream {upstream_name!r}, which these settings lack; "
                "pass the proxy's --config, or use --no-model."
            )
        return self.to(known[upstream_name], wire)

    def to(self, upstream: Upstream, wire: Wire | None = None) -> Endpoint:
        speaks_messages = upstream.name == ANTHROPIC or upstream.key_header == usual_key_header(
            "", anthropic=True
        )
        wire = wire or (MESSAGES if speaks_messages or "anthropic" in upstream.base_url else CHAT)
        setting, held = self._key_setting(upstream)
        if held:
            return Endpoint(own_target(upstream, wire), wire, held)
        advice = f"name a variable that holds its key in {setting}"
        if not self._gets_sdk_key(upstream, wire):
            return Endpoint(own_target(upstream, wire), wire, key_advice=advice)
        variable = _family(wire).key_variable
        key = self._environ.get(variable, "").strip()
        return Endpoint(own_target(upstream, wire, key), wire, variable if key else "", f"export {variable}")

    def is_assumed(self, upstream: Upstream) -> bool:
        """Whether this is OpenAI or Anthropic only because nobody named another upstream."""
        unset = {DEFAULT: not self._settings.upstream, ANTHROPIC: not self._settings.anthropic_upstream}
        return unset.get(upstream.name, False)

    def check_is_meant(self, endpoint: Endpoint, run_origin: str) -> None:
        """A forgotten --upstream must not send a transcript and a key to a company. Raises UserError."""
        if not self.is_assumed(endpoint.upstream):
            return
        where = endpoint.upstream.base_url
        if _host(run_origin) != _host(where):
            flag = "--anthropic-upstream" if endpoint.upstream.name == ANTHROPIC else "--upstream"
            raise UserError(
                f"This run went to {run_origin or 'an upstream that was not recorded'}, so its transcript is "
                f"not sent to {where} unasked; pass {flag} or the proxy's --config, or use --no-model."
            )
        if not endpoint.key_variable:
            raise UserError(f"There is no key for {where}; {endpoint.key_advice}, or use --no-model.")

    def _key_setting(self, upstream: Upstream) -> tuple[str, str | None]:
        """The setting that can name its key variable, and that setting's value."""
        settings = self._settings
        if table := settings.upstreams.get(upstream.name):
            return f"upstreams.{upstream.name}.key_env", table.key_env
        setting = {DEFAULT: "upstream", ANTHROPIC: "anthropic", SUMMARIZER: "summarizer"}[upstream.name]
        return f"{setting}_key_env", getattr(settings, f"{setting}_key_env")

    def _gets_sdk_key(self, upstream: Upstream, wire: Wire) -> bool:
        """The SDK's key goes where an agent's would go, unless the environment ties it to another host."""
        table = self._settings.upstreams.get(upstream.name)
        usual = self.router.anthropic if wire is MESSAGES else self.router.default
        if upstream != usual and not (table and table.forward_credential):
            return False
        tied_to = _host(self._environ.get(_family(wire).url_variable, ""))
        return not tied_to or is_loopback(tied_to) or tied_to == _host(upstream.base_url)


def _family(wire: Wire) -> _Family:
    return _ANTHROPIC if wire is MESSAGES else _OPENAI


def _is_claude(model: str) -> bool:
    return model.lower().startswith("claude")


def _host(url: str) -> str:
    try:
        return urlsplit(url.strip()).hostname or url.strip()
    except ValueError:
        return url
