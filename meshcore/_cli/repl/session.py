"""A session: what is in its namespace, and its loop of reading and running."""

import asyncio
import contextlib
import functools
import keyword
import os
import signal
import sys
import types
from collections.abc import AsyncIterator, Callable
from typing import Any

import anyio
import trio

import meshcore
from meshcore._agent.introspection.jobs import Listing
from meshcore._agent.introspection.reports import HostReport, ReportRequest, processes_in
from meshcore._base.config import as_whole
from meshcore._base.errors import InvalidValue
from meshcore._cli.jobs import collect_jobs, printable, reach, with_whole_mailboxes
from meshcore._cli.ps import print_tree
from meshcore._cli.repl.display import display
from meshcore._cli.repl.editor import Editor, open_terminal
from meshcore._cli.repl.running import Interpreter, set_trace, show_error
from meshcore._cli.repl.statements import read_piped
from meshcore._cli.why import explain
from meshcore._native.exits import watch_exit
from meshcore._procs.console import Terminal, terminal_var
from meshcore._procs.introspection import collect_own_reports
from meshcore._transport.sockets import host_identity

_PATIENCE = 15.0


class _Session:
    def __init__(self, namespace: dict[str, Any], terminal: Terminal) -> None:
        self.namespace = namespace
        self.look: Callable[[ReportRequest], list[HostReport]] = lambda request: []
        self.interpreter = Interpreter(namespace)
        self.exit_code: str | int | None = None
        self._terminal = terminal
        namespace.update(ps=self.ps, why=self.why, kill=self.kill, exit=sys.exit, quit=sys.exit)

    def ps(self) -> None:
        """Show the hosts, processes and actors, and what each is doing."""
        print_tree(self.look(ReportRequest()))

    def why(self) -> None:
        """Say what each waiting handler waits for."""
        explain(self.look(ReportRequest(with_stacks=True)))

    def kill(self, rank: int) -> None:
        """Send SIGKILL to one worker, and wait until it has gone."""
        owner = next(processes_in(self.look(ReportRequest())))
        workers = [process for host in owner.hosts for process in host.processes]
        if not workers:
            raise InvalidValue("this job has no workers that can be seen")
        worker = workers[as_whole("rank", rank, 0, len(workers) - 1)]
        if worker.detail or not worker.ref.pid:
            raise InvalidValue(f"{worker.label} {worker.detail or 'has yet to start'}")
        if not worker.ref.shares_machine(host_identity()):
            raise InvalidValue(f"{worker.label} is on another machine: {worker.ref.place}")
        with contextlib.closing(watch_exit(worker.ref.pid)) as watch:
            os.kill(worker.ref.pid, signal.SIGKILL)
            watch.block(_PATIENCE)

    async def interact(self, banner: str) -> None:
        """It returns at `exit()` too, so that the blocks around it are left normally."""
        if isinstance(self._terminal, Editor):
            print(
                f"{banner}\nps(), why() and kill(rank) are at hand, and await works. Ctrl-D leaves."
            )
        handler = signal.getsignal(signal.SIGINT)
        signal.signal(signal.SIGINT, self.interpreter.on_sigint)
        try:
            while (source := await self._read()) is not None:
                await self.interpreter.run(source)
        except SystemExit as raised:
            self.exit_code = raised.code
        finally:
            signal.signal(signal.SIGINT, handler)  # so that Ctrl-C can cut a slow end short

    async def _read(self) -> str | None:
        await anyio.lowlevel.checkpoint()
        async with self._terminal.turn:
            if isinstance(self._terminal, Editor):
                return await self._terminal.read_statement()
            return await read_piped(self._terminal)


@contextlib.asynccontextmanager
async def _open_session() -> AsyncIterator[_Session]:
    script = sys.modules["__main__"] = types.ModuleType("__main__")  # as at Python's own prompt
    (namespace := vars(script)).update(meshcore=meshcore, anyio=anyio, asyncio=asyncio, trio=trio)
    sys.path.insert(0, "")
    sys.displayhook = display
    if not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = set_trace
    with open_terminal(namespace) as terminal:
        terminal_var.set(terminal)
        yield _Session(namespace, terminal)


def _report(text: object) -> None:
    print(printable(str(text)), file=sys.stderr, flush=True)


def _look_from(node: meshcore.Node, request: ReportRequest) -> list[HostReport]:
    return with_whole_mailboxes(collect_own_reports(node, request))


async def with_procs(shape: int | dict[str, int]) -> str | int | None:
    """It gives the argument of `exit()`, as `attached_to` does."""

    def on_failure(failure: meshcore.Failure) -> None:
        _report(f"{failure.reason}\n`await procs.restart()` starts every rank afresh")

    async with _open_session() as session:
        while True:
            procs = None
            try:
                async with meshcore.open_procs(
                    shape, on_failure=on_failure, on_undeliverable=_report
                ) as procs:
                    session.namespace["procs"] = procs
                    session.look = functools.partial(_look_from, procs.node)
                    await session.interact(f"procs is {procs!r}, at {procs.node.address}")
                    procs = None
                return session.exit_code
            except meshcore.SupervisionError as error:  # of the kind that on_failure has no say in
                if procs is None:
                    raise
                show_error(error)
                _report("those processes have ended, and procs is now a new mesh")


async def attached_to(job: Listing | str) -> str | int | None:
    def look(request: ReportRequest) -> list[HostReport]:
        with meshcore.Portal() as portal:
            return portal.run(collect_jobs, [job], request)[0].hosts

    async def lookup(name: str) -> meshcore.ActorMesh[Any]:
        """A mesh that the job has named, perhaps since."""
        return await node.lookup(address, name, _PATIENCE)

    async with _open_session() as session, reach(job) as (node, ref):
        address = job if isinstance(job, str) else str(ref.unix)
        owners = [
            process for process in processes_in(look(ReportRequest())) if process.ref.id == ref.id
        ]
        meshes = {name: await lookup(name) for owner in owners for name in owner.names}
        usable = (name for name in meshes if name.isidentifier() and not keyword.iskeyword(name))
        session.look = look
        session.namespace.update(meshes=meshes, lookup=lookup)
        for name in usable:
            session.namespace.setdefault(name, meshes[name])
        await session.interact(f"meshes has: {printable(', '.join(meshes)) or 'no named mesh yet'}")
    return session.exit_code
