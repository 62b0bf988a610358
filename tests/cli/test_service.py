"""`pleat service`, in a fresh home whose PATH has only stand-ins for systemctl and launchctl."""

import asyncio
import json
import os
import plistlib
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from proxy.cli import main
from proxy.cli.serve import read_env_file, with_variables
from proxy.errors import UserError
from proxy.history.message import Message, Role
from proxy.simulator import Client
from tests.cli import service_manager as stand_in

ODD = 'it\'s 100%h "$HOME" ${x} <a&b> \\ é;'
HELLO = [Message(Role.USER, ("Hello",))]
NOWHERE = "--upstream=http://127.0.0.1:9/v1"
FILES = {"systemd": "config/systemd/user/pleat.service", "launchd": "Library/LaunchAgents/local.pleat.plist"}
ANALYZER = shutil.which("systemd-analyze")
each_manager = pytest.mark.parametrize("manager", FILES)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    home = tmp_path / ODD
    for folder in ("bin", "manager", "work ", "run"):
        (home / folder).mkdir(0o700, parents=True)
    for name in ("systemctl", "launchctl"):
        script(home / "bin" / name, sys.executable, "-IS", stand_in.__file__, name)
    script(home / "pleat", sys.executable, "-m", "proxy")
    for name in [name for name in os.environ if name.startswith(("XDG_", "DBUS_"))]:
        monkeypatch.delenv(name)
    folders = {"HOME": "", "PATH": "bin", "XDG_RUNTIME_DIR": "run"}
    for name, folder in (folders | {"XDG_CONFIG_HOME": "config", "XDG_DATA_HOME": "data"}).items():
        monkeypatch.setenv(name, str(home / folder))
    monkeypatch.setattr(sys, "argv", [str(home / "pleat")])
    monkeypatch.chdir(home / "work ")
    yield home
    if pid := stand_in.running_pid(home):
        os.kill(pid, signal.SIGKILL)


def script(path, *words):
    path.write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
    path.chmod(0o700)


def service(manager, *arguments, status=0):
    result = CliRunner().invoke(main, ["service", f"--manager={manager}", *arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def printed_job(manager, *arguments):
    text = service(manager, *arguments).stdout
    return stand_in.read_unit(text) if manager == "systemd" else plistlib.loads(text.encode())


@each_manager
async def test_it_serves_reloads_is_replaced_and_lets_a_call_end_when_removed(
    manager, home, provider, monkeypatch, unused_tcp_port
):
    def settings(key):
        Path("my.toml").write_text(
            f'data_dir = "ledger"\nupstream_key_env = "HELD"\nclient_keys.me = "{key}"'
        )

    async def status(key):
        async with Client(f"http://127.0.0.1:{unused_tcp_port}/v1", key=key) as client:
            return (await client.send(HELLO)).status

    provider.keys = ["made-up-'$key#"]
    monkeypatch.setenv("HELD", provider.keys[0])
    settings("first-key")
    install = ["install", "--config=my.toml", f"--port={unused_tcp_port}", f"--upstream={provider.url}"]
    told = (await asyncio.to_thread(service, manager, *install, "--save-secrets")).stdout
    assert f"OPENAI_BASE_URL=http://127.0.0.1:{unused_tcp_port}/v1" in told and "Logs:" in told
    assert await status("first-key") == 200
    assert "made-up" not in (home / FILES[manager]).read_text() + told
    assert (home / "config/pleat/service.env").stat().st_mode & 0o777 == 0o600
    assert Path("ledger/pleat.db").exists()

    settings("second-key")
    hinted = [home / "pleat", *shlex.split(re.search("Reload: +(.*)", told)[1])[1:]]
    reload = ["systemctl", "--user", "reload", "pleat.service"] if manager == "systemd" else hinted
    await asyncio.to_thread(subprocess.run, reload, check=True)
    assert (await status("first-key"), await status("second-key")) == (401, 200)

    monkeypatch.delenv("HELD")
    before = stand_in.running_pid(home)
    await asyncio.to_thread(service, manager, *install, "--workers=2")
    assert stand_in.running_pid(home) not in (None, before)

    arrived = asyncio.Event()

    async def slowly(request, received):
        if received.api:
            arrived.set()
            await asyncio.sleep(2)

    provider.intercept = slowly
    open_call = asyncio.create_task(status("second-key"))
    await arrived.wait()
    await asyncio.to_thread(service, manager, "remove")
    assert await open_call == 200
    assert (home / "manager/status").read_text() == "0"
    assert not (home / FILES[manager]).exists() and not (home / "manager/enabled").exists()
    assert "No service" in service(manager, "remove").stdout


@each_manager
def test_printing_carries_the_flags_and_variables_as_text_and_changes_nothing(manager, home, monkeypatch):
    Path("$a %b.toml").write_text('shutdown_grace_seconds = "2m"')
    monkeypatch.setenv("PLEAT_CONFIG", "$a %b.toml")
    monkeypatch.setenv("PLEAT_SUMMARY_PROMPT", f"{ODD}\nExecStartPre=/bin/false\\")
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-and-not-for-the-service")
    before = sorted(home.rglob("*"))
    job = printed_job(manager, NOWHERE, "--data-dir", "-d", "--shadow", "--threshold", "80%")
    flags = [f"--config={Path.cwd()}/$a %b.toml", f"--data-dir={Path.cwd()}/-d", NOWHERE, "--threshold=80%"]
    command = job["ProgramArguments"]
    program, *rest = command[command.index("serve") - 1 :]
    assert program == str(home / "pleat") and sorted(rest) == sorted(["serve", *flags, "--shadow"])
    variables = job["EnvironmentVariables"]
    assert variables["PLEAT_SUMMARY_PROMPT"] == os.environ["PLEAT_SUMMARY_PROMPT"]
    assert variables["XDG_DATA_HOME"] == str(home / "data") and "OPENAI_API_KEY" not in variables
    assert job["ExitTimeOut"] > 120 and job.get("WorkingDirectory", "/") == "/"
    assert sorted(home.rglob("*")) == before


def test_without_its_script_it_names_the_interpreter_and_a_preset_by_name(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["__main__.py"])
    job = printed_job("launchd", "--config=frugal")
    assert job["ProgramArguments"] == [sys.executable, "-P", "-m", "proxy", "serve", "--config=frugal"]
    assert job["KeepAlive"] == {"SuccessfulExit": False} and job["RunAtLoad"]


@pytest.mark.parametrize("program", [f"{ODD}/pleat", "50% off & <more>/pleat"])
def test_systemd_itself_reads_the_unit_as_it_is_meant(home, monkeypatch, program):
    """`verify` loads a file by itself, and talks to no manager."""
    if not ANALYZER:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("systemd-analyze is not installed")
    program = home.parent / program
    program.parent.mkdir(exist_ok=True)
    script(program, "false")
    monkeypatch.setattr(sys, "argv", [str(program)])
    monkeypatch.setenv("PLEAT_PIN_MARKER", ODD)
    monkeypatch.setenv("PLEAT_DATA_DIR", "relative")
    unit = home.parent / "pleat.service"
    unit.write_text(service("systemd", f"--summarizer={ODD}").stdout)
    fresh = {name: str(home.parent) for name in ("HOME", "XDG_RUNTIME_DIR")}
    verify = [ANALYZER, "--user", "--man=no", "verify", unit]
    checked = subprocess.run(verify, env=fresh, capture_output=True, text=True)
    assert checked.returncode == 0 and "pleat.service" not in checked.stderr, checked.stderr
    dump = subprocess.run(verify, env=fresh | {"SYSTEMD_LOG_LEVEL": "debug"}, capture_output=True, text=True)
    assert f"Environment: PLEAT_PIN_MARKER={ODD}\n" in dump.stdout
    assert f"WorkingDirectory: {Path.cwd()}\n" in dump.stdout
    assert "Restart: on-failure" in dump.stdout and "TimeoutStopSec: 45s" in dump.stdout
    # It shows a command as a shell would quote it, and halves the dollars only as it runs it.
    line = re.search("Command Line: (.*)", dump.stdout)[1]
    words = [word.replace("\\$", "$").replace("$$", "$") for word in shlex.split(line)]
    assert words[-3:] == [str(program), "serve", f"--summarizer={ODD}"]


@each_manager
@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("PLEAT_ADMIN_TOKEN", "s3cret-token"),
        ("PLEAT_CLIENT_KEYS", json.dumps({"me": "s3cret-key"}, indent=1)),
        ("PLEAT_WEBHOOK_URL", "http://127.0.0.1:9/s3cret"),
        ("PLEAT_UPSTREAMS", json.dumps({"own": {"url": "http://127.0.0.1:9/v1?key=s3cret"}})),
        ("https_proxy", "http://me:s3cret@127.0.0.1:9"),
        ("PGPASSWORD", "s3cret"),
        ("--database", "postgresql://me:s3cret@127.0.0.1:9/pleat"),
        ("--anthropic-upstream", "http://127.0.0.1:9?key=s3cret"),
    ],
)
def test_a_secret_is_neither_written_unasked_nor_left_out_unsaid(manager, home, monkeypatch, variable, value):
    flags = [NOWHERE]
    if variable.startswith("--"):
        flags, variable = [*flags, variable, value], f"PLEAT_{variable[2:].upper().replace('-', '_')}"
    else:
        monkeypatch.setenv(variable, value)
    shown, refused = service(manager, *flags), service(manager, "install", *flags, status=1)
    assert "s3cret" not in shown.output + refused.output and "--env-file=" in shown.stdout
    assert variable in shown.stderr and variable in refused.stderr and "--save-secrets" in refused.stderr
    assert not (home / "config").exists() and not (home / "Library").exists()


@each_manager
@pytest.mark.parametrize("kind", ["file", "link", "folder"])
def test_a_file_that_is_not_its_own_stays(manager, home, kind):
    path = home / FILES[manager]
    path.parent.mkdir(parents=True)
    (home / "dotfile").write_text(service(manager).stdout)
    makers = {
        "file": lambda: path.write_bytes(b"\xff mine"),
        "link": lambda: path.symlink_to(home / "dotfile"),
    }
    makers.get(kind, path.mkdir)()
    before = path.lstat()
    for action in ("install", "remove"):
        assert "was not written by" in service(manager, action, NOWHERE, status=1).stderr
    assert (path.lstat().st_ino, path.lstat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)


@each_manager
def test_what_cannot_work_is_refused_before_anything_is_written(manager, home, monkeypatch):
    def refusal(*flags):
        told = service(manager, "install", NOWHERE, *flags, status=1).stderr
        assert not (home / "config").exists() and not (home / "Library").exists()
        return told

    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "is in use" in refusal(f"--port={taken.getsockname()[1]}")
    assert "--env-file" in refusal("--env-file=mistyped")
    assert "--port" in refusal("--port=0")
    assert "--threshold" in refusal("--threshold=soon")
    assert "control character" in refusal("--data-dir=a\x1bb")
    monkeypatch.setenv("PLEAT_UPSTREAM_KEY_ENV", "HELD")
    assert re.search("needs HELD.*export them", refusal("--save-secrets"))
    monkeypatch.setenv("HELD", "made-up")
    assert "client_keys" in refusal("--save-secrets")
    (home / "manager/absent").touch()
    assert re.search(f"No {manager} .* No medium found", refusal())
    monkeypatch.setenv("PATH", str(home / "run"))
    assert "There is no service manager" in refusal()


def test_a_service_that_does_not_come_up_points_to_its_log(home, monkeypatch, unused_tcp_port):
    monkeypatch.setattr("proxy.cli.service._START_SECONDS", 0.3)
    script(home / "pleat", "/bin/sh", "-c", "exit 1")
    told = service("systemd", "install", NOWHERE, f"--port={unused_tcp_port}", status=1).stderr
    assert "does not answer" in told and "journalctl --user -u pleat" in told


def test_a_file_of_variables_is_taken_literally_and_keeps_its_other_lines():
    path = Path("keys.env")
    values = {"B": "'quoted' $A #1 \\ ", "C": '{"me": "x=y"}', "D": "'"}
    path.write_text(with_variables('# mine\r\nexport A = "one two" \r\nB=old\n\nE=a#b"', values))
    assert read_env_file(path) == {"A": "one two", "E": 'a#b"'} | values
    assert "# mine" in path.read_text() and "old" not in path.read_text()
    path.write_text("A=1\nsk-made-up\n")
    with pytest.raises(UserError, match=r"line 2: write NAME=value, or start a comment with #\.$"):
        read_env_file(path)
