"""`meshcore ps`."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import click

from meshcore._agent.introspection.reports import (
    Activity,
    ActorReport,
    HostReport,
    ProcessReport,
    ReportRequest,
)
from meshcore._cli.jobs import ADDRESS_HELP, Job, look_at, print_each, printable, seconds
from meshcore._cli.tables import fits, print_list, print_table

_HEADS = ("NAME", "PID", "STATE", "HANDLER", "FOR", "MAILBOX", "MEMORY")


@click.command(epilog=ADDRESS_HELP)
@click.argument("address", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print it as JSON.")
def ps(address: str | None, as_json: bool) -> None:
    """Show a job's hosts, processes and actors, and what each is doing."""
    jobs = look_at(address, ReportRequest())
    if as_json:
        click.echo(json.dumps({"jobs": list(map(_job_json, jobs))}, indent=2))
    else:
        print_each(jobs, print_tree)


def print_tree(hosts: Sequence[HostReport]) -> None:
    notes: list[str] = []
    rows = [[*row, *[""] * (len(_HEADS) - len(row))] for row in _rows(hosts, "", notes)]
    if fits(_HEADS, rows):
        print_table(_HEADS, rows, right=("PID", "FOR", "MAILBOX", "MEMORY"))
    else:
        print_list((name, _phrases(*cells)) for name, *cells in rows)
    for note in notes:
        click.echo(printable(note))


def _phrases(pid: str, state: str, handler: str, age: str, mailbox: str, memory: str) -> list[str]:
    """A row's cells, which have no heads above them."""
    doing = f"in {handler} for {age}" if handler else state
    queued = "" if mailbox in ("", "0") else f"{mailbox} queued"
    return list(filter(None, [pid and f"pid {pid}", doing, queued, memory]))


def _rows(hosts: Sequence[HostReport], indent: str, notes: list[str]) -> Iterator[list[str]]:
    for host in hosts:
        yield [indent + host.name, "", "unknown" * bool(host.trouble)]
        notes += [f"{host.name}: {host.trouble}"] * bool(host.trouble)
        for process in host.processes:
            memory = f"{process.memory / 1e6:,.0f} MB" if process.memory else ""
            pid = str(process.ref.pid or "")
            yield [f"{indent}  {process.label}", pid, process.state, "", "", "", memory]
            notes += [f"{process.label} {process.detail}"] * bool(process.detail)
            for actor in _actors(process):
                name, age = "", ""
                if handlers := _handlers(actor):
                    more = f" +{len(handlers) - 1}" * (len(handlers) > 1)
                    name, age = f"{handlers[0].handler}{more}", seconds(handlers[0].age or 0)
                yield [f"{indent}    {actor.label}", "", actor.state, name, age, str(actor.mailbox)]
            for name, count in process.queues:
                yield [f"{indent}    to {name}", "", "waiting", "", "", str(count)]
            yield from _rows(process.hosts, f"{indent}    ", notes)


def _actors(process: ProcessReport) -> list[ActorReport]:
    return [actor for actor in process.actors if not actor.is_system]


def _handlers(actor: ActorReport) -> list[Activity]:
    """The serial one first, and then by age."""
    running = (activity for activity in actor.activities if activity.handler)
    return sorted(running, key=lambda activity: (not activity.is_serial, -(activity.age or 0)))


def _job_json(job: Job) -> dict[str, Any]:
    return {"address": job.address, "command": job.command, "hosts": _hosts_json(job.hosts)}


def _hosts_json(hosts: Sequence[HostReport]) -> list[dict[str, Any]]:
    return [
        {
            "name": host.name,
            "detail": host.trouble or None,
            "processes": list(map(_process_json, host.processes)),
        }
        for host in hosts
    ]


def _process_json(process: ProcessReport) -> dict[str, Any]:
    return {
        "name": process.label,
        "pid": process.ref.pid or None,
        "state": process.state,
        "detail": process.detail or None,
        "memory": process.memory,
        "actors": list(map(_actor_json, _actors(process))),
        "queues": [{"to": name, "waiting": count} for name, count in process.queues],
        "hosts": _hosts_json(process.hosts),
    }


def _actor_json(actor: ActorReport) -> dict[str, Any]:
    return {
        "name": actor.label,
        "mesh": actor.mesh,
        "rank": actor.rank,
        "state": actor.state,
        "mailbox": actor.mailbox,
        "handlers": [{"name": each.handler, "age": each.age} for each in _handlers(actor)],
    }
