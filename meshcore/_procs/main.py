"""Where every process that meshcore starts begins: as a template, or as a worker by exec."""

import contextlib
import faulthandler
import functools
import gc
import importlib
import io
import marshal
import os
import socket
import sys
import threading
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import anyio
import msgspec

from meshcore._actors.platform import current_platform
from meshcore._actors.portals.signals import let_actors_set_handlers
from meshcore._actors.running.settings import merge_path
from meshcore._agent import signals, template
from meshcore._agent.agent import FAREWELL, run_agent
from meshcore._agent.descendants import AGENT_NAME, family_of, kill_family
from meshcore._agent.host import Host
from meshcore._agent.interpreter import interpreter_flags
from meshcore._agent.messages import Boot, decode_boot
from meshcore._agent.processes import BOOTSTRAP, ProcessSpec, WorkerStarter
from meshcore._base.errors import UsageError, lone
from meshcore._base.loop import caller_frame
from meshcore._native.exits import ExitWatch, watch_exit
from meshcore._native.linux import PR_SET_PTRACER, prctl
from meshcore._procs.rank_variables import take_environment
from meshcore._procs.script import stand_in_for
from meshcore._procs.worker import run_worker
from meshcore._transport.certificates import own_identity

if TYPE_CHECKING:
    from meshcore._procs.preloading import Preloaded

# These are read as a process starts, so setting them in a fork would change nothing.
_NEEDS_EXEC = ("LD_", "PYTHON", "MALLOC_", "GLIBC_", "LANG", "LC_", "TZ")
_LAST_WORDS = 0.25  # for an agent on its owner's machine


def main(fields: dict[str, Any]) -> None:
    spec = ProcessSpec(**fields)
    if (boot := decode_boot(spec.boot)).agent is None:
        _be_template(boot, spec.backend, watch_exit(spec.parent), lambda: None, _LAST_WORDS)
    else:
        _get_ready(spec.backend)
        assert spec.channel is not None
        _be_worker(boot, spec.backend, spec.channel)


def run_template(boot: Boot, backend: str, lifeline: int, on_exit: Callable[[], object]) -> None:
    """For a process that a launcher started. It ends when `lifeline` becomes readable."""
    _be_template(boot, backend, ExitWatch(lifeline), on_exit, 0)


def _get_ready(backend: str) -> None:
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    anyio.run(_warm_up, backend=backend)
    gc.freeze()  # or the first collection in each fork would copy every page
    gc.enable()


def _be_template(
    boot: Boot, backend: str, owner: ExitWatch, on_exit: Callable[[], object], linger: float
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
    spec = _read_spec(role)
    preloaded = None
    if (own := decode_boot(spec.boot)).agent is None:
        role, preloaded = _preload(own, spec, role.channel, family_of(boot.id))
        own = decode_boot((spec := _read_spec(role)).boot)
    take_environment(spec.env)
    if missed := preloaded and preloaded.variables_missed(spec.env):
        print(f"not using preload=, since an import has read {', '.join(missed)}", file=sys.stderr)
    # A launcher starts the template with no flags.
    lacks_flags = Counter(own.script.flags) - Counter(interpreter_flags())
    if missed or lacks_flags or any(name.startswith(_NEEDS_EXEC) for name in spec.env):
        _exec(msgspec.structs.replace(spec, channel=role.channel), own.script.flags)
    if preloaded:
        preloaded.adopt()
    _be_worker(own, spec.backend, role.channel)


def _read_spec(role: template.AsWorker) -> ProcessSpec:
    with open(role.spec_fd, "rb") as file:
        return ProcessSpec(**marshal.load(file))


def _preload(
    boot: Boot, spec: ProcessSpec, channel: int, family: int
) -> tuple[template.AsWorker, "Preloaded"]:
    """Become a template that has the user's modules. It returns in each of its forks."""
    from meshcore._procs.preloading import Preloaded

    os.set_inheritable(channel, False)
    take_environment(spec.env)
    _follow_path(boot)
    specs = socket.socket(fileno=channel)
    gc.disable()
    try:
        preloaded = Preloaded(boot.preload)
    except UsageError as error:
        specs.send(str(error).encode(errors="replace"))
        specs.recv(1)  # or its death could be heard of first
        os._exit(1)
    gc.freeze()
    gc.enable()
    specs.send(template.PRELOADED)
    return template.serve_preloaded(specs, family), preloaded


def _follow_path(boot: Boot) -> None:
    if boot.inherited_path is not None:
        before, now = (list(map(os.fsdecode, it)) for it in (boot.inherited_path, boot.script.path))
        sys.path[:] = merge_path(sys.path, before, now)


def _be_worker(boot: Boot, backend: str, channel: int) -> None:
    signals.outlive_in_worker(channel)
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
    _follow_path(boot)
    for module in boot.preload:  # it lacks them if it came by exec
        importlib.import_module(module)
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
    host = Host(platform, boot.hostname)

    async def pass_on_notices() -> None:
        async for number in notices:
            host.on_signal(number)

    with specs, anyio.open_signal_receiver(*signals.NOTICES) as notices:
        signals.unblock()
        async with anyio.create_task_group() as group:
            group.start_soon(pass_on_notices)
            end = await run_agent(boot, platform, host, lambda line: os.write(1, line))
            group.cancel_scope.cancel()
        signals.block()
    with contextlib.suppress(OSError):
        os.write(1, FAREWELL + f"{end}\n".encode(errors="replace"))


async def _worker(boot: Boot) -> None:
    let_actors_set_handlers()
    await run_worker(boot, current_platform(boot.config))


def _exec(spec: ProcessSpec, flags: list[str]) -> NoReturn:
    extra = [entry for entry in spec.env.get("PYTHONPATH", "").split(os.pathsep) if entry]
    with msgspec.structs.replace(spec, path=extra + spec.path).as_file() as file:
        os.dup2(file, 0)
    os.execv(sys.executable, [sys.executable, *flags, "-c", BOOTSTRAP])
