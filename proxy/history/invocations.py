"""Read a tool call, whether it came as a structured call or as a command in the reply's text."""

import re
from functools import lru_cache

from proxy import jsonio
from proxy.history.message import ToolCall
from proxy.jsonio import JsonObject
from proxy.text import head_and_tail, strings_in

_PARSED_CHARS = 1_000_000
_TAGGED_ARGUMENTS = 20
_COMMAND_KEYS = ("command", "cmd", "commandline", "script", "code")
_PATH_KEYS = ("filepath", "path", "file", "filename", "targetfile", "absolutepath", "notebookpath")
_FOLDER_KEYS = ("workdir", "cwd", "directory", "dirpath")
_QUERY_KEYS = ("pattern", "query", "regex", "url")
_TITLE_KEYS = ("subject", "title", "description")
_OPENING_TAG = re.compile(r"^<([a-z_]{3,40})(?:=([\w.-]{1,60}))?>", re.MULTILINE)
_TOOL_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_NOT_TOOLS = frozenset({"thinking", "think", "thought", "reasoning"})
_LEADING_CD = re.compile(r"cd [^\s;&]{1,300} ?(?:&&|;) ?")
_SCRIPT_STRING = re.compile(
    r"""(?P<key>["']?\bcmd["']?\s*:\s*)?(?P<quote>["'`])(?P<text>(?:\\.|(?!(?P=quote))[^\\])*+)(?P=quote)?""",
    re.DOTALL,
)
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)


class Invocation:
    """A tool call with its arguments parsed, and its path and command picked out."""

    __slots__ = ("arguments", "command", "given", "path", "tool")

    def __init__(self, tool: str, arguments: JsonObject) -> None:
        self.tool = tool
        self.given = arguments
        self.arguments = {key.lower().replace("_", ""): value for key, value in arguments.items()}
        """Keys are in lower case without underscores: tools spell the same argument in many ways."""
        self.path = (self.first(*_PATH_KEYS) or self._only_file())[:500]
        self.command = self._command()
        """The shell command or program that it runs, if any."""

    def first(self, *keys: str) -> str:
        """The text of the first of these arguments that it has, or nothing."""
        for key in keys:
            if isinstance(value := self.arguments.get(key), str):
                return value
        return ""

    @property
    def folder(self) -> str:
        """The folder in which it asks for its command to be run, if it names one."""
        return self.first(*_FOLDER_KEYS)[:500] if self.command else ""

    def is_named(self, words: frozenset[str]) -> bool:
        """Whether any of these words is part of the tool's name."""
        return not words.isdisjoint(_words_of(self.tool))

    def _only_file(self) -> str:
        files = jsonio.as_list(self.arguments.get("files"))
        return jsonio.as_text(jsonio.as_object(files[0]).get("path")) if len(files) == 1 else ""

    def _command(self) -> str:
        if isinstance(several := self.arguments.get("commands"), list):
            return head_and_tail("; ".join(strings_in(several)))
        words = self.arguments.get("command")
        if isinstance(words, list):
            parts = strings_in(words)
            return head_and_tail(
                parts[2] if len(parts) == 3 and parts[1] in ("-c", "-lc") else " ".join(parts)
            )
        # Beside a path, `command` selects what an editing tool does.
        return "" if self.path else head_and_tail(self.first(*_COMMAND_KEYS))

    @property
    def text(self) -> str:
        return "\n".join(strings_in(self.arguments))

    @property
    def main_argument(self) -> str:
        """The argument that says most: the command, else the query, path or title."""
        if command := self.command:
            moved = _LEADING_CD.match(command)
            return command[moved.end() :] if moved else command
        if query := self.first(*_QUERY_KEYS):
            return f"{query[:500]} in {self.path}" if self.path else query
        return self.path or self.first(*_TITLE_KEYS) or " ".join(strings_in(self.arguments, 6))


@lru_cache(maxsize=256)
def _words_of(tool: str) -> tuple[str, ...]:
    return tuple(word.lower() for word in _TOOL_WORD.findall(tool))


def _one_word(name: str) -> str:
    """A tool's name without spaces, so that a step's line shows where its argument begins."""
    return "_".join(name[:80].split())


def structured_call(call: ToolCall) -> Invocation:
    """Read a call that came as one. Arguments that are no JSON object become its `input`."""
    try:
        parsed = jsonio.loads(call.arguments) if len(call.arguments) <= _PARSED_CHARS else None
    except ValueError:
        parsed = None
    arguments = parsed if isinstance(parsed, dict) else _free_text(call.arguments)
    return Invocation(_one_word(call.name) or "tool", arguments)


def _free_text(text: str) -> JsonObject:
    """Free text as arguments. A script that calls other tools, as Codex's do, gives its commands or patch."""
    text = head_and_tail(text)
    if "await " not in text or "tools." not in text or text.startswith("*** Begin Patch"):
        return {"input": text}
    strings = [
        (
            found["key"],
            _ESCAPE.sub(lambda escape: {"n": "\n", "t": "\t"}.get(escape[1], escape[1]), found["text"]),
        )
        for found in _SCRIPT_STRING.finditer(text)
    ]
    patch = "\n".join(string for _, string in strings if string.lstrip().startswith("*** Begin Patch"))
    commands = "; ".join(string for key, string in strings if key)
    return {"input": patch or commands or text, "command": commands}


def call_in_prose(prose: str) -> Invocation:
    """The command that an observation answers: a tagged call, else the last fenced block."""
    prose = head_and_tail(prose)
    if tagged := _tagged_call(prose):
        return tagged
    blocks = f"\n{prose}".split("\n```")[1::2]
    if not blocks:
        return Invocation("command", {"command": prose.strip().rpartition("\n")[2]})
    language, _, command = blocks[-1].partition("\n")
    return Invocation(language.strip() if language.strip().isalnum() else "command", {"command": command})


def _tagged_call(prose: str) -> Invocation | None:
    tags = [tag for tag in _OPENING_TAG.finditer(prose) if tag[1] not in _NOT_TOOLS][:_TAGGED_ARGUMENTS]
    if not tags or (end := prose.find(f"</{tags[0][1]}>", tags[0].end())) < 0:
        return None
    arguments, read_to = {}, 0
    for tag in tags[1:]:
        if tag.start() >= read_to and (closing := prose.find(f"</{tag[1]}>", tag.end(), end)) >= 0:
            arguments[tag[2] or tag[1]], read_to = prose[tag.end() : closing].strip("\n"), closing
    body = prose[tags[0].end() : end].strip()
    if not arguments and body.startswith("{"):
        return _json_call(tags[0][1], body)
    return Invocation(tags[0][2] or tags[0][1], arguments or {"command": body})


def _json_call(tag: str, body: str) -> Invocation:
    call = structured_call(ToolCall("", tag, body))
    name, arguments = call.first("name"), call.arguments.get("arguments")
    if name and isinstance(arguments, dict):
        return Invocation(_one_word(name) or tag, arguments)
    return call
