"""Ask a model within its window. Turns that are too many for it go in pieces, each with the answer so far."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from proxy import jsonio
from proxy.compactor.own_calls import Completion, Model, ModelRequest, ModelSender
from proxy.history.tokens import Count
from proxy.history.turn import Turn, turn_text
from proxy.jsonio import JsonObject
from proxy.settings import ModelSettings
from proxy.text import clip_chars, clip_tokens, fenced
from proxy.upstream.failures import Failure
from proxy.upstream.limits import PromptSize, implied_limit
from proxy.upstream.model_facts import KnownModels, ModelFacts
from proxy.wire.reply import NANOS_PER_USD

_LEAST_REPLY_TOKENS = 1000
_UNKNOWN_WINDOW_TOKENS = 32_000
_LEAST_PIECE_TOKENS, _MOST_PIECE_TOKENS = 300, 100_000
_COUNTED_SHARE = 0.85  # of the window, since the model may count more tokens than we do
_QUOTED_CHARS = 4000
_SYSTEM_TOKENS = 6000  # some backends demand the client's system text, and every piece pays for it

_OUTPUT_CHARS = ((2400, 2**31), (2400, 2400), (800, 800), (200, 200))
"""For output of the workspace, and for gathered material. A transcript takes the first that lets it fit."""
_WORDS_CHARS = 6000


@dataclass(frozen=True, slots=True)
class TokenLimits:
    """How a model's window is divided for a request of Pleat's own."""

    input_tokens: int | None
    """None while the window is unknown."""
    reply_tokens: int


@dataclass(frozen=True, slots=True)
class TranscriptQuestion:
    """A question about some turns, ready to be asked."""

    task: str
    system: str
    system_fields: JsonObject
    pieces: list[str]
    instruction: str
    earlier: str
    """The answer so far."""
    tokens: int
    """Of all its requests together."""
    left_out: list[int]
    """The oldest turns, where even the thinnest transcript has no room for all."""


class ModelClient:
    """Sizes Pleat's own requests for their model, and sends them."""

    def __init__(self, known: KnownModels, sender: ModelSender, count: Count) -> None:
        self._known, self._sender, self._count = known, sender, count

    async def discover_window(self, model: Model) -> None:
        if probe := self._known.discover_window(
            self._facts(model), model.target, model.name, _settings_of(model)
        ):
            await asyncio.shield(probe)

    async def has_one_slot(self, model: Model) -> bool:
        """Whether the model's server answers one call at a time, by the settings or by its own word."""
        if (said := _settings_of(model).one_slot) is not None:
            return said
        listing = self._known.ask_server(self._facts(model), model.target, model.name)
        if listing.probe and not listing.probes:
            await asyncio.shield(listing.probe)
        return listing.one_slot

    def limits(self, model: Model) -> TokenLimits:
        reply = model.config.settings.summary_max_tokens
        window = self._known.window(self._facts(model), model.target, model.name, _settings_of(model), reply)
        if window is None:
            return TokenLimits(None, reply)
        reply = max(_LEAST_REPLY_TOKENS, min(reply, window.amount // 8))
        return TokenLimits(window.usable(reply), reply)

    def quoted(self, model: Model, text: str) -> str:
        """The text, short enough to repeat in every piece."""
        return clip_chars(text, min(_QUOTED_CHARS, self._prompt_tokens(model) // 4))

    async def ask(self, model: Model, body: bytes, tokens: int, earlier: str) -> Completion:
        """Send a body of `tokens` in Pleat's count. An overflow corrects the window for the next try."""
        request = ModelRequest(model, body, tokens, self.limits(model).reply_tokens, earlier)
        completion = await self._sender.send(request, facts := self._facts(model))
        if completion.overflow and completion.failure is Failure.OVERFLOW:
            sent, reply_tokens = PromptSize(request.input_tokens, len(body)), self.limits(model).reply_tokens
            if sent.of(completion.overflow.kind):
                facts.learn(implied_limit(completion.overflow, sent, facts.passed, reply_tokens))
        return completion

    def transcript(
        self, model: Model, opening: Turn, turns: Sequence[Turn], instruction: str, earlier: str = ""
    ) -> TranscriptQuestion:
        """A question about these turns, in pieces that fit the model. Slow enough to belong in a thread."""
        task, (system, system_fields) = self.quoted(model, opening.user_text), self._system(model)
        repeated = system + task + instruction
        pieces, left_out = self._pieces(model, turns, repeated, earlier)
        tokens = sum(self._count(repeated + earlier) + self._count(piece) for piece in pieces)
        numbers = [turn.number for turn in turns[:left_out]]
        return TranscriptQuestion(task, system, system_fields, pieces, instruction, earlier, tokens, numbers)

    async def ask_in_pieces(
        self, model: Model, transcript: TranscriptQuestion, unfinished: str = ""
    ) -> Completion:
        """Ask about each piece in turn. `unfinished` is added to every instruction but the last."""
        task, system, system_fields = transcript.task, transcript.system, transcript.system_fields
        completion = Completion(transcript.earlier)
        for number, piece in enumerate(transcript.pieces or ["The model never replied."], 1):
            asked = transcript.instruction + (unfinished if number < len(transcript.pieces) else "")
            prompt = piece_prompt(task, completion.text, piece, asked)
            reply_tokens = self.limits(model).reply_tokens
            body = jsonio.dumps(
                model.wire.plain_request(model.name, prompt, reply_tokens, model.like) | system_fields
            )
            tokens = await asyncio.to_thread(self._count, system + prompt)
            completion = await self.ask(model, body, tokens, completion.text)
            if not completion.ok:
                break
        return completion

    def _facts(self, model: Model) -> ModelFacts:
        return self._known.facts(model.target, model.name, model.labels.caller)

    def _system(self, model: Model) -> tuple[str, JsonObject]:
        """The system text that is taken over from the client, and the change that clips a long one."""
        wire = model.wire
        value = wire.plain_request(model.name, "?", 1, model.like).get(wire.system_field)
        text = wire.decode_system(value).text if value else ""
        if self._count(text) <= min(_SYSTEM_TOKENS, self._prompt_tokens(model) // 4):
            return text, {}
        text = self.quoted(model, text)
        return text, {wire.system_field: wire.system_value(text)}

    def _prompt_tokens(self, model: Model) -> int:
        input_tokens = self.limits(model).input_tokens or _UNKNOWN_WINDOW_TOKENS
        return int(_COUNTED_SHARE * input_tokens / max(1, model.ratio))

    def _pieces(
        self, model: Model, turns: Sequence[Turn], repeated: str, earlier: str
    ) -> tuple[list[str], int]:
        settings, room = model.config.settings, self._prompt_tokens(model)
        carried = self._count(repeated) + max(self._count(earlier), min(room // 4, _LEAST_REPLY_TOKENS))
        piece_tokens = max(_LEAST_PIECE_TOKENS, min(_MOST_PIECE_TOKENS, room - carried))
        total_tokens = piece_tokens * settings.summary_max_pieces
        price = model.config.prices.likely(model.target.upstream.name, model.name, model.labels.at_ms)
        if price and price.base.input:
            affordable = int(settings.summary_max_usd * NANOS_PER_USD / price.base.input)
            total_tokens = min(total_tokens, max(_LEAST_PIECE_TOKENS, affordable))
        return transcript_pieces(turns, piece_tokens, total_tokens, self._count)


def _settings_of(model: Model) -> ModelSettings:
    return model.config.for_model(model.name, model.target.upstream.name)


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
