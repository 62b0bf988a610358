"""Questions to the ledger. All the answers of one reader come from one moment."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from math import gcd
from typing import Any, NamedTuple

from proxy import jsonio
from proxy.compaction import CheckpointRecord
from proxy.errors import UserError
from proxy.store import calls, checkpoints, conversations, holdouts, narrowing, quotas, rollups
from proxy.store.aliases import ALIAS_LIKE, alias
from proxy.store.database import Session, marks, storable
from proxy.store.records import CallRecord, EventKind, EventRecord, QuotaRecord, ScoreRecord
from proxy.store.rollups import HAS_ROWS, MEASURES, NAMES, Grouping, Per, Sums
from proxy.store.scope import DAY_MS, FOREVER_MS, MODEL, QUARTER_MS, Scope

ALL = 2**62
_PAGE_ROWS = 1000
_LACKS_PRICE = "usage_source <> 'none' AND cost_nanos IS NULL"  # as in the index calls_without_price
_FAILED = "outcome IN ('error', 'incomplete')"  # as in the index calls_failed
_TOOL_LISTS = 200


def _sums(names: Sequence[str]) -> str:
    return ", ".join(f"coalesce(sum({name}), 0) AS {name}" for name in names)


_SUMS = _sums(NAMES)


class Description(NamedTuple):
    """What a person knows a conversation by. Each is empty where it is unknown."""

    title: str = ""
    agent: str = ""
    project: str = ""


class Conversation(NamedTuple):
    """A conversation's labels and times."""

    name: str
    task: str
    first_ms: int
    last_ms: int
    title: str
    agent: str
    project: str
    # The rest are those of the latest call on its main thread.
    model: str
    tag: str
    caller: str
    turn: int


class Reader:
    """The ledger's queries, over one snapshot of the database."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def with_matches(self, scope: Scope) -> Scope:
        """The same scope, with its project and search looked up once for all the questions that follow."""
        return narrowing.with_matches(self._session, scope)

    def sifted(self, scope: Scope) -> Scope:
        """The same scope, with all its filters applied once. That pays for a whole report."""
        return narrowing.sifted(self._session, scope)

    def totals(self, scope: Scope) -> Sums:
        table, values = rollups.source("total", scope)
        return Sums(*self._session.rows(f"SELECT {_SUMS} FROM {table}", values)[0])

    def costliest(
        self, per: Grouping, scope: Scope, limit: int = ALL, offset: int = 0
    ) -> list[tuple[str, int]]:
        """Subjects and their cost, highest first."""
        table, values = rollups.source(per, scope, names=["cost_nanos"])
        top = f"""(SELECT subject, sum(cost_nanos) AS cost FROM {table} GROUP BY subject HAVING {HAS_ROWS}
            ORDER BY cost DESC, subject LIMIT ? OFFSET ?) AS top"""
        rows = self._session.select("subject, cost", top, [*values, limit, offset])
        return sorted(((row[0], row[1]) for row in rows), key=lambda row: (-row[1], row[0]))

    def spenders(
        self, per: Per, since_ms: int, limit: int = ALL, offset: int = 0, *, calling_in: Scope | None = None
    ) -> list[tuple[str, int]]:
        """Subjects and what they have taken from their budgets, highest first: all, or those with a call."""
        table, values = rollups.spending(per, since_ms)
        if calling_in is not None:
            callers, chosen = rollups.source(per, calling_in, names=["calls"])
            table += f" WHERE subject IN (SELECT subject FROM {callers} GROUP BY subject HAVING {HAS_ROWS})"
            values += chosen
        top = f"""(SELECT subject, sum(nanos) AS spent FROM {table} GROUP BY subject
            ORDER BY spent DESC, subject LIMIT ? OFFSET ?) AS top"""
        spent = {
            row[0]: row[1] for row in self._session.select("subject, spent", top, [*values, limit, offset])
        }
        if per == "conversation":  # SQL cannot tell which alias is whose
            spent = self.spent_by(per, since_ms, list(spent))
        return sorted(spent.items(), key=lambda row: (-row[1], row[0]))

    def spent_by(self, per: Per, since_ms: int, subjects: Sequence[str]) -> dict[str, int]:
        """What each of these has taken from its budgets. One without a call since then is left out."""
        found: dict[str, int] = {}
        for at in range(0, len(subjects), _PAGE_ROWS):
            table, values = rollups.spending(per, since_ms, subjects[at : at + _PAGE_ROWS])
            sums = f"(SELECT subject, sum(nanos) AS spent FROM {table} GROUP BY subject) AS sums"
            found |= {row[0]: row[1] for row in self._session.select("subject, spent", sums, values)}
        if per != "conversation":
            return found
        parts = {name: [found[one] for one in {name, alias(name)} if one in found] for name in subjects}
        return {name: sum(nanos) for name, nanos in parts.items() if nanos}

    def sums(self, per: Grouping, scope: Scope, subjects: Sequence[str] | None = None) -> dict[str, Sums]:
        """The sums of each subject: of all, or of those given."""
        if subjects is not None and not 0 < len(subjects) <= _PAGE_ROWS:
            return self.sums(per, scope) if subjects else {}
        table, values = rollups.source(per, scope, subjects=subjects)
        groups = f"(SELECT subject, {_SUMS} FROM {table} GROUP BY subject HAVING {HAS_ROWS}) AS sums"
        rows = self._session.select(f"subject, {', '.join(NAMES)}", groups, values)
        return {row[0]: Sums(*row[1:]) for row in rows}

    def series(
        self, per: Per, scope: Scope, edges: Sequence[int], names: Sequence[str] = NAMES
    ) -> dict[tuple[str, int], Sums]:
        """The sums between each edge and the next, by subject and step number, where there are any.

        Only the measures in `names` are filled in.
        """
        found: dict[tuple[str, int], Sums] = {}
        # One query serves a stretch of equal steps. A change of the clocks starts another.
        for step_ms, stretch in groupby(range(len(edges) - 1), lambda at: edges[at + 1] - edges[at]):
            steps = list(stretch)
            start_ms, end_ms = edges[steps[0]], edges[steps[-1] + 1]
            part = scope._replace(
                since_ms=max(start_ms, scope.since_ms), until_ms=min(end_ms, scope.until_ms)
            )
            spans_ms = [span_ms for span_ms in (DAY_MS, QUARTER_MS) if gcd(start_ms, step_ms) % span_ms == 0]
            table, values = rollups.source(per, part, names=names, spans_ms=spans_ms)
            groups = f"""(SELECT subject, (start_ms - ?) / ? AS step, {_sums(names)}
                FROM {table} GROUP BY 1, 2 HAVING {HAS_ROWS}) AS steps"""
            rows = self._session.select(
                f"subject, step, {', '.join(names)}", groups, [start_ms, step_ms, *values]
            )
            found |= {(row[0], steps[row[1]]): Sums(**dict(zip(names, row[2:], strict=True))) for row in rows}
        return found

    def turns(self, scope: Scope) -> dict[int, Sums]:
        return self._sums_by("turn", scope)

    def threads(self, conversation: str) -> dict[str, Sums]:
        """The sums of a conversation's main thread, of each sub-agent and of each kind of side call."""
        return self._sums_by("thread", Scope(conversation=conversation))

    def subagents(self, scope: Scope) -> tuple[int, int]:
        """How many sub-agents of one conversation have called, and what they cost."""
        which, values = scope.condition()
        sql = f"""SELECT count(DISTINCT thread), coalesce(sum(cost_nanos), 0) FROM calls
            WHERE {which} AND substr(thread, 1, 8) = 'subagent'"""
        count, cost_nanos = self._session.rows(sql, values)[0]
        return count, cost_nanos

    def _sums_by(self, column: str, scope: Scope) -> dict[Any, Sums]:
        which, values = scope.condition()
        measures = ", ".join(f"sum({MEASURES[name]}) AS {name}" for name in NAMES)
        groups = f"(SELECT {column}, {measures} FROM calls WHERE {which} GROUP BY {column}) AS sums"
        rows = self._session.select(f"{column}, {', '.join(NAMES)}", groups, values)
        return {row[0]: Sums(*row[1:]) for row in sorted(map(tuple, rows))}

    def extent(self, scope: Scope) -> tuple[int, int] | None:
        """The times of the first and the last call."""
        if scope.is_filtered:  # Without the slices, a filter that few calls pass would read them all.
            table, values = rollups.source("total", scope, names=["calls"], spans_ms=[QUARTER_MS])
            busy = f"(SELECT start_ms FROM {table} GROUP BY start_ms HAVING {HAS_ROWS}) AS busy"
            first_ms, last_ms = self._session.rows(
                f"SELECT min(start_ms), max(start_ms) FROM {busy}", values
            )[0]
            if first_ms is None:
                return None
            scope = scope._replace(since_ms=first_ms, until_ms=min(scope.until_ms, last_ms + QUARTER_MS))
        which, values = scope.condition()
        ends = ", ".join(f"(SELECT {end}(at_ms) FROM calls WHERE {which})" for end in ("min", "max"))
        first_ms, last_ms = self._session.rows(f"SELECT {ends}", values * 2)[0]
        return None if first_ms is None else (first_ms, last_ms)

    def compactions(self, scope: Scope) -> int:
        """How many compactions there were. Recalls do not count, nor what shadow mode would have done."""
        which, values = scope.checkpoint_condition()
        return int(
            self._session.value(f"SELECT coalesce(sum(compacts), 0) FROM checkpoints WHERE {which}", values)
        )

    def calls(self, scope: Scope, limit: int = ALL, offset: int = 0) -> list[CallRecord]:
        """A page of calls, oldest first."""
        which, values = scope.condition()
        return self._calls(f"{which} ORDER BY at_ms, seq LIMIT ? OFFSET ?", [*values, limit, offset])[0]

    def unpriced_models(self, scope: Scope) -> dict[str, str]:
        """The models whose usage was booked without a price, each with its latest stand-in, if any."""
        which, values = scope.condition()
        latest = f"""SELECT stand_in_model FROM calls WHERE {_LACKS_PRICE} AND {MODEL} = ? AND {which}
            ORDER BY at_ms DESC LIMIT 1"""
        table, period = rollups.source("model", scope, names=["unpriced_calls"])
        lacking = f"SELECT DISTINCT subject FROM {table} WHERE unpriced_calls > 0 ORDER BY subject"
        suspects = [row[0] for row in self._session.rows(lacking, period)]
        found = {model: self._session.value(latest, [model, *values]) for model in suspects if model}
        return {model: stand_in for model, stand_in in found.items() if stand_in is not None}

    def failed_calls(
        self, scope: Scope, limit: int, offset: int = 0, *, own: bool = False
    ) -> list[CallRecord]:
        """A page of the clients' calls that failed, or with `own` of all that did, latest first."""
        which, values = scope.condition()
        which += f" AND {_FAILED}" + ("" if own else " AND purpose = 'client'")
        rest = f"{which} ORDER BY at_ms DESC, seq DESC LIMIT ? OFFSET ?"
        return self._calls(rest, [*values, limit, offset])[0][::-1]

    def latest_miss(self, scope: Scope, cause: str) -> CallRecord | None:
        return self._latest(scope, "cache_miss_cause <> '' AND cache_miss_cause = ?", cause)

    def latest_with_tools(self, scope: Scope, tool_set: str) -> CallRecord | None:
        """The latest call that lists the unused tools of this set."""
        return self._latest(scope, "unused_tools <> '' AND tool_set = ?", tool_set)

    def latest_in_loop(self, scope: Scope) -> CallRecord | None:
        return self._latest(scope, "in_loop")

    def latest_forgetting(self, scope: Scope) -> CallRecord | None:
        return self._latest(scope, rollups.FORGETS)

    def _latest(self, scope: Scope, condition: str, *wanted: object) -> CallRecord | None:
        which, values = scope.condition()
        found = self._calls(f"{which} AND {condition} ORDER BY at_ms DESC LIMIT 1", [*values, *wanted])[0]
        return found[0] if found else None

    def unused_tool_lists(self, tool_set: str) -> list[str]:
        """The latest values of `unused_tools` for a set, from any period."""
        sql = """SELECT unused_tools FROM calls WHERE unused_tools <> '' AND tool_set = ?
            ORDER BY at_ms DESC LIMIT ?"""
        return [row[0] for row in self._session.rows(sql, [tool_set, _TOOL_LISTS])]

    def calls_without_price(self, after_seq: int, limit: int) -> tuple[list[CallRecord], int]:
        """A page of the calls that have usage but no cost, and the `after_seq` of the next page."""
        page = f"SELECT seq FROM calls WHERE {_LACKS_PRICE} AND seq > ? ORDER BY seq LIMIT ?"
        last_seq = self._session.value(
            f"SELECT coalesce(max(seq), 0) FROM ({page}) AS page", [after_seq, limit]
        )
        return self._calls(f"{_LACKS_PRICE} AND seq > ? AND seq <= ?", [after_seq, last_seq])[0], last_seq

    def calls_of_job(self, job: str) -> list[CallRecord]:
        """The rows of a job, oldest first."""
        return self._calls("job = ? AND job <> ''", [job])[0]

    def each_call(self, scope: Scope) -> Iterator[CallRecord]:
        """All calls, oldest first, with one page in memory at a time."""
        after = [0, -1]
        while True:
            which, values = scope._replace(since_ms=max(scope.since_ms, after[0])).condition()
            rest = f"{which} AND (at_ms > ? OR seq > ?) ORDER BY at_ms, seq LIMIT {_PAGE_ROWS}"
            page, last_seq = self._calls(rest, [*values, *after])
            yield from page
            if len(page) < _PAGE_ROWS:
                return
            after = [page[-1].at_ms, last_seq]

    def call(self, call_id: str) -> CallRecord | None:
        return next(iter(self._calls("id = ?", [storable(call_id)])[0]), None)

    def _calls(self, rest: str, values: Sequence[object]) -> tuple[list[CallRecord], int]:
        return calls.load(self._session, rest, values)

    def knows(self, name: str) -> bool:
        """Whether a conversation has exactly this name. It may be erased, or have no row yet."""
        name = storable(name)
        begun = (
            "SELECT 1 FROM names WHERE conversation = ? UNION ALL SELECT 1 FROM starts WHERE conversation = ?"
        )
        return conversations.exists(self._session, name) or bool(self._session.value(begun, [name, name]))

    def resolve(self, name: str) -> str:
        """The conversation meant by a name, the start of one, or `last`. Raises UserError."""
        name = storable(name)
        sql = "SELECT name FROM conversations WHERE name >= ? ORDER BY name LIMIT 4"
        found: list[str] = [row[0] for row in self._session.rows(sql, [name]) if row[0].startswith(name)]
        if name in found:
            return name
        if name.lower() == "last":
            sql = """SELECT name FROM conversations WHERE name NOT LIKE ?
                ORDER BY last_ms DESC, name DESC LIMIT 1"""
            if latest := self._session.value(sql, [ALIAS_LIKE]):
                return str(latest)
            raise UserError(
                "The ledger has no conversation yet; check --data-dir, or send a call through Pleat."
            )
        if not name or not found:
            raise UserError(
                f"No conversation starts with {name!r}; `pleat report --by conversation` lists them."
            )
        if len(found) > 1:
            names = ", ".join(map(repr, found[:3])) + (" and more" if found[3:] else "")
            raise UserError(f"Several conversations start with {name!r} ({names}); type more of the name.")
        return found[0]

    def recent(self, scope: Scope, limit: int = ALL, offset: int = 0) -> list[str]:
        """The conversations with a call in the scope, the one whose call in the period is latest first."""
        which, values = "last_ms >= ? AND first_ms < ?", list[object]([scope.since_ms, scope.until_ms])
        if scope.is_filtered or scope.conversation is not None:
            table, chosen = rollups.source("conversation", scope, names=["calls"])
            which, values = f"{which} AND name IN (SELECT subject FROM {table})", [*values, *chosen]
        latest, ends = "last_ms", []
        if scope.until_ms < FOREVER_MS:
            in_period = "SELECT max(at_ms) FROM calls WHERE conversation = name AND at_ms < ?"
            latest, ends = f"CASE WHEN last_ms < ? THEN last_ms ELSE ({in_period}) END", [scope.until_ms] * 2
        sql = f"""SELECT name
            FROM (SELECT name, {latest} AS latest_ms FROM conversations WHERE {which}) AS found
            WHERE latest_ms >= ? ORDER BY latest_ms DESC, name DESC LIMIT ? OFFSET ?"""
        return [row[0] for row in self._session.rows(sql, [*ends, *values, scope.since_ms, limit, offset])]

    def projects(self, limit: int) -> list[str]:
        """The projects that most conversations have."""
        sql = """SELECT project FROM starts WHERE project <> ''
            GROUP BY project ORDER BY count(*) DESC, project LIMIT ?"""
        return [row[0] for row in self._session.rows(sql, [limit])]

    def runs_of(self, task: str, limit: int = ALL, offset: int = 0) -> list[str]:
        """The conversations of one task, oldest first."""
        sql = """SELECT name FROM conversations WHERE task = ? AND task <> ''
            ORDER BY first_ms, name LIMIT ? OFFSET ?"""
        return [row[0] for row in self._session.rows(sql, [storable(task), limit, offset])]

    def conversation(self, name: str) -> Conversation | None:
        latest = "SELECT seq FROM calls WHERE conversation = name {} ORDER BY at_ms DESC, seq DESC LIMIT 1"
        own = "name, conversations.task, first_ms, last_ms"
        on_main = "AND purpose = 'client' AND thread IN ('', 'main')"
        described = ", ".join(f"coalesce({name}, '')" for name in Description._fields)
        rows = self._session.select(
            f"{own}, {described}, {MODEL}, tag, calls.caller, turn",
            f"""conversations LEFT JOIN starts ON starts.conversation = name, calls WHERE name = ?
            AND seq = coalesce(({latest.format(on_main)}), ({latest.format("")}))""",
            [storable(name)],
        )
        return Conversation(*rows[0]) if rows else None

    def descriptions(self, conversations: Sequence[str]) -> dict[str, Description]:
        found = dict.fromkeys(conversations, Description())
        for at in range(0, len(conversations), _PAGE_ROWS):
            some = conversations[at : at + _PAGE_ROWS]
            which = f"starts WHERE conversation IN ({marks(len(some))})"
            rows = self._session.select(f"conversation, {', '.join(Description._fields)}", which, some)
            found |= {row[0]: Description(*row[1:]) for row in rows}
        return found

    def checkpoints(self, conversation: str) -> list[CheckpointRecord]:
        """A conversation's checkpoints, oldest first.

        Their texts and layouts are empty; `Store.checkpoint` has the whole of one.
        """
        sql = "SELECT facts FROM checkpoints WHERE conversation = ? ORDER BY at_ms, generation, length"
        found = (checkpoints.outline(row[0]) for row in self._session.rows(sql, [conversation]))
        return [record for record in found if record]

    def scores(self, conversation: str) -> list[ScoreRecord]:
        sql = (
            "SELECT at_ms, call_id, score, success FROM scores WHERE conversation = ? ORDER BY at_ms, call_id"
        )
        return [
            ScoreRecord(
                at_ms=at_ms,
                conversation=conversation,
                call_id=call_id,
                score=score,
                success=None if success is None else bool(success),
            )
            for at_ms, call_id, score, success in self._session.rows(sql, [conversation])
        ]

    def has_holdout(self) -> bool:
        """Whether any conversation has a group."""
        return holdouts.is_used(self._session)

    def holdout_of(self, conversation: str) -> holdouts.Assignment:
        return holdouts.assignment(self._session, conversation) or holdouts.Assignment()

    def holdout_sample(self, scope: Scope) -> holdouts.Sample:
        return holdouts.sample(self._session, scope)

    def quotas(self) -> list[QuotaRecord]:
        """The last reading of each caller's quotas, latest first. Some may have been reset since."""
        return quotas.quotas(self._session)

    def spent_nanos(self, per: Per, subject: str, since_ms: int) -> int:
        """What one subject has taken from its budgets."""
        return int(self._session.value(*rollups.spent(per, subject, since_ms)))

    def has_event(self, kind: EventKind, since_ms: int) -> bool:
        sql = "SELECT 1 FROM events WHERE at_ms >= ? AND kind = ? LIMIT 1"
        return bool(self._session.value(sql, [since_ms, kind]))

    def events(self, scope: Scope, limit: int = ALL, offset: int = 0, kind: str = "") -> list[EventRecord]:
        """A page of events, newest first: all, or those of one kind."""
        which, values = scope.event_condition()
        if kind:
            which, values = f"{which} AND kind = ?", [*values, kind]
        names = EventRecord.__struct_fields__
        sql = f"""SELECT {", ".join(names)} FROM events WHERE {which}
            ORDER BY at_ms DESC, id DESC LIMIT ? OFFSET ?"""
        rows = [
            dict(zip(names, row, strict=True)) for row in self._session.rows(sql, [*values, limit, offset])
        ]
        return [EventRecord(**row | {"detail": jsonio.loads(row["detail"])}) for row in rows]
