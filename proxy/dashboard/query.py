"""The parameters of an API request."""

from collections.abc import Callable, Mapping, Sequence
from datetime import tzinfo
from typing import Generic, TypeVar
from zoneinfo import ZoneInfo

from msgspec import Struct

from proxy.errors import UserError
from proxy.reports.filters import filtered
from proxy.reports.periods import now_ms, parse_period
from proxy.settings import Settings
from proxy.store import Scope, storable

T = TypeVar("T")
Choice = TypeVar("Choice", bound=str)
_BUDGET_SUBJECTS = 3
_PAGE_ROWS = 50
_MAX_PAGE_ROWS = 1000


class NotFound(UserError):
    """What the request names does not exist. It is answered with 404."""


class ApiPage(Struct, Generic[T]):
    """Some items of a list, and the `offset` of the next ones if there are more."""

    items: Sequence[T]
    next_offset: int | None = None


class Query:
    """A request's parameters. Its methods raise UserError for one that will not do."""

    def __init__(self, parameters: Mapping[str, str], settings: Settings) -> None:
        self._parameters = parameters
        self.settings = settings
        self.now_ms = now_ms()

    def text(self, name: str) -> str | None:
        return storable(self._parameters.get(name, "")) or None

    def required(self, name: str) -> str:
        if text := self.text(name):
            return text
        raise UserError(f"The parameter {name} is required; add it to the query.")

    def choice(self, name: str, choices: Sequence[Choice]) -> Choice:
        """A parameter that is one of `choices`. The first is the default."""
        given = (self.text(name) or choices[0]).lower()
        for choice in choices:
            if choice == given:
                return choice
        raise UserError(f"The parameter {name} is one of {', '.join(choices)}.")

    @property
    def zone(self) -> tzinfo | None:
        """The time zone in `tz`. None, the server's, where this machine does not know the browser's."""
        try:
            return ZoneInfo(self.text("tz") or "")
        except (KeyError, ValueError, OSError):
            return None

    @property
    def scope(self) -> Scope:
        period = parse_period(self.text("since"), self.text("until"), self.now_ms, self.zone)
        return filtered(
            period._replace(conversation=self.text("conversation")), self._parameters, self.text("q")
        )

    @property
    def budget_subjects(self) -> int:
        return self._number("subjects", _BUDGET_SUBJECTS, range(1, _MAX_PAGE_ROWS + 1))

    def page(self, fetch: Callable[[int, int], Sequence[T]]) -> ApiPage[T]:
        """The page that `limit` and `offset` ask for. `fetch` takes those two."""
        limit = self._number("limit", _PAGE_ROWS, range(1, _MAX_PAGE_ROWS + 1))
        offset = self._number("offset", 0, range(10**12))
        items = fetch(limit + 1, offset)
        return ApiPage(items[:limit], offset + limit if len(items) > limit else None)

    def _number(self, name: str, default: int, allowed: range) -> int:
        text = self.text(name) or str(default)
        if not (text.isdecimal() and len(text) < 20 and int(text) in allowed):
            raise UserError(f"The parameter {name} is a whole number from {allowed[0]} to {allowed[-1]}.")
        return int(text)
