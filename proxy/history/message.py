"""One item of a history, whatever wire format it came in."""

import re
from dataclasses import dataclass
from enum import StrEnum

from proxy.jsonio import JsonObject

_NOTE_CHARS = 300
# Gemini CLI has two ways to shorten old output, and both keep a part of it.
_MASKED, _COLLAPSED = "<tool_output_masked>", " bytes omitted to conserve memory] ..."
_CLEARED = re.compile(
    r"\W*(?:(?:old|previous|earlier|stale|tool|result|output|content|environment|was|has|been|context)\W+){1,7}"
    r"(?:cleared|pruned|removed|omitted|elided|compacted)\b|\W+cleared\W+$",
    re.IGNORECASE,
)
# Cline puts this in place of each file that it has read again. The rest of a batch stays.
_OUTDATED_READ = '"result":"[outdated - see the latest file content]"'


class Role(StrEnum):
    SYSTEM = "system"
    """System and developer text, tool definitions and settings."""
    USER = "user"
    ASSISTANT = "assistant"
    TOOL = "tool"
    OTHER = "other"
    """An item that Pleat does not know. Carried through."""


@dataclass(slots=True)
class Media:
    """An image, a file or an unknown part. Only its wire format looks inside `part`."""

    kind: str
    part: JsonObject
    tokens: int

    @property
    def loads(self) -> bool:
        """Whether it shows nothing, but loads a tool. It is valid only inside its result."""
        return self.kind == "tool"

    @property
    def name(self) -> str:
        """The name of an attached file, if the client gave one."""
        holders = (self.part, *(inner for inner in self.part.values() if isinstance(inner, dict)))
        names = (holder.get(key) for holder in holders for key in ("filename", "title", "displayName"))
        return next((name for name in names if isinstance(name, str)), "")

    @property
    def is_document(self) -> bool:
        return self.kind in ("file", "attachment")

    @property
    def is_image(self) -> bool:
        """Whether it counts against a cap on images. Anthropic counts documents with them."""
        return self.kind in ("image", "file")


Part = str | Media


@dataclass(slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """Usually a JSON object, but free text for custom tools."""


@dataclass(slots=True)
class ToolResult:
    call_id: str
    text: str
    failed: bool = False
    """Whether the client marked it as an error. Most do not."""
    media: tuple[Media, ...] = ()
    loads: tuple[str, ...] = ()
    """The tools that a search has found. The model can call them for as long as it sees this result."""
    is_running: bool = False
    """The tool has not ended, and a later turn will bring more results for the call."""

    @property
    def cleared(self) -> bool:
        """Whether the client has put a short note in place of the output."""
        if self.text.startswith('[{"query":'):
            return _OUTDATED_READ in self.text
        if self.text.startswith(_MASKED) or self.text.endswith(_COLLAPSED):
            return True
        return len(self.text) < _NOTE_CHARS and _CLEARED.match(self.text) is not None


@dataclass(slots=True)
class Message:
    """What a message says and does, with the marks that decide whether it can be folded or rewritten."""

    role: Role
    parts: tuple[Part, ...] = ()
    calls: tuple[ToolCall, ...] = ()
    results: tuple[ToolResult, ...] = ()
    reasoning: str = ""
    """Thinking that is sent back in the clear. It is counted, and never quoted."""
    hidden_tokens: int = 0
    """An estimate for what the model reads but Pleat cannot, such as encrypted reasoning."""
    signed: bool = False
    """It holds thinking that is valid only after the exact prompt that produced it."""
    leads: bool = False
    """The items generated after it are invalid without it."""
    is_async: bool = False
    """Its calls may be answered in any later turn."""
    is_nested: bool = False
    """Its calls come from a program in an earlier message, and are invalid without that."""
    name: str = ""
    """Its speaker, in a conversation of several."""
    setting: str = ""
    """It changes settings or tools, and is of this kind."""
    expires: bool = False
    """The provider stops showing it at the next user message."""
    deferred: tuple[tuple[str, int], ...] = ()
    """Tools that are no part of the prompt until a search loads them, each with about its tokens."""
    server_side: bool = False
    """It stands for history that only the provider has."""
    cache_markers: tuple[str, ...] = ()
    """The lifetime of each cache marker on it."""

    @property
    def text(self) -> str:
        return "\n".join([part for part in self.parts if isinstance(part, str)]) if self.parts else ""

    @property
    def media(self) -> list[Media]:
        found = [part for part in self.parts if isinstance(part, Media)] if self.parts else []
        for result in self.results:
            found += result.media
        return found
