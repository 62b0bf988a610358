"""Which rows of the ledger a question is about, and the SQL that chooses them."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

QUARTER_MS = 15 * 60 * 1000
DAY_MS = 96 * QUARTER_MS
FOREVER_MS = 10**6 * DAY_MS
# A failed call has no model in its reply, so the one that was asked for groups better.
MODEL = "coalesce(nullif(request_model, ''), response_model)"
_LIKE = "LIKE ? ESCAPE '!'"
# The cast keeps SQLite on the index by time, so that a page of rows never sorts all the others.
_UNINDEXED = "CAST(conversation AS TEXT)"
_WITHOUT_PROJECT = """SELECT name FROM conversations LEFT JOIN starts ON conversation = name
    WHERE coalesce(project, '') = '' UNION ALL SELECT '' AS name"""
_FEW_MATCHES = 4000  # beyond that, reading all slices beats looking each conversation up

Condition = tuple[str, list[object]]
"""SQL, and the values of its marks."""


class Matches(NamedTuple):
    """The conversations that a project and a search choose, as a query that is cheap to repeat."""

    query: str
    values: list[object]
    size: int
    inverted: bool = False
    """The query has all the others instead, because they are fewer."""

    def condition(self, column: str) -> Condition:
        return f"{column} {'NOT IN' if self.inverted else 'IN'} ({self.query})", self.values


class Sifted(NamedTuple):
    """A table of a period's slices that pass the filters, or of those that fail them if most pass."""

    table: str
    values: list[object]
    since_ms: int
    until_ms: int
    passing: bool


class Scope(NamedTuple):
    """The rows from `since_ms` up to but not including `until_ms` that pass every filter which is not None.

    An empty tag, model, caller or project chooses the rows without one.
    """

    since_ms: int = 0
    until_ms: int = FOREVER_MS
    conversation: str | None = None
    tag: str | None = None
    model: str | None = None
    caller: str | None = None
    project: str | None = None
    """A conversation's working folder, or the last parts of its path."""
    search: str | None = None
    """Words of a conversation's title, project and agent, or a part of its name."""
    # A reader fills these in, and they serve that reader only.
    matches: Matches | None = None
    sifted: Sifted | None = None

    @property
    def is_filtered(self) -> bool:
        """Whether anything but the period and the conversation narrows it."""
        return self.has_labels or self.project is not None or self.search is not None

    @property
    def has_labels(self) -> bool:
        """Whether a filter can choose only some of a conversation's calls."""
        return any(value is not None for value in (self.tag, self.model, self.caller))

    @property
    def has_few_matches(self) -> bool:
        return self.matches is not None and not self.matches.inverted and self.matches.size < _FEW_MATCHES

    def within(self, conversation: str) -> "Scope":
        """The part of it in a conversation that is known to be among its own."""
        return self._replace(conversation=conversation, project=None, search=None, matches=None, sifted=None)

    def chosen_conversations(self) -> Condition:
        """A query for the names that the project and the search choose. One of them must be given."""
        if not self.search:
            return _in_project(self.project) if self.project else (_WITHOUT_PROJECT, [])
        found, words = _found_by(self.search)
        in_project, values = Scope(project=self.project).filters()
        return f"SELECT conversation FROM ({found}) AS found WHERE {in_project}", [*words, *values]

    def condition(self) -> Condition:
        """For the table of calls."""
        return _all_of([self._period(), self.filters()])

    def filters(self) -> Condition:
        """All but the period, for the table of calls."""
        return _all_of([*self._labels(MODEL), *self._conversations()])

    def slice_filters(self) -> Condition:
        """All but the period, for the table of slices."""
        if self.matches and self.has_few_matches:
            return _all_of([*self._labels("model"), self.matches.condition("conversation")])
        return _all_of([*self._labels("model"), *self._conversations()])

    def event_condition(self) -> Condition:
        """For the table of events, which has no model."""
        own = self._replace(model=None).condition()
        return _all_of([own, *self._replace(tag=None, caller=None)._labels_of_last_call("events")])

    def checkpoint_condition(self) -> Condition:
        """For the table of checkpoints, which has no labels."""
        return _all_of([self._period(), *self._conversations(), *self._labels_of_last_call("checkpoints")])

    def _period(self) -> Condition:
        return "at_ms >= ? AND at_ms < ?", [self.since_ms, self.until_ms]

    def _labels(self, model_column: str) -> list[Condition]:
        wanted = {"tag": self.tag, "caller": self.caller, model_column: self.model}
        return [(f"{column} = ?", [value]) for column, value in wanted.items() if value is not None]

    def _labels_of_last_call(self, table: str) -> Iterator[Condition]:
        """A row of this table has the labels of its conversation's last call up to then."""
        if labels := self._labels(MODEL):
            which, values = _all_of(labels)
            if (
                self.conversation is None
            ):  # The slices rule out most at far less cost than a look at each call.
                sliced, _ = _all_of(self._labels("model"))
                during = f"SELECT conversation FROM slices WHERE start_ms > ? AND start_ms < ? AND {sliced}"
                yield f"{_UNINDEXED} IN ({during})", [self.since_ms - DAY_MS, self.until_ms, *values]
            last_call = f"""SELECT {which} FROM calls WHERE calls.conversation = {table}.conversation
                AND calls.at_ms <= {table}.at_ms AND purpose = 'client' ORDER BY calls.at_ms DESC LIMIT 1"""
            yield f"({last_call})", values

    def _conversations(self) -> Iterator[Condition]:
        if self.conversation is not None:
            yield "conversation = ?", [self.conversation]
        if self.matches is not None:
            yield self.matches.condition(_UNINDEXED)
            return
        if self.project == "":
            yield f"{_UNINDEXED} IN ({_WITHOUT_PROJECT})", []
        elif self.project is not None:
            projects, values = _in_project(self.project)
            yield f"{_UNINDEXED} IN ({projects})", values
        if self.search and self.search.strip():
            found, values = _found_by(self.search)
            yield f"{_UNINDEXED} IN ({found})", values


def _in_project(project: str) -> Condition:
    ending = "/" + project.replace("\\", "/").rstrip("/")
    # The limit keeps the test of the path outside, where it runs once for each project.
    known = f"(SELECT DISTINCT project FROM starts WHERE project <> '' LIMIT {2**62}) AS known"
    return (
        f"""SELECT conversation FROM starts WHERE project <> '' AND project IN (SELECT project FROM {known}
        WHERE project = ? OR replace(substr('/' || project, length(project) + 2 - ?), '\\', '/') = ?)""",
        [project, len(ending), ending],
    )


def _found_by(search: str) -> Condition:
    (described, words), (named, typed) = described_by(search), _named_by(search)
    return (
        f"""SELECT conversation FROM starts WHERE {described}
        UNION ALL SELECT name FROM conversations WHERE {named}""",
        [*words, *typed],
    )


def missed_by(search: str) -> Condition:
    """A query for the conversations that a search does not find, and the empty name of calls without one."""
    (described, words), (named, typed) = described_by(search), _named_by(search)
    return (
        f"""SELECT name FROM (
            SELECT conversation AS name FROM starts WHERE NOT ({described})
            UNION ALL SELECT name FROM conversations LEFT JOIN starts ON conversation = name
            WHERE conversation IS NULL
        ) AS others WHERE NOT ({named}) UNION ALL SELECT '' AS name""",
        [*words, *typed],
    )


def described_by(search: str) -> Condition:
    """For the table of starts."""
    return _all_of(
        (
            f"(folded_title {_LIKE} OR project {_LIKE} OR agent {_LIKE})",
            [f"%{_literal(spelling)}%" for spelling in (word.casefold(), word, word)],
        )
        for word in search.split()
    )


def _named_by(search: str) -> Condition:
    # A generated name is hexadecimal, and would hold a word such as "add" or "404" by chance.
    typed = _literal(search.strip())
    return f"name {_LIKE} AND (name {_LIKE} OR ltrim(name, '0123456789abcdef') <> '')", [
        f"%{typed}%",
        f"{typed}%",
    ]


def _literal(text: str) -> str:
    return re.sub("[%_!]", r"!\g<0>", text)


def _all_of(conditions: Iterable[Condition]) -> Condition:
    parts = list(conditions)
    return " AND ".join(sql for sql, _ in parts) or "true", [value for _, values in parts for value in values]
