"""Choosing a network, and losing it."""

import os
import subprocess
import sys
import time

import anyio
import pytest

import meshcore
from meshcore import Config
from meshcore.launch import Attach, Command, torch_env
from tests.launch.daemons import daemon, output_of
from tests.launch.network import cut_off, ip, network
from tests.support import ROOT, Worker, all_exit_within

pytestmark = [pytest.mark.heavy, pytest.mark.anyio, pytest.mark.timeout(180)]


@pytest.fixture
def hosts():
    with network(2) as hosts:
        yield list(hosts)


def open_on(hosts, config=None, **options):
    launcher = Command("ip netns exec {host}", hosts)
    return meshcore.open_procs(len(hosts), launcher=launcher, config=config, **options)


async def ask_a_neighbour(_):
    me = meshcore.current_actor()
    return await me.mesh[1 - me.rank].call_one(Worker.beside, lambda _: os.environ["MASTER_ADDR"])


@pytest.mark.parametrize(
    ("interface", "has_ipv4", "master"),
    [(None, True, "10.77.0.2"), (None, False, "fd77::2"), ("fd77::/64", True, "fd77::2")],
)
async def test_the_network_is_one_that_all_reach_or_the_one_named(
    hosts, interface, has_ipv4, master
):
    if not has_ipv4:
        ip(["addr flush dev eth0 to 10.0.0.0/8"], hosts[1])
    async with open_on(hosts, Config(interface=interface), env=torch_env()) as procs:
        assert (
            list(await (await procs.spawn(Worker)).call(Worker.run, ask_a_neighbour))
            == [master] * 2
        )


def test_ucx_follows_to_that_network(hosts, tmp_path):
    (tmp_path / "job.py").write_text(f"""
import trio, meshcore

class Echo(meshcore.Actor):
    @meshcore.endpoint
    async def echo(self, value):
        return value

async def main():
    launcher = meshcore.launch.Command("ip netns exec {{host}}", [{hosts[1]!r}])
    config = meshcore.Config(bulk="ucx", encrypt=False)
    async with meshcore.open_procs(1, launcher=launcher, config=config) as procs:
        await (await procs.spawn(Echo)).call_one("echo", bytes(10**6))
        print(procs.node.statistics().bytes_by_path["ucx"])

trio.run(main)
""")
    # UCX finds devices in /sys, which only `ip netns exec` mounts afresh.
    assert (
        output_of("ip", "netns", "exec", hosts[0], sys.executable, tmp_path / "job.py")
        == "2000000\n"
    )


async def test_no_common_network_or_a_missing_interface_is_named(hosts):
    with pytest.raises(meshcore.MeshError, match=r"interface is 'hub', and .* has only: .*eth0"):
        async with open_on(hosts, Config(interface="hub")):
            pass
    ip(["link delete eth0"], hosts[1])
    with pytest.raises(meshcore.MeshError, match=f"{hosts[1]} reaches none"):
        async with open_on(hosts):
            pass


async def test_a_short_partition_loses_nothing_and_a_long_one_loses_the_host(hosts):  # G2, G6
    async def keep_casting():
        for number in range(20):
            await mesh.cast(Worker.note, number)
            await anyio.sleep(0.1)

    async with open_on(hosts, Config(host_timeout=8), on_failure=lambda _: None) as procs:
        mesh = await procs.spawn(Worker)
        pids = await mesh.call(Worker.pid)
        async with anyio.create_task_group() as group:
            with cut_off(hosts[1]):
                group.start_soon(keep_casting)
                await anyio.sleep(3)  # long enough for the kernel to give up on the links
        assert list(await mesh.call(Worker.read_log)) == [list(range(20))] * 2
        with cut_off(hosts[1]):
            near, far = await mesh.try_call(Worker.echo, 1)
            assert near == 1 and f"was lost with its host, {hosts[1]}" in str(far)
            assert await anyio.to_thread.run_sync(all_exit_within, 3, [pids[1]])


def test_ddp_finishes_from_its_checkpoint_after_a_rank_is_killed():
    def train(*args):
        example = [sys.executable, ROOT / "docs/examples/ddp_restart.py", *args]
        done = subprocess.run(example, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    with network(0):
        troubled, calm = train(), train("--no-kill")
    assert "[0] starting at step 20" in troubled and "[0] starting at step 20" not in calm
    assert troubled[-1] == calm[-1] == "weights: 2.00 -3.00 0.50"


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_an_attached_job_outlasts_its_relay_if_the_owner_is_busy(hosts, monkeypatch):  # G8
    waiting = """
import trio, meshcore
from meshcore.launch._attach import open_for_jobs

async def main():
    async with open_for_jobs("0.0.0.0:7000", meshcore.Config(host_timeout=1)):
        await trio.sleep_forever()

trio.run(main)
"""
    monkeypatch.setenv("MESHCORE_KEY", "k")
    with daemon("ip", "netns", "exec", hosts[0], sys.executable, "-c", waiting):
        async with meshcore.open_procs(1, launcher=Attach("10.77.0.2:7000")) as procs:
            mesh = await procs.spawn(Worker)
            with cut_off(hosts[0]):
                time.sleep(8)
            await anyio.sleep(2)
            assert await mesh.call_one(Worker.echo, 1) == 1
