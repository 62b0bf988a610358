"""Read what a model has answered to a call of Pleat's own."""

import re

from proxy import jsonio
from proxy.history.message import Message
from proxy.jsonio import as_list, as_object
from proxy.wire import Wire
from proxy.wire.reply import Reply

_TAGS = r"(?:seed:)?think(?:ing)?|reasoning|thought"
_THINKING_START = re.compile(rf"\s*(?:<(?:{_TAGS})>|\[THINK\])")
_THINKING_END = re.compile(rf"(?<![`'\"])(?:</(?:{_TAGS})>|\[/THINK\])|</(?:{_TAGS})>(?![`'\"])")


def read_answer(wire: Wire, body: bytes, content_type: str) -> Reply:
    if framing := wire.framing.of_reply(content_type, body):
        return wire.read_events(framing.payloads(body))
    try:
        return wire.read_reply(jsonio.as_object(jsonio.loads(body)))
    except ValueError:
        return Reply(error=body or b"?")


def why_useless(reply: Reply, said: list[Message], text: str) -> str:
    """Why a reply is no answer, whatever the question was. Empty if it may be one."""
    if any(message.calls for message in said):
        return "the model called a tool"
    parts = (as_object(part) for item in reply.items for part in [item, *as_list(item.get("content"))])
    if any(part.get("refusal") for part in parts):
        return "the model declined"
    if not reply.finished:
        return "the model stopped before it had finished; summary_max_tokens may be too low for it"
    return "" if text else "the model wrote nothing"


def without_thinking(text: str) -> str:
    """The answer without the thinking that local servers often leave in it.

    Many chat templates write the opening tag themselves, so only the closing one shows. A quoted tag stays.
    """
    if end := _THINKING_END.search(text):
        return text[end.end() :].strip()
    return "" if _THINKING_START.match(text) else text.strip()
