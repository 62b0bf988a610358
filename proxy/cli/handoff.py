"""`pleat handoff`"""

from pathlib import Path

import click

from proxy.cli import output
from proxy.cli.options import STORE, out_flag, with_settings
from proxy.handoff import load_handoff
from proxy.settings import Settings
from proxy.spend.ledger import open_ledger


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
