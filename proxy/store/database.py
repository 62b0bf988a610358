"""What the two databases have in common, so that the SQL above them is written once."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from enum import IntEnum
from typing import Any, Generic, TypeVar

from proxy import jsonio

Row = Sequence[Any]
Values = Sequence[object]
Sql = tuple[str, list[object]]
"""A piece of SQL, and the values of its marks."""
JSON_ITEMS = "SELECT value FROM json_each(?)"


class StoreUnavailable(Exception):
    """The database is locked, full or away. The text is safe to log."""


class Lock(IntEnum):
    """What a write excludes. PostgreSQL has a lock for each; SQLite has one for all."""

    SCHEMA = 1
    LEDGER = 2
    HOLDS = 3
    RUNS = 4
    JOBS = 5
    CHECKPOINTS = 6
    ERASURES = 7
    """This one excludes every other write."""


class Session(ABC):
    """One connection, used by one thread at a time. Statements mark their values with `?`.

    Their `LIKE` ignores the case of ASCII letters.
    """

    @abstractmethod
    def run(self, sql: str, values: Values = ()) -> int:
        """Run a statement, and return how many rows changed."""

    @abstractmethod
    def rows(self, sql: str, values: Values = ()) -> list[Row]: ...

    @abstractmethod
    def insert(self, table: str, columns: Sequence[str], rows: Sequence[Row], on_conflict: str = "") -> None:
        """Add many rows, in their order. Without an `ON CONFLICT` clause, none may exist yet."""

    @abstractmethod
    def has_table(self, name: str) -> bool: ...

    @abstractmethod
    def close(self) -> None: ...

    def define(self, sql: str) -> None:
        """Run a statement of the schema, which is written with SQLite's types."""
        self.run(sql)

    def select(self, columns: str, source: str, values: Values = ()) -> list[Row]:
        """Like `rows`, but cheaper, for text and integers in no particular order."""
        return self.rows(f"SELECT {columns} FROM {source}", values)

    def value(self, sql: str, values: Values = ()) -> Any:
        found = self.rows(sql, values)
        return found[0][0] if found else None


class Database(ABC):
    """Hands out sessions. Whatever goes wrong inside one is raised as StoreUnavailable."""

    location: str
    """Where it is, fit to show."""

    @abstractmethod
    def reading(self) -> AbstractContextManager[Session]:
        """A session for single statements. It never waits for a writer."""

    @abstractmethod
    def snapshot(self) -> AbstractContextManager[Session]:
        """A session for statements that must agree with one another, and may take long."""

    @abstractmethod
    def writing(self, lock: Lock, wait_seconds: float, subject: str = "") -> AbstractContextManager[Session]:
        """One transaction. It excludes, in every process, the others with the same lock and subject."""

    @abstractmethod
    def scrub(self, *, at_any_cost: bool = False) -> bool:
        """Remove what is left of deleted rows, and say whether nothing is."""

    @abstractmethod
    def close(self) -> None: ...


S = TypeVar("S", bound=Session)


class Pool(Generic[S]):
    """Keeps idle sessions. It grows to the number of threads that use it at once."""

    def __init__(self, connect: Callable[[], S], usable: Callable[[S], bool]) -> None:
        self._connect = connect
        self._usable = usable
        self._idle: list[S] = []
        self._closed = False

    @contextmanager
    def borrow(self) -> Iterator[S]:
        session = self._take()
        try:
            yield session
        finally:
            self._idle.append(session)
            if self._closed:
                self.close()

    def close(self) -> None:
        self._closed = True
        while session := self._pop():
            session.close()

    def _take(self) -> S:
        if self._closed:
            raise StoreUnavailable("the store is closed")
        while session := self._pop():
            if self._usable(session):
                return session
            session.close()
        return self._connect()

    def _pop(self) -> S | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None


def marks(count: int) -> str:
    """The placeholders for so many values."""
    return ", ".join("?" * count)


def among(column: str, texts: Iterable[str]) -> Sql:
    """The condition that a column has one of these texts. It is the same statement for any number of them."""
    return f"{column} IN ({JSON_ITEMS})", [jsonio.dumps(list(texts)).decode()]


def all_of(conditions: Iterable[Sql]) -> Sql:
    return joined(" AND ", list(conditions) or [("true", [])])


def joined(separator: str, parts: Sequence[Sql]) -> Sql:
    return separator.join(sql for sql, _ in parts), [value for _, values in parts for value in values]


def when(condition: str, value: str = "1") -> str:
    return f"CASE WHEN {condition} THEN {value} ELSE 0 END"


def storable(text: str) -> str:
    """Text without the NUL that PostgreSQL refuses and the lone surrogates that both do."""
    return text.replace("\0", "?").encode(errors="replace").decode()
