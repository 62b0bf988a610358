"""Turns as a plain transcript, in pieces that each fit a model's window."""

from collections.abc import Sequence

from proxy.history.counting import Count
from proxy.history.flatten import turn_text
from proxy.history.turn import Turn
from proxy.text.clipping import clip_chars, clip_tokens
from proxy.text.fence import fenced

_OUTPUT_CHARS = ((2400, 2**31), (2400, 2400), (800, 800), (200, 200))
"""For output of the workspace, and for gathered material. A transcript takes the first that lets it fit."""
_WORDS_CHARS = 6000


def transcript_pieces(
    turns: Sequence[Turn], piece_tokens: int, total_tokens: int, count: Count
) -> tuple[list[str], int]:
    """The turns as text, thinned until they fit `total_tokens`, and how many of the oldest still did not."""
    gathers = [not turn.steps or any(action.gathers for action in turn.actions) for turn in turns]
    for workspace_chars, gathered_chars in _OUTPUT_CHARS:
        caps = (gathered_chars if is_gathered else workspace_chars for is_gathered in gathers)
        texts = [clip_tokens(text, piece_tokens, count) for text in map(_turn_with_words, turns, caps)]
        pieces = _latest_pieces(texts, piece_tokens, total_tokens, count)
        if not (left_out := len(turns) - sum(map(len, pieces))):
            break
    return ["\n\n".join(piece) for piece in pieces], left_out


def _latest_pieces(
    texts: Sequence[str], piece_tokens: int, total_tokens: int, count: Count
) -> list[list[str]]:
    pieces: list[list[str]] = []
    room = 0
    for text in reversed(texts):
        if (tokens := count(text)) > room:
            if pieces and total_tokens < min(tokens, piece_tokens):
                break
            pieces.append([])
            room = min(piece_tokens, total_tokens)
            total_tokens -= room
        pieces[-1].append(text)
        room -= tokens
    return [piece[::-1] for piece in reversed(pieces)]


def piece_prompt(task: str, summary_so_far: str, piece: str, asked: str) -> str:
    parts = [fenced("The user's opening message", task)] if task else []
    parts += [fenced("The summary of what came before", summary_so_far)] if summary_so_far else []
    return "\n\n".join([*parts, fenced("A conversation between a user and an assistant", piece), asked])


def _turn_with_words(turn: Turn, output_chars: int) -> str:
    said = [f"The user wrote: {clip_chars(turn.user_text, _WORDS_CHARS)}"] if turn.user_text else []
    return "\n".join([turn_text(turn, lambda text: clip_chars(text, output_chars)), *said])
