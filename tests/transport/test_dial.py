"""G5, on the virtual clock with a scripted network, and then on real sockets."""

import errno
import random
import socket
import struct

import anyio
import pytest
import trio

import meshcore
from meshcore._base.address import TcpAddress
from meshcore._base.deadline import Deadline
from meshcore._transport.dial import Dialler
from meshcore._transport.sockets import SocketNetwork
from tests.support import AMPLE


class Scripted(SocketNetwork):
    """Each address is a function that is given the time."""

    def __init__(self, **addresses):
        self.addresses, self.attempts, self.closed = addresses, [], []

    async def resolve(self, address):
        return [TcpAddress(name, address.port) for name in self.addresses]

    async def connect(self, address):
        self.attempts.append(trio.current_time())
        await self.addresses[address.host](trio.current_time())
        return self

    def close(self):
        self.closed.append(trio.current_time())


async def refuse(now):
    raise ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused")


async def swallow(now):
    await trio.sleep_forever()


async def accept(now):
    pass


async def greet(connection):
    return "hello"


def dial(network, timeout, greet=greet, seed=0):
    dialler = Dialler(network, random.Random(seed), TcpAddress("name", 1), greet)
    return dialler.dial(Deadline.after(timeout), "Is it there?")


@pytest.mark.trio
@pytest.mark.parametrize(
    ("answer", "last"), [(refuse, "connection refused"), (swallow, "no answer")]
)
async def test_the_deadline_is_exact_and_says_what_was_tried(autojump_clock, answer, last):
    network = Scripted(a=answer)
    with pytest.raises(meshcore.ConnectTimeout) as caught:
        await dial(network, 30)
    assert trio.current_time() == 30
    assert isinstance(caught.value, TimeoutError)
    assert str(caught.value) == (
        f"no connection to name:1 within 30 s ({len(network.attempts)} attempts, last: {last}). "
        "Is it there?"
    )


@pytest.mark.trio
async def test_an_address_that_swallows_packets_hides_none_that_answers(autojump_clock):
    async def late(now):
        await (refuse if now < 1 else accept)(now)

    await dial(Scripted(a=swallow, b=late), 30)
    assert 1 <= trio.current_time() <= 1.5


@pytest.mark.trio
async def test_no_timeout_waits_for_ever_with_a_jittered_back_off(autojump_clock):
    async def late(now):
        await (refuse if now < 600 else accept)(now)

    network = Scripted(a=late)
    await dial(network, None)
    pauses = [b - a for a, b in zip(network.attempts, network.attempts[1:], strict=False)]
    assert pauses[0] < 0.01
    assert 0.25 <= min(pauses[10:]) < max(pauses[10:]) <= 0.5


@pytest.mark.trio
async def test_the_callers_scope_wins_and_nothing_stays_open(autojump_clock):
    network = Scripted(a=accept)
    with trio.move_on_after(5) as scope:
        await dial(network, 5, greet=swallow)
    assert scope.cancelled_caught
    assert network.closed == [5]


async def serve_badly(listener, how):
    held = []
    try:
        while True:
            await anyio.wait_readable(listener)
            held.append(listener.accept()[0])
            if how == "reset":
                held[-1].setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                held.pop().close()
            elif how == "http":
                held[-1].send(b"HTTP/1.1 400 Bad Request\r\n\r\n")
    finally:
        for sock in held:
            sock.close()


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("how", "error", "text"),
    [
        (
            "refuse",
            meshcore.ConnectTimeout,
            rf"within {AMPLE} s \(\d+ attempts, last: connection refused",
        ),
        ("reset", meshcore.ConnectTimeout, rf"within {AMPLE} s \(\d+ attempts"),
        (
            "silence",
            meshcore.ConnectTimeout,
            "1 attempt, last: connected, but the peer said nothing",
        ),
        ("http", meshcore.ProtocolError, "not a meshcore node"),
    ],
)
async def test_a_real_server_that_misbehaves(how, error, text):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        async with meshcore.open_node() as node, anyio.create_task_group() as group:
            if how != "refuse":
                listener.listen()
                group.start_soon(serve_badly, listener, how)
            with pytest.raises(error, match=text):
                await node.lookup(f"127.0.0.1:{listener.getsockname()[1]}", "x", timeout=AMPLE)
            group.cancel_scope.cancel()
