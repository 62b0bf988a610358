"""aider. It has no tool calls: it sends files, output and its own notices as the user's messages."""

from proxy.agents.agent import Agent, Helper, Sessions
from proxy.history.sources import Place, Rule, Source

_FILES = (
    r"I have \*added these files to the chat\*|I am not sharing any files that you can edit"
    r"|Don't try and edit any existing code without asking me to add the files"
)
_STANDING = {
    _FILES: "the files in the chat",
    "Here are some READ ONLY files, provided for your reference": "the read-only files",
    "Here are summaries of some files present in my git repository": "the map of the repository",
}
_NOTICES = (
    r"I committed the changes with git hash [^\n]*$",
    r"(?:I updated the files\.|I edited the files myself\.|\^C KeyboardInterrupt)$",
    r"I didn't see any properly formatted edits in your reply",
    r"I added these files to the chat: [^\n]*\nLet me know if there are others we should add\.$",
    r"I switched to a new code base\. Please don't consider the above files",
    r"I ran this command:\n\n.{0,2000}?\n\nAnd got this output:",
    r"Here is the content of https?://\S+:\n\n",
    r"# \d+ SEARCH/REPLACE blocks? failed to match!",
    r"# Fix any errors below, if possible\.",
)
# For some models the history opens with made-up requests, which show the format of an edit.
_EXAMPLES = (
    r"(?:Change get_factorial\(\) to use math\.factorial|Refactor hello\(\) into its own file\."
    r"|Change the greeting to be more casual|Replace is_prime with a call to sympy\.)$"
)

_SESSIONS = Sessions(
    helpers=(
        Helper(
            "side commit message",
            "You are an expert software engineer that generates concise, one-line Git commit",
            quote=r"(?m)^USER: (?P<text>.+)",
        ),
        Helper(
            "side summary",
            r"\*Briefly\* summarize this partial conversation about programming",
            quote=r"(?m)^# USER\n(?!I committed|I spoke to you|I updated)(?P<text>.+)",
        ),
        Helper(
            "subagent editor",
            "Act as an expert software developer (?:who edits|and make changes to) source code",
        ),
    ),
    # For some models its reminder follows the request, but only while that is the latest.
    request=r"(?P<text>.+?)(?:\n\n|$)",
    own_summary=r"^I spoke to you previously about a number of things\.",
    examples_end=(
        "I switched to a new code base. Please don't consider the above files or try to edit them any longer."
    ),
    stock_replies=(
        "Ok.",
        "Ok, any changes I propose will be to those files.",
        "Ok, I will use that as the true, current contents of the files.",
        "Ok, I won't try and edit those files without asking first.",
        "Ok, I will use these files as references.",
        "Ok, I will use these images as references.",
        "Ok, based on your requests I will suggest which files need to be edited and then stop and wait "
        "for your approval.",
    ),
)

AGENT = Agent(
    name="aider",
    system_text=(
        r"(?s)Act as an expert (?:software developer|code analyst|architect engineer)\b.{0,800}?"
        r"(?:Take requests for changes|Answer questions about the supplied|Study the change request"
        r"|Understand the user's question|(?:edits|changes to) source code)"
    ),
    sessions=_SESSIONS,
    rules=tuple(
        Rule(Source.INSTRUCTION, Place.USER, start, origin=what) for start, what in _STANDING.items()
    ),
    rules_if_recognised=(
        Rule(Source.NOTE, Place.USER, "|".join([*_NOTICES, _EXAMPLES])),
        Rule(Source.INSTRUCTION, Place.SYSTEM, origin="the format of edits"),
    ),
)
