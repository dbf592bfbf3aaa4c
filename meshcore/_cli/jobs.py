"""Finding the jobs that a command is about, and surveying them."""

import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Sequence

import click
import msgspec
import trio

from meshcore import Config, MeshError, Node
from meshcore._actors.core import open_hidden_node
from meshcore._actors.node import node_of
from meshcore._agent.introspection.jobs import Listing, find_jobs
from meshcore._agent.introspection.reports import (
    HostReport,
    ProcessState,
    ReportRequest,
    processes_in,
)
from meshcore._base.address import NodeRef, parse_address
from meshcore._base.errors import lone
from meshcore._procs.introspection import collect_reports, node_at
from meshcore._transport.keys import Keyring

_CONNECT_PATIENCE = 3.0

NO_JOBS = "no meshcore job of yours is running on this machine"
ADDRESS_HELP = """
    ADDRESS is a job's `node.address`, or the pid of its owner on this machine. With none, this is
    about all of your jobs on this machine.
"""


class Job(msgspec.Struct, frozen=True):
    address: str
    command: str | None
    hosts: list[HostReport]

    @property
    def title(self) -> str:
        return f"{self.command} at {self.address}" if self.command else f"the job at {self.address}"


def choose(address: str | None) -> list[Listing] | list[str]:
    """Jobs on this machine, whose files have their keys; or else an address, for the shared key."""
    listings = find_jobs()
    if address is None:
        return listings
    if (pid := address.strip()).isdecimal():
        if found := [each for each in listings if str(each.ref.pid) == pid]:
            return found
        raise click.ClickException(f"no meshcore job of yours has the pid {pid:.20}")
    address = str(parse_address(address))
    return [each for each in listings if address in (each.address, str(each.ref.unix))] or [address]


@contextlib.asynccontextmanager
async def reach(job: Listing | str) -> AsyncIterator[tuple[Node, NodeRef]]:
    """A node that the job will talk to, and the job's own."""
    if isinstance(job, str):
        async with open_hidden_node(Keyring.generate(), Config()) as core:
            yield node_of(core), await node_at(node_of(core), job, _CONNECT_PATIENCE)
    else:
        async with open_hidden_node(job.keyring, Config(tls=job.tls, encrypt=job.encrypt)) as core:
            yield node_of(core), job.ref


async def collect_jobs(chosen: Sequence[Listing | str], request: ReportRequest) -> list[Job]:
    jobs: list[Job] = []
    seen: set[str] = set()  # each rank of a join has a file, and leads to all the others
    for each in chosen:
        if isinstance(each, str) or each.ref.id not in seen:
            async with reach(each) as (node, ref):
                hosts = with_whole_mailboxes(await collect_reports(node, ref, request))
            seen.update(process.ref.id for process in processes_in(hosts))
            jobs.append(
                Job(each, None, hosts)
                if isinstance(each, str)
                else Job(each.address, each.command, hosts)
            )
    return jobs


def look_at(address: str | None, request: ReportRequest) -> list[Job]:
    with reporting_errors():
        return trio.run(collect_jobs, choose(address), request)


def print_each(jobs: list[Job], show: Callable[[list[HostReport]], None]) -> None:
    for number, job in enumerate(jobs):
        click.echo("\n" * bool(number) + printable(job.title))
        show(job.hosts)
    if not jobs:
        click.echo(NO_JOBS)


def with_whole_mailboxes(hosts: list[HostReport]) -> list[HostReport]:
    """A process that is not reading has messages of which only their senders know."""
    sent: Counter[tuple[str, int]] = Counter()
    for process in processes_in(hosts):
        sent.update({(node, actor): count for node, actor, count in process.unanswered})
    for process in processes_in(hosts):
        for actor in process.actors if process.state is not ProcessState.RUNNING else ():
            running = sum(activity.handler is not None for activity in actor.activities)
            actor.mailbox = max(actor.mailbox, sent[process.ref.id, actor.id] - running)
    return hosts


@contextlib.contextmanager
def reporting_errors() -> Iterator[None]:
    try:
        yield
    except Exception as raised:
        if isinstance(error := lone(raised), MeshError):
            raise click.ClickException(printable(str(error))) from error
        raise error from None


def printable(text: str) -> str:
    """Names and output from a job must not work the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def seconds(age: float) -> str:
    return f"{age:.0f} s" if age >= 10 else f"{age:.1f} s"
