"""`pleat handoff`: find what a conversation's handoff can be made from, and write it."""

from collections.abc import Iterable
from pathlib import Path

import click

from proxy.cli import output
from proxy.cli.options import STORE, out_flag, with_settings
from proxy.compaction import CheckpointRecord
from proxy.errors import UserError
from proxy.ledger.transcripts import Transcripts, load_recorded
from proxy.ledger.write_queue import open_ledger
from proxy.reports.handoff import handoff_from_checkpoint, handoff_from_turns
from proxy.settings import Settings
from proxy.store import Store


def load_handoff(settings: Settings, store: Store, typed_name: str) -> str:
    """A conversation's handoff, from its transcript or else its latest checkpoint. Raises UserError."""
    with store.read() as reader:
        name = reader.resolve(typed_name)
        listed = [found for found in reversed(reader.checkpoints(name)) if found.method != "recall"]
    if Transcripts(settings.data_dir).has(name):
        recorded = load_recorded(settings, name)
        # A sub-agent can share the conversation's name, and its summary is of other work.
        of_this_run = (found for found in listed if found.call_id in recorded.call_turns)
        return handoff_from_turns(name, recorded.turns, _first_whole(store, of_this_run))
    if checkpoint := _first_whole(store, listed):
        return handoff_from_checkpoint(name, checkpoint)
    raise UserError(
        "This conversation has no transcript and no checkpoint, so Pleat holds none of its text; "
        "set transcripts = true to keep future ones."
    )


def _first_whole(store: Store, listed: Iterable[CheckpointRecord]) -> CheckpointRecord | None:
    """The first of the listed checkpoints that is undamaged, with its texts loaded."""
    return next(filter(None, (store.checkpoint(found.id) for found in listed)), None)


@click.command("handoff")
@with_settings(*STORE)
@click.argument("conversation", default="last")
@out_flag
def command(settings: Settings, conversation: str, out: Path | None) -> None:
    """Write a Markdown brief for starting a conversation afresh.

    It holds the task, the summary, the files changed, the remaining tasks, the last successful step and the
    errors. It is made from the transcript, or else from the latest checkpoint. No model is called.

    CONVERSATION is a name, the start of one, or last.
    """
    with open_ledger(settings) as store:
        document = load_handoff(settings, store, conversation).encode()
    output.write([document], out)
