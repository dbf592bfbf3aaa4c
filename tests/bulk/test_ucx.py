"""What is particular to UCX. The real library is used throughout."""

import contextlib
import os
import random
import signal
import socket
import subprocess

import anyio
import numpy as np
import pytest

import meshcore
from meshcore._memory import ucx_worker
from meshcore._transport import connections
from meshcore.launch import Local
from tests.bulk.samples import MB, assert_same, noise
from tests.bulk.test_conformance import midway
from tests.support import Worker, hold_the_gil, moved, run_program

UCX = meshcore.Config(bulk="ucx", encrypt=False)
OVER_TCP = pytest.mark.parametrize("path", ["ucx over tcp"], indirect=True)


def ucx_sockets():
    """The TCP sockets of this process that are not meshcore's."""
    ours = {sock.fileno() for sock in connections._open_sockets}
    for fd in set(map(int, os.listdir("/proc/self/fd"))) - ours:
        if "/socket:" in os.path.realpath(f"/proc/self/fd/{fd}"):
            with socket.socket(fileno=os.dup(fd)) as sock:
                if sock.family in (socket.AF_INET, socket.AF_INET6):
                    yield sock, bool(sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))


def break_ucx_connections():
    for sock, is_listening in ucx_sockets():
        if not is_listening:
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)


@pytest.mark.one_case
@pytest.mark.anyio
@OVER_TCP
@pytest.mark.parametrize("what", ["argument", "result", "cast"])
async def test_a_failure_is_an_error_in_whoever_waits_and_the_next_transfer_works(path, what):  # G9
    back, array = [], np.ones(100 * MB, "u1")
    async with path.open(on_undeliverable=back.append) as procs:
        one = await procs.spawn(Worker)
        pid = await one.call_one(Worker.pid)

        async def sabotage():
            await midway(procs.node, path)
            break_ucx_connections()

        for seed in range(3):
            async with anyio.create_task_group() as group:
                group.start_soon(sabotage)
                if what == "cast":
                    await one.cast(Worker.note, array)
                    await one.flush()
                    text = back.pop().reason
                else:
                    args = (id, array) if what == "argument" else (lambda _: bytes(100 * MB),)
                    with pytest.raises(meshcore.TransferError) as caught:
                        await one.call_one(Worker.run, *args)
                    text = str(caught.value)
            assert f"(pid {pid})" in text and "UCX status -" in text and "ucp_" in text, text
            assert_same(await one.call_one(Worker.echo, noise(9 * MB, seed)), noise(9 * MB, seed))
        assert await one.call_one(Worker.read_log) == []


@pytest.mark.one_case
@pytest.mark.anyio
@pytest.mark.parametrize("path", ["ucx over tcp", "ucx over shared memory"], indirect=True)
@pytest.mark.parametrize("then", [signal.SIGCONT, signal.SIGKILL])
async def test_a_peer_that_is_stopped_midway_is_waited_for_without_spinning(path, then):  # G8
    array = noise(100 * MB)
    async with path.open(on_failure=id) as procs:
        one = await procs.spawn(Worker)
        pid = await one.call_one(Worker.pid)

        async def stop():
            await midway(procs.node, path)
            os.kill(pid, signal.SIGSTOP)
            await anyio.sleep(0.3)
            turns = procs.node._core.bulk_transport.resources.ucx_worker.native
            progress, calls = turns.progress, []
            turns.progress = lambda: calls.append(0) or progress()
            await anyio.sleep(0.5)
            count = len(calls)
            os.kill(pid, then)
            assert count < 200

        async with anyio.create_task_group() as group:
            group.start_soon(stop)
            (outcome,) = await one.try_call(Worker.run, lambda _, array: array.sum(), array)
        assert outcome == array.sum() if then == signal.SIGCONT else "SIGKILL" in str(outcome)


@pytest.mark.slow
@pytest.mark.anyio
@OVER_TCP
async def test_the_first_transfer_to_a_busy_process_has_no_timer(path):  # G8
    async with path.open(2, meshcore.Config(host_timeout=0.5)) as procs:
        mesh = await procs.spawn(Worker)
        await mesh[1].cast(Worker.run, lambda _: hold_the_gil(2))
        assert_same(list(await mesh.call(Worker.echo, noise(MB))), [noise(MB)] * 2)


@pytest.mark.anyio
@OVER_TCP
async def test_it_listens_on_loopback_only_and_leaves_the_environment_alone(path):  # G10
    before = dict(os.environ)
    async with meshcore.open_node(config=UCX):
        hosts = {sock.getsockname()[0] for sock, is_listening in ucx_sockets() if is_listening}
        assert (hosts, dict(os.environ)) == ({"127.0.0.1"}, before)


@pytest.mark.anyio
async def test_by_default_it_has_no_network_whatever_the_environment_says(monkeypatch):  # G10
    monkeypatch.setenv("UCX_TLS", "tcp")
    monkeypatch.setenv("UCX_NET_DEVICES", "all")
    before, config = dict(os.environ), meshcore.Config(bulk="ucx")
    async with meshcore.open_procs(2, launcher=Local(2), config=config) as procs:
        near, far = await procs.node.spawn(Worker), await procs.spawn(Worker)
        assert_same(list(await far.call(Worker.echo, noise(MB))), [noise(MB)] * 2)
        assert set(await far[1].call_one(Worker.run, lambda _: moved())) == {"link"}
        for mesh in (near, far):
            assert not any(await mesh.call(Worker.run, lambda _: len([*ucx_sockets()])))
        assert dict(os.environ) == before


@pytest.mark.anyio
@pytest.mark.parametrize("bulk", ["auto", "ucx"])
async def test_a_node_that_did_not_ask_for_ucx_in_clear_is_sent_its_data_by_the_link(bulk):  # G10
    async with (
        meshcore.open_node(config=meshcore.Config(bulk=bulk)) as server,
        meshcore.open_node(config=UCX) as client,
    ):
        await server.options(name="plain").spawn(Worker)
        plain = await client.lookup(server.address, "plain")
        assert (
            await plain.call_one("run", lambda _, array: array.sum(), noise(MB)) == noise(MB).sum()
        )
        assert moved(client) == moved(server) == {"link": MB}


@pytest.mark.anyio
async def test_procs_can_ask_for_it_inside_a_node_that_did_not():
    config = meshcore.Config(bulk="ucx")
    async with meshcore.open_node() as node, meshcore.open_procs(1, config=config) as procs:
        await (await procs.spawn(Worker)).call_one(Worker.echo, noise(MB))
        assert moved(node) == {"ucx": 2 * MB}


@pytest.mark.anyio
async def test_settings_that_ucx_refuses_are_an_error_at_the_start(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "nonsense")
    with pytest.raises(meshcore.TransferError, match=r"ucp_init_version gave UCX status -\d+"):
        async with meshcore.open_procs(1, config=UCX):
            pass


@pytest.fixture
def rdma_cards(tmp_path, monkeypatch):
    """What the kernel would list for a card with one port up."""
    for port, state in [(1, "4: ACTIVE"), (2, "1: DOWN")]:
        (folder := tmp_path / f"cards/mlx5_0/ports/{port}").mkdir(parents=True)
        (folder / "state").write_text(f"{state}\n")
    monkeypatch.setattr("meshcore._native.ucx_library._CARDS", str(tmp_path / "cards"))


def test_rdma_ports_that_are_up_are_used_once_the_node_listens_beyond_loopback(
    rdma_cards, monkeypatch
):
    monkeypatch.setattr(ucx_worker, "own_addresses", lambda: {"10.0.0.7": "eth3"})
    assert ucx_worker._devices_for("10.0.0.7") == "eth3,mlx5_0:1"
    assert ucx_worker._devices_for("127.0.0.1") == "lo"  # G10
    monkeypatch.setenv("UCX_NET_DEVICES", "eth1")
    assert ucx_worker._devices_for("10.0.0.7") == "eth1"


@pytest.mark.heavy
def test_with_a_card_the_systems_ucx_comes_first_and_one_that_lacks_it_is_quiet(
    rdma_cards, tmp_path
):
    source = """
        import sys
        from meshcore._native import ucx, ucx_library

        ucx_library._CARDS = sys.argv[1]
        worker = ucx.Worker("lo,mlx5_0:1", with_cuda=False)
        print("tcp" in worker.transports(), "/libucx/" in open("/proc/self/maps").read())
        worker.close()
    """
    assert run_program(tmp_path, source, tmp_path / "cards") == ("True False\n", "")


ECHO = """
    import sys, trio, meshcore

    class Echo(meshcore.Actor):
        @meshcore.endpoint
        async def echo(self, value):
            return value

    async def main():
        config = meshcore.Config(bulk="ucx", encrypt=False)
        env = {"MESHCORE_UCX_LIBRARY": sys.argv[1]}
        async with meshcore.open_procs(1, config=config, env=env) as procs:
            echo = await procs.spawn(Echo)
            assert await echo.call_one(Echo.echo, b"x" * 30_000_000) == b"x" * 30_000_000
            print("moved", procs.node.statistics().bytes_by_path["ucx"])

    try:
        trio.run(main)
    except meshcore.MeshError as error:
        print(error)
"""


@pytest.mark.parametrize("library", ["/nowhere/libucp.so.0", "libm.so.6"])
def test_asking_for_it_where_it_is_missing_says_how_to_get_it(tmp_path, library):
    out, _ = run_program(tmp_path, ECHO, "", env={"MESHCORE_UCX_LIBRARY": library})
    assert library in out and "[ucx] extra" in out and "MESHCORE_UCX_LIBRARY" in out


@pytest.mark.heavy
@pytest.mark.parametrize("transports", ["tcp", "all"])
def test_the_systems_ucx_works_and_a_mix_of_versions_is_named(tmp_path, transports):
    listed = subprocess.run(["/sbin/ldconfig", "-p"], capture_output=True, text=True).stdout
    system = next(line.split()[-1] for line in listed.splitlines() if "libucp.so.0" in line)
    env = {"MESHCORE_UCX_LIBRARY": system, "UCX_TLS": transports}
    assert "moved 60000000" in run_program(tmp_path, ECHO, system, env=env)[0]
    assert "one end has UCX 1." in run_program(tmp_path, ECHO, system)[0]


@pytest.mark.simulate(seeds=2)
async def test_in_a_simulation_the_link_stands_for_it():
    async with meshcore.open_procs(1, config=UCX) as procs:
        assert_same(await (await procs.spawn(Worker)).call_one(Worker.echo, noise(MB)), noise(MB))
        assert moved(procs.node) == {"link": 2 * MB}


@pytest.mark.parametrize("bulk", ["UCX", "shm", None, ["ucx"]])
def test_any_other_name_for_a_path_is_refused(bulk):
    with pytest.raises(ValueError, match='"auto", "ucx" or "link"'):
        meshcore.Config(bulk=bulk)


@pytest.mark.anyio
@pytest.mark.heavy
@pytest.mark.timeout(240)
@pytest.mark.parametrize("anyio_backend", ["trio"])
@pytest.mark.parametrize("transports", ["all", "sm,self"])
async def test_workers_that_are_killed_at_random_hang_no_transfer(monkeypatch, transports):  # G6
    monkeypatch.setenv("UCX_TLS", transports)
    chance, array = random.Random(0), noise(4 * MB)
    allowed = meshcore.ActorDied if transports == "all" else meshcore.MeshError

    async def echo_for_ever(one, errors):
        while True:
            with anyio.fail_after(20), contextlib.suppress(*errors):
                assert_same(await one.call_one(Worker.echo, array), array)

    async with (
        meshcore.open_procs(2, config=UCX, on_failure=meshcore.Restart(limit=1000)) as procs,
        anyio.create_task_group() as group,
    ):
        mesh = await procs.spawn(Worker)
        group.start_soon(echo_for_ever, mesh[0], [] if transports == "all" else [allowed])
        group.start_soon(echo_for_ever, mesh[1], [allowed])
        for _ in range(150):
            with contextlib.suppress(allowed):
                pid, _ = await mesh[1].call_one(Worker.run, lambda _, a: (os.getpid(), a), array)
                await anyio.sleep(chance.uniform(0, 0.02))
                os.kill(pid, signal.SIGKILL)
        group.cancel_scope.cancel()
