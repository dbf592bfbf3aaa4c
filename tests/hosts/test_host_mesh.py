import json
import os
import pickle
import signal
import sys

import anyio
import numpy
import pytest

import meshcore
import meshcore.testing
from meshcore.launch import Local
from tests.hosts.support import env_of_host, hosts_of, variable
from tests.support import Worker, all_exit_within, marked_processes, moved, run_program, until


def count(name):
    return sum(each == name for _, each in marked_processes())


@pytest.mark.anyio
async def test_blocks_come_and_go_side_by_side_under_one_agent_a_host():  # G1
    async with meshcore.open_hosts(Local(2)) as hosts:
        idle = marked_processes()
        assert count("meshcore-agent") == 3  # with the leader
        agent = next(pid for pid, name in reversed(idle) if name == "meshcore-agent")
        descriptors = len(os.listdir(f"/proc/{agent}/fd")) + 4  # for heartbeats, once those begin
        for _ in range(2):
            async with (
                meshcore.open_procs(4, launcher=hosts, env=env_of_host) as procs,
                meshcore.open_pool(2, launcher=hosts[1:], env=env_of_host) as pool,
            ):
                trainers, models = await procs.spawn(Worker), await pool.spawn(Worker)
                names = [host.name for host in hosts]
                assert await variable(trainers, "HOST") == [names[0]] * 2 + [names[1]] * 2
                assert await variable(models, "HOST") == [names[1]] * 2
                answers = await trainers.call("run", lambda _, it: it.call_one("echo", 1), models)
                assert list(answers) == [1] * 4 and count("meshcore-agent") == 3
            assert marked_processes() == idle
            with pytest.raises(meshcore.ActorDied, match="ended with its block"):
                await trainers[0].call_one("pid")
        await until(lambda: len(os.listdir(f"/proc/{agent}/fd")) <= descriptors)


@pytest.mark.anyio
async def test_blocks_on_one_host_share_its_memory():
    async def send(_, other):
        await other.call_one("note", numpy.ones(1 << 20))
        return moved()

    async with (
        meshcore.open_hosts(Local(2)) as hosts,
        meshcore.open_procs(1, launcher=hosts[1]) as first,
        meshcore.open_procs(1, launcher=hosts[1]) as second,
    ):
        sender, receiver = await first.spawn(Worker), await second.spawn(Worker)
        assert list(await sender.call_one("run", send, receiver)) == ["shm"]


@pytest.mark.anyio
async def test_a_host_says_what_it_has_and_a_mesh_of_them_slices(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", " 3, GPU-ab,3,-1,7")
    async with meshcore.open_hosts(Local(3), spares=1) as hosts:
        assert len(hosts) == 2 and isinstance(hosts[0], meshcore.abc.Launcher)
        assert hosts[1].gpus == ("3", "GPU-ab") and hosts[1].cpus == len(os.sched_getaffinity(0))
        assert 1 << 28 < hosts[1].memory <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        assert hosts[::-1][0] == hosts[1] == pickle.loads(pickle.dumps(hosts))[1] != hosts[0]
        assert hosts.split(rack=2, slot=1).slice(rack=1).name == hosts[1].name
        with pytest.raises(ValueError, match=r"use hosts\[0\].name"):
            assert hosts.name
        with pytest.raises(ValueError, match="open already"):
            meshcore.open_hosts(hosts)
    with pytest.raises(meshcore.UsageError, match="had ended"):
        async with meshcore.open_procs(2, launcher=hosts):
            pass


async def hold_a_block(worker, hosts, port):
    async with meshcore.open_procs(1, launcher=hosts, gpus=1, name="inner") as procs:
        inner = await procs.spawn(Worker)
        await inner.call_one("run", lambda _: print("from within"))
        await port.send(await inner.call_one("pid"))
        await worker.gate.wait()


@pytest.mark.anyio
@pytest.mark.one_case
@pytest.mark.parametrize("count", [2, 1])
async def test_an_actor_opens_a_block_on_hosts_and_its_death_frees_them(
    count, monkeypatch, capsys
):  # G1
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    async with (
        meshcore.open_hosts(Local(count)) as hosts,
        meshcore.open_procs(1, launcher=hosts[0], on_failure=lambda _: None) as procs,
        meshcore.open_port(1) as (send, receive),
    ):
        owner = await procs.spawn(Worker)
        pid = await owner.call_one("pid")
        reply = await owner.start_one("run", hold_a_block, hosts[-1], send)
        inner = await receive.receive()

        async def is_free():
            try:
                async with meshcore.open_procs(1, launcher=hosts[-1], gpus=1):
                    assert all_exit_within(0, [inner])
                    return True
            except meshcore.UsageError as error:
                assert "'inner' holds GPU 0" in str(error)

        assert not await is_free()
        os.kill(pid, signal.SIGKILL)
        with pytest.raises(meshcore.ActorDied):
            await reply.result()
        await until(is_free)
    assert "[0] inner[0] from within" in capsys.readouterr().out


@pytest.mark.simulate(seeds=5)
async def test_a_block_that_outlasts_its_hosts_is_told_so():  # G6
    async with meshcore.open_procs(1) as procs, meshcore.open_port(1) as (send, receive):
        owner = await procs.spawn(Worker)

        async def hold(worker, hosts):
            async with meshcore.open_procs(2, launcher=hosts):
                await send.send(None)
                await anyio.sleep_forever()

        async with meshcore.open_hosts(Local(2)) as hosts:
            reply = await owner.start_one("run", hold, hosts)
            await receive.receive()
        with pytest.raises(meshcore.SupervisionError, match="has ended with"):
            await reply.result()


@pytest.mark.simulate(seeds=20)
async def test_opening_a_block_on_hosts_may_be_cancelled_at_any_point(monkeypatch):  # G1
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    simulation = meshcore.testing.current_simulation()
    async with meshcore.open_hosts(Local(2)) as hosts:
        simulation.delay(hosts, 0.01)
        for patience in range(0, 40, 3):
            with anyio.move_on_after(patience / 100):
                async with meshcore.open_procs(2, launcher=hosts, gpus=1):
                    await anyio.sleep_forever()
        async with meshcore.open_procs(2, launcher=hosts, gpus=1) as procs:
            assert list(await (await procs.spawn(Worker)).call("echo", 1)) == [1, 1]


@pytest.mark.slow
def test_blocking_code_uses_hosts_and_ps_shows_their_blocks(tmp_path):
    source = """
        import subprocess, sys, threading, meshcore

        def look():
            with meshcore.open_procs(1, launcher=hosts[1], name="late"):
                command = [sys.executable, "-m", "meshcore", "ps", "--json"]
                print(subprocess.check_output(command, text=True))

        with meshcore.open_hosts(meshcore.launch.Local(2)) as hosts:
            with meshcore.open_procs(2, launcher=hosts, name="train") as procs:
                procs.spawn(meshcore.Actor)
                (thread := threading.Thread(target=look)).start()
                thread.join()
    """
    (job,) = json.loads(run_program(tmp_path, source)[0])["jobs"]
    hosts = job["hosts"][0]["processes"][0]["hosts"]
    names = [[process["name"] for process in host["processes"]] for host in hosts]
    assert names == [["train/worker[0]"], ["train/worker[1]", "late/worker[0]"]]
    assert hosts[0]["processes"][0]["actors"][0]["name"] == "train/Actor[0]"


@pytest.mark.anyio
@pytest.mark.slow
async def test_a_block_on_hosts_has_the_path_that_its_owner_has_now(tmp_path, monkeypatch):
    (tmp_path / "written_later.py").write_text("import os\nPID = os.getpid()")
    async with meshcore.open_hosts() as hosts:
        monkeypatch.syspath_prepend(tmp_path)
        async with meshcore.open_procs(2, launcher=hosts, preload="written_later") as procs:
            mesh = await procs.spawn(Worker)
            pids = await mesh.call("run", lambda _: sys.modules["written_later"].PID)
            assert len(set(pids)) == 1


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"spares": 2}, ValueError, "leaves none"),
        ({"spares": -1}, ValueError, "at least 0"),
        ({"preload": [os]}, TypeError, "takes names"),
        ({"preload": "a/b.py"}, ValueError, "not the name of a module"),
        ({"on_notice": True}, TypeError, "on_notice must be a function"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(options, error, text):
    with pytest.raises(error, match=text):
        meshcore.open_hosts(Local(2), **options)


class Holder(Worker):
    async def __aenter__(self):
        options = {"launcher": self.args[0][0], "on_failure": meshcore.Restart()}
        self.block = meshcore.open_procs(1, **options)
        self.inner = await (await self.block.__aenter__()).spawn(Worker)

    async def __aexit__(self, *outcome):
        await self.block.__aexit__(*outcome)


@pytest.mark.simulate(seeds=5)
async def test_an_actor_keeps_a_block_on_hosts_through_a_loss_and_leaves_it_at_once():  # G1
    async with meshcore.open_hosts(Local(3), spares=1) as hosts:
        async with meshcore.open_procs(1, launcher=hosts[0]) as procs:
            holder = await procs.spawn(Holder, hosts[1])
            meshcore.testing.current_simulation().kill_host(hosts[1])
            await anyio.sleep(1)
            assert await holder.call_one("run", lambda it: hosts_of(it.inner)) == [2]
            began = anyio.current_time()
        assert anyio.current_time() - began < 1
