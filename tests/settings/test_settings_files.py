"""Which files the settings come from, and how they combine."""

import json
import plistlib
from pathlib import Path

import pytest
from click.testing import CliRunner

from proxy.cli import main
from proxy.errors import UserError
from proxy.locations import find_store
from proxy.settings import load_settings
from proxy.simulator import Client

HELLO = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hello"}]}


@pytest.fixture(autouse=True)
def own(tmp_path, monkeypatch, provider):
    """The user's file, in a fresh home."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CONFIG_HOME")
    monkeypatch.setenv("PLEAT_UPSTREAM", provider.url)
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / ".config/pleat/pleat.toml").parent.mkdir(parents=True)
    path.write_text("budgets.own.usd = 5")
    return path


def written(name, text):
    Path(name).write_text(text)
    return Path(name)


def test_every_source_adds_its_entries_and_the_later_wins(own, monkeypatch):
    files = [own, Path("variable"), Path("first"), Path("second")]
    for number, file in enumerate(files, 1):
        file.write_text(
            f'keep_turns = {number}\ndata_dir = "d{number}"\nbudgets.b{number}.usd = 1\n'
            f'client_keys.k{number} = "long key {number}"\nupstreams.u{number}.url = "http://127.0.0.1:9"'
        )
    monkeypatch.setenv("PLEAT_CONFIG", "variable")
    monkeypatch.setenv("PLEAT_BUDGETS", '{"b1": {"usd": 7}}')
    settings = load_settings(files[2:])
    caps = {name: budget.usd for name, budget in settings.budgets.items()}
    assert caps == {"b1": 7, "b2": 1, "b3": 1, "b4": 1}
    assert list(settings.upstreams) == ["u4", "u3", "u2", "u1"] and len(settings.client_keys) == 4
    assert settings.keep_turns == 4
    assert find_store(files[2:], None, None).data_dir == settings.data_dir == Path("d4")
    assert list(load_settings(Path("frugal")).budgets) == ["b1", "b2"]


@pytest.mark.parametrize("line_end", ["\r", "\r\n"])
def test_the_quick_reader_finds_the_same_ledger_whatever_the_line_ends(own, line_end):
    own.write_bytes(f'# mine{line_end}data_dir = "ledger"{line_end}'.encode("utf-16"))
    assert find_store(None, None, None).data_dir == load_settings().data_dir == Path("ledger")


def test_another_environment_has_a_users_file_only_if_it_names_the_folder(tmp_path):
    assert not load_settings(environ={}).budgets
    assert list(load_settings(environ={"XDG_CONFIG_HOME": str(tmp_path / ".config")}).budgets) == ["own"]


@pytest.mark.parametrize("pattern", ["gpt-*", "*"])
def test_later_patterns_win_and_a_price_is_taken_whole(own, pattern):
    price = "input_usd_per_mtok = 1\noutput_usd_per_mtok = 2\n"
    own.write_text(
        f'[models."gpt-*"]\nthreshold = "9k"\ncontext_window = "20k"\n{price}cache_read_usd_per_mtok = 1'
    )
    found = load_settings(written("later", f'[models."{pattern}"]\nthreshold = "5k"\n{price}')).for_model(
        "gpt-5"
    )
    assert (found.threshold.tokens, found.context_window, found.cache_read_usd_per_mtok) == (
        5000,
        20_000,
        None,
    )


def test_an_upstream_of_the_same_name_does_not_inherit_a_key(own):
    own.write_text('upstreams.x = {url = "http://127.0.0.1:8", key_env = "HELD"}')
    assert (
        not load_settings(written("later", 'upstreams.x.url = "http://127.0.0.1:9"')).upstreams["x"].key_env
    )


@pytest.mark.parametrize("text", ["budgets.a.usd = 'much'", "budgets = 5", "port = 1\nPORT = 2", "port = ["])
def test_a_mistake_names_its_file(own, text):
    own.write_text(text)
    with pytest.raises(UserError, match=r"\.config/pleat/pleat\.toml") as caught:
        load_settings(written("later", "budgets.b.usd = 1"))
    assert "later" not in str(caught.value)


async def test_check_names_the_files_that_it_read_and_the_one_that_it_did_not(pleat, own, tmp_path):
    written("pleat.toml", "keep_turns = 2")
    unnamed, named = await pleat("check", "--json"), await pleat("check", "--json", "--config", "pleat.toml")
    assert "./pleat.toml is not read" in unnamed.stderr and not named.stderr
    assert json.loads(unnamed.stdout)["findings"][0]["text"] == f"read {own}."
    assert json.loads(named.stdout)["findings"][0]["text"] == f"read {own}, then {tmp_path}/pleat.toml."


def test_a_service_gets_every_file(tmp_path, monkeypatch):
    written("pleat.toml", "not even TOML")
    monkeypatch.setenv("PLEAT_CONFIG", str(written("a", "")))
    result = CliRunner().invoke(main, ["service", "--manager=launchd", "--config=frugal", "--config=careful"])
    job = plistlib.loads(result.stdout_bytes)
    assert job["ProgramArguments"][-3:] == [f"--config={tmp_path}/a", "--config=frugal", "--config=careful"]
    assert job["EnvironmentVariables"]["XDG_CONFIG_HOME"] == str(tmp_path / ".config")
    assert "./pleat.toml is not read" in result.stderr


async def test_a_server_reloads_the_users_file_and_status_follows_it(spawn_proxy, pleat, own, tmp_path):
    written("pleat.toml", "not even TOML")
    process, origin = await spawn_proxy("--config", "frugal")
    assert "./pleat.toml is not read" in (tmp_path / "log").read_text()
    async with Client(f"{origin}/v1") as client:
        assert (await client.post(HELLO)).status == 200
        own.write_text('budgets.own.usd = "0.000001"')
        assert "Applied: budgets." in (await pleat("reload", "--data-dir", tmp_path / "data")).stdout
        assert (await client.post(HELLO)).status == 429
    process.terminate()
    await process.wait()
    own.write_text("budgets.renamed.usd = 9")
    status = await pleat("status", "--data-dir", tmp_path / "data")
    assert "budget renamed" in status.stdout and not status.stderr
