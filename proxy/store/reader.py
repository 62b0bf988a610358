"""Questions to the ledger. All the answers of one reader come from one moment."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from math import gcd
from typing import Any, NamedTuple

from msgspec import Struct, field

from proxy.compaction import CheckpointRecord
from proxy.errors import UserError
from proxy.settings.values import EventKind
from proxy.store import checkpoints, holdouts, rollups, tables
from proxy.store.database import Session, Values, among, storable
from proxy.store.holdouts import Sample
from proxy.store.records import (
    ALIAS_LIKE,
    CallRecord,
    EventRecord,
    HoldoutGroup,
    QuotaRecord,
    ScoreRecord,
    alias,
)
from proxy.store.rollups import NAMES, Grouping, Sums, summed
from proxy.store.scope import DAY_MS, FOREVER_MS, MODEL, QUARTER_MS, Scope

ALL = 2**62
_PAGE_ROWS = 1000
_LACKS_PRICE = "usage_source <> 'none' AND cost_nanos IS NULL"  # as in the index calls_without_price
_FAILED = "outcome IN ('error', 'incomplete', 'refused')"  # as in the index calls_failed
_TOOL_LISTS = 200
_EVERYTHING = Scope()


class Assignment(NamedTuple):
    """A conversation's group, and the share in millionths that was held out when it began."""

    group: HoldoutGroup = ""
    share_ppm: int = 0


class Description(Struct, frozen=True):
    """What a person knows a conversation by. Each is empty where it is unknown."""

    title: str = ""
    agent: str = ""
    project: str = ""


class Conversation(Struct, frozen=True):
    """A conversation's labels and times."""

    name: str = field(name="conversation")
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
    end_user: str
    turn: int


class Reader:
    """The ledger's queries, over one snapshot of the database."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def totals(self, scope: Scope) -> Sums:
        table, values = rollups.source(scope, ["total"])
        return Sums(*self._session.rows(f"SELECT {summed()} FROM {table}", values)[0])

    def sums(
        self, per: Grouping, scope: Scope, subjects: Sequence[str] | None = None, names: Sequence[str] = NAMES
    ) -> dict[Any, Sums]:
        """The sums of each subject that has a call: of all, or at least of those given.

        Only the measures in `names` are filled in.
        """
        wanted = subjects if subjects is not None and len(subjects) <= _PAGE_ROWS else None
        table, values = rollups.source(scope, [per], names, subjects=wanted)
        groups = f"(SELECT {per}, {summed(names)} FROM {table} GROUP BY 1) AS groups"
        rows = self._session.select(f"{per}, {', '.join(names)}", groups, values)
        return {row[0]: _sums(names, row[1:]) for row in sorted(rows, key=lambda row: row[0])}

    def series(
        self, by: Sequence[Grouping], scope: Scope, edges: Sequence[int], names: Sequence[str] = NAMES
    ) -> dict[tuple[Any, ...], Sums]:
        """The sums between each edge and the next, by subjects and then step number, where there are any."""
        found: dict[tuple[Any, ...], Sums] = {}
        keys, width = ", ".join(by), len(by)
        # One query serves a stretch of equal steps. A change of the clocks starts another.
        for step_ms, stretch in groupby(range(len(edges) - 1), lambda at: edges[at + 1] - edges[at]):
            steps = list(stretch)
            start_ms, end_ms = edges[steps[0]], edges[steps[-1] + 1]
            part = scope._replace(
                since_ms=max(start_ms, scope.since_ms), until_ms=min(end_ms, scope.until_ms)
            )
            spans_ms = [span_ms for span_ms in (DAY_MS, QUARTER_MS) if gcd(start_ms, step_ms) % span_ms == 0]
            table, values = rollups.source(part, by, names, spans_ms=spans_ms)
            groups = f"""(SELECT {keys}, (start_ms - ?) / ? AS step, {summed(names)}
                FROM {table} GROUP BY {keys}, step) AS steps"""
            rows = self._session.select(
                f"{keys}, step, {', '.join(names)}", groups, [start_ms, step_ms, *values]
            )
            found |= {(*row[:width], steps[row[width]]): _sums(names, row[width + 1 :]) for row in rows}
        return found

    def costliest(
        self, per: Grouping, scope: Scope, limit: int = ALL, offset: int = 0
    ) -> list[tuple[str, int]]:
        """Subjects and their cost, highest first."""
        table, values = rollups.source(scope, [per], ["cost_nanos"])
        return self._highest(per, "cost_nanos", table, values, limit, offset)

    def spenders(
        self, per: Grouping, since_ms: int, limit: int = ALL, *, calling_in: Scope | None = None
    ) -> list[tuple[str, int]]:
        """Subjects and what they have taken from their budgets, highest first: all, or those with a call."""
        table, values = rollups.spending(per, since_ms)
        if calling_in is not None:
            callers, chosen = rollups.source(calling_in, [per], ["calls"])
            table, values = f"{table} WHERE subject IN (SELECT {per} FROM {callers})", values + chosen
        found = self._highest("subject", "nanos", table, values, limit)
        # SQL cannot tell which alias is whose.
        return sorted(self.spent_by(per, since_ms, [name for name, _ in found]).items(), key=_by_amount)

    def spent_by(self, per: Grouping, since_ms: int, subjects: Sequence[str]) -> dict[str, int]:
        """What each of these has taken from its budgets. One without a call since then is left out."""
        found = dict(self._highest("subject", "nanos", *rollups.spending(per, since_ms, subjects)))
        parts = {name: [found[part] for part in {name, alias(name)} if part in found] for name in subjects}
        return {name: sum(nanos) for name, nanos in parts.items() if nanos}

    def _highest(
        self, subject: str, amount: str, table: str, values: Values, limit: int = ALL, offset: int = 0
    ) -> list[tuple[str, int]]:
        top = f"""(SELECT {subject}, sum({amount}) AS amount FROM {table} GROUP BY 1
            ORDER BY 2 DESC, 1 LIMIT ? OFFSET ?) AS top"""
        rows = self._session.select(f"{subject}, amount", top, [*values, limit, offset])
        return sorted(((row[0], row[1]) for row in rows), key=_by_amount)

    def extent(self, scope: Scope) -> tuple[int, int] | None:
        """The times of the first and the last call."""
        if (
            scope.is_filtered and scope.conversation is None
        ):  # without the slices, a filter that few pass reads all
            table, values = rollups.source(scope, ["total"], ["calls"])
            first_ms, last_ms = self._session.rows(
                f"SELECT min(start_ms), max(start_ms) FROM {table}", values
            )[0]
            if first_ms is None:
                return None
            scope = scope._replace(since_ms=first_ms, until_ms=min(scope.until_ms, last_ms + QUARTER_MS))
        which, values = scope.of_calls()
        ends = ", ".join(f"(SELECT {end}(at_ms) FROM calls WHERE {which})" for end in ("min", "max"))
        first_ms, last_ms = self._session.rows(f"SELECT {ends}", values * 2)[0]
        return None if first_ms is None else (first_ms, last_ms)

    def calls(self, scope: Scope, limit: int = ALL, offset: int = 0) -> list[CallRecord]:
        """A page of calls, oldest first."""
        which, values = scope.of_calls()
        return self._calls(f"{which} ORDER BY at_ms, seq LIMIT ? OFFSET ?", [*values, limit, offset])[0]

    def unpriced_models(self, scope: Scope) -> dict[str, str]:
        """The models whose usage was booked without a price, each with its latest stand-in, if any."""
        which, values = scope.of_calls()
        latest = f"""SELECT stand_in_model FROM calls WHERE {_LACKS_PRICE} AND {MODEL} = ? AND {which}
            ORDER BY at_ms DESC LIMIT 1"""
        sums = self.sums("model", scope, names=["unpriced_calls"])
        suspects = [model for model in sums if sums[model].unpriced_calls]
        found = {model: self._session.value(latest, [model, *values]) for model in suspects if model}
        return {model: stand_in for model, stand_in in found.items() if stand_in is not None}

    def failed_calls(
        self, scope: Scope, limit: int, offset: int = 0, *, own: bool = False, refused: bool = False
    ) -> list[CallRecord]:
        """A page of the clients' calls that failed, or with `own` of all that did, latest first."""
        which, values = scope.of_calls()
        which += f" AND {_FAILED}" + ("" if own else " AND purpose = 'client'")
        which += "" if refused else " AND outcome <> 'refused'"
        rest = f"{which} ORDER BY at_ms DESC, seq DESC LIMIT ? OFFSET ?"
        return self._calls(rest, [*values, limit, offset])[0][::-1]

    def latest_refusal(self, scope: Scope) -> CallRecord | None:
        return self._latest(scope, f"{_FAILED} AND outcome = 'refused'")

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
        which, values = scope.of_calls()
        found = self._calls(
            f"{which} AND {condition} ORDER BY at_ms DESC, seq DESC LIMIT 1", [*values, *wanted]
        )[0]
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
            which, values = scope._replace(since_ms=max(scope.since_ms, after[0])).of_calls()
            rest = f"{which} AND (at_ms > ? OR seq > ?) ORDER BY at_ms, seq LIMIT {_PAGE_ROWS}"
            page, last_seq = self._calls(rest, [*values, *after])
            yield from page
            if len(page) < _PAGE_ROWS:
                return
            after = [page[-1].at_ms, last_seq]

    def call(self, call_id: str) -> CallRecord | None:
        return next(iter(self._calls("id = ?", [storable(call_id)])[0]), None)

    def _calls(self, rest: str, values: Sequence[object]) -> tuple[list[CallRecord], int]:
        return tables.load_calls(self._session, rest, values)

    def knows(self, name: str) -> bool:
        """Whether a conversation has exactly this name. It may be erased, or have no row yet."""
        name = storable(name)
        sql = """SELECT 1 FROM names WHERE conversation = ?
            UNION ALL SELECT 1 FROM starts WHERE conversation = ?
            UNION ALL SELECT 1 FROM conversations WHERE name IN (?, ?)"""
        return bool(self._session.value(sql, [name, name, name, alias(name)]))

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
        if scope.is_filtered:
            table, chosen = rollups.source(scope, ["conversation"], ["calls"])
            which, values = f"{which} AND name IN (SELECT conversation FROM {table})", [*values, *chosen]
        latest, ends = "last_ms", []
        if scope.until_ms < FOREVER_MS:
            in_period = "SELECT max(at_ms) FROM calls WHERE conversation = name AND at_ms < ?"
            latest, ends = f"CASE WHEN last_ms < ? THEN last_ms ELSE ({in_period}) END", [scope.until_ms] * 2
        sql = f"""SELECT name
            FROM (SELECT name, {latest} AS latest_ms FROM conversations WHERE {which}) AS found
            WHERE latest_ms >= ? ORDER BY latest_ms DESC, name DESC LIMIT ? OFFSET ?"""
        return [row[0] for row in self._session.rows(sql, [*ends, *values, scope.since_ms, limit, offset])]

    def runs_of(self, task: str, limit: int = ALL, offset: int = 0) -> list[str]:
        """The conversations of one task, oldest first."""
        sql = """SELECT name FROM conversations WHERE task = ? AND task <> ''
            ORDER BY first_ms, name LIMIT ? OFFSET ?"""
        return [row[0] for row in self._session.rows(sql, [storable(task), limit, offset])]

    def conversation(self, name: str, scope: Scope = _EVERYTHING) -> Conversation | None:
        """A conversation, as its calls in the scope show it. None if it has none."""
        name, within = storable(name), scope.within(storable(name))
        on_main = "purpose = 'client' AND thread IN ('', 'main')"
        call, times = self._latest(within, on_main) or self._latest(within, "true"), self.extent(within)
        task = self._session.value("SELECT task FROM conversations WHERE name = ?", [name])
        if not (call and times) or task is None:
            return None
        about, model = self.descriptions([name])[name], call.request_model or call.response_model
        labels = (call.project, model, call.tag, call.caller, call.end_user, call.turn)
        return Conversation(name, task, times[0], times[1], about.title, about.agent, *labels)

    def descriptions(self, conversations: Sequence[str]) -> dict[str, Description]:
        which, values = among("conversation", conversations)
        columns = ", ".join(("conversation", *Description.__struct_fields__))
        rows = self._session.select(columns, f"starts WHERE {which}", values)
        return dict.fromkeys(conversations, Description()) | {row[0]: Description(*row[1:]) for row in rows}

    def checkpoints(self, conversation: str) -> list[CheckpointRecord]:
        """The checkpoints that a conversation has made or used, oldest first.

        Their texts and layouts are empty; `Store.checkpoint` has the whole of one.
        """
        sql = """SELECT facts FROM checkpoints WHERE id IN (
            SELECT id FROM checkpoints WHERE conversation = ?
            UNION SELECT checkpoint_id FROM calls WHERE conversation = ?
        ) ORDER BY at_ms, generation, length"""
        found = (checkpoints.outline(row[0]) for row in self._session.rows(sql, [conversation] * 2))
        return [record for record in found if record]

    def scores(self, conversation: str) -> list[ScoreRecord]:
        return tables.SCORES.load(self._session, "conversation = ? ORDER BY at_ms, call_id", [conversation])

    def has_holdout(self) -> bool:
        """Whether any conversation has a group."""
        sql = "SELECT min(conversation) FROM calls WHERE holdout_group <> ''"
        return self._session.value(sql) is not None

    def holdout_of(self, conversation: str) -> Assignment | None:
        """A conversation's group, which is that of its first call.

        None until it has a call with a history.
        """
        rows = self._session.rows(
            f"""SELECT holdout_group, holdout_ppm FROM calls WHERE seq = ({holdouts.FIRST_CALL.format("?")})
            UNION ALL SELECT '', 0 WHERE EXISTS (SELECT 1 FROM calls WHERE conversation = ? AND turn > 0)""",
            [conversation] * 2,
        )
        return max((Assignment(*row) for row in rows), default=None)

    def holdout_sample(self, scope: Scope) -> Sample:
        return holdouts.sample(self._session, scope) if self.has_holdout() else Sample([])

    def quotas(self) -> list[QuotaRecord]:
        """The last reading of each caller's quotas, latest first. Some may have been reset since."""
        return tables.QUOTAS.load(self._session, "true ORDER BY at_ms DESC, caller, plan, window_minutes")

    def has_event(self, kind: EventKind, since_ms: int) -> bool:
        sql = "SELECT 1 FROM events WHERE at_ms >= ? AND kind = ? LIMIT 1"
        return bool(self._session.value(sql, [since_ms, kind]))

    def events(self, scope: Scope, limit: int = ALL, offset: int = 0, kind: str = "") -> list[EventRecord]:
        """A page of events, newest first: all, or those of one kind."""
        which, values = scope.of_table("events", "tag", "caller", "end_user")
        if kind:
            which, values = f"{which} AND kind = ?", [*values, kind]
        rest = f"{which} ORDER BY at_ms DESC, id DESC LIMIT ? OFFSET ?"
        return tables.EVENTS.load(self._session, rest, [*values, limit, offset])


def _sums(names: Sequence[str], amounts: Sequence[int]) -> Sums:
    return Sums(*amounts) if names is NAMES else Sums(**dict(zip(names, amounts, strict=True)))


def _by_amount(row: tuple[str, int]) -> tuple[int, str]:
    return -row[1], row[0]
