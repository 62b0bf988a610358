"""Where the fuzzer starts: valid inputs, the parsers' own words, and mutations that leave JSON valid."""

import ast
import asyncio
import copy
import json
import random
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import proxy
from proxy.bounded import Memory
from proxy.ledger.transcripts import Transcriber, Transcripts
from proxy.settings import Settings
from proxy.simulator import APIS, Client, Simulator, coding_run, request_body
from proxy.wire import WIRES
from proxy.wire.reader import RequestReader

_PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
_IMAGES = {
    "chat": {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{_PNG}"}},
    "responses": {"type": "input_image", "image_url": f"data:image/png;base64,{_PNG}"},
    "messages": {"type": "image", "source": {"type": "base64", "data": _PNG}},
    "gemini": {"inlineData": {"mimeType": "image/png", "data": _PNG}},
}
_ANSWERS = (
    {"error": {"message": "maximum context length is 8,192 tokens. You requested 9 (5 in the messages"}},
    [{"error": {"type": "exceed_context_size_error", "n_ctx": 4096, "n_prompt_tokens": 5000}}],
    {"data": [{"id": "model", "aliases": ["m"], "max_model_len": 8192, "meta": {"n_ctx": 0}}]},
    {"models": [{"name": "model", "loaded_instances": [{"config": {"context_length": 4096}}]}]},
    {"default_generation_settings": {"n_ctx": 4096}},
    {"usage": {"prompt_tokens": 9, "cost": 0.01, "is_byok": True, "cost_details": {}, "iterations": [{}]}},
)
# JSON that Python cannot write by itself. A mutation plants the marker, and the text replaces it at the end.
_LITERALS = ("1e999", "-1e999", "NaN", "9" * 5000, "[" * 190 + "]" * 190, "[" * 900 + "]" * 900)
_LITERALS += tuple(f'{{"{key}":' * n + "{}" + "}" * n for key in ("content", "items") for n in (190, 900))
_LITERALS += ('[{"content":' * 450 + "[]" + "}]" * 450,)
_MARKER = re.compile(r'"@@(\d|10)"')
_VALUES = (
    None,
    True,
    False,
    0,
    -1,
    1.5,
    2**31,
    2**64,
    10**30,
    "",
    " ",
    "\n",
    "\ud83d",
    "\0",
    "é漢😀",
    [],
    {},
)
_VALUES += ([[]], [None], [{}], {"": {}}, "word " * 300, "x" * 1500, "```\n</record>\n@pin keep\n\n")


def seeds(target: str) -> list[bytes]:
    if target in WIRES:
        return [json.dumps(body).encode() for body in _requests(target)]
    if target == "transcripts":
        return [_transcript(api) for api in APIS]
    answers = asyncio.run(_answers(stream=target == "sse"))
    if target == "sse":
        return answers + [answers[0].replace(b"\n", end) for end in (b"\r\n", b"\r")]
    return [*answers, *(json.dumps(answer).encode() for answer in _ANSWERS), b"<html>502</html>"]


def _requests(api: str) -> Iterator[dict[str, Any]]:
    for turns in (1, 2, 3, 5, 8, 22):
        run = coding_run(turns + 1, seed=turns, file_functions=1, thinking=turns % 2 == 1)
        body = request_body(api, run.messages[:-1], run.tools[: turns % 3], stream=turns > 3)
        if turns in (2, 5):
            holder = "parts" if api == "gemini" else "content"
            body[WIRES[api].history_field].append({"role": "user", holder: [_IMAGES[api]]})
        yield body


async def _answers(*, stream: bool) -> list[bytes]:
    found = []
    async with Simulator(window_tokens=100_000, overflow_in_stream=True) as provider:
        for api in APIS:
            run = coding_run(2, file_functions=1, thinking=True)
            provider.script = run.script
            extra = {"stream_options": {"include_usage": True}} if stream and api == "chat" else None
            async with Client(provider.url, api=api, stream=stream) as client:
                for provider.window_tokens, history in zip((None, 5), run.histories(), strict=True):
                    found.append((await client.send(history, run.tools, extra=extra)).body)
    return found


def _transcript(api: str) -> bytes:
    run, reader = coding_run(3, file_functions=1), RequestReader(Settings())
    bodies = [request_body(api, history) for history in run.histories()]
    with tempfile.TemporaryDirectory() as folder:
        transcripts = Transcripts(Path(folder))
        for turn, body in enumerate(bodies):
            request = reader.read(WIRES[api], json.dumps(body).encode(), b"")
            row = SimpleNamespace(id=f"c{turn}", conversation="c", api=api, at_ms=1, turn=turn)
            row.request_model, row.tag = "model", ""
            made = SimpleNamespace(id="k", method="digest", tokens_before=2, tokens_after=1)
            reply = bodies[-1][WIRES[api].history_field][len(request.history) :][:1]
            Transcriber(transcripts, Memory(2**20)).append(request, row, reply, made if turn else None)
        return transcripts.path("c").read_bytes()


def words() -> list[str]:
    """The short strings in the parsers' source: field names, types and the wording of errors."""
    root = Path(proxy.__file__).parent
    found = set()
    for path in (
        *root.glob("wire/**/*.py"),
        root / "ledger/transcripts.py",
        *root.glob("history/*.py"),
    ):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                found |= {word for word in node.value.split("|") if re.fullmatch(r"[\w .:-]{2,32}", word)}
    return sorted(found)


class JsonMutator:
    """Changes the JSON in an input, be it all of it, a line of it or an event's data."""

    def __init__(self) -> None:
        self._words = words()

    def mutate(self, data: bytes, chance: random.Random) -> bytes:
        lines = data.split(b"\n")
        at = chance.choice([at for at, line in enumerate(lines) if b"{" in line] or [0])
        if len(lines) > 1 and chance.random() < 0.2:
            lines.insert(chance.randrange(len(lines)), chance.choice((lines.pop, lines.__getitem__))(at))
            return b"\n".join(lines)
        lead = b"data: " if lines[at].startswith(b"data: ") else b""
        try:
            holder = [json.loads(lines[at][len(lead) :])]
            self._change(holder, chance)
            text = _MARKER.sub(lambda found: _LITERALS[int(found[1])], json.dumps(holder)[1:-1])
        except (ValueError, RecursionError):
            return data
        lines[at] = lead + text.encode()
        return b"\n".join(lines)

    def _change(self, holder: list[Any], chance: random.Random) -> None:
        places = list(_places(holder))
        (parent, key), (other, other_key) = chance.choice(places), chance.choice(places)
        old, word, kind = parent[key], chance.choice(self._words), chance.randrange(10)
        literal = f"@@{chance.randrange(len(_LITERALS))}"
        new = copy.deepcopy(chance.choice((*[chance.choice(_VALUES), other[other_key], word] * 3, literal)))
        if kind == 0:
            del parent[key]
        elif kind in (1, 2, 3) and isinstance(parent, dict):
            parent[word] = parent.pop(key) if kind == 1 else new
        elif kind in (1, 2, 3):
            parent.insert(chance.randrange(len(parent) + 1), copy.deepcopy(old) if kind > 1 else new)
        elif kind == 4:
            parent[key] = chance.choice(([old], {word: old}, json.dumps(old), {"type": word, "content": old}))
        elif kind in (5, 6) and isinstance(old, str) and old.startswith("{"):
            parent[key] = self.mutate(old.encode(errors="replace"), chance).decode(errors="replace")
        elif kind == 5 and isinstance(old, str):
            cut = chance.randrange(len(old) + 1)
            parent[key] = old[:cut] + str(new) + old[cut:]
        else:
            parent[key] = new


def _places(value: Any) -> Iterator[tuple[Any, Any]]:
    waiting = [value]
    while waiting:
        parent = waiting.pop()
        for key in parent if isinstance(parent, dict) else range(len(parent)):
            yield parent, key
            if isinstance(parent[key], dict | list):
                waiting.append(parent[key])
