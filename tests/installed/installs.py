"""Pleat does its main job when it is installed outside the checkout.

These need a package index, so they are run by name: pytest tests/installed/installs.py
"""

import asyncio
import contextlib
import json
import os
import plistlib
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import aiohttp
import pytest

from proxy.simulator import Client, coding_run

ROOT = Path(__file__).parents[2]
CONSTRAINTS = ["--quiet", "--constraint", str(ROOT / "config" / "constraints.txt")]


@contextlib.asynccontextmanager
async def served(command, environ, folder):
    process = await asyncio.create_subprocess_exec(*command, env=environ, cwd=folder, stdout=subprocess.PIPE)
    try:
        await process.stdout.readuntil(b"OPENAI_BASE_URL=")
        yield (await process.stdout.readline()).decode().strip().removesuffix("/v1")
    finally:
        process.terminate()
        assert await process.wait() == 0


async def do_the_main_job(provider, origin, environ, folder):
    run = coding_run(40)
    provider.window_tokens, provider.script = 12_000, run.script
    async with Client(f"{origin}/v1", stream=True) as client:
        for history in run.histories():
            assert not (await client.send(history, run.tools)).error
    report = subprocess.run(
        ["pleat", "report", "--json"], env=environ, cwd=folder, capture_output=True, check=True
    )
    totals = json.loads(report.stdout)["totals"]
    assert totals["calls"] == 40 and totals["compactions"] >= 2


def environment(provider, folder):
    return os.environ | {"PLEAT_UPSTREAM": provider.url, "PLEAT_CONTEXT_WINDOW": "12k", "HOME": str(folder)}


@pytest.fixture(scope="module")
def installers(tmp_path_factory):
    """A folder with pip, uv and pipx."""
    venv = tmp_path_factory.mktemp("installers")
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    subprocess.run([venv / "bin" / "pip", "install", "--quiet", "--no-compile", "uv", "pipx"], check=True)
    return venv / "bin"


def install_with_pip(source, home):
    """Returns the folder of the command, as the next one does."""
    subprocess.run([sys.executable, "-m", "venv", home / "venv"], check=True)
    pip, wanted = home / "venv" / "bin" / "pip", f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([pip, "wheel", "--quiet", "--no-deps", "--wheel-dir", home, ROOT], check=True)
        (wanted,) = home.glob("pleat_proxy-*.whl")
    subprocess.run([pip, "install", "--no-compile", *CONSTRAINTS, wanted], check=True)
    return pip.parent


def install_as_a_tool(command, home):
    """As the docs say, so with the newest libraries. The clone is gone afterwards."""
    subprocess.run(["git", "clone", "--quiet", ROOT, home / "clone"], check=True)
    own_folders = ("XDG_", "PIPX_", "UV_TOOL_")
    environ = {name: value for name, value in os.environ.items() if not name.startswith(own_folders)}
    environ |= {"HOME": str(home), "UV_PYTHON": sys.executable, "PIP_COMPILE": "false"}
    subprocess.run([*command, "install", "."], cwd=home / "clone", env=environ, check=True)
    shutil.rmtree(home / "clone")
    return home / ".local" / "bin"


@pytest.mark.parametrize("source", ["wheel", "git", "uv tool", "pipx"])
async def test_an_installed_copy_compacts_and_has_its_dashboard_and_presets(
    provider, tmp_path, source, request
):
    if source in ("wheel", "git"):
        commands = install_with_pip(source, tmp_path)
    else:
        program, *words = source.split()
        commands = install_as_a_tool([request.getfixturevalue("installers") / program, *words], tmp_path)
    environ = environment(provider, tmp_path) | {"PATH": str(commands)}
    environ |= {"XDG_DATA_HOME": str(tmp_path), "XDG_CONFIG_HOME": str(tmp_path)}
    async with served(["pleat", "serve", "--port", "0", "--config", "frugal"], environ, tmp_path) as origin:
        await do_the_main_job(provider, origin, environ, tmp_path)
        async with aiohttp.ClientSession(raise_for_status=True) as http:
            static = ROOT / "proxy" / "dashboard" / "static"
            page = await (await http.get(f"{origin}/pleat/")).text()
            assert page == (static / "index.html").read_text()
            assets = re.findall(r'(?:src|href)="([^"#:]+\.\w+)"', page)
            assert assets and all(
                [await (await http.get(f"{origin}/pleat/{name}")).read() for name in assets]
            )
    script = (commands / "pleat").resolve()
    (package,) = script.parents[1].glob("lib/*/site-packages/proxy")
    for folder in ("dashboard/static", "presets"):
        assert set(os.listdir(package / folder)) == set(os.listdir(ROOT / "proxy" / folder))  # noqa: PTH208
    printed = subprocess.check_output(["pleat", "service", "--manager", "launchd"], env=environ, cwd=tmp_path)
    assert plistlib.loads(printed)["ProgramArguments"] == [str(script), "serve"]


async def test_the_dockerfiles_commands_install_and_start_pleat(
    provider, tmp_path, vocabulary, unused_tcp_port
):
    """Outside Docker: its paths are moved under a temporary folder, and the user is not changed."""
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", " ").replace("8787", str(unused_tcp_port))
    text = re.sub(r"(?<![\w/])/(opt/pleat|data)\b", rf"{tmp_path}/\1", text)
    build, final = (re.findall(r"(?m)^([A-Z]+) (.*)", stage) for stage in text.split("FROM ")[1:])
    source, environ = tmp_path / "src", environment(provider, tmp_path)
    environ["PATH"] = f"{Path(sys.executable).parent}:{environ['PATH']}"
    shutil.copytree(os.environ["TIKTOKEN_CACHE_DIR"], tmp_path / "opt" / "pleat" / "tiktoken")  # no download
    for instruction, rest in build + [step for step in final if step[0] == "ENV"]:
        if instruction == "ENV":
            environ |= dict(
                pair.replace("$PATH", environ["PATH"]).split("=", 1) for pair in shlex.split(rest)
            )
        elif instruction == "COPY":
            *names, target = rest.split()
            (source / target).mkdir(parents=True, exist_ok=True)
            subprocess.run(
                ["cp", "-r", *(f"{n}/." if (ROOT / n).is_dir() else n for n in names), source / target],
                cwd=ROOT,
                check=True,
            )
        elif instruction == "RUN":
            subprocess.run(
                rest, shell=True, cwd=source, env=environ | {"HOME": os.environ["HOME"]}, check=True
            )
    steps = dict(final)
    health_check = json.loads(steps["HEALTHCHECK"].partition("CMD ")[2])
    assert subprocess.run(health_check, env=environ, capture_output=True).returncode != 0
    async with served(
        json.loads(steps["ENTRYPOINT"]) + json.loads(steps["CMD"]), environ, tmp_path
    ) as origin:
        await do_the_main_job(provider, origin, environ, tmp_path)
        assert subprocess.run(health_check, env=environ).returncode == 0
        async with aiohttp.ClientSession() as http:
            assert (await (await http.get(f"{origin}/healthz")).json())["tokenizer"] == "o200k_base"
            assert (await http.get(f"{origin}/metrics")).status == 403
