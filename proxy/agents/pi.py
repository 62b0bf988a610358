"""pi. Its project rules are in the system text, and the model loads a skill by reading its file."""

from proxy.agents.agent import Agent, Helper, Sessions, SettingsFile, UrlSetting
from proxy.history.sources import Place, Rule, Source

_SESSIONS = Sessions(
    helpers=(Helper("side summary", r"You are a context summarization assistant\. Your task is to read"),),
    folder=r"(?m)^Current working directory: (?P<folder>.+)",
    own_summary="^The conversation history before this point was compacted",
)

AGENT = Agent(
    name="pi",
    system_text="You are an expert coding assistant operating inside pi",
    settings_file=SettingsFile(
        program="pi",
        path=lambda command: command.own_folder("PI_CODING_AGENT_DIR", ".pi/agent") / "models.json",
        urls=lambda _: [
            UrlSetting(("providers", "openai", "baseUrl")),
            UrlSetting(("providers", "anthropic", "baseUrl"), ""),
        ],
        allows_comments=True,
    ),
    sessions=_SESSIONS,
    wrappers=("skill",),
    rules=(
        Rule(
            Source.INSTRUCTION,
            Place.USER,
            r"References are relative to (?P<name>[^\n]*)\.\n",
            "skill",
            origin="the skill in {name}",
        ),
        # Anyone might type this tag.
        Rule(Source.USER, Place.USER, wrapper="skill"),
        Rule(
            Source.AGENT,
            Place.USER,
            r"The following is a summary of a branch that this conversation came back from:"
            r"\s*<summary>(?P<text>.*)</summary>$",
            origin="the summary of a branch that was left",
        ),
        Rule(Source.NOTE, Place.USER, r"Attached image\(s\) from tool result:$"),
    ),
    rules_if_recognised=(
        # A command that the user ran with `!`. Words after the output would mean that it was typed.
        Rule(
            Source.NOTE,
            Place.USER,
            r"Ran `[^\n]*`\n(?:```\n.*\n```|\(no output\))"
            r"(?:\n\n(?:\(command cancelled\)|Command exited with code \d+|\[Output truncated[^\n]*))*$",
        ),
        Rule(
            Source.NOTE,
            Place.RESULT,
            "(?:No result provided|Operation aborted|Command aborted)$",
            says="interrupted",
        ),
    ),
)
