"""Real Claude Code in a home of its own, behind `pleat run`, with a scripted model.

async with ClaudeCode(program, tmp_path, "threshold = 40000") as claude:
    claude.model.replies += [call("Bash", command="ls"), Reply("Done.")]
    await claude.ask("List the files.")
    claude.main_calls[-1].prompt.text
"""

import asyncio
import itertools
import json
import os
import sys
from dataclasses import dataclass, field, replace
from decimal import Decimal
from pathlib import Path

from proxy.history.message import ToolCall
from proxy.simulator import ScriptedReply, Simulator, Tariff

PRICES = """[models."*"]
input_usd_per_mtok = 5
output_usd_per_mtok = 25
cache_read_usd_per_mtok = 0.5
cache_write_usd_per_mtok = 6.25
"""
QUIET = {
    "DISABLE_TELEMETRY": "1",
    "DISABLE_AUTOUPDATER": "1",
    "DISABLE_ERROR_REPORTING": "1",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "PLEAT_DOWNLOAD_VOCABULARY": "false",
}
ALLOWED = ["--permission-mode", "acceptEdits", "--allowedTools", "Bash,Read,Edit,Write,Agent,Skill"]
_IDS = itertools.count(1)


def call(tool, /, **arguments):
    return ScriptedReply(calls=(ToolCall(f"toolu_{next(_IDS):04}", tool, json.dumps(arguments)),))


def long_steps(numbers, lines=150):
    """Shell commands that each print about 12 tokens a line, and leave their number in steps.txt."""
    listing = "seq -f 'record %g of batch {0} was checked and is in order' {1}"
    return [call("Bash", command=f"echo {n} >> steps.txt; {listing.format(n, lines)}") for n in numbers]


def is_sub_agent(received):
    return "x-claude-code-agent-id" in received.headers


def is_main(received):
    return received.headers.get("x-claude-code-request-class") == "main"


@dataclass
class Model:
    """Gives its replies in order, each with signed thinking. A reply may be a function of the request."""

    replies: list = field(default_factory=list)
    sub_agent_replies: list = field(default_factory=list)

    def __call__(self, received):
        queue = (
            self.sub_agent_replies if is_sub_agent(received) else self.replies if is_main(received) else []
        )
        reply = queue.pop(0) if queue else ScriptedReply("Nothing more to do.")
        reply = reply(received) if callable(reply) else reply
        return replace(reply, thinking=f"Weighing up request {received.number}.")


class ClaudeCode:
    """Use it with `async with`. `settings` is TOML for Pleat; `options` go to the simulator."""

    def __init__(self, program, folder, settings="", **options):
        self.program, self.home, self.project = program, Path(folder), Path(folder) / "project"
        self.model = Model()
        prices = Tariff.of("5", "25", cache_read="0.5", cache_write="6.25")
        self.provider = Simulator(script=self.model, prices=prices, **options)
        self.project.mkdir(parents=True)
        (self.home / "pleat.toml").write_text(f"{settings}\n{PRICES}")

    async def __aenter__(self):
        await self.provider.__aenter__()
        self.environment = QUIET | {
            "PATH": os.defpath,
            "HOME": str(self.home),
            "TMPDIR": str(self.home),
            "PLEAT_CONFIG": str(self.home / "pleat.toml"),
            "PLEAT_UPSTREAM": self.provider.url,
            "ANTHROPIC_BASE_URL": self.provider.origin,
            "ANTHROPIC_API_KEY": "made-up",
        }
        return self

    async def __aexit__(self, *raised):
        await self.provider.__aexit__(*raised)

    @property
    def main_calls(self):
        return list(filter(is_main, self.provider.calls))

    @property
    def refusals(self):
        return [received.error for received in self.provider.received if received.api and received.error]

    def write(self, name, content):
        """Write a file of the project: text, or settings as JSON."""
        path = self.project / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    async def ask(self, prompt, *flags, status=0):
        """Run one turn with `-p`. Returns all that was printed."""
        return await self.pleat("run", "--", self.program, *ALLOWED, *flags, "-p", prompt, status=status)

    async def totals(self):
        return json.loads(await self.pleat("report", "--json"), parse_float=Decimal)["totals"]

    async def pleat(self, *arguments, status=0):
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "proxy", *map(str, arguments)),
            cwd=self.project,
            env=self.environment,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        try:
            printed = (await asyncio.wait_for(process.communicate(), 300))[0].decode()
        finally:
            if process.returncode is None:
                process.terminate()
        assert process.returncode == status, printed[-3000:]
        return printed
