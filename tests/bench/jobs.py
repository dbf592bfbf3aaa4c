"""The jobs that every contender does, timed in the same way.

A contender is a script that calls `measure` with two async functions, and prints what it gives.
"""

import json
import pathlib
import time

PROCS = 4
TASKS = 64
SECONDS = 1.5
ARRAY_BYTES = 64 << 20


async def microseconds_each(operation):
    for _ in range(200):
        await operation()
    count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < SECONDS:
        await operation()
        count += 1
    return elapsed / count * 1e6


async def per_second_from_many_tasks(operation, run_tasks):
    count, start = 0, time.perf_counter()

    async def keep_going():
        nonlocal count
        while time.perf_counter() - start < SECONDS:
            await operation()
            count += 1

    await run_tasks([keep_going] * TASKS)
    return count / (time.perf_counter() - start)


async def gigabytes_a_second(send):
    """`send` passes an array to something that gives back its last item."""
    import numpy  # only now, or it would count towards the start

    array = numpy.ones(ARRAY_BYTES, "u1")
    for _ in range(12):
        await send(array)
    count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < SECONDS:
        count += 1
        array[-1] = count % 256
        assert await send(array) == count % 256
    return count * ARRAY_BYTES / elapsed / 1e9


def cpu_seconds(pid):
    threads = pathlib.Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(stat.read_text().split()[0]) for stat in threads) / 1e9


async def on_asyncio(functions):
    import asyncio

    await asyncio.gather(*(function() for function in functions))


async def on_anyio(functions):
    import anyio

    async with anyio.create_task_group() as group:
        for function in functions:
            group.start_soon(function)


async def measure(call_one, call_all, run_tasks, send_array, **more):
    """`call_one` and `call_all` each send 1 to an async endpoint, and give back its reply."""
    assert await call_all() == [1] * PROCS
    results = {"first reply at": time.time()}
    assert await call_one() == 1
    results["one call"] = await microseconds_each(call_one)
    results["64 tasks"] = await per_second_from_many_tasks(call_one, run_tasks)
    results["call on 4"] = await microseconds_each(call_all)
    for name, job in more.items():
        results[name] = await job()
    results["array"] = await gigabytes_a_second(send_array)
    report(results)


def report(results):
    print("RESULTS", json.dumps(results), flush=True)
