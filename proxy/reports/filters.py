"""The filters of reports, exports and the API, as people type them."""

from collections.abc import Mapping

from proxy.errors import UserError
from proxy.store import Scope, storable

LABELS = ("tag", "model", "caller", "project")
_NO_LABEL = "(none)"
_MOST_SEARCH_WORDS = 20
_MOST_SEARCH_CHARS = 500


def filtered(scope: Scope, typed: Mapping[str, str | None], search: str | None) -> Scope:
    """The scope with the filters that were typed for any of `LABELS`, and a search. Raises UserError."""
    search = storable(search or "").strip()
    if len(search) > _MOST_SEARCH_CHARS or len(search.split()) > _MOST_SEARCH_WORDS:
        raise UserError(
            f"A search has at most {_MOST_SEARCH_WORDS} words and {_MOST_SEARCH_CHARS} characters."
        )
    tag, model, caller, project = (_label(typed.get(name)) for name in LABELS)
    return scope._replace(tag=tag, model=model, caller=caller, project=project, search=search or None)


def _label(typed: str | None) -> str | None:
    if not typed:
        return None
    return "" if typed == _NO_LABEL else storable(typed)


def filter_fields(scope: Scope) -> dict[str, str]:
    """The filters in force, as they are typed."""
    values = {name: getattr(scope, name) for name in (*LABELS, "search")}
    return {name: value or _NO_LABEL for name, value in values.items() if value is not None}
