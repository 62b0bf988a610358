"""Which rows of the ledger a question is about, and the SQL that chooses them."""

import re
from typing import NamedTuple

from proxy.store.database import Sql, all_of, joined

QUARTER_MS = 15 * 60 * 1000
DAY_MS = 96 * QUARTER_MS
FOREVER_MS = 10**6 * DAY_MS
# A failed call has no model in its reply, so the one that was asked for groups better.
MODEL = "coalesce(nullif(request_model, ''), response_model)"
LABELS = {
    "conversation": "conversation",
    "model": MODEL,
    "billed_model": "coalesce(nullif(response_model, ''), request_model)",
    "tag": "tag",
    "caller": "caller",
    "end_user": "end_user",
    "project": "project",
    "miss_cause": "cache_miss_cause",
    "tool_set": "tool_set",
}
"""What calls are summed by, each with its SQL for a call. A field of `Scope` with the same name filters."""
_LIKE = "LIKE ? ESCAPE '!'"
# The cast keeps SQLite on the index by time, so that a page of rows never sorts all the others.
_UNINDEXED = "CAST(conversation AS TEXT)"
_WITHOUT_PROJECT = """SELECT name FROM conversations LEFT JOIN starts ON conversation = name
    WHERE coalesce(project, '') = '' UNION ALL SELECT '' AS name"""


class Scope(NamedTuple):
    """The rows from `since_ms` up to but not including `until_ms` that pass every filter which is not None.

    An empty label chooses the rows without one.
    """

    since_ms: int = 0
    until_ms: int = FOREVER_MS
    conversation: str | None = None
    tag: str | None = None
    model: str | None = None
    caller: str | None = None
    project: str | None = None
    """A name, or a working folder, or the last parts of its path."""
    search: str | None = None
    """Words of a conversation's title and labels, or a part of its name."""
    end_user: str | None = None

    @property
    def is_filtered(self) -> bool:
        """Whether anything but the period narrows it."""
        return self != Scope(self.since_ms, self.until_ms)

    def within(self, conversation: str) -> "Scope":
        """The part of it in a conversation that is known to be among its own."""
        return self._replace(conversation=conversation, search=None)

    def of_calls(self) -> Sql:
        """The condition for the table of calls."""
        labels = [_has(label, value, LABELS[label]) for label, value in self._labels().items()]
        return all_of([self._period(), *labels, *self._found()])

    def of_sums(self) -> Sql:
        """The filters, for a table that has a column for each of `LABELS`."""
        labels = [_has(label, value, label) for label, value in self._labels().items()]
        return all_of([*labels, *self._found()])

    def of_table(self, table: str, *columns: str) -> Sql:
        """The condition for a table with a time, a conversation and the labels in `columns`.

        Its rows take their other labels from their conversation's last call up to then.
        """
        conditions, borrowed = [self._period(), *self._found()], []
        for label, value in self._labels().items():
            if label in ("conversation", *columns):
                conditions.append((f"{label} = ?", [value]))
            else:
                borrowed.append(_has(label, value, LABELS[label]))
        if borrowed:
            passes, values = all_of(borrowed)
            last_call = f"""(SELECT {passes} FROM calls WHERE calls.conversation = {table}.conversation
                AND calls.at_ms <= {table}.at_ms AND purpose = 'client' ORDER BY calls.at_ms DESC LIMIT 1)"""
            conditions.append((last_call, values))
        return all_of(conditions)

    def _period(self) -> Sql:
        return "at_ms >= ? AND at_ms < ?", [self.since_ms, self.until_ms]

    def _labels(self) -> dict[str, str]:
        return {label: value for label in LABELS if (value := getattr(self, label, None)) is not None}

    def _found(self) -> list[Sql]:
        return [_found_by(self.search.strip(), self)] if self.search and self.search.strip() else []


def project_in(table: str) -> str:
    """The project of a call or a slice: its own, or else its conversation's."""
    shared = f"SELECT project FROM starts WHERE starts.conversation = {table}.conversation"
    return f"coalesce(nullif({table}.project, ''), ({shared}), '')"


def _has(label: str, value: str, column: str) -> Sql:
    if label == "project":
        return _in_project(value)
    if label == "end_user" and value:  # as in the index calls_by_end_user
        return f"{column} = ? AND {column} <> ''", [value]
    return f"{column} = ?", [value]


def _in_project(project: str) -> Sql:
    if not project:
        return f"project = '' AND {_UNINDEXED} IN ({_WITHOUT_PROJECT})", []
    ending = "/" + project.replace("\\", "/").rstrip("/")
    is_it = "(project = ? OR replace(substr('/' || project, length(project) + 2 - ?), '\\', '/') = ?)"
    # The limit keeps the test of the path outside, where it runs once for each project.
    known = f"(SELECT DISTINCT project FROM starts WHERE project <> '' LIMIT {2**62}) AS known"
    return (
        f"""CASE WHEN project <> '' THEN {is_it} ELSE {_UNINDEXED} IN (SELECT conversation FROM starts
            WHERE project <> '' AND project IN (SELECT project FROM {known} WHERE {is_it})) END""",
        [project, len(ending), ending] * 2,
    )


def _found_by(search: str, period: Scope) -> Sql:
    """The conversations that have each word in their title or in a label, or all the text in their name."""
    typed = re.sub("[%_!]", r"!\g<0>", search)
    described, words = joined(" INTERSECT ", [_with_word(word, period) for word in typed.split()])
    # A generated name is hexadecimal, and would hold a word such as "add" or "404" by chance.
    named = f"name {_LIKE} AND (name {_LIKE} OR ltrim(name, '0123456789abcdef') <> '')"
    return (
        f"{_UNINDEXED} IN ({described} UNION ALL SELECT name FROM conversations WHERE {named})",
        [*words, f"%{typed}%", f"{typed}%"],
    )


def _with_word(word: str, period: Scope) -> Sql:
    # The slices are many, so they are read only if some label has the word.
    is_label = f"""SELECT 1 FROM rollups WHERE per IN ('tag', 'model', 'end_user') AND span_ms = {DAY_MS}
        AND subject {_LIKE} LIMIT 1"""
    return (
        f"""SELECT conversation FROM (
            SELECT conversation FROM starts WHERE folded_title {_LIKE} OR project {_LIKE} OR agent {_LIKE}
            UNION ALL SELECT conversation FROM ({is_label}) AS known CROSS JOIN slices
            WHERE tag || ' ' || model || ' ' || end_user {_LIKE} AND conversation <> ''
                AND start_ms > ? AND start_ms < ?) AS found""",
        [f"%{word.casefold()}%", *[f"%{word}%"] * 4, period.since_ms - QUARTER_MS, period.until_ms],
    )
