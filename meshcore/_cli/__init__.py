"""The `meshcore` command."""

import click

from meshcore._cli.agent import agent
from meshcore._cli.store import store


@click.group(commands=[agent, store])
@click.version_option(package_name="meshcore-actors")
def main() -> None:
    """Tools for meshcore jobs."""
