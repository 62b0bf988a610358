"""What Pleat remembers of a message between calls: its fingerprint and size, without its content."""

from collections.abc import Iterable
from operator import attrgetter
from sys import intern

import msgspec

from proxy import jsonio
from proxy.hashing import encoded, short_hash
from proxy.history.attribution import NO_CONVENTIONS, Conventions
from proxy.history.message import Media, Message, Role

_MESSAGE_TOKENS = 4
_CALL_TOKENS = 7
_BYTES_PER_TOKEN = 3.7
_UNSEEN = attrgetter("unseen_tokens")


class Entry(msgspec.Struct, eq=False, gc=False):
    """One message's fingerprint, size and part in its turn."""

    role: Role
    fingerprint: bytes
    """Covers what the model reads, apart from the content of results, which clients may clear later."""
    has_media: bool
    call_ids: tuple[str, ...]
    result_ids: tuple[str, ...]
    is_tool_output: bool
    """As far as the message alone shows. It is for sizes only: `attribution` decides whose text it is."""
    leads: bool
    server_side: bool
    cache_markers: tuple[str, ...]
    overhead_tokens: int
    """Framing and media: what tokenizing the text does not show."""
    tokens: int
    """A rough figure while `uncounted` is set."""
    uncounted: str | None
    results_hash: bytes = b""
    """Covers the content of its results."""
    cleared: bool = False
    cancelled: bool = False
    signed: bool = False
    images: int = 0
    loads: tuple[str, ...] = ()
    deferred: tuple[tuple[str, int], ...] = ()
    called: tuple[str, ...] = ()
    """The names of the tools that it calls."""
    is_async: bool = False
    is_nested: bool = False
    unseen_tokens: int = 0
    """The part of `tokens` that Pleat cannot count: hidden reasoning, media and references."""
    is_measured: bool = False
    """That part is no longer a guess, since the provider has counted a prompt that held it."""


def counted_text(message: Message) -> str:
    """All the text of a message that the model reads."""
    pieces = [message.reasoning, message.text]
    pieces += [f"{call.name} {call.arguments}" for call in message.calls]
    pieces += [result.text for result in message.results]
    return "\n".join(filter(None, pieces))


def overhead_tokens(message: Message) -> int:
    """The tokens of a message beyond its text: framing, media and hidden reasoning."""
    framing = _MESSAGE_TOKENS * max(1, len(message.results)) + _CALL_TOKENS * len(message.calls)
    return framing + _unseen_tokens(message)


def _unseen_tokens(message: Message) -> int:
    return message.hidden_tokens + sum([media.tokens for media in message.media])


def attribute(gap_tokens: int, entries: Iterable[Entry]) -> None:
    """Put what the provider counted in a prompt beyond Pleat's count, or short of it, down to unseen parts.

    Those that it has now counted for the first time take the gap. Where that cannot explain a shortfall, the
    provider has dropped earlier reasoning, and all of them shrink.
    """
    unseen = [entry for entry in filter(_UNSEEN, entries) if entry.uncounted is None]
    takers = [entry for entry in unseen if not entry.is_measured]
    if gap_tokens + sum(map(_UNSEEN, takers)) < 0:
        takers = unseen
    total_tokens = sum(map(_UNSEEN, takers))
    for entry in takers:
        change = max(1 - entry.unseen_tokens, round(gap_tokens * entry.unseen_tokens / total_tokens))
        entry.unseen_tokens += change
        entry.tokens += change
        entry.is_measured = True


def describe(message: Message, conventions: Conventions = NO_CONVENTIONS) -> Entry:
    """The entry of a message, with a rough size.

    The hashes are part of the stored format: a change here makes every stored checkpoint a miss.
    """
    text, overhead = counted_text(message), overhead_tokens(message)
    calls, results, media = message.calls, message.results, message.media
    size_bytes = len(text) if text.isascii() else len(encoded(text))
    result_ids = tuple([result.call_id for result in results]) if results else ()
    identity = [
        message.role,
        message.text,
        [part.part for part in message.parts if isinstance(part, Media)] if media else (),
        [(call.id, call.name, _in_key_order(call.arguments)) for call in calls] if calls else (),
        result_ids,
    ]
    entry = Entry(
        role=message.role,
        fingerprint=short_hash(jsonio.dumps(identity, sort_keys=True)),
        has_media=bool(media) and not all(part.loads for part in media),
        call_ids=tuple([call.id for call in calls]) if calls else (),
        called=tuple([intern(call.name) for call in calls]) if calls else (),
        result_ids=result_ids,
        is_tool_output=bool(results)
        or (message.role is Role.USER and conventions.opens_as_output(message.text)),
        leads=message.leads,
        server_side=message.server_side,
        cache_markers=message.cache_markers,
        overhead_tokens=overhead,
        tokens=overhead + int(size_bytes / _BYTES_PER_TOKEN),
        uncounted=text or None,
        signed=message.signed,
        deferred=message.deferred,
        is_async=message.is_async,
        is_nested=message.is_nested,
        unseen_tokens=_unseen_tokens(message) if media else message.hidden_tokens,
        images=sum([part.is_image for part in media]) if media else 0,
    )
    if results:
        outputs = []
        for result in results:
            outputs.append((result.text, [media.part for media in result.media]))
            entry.loads += result.loads
            entry.cleared |= result.cleared
            entry.cancelled |= conventions.is_interruption(result)
        entry.results_hash = short_hash(jsonio.dumps(outputs, sort_keys=True))
    return entry


def _in_key_order(arguments: str) -> object:
    """A call's arguments as a value, since clients write them back with other spacing and key order."""
    try:
        return jsonio.loads_exact(arguments)
    except ValueError:
        return arguments
