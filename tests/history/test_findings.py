"""Loops, skills and the choice of upstream: plain functions, with no socket."""

import json

import pytest

from proxy.cli.check import upstreams_in_use
from proxy.compactor.endpoints import EndpointResolver
from proxy.errors import UserError
from proxy.history.findings import find_loops, find_skills
from proxy.history.message import Message, Role, ToolCall, ToolResult
from proxy.settings import Settings
from proxy.wire.formats.chat import CHAT
from proxy.wire.formats.messages import MESSAGES
from tests.support.turns import turn_of

KEYS = {"OPENAI_API_KEY": "openai-key", "ANTHROPIC_API_KEY": "anthropic-key"}
LOCAL = "http://127.0.0.1:9/v1"


def actions(*steps):
    found = []
    for number, (tool, arguments, output) in enumerate(steps, 1):
        reply = Message(Role.ASSISTANT, calls=(ToolCall("c", tool, json.dumps(arguments)),))
        found += turn_of(number, 0, [reply, Message(Role.TOOL, results=(ToolResult("c", output),))]).actions
    return found


def bash(command, output="ok"):
    return "bash", {"command": command}, output


def edit(text):
    return "edit", {"path": "a.py", "old_string": "x", "new_string": text}, "Edited."


def failing(error, seconds=1):
    return bash(
        "pytest",
        f"= FAILURES =\ntest_a.py:{seconds}: here\nFAILED test_a - {error}\n1 failed in 0.{seconds}s",
    )


@pytest.mark.parametrize(
    ("steps", "loops"),
    [
        ([bash("ls")] * 2, []),
        ([bash("ls")] * 12, [("cycle", [0], 12)]),
        ([bash("pwd"), *[edit("1"), edit("2")] * 3, edit("1")], [("cycle", [1, 2], 3)]),
        ([failing("E1", seconds) for seconds in range(3)], [("cycle", [0], 3)]),
        ([bash("tail log", f"{percent}% done") for percent in range(5)], []),
        ([step for n in "123" for step in (edit(n), failing("E1"))], [("same_failure", [1], 3)]),
        ([step for n in "123" for step in (edit(n), failing(f"E{n}"))], []),
        ([step for n in "123" for step in (edit(n), failing("E1"), edit(n * 2), bash("pytest"))], []),
    ],
)
def test_loops(steps, loops):
    assert [(loop.kind, list(loop.steps), loop.times) for loop in find_loops(actions(*steps))] == loops


@pytest.mark.parametrize(
    ("step", "uses"),
    [
        (bash("sed -n 1,80p ~/.codex/skills/.system/pdf/SKILL.md"), [("pdf", "read")]),
        (bash("cat > skills/new/SKILL.md <<E\nbody\nE"), [("new", "changed")]),
        (bash("cd x && python3 .agents/skills/pdf/scripts/fill.py a.pdf"), [("pdf", "ran")]),
        (("Read", {"file_path": "C:\\me\\skills\\pdf\\forms.md"}, "text"), [("pdf", "read")]),
        (("skill", {"name": "git-release"}, "loaded"), [("git-release", "read")]),
        (("skill_manage", {"action": "patch", "name": "deploy"}, "ok"), [("deploy", "changed")]),
        (("Skill", {"skill": "absent"}, "Error: unknown skill"), []),
        (("list_skills", {"name": "p"}, "pdf"), []),
        (("Read", {"file_path": "src/skills/models.py"}, "text"), []),
        (("Read", {"file_path": "docs/reskills/a/b.md"}, "text"), []),
    ],
)
def test_skills(step, uses):
    assert [(use.skill, use.use) for use in find_skills(actions(step))] == uses


def test_a_run_is_not_sent_to_a_built_in_upstream_that_it_never_used():
    resolver = EndpointResolver(Settings(), KEYS)
    endpoint = resolver.for_run("gpt-4o", "gpt-4o", "(default)", CHAT)
    resolver.check_destination(endpoint, "https://api.openai.com")
    for origin in ("http://localhost:11434", "https://gateway.example", ""):
        with pytest.raises(UserError, match="pass --upstream"):
            resolver.check_destination(endpoint, origin)
    with pytest.raises(UserError, match="pass the proxy's --config"):
        resolver.for_run("gpt-4o", "gpt-4o", "groq", CHAT)


def test_each_sdks_key_goes_only_where_that_sdks_calls_go():
    apart = EndpointResolver(Settings(upstream=LOCAL, anthropic_upstream="http://127.0.0.1:8"), KEYS)
    assert apart.for_run("gpt-4o", "claude-x", "(anthropic)", MESSAGES).key_variable == "OPENAI_API_KEY"
    assert apart.for_run("claude-x", "gpt-4o", "(default)", CHAT).key_variable == "ANTHROPIC_API_KEY"
    assert apart.for_run("claude-x", "claude-x", "(default)", MESSAGES).key_variable == ""
    assert (
        EndpointResolver(Settings(upstream=LOCAL), KEYS).for_model("claude-x").key_variable
        == "ANTHROPIC_API_KEY"
    )
    tied = EndpointResolver(
        Settings(upstream=LOCAL), KEYS | {"OPENAI_BASE_URL": "https://gateway.example/v1"}
    )
    assert "authorization" not in tied.for_model("gpt-4o").target.headers
    summarizing = EndpointResolver(Settings(upstream=LOCAL, summarizer="s", summarizer_upstream=LOCAL), KEYS)
    assert "authorization" not in summarizing.for_model("s").target.headers


@pytest.mark.parametrize(
    ("settings", "environ", "names"),
    [
        ({}, {}, ["(default)"]),
        ({}, {"ANTHROPIC_API_KEY": "k"}, ["(anthropic)"]),
        ({"anthropic_upstream": LOCAL}, KEYS, ["(anthropic)"]),
        ({"upstreams": {"mine": {"url": LOCAL}}}, KEYS, ["mine"]),
        ({"upstream": LOCAL, "summarizer_upstream": LOCAL}, KEYS, ["(default)", "(summarizer)"]),
    ],
)
def test_check_leaves_built_in_upstreams_alone_once_another_is_named(settings, environ, names):
    endpoints = upstreams_in_use(EndpointResolver(Settings(**settings), environ))
    assert [endpoint.upstream.name for endpoint in endpoints] == names
