"""Start hosts in network namespaces, with four processes each, and cast and call on them all.

Run it as root, from the top of the checkout: `python -m tests.bench.hosts`.
"""

import os
import pathlib
import re
import statistics
import subprocess
import sys
import time

import trio

import meshcore
from meshcore.launch import Command
from tests.launch.network import network


class Echo(meshcore.Actor):
    @meshcore.endpoint
    async def echo(self, value):
        return value


def megabytes_of_descendants(pid):
    """Proportional set sizes, so that a shared page counts once."""
    total = 0
    for children in pathlib.Path(f"/proc/{pid}/task").glob("*/children"):
        for child in children.read_text().split():
            rollup = pathlib.Path(f"/proc/{child}/smaps_rollup").read_text()
            total += int(re.search(r"Pss:\s*(\d+)", rollup)[1]) / 1e3
            total += megabytes_of_descendants(child)
    return total


async def describe(node, operation):
    """The medians of its time, and of what it costs the owner."""

    def read():
        now = node.statistics()
        messages = now.messages_sent + now.messages_received
        return time.perf_counter(), messages, now.bytes_sent + now.bytes_received

    rows = []
    for _ in range(21):
        before = read()
        await operation()
        rows.append([b - a for a, b in zip(before, read(), strict=True)])
    seconds, messages, size = map(statistics.median, zip(*rows, strict=True))
    return f"{seconds * 1e3:.1f} ms; the owner's {messages} messages have {size:,} bytes"


async def main(hosts):
    async def cast_and_flush():
        await mesh.cast(Echo.echo, 1)
        await mesh.flush()

    began, launcher = time.perf_counter(), Command("ip netns exec {host}", hosts, timeout=300)
    async with meshcore.open_procs(4 * len(hosts), launcher=launcher) as procs:
        mesh = await procs.spawn(Echo)
        assert list(await mesh.call(Echo.echo, 1)) == [1] * len(mesh)
        print(f"{len(hosts)} hosts, {len(mesh)} processes")
        print(f"  first reply from all  {time.perf_counter() - began:.1f} s")
        print(f"  a cast and a flush  {await describe(procs.node, cast_and_flush)}")
        print(f"  a call  {await describe(procs.node, lambda: mesh.call(Echo.echo, 1))}")
        print(f"  memory, without the owner's  {megabytes_of_descendants(os.getpid()):,.0f} MB")
        began = time.perf_counter()
    print(f"  leaving  {time.perf_counter() - began:.1f} s")


def time_the_floor(hosts):
    """Any design pays for an interpreter on each host, and ours for these libraries."""
    source = "import gc, os; gc.disable(); import anyio, msgspec, trio; os._exit(0)"
    began = time.perf_counter()
    commands = (["ip", "netns", "exec", host, sys.executable, "-c", source] for host in hosts)
    assert not any(process.wait() for process in list(map(subprocess.Popen, commands)))
    print(f"  floor: Python, trio, anyio and msgspec  {time.perf_counter() - began:.1f} s")


if __name__ == "__main__":
    for size in (8, 64):
        with network(size) as hosts:
            trio.run(main, list(hosts))
            time_the_floor(hosts)
