"""meshcore's store, or torch's, with the server in a process of its own.

The 1,000 clients are meshcore's either way, since each of torch's would need a thread.
"""

import contextlib
import resource
import socket
import struct
import subprocess
import sys
import time

import anyio
import jobs

import meshcore
from meshcore.store import open_store, open_store_server
from meshcore.sync import open_barrier

PORT, CLIENTS = 29500, 1000
ADDRESS = f"127.0.0.1:{PORT}"
CONFIG = meshcore.Config(encrypt=False)  # as torch's is


async def serve(whose):
    """It is ready to listen once it has printed a line, and does so when it has read one."""
    if whose == "torch":
        from torch.distributed import TCPStore
    print(flush=True)
    sys.stdin.readline()
    if whose == "torch":
        _server = TCPStore("127.0.0.1", PORT, is_master=True, wait_for_workers=False)
        sys.stdin.read()
    else:
        async with open_store_server(ADDRESS, config=CONFIG):
            await anyio.wait_readable(sys.stdin.fileno())


async def crowd(name, before=None):
    """Milliseconds from the end of `before` until every client has passed a barrier."""

    async def client(rank):
        async with open_store(ADDRESS, config=CONFIG) as store:
            await store.barrier(name, rank, CLIENTS)

    async with anyio.create_task_group() as group:
        for rank in range(CLIENTS):
            group.start_soon(client, rank)
        if before:
            await before()
        start = time.perf_counter()
    return (time.perf_counter() - start) * 1e3


async def overshoot():
    """The most, in milliseconds, by which any kind of `timeout=3` ends late."""
    late = []

    async def time_out(wait):
        start = time.perf_counter()
        with contextlib.suppress(meshcore.ConnectTimeout, meshcore.BarrierTimeout):
            await wait()
        late.append(time.perf_counter() - start - 3)

    async def connect(sock):
        await time_out(open_store(f"127.0.0.1:{sock.getsockname()[1]}", timeout=3).__aenter__)

    async def reset_each(listener):
        while True:
            await anyio.wait_readable(listener)
            with listener.accept()[0] as sock:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    refusing, resetting, silent = socks = [socket.socket() for _ in range(3)]
    refusing.bind(("127.0.0.1", 0))
    for sock in (resetting, silent):
        sock.bind(("127.0.0.1", 0))
        sock.listen()
    async with (
        open_store(ADDRESS, config=CONFIG) as store,
        meshcore.open_procs(1) as procs,
        open_barrier(2, proc=procs) as barrier,
        anyio.create_task_group() as background,
    ):
        background.start_soon(reset_each, resetting)
        async with anyio.create_task_group() as group:
            for sock in socks:
                group.start_soon(connect, sock)
            group.start_soon(time_out, lambda: store.barrier("never", 0, 2, timeout=3))
            group.start_soon(time_out, lambda: barrier.wait(0, timeout=3))
        background.cancel_scope.cancel()
    assert min(late) >= 0
    return max(late) * 1e3


async def main(whose):
    results = {}
    with subprocess.Popen(
        [sys.executable, __file__, whose, "serve"], stdin=-1, stdout=-1
    ) as server:
        server.stdout.readline()

        async def start_the_server():
            await anyio.sleep(1)
            server.stdin.write(b"\n")
            server.stdin.flush()

        results["1,000 clients, early"] = await crowd("early", start_the_server)
        results["1,000 clients, late"] = await crowd("late")
        async with open_store(ADDRESS, config=CONFIG) as store:
            add, get = store.add, store.get
            if whose == "torch":
                from torch.distributed import TCPStore

                theirs = TCPStore("127.0.0.1", PORT)

                async def add(key, amount):
                    return theirs.add(key, amount)

                async def get(key):
                    return theirs.get(key)

            results["store add"] = await jobs.microseconds_each(lambda: add("n", 1))
            results["store get"] = await jobs.microseconds_each(lambda: get("n"))
        if whose == "meshcore":
            results["past a deadline"] = await overshoot()
    jobs.report(results)


resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
anyio.run(serve if sys.argv[2:] else main, sys.argv[1], backend="trio")
