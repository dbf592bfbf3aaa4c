"""The floor between hosts: blocking sockets, straight from one array into another."""

import asyncio
import os
import socket

import jobs
import numpy


def serve(listener):
    connection, _ = listener.accept()
    room = memoryview(numpy.ones(jobs.ARRAY_BYTES, "u1"))
    while connection.recv_into(room, 0, socket.MSG_WAITALL):
        connection.send(room[-1:])


async def send(array):
    connection.sendall(array)
    return connection.recv(1)[0]


with socket.create_server(("127.0.0.1", 0)) as listener:
    if os.fork() == 0:
        serve(listener)
        os._exit(0)
    with socket.create_connection(listener.getsockname()) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        jobs.report({"array between hosts": asyncio.run(jobs.gigabytes_a_second(send))})
os.wait()
