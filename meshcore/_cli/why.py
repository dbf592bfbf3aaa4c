"""`meshcore why`."""

import os
from collections.abc import Iterator, Sequence

import click

from meshcore._agent.introspection.reports import (
    Activity,
    Frame,
    HostReport,
    ProcessState,
    ReportRequest,
    processes_in,
)
from meshcore._base.waits import name_ranks
from meshcore._cli.chains import Chains, Group
from meshcore._cli.jobs import ADDRESS_HELP, look_at, print_each, seconds
from meshcore._cli.tables import print_wrapped

_MOST_INDENTS, _MOST_WAITS = 12, 4
_CONDITIONS = {
    ProcessState.STOPPED: "; its process has been stopped by a signal or a debugger",
    ProcessState.SILENT: "; something in its process keeps the GIL",
}


@click.command(epilog=ADDRESS_HELP)
@click.argument("address", required=False)
def why(address: str | None) -> None:
    """Say what a job is waiting for, down to the code at the end of each chain."""
    print_each(look_at(address, ReportRequest(with_stacks=True)), explain)


def explain(hosts: Sequence[HostReport]) -> None:
    lines = []
    for depth, group, is_cycle in Chains(hosts).walk():
        said = [f"{_subject(group)} again, which closes a cycle"] if is_cycle else _tell(group)
        lines += ["  " * min(depth, _MOST_INDENTS) + line for line in said]
    if not lines and any(process.actors for process in processes_in(hosts)):
        lines = ["nothing is waiting, and no handler is running"]
    print_wrapped("\n".join([*lines, *_troubles(hosts)]).split("\n"))


def _tell(group: Group) -> Iterator[str]:
    link = next(iter(group.links))
    activity, subject, is_one = link.activity, _subject(group), len(_ranks(group)) == 1
    condition = _CONDITIONS.get(link.process.state, "")
    if activity is None or not (activity.stack or activity.handler or group.waits):
        state = "idle" if link.actor.state == "handling" else link.actor.state
        yield f"{subject} {'is' if is_one else 'are'} {state}{condition}"
        return
    ages = [each.activity.age for each in group.links if each.activity and each.activity.age]
    where = _place(activity, link.actor.mesh) + (f", for {seconds(max(ages))}" if ages else "")
    if (count := len(group.links)) > len(_ranks(group)):
        where += f" ({count} {'handlers' if ages else 'tasks'})"
    if group.waits:
        waits = [text if is_one else text.replace("waits", "wait", 1) for text in group.waits]
        is_placed = bool(activity.stack or activity.handler)
        more = f", and {len(waits) - _MOST_WAITS} more" * (len(waits) > _MOST_WAITS)
        yield f"{subject} {', and '.join(waits[:_MOST_WAITS])}{more}{f'; in {where}' * is_placed}"
    else:
        verb = ("has been" if is_one else "have been") if ages else ("is" if is_one else "are")
        condition = condition or ", blocking the event loop" * activity.blocks_loop
        yield f"{subject} {verb} in {where}{condition}"
    if not group.awaited:
        yield from _lines_of(activity.stack)
    for stack in activity.other_stacks:
        yield "  and another of its tasks is here:"
        yield from _lines_of(stack)


def _lines_of(stack: Sequence[Frame]) -> Iterator[str]:
    for frame in stack:
        yield f'    File "{frame.file}", line {frame.line}, in {frame.function}'
        yield from [f"      {frame.source}"] * bool(frame.source)


def _ranks(group: Group) -> set[int]:
    return {link.actor.rank for link in group.links}


def _subject(group: Group) -> str:
    link = next(iter(group.links))
    if len(ranks := _ranks(group)) > 1:
        return f"{link.actor.mesh} {name_ranks(ranks)}"
    is_plain = group.awaited and (link.actor.id or link.process.label == "owner")
    return link.actor.label if is_plain else f"{link.actor.label} {link.process.ref.place}"


def _place(activity: Activity, mesh: str) -> str:
    """The handler, and the innermost line that is the user's own."""
    handler = f"{mesh}.{activity.handler}" if activity.handler else None
    frames = [frame for frame in activity.stack if not frame.is_library] or activity.stack[:1]
    if not frames:
        return handler or ""
    last = frames[-1]
    return f"{handler or last.function}, {os.path.basename(last.file)} line {last.line}"


def _troubles(hosts: Sequence[HostReport]) -> Iterator[str]:
    processes = list(processes_in(hosts))
    for host in [*hosts, *(host for process in processes for host in process.hosts)]:
        if host.trouble:
            yield f"nothing is known of {host.name}: {host.trouble}"
    for process in processes:
        if process.detail:
            yield f"{process.label} {process.ref.place} {process.detail}"
        elif process.state is ProcessState.STOPPED:
            yield f"{process.label} {process.ref.place} is stopped; SIGCONT makes it go on"
