"""`pleat check`"""

import asyncio
import os
import sys
from dataclasses import asdict

import click
from rich.table import Table
from rich.text import Text

from proxy.checkup.checks import check
from proxy.checkup.finding import CheckResult
from proxy.cli import output
from proxy.cli.options import COMPACTION, STORE, UPSTREAM, json_flag, with_settings
from proxy.locations import settings_files, user_file
from proxy.logs import log_errors_only
from proxy.settings import Settings

_STYLES = {"ok": "green", "note": "yellow", "problem": "bold red"}


@click.command("check")
@with_settings("host", "port", *STORE, *UPSTREAM, *COMPACTION)
@click.argument("model", required=False)
@json_flag
def command(settings: Settings, model: str | None, as_json: bool) -> None:
    """Check the settings, the database and the upstream.

    Give it the flags that you give `pleat serve`. With a MODEL, it checks the upstream that the model goes
    to, and says which window, threshold, prices and tokenizer apply and where each came from. Without one,
    it checks every upstream that you named.

    It changes, downloads and spends nothing: it asks for the list of models, and may send an empty request,
    which a provider refuses. It tries the key from the upstream's key variable, else from OPENAI_API_KEY or
    ANTHROPIC_API_KEY, and sends those two only where an agent's key would go.

    Each line is ok, a note or a problem. The exit status is 1 if there is a problem.
    """
    log_errors_only(settings)
    findings = [_files_read(), *asyncio.run(check(settings, model, os.environ))]
    failed = any(finding.level == "problem" for finding in findings)
    if as_json:
        output.print_json({"ok": not failed, "findings": [asdict(finding) for finding in findings]})
    else:
        table = Table.grid(padding=(0, 2))
        table.add_column(no_wrap=True)
        table.add_column(no_wrap=True, style="bold")
        table.add_column(overflow="fold")
        for found in findings:
            level = Text(found.level, _STYLES[found.level])
            table.add_row(level, found.subject, Text(output.one_line(found.text)))
        output.console().print(table)
    sys.exit(int(failed))


def _files_read() -> CheckResult:
    files = settings_files(click.get_current_context().params["config"], os.environ)
    if not files:
        return CheckResult("Files", "ok", f"none was read; your settings can go in {user_file(os.environ)}.")
    return CheckResult("Files", "ok", f"read {', then '.join(str(file.absolute()) for file in files)}.")
