"""Real agents are connected, started by their plain commands and booked, and then disconnected.

The file's name keeps it out of the default suite. It needs what the other real agents' tests need.
"""

import json

import pytest

from proxy.simulator import ScriptedReply, Simulator
from tests.agents.claude_harness import QUIET
from tests.agents.real_claude_code import program  # noqa: F401
from tests.agents.real_node_agents import installs  # noqa: F401
from tests.cli.test_connect import CLAUDE, CODEX, OPENCODE, PI, Home
from tests.support.node_agents import Program

OFFLINE = {
    f"OPENCODE_DISABLE_{part}": "1" for part in ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "SHARE")
}
OFFLINE |= QUIET | {
    "PI_OFFLINE": "1",
    "PI_TELEMETRY": "0",
    "PI_SKIP_VERSION_CHECK": "1",
    "npm_config_offline": "true",
}
# Should a setting not take, the call ends at a closed port and not at a vendor.
DEAD_END = {"HTTPS_PROXY": "http://127.0.0.1:9", "NO_PROXY": "127.0.0.1"}
CODEX_SETTINGS = """# My own.
check_for_update_on_startup = false

[analytics]
enabled = false  # and it stays so
"""
FILES = {
    "claude": (CLAUDE, '{\n    "permissions": {"allow": ["Bash(ls)"]}\n}\n'),
    "codex": (CODEX, CODEX_SETTINGS),
    "opencode": (
        OPENCODE,
        '{\n  "$schema": "https://opencode.ai/config.json",\n  // My own.\n  "autoupdate": false,\n}\n',
    ),
    "pi": (PI, json.dumps({"providers": {}})),
}


class Plain(Program):
    def environment(self, **variables):
        keys = dict.fromkeys(("OPENAI_API_KEY", "CODEX_API_KEY", "ANTHROPIC_API_KEY"), "made-up")
        usual = super().environment(TMPDIR=str(self.home), **OFFLINE, **DEAD_END, **keys)
        return {name: value for name, value in usual.items() if name != "OPENAI_BASE_URL"}


@pytest.mark.parametrize("agent", FILES)
async def test_a_plain_command_is_booked_and_the_file_comes_back(agent, installs, program, tmp_path):  # noqa: F811
    async with Simulator(script=lambda _: ScriptedReply("All done."), keeps_responses=True) as provider:
        home = Home(tmp_path / "home", provider)
        plain, (name, text) = Plain(installs, home.path), FILES[agent]
        plain.write("README", "")
        path = home.write(name, text)
        command = {
            "claude": [program, "-p"],
            "codex": [plain.installed("codex", ".bin/codex"), "exec", "--skip-git-repo-check"],
            "opencode": [
                plain.installed("opencode", "opencode-linux-x64/bin/opencode"),
                "run",
                "-m",
                "openai/gpt-5.2",
            ],
            "pi": [
                plain.installed("pi", ".bin/pi"),
                "--provider",
                "anthropic",
                "--model",
                "claude-sonnet-4-5",
                "-p",
            ],
        }[agent]
        async with home.server:
            await home.pleat("connect", agent)
            assert "All done." in await plain.execute(*command, "Greet.")
            rows = [row for row in home.server.rows() if row.output_tokens]
            assert len(rows) == len([call for call in provider.calls if call.reply]) > 0
            assert str(plain.project) in {row.project for row in rows} and not any(
                row.end_user for row in rows
            )
            await home.pleat("disconnect", agent)
    assert path.read_bytes() == text.encode() and not list(home.path.glob(".config/pleat/*"))
