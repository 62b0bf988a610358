"""Turns as a plain transcript, in pieces that each fit a model's window."""

from collections.abc import Sequence

from proxy.history.counting import Count
from proxy.history.flatten import turn_text
from proxy.history.turn import Turn
from proxy.text.clipping import clip_chars
from proxy.text.fence import fenced

_OUTPUT_CHARS = (2400, 800, 200)
"""A transcript clips each output to the first of these that lets it fit its budget."""
OUTPUT_TOKENS = _OUTPUT_CHARS[0] // 4
_WORDS_CHARS = 6000


def transcript_pieces(turns: Sequence[Turn], piece_tokens: int, total_tokens: int, count: Count) -> list[str]:
    """The turns as text, thinned until they fit `total_tokens`. As a last step the oldest are left out."""
    sized: list[tuple[str, int]] = []
    for output_chars in _OUTPUT_CHARS:
        texts = (clip_chars(_turn_with_words(turn, output_chars), piece_tokens) for turn in turns)
        sized = [(text, count(text)) for text in texts]
        if sum(tokens for _, tokens in sized) <= total_tokens:
            break
    pieces: list[list[str]] = []
    room = 0
    for text, tokens in reversed(sized):
        if tokens > room:
            if pieces and total_tokens < min(tokens, piece_tokens):
                break
            pieces.append([])
            room = min(piece_tokens, total_tokens)
            total_tokens -= room
        pieces[-1].append(text)
        room -= tokens
    return ["\n\n".join(reversed(piece)) for piece in reversed(pieces)]


def piece_prompt(task: str, summary_so_far: str, piece: str, asked: str) -> str:
    parts = [fenced("The user's opening message", task)] if task else []
    parts += [fenced("The summary of what came before", summary_so_far)] if summary_so_far else []
    return "\n\n".join([*parts, fenced("A conversation between a user and an assistant", piece), asked])


def _turn_with_words(turn: Turn, output_chars: int) -> str:
    said = [f"The user wrote: {clip_chars(turn.user_text, _WORDS_CHARS)}"] if turn.user_text else []
    return "\n".join([turn_text(turn, lambda text: clip_chars(text, output_chars)), *said])
