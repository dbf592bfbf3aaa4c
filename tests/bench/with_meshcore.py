import os
import signal
import sys
import time

import anyio
import jobs

import meshcore


class Echo(meshcore.Actor):
    @meshcore.endpoint
    async def echo(self, value):
        return value

    @meshcore.endpoint
    async def last(self, array):
        return int(array[-1])

    @meshcore.endpoint
    async def pid(self):
        return os.getpid()


class Plain(meshcore.Actor):
    @meshcore.endpoint
    def echo(self, value):
        return value


async def main():
    async with meshcore.open_procs(jobs.PROCS) as procs:
        mesh = await procs.spawn(Echo)
        one = mesh[0]

        async def call_one():
            return await one.call_one(Echo.echo, 1)

        async def call_all():
            return list(await mesh.call(Echo.echo, 1))

        async def plain_call():
            plain = await procs[0].spawn(Plain)
            each = await jobs.microseconds_each(lambda: plain.call_one(Plain.echo, 1))
            await plain.aclose()
            return each

        async def casts():
            count, start = 0, time.perf_counter()
            while time.perf_counter() - start < jobs.SECONDS:
                await one.cast(Echo.echo, 1)
                count += 1
            await one.flush()
            return count / (time.perf_counter() - start)

        async def idle_cpu():
            pid = await one.call_one(Echo.pid)
            before = jobs.cpu_seconds(pid)
            await anyio.sleep(2)
            return (jobs.cpu_seconds(pid) - before) / 2 * 100

        async def idle_memory():
            with open(f"/proc/{await one.call_one(Echo.pid)}/statm") as statm:
                return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6

        await jobs.measure(
            call_one,
            call_all,
            jobs.on_anyio,
            lambda array: one.call_one(Echo.last, array),
            cpu=idle_cpu,
            memory=idle_memory,
            kill=kill_to_error,
            **{"plain call": plain_call, "casts": casts, "start 64": start_many},
        )


async def start_many():
    """Milliseconds from asking for 64 processes until each has replied."""
    start = time.perf_counter()
    async with meshcore.open_procs(64) as procs:
        await (await procs.spawn(Echo)).call(Echo.echo, 1)
        return (time.perf_counter() - start) * 1e3


async def kill_to_error():
    """Milliseconds from SIGKILL until a pending call has failed."""
    async with meshcore.open_procs(1, on_failure=lambda failure: None) as procs:
        mesh = await procs.spawn(Echo)
        pid = await mesh.call_one(Echo.pid)
        os.kill(pid, signal.SIGSTOP)  # so that the call is still pending

        async def kill():
            nonlocal killed_at
            await anyio.sleep(0.1)
            killed_at = time.perf_counter()
            os.kill(pid, signal.SIGKILL)

        killed_at = None
        async with anyio.create_task_group() as group:
            group.start_soon(kill)
            (outcome,) = await mesh.try_call(Echo.echo, 1)
            assert isinstance(outcome, meshcore.ActorDied)
            return (time.perf_counter() - killed_at) * 1e3


anyio.run(main, backend=sys.argv[1])
