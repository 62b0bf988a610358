"""Which files a call read, and what it changed in which."""

import posixpath
import re
from dataclasses import dataclass, field

from proxy.history.invocations import Invocation
from proxy.jsonio import as_list, as_object
from proxy.text import head_and_tail

_READING = frozenset({"read", "view", "open", "cat"})
_CHANGING = frozenset({"write", "edit", "replace", "create", "insert", "patch", "delete", "append", "save"})
_OLD_KEYS = ("oldstring", "oldstr", "oldtext", "search")
_NEW_KEYS = ("newstring", "newstr", "newtext", "newsource", "replace", "codeedit")
_WHOLE_KEYS = ("content", "contents", "filetext")
_PATCHED_FILE = re.compile(r"\*\*\* (Add|Update|Delete) File: (.{1,500})|\+\+\+ (?:b/)?(\S{1,500})")
_SEARCH_MARK = re.compile(r"^(?:[-<]{5,9} SEARCH|={5,9}|[+>]{5,9} REPLACE)$", re.MULTILINE)
_HEREDOC = re.compile(r"<<-? ?['\"]?(\w{1,40})['\"]?")
_REDIRECT = re.compile(r"(?:(?<![-=<>&\d])>>?|\btee(?: -a)?) ?['\"]?([\w./~-]{1,300})")
_QUOTED = re.compile(r"'[^']*'?|\"(?:[^\"\\]|\\.)*\"?")
_FILE = re.compile(r"[\w./~@\[\]-]{0,300}\.[A-Za-z]\w{0,9}")
_PATH = re.compile(rf"{_FILE.pattern}|/[\w./@-]{{1,300}}")
_SEPARATOR = re.compile(r"&&|[|;\n]")
_WHOLE_PRINTERS = frozenset({"cat", "nl", "less", "bat", "type"})
_PRINTERS = _WHOLE_PRINTERS | {"head", "tail", "sed", "Get-Content"}
_PART_KEYS = ("offset", "limit", "startline", "endline", "viewrange", "linerange", "pages", "files")
_SHELL_CHARS = 2000
_MOST_EDITS = 300


@dataclass(slots=True)
class Edit:
    """One change to a file: the text that it took out and the text that it put in, where known."""

    path: str
    before: str = ""
    after: str = ""
    whole: bool = False
    """Nothing that was known of the file still holds."""
    everywhere: bool = False
    """Each occurrence of `before` is replaced."""


@dataclass(slots=True)
class FileUse:
    """The files that one call read and changed."""

    read: list[str] = field(default_factory=list)
    edits: list[Edit] = field(default_factory=list)
    printed: str = ""
    """The file whose content is all that the output shows, if there is one."""
    part: str = ""
    """The words by which the call asked for a part of that file. Empty if it asked for all of it."""
    folder: str = ""
    """The folder that a command was run in or moved to, if it names one from the root."""
    moves: bool = False
    """The command does nothing but move there, so the shell must keep its folder between commands."""


def file_use(call: Invocation) -> FileUse:
    """What a call does to files, judged by its tool's name, its arguments or its shell command."""
    command, path = call.command, call.path
    patch = head_and_tail(call.first("input", "patch", "patchtext", "diff")) or command
    if ("*** Begin Patch" in patch or call.is_named(_CHANGING)) and (edits := _patch_edits(patch)):
        return FileUse(edits=edits)
    if command:
        return _shell_use(command, call.folder)
    if not path:
        return FileUse()
    if call.is_named(_READING) or call.first("command") in _READING:
        part = " ".join(f"{key} {call.arguments[key]}" for key in _PART_KEYS if call.arguments.get(key))
        return FileUse(read=[path], printed=path, part=part)
    if call.is_named(_CHANGING) or call.first(*_OLD_KEYS):
        return FileUse(edits=_tool_edits(call, path))
    return FileUse()


def is_absolute(path: str) -> bool:
    return path.startswith(("/", "~", "\\")) or path[1:3] in (":\\", ":/")


def joined(folder: str, path: str) -> str:
    """A path as seen from a folder, without `.` and `..`."""
    return posixpath.normpath(path if is_absolute(path) else posixpath.join(folder, path))


def _tool_edits(call: Invocation, path: str) -> list[Edit]:
    if whole := call.first(*_WHOLE_KEYS):
        return [
            Edit(path, after=head_and_tail(whole), whole=not call.is_named(frozenset({"append", "insert"})))
        ]
    if len(marked := _SEARCH_MARK.split(head_and_tail(call.first("diff")))) > 3:
        pairs = zip(marked[1::3], marked[2::3], strict=False)
        return [Edit(path, before.strip("\n"), after.strip("\n")) for before, after in pairs]
    several = [
        Invocation(call.tool, as_object(e)) for e in as_list(call.arguments.get("edits"))[:_MOST_EDITS]
    ]
    return [
        Edit(
            path,
            head_and_tail(e.first(*_OLD_KEYS)),
            head_and_tail(e.first(*_NEW_KEYS)),
            everywhere=bool(e.arguments.get("replaceall") or e.arguments.get("allowmultiple"))
            or e.arguments.get("expectedreplacements") not in (None, 1),
        )
        for e in several or [call]
    ]


def _patch_edits(patch: str) -> list[Edit]:
    """One edit for each hunk of a unified diff or an `apply_patch` envelope."""
    hunks: list[tuple[str, bool, list[str], list[str]]] = []
    for line in patch.split("\n"):
        if header := _PATCHED_FILE.match(line):
            hunks.append(((header[2] or header[3]).strip(), header[1] in ("Add", "Delete"), [], []))
        elif hunks and not line.startswith("--- "):
            path, _, before, after = hunks[-1]
            if line.startswith("@@") and (before or after):
                hunks.append((path, False, [], []))
            if line[:1] in ("-", " ", ""):
                before.append(line[1:])
            if line[:1] in ("+", " ", ""):
                after.append(line[1:])
    return [
        Edit(path, "\n".join(before).rstrip("\n"), "\n".join(after).rstrip("\n"), whole)
        for path, whole, before, after in hunks[:_MOST_EDITS]
        if path != "/dev/null"
    ]


def _shell_use(command: str, folder: str) -> FileUse:
    use = FileUse()
    body = ""
    if heredoc := _HEREDOC.search(command):
        rest, _, body = command[heredoc.end() :].partition("\n")
        command, body = command[: heredoc.start()] + rest, body.partition(f"\n{heredoc[1]}")[0]
    # A quoted file name stays; any other quoted text could pass for a redirection or a pipe.
    bare = _QUOTED.sub(lambda q: q[0][1:-1] if _PATH.fullmatch(q[0][1:-1]) else "", command[:_SHELL_CHARS])
    programs = set()
    for part in _SEPARATOR.split(bare):
        program, *words = part.split() or [""]
        programs.add(program)
        if program == "cd" and words:
            folder = joined(folder, words[0])
        written = [joined(folder, path) for path in _REDIRECT.findall(part) if not path.startswith("/dev/")]
        named = [joined(folder, word) for word in words if _FILE.fullmatch(word)]
        named = [path for path in named if path not in written]
        typed = body if program in ("cat", "tee") else ""
        use.edits += [Edit(path, after=typed, whole=bool(typed) and ">>" not in part) for path in written]
        in_place = program in ("sed", "perl") and any(word.startswith(("-i", "-pi")) for word in words)
        if in_place or program in ("rm", "mv", "touch"):
            use.edits += [Edit(path, whole=program == "rm") for path in named]
        elif program in _PRINTERS:
            use.read += named
    if len(set(use.read)) == 1 and not use.edits and programs <= _PRINTERS | {"cd", ""}:
        use.printed = use.read[0]
        use.part = "" if programs <= _WHOLE_PRINTERS | {"cd", ""} else command[:_SHELL_CHARS]
    use.folder, use.moves = folder if is_absolute(folder) else "", programs <= {"cd", ""}
    return use
