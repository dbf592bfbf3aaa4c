"""The `meshcore` command."""

import click

from meshcore._cli.store import store


@click.group(commands=[store])
@click.version_option(package_name="meshcore-actors")
def main() -> None:
    """Tools for meshcore jobs."""
