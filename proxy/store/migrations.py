"""The stored format. The tables that a released step makes never change; a change is a new step at the end.

No step need change or fill a table of sums: those are built from the calls after the last step.
"""

import hashlib
import re
import secrets
import time
from collections.abc import Callable, Iterable, Iterator

import msgspec
from msgspec.structs import replace

from proxy.compaction import CheckpointDetails, CheckpointRecord, DigestItems, QuotedWords
from proxy.errors import UserError
from proxy.history.facts import Facts, StepFact, Todo, TodoState
from proxy.store import checkpoints, rollups
from proxy.store.database import Database, Lock, Session
from proxy.store.records import Record, RunRecord, alias

_WAIT_SECONDS = 10


def _columns(kind: str, names: str) -> str:
    return ", ".join(f"{name} {kind} NOT NULL" for name in names.split())


def _text(names: str) -> str:
    return _columns("TEXT", names)


def _integers(names: str) -> str:
    return _columns("INTEGER", names)


_FIRST_TABLES = f"""
CREATE TABLE secrets (name TEXT PRIMARY KEY, value BLOB NOT NULL);

CREATE TABLE calls (
    seq INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE,
    {_integers("at_ms turn status latency_ms added_us")},
    {_text("purpose conversation task caller tag upstream api request_model response_model service_tier")},
    {_text("region usage_source compaction checkpoint_id outcome error_class cost_source")},
    {_integers("uncached_tokens cache_read_tokens cache_write_tokens long_cache_write_tokens")},
    {_integers("input_audio_tokens output_tokens reasoning_tokens output_audio_tokens web_searches")},
    {_integers("tokens_original tokens_forwarded window_tokens")},
    {_integers("system_tokens tool_schema_tokens result_tokens dialogue_tokens")},
    {_integers("other_uncached_tokens other_cache_read_tokens other_cache_write_tokens other_output_tokens")},
    {_integers("uncached_nanos cache_read_nanos cache_write_nanos output_nanos")},
    {_integers("saved_nanos shadow_saved_nanos")},
    cost_nanos INTEGER, shadow BOOLEAN NOT NULL
);
CREATE INDEX calls_by_time ON calls (at_ms, seq);
CREATE INDEX calls_by_conversation ON calls (conversation, at_ms, seq);

CREATE TABLE rollups (
    per TEXT NOT NULL, span_ms INTEGER NOT NULL, start_ms INTEGER NOT NULL, subject TEXT NOT NULL,
    {_integers("cost_nanos saved_nanos shadow_saved_nanos summary_nanos")},
    {_integers("uncached_nanos cache_read_nanos cache_write_nanos output_nanos")},
    {_integers("calls summary_calls analysis_calls attempts errors refused estimated_calls unpriced_calls")},
    {_integers("uncached_tokens cache_read_tokens cache_write_tokens output_tokens reasoning_tokens")},
    {_integers("tokens_original tokens_forwarded")},
    PRIMARY KEY (per, span_ms, start_ms, subject)
) WITHOUT ROWID;
CREATE INDEX rollups_by_subject ON rollups (per, subject, span_ms, start_ms);

CREATE TABLE conversations (
    name TEXT PRIMARY KEY, task TEXT NOT NULL, {_integers("first_ms last_ms")}
) WITHOUT ROWID;
CREATE INDEX conversations_by_task ON conversations (task);
CREATE INDEX conversations_by_time ON conversations (last_ms);

CREATE TABLE checkpoints (
    id TEXT PRIMARY KEY, {_text("root key conversation")}, {_integers("length generation at_ms compacts")},
    {_columns("BLOB", "checksum facts body")}
);
CREATE INDEX checkpoints_by_root ON checkpoints (root, length, key, generation, id);
CREATE INDEX checkpoints_by_conversation ON checkpoints (conversation, at_ms, compacts);
CREATE INDEX checkpoints_by_time ON checkpoints (at_ms, compacts);

CREATE TABLE summaries (
    id TEXT PRIMARY KEY, {_text("root key conversation")}, {_integers("length generation at_ms compacts")},
    {_columns("BLOB", "checksum facts body")}
);
CREATE INDEX summaries_by_root ON summaries (root, length, key, generation, id);
CREATE INDEX summaries_by_conversation ON summaries (conversation);
CREATE INDEX summaries_by_time ON summaries (at_ms);

CREATE TABLE runs (root TEXT PRIMARY KEY, opening TEXT NOT NULL, {_integers("ordinal at_ms")}) WITHOUT ROWID;
CREATE INDEX runs_by_opening ON runs (opening, ordinal);
CREATE INDEX runs_by_time ON runs (at_ms);

CREATE TABLE jobs (id TEXT PRIMARY KEY, {_text("root key")}, {_integers("length expires_at_ms")});

CREATE TABLE holds (
    id TEXT PRIMARY KEY, {_text("conversation tag caller")}, {_integers("nanos expires_at_ms")}
) WITHOUT ROWID;

CREATE TABLE events (
    id TEXT PRIMARY KEY, at_ms INTEGER NOT NULL, {_text("kind conversation caller tag detail")}
);
CREATE INDEX events_by_time ON events (at_ms, id);
CREATE INDEX events_by_conversation ON events (conversation, at_ms, id);

CREATE TABLE scores (
    {_text("conversation call_id")}, at_ms INTEGER NOT NULL, score REAL, success BOOLEAN,
    PRIMARY KEY (conversation, call_id)
)
"""


def first_tables(session: Session) -> None:
    for statement in _FIRST_TABLES.split(";"):
        session.define(statement)
    session.run("INSERT INTO secrets VALUES ('caller', ?)", [secrets.token_bytes(32)])


def checkpoint_details(session: Session) -> None:
    for column in ("details", "details_checksum"):
        session.define(f"ALTER TABLE checkpoints ADD COLUMN {column} BLOB")


def costs_of_every_kind(session: Session) -> None:
    """Add stand-in and partial costs, more kinds of usage, jobs, and the spend that outlives its rows."""
    counts = "input_image_tokens output_image_tokens audio_seconds file_searches stand_in_nanos"
    for table, names, kind, default in (
        ("calls", counts, "INTEGER", "0"),
        ("calls", "requests", "INTEGER", "1"),
        ("calls", "cost_omits stand_in_model job", "TEXT", "''"),
        ("rollups", "stand_in_nanos extras", "INTEGER", "0"),
    ):
        for name in names.split():
            session.define(f"ALTER TABLE {table} ADD COLUMN {name} {kind} NOT NULL DEFAULT {default}")
    session.define("CREATE INDEX calls_by_job ON calls (job) WHERE job <> ''")
    session.define(
        """CREATE INDEX calls_without_price
        ON calls ((coalesce(nullif(request_model, ''), response_model)), at_ms)
        WHERE usage_source <> 'none' AND cost_nanos IS NULL"""
    )
    session.define(
        f"""CREATE TABLE carried_spend ({_text("per subject")}, {_integers("month_ms last_ms nanos")},
        PRIMARY KEY (per, subject, month_ms))"""
    )


def subscriptions(session: Session) -> None:
    """Say which calls a plan covered."""
    session.define("ALTER TABLE calls ADD COLUMN subscription TEXT NOT NULL DEFAULT ''")
    session.define("ALTER TABLE rollups ADD COLUMN subscription_calls INTEGER NOT NULL DEFAULT 0")


def refused_checkpoints(session: Session) -> None:
    session.define(
        f"""CREATE TABLE refusals (
            id TEXT PRIMARY KEY, {_text("root key conversation")}, {_integers("length at_ms")}
        )"""
    )
    session.define("CREATE INDEX refusals_by_root ON refusals (root, length)")


def signs_of_forgetting(session: Session) -> None:
    for table in ("calls", "rollups"):
        for name in ("files_reread", "edits_failed", "unfoldings"):
            session.define(f"ALTER TABLE {table} ADD COLUMN {name} INTEGER NOT NULL DEFAULT 0")


def conversation_starts(session: Session) -> None:
    """Add what ties calls to their conversations, and what describes those."""
    for table, name in (("calls", "thread"), ("calls", "exchange"), ("runs", "conversation")):
        session.define(f"ALTER TABLE {table} ADD COLUMN {name} TEXT NOT NULL DEFAULT ''")
    for statement in (
        "CREATE INDEX calls_by_exchange ON calls (exchange, at_ms) WHERE exchange <> ''",
        "DROP INDEX runs_by_opening",
        "CREATE INDEX runs_by_conversation ON runs (conversation)",
        f"""CREATE TABLE starts (
            conversation TEXT PRIMARY KEY, at_ms INTEGER NOT NULL, continued BOOLEAN NOT NULL,
            {_text("caller question prompt agent project title folded_title")}
        )""",
        "CREATE INDEX starts_by_time ON starts (at_ms)",
        "CREATE INDEX starts_by_question ON starts (question, at_ms) WHERE question <> '' AND NOT continued",
        "CREATE INDEX starts_by_agent ON starts (agent, caller, at_ms) WHERE agent <> ''",
        "CREATE INDEX starts_by_project ON starts (project) WHERE project <> ''",
        f"""CREATE TABLE names (
            {_text("name caller conversation")}, at_ms INTEGER NOT NULL, PRIMARY KEY (name, caller)
        ) WITHOUT ROWID""",
        "CREATE INDEX names_by_conversation ON names (conversation, at_ms)",
    ):
        session.define(statement)


def stops_and_quotas(session: Session) -> None:
    session.define(
        f"CREATE TABLE stops ({_text('per subject')}, {_integers('at_ms')}, PRIMARY KEY (per, subject))"
    )
    session.define(
        f"""CREATE TABLE quotas (
            {_text("caller plan")}, {_integers("window_minutes used_ppm at_ms")}, resets_at_ms INTEGER,
            PRIMARY KEY (caller, plan, window_minutes)
        )"""
    )


def avoidable_costs(session: Session) -> None:
    """Add why a call missed the cache or failed, what its tools cost, and whether it was in a loop."""
    costs = "cache_miss_nanos tool_schema_nanos"
    for table, names, kind, default in (
        ("calls", "error_message cache_miss cache_miss_cause tool_set unused_tools", "TEXT", "''"),
        ("calls", f"cache_miss_tokens {costs}", "INTEGER", "0"),
        ("calls", "in_loop", "BOOLEAN", "false"),
        ("rollups", f"{costs} loop_calls loop_nanos forgetting_calls forgetting_nanos", "INTEGER", "0"),
    ):
        for name in names.split():
            session.define(f"ALTER TABLE {table} ADD COLUMN {name} {kind} NOT NULL DEFAULT {default}")
    for index in (
        "calls_failed ON calls (at_ms, seq) WHERE outcome IN ('error', 'incomplete')",
        "calls_by_miss ON calls (cache_miss_cause, at_ms) WHERE cache_miss_cause <> ''",
        "calls_by_tool_set ON calls (tool_set, at_ms) WHERE unused_tools <> ''",
        "calls_in_loop ON calls (at_ms) WHERE in_loop",
        "calls_forgetting ON calls (at_ms) WHERE files_reread + edits_failed > 0",
    ):
        session.define(f"CREATE INDEX {index}")


def sums_for_filters(session: Session) -> None:
    """This step added `slices`, which `rollups.rebuild` makes."""


def holdout_groups(session: Session) -> None:
    """Add each call's group in the hold-out, and the sums by which the groups are compared."""

    def defaulted(kind: str, default: str, names: str) -> list[str]:
        return [f"{name} {kind} NOT NULL DEFAULT {default}" for name in names.split()]

    for column in (
        *defaulted("TEXT", "''", "holdout_group"),
        *defaulted("BOOLEAN", "false", "holdout_due"),
        *defaulted("INTEGER", "0", "holdout_ppm tool_calls tool_errors"),
    ):
        session.define(f"ALTER TABLE calls ADD COLUMN {column}")
    numbers = """holdout_ppm at_ms cost_nanos avoided_nanos calls failed_calls unpriced_calls estimated_calls
        subscription_calls tool_calls tool_errors dearest_nanos last_answered_ms last_failed_ms"""
    columns = (
        *defaulted("TEXT", "''", "holdout_group request_model response_model tag caller"),
        *defaulted("BOOLEAN", "false", "due cut"),
        *defaulted("INTEGER", "0", numbers),
    )
    for statement in (
        f"CREATE TABLE holdouts (conversation TEXT PRIMARY KEY, {', '.join(columns)})",
        "CREATE INDEX holdouts_due ON holdouts (at_ms) WHERE due",
        "CREATE INDEX holdouts_not_due ON holdouts (at_ms) WHERE NOT due",
        f"""CREATE TABLE holdout_sizes (
            {_text("conversation model")}, {_integers("size_class calls tokens_original cost_nanos")},
            PRIMARY KEY (conversation, model, size_class)
        ) WITHOUT ROWID""",
    ):
        session.define(statement)


def objects_and_erasures(session: Session) -> None:
    """Add objects, erasures and end users, index the hold-out, and fill in what format 1 lacked."""
    for table, columns in (
        ("calls", "end_user project trace_id provider_request_id"),
        ("events", "end_user"),
        ("holds", "end_user"),
        ("starts", "audience system end_user tag"),
    ):
        for column in columns.split():
            session.define(f"ALTER TABLE {table} ADD COLUMN {column} TEXT NOT NULL DEFAULT ''")
    for statement in (
        "ALTER TABLE calls ADD COLUMN compactions INTEGER NOT NULL DEFAULT 0",
        "DROP INDEX calls_failed",
        "CREATE INDEX calls_failed ON calls (at_ms, seq) WHERE outcome IN ('error', 'incomplete', 'refused')",
        "CREATE INDEX calls_by_end_user ON calls (end_user, at_ms, seq) WHERE end_user <> ''",
        """CREATE INDEX calls_with_text ON calls (at_ms)
            WHERE error_message <> '' OR cache_miss <> cache_miss_cause""",
        f"""CREATE TABLE objects (
            {_text("key caller conversation lead end_user")}, {_integers("at_ms tokens")},
            PRIMARY KEY (key, caller)
        ) WITHOUT ROWID""",
        "CREATE INDEX objects_by_conversation ON objects (conversation)",
        "ALTER TABLE calls ADD COLUMN erased BOOLEAN NOT NULL DEFAULT false",
        "CREATE INDEX calls_not_erased ON calls (at_ms, seq) WHERE NOT erased",
        f"""CREATE TABLE erasures (
            {_text("per subject")}, before_ms INTEGER NOT NULL, spend BOOLEAN NOT NULL,
            PRIMARY KEY (subject, per, spend)
        ) WITHOUT ROWID""",
        "CREATE INDEX erasures_by_time ON erasures (before_ms)",
        "CREATE INDEX calls_in_holdout ON calls (conversation, holdout_due, seq) WHERE holdout_group <> ''",
        "ALTER TABLE conversations ADD COLUMN has_lost_calls BOOLEAN NOT NULL DEFAULT false",
        """UPDATE conversations SET has_lost_calls = true
            WHERE name IN (SELECT conversation FROM holdouts WHERE cut)""",
        "DROP TABLE holdouts",
        "DROP TABLE holdout_sizes",
    ):
        session.define(statement)
    # `carried_spend` gets no more rows, and loses its conversations' names.
    for (name,) in session.rows("SELECT DISTINCT subject FROM carried_spend WHERE per = 'conversation'"):
        session.run(
            "UPDATE carried_spend SET subject = ? WHERE per = 'conversation' AND subject = ?",
            [alias(name), name],
        )
    for root, *run in session.rows("SELECT root, opening, ordinal FROM runs WHERE conversation = ''"):
        if not _may_open_with_examples(session, name := _conversation_of(*run)):
            session.run("UPDATE runs SET conversation = ? WHERE root = ?", [name, root])
    for (checkpoint_id,) in session.rows("SELECT id FROM checkpoints WHERE details IS NULL"):
        _fill_in_details(session, checkpoint_id)
    for (facts,) in session.rows("SELECT facts FROM checkpoints WHERE compacts = 1"):
        if made := checkpoints.outline(facts):
            session.run("UPDATE calls SET compactions = compactions + 1 WHERE id = ?", [made.call_id])


def _may_open_with_examples(session: Session, conversation: str) -> bool:
    """Whether a conversation's first call had several replies and no tool results.

    Its root may then be examples that later jobs have too, and must not draw them into it.
    """
    first = "SELECT turn, result_tokens FROM calls WHERE conversation = ? ORDER BY seq LIMIT 1"
    return any(turn > 2 and not result_tokens for turn, result_tokens in session.rows(first, [conversation]))


def _fill_in_details(session: Session, checkpoint_id: str) -> None:
    columns = "id, root, key, conversation, length, generation, at_ms, compacts, facts, body, checksum"
    *content, checksum = session.rows(f"SELECT {columns} FROM checkpoints WHERE id = ?", [checkpoint_id])[0]
    if checksum != checkpoints.checksum(content):
        return  # It stays damaged, and is dropped when it is next loaded.
    body = msgspec.msgpack.decode(content[-1])
    text, digest = (body[name].decode(errors="surrogatepass") for name in ("text", "digest"))
    details = checkpoints.encode_details(checkpoint_id, read_details(text, digest))
    session.run(
        "UPDATE checkpoints SET details = ?, details_checksum = ? WHERE id = ?", [*details, checkpoint_id]
    )


MIGRATIONS: list[Callable[[Session], None]] = [
    first_tables,
    checkpoint_details,
    costs_of_every_kind,
    subscriptions,
    refused_checkpoints,
    signs_of_forgetting,
    conversation_starts,
    stops_and_quotas,
    avoidable_costs,
    sums_for_filters,
    holdout_groups,
    objects_and_erasures,
]


def stored_version(database: Database) -> int:
    """The format's version in this database.

    0 where Pleat has stored nothing yet. Raises UserError for a format that is newer than ours.
    """
    with database.reading() as session:
        return _version(session, database.location)


def migrate(database: Database) -> None:
    """Apply what is missing, all or nothing. Of processes that start together, one does the work."""
    with database.writing(Lock.SCHEMA, _WAIT_SECONDS) as session:
        done = _version(session, database.location)
        session.define(
            "CREATE TABLE IF NOT EXISTS pleat_migrations"
            " (version INTEGER PRIMARY KEY, name TEXT NOT NULL, applied_ms INTEGER NOT NULL)"
        )
        for version, migration in enumerate(MIGRATIONS[done:], done + 1):
            migration(session)
            applied = [version, migration.__name__, time.time_ns() // 10**6]
            session.run("INSERT INTO pleat_migrations VALUES (?, ?, ?)", applied)
        if done < len(MIGRATIONS):
            rollups.rebuild(session)


def _version(session: Session, location: str) -> int:
    if not session.has_table("pleat_migrations"):
        return 0
    version: int = session.value("SELECT coalesce(max(version), 0) FROM pleat_migrations")
    if version > len(MIGRATIONS):
        raise UserError(
            f"{location} was written by a newer version of Pleat (format {version}; this one reads up to "
            f"{len(MIGRATIONS)}); upgrade Pleat, or use another data folder or database."
        )
    return version


# Format 1 stored only a checkpoint's prose. This is its wording, whatever newer checkpoints say.
_INTRODUCTION = "[Pleat: the conversation began as above."
_FENCED = re.compile(r"<(record-[0-9a-f]{8})>.*?</\1>", re.DOTALL)
_EARLIER = re.compile(r"\[The user's earlier messages, in order(?: \((\d{1,9}) more are left out\))?\..*\]")
_SPEAKER = re.compile(
    r"^\[(?:user, turn \d+|The user pinned these words\.|The user wrote:"
    r"|The user's latest message so far, from turn \d+\.)\]$",
    re.MULTILINE,
)

_STEPS = "## Steps"
_FILES_READ = "## Files read"
_FILES_CHANGED = "## Files changed"
_TODOS = "## To-do list"
_ERRORS = "## Unresolved errors"
_LAST_SUCCESS = "## Last step that succeeded"
_NAMES = "## Exact names, by where they appeared"
_EXCERPTS = "## Excerpts, as last seen; […] marks a gap"
_HEADINGS = (_STEPS, _FILES_READ, _FILES_CHANGED, _TODOS, _ERRORS, _LAST_SUCCESS, _NAMES, _EXCERPTS)
_STEP = re.compile(r"- turn (\d{1,9})(?: \(\d{1,9} times\))?: (\S+) ?(.*)")
_TODO = re.compile(r"- \[([ >x])\] (.+)")
_FAILED = "FAILED: "


def completed_format1(records: Iterable[Record]) -> Iterator[Record]:
    """The checkpoints and runs among these records, with what they lack."""
    for record in records:
        if isinstance(record, CheckpointRecord):
            yield replace(record, details=read_details(record.text, record.digest))
        elif isinstance(record, RunRecord):
            yield replace(record, conversation=_conversation_of(record.opening, record.ordinal))


def _conversation_of(opening: str, ordinal: int) -> str:
    """The name that format 1 gave to a run's conversation."""
    return (hashlib.sha256(f"{opening}/{ordinal}".encode()).hexdigest() if ordinal else opening)[:16]


def read_details(text: str, digest: str) -> CheckpointDetails:
    """The details of the checkpoint with this text and digest. What is not recognised is passed over."""
    return CheckpointDetails(_words(text), _digest_items(digest))


def _words(text: str) -> QuotedWords:
    task, introduced, rest = text.partition(_INTRODUCTION)
    if not introduced:
        return QuotedWords()
    # The user's words stand outside the fences, each after a label.
    unfenced = _FENCED.split(rest.partition("]")[2])[::2]
    later = [part.strip() for stretch in unfenced for part in _SPEAKER.split(stretch)[1:]]
    earlier = _EARLIER.match(unfenced[0].lstrip())
    return QuotedWords(task.strip(), list(filter(None, later)), int(earlier[1] or 0) if earlier else 0)


def _digest_items(digest: str) -> DigestItems:
    sections = _sections(digest)
    facts = Facts(
        steps=_steps(sections[_STEPS]),
        files_read=_bullets(sections[_FILES_READ]),
        files_changed=_bullets(sections[_FILES_CHANGED]),
        todos=[Todo(m[2], TodoState(m[1])) for line in sections[_TODOS] if (m := _TODO.fullmatch(line))],
        errors=_steps(sections[_ERRORS]),
        last_success=next(iter(_steps(sections[_LAST_SUCCESS])), None),
    )
    return DigestItems(facts)


def _sections(digest: str) -> dict[str, list[str]]:
    """The lines under each heading."""
    sections: dict[str, list[str]] = {heading: [] for heading in _HEADINGS}
    heading = ""
    for line in digest.split("\n"):
        # Excerpts come last and may quote anything, a heading too.
        if line in sections and heading != _EXCERPTS:
            heading = line
        elif heading:
            sections[heading].append(line)
    return sections


def _bullets(lines: list[str]) -> list[str]:
    return [line[2:] for line in lines if line.startswith("- ")]


def _steps(lines: list[str]) -> list[StepFact]:
    steps = []
    for line in lines:
        call, _, outcome = line.partition(" → ")
        if found := _STEP.fullmatch(call):
            failed = outcome.startswith(_FAILED)
            steps.append(StepFact(int(found[1]), found[2], found[3], outcome.removeprefix(_FAILED), failed))
    return steps
