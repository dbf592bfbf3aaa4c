"""Where every process that meshcore starts begins: as a template, or as a worker by exec."""

import contextlib
import faulthandler
import functools
import gc
import io
import marshal
import os
import socket
import sys
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any, NoReturn

import anyio
import msgspec

from meshcore._actors.platform import current_platform
from meshcore._actors.portals.signals import let_actors_set_handlers
from meshcore._agent import template
from meshcore._agent.agent import run_agent
from meshcore._agent.descendants import AGENT_NAME, family_of, kill_family
from meshcore._agent.interpreter import interpreter_flags
from meshcore._agent.messages import Boot, decode_boot
from meshcore._agent.processes import BOOTSTRAP, ProcessSpec, WorkerStarter
from meshcore._base.errors import lone
from meshcore._base.loop import caller_frame
from meshcore._native.linux import PR_SET_PTRACER, pidfd_open, prctl
from meshcore._procs.script import stand_in_for
from meshcore._procs.worker import run_worker
from meshcore._transport.certificates import own_identity

# These are read as a process starts, so setting them in a fork would change nothing.
_NEEDS_EXEC = ("LD_", "PYTHON", "MALLOC_", "GLIBC_", "LANG", "LC_", "TZ")
_LAST_WORDS = 0.25  # for an agent on its owner's machine


def main(fields: dict[str, Any]) -> None:
    spec = ProcessSpec(**fields)
    if (boot := decode_boot(spec.boot)).agent is None:
        _be_template(boot, spec.backend, pidfd_open(spec.parent), lambda: None, _LAST_WORDS)
    else:
        _get_ready(spec.backend)
        _be_worker(boot, spec.backend)


def run_template(boot: Boot, backend: str, lifeline: int, on_exit: Callable[[], object]) -> None:
    """For a process that a launcher started. It ends when `lifeline` becomes readable."""
    _be_template(boot, backend, lifeline, on_exit, 0)


def _get_ready(backend: str) -> None:
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    anyio.run(_warm_up, backend=backend)
    gc.freeze()  # or the first collection in each fork would copy every page
    gc.enable()


def _be_template(
    boot: Boot, backend: str, owner: int, on_exit: Callable[[], object], linger: float
) -> None:
    """What follows `serve` runs in each of its forks."""
    if boot.tcp_host and boot.config.encrypt and not boot.config.tls:
        own_identity()  # once, and not in each fork
    _get_ready(backend)
    role = template.serve(owner, family_of(boot.id), on_exit, linger)
    if isinstance(role, template.AsAgent):
        template.name_process(AGENT_NAME)
        try:
            return anyio.run(_agent, boot, role.specs, backend=backend)
        finally:
            kill_family(family_of(boot.id))  # the template may be dying too, with no word yet (G1)
    with open(role.spec_fd, "rb") as file:
        spec = ProcessSpec(**marshal.load(file))
    os.environ.update(spec.env)
    # A launcher starts the template with no flags.
    lacks_flags = Counter(boot.script.flags) - Counter(interpreter_flags())
    if lacks_flags or any(name.startswith(_NEEDS_EXEC) for name in spec.env):
        _exec(spec, boot.script.flags)
    _be_worker(decode_boot(spec.boot), spec.backend)


def _be_worker(boot: Boot, backend: str) -> None:
    template.name_process("meshcore-worker")
    if boot.agent is not None:
        with contextlib.suppress(OSError):  # a kernel without Yama needs no leave
            prctl(PR_SET_PTRACER, boot.agent.pid)  # so that `meshcore why` can read its stacks
    faulthandler.enable(all_threads=False)  # so a crash leaves a traceback in the last output
    for stream in (sys.stdout, sys.stderr):
        assert isinstance(stream, io.TextIOWrapper)
        stream.reconfigure(line_buffering=True, encoding="utf-8", errors="backslashreplace")
    if not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = functools.partial(_breakpoint, boot, backend)
    stand_in_for(boot.script)
    try:
        anyio.run(_worker, boot, backend=backend)
    except BaseException as error:
        # Its death has to be seen (G6), so an actor's threads cannot be waited for indefinitely.
        code = getattr(lone(error), "code", 1)
        timer = threading.Timer(boot.config.grace, os._exit, [code if isinstance(code, int) else 1])
        timer.daemon = True
        timer.start()
        raise


def _breakpoint(boot: Boot, backend: str, *, header: str | None = None) -> None:
    from meshcore._procs import debugger  # pdb is slow to import

    debugger.set_trace(boot, backend, caller_frame(), header)


async def _warm_up() -> None:
    """Have anyio import what it imports lazily, once, in the template."""
    async with anyio.create_task_group():
        anyio.Event()


async def _agent(boot: Boot, specs: socket.socket) -> None:
    platform = msgspec.structs.replace(current_platform(boot.config), starter=WorkerStarter(specs))
    with specs:
        await run_agent(boot, platform, lambda line: os.write(1, line))


async def _worker(boot: Boot) -> None:
    let_actors_set_handlers()
    await run_worker(boot, current_platform(boot.config))


def _exec(spec: ProcessSpec, flags: list[str]) -> NoReturn:
    extra = [entry for entry in spec.env.get("PYTHONPATH", "").split(os.pathsep) if entry]
    with msgspec.structs.replace(spec, path=extra + spec.path).as_file() as file:
        os.dup2(file, 0)
    os.execv(sys.executable, [sys.executable, *flags, "-c", BOOTSTRAP])
