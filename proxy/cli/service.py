"""`pleat service`"""

import os
import shlex
import sys
from pathlib import Path

import click

from proxy.cli.options import SERVER, setting_flags
from proxy.locations import ConfigNames, find_store
from proxy.server.runtime.greeting import greeting
from proxy.service import installing
from proxy.service.job import ServeJob, default_env_file, plan_job
from proxy.service.launchd import Launchd
from proxy.service.manager import ServiceManager
from proxy.service.systemd import Systemd


@click.command("service")
@click.argument("action", type=click.Choice(["print", "install", "remove"], False), default="print")
@click.option(
    "--manager",
    "manager_name",
    type=click.Choice(["systemd", "launchd"], False),
    default="launchd" if sys.platform == "darwin" else "systemd",
    help="Default: launchd on macOS, else systemd.",
)
@click.option(
    "--env-file",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Where the service gets its secrets. Default: ~/.config/pleat/service.env.",
)
@click.option(
    "--save-secrets", is_flag=True, help="On install, copy those that it needs there from this shell."
)
@setting_flags(*SERVER)
def command(
    action: str,
    manager_name: str,
    env_file: Path | None,
    save_secrets: bool,
    config: ConfigNames,
    **flags: object,
) -> None:
    """Keep the proxy running, as a service of this user's.

    It runs `pleat serve` with these flags and this shell's PLEAT_ variables. With no argument, it prints the
    systemd unit or launchd job and changes nothing. Install again to change the flags.
    """
    manager: ServiceManager = Launchd() if manager_name == "launchd" else Systemd(os.environ)
    secrets_file = env_file.expanduser().absolute() if env_file else default_env_file(os.environ)
    if action == "remove":
        return _remove(manager, secrets_file)
    job = plan_job(config, secrets_file, flags, os.environ)
    if action == "print":
        click.echo(manager.render(job).encode(), nl=False)
        click.echo(f"With `install`, Pleat saves this as {manager.path} and starts it.", err=True)
        if job.lacking:
            click.echo(installing.what_is_lacking(job), err=True)
        return None
    origin = installing.install(manager, job, save_secrets=save_secrets)
    if save_secrets and job.secrets:
        click.echo(f"Saved {', '.join(sorted(job.secrets))} in {job.env_file}.")
    elif job.secrets:
        click.echo(f"For {', '.join(sorted(job.secrets))}, {job.env_file} wins over this shell.")
    click.echo(f"Installed {manager.path}. It starts when you log in.\n\n{greeting(job.settings, origin)}\n")
    return _print_hints(manager, job)


def _remove(manager: ServiceManager, secrets_file: Path) -> None:
    if not installing.remove(manager):
        return click.echo(f"No service is installed at {manager.path}.")
    kept = f"The ledger stays, and so does {secrets_file}." if secrets_file.exists() else "The ledger stays."
    return click.echo(f"Stopped the service and removed {manager.path}. {kept}")


def _print_hints(manager: ServiceManager, job: ServeJob) -> None:
    folder = job.settings.data_dir.absolute()
    flag = (
        "" if folder == find_store(None, None, None).data_dir else f" --data-dir {shlex.quote(str(folder))}"
    )
    hints = {
        "Sign in": f"pleat dashboard{flag}",
        "Reload": f"pleat reload{flag}",
        **manager.hints,
        "Remove": "pleat service remove",
    }
    for purpose, words in hints.items():
        click.echo(f"{purpose + ':':16}{words}")
