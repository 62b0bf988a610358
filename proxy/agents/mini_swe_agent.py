"""mini-swe-agent. Without tool calls, a command's output comes as the user's message."""

from proxy.agents.agent import Agent, Sessions
from proxy.history.sources import Place, Rule, Source

_SESSIONS = Sessions(request=r"Please solve this issue: (?P<text>.+?)(?:\n+You can execute bash|$)")

AGENT = Agent(
    name="mini-swe-agent",
    system_text="You are a helpful assistant that can interact (?:multiple times )?with a computer",
    sessions=_SESSIONS,
    rules=(
        Rule(Source.OUTPUT, Place.USER, r"<(?:returncode|exception)>|The last command <command>"),
        Rule(Source.OUTPUT, Place.USER, "Please always provide EXACTLY ONE action"),
        Rule(
            Source.NOTE,
            Place.USER,
            r"(?:Tool call|Format) error:\s+<error>|Your previous response reached the output token limit \("
            r"|Interrupted by user: Temporary interruption caught\.$",
        ),
        Rule(
            Source.USER,
            Place.USER,
            r"Commands not executed\. The user rejected your commands with the following "
            r"message:(?P<text>.+)",
            origin="a refusal of the call",
        ),
        Rule(
            Source.NOTE,
            Place.RESULT,
            r'(?:\{\s*"returncode": -1,\s*"output": "",\s*'
            r'"exception_info": "|<exception>)action was not executed',
            says="interrupted",
        ),
    ),
)
