"""Read a model's window from the pages on which servers list it."""

from dataclasses import dataclass
from typing import Any

from proxy.jsonio import as_count, as_list, as_object

ROOT_PATHS = ("/props", "/api/ps", "/api/v1/models")
"""The pages of llama.cpp, Ollama and LM Studio, beside their `/v1`."""


@dataclass(frozen=True)
class Listed:
    """A window as a server lists it. The flags mean what they do in `errors.Overflow`."""

    tokens: int
    counts_reply: bool = False
    shares_reply: bool = False


def listed_window(page: Any, model: str) -> Listed | None:
    """The window in force. Never the size that a model was trained for, which is only a ceiling."""
    page = as_object(page)
    if tokens := as_count(as_object(page.get("default_generation_settings")).get("n_ctx")):
        return Listed(tokens, shares_reply=True)
    served = [as_object(entry) for entry in as_list(page.get("data"))]
    for entry in served:
        # llama.cpp answers to any name with the one model that it has.
        tokens = as_count(as_object(entry.get("meta")).get("n_ctx"))
        if tokens and (len(served) == 1 or entry.get("id") == model):
            return Listed(tokens, shares_reply=True)
        if entry.get("id") == model or model in as_list(entry.get("aliases")):
            if tokens := as_count(entry.get("max_input_tokens")):
                return Listed(tokens, shares_reply=True)
            for name in ("max_model_len", "context_length", "max_context_length", "context_window"):
                if tokens := as_count(entry.get(name)):
                    return Listed(tokens, counts_reply=True)
    for entry in map(as_object, as_list(page.get("models"))):
        if entry.get("name") == f"models/{model}" and (tokens := as_count(entry.get("inputTokenLimit"))):
            return Listed(tokens)
        if any(entry.get(name) in (model, f"{model}:latest") for name in ("name", "model", "key")):
            loaded = [as_object(as_object(i).get("config")) for i in as_list(entry.get("loaded_instances"))]
            if tokens := as_count((loaded[0] if loaded else entry).get("context_length")):
                return Listed(tokens, shares_reply=True)
    return None


def loads_on_demand(page: Any) -> bool:
    """Whether this is a list of loaded models, in which a model appears only after its first call."""
    models = as_object(page).get("models")
    hosted = any("inputTokenLimit" in as_object(entry) for entry in as_list(models))
    return isinstance(models, list) and "data" not in page and not hosted


def has_one_slot(page: Any) -> bool:
    """Whether this is llama.cpp's word that it answers one call at a time."""
    return as_count(as_object(page).get("total_slots")) == 1
