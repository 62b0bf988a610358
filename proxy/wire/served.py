"""Which models a server says that it has."""

from dataclasses import dataclass
from typing import Any

from proxy.jsonio import as_list, as_object, as_text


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
