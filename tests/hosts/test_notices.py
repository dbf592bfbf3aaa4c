import multiprocessing
import os
import signal
import subprocess
import sys
import time

import anyio
import pytest

import meshcore
from meshcore import Config, Notice, Restart
from meshcore.launch import Local
from meshcore.testing import current_simulation
from tests.hosts.support import Saver, family_of, host_processes, hosts_of
from tests.hosts.test_losses import moved_to, spin_holding_the_gil
from tests.support import Worker, program, run_program, until


@pytest.mark.anyio
@pytest.mark.one_case
@pytest.mark.parametrize("who", [slice(None, None, -1), slice(1), slice(1, 2)], ids=str)
async def test_a_signal_to_a_host_is_one_notice_and_kills_nothing(who):
    notices = []
    async with meshcore.open_procs(4, launcher=Local(2), on_notice=notices.append) as procs:
        mesh = await procs.spawn(Worker)
        pids, processes = await mesh.call("pid"), await host_processes(mesh[2])
        for count, number in enumerate([signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM], 1):
            for pid in processes[who]:
                os.kill(pid, number)
            await until(lambda count=count: len(notices) == count)
        await anyio.sleep(1)  # by which a SIGTERM for a worker alone would have stopped it
        assert await mesh.call("pid") == pids
    assert [(it.host[-2:], it.signal.name, it.ranks) for it in notices] == [
        ("/1", name, (2, 3)) for name in ("SIGUSR1", "SIGUSR2", "SIGTERM")
    ]


@pytest.mark.simulate(seeds=5)
async def test_after_its_notice_a_host_stops_in_good_order(tmp_path):
    with pytest.raises(meshcore.SupervisionError, match=r"stopped 20 s after SIGTERM \(Config"):
        async with meshcore.open_procs(2, launcher=Local(2), config=Config(notice=20)) as procs:
            mesh = await procs.spawn(Saver, tmp_path)
            current_simulation().notice(procs[1])
            await anyio.sleep(19)
            assert await mesh[1].call_one("run", lambda _: anyio.sleep(3)) is None
            await anyio.sleep_forever()
    assert (tmp_path / "rank-1").read_text() == "in good order"


@pytest.mark.simulate(seeds=10)
@pytest.mark.parametrize("when", ["at once", "when it stops"])
async def test_a_mesh_moves_to_a_spare_after_a_notice(when):
    notices, began = [], anyio.current_time()

    async def on_notice(notice):
        notices.append(notice)
        if when == "at once":
            await procs.restart()

    options = {"on_failure": Restart(scope="mesh"), "on_notice": on_notice}
    async with (
        meshcore.open_hosts(Local(3), spares=1, on_notice=notices.append) as hosts,
        meshcore.open_procs(4, launcher=hosts, **options) as procs,
    ):
        mesh = await procs.spawn(Worker)
        current_simulation().notice(hosts[1])
        await anyio.sleep(1 if when == "at once" else 31)
        assert await hosts_of(mesh) == [0, 0, 2, 2]
        await anyio.sleep(began + 60 - anyio.current_time())
        assert await hosts_of(mesh) == [0, 0, 2, 2]
    assert sorted(notices, key=lambda it: it.ranks) == [
        Notice("simulated/1", signal.SIGTERM, ranks) for ranks in [(1,), (2, 3)]
    ]


@pytest.mark.simulate(seeds=10)
@pytest.mark.parametrize("spares", [0, 1])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1], ids=lambda it: it.name)
async def test_a_pool_drains_a_host_that_has_had_notice_and_no_request_fails(spares, number):
    async def on_notice(notice):
        saved.append((notice.ranks, await hosts_of(models)))

    async def serve():
        while True:
            await models.call_one("run", lambda _: anyio.sleep(2))

    saved = []
    async with (
        meshcore.open_hosts(Local(2 + spares), spares=spares) as hosts,
        meshcore.open_pool(4, launcher=hosts, on_notice=on_notice) as pool,
        anyio.create_task_group() as group,
    ):
        models = await pool.spawn(Worker)
        for _ in range(4):
            group.start_soon(serve)
        current_simulation().notice(hosts[1], number)
        for seconds in (15, 30):
            await anyio.sleep(seconds)
            assert sorted(await hosts_of(models)) == [0, 0] + [2, 2] * spares
        group.cancel_scope.cancel()
    assert saved == [((1, 3), [0, 1, 0, 1])]


@pytest.mark.simulate(seeds=5)
async def test_a_pool_with_nowhere_better_to_go_serves_on():
    async with (
        meshcore.open_hosts(Local(2)) as hosts,
        meshcore.open_pool(2, launcher=hosts) as pool,
    ):
        models = await pool.spawn(Worker)
        for host in hosts:
            current_simulation().notice(host, signal.SIGUSR1)
            await anyio.sleep(0.2)
        await anyio.sleep(60)
        assert await hosts_of(models) == [0, 1]


@pytest.mark.simulate(seeds=5)
async def test_a_pools_only_host_is_left_for_a_spare_when_it_stops():
    async with (
        meshcore.open_hosts(Local(2), spares=1) as hosts,
        meshcore.open_pool(2, launcher=hosts) as pool,
    ):
        models = await pool.spawn(Worker)
        current_simulation().notice(hosts)
        for _ in range(40):
            await models.call_one("run", lambda _: anyio.sleep(1))
        await moved_to(models, [1, 1])


@pytest.mark.simulate(seeds=3)
async def test_leaving_waits_for_on_notice_and_its_error_is_the_blocks():  # G9
    async def on_notice(notice):
        await anyio.sleep(100)
        raise KeyError(await mesh.call_one("echo", "saved"))

    with pytest.raises(KeyError, match="saved"):
        async with meshcore.open_procs(1, on_notice=on_notice) as procs:
            mesh = await procs.spawn(Worker)
            current_simulation().notice(procs, signal.SIGUSR2)
            await anyio.sleep(1)


@pytest.mark.anyio
async def test_a_sigterm_for_one_worker_stops_it_in_good_order_and_is_a_failure(tmp_path):
    with pytest.raises(meshcore.SupervisionError, match=r"Saver\[1\].* was stopped by SIGTERM"):
        async with meshcore.open_procs(2, on_notice=pytest.fail) as procs:
            mesh = await procs.spawn(Saver, tmp_path)
            os.kill(await mesh[1].call_one("pid"), signal.SIGTERM)
            await anyio.sleep_forever()
    assert (tmp_path / "rank-1").read_text() == "in good order"


@pytest.mark.anyio
@pytest.mark.slow
async def test_a_sigterm_ends_a_worker_that_holds_the_gil():  # G6
    def stick(_):
        subprocess.Popen(["sh", "-c", f"sleep 0.5; kill {os.getpid()}"])
        spin_holding_the_gil()

    with pytest.raises(meshcore.SupervisionError, match="had not stopped 2 s after SIGTERM"):
        async with meshcore.open_procs(1, config=Config(grace=0)) as procs:
            await (await procs.spawn(Worker)).call_one("run", stick)


@pytest.mark.anyio
@pytest.mark.one_case
@pytest.mark.parametrize("env", [{}, {"PYTHONUTF8": "1"}], ids=["forked", "by exec"])
async def test_what_a_worker_starts_still_dies_of_sigterm(env):
    def end_children(_):
        fork = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
        fork.start()
        fork.terminate()
        fork.join()
        (child := subprocess.Popen(["sleep", "60"])).terminate()
        os.kill(os.getpid(), signal.SIGUSR1)
        return fork.exitcode, child.wait()

    async with meshcore.open_procs(1, env=env) as procs:
        mesh = await procs.spawn(Worker)
        assert await mesh.call_one("run", end_children) == (-signal.SIGTERM,) * 2


JOB = """
    import os, pathlib, signal, sys, threading, meshcore

    class Trainer(meshcore.Actor):
        @meshcore.endpoint
        def save(self):
            pathlib.Path(sys.argv[1], f"rank-{meshcore.current_actor().rank}").touch()

    warned = threading.Event()
    with meshcore.open_procs(2, on_notice=lambda notice: warned.set()) as procs:
        trainers = procs.spawn(Trainer)
        print("training")
        warned.wait()
        trainers.call(Trainer.save)
    print(signal.getsignal(signal.SIGTERM) is signal.SIG_DFL)
"""


@pytest.mark.one_case
@pytest.mark.parametrize("who", ["the whole job", "the owner"])
def test_with_on_notice_the_owner_outlives_its_own_sigterm_and_saves(tmp_path, who):
    with program(tmp_path, JOB, tmp_path) as job:
        assert job.stdout.readline() == "training\n"
        for pid in family_of(job.pid) if who == "the whole job" else [job.pid]:
            os.kill(pid, signal.SIGTERM)
        assert job.communicate() == ("True\n", "") and job.returncode == 0
    assert len(list(tmp_path.glob("rank-*"))) == 2


@pytest.mark.slow
def test_an_owner_that_ignores_its_sigterm_is_not_kept_alive_by_spares(tmp_path):
    source = """
        import trio, meshcore

        async def main():
            config = meshcore.Config(notice=0.5)
            async with (
                meshcore.open_hosts(meshcore.launch.Local(2), spares=1, config=config) as hosts,
                meshcore.open_pool(1, launcher=hosts, on_notice=print),
            ):
                print("serving")
                await trio.sleep_forever()

        trio.run(main)
    """
    with program(tmp_path, source) as job:
        assert job.stdout.readline() == "serving\n"
        job.terminate()
        out, err = job.communicate()
    assert "SIGTERM" in out and "stopped 0.5 s after SIGTERM" in err and job.returncode == 1


@pytest.mark.slow
def test_a_busy_owner_that_is_signalled_with_its_host_hears_once(tmp_path):
    source = """
        import asyncio, os, signal, time, meshcore

        class Parent(meshcore.Actor):
            @meshcore.endpoint
            async def pid(self):
                return os.getppid()

        async def main():
            async with meshcore.open_procs(1, on_notice=lambda it: print(it.signal.name)) as procs:
                parent = await procs.spawn(Parent)
                for pid in (await parent.call_one("pid"), os.getpid()):
                    os.kill(pid, signal.SIGUSR1)
                time.sleep(2)
                await asyncio.sleep(1)

        asyncio.run(main())
    """
    assert run_program(tmp_path, source)[0] == "SIGUSR1\n"


@pytest.mark.slow
def test_a_sigterm_ends_an_owner_whose_block_would_outlive_its_hosts(tmp_path):
    source = """
        import meshcore

        with meshcore.open_hosts(on_notice=print, config=meshcore.Config(notice=0, grace=0)):
            print("open")
            with meshcore.open_port(0) as (_, receive):
                receive.receive()
    """
    with program(tmp_path, source) as job:
        assert job.stdout.readline() == "open\n"
        job.terminate()
        assert "the owner had SIGTERM 2 s ago" in job.communicate()[1]


@pytest.mark.simulate(seeds=3)
async def test_a_host_that_was_only_warned_is_a_spare_once_it_is_idle():
    async with (
        meshcore.open_hosts(Local(3), spares=1) as hosts,
        meshcore.open_pool(2, launcher=hosts) as pool,
    ):
        models = await pool.spawn(Worker)
        current_simulation().notice(hosts[1], signal.SIGUSR1)
        await moved_to(models, [0, 2])
        await anyio.sleep(1)
        current_simulation().kill_host(hosts[0])
        await moved_to(models, [1, 2])


@pytest.mark.anyio
@pytest.mark.slow
async def test_a_waiting_agent_passes_its_signals_on_and_outlives_its_job(monkeypatch):
    monkeypatch.setenv("MESHCORE_KEY", "a key")
    command, notices = [sys.executable, "-m", "meshcore", "agent", "--listen", "127.0.0.1:0"], []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as agent:
        try:
            launcher = meshcore.launch.Attach(agent.stdout.readline().split()[-1])
            async with meshcore.open_procs(1, launcher=launcher, on_notice=notices.append) as procs:
                mesh = await procs.spawn(Worker)
                for number in (signal.SIGUSR1, signal.SIGTERM):
                    agent.send_signal(number)
                    await until(lambda number=number: number in [it.signal for it in notices])
                assert await mesh.call_one("echo", "saved") == "saved"
            await until(lambda: agent.poll() is not None)
            assert agent.returncode == 0 and len(notices) == 2
        finally:
            agent.kill()
