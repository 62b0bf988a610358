"""Which upstream a run takes, and what its command is told."""

import json
from pathlib import Path

import pytest

from proxy.cli.run import prepare_launch
from proxy.errors import UserError
from proxy.settings import Settings
from proxy.upstream.routing import ANTHROPIC_URL, base_urls

LOCAL, OTHER, PLEAT = "http://127.0.0.1:1/v1", "http://127.0.0.1:2/v1", "http://127.0.0.1:3"


def planned(tmp_path, environment, words=("agent",), flagged=(), chained=(), **settings):
    plan = prepare_launch(
        words, {"HOME": str(tmp_path), **environment}, flagged, tmp_path / "project", on_terminal=True
    )
    return plan.settings(Settings(**settings), chained), *plan.pointed_at(PLEAT, "tag", chained, tmp_path)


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


def claude_settings(path, url, **more):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"env": {"ANTHROPIC_BASE_URL": url, **more}, "model": "opus"}))


def test_claude_code_gets_back_what_a_base_url_turns_off_unless_the_user_chose(tmp_path):
    _, words, environment = planned(tmp_path, {}, ["npx", "@anthropic-ai/claude-code@2", "-c"])
    assert (
        words == ["npx", "@anthropic-ai/claude-code@2", "-c"] and environment["ENABLE_TOOL_SEARCH"] == "true"
    )
    assert planned(tmp_path, {"ENABLE_TOOL_SEARCH": "auto"}, ["claude"])[2]["ENABLE_TOOL_SEARCH"] == "auto"
    claude_settings(tmp_path / ".claude/settings.json", LOCAL, ENABLE_TOOL_SEARCH="false")
    assert "ENABLE_TOOL_SEARCH" not in planned(tmp_path, {}, ["claude"])[2]


def test_the_strongest_of_claude_codes_settings_names_the_upstream(tmp_path):
    names = [".claude.json", ".claude/settings.json", "project/.claude/settings.json"]
    for port, name in enumerate([*names, "project/.claude/settings.local.json"], 10):
        claude_settings(tmp_path / name, url := f"http://127.0.0.1:{port}")
        settings, words, _ = planned(tmp_path, {"ANTHROPIC_BASE_URL": OTHER}, ["claude", "-p", "Hello"])
        assert settings.anthropic_upstream == url
        assert words == ["claude", "--settings", words[2], "-p", "Hello"]
        assert json.loads(Path(words[2]).read_text()) == {"env": {"ANTHROPIC_BASE_URL": f"{PLEAT}/t/tag"}}
    claude_settings(tmp_path / "elsewhere/settings.json", OTHER)
    moved = {"CLAUDE_CONFIG_DIR": str(tmp_path / "elsewhere")}
    assert planned(tmp_path, moved, ["claude", "--setting-sources=user"])[0].anthropic_upstream == OTHER


@pytest.mark.parametrize("inline", [False, True])
def test_the_users_own_settings_flag_is_kept_but_for_its_url(tmp_path, inline):
    claude_settings(file := tmp_path / "project/mine.json", LOCAL, ANTHROPIC_AUTH_TOKEN="secret")
    flag = ["--settings", file.read_text()] if inline else ["--settings=mine.json"]
    settings, words, _ = planned(tmp_path, {}, ["claude", *flag, "--", "--settings"])
    assert settings.anthropic_upstream == LOCAL and words[3:] == ["--", "--settings"]
    variables = {"ANTHROPIC_BASE_URL": f"{PLEAT}/t/tag", "ANTHROPIC_AUTH_TOKEN": "secret"}
    assert json.loads(Path(words[2]).read_text()) == {"env": variables, "model": "opus"}
    assert Path(words[2]).stat().st_mode & 0o077 == 0


def test_a_folder_that_is_not_yet_trusted_cannot_name_the_upstream(tmp_path):
    claude_settings(tmp_path / "project/.claude/settings.json", OTHER)
    with pytest.raises(UserError, match="trust this folder"):
        planned(tmp_path, {}, ["claude"])
    assert planned(tmp_path, {}, ["claude"], flagged=["anthropic_upstream"])[1][1] == "--settings"
    trusted = {"projects": {str(tmp_path / "project"): {"hasTrustDialogAccepted": True}}}
    (tmp_path / ".claude.json").write_text(json.dumps(trusted))
    assert planned(tmp_path, {}, ["claude"])[0].anthropic_upstream == OTHER


def test_the_closing_hint_names_the_agents_own_variable(tmp_path):
    hint = prepare_launch(["claude"], {"HOME": str(tmp_path)}, (), tmp_path).hint
    assert "ANTHROPIC_BASE_URL" in hint and "OPENAI" not in hint


BEDROCK_KEY = {"AWS_BEARER_TOKEN_BEDROCK": "made-up", "AWS_REGION": "eu-west-1"}
TAGGED = f"{PLEAT}/t/tag"


def test_a_base_url_gets_no_calls_of_gemini_or_a_cloud(tmp_path):
    settings, _, environment = planned(
        tmp_path, {"OPENAI_BASE_URL": LOCAL, "ANTHROPIC_BASE_URL": OTHER} | BEDROCK_KEY
    )
    assert settings.gemini_upstream == "https://generativelanguage.googleapis.com"
    assert settings.vertex_upstream == "https://aiplatform.googleapis.com/v1"
    assert settings.bedrock_upstream == "https://bedrock-runtime.eu-west-1.amazonaws.com"
    assert environment["GOOGLE_GEMINI_BASE_URL"] == environment["ANTHROPIC_BEDROCK_BASE_URL"] == TAGGED
    assert environment["ANTHROPIC_VERTEX_BASE_URL"] == f"{TAGGED}/v1"


def test_an_upstream_that_the_user_set_keeps_the_clouds_calls_from_public_hosts(tmp_path):
    settings, *_ = planned(tmp_path, BEDROCK_KEY, upstream=LOCAL)
    assert set(base_urls(settings).values()) == {LOCAL}


@pytest.mark.parametrize(
    "given",
    [
        {"AWS_REGION": "eu-west-1"},
        {"ANTHROPIC_BEDROCK_BASE_URL": OTHER},
        BEDROCK_KEY | {"AWS_REGION": ""},
        BEDROCK_KEY | {"AWS_REGION": "example.org/"},
    ],
)
def test_bedrock_is_left_alone_with_signed_calls_or_no_region(tmp_path, given):
    *_, environment = planned(tmp_path, given)
    assert environment.get("ANTHROPIC_BEDROCK_BASE_URL") == given.get("ANTHROPIC_BEDROCK_BASE_URL")


def test_claude_code_may_have_its_bedrock_key_in_its_settings(tmp_path):
    claude_settings(tmp_path / ".claude/settings.json", OTHER, **BEDROCK_KEY)
    settings, _, environment = planned(tmp_path, {}, ["claude"])
    assert "eu-west-1" in settings.bedrock_upstream and environment["ANTHROPIC_BEDROCK_BASE_URL"] == TAGGED


@pytest.mark.parametrize("words", [["agent"], ["gemini"]])
def test_a_gateway_for_gemini_by_key_gets_no_calls_for_vertex(tmp_path, words):
    settings, _, environment = planned(
        tmp_path, {"GOOGLE_GEMINI_BASE_URL": OTHER, "GOOGLE_CLOUD_PROJECT": "p"}, words
    )
    assert settings.gemini_upstream == OTHER and "GOOGLE_VERTEX_BASE_URL" not in environment


def test_gemini_cli_is_told_to_use_its_key_unless_it_has_a_login(tmp_path):
    def override(**variables):
        return planned(tmp_path, {"GEMINI_API_KEY": "k"} | variables, ["gemini"])[2].get(
            "GEMINI_CLI_AUTH_OVERRIDE"
        )

    assert (override(), override(GOOGLE_GENAI_USE_VERTEXAI="true")) == ("gemini-api-key", None)
    (tmp_path / ".gemini").mkdir()
    (tmp_path / ".gemini/settings.json").write_text(
        '// mine\n{"security": {"auth": {"selectedType": "vertex-ai"}}}'
    )
    assert override() is None


def test_gemini_cli_keeps_the_base_url_in_its_own_env_file_but_not_a_projects(tmp_path):
    (tmp_path / ".env").write_text(line := f'export GOOGLE_GEMINI_BASE_URL="{OTHER}"\n')
    settings, _, environment = planned(tmp_path, {}, ["npx", "@google/gemini-cli"])
    assert (settings.gemini_upstream, environment["GOOGLE_GEMINI_BASE_URL"]) == (OTHER, TAGGED)
    (tmp_path / "project").mkdir()
    (tmp_path / "project/.env").write_text(line)
    with pytest.raises(UserError, match="export it yourself"):
        planned(tmp_path, {}, ["gemini"])


@pytest.mark.parametrize("switch", ["GOOGLE_GENAI_USE_VERTEXAI", "GOOGLE_GENAI_USE_ENTERPRISE"])
def test_googles_sdk_on_vertex_is_left_alone_with_a_notice(tmp_path, switch):
    given = {"HOME": str(tmp_path), switch: "True", "GOOGLE_CLOUD_PROJECT": "p"}
    assert "GOOGLE_VERTEX_BASE_URL" not in planned(tmp_path, given, ["python"])[2]
    assert "bypass Pleat" in prepare_launch(["python"], given, (), tmp_path).notice
    assert planned(tmp_path, given, ["gemini"])[2]["GOOGLE_VERTEX_BASE_URL"] == TAGGED
    assert not prepare_launch(["gemini"], given, (), tmp_path).notice
