"""Read the pages on which servers list their models and those models' windows."""

from dataclasses import dataclass
from typing import Any

from proxy.jsonio import as_count, as_list, as_object, as_text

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


@dataclass(frozen=True, slots=True)
class Served:
    """The models that a server lists."""

    names: tuple[str, ...]
    exhaustive: bool
    """A name that is not among them will be refused."""

    def has(self, model: str) -> bool:
        # Gemini puts a folder before each name, Ollama a tag after it, and OpenRouter takes a :variant.
        plain = {name.removeprefix("models/").removesuffix(":latest") for name in self.names}
        return model in self.names or model in plain or ("/" in model and model.partition(":")[0] in plain)


def served_models(page: Any) -> Served | None:
    """Read a server's list of models. None if the page is not such a list."""
    whole = as_object(page)
    described = [as_object(entry) for entry in as_list(whole.get("models"))]
    if any("supportedGenerationMethods" in entry for entry in described):  # Gemini's own list
        names = [as_text(entry.get("name")).removeprefix("models/") for entry in described]
        return Served(tuple(filter(None, names)), not whole.get("nextPageToken"))
    listed = page if isinstance(page, list) else whole.get("data")
    if not isinstance(listed, list) and whole.get("object") != "list":  # an empty Ollama has null there
        return None
    entries = [as_object(entry) for entry in as_list(listed)]
    names = [as_text(name) for entry in entries for name in (entry.get("id"), *as_list(entry.get("aliases")))]
    # llama.cpp answers to any name. Azure lists models, but is called by the names of deployments.
    open_ended = any(entry.get("owned_by") == "llamacpp" or "lifecycle_status" in entry for entry in entries)
    return Served(tuple(filter(None, names)), not (open_ended or whole.get("has_more")))
