"""Where every process that meshcore starts begins: as a template, or as a worker by exec."""

import faulthandler
import functools
import gc
import io
import marshal
import os
import socket
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import anyio
import msgspec

from meshcore._actors.node import current_seams
from meshcore._agent import template
from meshcore._agent.agent import run_agent
from meshcore._agent.messages import Boot, decode_boot, encode
from meshcore._agent.processes import BOOTSTRAP, Order, WorkerStarter
from meshcore._procs.worker import run_worker

# These are read as a process starts, so setting them in a fork would change nothing.
_NEEDS_EXEC = ("LD_", "PYTHON", "MALLOC_", "GLIBC_", "LANG", "LC_", "TZ")
_LAST_WORDS = 0.25  # for an agent on its owner's machine


def main(fields: dict[str, Any]) -> None:
    order = Order(**fields)
    is_template = decode_boot(order.boot).agent is None
    _run(order, os.pidfd_open(order.parent) if is_template else None, lambda: None)


def run_template(boot: Boot, backend: str, lifeline: int, on_exit: Callable[[], object]) -> None:
    """For a process that a launcher started. It ends when `lifeline` becomes readable."""
    _run(Order(encode(boot), {}, sys.path, backend, 0), lifeline, on_exit)


def _run(order: Order, owner: int | None, on_exit: Callable[[], object]) -> None:
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    boot = decode_boot(order.boot)
    anyio.run(_warm_up, backend=order.backend)
    gc.freeze()  # or the first collection in each fork would copy every page
    gc.enable()
    if owner is not None:
        role = template.serve(owner, on_exit, _LAST_WORDS if order.parent else 0)
        if isinstance(role, template.AsAgent):
            template.name_process("meshcore-agent")
            anyio.run(_agent, boot, role.orders, backend=order.backend)
            return
        with open(role.order_fd, "rb") as file:
            order = Order(**marshal.load(file))
        boot = decode_boot(order.boot)
        os.environ.update(order.env)
        if any(name.startswith(_NEEDS_EXEC) for name in order.env):
            _exec(order)

    template.name_process("meshcore-worker")
    faulthandler.enable(all_threads=False)  # so a crash leaves a traceback in the last output
    for stream in (sys.stdout, sys.stderr):
        assert isinstance(stream, io.TextIOWrapper)
        stream.reconfigure(line_buffering=True, encoding="utf-8", errors="backslashreplace")
    if not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = functools.partial(_breakpoint, boot, order.backend)
    anyio.run(_worker, boot, backend=order.backend)


def _breakpoint(boot: Boot, backend: str, *, header: str | None = None) -> None:
    from meshcore._procs import debugger  # pdb is slow to import

    debugger.set_trace(boot, backend, sys._getframe(1), header)


async def _warm_up() -> None:
    """Have anyio import what it imports lazily, once, in the template."""
    async with anyio.create_task_group():
        anyio.Event()


async def _agent(boot: Boot, orders: socket.socket) -> None:
    seams = msgspec.structs.replace(current_seams(boot.config), starter=WorkerStarter(orders))
    with orders:
        await run_agent(boot, seams, lambda line: os.write(1, line))


async def _worker(boot: Boot) -> None:
    await run_worker(boot, current_seams(boot.config))


def _exec(order: Order) -> NoReturn:
    extra = [entry for entry in order.env.get("PYTHONPATH", "").split(os.pathsep) if entry]
    with msgspec.structs.replace(order, path=extra + order.path).as_file() as file:
        os.dup2(file, 0)
    os.execv(sys.executable, [sys.executable, "-c", BOOTSTRAP])
