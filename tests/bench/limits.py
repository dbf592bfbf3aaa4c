"""Running out of descriptors, and of memory, at every point of a small job's life.

Each limit is tried in a new process. The job must finish, or raise a `MeshError` that names the
cause; and either way leave no process, descriptor or thread. It exits with 1 otherwise.
"""

import argparse
import collections
import gc
import logging
import os
import pathlib
import re
import resource
import subprocess
import sys
import threading

import anyio

import meshcore

LIMITS = {  # how much to leave spare, and the words of a clear error
    "descriptors": (range(16), "Too many open files"),
    "descriptors of workers": (range(14, 30), "Too many open files|descriptor"),
    "memory": (range(2, 200, 8), "[Mm]emory|start new thread"),
}


class Echo(meshcore.Actor):
    @meshcore.endpoint
    def echo(self, value):
        return value


async def job(payload):
    async with meshcore.open_procs(3, config=meshcore.Config(host_timeout=1)) as procs:
        assert list(await (await procs.spawn(Echo)).call(Echo.echo, payload)) == [payload] * 3


def what_is_held():
    gc.collect()
    tasks = pathlib.Path("/proc/self/task").glob("*/children")
    children = [child for task in tasks for child in task.read_text().split()]
    return children, len(os.listdir("/proc/self/fd")), threading.active_count()


async def try_it(kind, spare):
    """`spare` is how many descriptors, or MiB of address space, there are beyond those in use."""
    payload, before = bytes(8 << 20), what_is_held()
    if kind != "memory":
        which, most = resource.RLIMIT_NOFILE, before[1] - 1 + spare
    else:
        pages = int(pathlib.Path("/proc/self/statm").read_text().split()[0])
        which, most = resource.RLIMIT_AS, pages * resource.getpagesize() + (spare << 20)
    limits = resource.getrlimit(which)
    if kind == "descriptors of workers":  # they raise theirs to the hard limit
        limits = most, most
    resource.setrlimit(which, (most, limits[1]))
    try:
        with anyio.fail_after(30):
            await job(payload)
        outcome = "finished"
    except meshcore.MeshError as error:
        outcome = f"{type(error).__name__}: {error}"
        assert re.search(LIMITS[kind][1], outcome), outcome
    finally:
        resource.setrlimit(which, limits)
    assert what_is_held() == before, (what_is_held(), before)
    print(re.sub(r"\d+", "N", re.sub(r"unix:\S+", "ADDRESS", outcome.splitlines()[0]))[:200])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--one", nargs=2, metavar=("KIND", "SPARE"), help="try only this limit")
    if one := parser.parse_args().one:
        logging.getLogger("meshcore").setLevel(logging.ERROR)
        return anyio.run(try_it, one[0], int(one[1]), backend="trio")
    has_failed = False
    for kind, (spares, _) in LIMITS.items():
        outcomes = collections.defaultdict(list)
        for spare in spares:
            command = [sys.executable, __file__, "--one", kind, str(spare)]
            done = subprocess.run(command, capture_output=True, text=True, timeout=60)
            has_failed |= bool(done.returncode)
            said = f"WRONG: {done.stderr[-600:]}" if done.returncode else done.stdout.strip()
            outcomes[said].append(spare)
        for said, some in outcomes.items():
            print(f"{kind}, {', '.join(map(str, some))} spare: {said}", flush=True)
    return has_failed


if __name__ == "__main__":
    raise SystemExit(main())
