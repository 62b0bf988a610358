"""The `pleat` command. Each subcommand is the `command` of the module that bears its name."""

import importlib
import io
import pkgutil
import sys

import click

from proxy import __version__
from proxy.errors import UserError

_NOT_COMMANDS = ("filters", "options", "output", "stopping")


class Commands(click.Group):
    """The group of subcommands. It imports one only when it is run, so that `pleat serve` listens at once."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [module.name for module in pkgutil.iter_modules(__path__) if module.name not in _NOT_COMMANDS]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        return command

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
