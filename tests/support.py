"""What many tests share: a general-purpose actor, and ways to run and watch real programs."""

import contextlib
import ctypes
import importlib.util
import os
import pathlib
import re
import select
import subprocess
import sys
import textwrap
import time

import anyio

import meshcore
from meshcore._native.linux import pidfd_open

ROOT = pathlib.Path(__file__).parent.parent
# For a real timeout that is to expire, but only after a few round trips, on a busy machine too.
AMPLE = 3


class Worker(meshcore.Actor):
    """Most endpoints run a function that the test sends, so a test reads in one place."""

    def __init__(self, *args, **kwargs):
        self.args = (args, kwargs)
        self.log = []
        self.gate = anyio.Event()

    @meshcore.endpoint
    async def run(self, fn, *args, **kwargs):
        result = fn(self, *args, **kwargs)
        return await result if hasattr(result, "__await__") else result

    @meshcore.endpoint(concurrent=True)
    async def beside(self, fn, *args):
        return await self.run(fn, *args)

    @meshcore.endpoint
    async def echo(self, value):
        return value

    @meshcore.endpoint
    async def note(self, value):
        self.log.append(value)

    @meshcore.endpoint
    async def read_log(self):
        return self.log

    @meshcore.endpoint
    async def wait(self, started=None):
        if started is not None:
            await started.send(rank())
        try:
            await self.gate.wait()
        except anyio.get_cancelled_exc_class():
            self.log.append("cancelled")
            raise

    @meshcore.endpoint(concurrent=True)
    async def release(self):
        self.gate.set()

    @meshcore.endpoint
    async def pid(self):
        return os.getpid()

    @meshcore.endpoint
    async def fail(self, on_rank=None):
        if on_rank in (None, rank()):
            raise ValueError(f"bad rank {rank()}")


def rank():
    return meshcore.current_actor().rank


def hold_the_gil(seconds):
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))


class Unloadable:
    """It pickles, and does not unpickle."""

    def __reduce__(self):
        return _refuse_to_load, ()


def _refuse_to_load():
    raise RuntimeError("no loading this")


def marked_processes():
    """The live processes that this test has started, however indirectly."""
    mark = f"MESHCORE_TEST_MARK={os.environ['MESHCORE_TEST_MARK']}".encode()
    found = []
    for entry in pathlib.Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if mark in (entry / "environ").read_bytes():
                found.append((int(entry.name), (entry / "comm").read_text().strip()))
    return sorted(found)


def all_exit_within(seconds, pids):
    with contextlib.ExitStack() as stack:
        fds = []
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                fds.append(pidfd_open(pid))
                stack.callback(os.close, fds[-1])
        deadline = time.monotonic() + seconds
        return all(
            select.select([fd], [], [], max(0, deadline - time.monotonic()))[0] for fd in fds
        )


@contextlib.contextmanager
def program(tmp_path, source, *args, env=None):
    """Run `source` as a user's script, in a process group of its own as a shell would."""
    script = tmp_path / f"program{len(list(tmp_path.glob('program*')))}.py"
    script.write_text(textwrap.dedent(source))
    with subprocess.Popen(
        [sys.executable, "-u", script, *map(str, args)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
        env={**os.environ, **(env or {})},
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def run_program(tmp_path, source, *args, env=None, timeout=50):
    with program(tmp_path, source, *args, env=env) as process:
        out, err = process.communicate(timeout=timeout)
    assert process.returncode == 0, err
    return out, err


def package_folder(name):
    """Where a package is, without importing it."""
    return pathlib.Path(next(iter(importlib.util.find_spec(name).submodule_search_locations)))


def cuda_headers():
    return package_folder("nvidia.cu13") / "include"


def moved(node=None):
    """The paths by which a node, or the current actor's, has sent or received large data."""
    counts = (node or meshcore.current_actor().node).statistics().bytes_by_path
    return {path: size for path, size in counts.items() if size}


def segments(pid="self"):
    """The shared segments that a process has mapped."""
    maps = pathlib.Path(f"/proc/{pid}/maps").read_text()
    return set(re.findall(r"/memfd:meshcore-(\w+)", maps))


async def until(condition):
    """For what no event announces, such as a finalizer's effect in another process."""
    with anyio.fail_after(20):
        while not (await result if hasattr(result := condition(), "__await__") else result):
            await anyio.sleep(0.001)


async def start_to_lend(worker, make):
    """Have a `Worker` lend what `make` gives, until it is released."""

    async def lend():
        async with meshcore.lend(made.pop()) as loan:
            loans.append(loan)
            await worker.gate.wait()

    loans, made = [], [make()]
    meshcore.current_actor().nursery.start_soon(lend)
    await until(lambda: loans)
    return loans[0]
