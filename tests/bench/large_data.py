"""One path for large data: its speed, and what a first transfer of 1 GiB does to other work."""

import contextlib
import os
import statistics
import subprocess
import sys
import time

import anyio
import jobs
import numpy

import meshcore
from meshcore.launch import Local

BYSTANDER = """
import select, time
print(flush=True)
longest, last = 0, time.perf_counter()
while not select.select([0], [], [], 0.002)[0]:
    longest, last = max(longest, (now := time.perf_counter()) - last), now
print(longest * 1e3)
"""


class Receiver(meshcore.Actor):
    @meshcore.endpoint
    async def last(self, array):
        return int(array[-1])

    @meshcore.endpoint
    async def read_all(self, array):
        array.view("u8").sum()
        return int(array[-1])

    @meshcore.endpoint
    async def borrow(self, loan):
        times = []
        for _ in range(300):
            start = time.perf_counter()
            async with loan.borrow() as array:
                assert array[-1] == 1
            del array
            times.append(time.perf_counter() - start)
        return statistics.median(times) * 1e6


async def longest_during(transfer, operation):
    """The longest that `operation` takes, in milliseconds, when it is repeated throughout."""
    longest = 0.0

    async def repeat():
        nonlocal longest
        while True:
            start = time.perf_counter()
            await operation()
            longest = max(longest, time.perf_counter() - start)

    async with anyio.create_task_group() as group:
        group.start_soon(repeat)
        await anyio.sleep(0.05)  # the copy has no checkpoint, so it would be over before that began
        await transfer()
        await anyio.sleep(0.5)  # giving the memory back counts too
        group.cancel_scope.cancel()
    return longest * 1e3


@contextlib.contextmanager
def bystander(results, job):
    """A control: the longest that an idle process's nap of 2 ms takes meanwhile."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", BYSTANDER], **pipes) as process:
        process.stdout.readline()
        yield
        results[job] = float(process.communicate()[0])


async def main(path):
    os.environ["UCX_TLS"] = "tcp"
    launcher, results = Local(1 if path == "shm" else 2), {}
    # In clear, like the plain TCP that it is set against. encryption.py has what TLS costs.
    bulk = "ucx" if path == "ucx" else "auto"
    config = meshcore.Config(bulk=bulk, pool_bytes=256 << 20, encrypt=False)
    async with meshcore.open_procs(2, launcher=launcher, config=config) as procs:
        one, other = [(await procs.spawn(Receiver))[0] for _ in range(2)]
        job, method = (
            ("array, summed", Receiver.read_all)
            if path == "shm"
            else ("array between hosts", Receiver.last)
        )
        results[job] = await jobs.gigabytes_a_second(lambda array: one.call_one(method, array))

        huge = numpy.ones(1 << 30, "u1")  # too large for the pool, so every page is fresh
        for job, operation in [
            ("turn", lambda: anyio.sleep(0.0002)),
            ("call", lambda: other.call_one(Receiver.last, [1])),
        ]:
            with bystander(results, f"longest nap beside that {job}"):
                results[f"longest {job} during 1 GiB"] = await longest_during(
                    lambda: one.call_one(Receiver.last, huge), operation
                )
        assert procs.node.statistics().bytes_by_path[path] > 2 << 30

        for job, size in [("borrow 1 MiB", 1 << 20), ("borrow 1 GiB", 1 << 30)] * (path == "shm"):
            array = meshcore.shared_empty(size, "u1")
            array[:] = 1
            async with meshcore.lend(array) as loan:
                results[job] = await one.call_one(Receiver.borrow, loan)
    jobs.report(results)


anyio.run(main, sys.argv[1], backend="trio")
