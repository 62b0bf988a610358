"""Run saved conversations, which record no usage, through the real proxy, once for each threshold."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from proxy.errors import UserError
from proxy.history.message import Media, Message
from proxy.jsonio import JsonObject
from proxy.replay.comparison import Pair, result
from proxy.replay.logs.saved import Log, read_logs
from proxy.replay.offline import offline_proxy
from proxy.replay.playback import Playback
from proxy.replay.pricing import SimulatedPricing
from proxy.settings import Settings, Threshold
from proxy.simulator import Api

DEFAULT_MODEL = "gpt-5.4"
_LOG_SUFFIXES = (".json", ".jsonl", ".ndjson", ".gz")


def gather_logs(paths: Sequence[Path]) -> list[Log]:
    """The conversations in these files. A folder stands for the logs directly in it."""
    files = [file for path in paths for file in (logs_in(path) if path.is_dir() else [path])]
    return [log for file in files for log in read_logs(file)]


def logs_in(folder: Path) -> list[Path]:
    found = {path for path in folder.glob("[!.]*") if path.suffix.lower() in _LOG_SUFFIXES and path.is_file()}
    # Each of Pleat's transcripts has a .json of metadata beside it.
    found -= {path.with_suffix(".json") for path in found if path.suffix == ".jsonl"}
    if not found:
        raise UserError(f"The folder {folder} has no .json, .jsonl or .gz file; name the logs themselves.")
    return sorted(found)


async def replay(
    logs: Sequence[Log],
    settings: Settings,
    thresholds: Sequence[Threshold] = (),
    model: str = "",
    on_call: Callable[[], None] = lambda: None,
) -> JsonObject:
    """Play the logs without Pleat and then with it, and compare the two.

    `on_call` follows each call: those of the logs, once without Pleat and once for each threshold.
    """
    pricing, variants = checked_pricing(settings, model), variants_of(settings, thresholds)
    logs = [priced_log(log, model, pricing) for log in logs]
    played = await play_saved(logs, variants, pricing, on_call)
    return {
        "provider": "simulated",
        "tokenizer": pricing.tokenizer.name,
        "notes": [f"{log.name}: {note}" for log in logs for note in log.notes],
        "results": [result(variant, pairs) for variant, pairs in zip(variants, played, strict=True)],
    }


def checked_pricing(settings: Settings, model: str) -> SimulatedPricing:
    """Raises UserError if the summarizer or the chosen model has no price."""
    pricing = SimulatedPricing(settings)
    if settings.summarizer.lower() not in ("same", "none"):
        pricing.price(settings.summarizer)
    if model:
        pricing.price(model)
    return pricing


def variants_of(settings: Settings, thresholds: Sequence[Threshold]) -> list[Settings]:
    return [settings.model_copy(update={"threshold": threshold}) for threshold in thresholds] or [settings]


async def play_saved(
    logs: Sequence[Log], variants: Sequence[Settings], pricing: SimulatedPricing, on_call: Callable[[], None]
) -> list[list[Pair]]:
    """For each variant of the settings, each log without Pleat and with it."""
    start = time.time()
    playback = Playback(variants[0], pricing, start, on_call)
    played: list[list[Pair]] = [[] for _ in variants]
    if not logs:
        return played
    async with playback.provider as provider:
        direct = [await playback.direct(log) for log in logs]
        for variant, pairs in zip(variants, played, strict=True):
            playback.now = start
            async with offline_proxy(variant, provider.url, playback.clock) as proxy:
                for number, (log, without) in enumerate(zip(logs, direct, strict=True)):
                    behind = await playback.through(proxy, log, f"log-{number}")
                    pairs.append(Pair(log.name, log.model, log.api, bool(log.seconds), without, behind))
    return played


def priced_log(log: Log, chosen: str, pricing: SimulatedPricing) -> Log:
    """The log as a client of its model would send it. Claude's cache is reached only through Messages."""
    model, notes = chosen or log.model, list(log.notes)
    if not chosen and not (model and pricing.find(model)):
        problem = f"no price is known for {model}" if model else "it names no model"
        notes.append(f"{problem}, so it is priced as {DEFAULT_MODEL}; --model chooses another")
        model = DEFAULT_MODEL
    pricing.price(model)
    stays = log.api != "messages" or model == log.model
    api: Api = "messages" if "claude" in model.lower() else log.api if stays else "chat"
    messages = log.messages
    if api != log.api and any(message.media for message in messages):
        notes.append("its images and files were left out, since the model takes another format")
        messages = list(map(_without_media, messages))
    return replace(log, model=model, api=api, messages=messages, notes=notes)


def _without_media(message: Message) -> Message:
    parts = tuple(f"[{part.kind}]" if isinstance(part, Media) else part for part in message.parts)
    return replace(message, parts=parts, results=tuple(replace(r, media=()) for r in message.results))
