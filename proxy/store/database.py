"""What the two databases have in common, so that the SQL above them is written once."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from enum import IntEnum
from typing import Any, Generic, TypeVar

Row = Sequence[Any]
Values = Sequence[object]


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
    def insert(self, table: str, columns: Sequence[str], rows: Sequence[Row]) -> None:
        """Add many rows, none of which may exist yet."""

    @abstractmethod
    def has_table(self, name: str) -> bool: ...

    @abstractmethod
    def keep(self, query: str, values: Values) -> tuple[str, list[object]]:
        """A table of a query's rows, and the values of its marks, to read often until the snapshot ends."""

    @abstractmethod
    def keep_names(self, query: str, values: Values) -> tuple[str, list[object], int]:
        """Like `keep` for one column of text: a query to put after `IN`, its values, and how many it has."""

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
    def scrub(self) -> bool:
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


def storable(text: str) -> str:
    """Text without the NUL that PostgreSQL refuses and the lone surrogates that both do."""
    return text.replace("\0", "?").encode(errors="replace").decode()
