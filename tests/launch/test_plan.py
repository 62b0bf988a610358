"""Which upstream a run takes, and what its command is told."""

import pytest

from proxy.errors import UserError
from proxy.launch.plan import prepare_launch
from proxy.settings import Settings
from proxy.upstream.routing import ANTHROPIC_URL

LOCAL, OTHER, PLEAT = "http://127.0.0.1:1/v1", "http://127.0.0.1:2/v1", "http://127.0.0.1:3"


def planned(tmp_path, environment, words=("agent",), flagged=(), chained=(), **settings):
    plan = prepare_launch(words, {"HOME": str(tmp_path), **environment}, flagged)
    return plan.settings(Settings(**settings), chained), *plan.pointed_at(PLEAT, "tag", chained)


@pytest.mark.parametrize("variable", ["OPENAI_BASE_URL", "OPENAI_API_BASE"])
def test_a_base_url_becomes_the_upstream_of_its_own_clients_only(tmp_path, variable):
    settings, _, environment = planned(tmp_path, {variable: LOCAL + "/"}, host="0.0.0.0", port=80)
    assert (settings.upstream, settings.anthropic_upstream) == (LOCAL, ANTHROPIC_URL)
    assert (settings.host, settings.port) == ("127.0.0.1", 0)
    assert environment["OPENAI_BASE_URL"] == environment["OPENAI_API_BASE"] == f"{PLEAT}/t/tag/v1"
    assert environment["ANTHROPIC_BASE_URL"] == f"{PLEAT}/t/tag"


def test_a_flag_beats_the_base_url_which_beats_the_file_and_gets_none_of_its_keys(tmp_path):
    given = {"upstream": OTHER, "upstream_key_env": "KEY"}
    settings, *_ = planned(tmp_path, {"OPENAI_BASE_URL": LOCAL}, flagged=["upstream"], **given)
    assert (settings.upstream, settings.upstream_key_env) == (OTHER, "KEY")
    settings, *_ = planned(tmp_path, {"OPENAI_BASE_URL": LOCAL}, **given)
    assert (settings.upstream, settings.upstream_key_env) == (LOCAL, None)
    assert (settings.anthropic_upstream, settings.anthropic_key_env) == (OTHER, "KEY")


@pytest.mark.parametrize(
    ("environment", "fragment"),
    [
        ({"OPENAI_BASE_URL": LOCAL, "OPENAI_API_BASE": OTHER}, "different servers"),
        ({"ANTHROPIC_BASE_URL": "localhost:1"}, "ANTHROPIC_BASE_URL will not do"),
    ],
)
def test_an_unclear_upstream_is_not_guessed(tmp_path, environment, fragment):
    with pytest.raises(UserError, match=fragment):
        planned(tmp_path, environment)


def test_an_http_proxy_is_bypassed_for_pleat(tmp_path):
    *_, environment = planned(tmp_path, {"HTTP_PROXY": OTHER, "NO_PROXY": "intranet"})
    assert environment["no_proxy"] == environment["NO_PROXY"] == "intranet,127.0.0.1"


@pytest.mark.parametrize(
    ("words", "at"),
    [
        ("/opt/bin/codex exec task", 1),
        ("npx -y @openai/codex@latest exec task", 3),
        ("codex exec -c model=x task", 4),
        ("codex exec -- -c x", 1),
    ],
)
def test_codex_gets_its_own_flag(tmp_path, words, at):
    _, pointed, _ = planned(tmp_path, {}, words.split())
    flag = ["-c", f'openai_base_url="{PLEAT}/t/tag/v1"']
    assert pointed == [*words.split()[:at], *flag, *words.split()[at:]]


def test_codex_keeps_the_provider_of_its_own_settings(tmp_path):
    file = tmp_path / "config.toml"
    file.write_text(text := f'model_provider = "work"\n[model_providers.work]\nbase_url = "{OTHER}"\n')
    environment = {"CODEX_HOME": str(tmp_path), "OPENAI_BASE_URL": LOCAL}
    settings, pointed, _ = planned(tmp_path, environment, ["codex"])
    assert settings.upstream == OTHER and file.read_text() == text
    assert pointed == ["codex", "-c", f'model_providers.work.base_url="{PLEAT}/t/tag/v1"']
    settings, *_ = planned(tmp_path, environment, ["codex", "-c", f"model_providers.work.base_url={LOCAL}"])
    assert settings.upstream == LOCAL
