"""A bare request and reply on anyio over trio: pickles on a Unix socket, and brief polling.

It has no numbering, mailbox, cancellation or failure handling. It shows what those cost. Its way
to pass an array is one memcpy, into memory that is already in use.
"""

import itertools
import os
import pickle
import select
import socket
import struct
import time

import anyio
import jobs

HEADER = struct.Struct("<IQ")
POLL = 200e-6


def send(sock, id, value):
    body = pickle.dumps(value)
    sock.sendall(HEADER.pack(len(body), id) + body)


async def read_until_closed(socks, on_message):
    buffers = {sock.fileno(): (sock, bytearray()) for sock in socks}
    with select.epoll() as epoll:
        for sock in socks:
            epoll.register(sock, select.EPOLLIN)
        until = 0
        while True:
            await (
                anyio.lowlevel.checkpoint()
                if time.perf_counter() < until
                else anyio.wait_readable(epoll.fileno())
            )
            events = epoll.poll(0)
            for fd, _ in events:
                sock, buffer = buffers[fd]
                if not (data := sock.recv(1 << 16)):
                    return
                buffer += data
                while len(buffer) >= HEADER.size:
                    size, id = HEADER.unpack_from(buffer)
                    if len(buffer) < HEADER.size + size:
                        break
                    on_message(sock, id, pickle.loads(buffer[HEADER.size : HEADER.size + size]))
                    del buffer[: HEADER.size + size]
                until = time.perf_counter() + POLL
            if not events:
                os.sched_yield()


async def main(socks):
    ids, pending = itertools.count(), {}

    def on_reply(sock, id, value):
        replies, wanted, done = pending[id]
        replies.append(value)
        if len(replies) == wanted:
            done.set()

    async def call(targets):
        id, replies, done = next(ids), [], anyio.Event()
        pending[id] = (replies, len(targets), done)
        for sock in targets:
            send(sock, id, 1)
        await done.wait()
        del pending[id]
        return replies

    async def call_one():
        return (await call(socks[:1]))[0]

    copies = []

    async def memcpy(array):
        copies[:] = copies or [array.copy()]
        copies[0][:] = array
        return copies[0][-1]

    async with anyio.create_task_group() as group:
        group.start_soon(read_until_closed, socks, on_reply)
        await jobs.measure(call_one, lambda: call(socks), jobs.on_anyio, memcpy)
        group.cancel_scope.cancel()


def start_server(others):
    ours, theirs = socket.socketpair()
    if os.fork() == 0:
        for sock in [ours, *others]:
            sock.close()
        anyio.run(read_until_closed, [theirs], send, backend="trio")
        os._exit(0)
    theirs.close()
    return ours


servers = []
for _ in range(jobs.PROCS):
    servers.append(start_server(servers))
anyio.run(main, servers, backend="trio")
