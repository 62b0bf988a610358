"""The `pleat` command, and the list of its subcommands."""

import io
import pkgutil
import sys

import click

from proxy import __version__
from proxy.errors import UserError

_COMMANDS = {
    "analyze": ("analyze:command", "Explain and compare runs, from their transcripts."),
    "check": ("check:command", "Check the settings, the database and the upstream."),
    "connect": ("connect:connect", "Point an agent's own settings at the running Pleat."),
    "copy": ("copy:command", "Copy the SQLite ledger into PostgreSQL."),
    "dashboard": ("control:dashboard", "Open the running server's dashboard, signed in."),
    "demo": ("demo:command", "Watch Pleat compact scripted agent runs."),
    "disconnect": ("connect:disconnect", "Undo `pleat connect`."),
    "errors": ("errors:command", "List the calls that failed, latest first."),
    "export": ("export:command", "Write the ledger as CSV or JSON Lines."),
    "forget": ("forget:command", "Erase a conversation, an end user, a tag, a caller or the past."),
    "handoff": ("handoff:command", "Write a Markdown brief for starting a conversation afresh."),
    "prices": ("prices:command", "Show or refresh the price list."),
    "reload": ("control:reload", "Apply a changed settings file to the running server."),
    "replay": ("replay:command", "Show what Pleat would have saved on your own sessions."),
    "report": ("report:command", "Show what was spent and saved."),
    "resume": ("control:resume", "Let through again what `pleat stop` has stopped."),
    "run": ("run:command", "Run an agent through Pleat, and print what it cost."),
    "serve": ("serve:command", "Run the proxy."),
    "service": ("service:command", "Keep the proxy running, as a service of this user's."),
    "show": ("show:command", "List a conversation's calls and checkpoints, or show one call."),
    "status": ("status:command", "Print today's spend, the nearest limit and who is connected."),
    "stop": ("control:stop", "Refuse the calls of a conversation, end user, tag, caller or everyone."),
}
"""Each one's place in this package, and its line in the help."""


class Commands(click.Group):
    """The group of subcommands. It imports only the one that is run: all of them take half a second."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        place, summary = _COMMANDS[cmd_name]
        command: click.Command = pkgutil.resolve_name(f"{__name__}.{place}")
        command.short_help = summary
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in _COMMANDS.items()])

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except UserError as fault:
            raise click.ClickException(str(fault)) from None


@click.group("pleat", cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="pleat")
def main() -> None:
    """A transparent LLM proxy that compacts long agent histories and records what they cost."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the terminal's encoding lacks
