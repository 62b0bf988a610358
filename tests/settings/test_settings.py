import re
from decimal import Decimal
from pathlib import Path

import pytest

from proxy.errors import UserError
from proxy.settings import Threshold, load_settings


@pytest.fixture
def load(tmp_path):
    def from_text(text, encoding="utf-8", **more):
        (path := tmp_path / "pleat.toml").write_bytes(text.encode(encoding))
        return load_settings(path, **{"environ": {}} | more)

    return from_text


def test_a_preset_goes_by_its_name_from_any_folder_unless_a_file_has_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    by_path = load_settings(Path(__file__).parents[2] / "config" / "frugal.toml")
    assert load_settings(Path("frugal")) == by_path != load_settings()
    assert load_settings(environ={"PLEAT_CONFIG": "Careful"}).saving_patience == 3
    Path("frugal").write_text("keep_turns = 17")
    assert load_settings(Path("frugal")).keep_turns == 17


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        ("context_window", "128k", 128_000),
        ("context_window", " 1.05M ", 1_050_000),
        ("context_window", "128,000", 128_000),
        ("threshold", "80%", Threshold(share=0.8)),
        ("threshold", "0.8", Threshold(share=0.8)),
        ("threshold", "100K", Threshold(tokens=100_000)),
        ("threshold", "AUTO", Threshold()),
        ("upstream", "http://localhost:8080/v1/", "http://localhost:8080/v1"),
        ("upstream", "http://localhost:8080/v1/v1", "http://localhost:8080/v1"),
        ("upstream", "http://localhost:8080/v1/chat/completions", "http://localhost:8080/v1"),
        ("max_body_bytes", "64MB", 64 * 2**20),
        ("summary_wait_seconds", "2m", 120),
        ("summary_max_usd", "$0.10", Decimal("0.1")),
        ("flatten_tool_calls", "All", "all"),
        ("shadow", "yes", True),
        ("client_keys", '{"ci": "a long secret"}', {"ci": "a long secret"}),
    ],
)
def test_values_as_people_type_them(name, typed, meant):
    assert getattr(load_settings(environ={f"PLEAT_{name.upper()}": typed}), name) == meant


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_files_as_people_save_them(load, encoding):
    settings = load("# naïve\r\n\r\nKeep-Turns = 7\r\n[Budgets.Night]\r\nUSD = 0.1\r\n", encoding)
    assert (settings.keep_turns, settings.budgets["Night"].usd) == (7, Decimal("0.1"))


def test_flags_beat_the_environment_which_beats_the_file(load):
    environ = {"PLEAT_PORT": "2", "PLEAT_KEEP_TURNS": "2", "PLEAT_SERVICE_HOST": "10.0.0.1"}
    settings = load(
        "port = 1\nkeep_turns = 1\nworkers = 1", environ=environ, flags={"port": "3", "host": None}
    )
    assert (settings.port, settings.keep_turns, settings.workers) == (3, 2, 1)


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("treshold = 1000", "treshold in .*did you mean threshold"),
        ("[budgets.a]\nusd = 1\nperod = 'day'", "at a.perod.*did you mean period"),
        ("[budgets.a]\nusd = 1\nport = 1", "move it above the first"),
        ("[budgets.a]\nper = 'tag'", "a.usd: this is required"),
        ("[compaction]\nthreshold = 'auto'", r"remove the line \[compaction\]"),
        ("threshold = 80", "write 80%"),
        ("threshold = '120%'", "such as 80%"),
        ("threshold = 128k", "not valid TOML.*line 1"),
        ("context_window = '128.000'", "whole number of tokens"),
        ("context_window = 128.000", "whole number of tokens"),
        ("summary_max_usd = '0,500'", "dollars"),
        ("upstream = 'localhost:8080'", "starts with http://"),
        ("upstream = 'http://me:hunter22@localhost'", "the value will not do"),
        ("admin_token = 'hunter2'", "the value will not do"),
        ("pin_patterns = ['(']", "regular expression"),
        ("[models.x]\ninput_usd_per_mtok = 1", "needs both"),
        ("port = 1\nPORT = 2", "given twice"),
    ],
)
def test_a_mistake_is_named_with_its_fix(load, text, told):
    with pytest.raises(UserError, match=told) as caught:
        load(text)
    assert "hunter" not in str(caught.value)


def test_a_mistyped_variable_is_named():
    with pytest.raises(UserError, match=r"PLEAT_UPSTREM.*did you mean upstream"):
        load_settings(environ={"PLEAT_UPSTREM": "x"})


def test_model_tables_go_from_the_upstream_to_the_general(load):
    settings = load("""
        context_window = "9k"
        [models."GPT-5*"]
        threshold = "50%"
        [models."*"]
        threshold = "70%"
        input_usd_per_mtok = 1
        output_usd_per_mtok = 2
        cache_read_usd_per_mtok = 0.5
        [upstreams.local]
        url = "http://localhost/v1"
        context_window = "4k"
        models."*" = { input_usd_per_mtok = 0, output_usd_per_mtok = 0 }
    """)
    general, local = settings.for_model("gpt-5-mini"), settings.for_model("qwen", "local")
    assert (general.context_window, general.threshold.share, general.input_usd_per_mtok) == (9000, 0.5, 1)
    assert (local.context_window, local.threshold.share, local.cache_read_usd_per_mtok) == (4000, 0.7, None)


def test_the_example_file_lists_every_setting_with_a_value_that_works(load):
    example = (Path(__file__).parents[2] / "config" / "pleat.example.toml").read_text()
    assert load(example) == load("")
    settings = load(re.sub(r"(?m)^# ", "", example))
    tables = [*settings.models.values(), *settings.upstreams.values(), *settings.budgets.values()]
    assert len(tables) == 3
    assert all(table.model_fields_set == set(type(table).model_fields) for table in (settings, *tables))


@pytest.mark.parametrize(("key", "url"), [("upstream", "upstream"), ("anthropic", "anthropic_upstream")])
def test_a_key_in_the_users_own_file_does_not_follow_another_upstream(tmp_path, key, url):
    (own := tmp_path / "pleat" / "pleat.toml").parent.mkdir()
    own.write_text(f'{key}_key_env = "KEY"')
    environ, flags = {"XDG_CONFIG_HOME": str(tmp_path)}, {url: "http://127.0.0.1:1/v1"}
    with pytest.raises(UserError, match=f"PLEAT_{key.upper()}_KEY_ENV"):
        load_settings(None, flags, environ)
    assert getattr(load_settings(own, flags, environ), f"{key}_key_env") == "KEY"
