import os
import select
import socket
import struct

import numpy as np
import pytest
import trustme

import meshcore
from meshcore import TLS, AuthenticationError, Config
from meshcore._base.address import TcpAddress
from meshcore._transport.sockets import SocketNetwork
from meshcore._transport.tls import refusals
from meshcore.launch import Local
from tests.bulk.samples import MB, noise
from tests.support import Worker
from tests.transport.relay import relay_to

pytestmark = pytest.mark.anyio


def issue(folder, name, ca, trusted=None):
    ca.issue_cert(name).private_key_and_cert_chain_pem.write_to_path(folder / name)
    (trusted or ca).cert_pem.write_to_path(folder / f"{name}.ca")
    return Config(tls=TLS(cert=folder / name, ca=folder / f"{name}.ca"))


async def test_a_mesh_on_several_hosts_works_under_tls_with_data_of_any_size(tmp_path):
    config = issue(tmp_path, "a", trustme.CA())
    async with meshcore.open_procs(3, launcher=Local(3), config=config) as procs:
        mesh = await procs.spawn(Worker)
        for size in (1, 16_380, 70_000, 250_000, MB + 1, 20 * MB):
            assert all(
                np.array_equal(got, noise(size)) for got in await mesh.call("echo", noise(size))
            )


@pytest.mark.parametrize("has_tls", [False, True])
async def test_whoever_is_on_the_way_reads_messages_only_without_it(tmp_path, has_tls):
    config = issue(tmp_path, "a", trustme.CA()) if has_tls else Config(encrypt=False)
    async with (
        meshcore.open_node("127.0.0.1:0", config) as server,
        meshcore.open_node(config=config) as client,
        relay_to(server.address) as relay,
    ):
        await server.options(name="w").spawn(Worker)
        worker = await client.lookup(relay.address, "w")
        assert await worker.call_one("echo", "a secret") == "a secret"
    assert relay.shows(b"a secret") != has_tls


@pytest.mark.parametrize("who", ["untrusted client", "untrusted server", "no tls at the server"])
async def test_a_peer_without_the_cas_word_is_refused_at_once(tmp_path, who):  # G10
    ours, other = trustme.CA(), trustme.CA()
    good, bad = issue(tmp_path, "good", ours), issue(tmp_path, "bad", other, trusted=ours)
    configs = {"untrusted client": (good, bad), "untrusted server": (bad, good)}
    of_server, of_client = configs.get(who, (None, good))
    async with (
        meshcore.open_node("127.0.0.1:0", of_server) as server,
        meshcore.open_node(config=of_client) as client,
    ):
        with pytest.raises(AuthenticationError, match="TLS failed"):
            await client.lookup(server.address, "w", timeout=20)


async def test_a_client_without_tls_is_told_that_it_may_need_it(tmp_path):
    async with (
        meshcore.open_node("127.0.0.1:0", issue(tmp_path, "a", trustme.CA())) as server,
        meshcore.open_node() as client,
    ):
        with pytest.raises(meshcore.MeshError, match=r"Config\.tls"):
            await client.lookup(server.address, "w", timeout=20)


async def test_bad_files_and_settings_are_named_and_a_key_is_never_shown(tmp_path):
    config = issue(tmp_path, "a", trustme.CA())
    with pytest.raises(meshcore.UsageError, match="not what is in them") as caught:
        TLS(cert=(tmp_path / "a").read_text(), ca="ca")
    assert "PRIVATE" not in str(caught.value)
    with pytest.raises(AuthenticationError, match=r"cannot use the CA .*absent"):
        async with meshcore.open_node(config=Config(tls=TLS(cert="a", ca="absent"))):
            pass
    async with meshcore.open_node():
        with pytest.raises(meshcore.UsageError, match="same for these processes"):
            async with meshcore.open_procs(1, config=config):
                pass


@pytest.mark.parametrize("sent", [b"", b"\x16\x03\x03"])
@pytest.mark.parametrize("dialler", [False, True])
async def test_a_reset_before_the_handshake_is_no_refusal_and_leaves_nothing(  # G1, G2
    tmp_path, dialler, sent
):
    network = SocketNetwork(30, issue(tmp_path, "a", trustme.CA()).tls)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        connection = await network.connect(TcpAddress(*listener.getsockname()))
        with listener.accept()[0] as far:
            far.sendall(sent)
            far.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    hang_up = select.poll()
    hang_up.register(descriptor := connection.socket.fileno(), select.POLLHUP)
    assert hang_up.poll(10_000)
    with pytest.raises(ConnectionResetError) as caught, refusals():
        await connection.secure(dialler=dialler)
    connection.close()
    assert not os.path.exists(f"/proc/self/fd/{descriptor}"), caught
