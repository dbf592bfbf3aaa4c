"""G10."""

import os
import pathlib
import pickle
import socket
import stat

import anyio
import pytest

import meshcore
from meshcore._protocol import frames
from meshcore._transport import handshaker
from meshcore._transport.certificates import Certificates
from meshcore._transport.keys import shared_key
from tests.support import Worker, marked_processes


@pytest.fixture
def key_file(tmp_path):
    return tmp_path / "config" / "meshcore" / "key"


def write(path, data, mode=0o600):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    path.chmod(mode)


def test_the_key_file_is_made_private_on_first_need_and_then_kept(key_file):
    key = shared_key()
    assert stat.S_IMODE(key_file.stat().st_mode) == 0o600
    assert (len(key), shared_key(), os.listdir(key_file.parent)) == (64, key, ["key"])


@pytest.mark.parametrize(
    "saved", [b"secret", b"secret\r\n", b"\n secret\n\n", b"\xef\xbb\xbfsecret"]
)
def test_a_key_is_the_same_however_it_was_saved(key_file, saved):
    write(key_file, saved)
    assert shared_key() == b"secret"


def test_the_environment_comes_before_the_file(monkeypatch, key_file):
    monkeypatch.setenv("MESHCORE_KEY", "secret\n")
    assert shared_key() == b"secret"
    assert not key_file.exists()


@pytest.mark.parametrize(
    ("data", "mode", "why"),
    [(b"k", 0o644, "chmod it to 600"), (b"\n", 0o600, "is empty"), (b"k" * 5000, 0o600, "4 KiB")],
)
def test_an_unfit_key_file_is_named(key_file, data, mode, why):
    write(key_file, data, mode)
    with pytest.raises(meshcore.AuthenticationError, match=why):
        shared_key()


@pytest.mark.anyio
async def test_a_process_tree_keeps_its_key_to_itself_and_listens_only_on_this_machine(key_file):
    async with meshcore.open_procs(1) as procs:
        key = procs.node._core.remoting.keyring.tree_key
        tcp = "".join(pathlib.Path("/proc/net", name).read_text() for name in ("tcp", "tcp6"))
        assert len(marked_processes()) == 3
        for pid, _ in marked_processes():
            for name in ("cmdline", "environ"):
                visible = pathlib.Path(f"/proc/{pid}/{name}").read_bytes()
                assert key not in visible
                assert key.hex().encode() not in visible
            for fd in pathlib.Path(f"/proc/{pid}/fd").iterdir():
                inode = os.readlink(fd).removeprefix("socket:[").removesuffix("]")
                assert f" {inode} " not in tcp
    assert not key_file.exists()


class Bomb:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


async def until_closed(stream):
    with pytest.raises((anyio.EndOfStream, anyio.BrokenResourceError)):
        while True:
            await stream.receive()


@pytest.mark.anyio
@pytest.mark.parametrize("how", ["in clear", "in clear, where TLS is due", "under TLS"])
async def test_strangers_cost_only_their_own_connections(tmp_path, monkeypatch, how):
    monkeypatch.setattr(handshaker, "HANDSHAKE_TIMEOUT", 0.3)
    greeting = b"meshcore\x02\x00" + bytes([*os.sys.version_info[:2], 1]) + bytes(48)
    config = meshcore.Config(encrypt=how != "in clear")
    context = Certificates(None).for_dialling() if how == "under TLS" else None
    bomb = pickle.dumps(Bomb(str(tmp_path / "boom")))
    async with (
        meshcore.open_node("127.0.0.1:0", config) as server,
        meshcore.open_node(config=config) as client,
    ):
        await server.options(name="w").spawn(Worker)
        host, port = server.address.split(":")
        for data in [
            b"",
            b"GET / HTTP/1.1\r\n",
            bomb,
            greeting + b"\xff\xff",
            greeting + bomb * 99,
        ]:
            async with await anyio.connect_tcp(
                host, int(port), ssl_context=context, tls_standard_compatible=False
            ) as stranger:
                if data:
                    await stranger.send(data)
                worker = await client.lookup(server.address, "w")
                assert await worker.call_one(Worker.echo, 1) == 1
                await until_closed(stranger)
    assert not (tmp_path / "boom").exists()


@pytest.mark.anyio
async def test_a_crowd_of_silent_strangers_does_not_keep_a_real_peer_out(monkeypatch):
    monkeypatch.setattr(handshaker, "MAX_UNPROVED", 4)
    async with meshcore.open_node("127.0.0.1:0") as server, meshcore.open_node() as client:
        await server.options(name="w").spawn(Worker)
        host, port = server.address.split(":")
        crowd = [socket.create_connection((host, int(port))) for _ in range(20)]
        assert len(await client.lookup(server.address, "w", timeout=5)) == 1
        for each in crowd:
            each.close()


@pytest.mark.anyio
async def test_a_frame_past_its_limit_costs_that_connection_and_no_message(caplog):  # G2
    async with meshcore.open_node("127.0.0.1:0") as server, meshcore.open_node() as client:
        await server.options(name="w").spawn(Worker)
        worker = await client.lookup(server.address, "w")
        await worker.cast(Worker.note, 1)
        (link,) = client._core.remoting.peers[server._core.remoting.ref.id].links
        link._write(frames.HEADER.pack(frames.ACTORS, 0, 1 << 30, 99, 0))
        await worker.cast(Worker.note, 2)
        assert await worker.call_one(Worker.read_log) == [1, 2]
        assert link.closed
    assert "past the limit" in caplog.text
