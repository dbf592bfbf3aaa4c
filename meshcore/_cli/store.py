"""`meshcore store`."""

import logging
import signal

import click
import trio

from meshcore import Config, MeshError
from meshcore._base.system import resource
from meshcore.store import open_store_server


@click.command()
@click.argument("address", default="127.0.0.1:29500")
@click.option(
    "--max-bytes",
    type=click.IntRange(min=1),
    default=1 << 30,
    show_default=True,
    help="How much the store may hold.",
)
@click.option("--no-encrypt", is_flag=True, help="Serve anyone, in clear, as torch's clients need.")
def store(address: str, max_bytes: int, no_encrypt: bool) -> None:
    """Serve a store, until Ctrl-C or SIGTERM.

    It listens on exactly ADDRESS, which is 127.0.0.1:29500 unless given. Port 0 picks a free one.
    Clients must hold the same MESHCORE_KEY, or key file.
    """
    logging.basicConfig(format="%(asctime)s %(message)s")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # each client takes a descriptor
    try:
        trio.run(_serve, address, max_bytes, Config(encrypt=not no_encrypt))
    except MeshError as error:
        raise click.ClickException(str(error)) from error


async def _serve(address: str, max_bytes: int, config: Config) -> None:
    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with open_store_server(address, max_bytes=max_bytes, config=config) as server:
            click.echo(f"serving a store on {server.address}")
            await anext(signals)
