"""How to set up and run each agent from npm: with an empty environment, a fresh home and a made-up key."""

import asyncio
import contextlib
import json
import os
import pty
import termios
from dataclasses import dataclass, field
from pathlib import Path

from tests.support.proxy import eventually

_CLEAR_LINE = b"\x15"


@dataclass
class Program:
    installs: Path
    """Holds `node22`, and `npm/NAME` for each agent."""
    home: Path
    url: str = ""
    answered: asyncio.Event = field(default_factory=asyncio.Event)
    """Set by the test when the resumed turn is over, for a program that does not exit by itself."""

    rules_file = "AGENTS.md"
    skill_file = ".agents/skills/release/SKILL.md"

    @property
    def project(self):
        return self.home / "project"

    def installed(self, name, path):
        return self.installs / "npm" / name / "node_modules" / path

    def write(self, path, text):
        path = self.project / path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text if isinstance(text, str) else json.dumps(text))

    def add_rule(self, rule):
        self.write(self.rules_file, rule)

    def environment(self, **variables):
        return {
            "PATH": f"{self.installs / 'node22/bin'}:{os.defpath}",
            "HOME": str(self.home),
            "OPENAI_API_KEY": "made-up",
            "OPENAI_BASE_URL": self.url,
        } | variables

    async def execute(self, *command, **variables):
        process = await asyncio.create_subprocess_exec(
            *command,
            cwd=self.project,
            env=self.environment(**variables),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        try:
            printed = (await asyncio.wait_for(process.communicate(), 300))[0].decode()
        finally:
            if process.returncode is None:
                process.terminate()
        assert process.returncode == 0, printed[-3000:]
        return printed


class Codex(Program):
    opening_tokens = 12_000

    def shell(self, command):
        return "exec", f"text((await tools.exec_command({json.dumps({'cmd': command})})).output)"

    def loading_calls(self):
        return [self.shell(f"cat {self.skill_file}")]

    async def say(self, message, *flags, resume=False):
        self.write(
            self.home / ".codex/config.toml",
            f"""check_for_update_on_startup = false
            sandbox_mode = "workspace-write"
            model_provider = "pleat"
            analytics.enabled = false
            feedback.enabled = false
            [model_providers.pleat]
            name = "pleat"
            base_url = "{self.url}"
            env_key = "OPENAI_API_KEY"
            """,
        )
        command = [self.installed("codex", ".bin/codex"), "exec", "--skip-git-repo-check", *flags]
        return await self.execute(*command, *["resume", "--last"] * resume, message)


class Opencode(Program):
    opening_tokens = 8_000
    rules_file = "billing/AGENTS.md"

    def shell(self, command):
        return "bash", {"command": command, "description": "Run a step"}

    def loading_calls(self):
        return [("skill", {"name": "release"}), ("read", {"filePath": f"{self.project}/billing/rates.py"})]

    async def say(self, message, *flags, resume=False):
        features = ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS", "SHARE")
        quiet = {f"OPENCODE_DISABLE_{feature}": "1" for feature in features}
        program = self.installed("opencode", "opencode-linux-x64/bin/opencode")
        command = [program, "run", "-m", "openai/gpt-5.2", *flags, *["-c"] * resume]
        # It puts quotes round an argument that has a space in it.
        return await self.execute(*command, *message.split(), npm_config_offline="true", **quiet)


class Pi(Program):
    opening_tokens = 2_000

    def shell(self, command):
        return "bash", {"command": command}

    def loading_calls(self):
        return [("read", {"path": f"{self.project}/{self.skill_file}"})]

    async def say(self, message, *flags, resume=False):
        providers = {"anthropic": {"baseUrl": self.url.removesuffix("/v1")}}
        self.write(self.home / ".pi/agent/models.json", {"providers": providers})
        command = [self.installed("pi", ".bin/pi"), "--provider", "anthropic", "--model", "claude-sonnet-4-5"]
        quiet = {"PI_OFFLINE": "1", "PI_TELEMETRY": "0", "PI_SKIP_VERSION_CHECK": "1"}
        return await self.execute(
            *command, *flags, *["-c"] * resume, "-p", message, ANTHROPIC_API_KEY="made-up", **quiet
        )


class QwenCode(Program):
    opening_tokens = 20_000
    skill_file = ".qwen/skills/release/SKILL.md"

    def add_rule(self, rule):
        self.write(".qwen/rules/billing.md", f'---\npaths:\n  - "billing/**"\n---\n{rule}')

    def shell(self, command):
        return "run_shell_command", {"command": command, "is_background": False}

    def loading_calls(self):
        read = ("read_file", {"file_path": f"{self.project}/billing/rates.py"})
        return [("skill", {"skill": "release"}), read]

    async def say(self, message, *flags, resume=False):
        settings = {
            "general": {"enableAutoUpdate": False},
            "privacy": {"usageStatisticsEnabled": False},
            "telemetry": {"enabled": False},
        }
        self.write(self.home / ".qwen/settings.json", settings)
        command = [self.installed("qwen", ".bin/qwen"), *(flags or ["--yolo"]), *["-c"] * resume]
        return await self.execute(*command, "-p", message, OPENAI_MODEL="gpt-4o")


class Cline(Program):
    opening_tokens = 6_000
    skill_file = ".cline/skills/release/SKILL.md"

    def shell(self, command):
        return "run_commands", {"commands": [command]}

    def loading_calls(self):
        # Cline rewrites a read once the file is read again.
        read = ("read_files", {"files": [{"path": f"{self.project}/billing/rates.py"}]})
        return [read, ("skills", {"skill": "release"}), read]

    @property
    def command(self):
        return self.installed("cline", "@cline/cli-linux-x64/bin/cline"), "--data-dir", self.home / "cline"

    def environment(self, **variables):
        return super().environment(CLINE_TELEMETRY_DISABLED="1", CLINE_NO_AUTO_UPDATE="1", **variables)

    async def say(self, message, *flags, resume=False):
        if not resume:
            program, *state = self.command
            login = ("-p", "openai-compatible", "-k", "made-up", "-m", "gpt-4.1", "-b", self.url)
            await self.execute(program, "auth", *login, *state)
            return await self.execute(*self.command, "--act", *flags, message)
        async with self.resumed(*flags) as terminal:
            await terminal.enter(message)
            await asyncio.wait_for(self.answered.wait(), 200)
        return terminal.shown.decode(errors="replace")

    @contextlib.asynccontextmanager
    async def resumed(self, *flags):
        """It resumes only in a terminal, and then stays open."""
        (session,) = (path for path in (self.home / "cline/sessions").iterdir() if "__" not in path.name)
        screen, device = pty.openpty()
        termios.tcsetwinsize(device, (50, 160))
        process = await asyncio.create_subprocess_exec(
            *(*self.command, "--act", *flags, "--id", session.name),
            cwd=self.project,
            env=self.environment(TERM="xterm-256color"),
            stdin=device,
            stdout=device,
            stderr=device,
        )
        terminal = Terminal(screen)
        asyncio.get_running_loop().add_reader(screen, lambda: terminal.shown.extend(os.read(screen, 2**16)))
        try:
            await terminal.shows("done.")
            yield terminal
        finally:
            process.terminate()
            await process.wait()
            asyncio.get_running_loop().remove_reader(screen)
            os.close(screen)
            os.close(device)


@dataclass
class Terminal:
    screen: int
    shown: bytearray = field(default_factory=bytearray)

    async def shows(self, word, after=0, seconds=120):
        await eventually(lambda: word.encode() in self.shown[after:], seconds)

    async def enter(self, text):
        """What is typed while the program is busy can be lost, so it is typed until it shows."""
        for _ in range(20):
            before = len(self.shown)
            os.write(self.screen, _CLEAR_LINE + text.encode())
            with contextlib.suppress(AssertionError):
                await self.shows(text.split()[-1].lstrip("/"), before, seconds=6)
                await asyncio.sleep(0.5)
                os.write(self.screen, b"\r")
                return
        raise AssertionError(self.shown[-3000:])

    async def command(self, text, has_worked):
        """Some commands ask to be confirmed."""
        await asyncio.sleep(2)  # for the turn before it to end
        await self.enter(text)
        for _ in range(30):
            await asyncio.sleep(2)
            if has_worked():
                return
            os.write(self.screen, b"\r")
        raise AssertionError(self.shown[-3000:])
