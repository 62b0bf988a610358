"""Ask a model about turns that may be too many for it: in pieces, each with its answer so far."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from proxy import jsonio
from proxy.history.counting import Count
from proxy.history.turn import Turn
from proxy.model_calls.pieces import piece_prompt, transcript_pieces
from proxy.model_calls.sender import Completion, ModelRequest, ModelSender
from proxy.settings import Settings
from proxy.spend.prices import Prices
from proxy.store.records import CallRecord
from proxy.text.clipping import clip_chars
from proxy.upstream.target import Target
from proxy.upstream.windows import Window, Windows
from proxy.wire import Wire
from proxy.wire.reply import NANOS_PER_USD
from proxy.wire.request import Request

_LEAST_REPLY_TOKENS = 1000
_UNKNOWN_WINDOW_TOKENS = 32_000
_LEAST_PIECE_TOKENS, _MOST_PIECE_TOKENS = 300, 100_000
_COUNTED_SHARE = 0.85  # of the window, since the model may count more tokens than we do
_QUOTED_CHARS = 4000

Objection = Callable[[str, bytes, int, str], str]
"""From an answer, the request's body and tokens, and the answer before: why it is of no use, or nothing."""


@dataclass(frozen=True, slots=True)
class Model:
    target: Target
    wire: Wire
    model: str
    row: CallRecord
    """The purpose and the labels for the rows of its calls."""
    ratio: float = 1.0
    like: Request | None = None
    """A request that this server has taken, whose dialect ours follow."""
    objection: Objection = lambda *_: ""


@dataclass(frozen=True, slots=True)
class Room:
    input_tokens: int | None
    """None while the model's window is unknown."""
    reply_tokens: int


class ModelClient:
    def __init__(
        self, settings: Settings, windows: Windows, prices: Prices, calls: ModelSender, count: Count
    ) -> None:
        self._settings, self._windows, self._prices = settings, windows, prices
        self._calls, self._count = calls, count

    async def discover_window(self, writer: Model) -> None:
        own = self._settings.for_model(writer.model, writer.target.upstream.name)
        if probe := self._windows.discover(writer.target, writer.model, own):
            await asyncio.shield(probe)

    def room(self, writer: Model) -> Room:
        own = self._settings.for_model(writer.model, writer.target.upstream.name)
        reply = self._settings.summary_max_tokens
        window = self._windows.find(writer.target, writer.model, own, writer.row.caller, reply)
        if window is None:
            return Room(None, reply)
        reply = max(_LEAST_REPLY_TOKENS, min(reply, window.tokens // 8))
        return Room(window.usable(reply), reply)

    def quoted(self, writer: Model, text: str) -> str:
        """Short enough to repeat in every piece."""
        return clip_chars(text, min(_QUOTED_CHARS, self._prompt_tokens(writer) // 4))

    async def ask(self, writer: Model, body: bytes, tokens: int, earlier: str) -> Completion:
        sent_tokens, seconds = round(tokens * writer.ratio), self._settings.summary_timeout_seconds
        reply_tokens = self.room(writer).reply_tokens
        question = ModelRequest(
            writer.target, writer.wire, body, writer.row, sent_tokens, reply_tokens, seconds
        )
        answer = await self._calls.ask(question, lambda text: writer.objection(text, body, tokens, earlier))
        if answer.overflow:
            self._windows.learn(
                writer.target, writer.model, writer.row.caller, Window.after(answer.overflow, sent_tokens)
            )
        return answer

    async def ask_in_pieces(
        self,
        writer: Model,
        opening: Turn,
        turns: Sequence[Turn],
        asked: str,
        earlier: str = "",
        unfinished: str = "",
    ) -> Completion:
        """`unfinished` is added to what is asked of every piece but the last."""
        task = self.quoted(writer, "\n\n".join(message.text for message in opening.user_messages))
        pieces = await asyncio.to_thread(self._pieces, writer, turns, task + asked, earlier)
        answer = Completion(earlier)
        for number, piece in enumerate(pieces or ["The model never replied."], 1):
            prompt = piece_prompt(task, answer.text, piece, asked + unfinished * (number < len(pieces)))
            reply_tokens = self.room(writer).reply_tokens
            body = jsonio.dumps(writer.wire.plain_request(writer.model, prompt, reply_tokens, writer.like))
            answer = await self.ask(writer, body, await asyncio.to_thread(self._count, prompt), answer.text)
            if not answer.ok:
                break
        return answer

    def _prompt_tokens(self, writer: Model) -> int:
        input_tokens = self.room(writer).input_tokens or _UNKNOWN_WINDOW_TOKENS
        return int(_COUNTED_SHARE * input_tokens / max(1, writer.ratio))

    def _pieces(self, writer: Model, turns: Sequence[Turn], repeated: str, earlier: str) -> list[str]:
        room = self._prompt_tokens(writer)
        carried = self._count(repeated) + max(self._count(earlier), min(room // 4, _LEAST_REPLY_TOKENS))
        piece_tokens = max(_LEAST_PIECE_TOKENS, min(_MOST_PIECE_TOKENS, room - carried))
        total_tokens = piece_tokens * self._settings.summary_max_pieces
        price = self._prices.find(writer.target.upstream.name, writer.model, writer.row.at_ms)
        if price and price.base.input:
            affordable = int(self._settings.summary_max_usd * NANOS_PER_USD / price.base.input)
            total_tokens = min(total_tokens, max(_LEAST_PIECE_TOKENS, affordable))
        return transcript_pieces(turns, piece_tokens, total_tokens, self._count)
