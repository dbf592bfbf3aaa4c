"""Learning all that can be learnt of one process on this machine."""

import contextlib
import os
from typing import cast

import anyio
import msgspec

from meshcore._agent.introspection import gil
from meshcore._agent.introspection.debug_server import debug_server_address, user_of
from meshcore._agent.introspection.peeking import read_stacks
from meshcore._agent.introspection.reports import (
    Activity,
    ActorReport,
    Frame,
    ProcessReport,
    ProcessState,
    ReportRequest,
)
from meshcore._agent.introspection.status_table import read_status_table
from meshcore._base.address import NodeRef
from meshcore._base.errors import summarize
from meshcore._transport.connections import SocketConnection
from meshcore.abc import Connection, Network


async def examine(
    network: Network, ref: NodeRef, request: ReportRequest, *, is_hung: bool = False
) -> ProcessReport:
    """One that `is_hung` and does not answer is taken to keep the GIL.

    The kernel's accounts may not show that on a busy machine, where a waiter is seldom seen asleep.
    """
    report = ProcessReport(ref, ProcessState.UNKNOWN)
    try:
        if gil.is_stopped(ref.pid):
            report.state = ProcessState.STOPPED
            _look_from_outside(report, request)
        else:
            report = await _ask(network, report, request, is_hung)
        report.memory = resident_memory(ref.pid)
    except (FileNotFoundError, ProcessLookupError, ConnectionError):
        report.detail = "is ending, or has ended"
    except Exception as error:  # looking must never harm the job (G9)
        report.detail = f"cannot be examined: {summarize(error)}"
    return report


def resident_memory(pid: int) -> int:
    return int(gil.read_status(pid).get("VmRSS", "0").split()[0]) << 10


async def _ask(
    network: Network, report: ProcessReport, request: ReportRequest, is_hung: bool
) -> ProcessReport:
    is_silent = False
    found: ProcessReport | str = "it did not answer in time"
    with (
        anyio.move_on_after(request.patience),
        contextlib.closing(await network.connect(debug_server_address(report.ref))) as connection,
    ):
        if os.geteuid() not in (0, user_of(cast(SocketConnection, connection).socket)):
            raise PermissionError("it is another user's")
        connection.send_nowait(bytes([request.with_stacks]))
        if not (is_silent := await _is_silent(connection, report.ref.pid)):
            pieces = []
            while piece := await connection.receive():
                pieces.append(piece)
            if not pieces:
                raise ConnectionResetError
            found = msgspec.msgpack.decode(b"".join(pieces)[1:], type=ProcessReport | str)
    if isinstance(found, ProcessReport):
        return found
    if is_silent or is_hung:
        report.state = ProcessState.SILENT
        _look_from_outside(report, request)
    else:
        report.detail = f"could not describe itself: {found}"
        read_status_table(report)
    return report


def _look_from_outside(report: ProcessReport, request: ReportRequest) -> None:
    read_status_table(report)
    _add_stacks(report, read_stacks(report.ref.pid) if request.with_stacks else [])


async def _is_silent(connection: Connection, pid: int) -> bool:
    """Wait for the debug server's first word, unless it turns out that it cannot get the GIL."""

    async def speaks_within(seconds: float) -> bool:
        with anyio.move_on_after(seconds) as scope:
            await connection.wait_readable()
        return not scope.cancelled_caught

    before, seconds = None, 0.05
    while not await speaks_within(seconds):
        after = gil.threads_of(pid)
        if before and gil.is_debug_server_starved(before, after):
            return not await speaks_within(0.001)  # we may have been slow to hear
        before, seconds = after, gil.WINDOW
    return False


def _add_stacks(report: ProcessReport, stacks: list[list[Frame]]) -> None:
    running = [activity for actor in report.actors for activity in actor.activities]
    others = ActorReport(0, 0, "the program", "the program", "handling", is_system=True)
    for stack in filter(None, stacks):
        names = {frame.function.rpartition(".")[2] for frame in stack}
        if found := next((it for it in running if it.handler in names and not it.stack), None):
            found.stack = stack
        else:
            others.activities.append(Activity(blocks_loop=True, stack=stack))
    report.actors.append(others)
