"""What opencode, pi, Gemini CLI, Qwen Code and Cline are put through, so that their logs hold every pitfall.

Each has `start`, a plain session, and `go_on`, which resumes that session, has the agent compact it, and
forks it.
"""

import asyncio
import json

from proxy.history.message import ToolCall
from proxy.simulator import ScriptedReply
from tests.agents.real_gemini_cli import QUIET
from tests.support import node_agents
from tests.support.proxy import eventually

REQUEST = "Work through every batch of ticket ZX-4471."
RESUMED = "Check the remaining batches too."
FORKED = "Try the last batch another way."
SUBTASK = "Count the files for ticket QQ-12."
SUMMARY = "The first batches of ZX-4471 are in order, by the agent's own account."


class Model:
    """Gives each thread its steps, and remembers what each request was for."""

    def __init__(self, program):
        self.program = program
        self.pending, self.subtask, self.purposes = [], [], {}
        self.steps, self.last = 0, None

    def add_steps(self, count):
        for _ in range(count):
            self.steps += 1
            self.pending.append(self.program.step(self.steps))

    def delegate(self):
        self.pending.append(self.program.delegation)
        self.subtask += [self.program.shell("ls"), *self.program.report]

    def purpose(self, received):
        blocks = [block for block in received.prompt.blocks if block.kind != "tool"]
        ends = blocks[0].text[:300] + blocks[-1].text[:300]
        for purpose, mark in self.program.side_calls:
            if mark in ends:
                return purpose
        typed = "".join(block.text for block in blocks if (block.role, block.kind) == ("user", "text"))
        is_main = any(words in received.prompt.text for words in (REQUEST, SUMMARY))
        return "sub-agent" if SUBTASK in typed and not is_main else "main"

    def __call__(self, received):
        purpose = self.purposes[received.number] = self.purpose(received)
        if purpose == "summary":
            return ScriptedReply(f"<state_snapshot>{SUMMARY}</state_snapshot>")
        pending = {"main": self.pending, "sub-agent": self.subtask}.get(purpose)
        if purpose == "main":
            self.last = received
        if not pending:
            if purpose == "main":
                self.program.answered.set()
            return ScriptedReply("All done.", thinking=self.program.thinking)
        tool, arguments = pending.pop(0)
        call = ToolCall(f"call_{received.number}", tool, json.dumps(arguments))
        return ScriptedReply("On to the next one.", (call,), self.program.thinking)


class Logged:
    """What the runs need to know of an agent."""

    side_calls = ()
    """How to tell each kind of call that is no step of the work."""
    unlogged = ()
    """The kinds of call whose usage it never logs."""
    delegation = None
    report = ()
    """The calls with which a sub-agent must end."""
    thinking = ""

    steps, lines = 40, 150
    """The length of the plain session, and of each step's output."""

    def step(self, batch):
        return self.shell(f"seq -f 'record %g of batch {batch} was checked and is in order' {self.lines}")

    def variables(self):
        """What replay needs in its environment to find the logs."""
        return {}

    async def start(self):
        await self.say(REQUEST)


class Opencode(Logged, node_agents.Opencode):
    name = "opencode"
    side_calls = (("title", "You are a title generator"), ("summary", "summariz"))
    unlogged = ("title",)
    delegation = "task", {"description": "Count", "prompt": SUBTASK, "subagent_type": "general"}
    thinking = "The batches come in order, so the next one is due."

    async def go_on(self, model):
        limit = {"context": 40_000, "input": 40_000, "output": 4_000}
        small = {"provider": {"openai": {"models": {"gpt-5.2": {"limit": limit}}}}}
        self.write(self.home / ".config/opencode/opencode.json", small)
        model.add_steps(2)
        await self.say(RESUMED, resume=True)
        model.add_steps(1)
        await self.say(FORKED, "--fork", resume=True)


class Pi(Logged, node_agents.Pi):
    name = "pi"
    side_calls = (("summary", "You are a context summarization assistant"),)
    unlogged = ("summary",)

    async def say(self, message, *flags, resume=False):
        # Its compaction keeps signed thinking, which the provider then refuses.
        await super().say(message, "--thinking", "off", *flags, resume=resume)

    async def go_on(self, model):
        early = {"compaction": {"reserveTokens": 160_000, "keepRecentTokens": 4_000}}
        self.write(self.home / ".pi/agent/settings.json", early)
        model.add_steps(2)
        await self.say(RESUMED, resume=True)
        (session,) = self.home.glob(".pi/agent/sessions/*/*.jsonl")
        model.add_steps(1)
        await self.say(FORKED, "--fork", session)


class GeminiCli(Logged, node_agents.Program):
    name = "gemini-cli"
    opening_tokens = 12_000
    steps, lines = 60, 80  # with more output than this it masks the oldest, and leaves Pleat little to save
    side_calls = (("summary", "responsible for distilling"),)
    unlogged = ("summary",)
    delegation = "invoke_agent", {"agent_name": "generalist", "prompt": SUBTASK}
    report = (("complete_task", {"result": "There are none."}),)
    thinking = "The batches come in order, so the next one is due."

    def shell(self, command):
        return "run_shell_command", {"command": command}

    async def say(self, message, *flags, **model_settings):
        login = {"security": {"auth": {"selectedType": "gemini-api-key"}}}
        settings = QUIET | login | {"model": QUIET["model"] | model_settings}
        self.write(self.home / ".gemini/settings.json", settings)
        self.project.mkdir(exist_ok=True)
        await self.execute(
            *(self.installed("gemini", ".bin/gemini"), "-m", "gemini-3.1-pro-preview", "--yolo"),
            *(*flags, "-p", message),
            GEMINI_API_KEY="made-up",
            GOOGLE_GEMINI_BASE_URL=self.url.removesuffix("/v1"),
            GEMINI_CLI_TRUST_WORKSPACE="true",
            GEMINI_CLI_NO_RELAUNCH="true",
            METADATA_SERVER_DETECTION="none",
        )

    async def go_on(self, model):
        model.add_steps(2)
        await self.say(RESUMED, "--resume", "latest", compressionThreshold=0.03)
        session = max(self.home.glob(".gemini/tmp/*/chats/*.jsonl"), key=lambda path: path.stat().st_size)
        model.add_steps(1)
        await self.say(FORKED, "--session-file", session)


class QwenCode(Logged, node_agents.QwenCode):
    name = "qwen-code"
    steps = 37  # so that the session does not end on a compaction, which a few tokens can bring or not
    side_calls = (("summary", "You are the component that summarizes"), ("memory", "Managed memory"))
    delegation = (
        "agent",
        {
            "description": "Count",
            "prompt": SUBTASK,
            "subagent_type": "general-purpose",
            "run_in_background": False,
        },
    )
    thinking = "The batches come in order, so the next one is due."

    def step(self, batch):
        """A file, since on a busy machine it loses the output of a quick command."""
        records = (
            f"record {n + 1} of batch {batch} was checked and is in order\n" for n in range(self.lines)
        )
        self.write(f"batches/{batch}.txt", "".join(records))
        return "read_file", {"file_path": f"{self.project}/batches/{batch}.txt"}

    async def go_on(self, model):
        await self.say("/compress", resume=True)
        model.add_steps(2)
        await self.say(FORKED, "--yolo", "--fork-session", resume=True)


class Cline(Logged, node_agents.Cline):
    name = "cline"
    side_calls = (("summary", "Summarize the provided coding session"),)
    delegation = "spawn_agent", {"systemPrompt": "You count files.", "task": SUBTASK}
    unlogged = ("summary",)

    def variables(self):
        return {"CLINE_DATA_DIR": str(self.home / "cline")}

    async def go_on(self, model):
        sessions = self.home / "cline/sessions"

        async def turn(message):
            model.add_steps(1)
            self.answered.clear()
            await terminal.enter(message)
            await asyncio.wait_for(self.answered.wait(), 120)
            last = f'"inputTokens": {model.last.usage.input_tokens},'
            await eventually(
                lambda: any(last in path.read_text() for path in sessions.glob("*/*.messages.json"))
            )

        async with self.resumed() as terminal:
            await terminal.command("/compact", lambda: list(sessions.glob("*/*.compaction.json")))
            await turn(RESUMED)
            await terminal.command("/fork", lambda: len(list(sessions.iterdir())) > 1)
            await turn(FORKED)
