"""Round trips of the messages that real jobs send, to a process that sends each straight back.

The Pipe is `multiprocessing`'s, with a child that loops on `recv` and `send`. It pickles tensors
as the standard library does, since torch's own reducers would move each to shared memory, where the
receiver's writes would reach the sender. Ray's NumPy arrays arrive read-only.
"""

import pickle
import sys
import time

import jobs
import numpy
import torch

ITEMS = 2000  # in a stream
MESSAGES = {
    "4 KiB array": lambda: numpy.ones(1 << 10, "f4"),
    "64 KiB array": lambda: numpy.ones(16 << 10, "f4"),
    "512 KiB array": lambda: numpy.ones(128 << 10, "f4"),
    "4 KiB tensor": lambda: torch.ones(1 << 10),
    "batch": lambda: {
        "observations": numpy.ones((256, 512), "f4"),
        "actions": numpy.ones((256, 16), "f4"),
        **{name: numpy.ones(256, "f4") for name in ("rewards", "values", "advantages")},
        "done": numpy.zeros(256, bool),
    },
    "batch of frames": lambda: {
        "observations": numpy.ones((64, 4, 84, 84), "u1"),
        **{name: numpy.ones(64, "f4") for name in ("actions", "rewards", "values")},
    },
    "state dict": lambda: {f"layer{at}.weight": torch.ones(16, 16) for at in range(2000)},
}


async def microseconds_each(operation, *args):
    """As in `jobs`, but it warms up by time, since some of these take a second."""
    for seconds in (0.2, jobs.SECONDS / 2):
        count, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds:
            await operation(*args)
            count += 1
    return elapsed / count * 1e6


async def measure(echo, read_stream):
    results = {}
    for job, make in MESSAGES.items():
        message = make()
        assert len(await echo(message)) == len(message)
        results[job] = await microseconds_each(echo, message)
    assert await read_stream() == ITEMS
    results["stream item"] = await microseconds_each(read_stream) / ITEMS
    return results


def without_a_loop(coroutine):
    """For a contender that blocks, and so never suspends."""
    try:
        coroutine.send(None)
    except StopIteration as done:
        return done.value
    raise AssertionError("it suspended")


def with_meshcore():
    import trio

    import meshcore

    class Echo(meshcore.Actor):
        @meshcore.endpoint
        async def echo(self, value):
            return value

        @meshcore.endpoint
        async def count(self):
            for number in range(ITEMS):
                yield number

    async def awaiting():
        async def read_stream():
            async with one.stream_one(Echo.count) as items:
                return len([item async for item in items])

        async with meshcore.open_procs(1) as procs:
            one = await procs.spawn(Echo)
            results = await measure(lambda value: one.call_one(Echo.echo, value), read_stream)
            return results | {"awaited call": await microseconds_each(one.call_one, Echo.echo, 1)}

    async def call(one):
        one.call_one(Echo.echo, 1)

    results = trio.run(awaiting)
    with meshcore.open_procs(1) as procs:
        results["blocking call"] = without_a_loop(microseconds_each(call, procs.spawn(Echo)))
    return results


def with_pipe():
    import multiprocessing

    def serve():
        while (message := pickle.loads(far.recv_bytes())) is not None:
            for reply in range(ITEMS) if isinstance(message, str) else [message]:
                far.send_bytes(pickle.dumps(reply, 5))

    async def echo(value):
        near.send_bytes(pickle.dumps(value, 5))
        return pickle.loads(near.recv_bytes())

    async def read_stream():
        near.send("count")
        return len([near.recv() for _ in range(ITEMS)])

    bytes(16 << 20)  # once this is freed, glibc stops giving back the Pipe's buffers after each use
    near, far = multiprocessing.Pipe()
    multiprocessing.get_context("fork").Process(target=serve, daemon=True).start()
    results = without_a_loop(measure(echo, read_stream))
    return results | {"blocking call": without_a_loop(microseconds_each(echo, 1))}


def with_ray():
    import ray

    @ray.remote(num_cpus=0)
    class Echo:
        def echo(self, value):
            return value

        def count(self):
            yield from (number for number in range(ITEMS))  # Ray steps it by `send`

    async def echo(value):
        return ray.get(actor.echo.remote(value))

    async def read_stream():
        return len([ray.get(item) for item in actor.count.remote()])

    ray.init(include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=500_000_000)
    actor = Echo.remote()
    results = without_a_loop(measure(echo, read_stream))
    results["blocking call"] = without_a_loop(microseconds_each(echo, 1))
    ray.shutdown()
    return results


jobs.report({"meshcore": with_meshcore, "pipe": with_pipe, "ray": with_ray}[sys.argv[1]]())
