"""The README's commands work as they are written, and the docs' links lead somewhere."""

import asyncio
import os
import re
import shlex
import signal
import sys
from pathlib import Path

import pytest

from proxy.settings import load_settings
from proxy.simulator import Client, coding_run

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text()
COMMANDS = [
    shlex.split(line, comments=True)
    for block in re.findall(r"(?s)```sh\n(.*?)```", README)
    for line in block.splitlines()
]
# Stands in for the agent: one call to the base URL that `pleat run` gives it.
AGENT = f"""#!{sys.executable}
import os, urllib.request as u
u.urlopen(u.Request(os.environ["OPENAI_BASE_URL"] + "/responses", b'{{"model": "gpt-5", "input": "Hi"}}'))
"""


async def run(command, folder, environ, provider, key="made-up-key"):
    """A command that serves is used for a short run, and then stopped."""
    process = await asyncio.create_subprocess_exec(
        *command,
        cwd=folder,
        env=environ,
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
        start_new_session=True,
    )
    serves = command[:2] == ["pleat", "serve"]
    if serves:
        try:
            await process.stdout.readuntil(b"export OPENAI_BASE_URL=")
            scripted = coding_run(5, seed=len(provider.received))
            provider.script = scripted.script
            async with Client((await process.stdout.readline()).decode().strip(), key=key) as client:
                assert not any(
                    [(await client.send(history, scripted.tools)).error for history in scripted.histories()]
                )
        finally:
            os.killpg(process.pid, signal.SIGTERM)
    output = b"".join(await process.communicate()).decode()
    assert process.returncode == 0, f"{command}: {output}"
    return output


@pytest.fixture
def environ(provider, tmp_path):
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    own = {"PLEAT_UPSTREAM": provider.url, "PLEAT_PORT": "0", "PLEAT_DATA_DIR": str(tmp_path / "data")}
    # `pleat replay` reads the logs under the home folder, or wherever an agent's own variable points.
    kept = {name: os.environ[name] for name in ("TIKTOKEN_CACHE_DIR", "CI") if name in os.environ}
    return kept | own | {"PATH": path, "HOME": str(tmp_path)}


async def test_the_pleat_commands(provider, environ, tmp_path):
    (own := tmp_path / ".config/pleat/pleat.toml").parent.mkdir(parents=True)
    own.write_text(re.search(r"(?s)```toml\n(.*?)```", README)[1])
    (tmp_path / "claude").write_text(AGENT)
    (tmp_path / "claude").chmod(0o700)
    said = {}
    for command in COMMANDS:
        if command[0] == "pleat":  # tests/installed has the install
            command = [provider.url if word.startswith("http://localhost") else word for word in command]
            said[command[1]] = await run(command, tmp_path, environ, provider)
    assert "272,000" in said["check"] and "Files changed" in said["handoff"]
    assert len((tmp_path / "calls.csv").read_text().splitlines()) == 1 + 4 * 5 + 1


def test_the_file_to_start_from_works_with_and_without_its_comments(tmp_path):
    (path := tmp_path / "pleat.toml").write_text(text := (ROOT / "config/pleat.toml").read_text())
    assert load_settings(path) == load_settings()
    path.write_text(re.sub(r"(?m)^# (?=\w+ = |\[)", "", text))
    assert load_settings(path).budgets["each-run"].usd == 5


async def test_the_teams_settings(provider, environ, tmp_path):
    secrets = iter(["admin-secret", "first-secret", "second-secret"])
    written = re.findall(r"(?s)```toml\n(.*?)```", README)[1]
    (tmp_path / "team.toml").write_text(re.sub(r"\.\.\.", lambda _: next(secrets), written))
    environ |= {"PLEAT_HOST": "127.0.0.1", "OPENAI_API_KEY": "held-key", "ANTHROPIC_API_KEY": "other-key"}
    await run(["pleat", "serve", "--config", "team.toml"], tmp_path, environ, provider, key="second-secret")
    assert {received.credential for received in provider.received} == {"held-key"}
    assert "laptop-2" in await run(["pleat", "report", "--by", "caller"], tmp_path, environ, provider)


@pytest.mark.parametrize("target", [command[1] for command in COMMANDS if command[0] == "make"])
async def test_the_make_targets(provider, environ, target):
    """In the environment that is already installed. Each is given little to do: other tests do the rest."""
    arguments, expected = {
        "demo": ("--help", "scripted agent"),
        "test": ("-n0 tests/settings/test_settings.py", " passed"),
    }[target]
    installed = [f"--old-file={sys.prefix}/.installed{extra}" for extra in ("", "-test")]
    command = ["make", target, *installed, f"VENV={sys.prefix}", f"ARGS={arguments}"]
    assert expected in await run(command, ROOT, environ, provider)


@pytest.mark.parametrize(
    "page",
    [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))],
    ids=lambda page: page.name,
)
def test_links_lead_somewhere(page):
    for target, _, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(#([^)]*))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]
