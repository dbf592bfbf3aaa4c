"""The `meshcore` command."""

import click

from meshcore import UsageError
from meshcore._base.system import require_linux
from meshcore._cli.agent import agent
from meshcore._cli.doctor import doctor
from meshcore._cli.ps import ps
from meshcore._cli.repl import repl
from meshcore._cli.store import store
from meshcore._cli.why import why


@click.group(commands=[agent, doctor, ps, repl, store, why])
@click.version_option(package_name="meshcore-actors")
def main() -> None:
    """Tools for meshcore jobs."""
    try:
        require_linux()
    except UsageError as error:
        raise click.ClickException(str(error)) from error
