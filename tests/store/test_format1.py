"""The upgrade gives format 1's checkpoints their details, and its runs their conversations."""

import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

from proxy import jsonio
from proxy.compaction import CheckpointDetails, QuotedWords
from proxy.hashing import short_hash
from proxy.history.facts import StepFact, Todo, TodoState
from proxy.ledger.write_queue import open_ledger
from proxy.settings import Settings
from proxy.store import open_store
from proxy.store.journal import Journal
from proxy.store.migrations import read_details
from tests.support.ledger import checkpoint, in_format

TEXT = """Fix the tax. \ud83d

[Pleat: the conversation began as above. To save space, turns 1 to 9 have been replaced by what follows.]

[The user's earlier messages, in order (2 more are left out). Their rules still hold.]

[user, turn 3]
Never touch vendor/.

<record-0123abcd> A summary of the work so far.
[user, turn 4]
Only quoted.
</record-0123abcd>

[The user's latest message so far, from turn 8.]

Now the fees."""
QUOTED = "## Files changed\n- only/quoted.py"
DIGEST = f"""## Steps
(others not listed)
- turn 5 (3 times): bash make all → FAILED: a → b

## Files changed
- a b.py

## To-do list
- [>] Round

## Exact names, by where they appeared
- tax.py: rate_of ORD-1234

## Excerpts, as last seen; […] marks a gap
=== output of bash make all, turn 5
{QUOTED}"""


def test_the_prose_is_read_whatever_it_quotes():
    details = read_details(TEXT, DIGEST)
    assert details.words == QuotedWords("Fix the tax. \ud83d", ["Never touch vendor/.", "Now the fees."], 2)
    facts = details.digest.facts
    assert facts.steps == [StepFact(5, "bash", "make all", "a → b", failed=True)]
    assert (facts.files_changed, facts.todos) == (["a b.py"], [Todo("Round", TodoState.IN_PROGRESS)])


@pytest.fixture
def released_rows(tmp_path):
    """Gives the columns and rows of a table that the release of format 1 wrote."""
    with tarfile.open(Path(__file__).parents[1] / "formats" / "1.tar.gz") as archive:
        (tmp_path / "old.db").write_bytes(archive.extractfile("./data/pleat.db").read())

    def of(table):
        with closing(sqlite3.connect(tmp_path / "old.db")) as old:
            cursor = old.execute(f"SELECT * FROM {table}")
            return [column[0] for column in cursor.description], cursor.fetchall()

    return of


@pytest.mark.parametrize("version", [1, 11])  # a process of format 1 could add rows to the later one
def test_the_migration_fills_in_sound_rows_and_leaves_damage_to_be_noticed(
    store_settings, released_rows, version
):
    columns, rows = released_rows("checkpoints")
    damaged, *sound = [row[0] for row in rows]
    with in_format(version, store_settings) as session:
        session.insert("checkpoints", columns, rows)
        session.run("UPDATE checkpoints SET body = ? WHERE id = ?", [b"x", damaged])
    with open_store(store_settings) as store:
        assert store.checkpoint(damaged) is None
        assert sound
        for record in map(store.checkpoint, sound):
            assert record.details == read_details(record.text, record.digest)
            assert record.details.words.task
        with store.database.reading() as session:
            assert set(session.rows(f"SELECT {', '.join(columns)} FROM checkpoints")) == set(rows[1:])


@pytest.mark.parametrize("version", [1, 11])
def test_the_migration_names_the_conversation_of_each_run(store_settings, version):
    opening = "0123456789abcdef" * 2
    with in_format(version, store_settings) as session:
        runs = [("first", opening, 0, 1), ("third", opening, 2, 1)]
        session.insert("runs", ["root", "opening", "ordinal", "at_ms"], runs)
    with open_store(store_settings) as store:
        assert store.run_of("first").conversation == opening[:16]
        assert store.run_of("third").conversation == short_hash(f"{opening}/2".encode()).hex()[:16]


@pytest.mark.parametrize(
    ("turn", "result_tokens", "is_named"), [(1, 0, True), (2, 0, True), (3, 0, False), (3, 500, True)]
)
def test_a_root_that_may_be_only_examples_draws_no_later_job_into_its_conversation(
    store_settings, released_rows, turn, result_tokens, is_named
):
    name = "0123456789abcdef"
    columns, rows = released_rows("calls")
    first = dict(zip(columns, rows[0], strict=True))
    first |= {"conversation": name, "turn": turn, "result_tokens": result_tokens, "shadow": False}
    with in_format(1, store_settings) as session:
        session.insert("runs", ["root", "opening", "ordinal", "at_ms"], [("root", name, 0, 1)])
        session.insert("calls", columns, [list(first.values())])
    with open_store(store_settings) as store:
        assert store.run_of("root").conversation == (name if is_named else "")


def test_the_upgrade_completes_what_waits_in_the_journal(tmp_path):
    settings, old = Settings(data_dir=tmp_path), msgspec.to_builtins(checkpoint(text=TEXT, digest=DIGEST))
    del old["details"]
    run = {"type": "run", "root": "root", "opening": "opening", "ordinal": 0, "at_ms": 1}
    (tmp_path / "journal").mkdir()
    (tmp_path / "journal" / "1.jsonl").write_bytes(jsonio.dumps(old) + b"\n" + jsonio.dumps(run) + b"\n")
    with in_format(1, settings):
        pass
    with open_ledger(settings) as store:
        assert store.checkpoint("checkpoint-1").details == read_details(TEXT, DIGEST)
        assert store.run_of("root").conversation == "opening"
    assert not list((tmp_path / "journal").iterdir())


def test_a_checkpoint_leaves_the_journal_with_its_details(store, tmp_path):
    new = checkpoint(text=TEXT, details=CheckpointDetails(QuotedWords("Another \0 \ud83d task")))
    journal = Journal(Settings(data_dir=tmp_path))
    journal.append(new)
    journal.seal()
    journal.drain(store.write)
    assert store.checkpoint(new.id) == new
