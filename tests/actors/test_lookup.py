import socket

import anyio
import pytest
import trio

import meshcore
from tests.support import Worker, program

SERVER = """
    import sys, trio, meshcore

    class Greeter(meshcore.Actor):
        @meshcore.endpoint
        async def greet(self, port):
            await port.send(meshcore.current_actor().rank)

        @meshcore.endpoint
        async def hang(self):
            print("hanging")
            await trio.sleep_forever()

    async def main():
        async with meshcore.open_node(sys.argv[1]) as node, meshcore.open_procs(2) as procs:
            print(node.address)
            await procs.options(name="greeters").spawn(Greeter)
            await node.options(name="local").spawn(Greeter)
            await trio.to_thread.run_sync(sys.stdin.read)

    trio.run(main)
"""


def free_address(host):
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as sock:
        sock.bind((host.strip("[]"), 0))
        return f"{host}:{sock.getsockname()[1]}"


@pytest.mark.one_case
@pytest.mark.anyio
@pytest.mark.parametrize("host", ["127.0.0.1", "[::1]", "localhost"])
async def test_a_client_that_starts_first_finds_another_programs_mesh(tmp_path, host):
    address = free_address(host)
    with program(tmp_path, SERVER, address) as server:
        async with meshcore.open_node() as node, meshcore.open_port(2) as (send, receive):
            greeters = await node.lookup(address, "greeters")
            await greeters.call("greet", send)
            assert {await receive.receive(), await receive.receive()} == {0, 1}
            local = await node.lookup(address, "local")
            server.stdin.close()
            for mesh in (greeters[0], local):
                with pytest.raises(meshcore.ActorDied, match=r"stopped|closed|ended|exited"):
                    while True:
                        with anyio.move_on_after(0.1):
                            await mesh.call_one("hang")
        assert server.wait() == 0


@pytest.mark.anyio
async def test_a_wrong_key_fails_at_once_and_a_killed_program_fails_its_calls(
    tmp_path, monkeypatch
):
    with program(tmp_path, SERVER, "127.0.0.1:0", env={"MESHCORE_KEY": "theirs"}) as server:
        address = server.stdout.readline()
        async with meshcore.open_node() as node, anyio.create_task_group() as group:
            with pytest.raises(meshcore.AuthenticationError, match="same MESHCORE_KEY"):  # G10
                await node.lookup(address, "local", timeout=None)
            monkeypatch.setenv("MESHCORE_KEY", "theirs")
            local = await node.lookup(address, "local")

            async def kill():
                await anyio.wait_readable(server.stdout)
                server.kill()

            group.start_soon(kill)
            with pytest.raises(meshcore.ActorDied, match=r"got no answer: local\[0\] .* is gone"):
                await local.call_one("hang")  # G6


@pytest.mark.simulate(seeds=3)
async def test_one_deadline_covers_connecting_and_waiting_for_the_name():  # G5
    async def serve():
        await trio.sleep(10)
        async with meshcore.open_node("127.0.0.1:7000") as node:
            await node.options(name="early").spawn(Worker)
            await trio.sleep(30)
            await node.options(name="late").spawn(Worker)
            await trio.sleep(1)

    async with meshcore.open_node() as node, trio.open_nursery() as nursery:
        nursery.start_soon(serve)
        with pytest.raises(meshcore.ConnectTimeout, match=r"no mesh named 'late'.*are: early"):
            await node.lookup("localhost:7000", "late", timeout=30)
        assert trio.current_time() == 30
        await node.lookup("localhost:7000", "late", timeout=None)
        assert 40 <= trio.current_time() < 41


@pytest.mark.anyio
async def test_an_address_that_is_taken_is_named():
    async with meshcore.open_node("127.0.0.1:0") as node:
        with pytest.raises(meshcore.MeshError, match=f"cannot listen on {node.address}: Address"):
            async with meshcore.open_node(node.address):
                pass


@pytest.mark.simulate(seeds=3)
async def test_looking_up_again_and_again_keeps_one_link():
    async with meshcore.open_node("127.0.0.1:0") as server, meshcore.open_node() as client:
        await server.options(name="w").spawn(Worker)
        for _ in range(20):
            await client.lookup(server.address, "w")
        await trio.sleep(1)
        assert (server.statistics().links, client.statistics().links) == (1, 1)


@pytest.mark.anyio
@pytest.mark.parametrize("listen", [None, "127.0.0.1:0", "localhost:0"])
async def test_a_node_finds_its_own_meshes(listen):
    async with meshcore.open_node(listen) as node, meshcore.open_procs(1) as procs:
        mesh = await procs.options(name="mine").spawn(Worker)
        assert await node.lookup(node.address, "mine", timeout=10) == mesh


@pytest.mark.slow
@pytest.mark.anyio
async def test_a_client_outlives_its_service_and_finds_the_next(tmp_path):
    address, returned = free_address("127.0.0.1"), []
    async with (
        meshcore.open_node(on_undeliverable=returned.append) as node,
        meshcore.open_port(8) as (send, receive),
    ):
        with program(tmp_path, SERVER, address) as server:
            plain = await node.lookup(address, "greeters")
            greeters = await node.lookup(address, "greeters", reconnect=True)
            await greeters.call("greet", send)
            server.kill()
            with pytest.raises(meshcore.CallError):
                await plain.call("hang")
        await plain[0].cast("greet", send)
        await plain.flush()
        with program(tmp_path, SERVER, address):
            await greeters[1].call_one("greet", send)
        assert [await receive.receive() for _ in range(3)][2] == 1
    assert [each.method for each in returned] == ["greet"]


@pytest.mark.simulate(seeds=5)
async def test_a_reconnecting_handle_follows_a_name_and_says_when_it_cannot():
    async with meshcore.open_procs(2) as procs, meshcore.open_node() as client:
        first = await procs.options(name="service").spawn(Worker, "first")
        found = await client.lookup(procs.node.address, "service", 3, reconnect=True)
        holder = await procs[0].spawn(Worker, found[1])

        async def ask(worker):
            return await worker.args[0][0].call_one(Worker.run, lambda it: it.args[0])

        assert await holder.call_one(Worker.run, ask) == ("first",)
        await first.aclose()
        await trio.sleep(1)
        with pytest.raises(meshcore.ActorDied, match="was not found again: no mesh named"):
            await found[0].call_one(Worker.echo, 1)
        second = await procs.options(name="service").spawn(Worker, "second")
        assert list(await found.call(Worker.run, lambda it: it.args[0])) == [("second",)] * 2
        assert await holder.call_one(Worker.run, ask) == ("second",)
        await second.aclose()
        await procs[0].options(name="service").spawn(Worker)
        await trio.sleep(1)
        with pytest.raises(meshcore.ActorDied, match="has come back with the shape"):
            await found[0].call_one(Worker.echo, 1)
