"""G10."""

import anyio
import pytest
import trustme

import meshcore
from meshcore import AuthenticationError, ProtocolError
from meshcore.store import StoreError, _handshake, open_store, open_store_server
from tests.store.test_store import CLEAR, command, every_operation
from tests.support import Worker
from tests.transport.relay import DOWN, UP, relay_to
from tests.transport.test_keys_and_strangers import write
from tests.transport.test_tls import issue

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("kind", ["default", "own authority", "clear"])
async def test_whoever_is_on_the_way_can_read_only_after_the_opt_out(tmp_path, kind):
    configs = {"own authority": issue(tmp_path, "a", trustme.CA()), "clear": CLEAR}
    config = configs.get(kind)
    async with open_store_server(config=config) as server, relay_to(server.address) as relay:
        async with open_store(relay.address, config=config) as store:
            await every_operation(store)
            await store.set("secret", "a secret")
    assert relay.shows(b"a secret") == (kind == "clear")


@pytest.mark.parametrize("way", [UP, DOWN])
@pytest.mark.parametrize("place", [3, 20])  # a record's length, and its content
async def test_an_altered_byte_is_an_error_and_never_a_wrong_value(way, place, monkeypatch):
    monkeypatch.setattr(_handshake, "STALL", 0.05)
    async with open_store_server() as server, relay_to(server.address) as relay:
        async with open_store(relay.address) as store:
            relay.alter(way, place, 0x01)
            with pytest.raises(StoreError, match="lost the store"):
                await store.add("n", 100)
        async with open_store(server.address) as store:
            assert await store.add("n", 0) == (0 if way == UP else 100)


async def test_a_client_with_another_key_or_setting_is_told(monkeypatch):
    monkeypatch.setenv("MESHCORE_KEY", "right")
    with command("127.0.0.1:0") as (server, address):
        monkeypatch.setenv("MESHCORE_KEY", "wrong")
        with pytest.raises(AuthenticationError, match="different key"):
            await open_store(address).__aenter__()
        with pytest.raises(ProtocolError, match=r"encrypts, and this client has Config\(encrypt"):
            await open_store(address, config=CLEAR).__aenter__()
        assert "different key" in server.stderr.readline()
        assert "Config(encrypt=False)" in server.stderr.readline()
    with command("127.0.0.1:0", "--no-encrypt") as (_, address):
        with pytest.raises(meshcore.ConnectTimeout, match=r"Config\(encrypt=False\)"):
            await open_store(address, timeout=0.1).__aenter__()


async def test_a_store_and_a_node_do_not_take_each_other_for_their_own_kind():
    async with open_store_server() as server, meshcore.open_node("127.0.0.1:0") as node:
        with pytest.raises(ProtocolError, match="check the port"):
            await node.lookup(server.address, "w")
        with pytest.raises(ProtocolError, match="check the port"):
            await open_store(node.address).__aenter__()


async def test_a_key_file_that_cannot_be_used_is_named_before_anything_is_served(tmp_path):
    write(tmp_path / "config/meshcore/key", b"k", 0o644)
    with pytest.raises(AuthenticationError, match="chmod it to 600"):
        async with open_store_server():
            pass


async def test_a_jobs_own_processes_need_no_key_file(tmp_path):
    async def put(_, address):
        async with open_store(address) as store:
            await store.set("k", "v")

    async with meshcore.open_procs(1) as procs, open_store_server() as server:
        await (await procs.spawn(Worker)).call_one(Worker.run, put, server.address)
        async with open_store(server.address) as store:
            with anyio.fail_after(20):
                assert await store.get("k") == b"v"
    assert not (tmp_path / "config").exists()
