"""`meshcore agent`."""

import logging
import signal
import sys

import click
import trio

from meshcore import TLS, Config, MeshError
from meshcore._agent.signals import NOTICES
from meshcore._base.address import parse_tcp_address
from meshcore.launch._agent import serve_one_job
from meshcore.launch._attach import open_for_jobs
from meshcore.launch._kubernetes.pod import run_pod

_FILE = click.Path(exists=True, dir_okay=False)


@click.command()
@click.option("--listen", metavar="HOST:PORT", help="Wait there for jobs that use Attach.")
@click.option("--tls-cert", type=_FILE, help="With --listen: this agent's certificate.")
@click.option("--tls-key", type=_FILE, help="Its key, if that is in another file.")
@click.option("--tls-ca", type=_FILE, help="The CA that signs the jobs' certificates.")
@click.option("--no-encrypt", is_flag=True, help="For jobs that have Config(encrypt=False).")
@click.option("--owner", multiple=True, hidden=True)  # these two are for a pod of `Kubernetes`
@click.option("--patience", type=float, default=600, hidden=True)
def agent(
    owner: tuple[str, ...],
    patience: float,
    listen: str | None,
    no_encrypt: bool,
    tls_cert: str | None,
    tls_key: str | None,
    tls_ca: str | None,
) -> None:
    """Run the workers of a job on this host.

    With --listen it takes one job after another, until Ctrl-C or SIGTERM. It passes SIGTERM,
    SIGUSR1 and SIGUSR2 on to its jobs as notices. Whoever holds the same MESHCORE_KEY, or key file,
    can run code through it. Without --listen, it is for a launcher to start.
    """
    try:
        tls = None
        if tls_cert or tls_key or tls_ca:
            if not (tls_cert and tls_ca and listen):
                raise click.UsageError("TLS needs --tls-cert, --tls-ca and --listen")
            tls = TLS(cert=tls_cert, key=tls_key, ca=tls_ca)
        if owner:
            sys.exit(trio.run(run_pod, list(map(parse_tcp_address, owner)), patience))
        if listen is None:
            return serve_one_job()
        logging.basicConfig(format="%(asctime)s %(message)s")
        trio.run(_serve, listen, Config(tls=tls, encrypt=not no_encrypt))
    except MeshError as error:
        raise click.ClickException(str(error)) from error


async def _serve(address: str, config: Config) -> None:
    async def give_notice(number: int) -> None:
        await service.call_one("give_notice", number)
        if number == signal.SIGTERM:
            nursery.cancel_scope.cancel()

    with trio.open_signal_receiver(signal.SIGINT, *NOTICES) as signals:
        async with open_for_jobs(address, config) as (address, service):
            click.echo(f"waiting for jobs on {address}")
            async with trio.open_nursery() as nursery:
                while (number := await anext(signals)) != signal.SIGINT:
                    nursery.start_soon(give_notice, number)
                nursery.cancel_scope.cancel()
