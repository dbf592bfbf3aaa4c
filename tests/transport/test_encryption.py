"""What a TCP link has by default (G2, G10)."""

import contextlib
import random
import socket
import sys

import anyio
import attrs
import numpy as np
import pytest

import meshcore
from meshcore import AuthenticationError, Config, ProtocolError
from meshcore._base.address import TcpAddress, parse_address
from meshcore._transport import handshaker, link, tls
from meshcore._transport.certificates import Certificates, own_identity
from meshcore._transport.sockets import SocketNetwork
from tests.bulk.samples import MB, noise
from tests.support import Worker, run_program
from tests.transport.relay import DOWN, UP, relay_to

CLEAR = Config(encrypt=False)
on_trio = pytest.mark.parametrize("anyio_backend", ["trio"])


@contextlib.asynccontextmanager
async def relayed(config=None):
    """The client plays another host, so that it redials by the relay too."""
    async with meshcore.open_node("127.0.0.1:0", config) as server:
        await server.options(name="w").spawn(Worker)
        async with relay_to(server.address) as relay, meshcore.open_node(config=config) as client:
            remoting = client._core.remoting
            remoting.ref = type(remoting.ref)(
                remoting.ref.id, "elsewhere", "elsewhere", remoting.ref.pid
            )
            yield relay, client


@pytest.mark.anyio
@pytest.mark.parametrize("config", [None, CLEAR])
async def test_whoever_is_on_the_way_can_read_only_after_the_opt_out(config):
    async with relayed(config) as (relay, client):
        worker = await client.lookup(relay.address, "w")
        for value in ["a small secret", b"a large secret" * 100_000]:
            assert await worker.call_one("echo", value) == value
    for text in [b"a small secret", b"a large secret", b"elsewhere"]:
        assert relay.shows(text) == (config is CLEAR)


@pytest.mark.anyio
@on_trio
@pytest.mark.parametrize("way", [UP, DOWN])
async def test_an_altered_byte_in_a_handshake_costs_one_more_attempt(way, monkeypatch):
    monkeypatch.setattr(tls, "HANDSHAKE_STALL", 0.05)
    monkeypatch.setattr(handshaker, "HANDSHAKE_TIMEOUT", 0.3)
    async with relayed() as (relay, client):
        await client.lookup(relay.address, "w")
        length, before = len(relay.seen[way]), relay.connections
        places = [*range(6), *random.Random(0).sample(range(length - 50), 14)]
        for place in places:
            async with meshcore.open_node() as other, relay_to(relay.address) as second:
                second.alter(way, place)
                worker = await other.lookup(second.address, "w", timeout=20)
                assert (await worker.call_one("echo", place), second.pending) == (place, None)
        assert relay.connections - before > 1.5 * len(places)


@pytest.mark.anyio
@pytest.mark.parametrize("way", [UP, DOWN])
async def test_an_altered_byte_in_a_message_breaks_the_link_and_loses_nothing(
    way, monkeypatch, caplog
):
    monkeypatch.setattr(link, "_STALL", 0.01)
    # The fourth byte is the top of a record's length, so that record seems never to end.
    changes = [(place, mask) for place in (0, 3, 4, 5, 40) for mask in (0x01, 0x20)]
    async with relayed() as (relay, client):
        worker = await client.lookup(relay.address, "w")
        for number, (place, mask) in enumerate(changes):
            await worker.call_one("echo", None)
            before = relay.connections
            relay.alter(way, place, mask)
            assert await worker.call_one("run", lambda w, n: w.log.append(n) or n, number) == number
            assert relay.connections == before + 1
        relay.alter(way, 2 * MB)
        assert np.array_equal(await worker.call_one("echo", noise(5 * MB)), noise(5 * MB))
        assert relay.pending is None
        assert await worker.call_one("read_log") == list(range(len(changes)))
    assert "bytes were altered" in caplog.text


@pytest.mark.anyio
async def test_a_record_that_is_only_late_breaks_nothing(monkeypatch):  # G8
    monkeypatch.setattr(link, "_STALL", 0.01)
    async with relayed() as (relay, client):
        worker = await client.lookup(relay.address, "w")
        (peer,) = [each for each in client._core.remoting.peers.values() if each.links]
        connection, sock = peer.links[0]._connection, peer.links[0]._connection.socket

        class Slow:
            """It takes ten bytes, and then no more until the server has asked for them."""

            fileno, recv, close = sock.fileno, sock.recv, sock.close
            room, heard = 10, len(relay.seen[DOWN])

            def send(self, data, flags):
                if len(relay.seen[DOWN]) > self.heard + tls.LONGEST_RECORD:
                    return sock.send(data, flags)
                room, self.room = self.room, 0
                return sock.send(data[:room], flags)

        connection.socket = Slow()
        assert (await worker.call_one("echo", 1), relay.connections) == (1, 1)


@pytest.mark.anyio
async def test_a_relay_that_has_its_own_tls_with_each_end_is_refused():
    async def pour(source, sink):
        with contextlib.suppress(OSError):
            while data := await source.receive():
                await sink.send_all(data)

    async def stand_between(target):
        with (
            contextlib.closing(await listener.accept()) as near,
            contextlib.closing(await network.connect(target)) as far,
        ):
            await near.secure(dialler=False)
            await far.secure(dialler=True)
            async with anyio.create_task_group() as group:
                group.start_soon(pour, near, far)
                group.start_soon(pour, far, near)

    network, another = SocketNetwork(30), own_identity.__wrapped__()
    network._certificates._acceptor = another
    with contextlib.closing(network.listen(TcpAddress("127.0.0.1", 0))) as listener:
        async with (
            meshcore.open_node("127.0.0.1:0") as server,
            meshcore.open_node() as client,
            anyio.create_task_group() as group,
        ):
            await server.options(name="w").spawn(Worker)
            group.start_soon(stand_between, parse_address(server.address))
            with pytest.raises(AuthenticationError, match="different key"):
                await client.lookup(str(listener.address), "w", timeout=20)
            group.cancel_scope.cancel()


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("of_server", "of_client", "text"),
    [(CLEAR, None, "peer does not encrypt"), (None, CLEAR, "peer encrypts")],
)
async def test_neither_end_can_be_talked_into_the_others_setting(of_server, of_client, text):
    async with (
        meshcore.open_node("127.0.0.1:0", of_server) as server,
        meshcore.open_node(config=of_client) as client,
    ):
        await server.options(name="w").spawn(Worker)
        with pytest.raises(ProtocolError, match=rf"{text}.*Config\.encrypt"):
            await client.lookup(server.address, "w", timeout=20)
        assert await client.lookup(str(server._core.remoting.ref.unix), "w")


@pytest.mark.anyio
async def test_the_first_release_is_named_and_is_told_which_this_is():
    greeting = b"meshcore\x01\x00" + bytes(sys.version_info[:2]) + bytes(48)

    async def greet(stream):
        async with stream:
            await stream.send(greeting)
            return await stream.receive()

    async with (
        meshcore.open_node("127.0.0.1:0") as node,
        await anyio.create_tcp_listener(local_host="127.0.0.1") as old,
        anyio.create_task_group() as group,
    ):
        group.start_soon(old.serve, greet)
        with pytest.raises(ProtocolError, match="speaks protocol version 1 and this process 2"):
            await node.lookup(f"127.0.0.1:{old.extra(anyio.abc.SocketAttribute.local_port)}", "w")
        answer = await greet(await anyio.connect_tcp(*node.address.split(":")))
        assert answer.startswith(b"meshcore\x02\x00") and len(answer) >= 12
        group.cancel_scope.cancel()


@pytest.mark.anyio
@on_trio
@pytest.mark.parametrize("seed", range(10))
async def test_bytes_arrive_as_they_were_sent_however_they_are_cut_up(seed):
    chance, sent, got = random.Random(seed), noise(3 * MB, seed).tobytes(), bytearray()
    sizes = [1, 100, 16_383, 16_384, 16_385, 200_000]
    with contextlib.ExitStack() as stack:
        ends = []
        for sock in socket.socketpair():
            stack.enter_context(sock).setblocking(False)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, chance.choice([5000, 500_000]))
            ends.append(tls.TlsConnection(sock, Certificates(None)))
        writer, reader = ends
        async with anyio.create_task_group() as group:
            group.start_soon(lambda: writer.secure(dialler=True))
            await reader.secure(dialler=False)
        start = end = 0
        while len(got) < len(sent):
            end = min(len(sent), max(end, start + chance.choice(sizes)))
            start += writer.send_nowait(memoryview(sent)[start:end])
            if chance.random() < 0.3:
                got += reader.receive_nowait() or b""
            else:
                room = memoryview(bytearray(chance.choice(sizes)))
                got += room[: reader.receive_into_nowait(room) or 0]
    assert got == sent


def test_one_host_never_imports_the_library(tmp_path):
    source = """
        import sys, trio, meshcore

        class Asked(meshcore.Actor):
            @meshcore.endpoint
            async def has_it(self):
                return "cryptography" in sys.modules

        async def main():
            async with meshcore.open_procs(1) as procs:
                asked = await procs.spawn(Asked)
                print(await asked.call_one("has_it"), "cryptography" in sys.modules)

        trio.run(main)
    """
    assert run_program(tmp_path, source)[0] == "False False\n"


@pytest.mark.anyio
async def test_settings_that_contradict_are_named():
    with pytest.raises(meshcore.UsageError, match="True or False, not 'no'"):
        Config(encrypt="no")
    with pytest.raises(meshcore.UsageError, match="both tls= and encrypt=False"):
        attrs.evolve(CLEAR, tls=meshcore.TLS(cert="a", ca="b"))
    async with meshcore.open_node():
        with pytest.raises(meshcore.UsageError, match=r"Config\.encrypt must be the same"):
            async with meshcore.open_procs(1, config=CLEAR):
                pass
