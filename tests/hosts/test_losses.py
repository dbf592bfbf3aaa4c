import hashlib
import os
import signal
import threading

import anyio
import pytest

import meshcore
from meshcore import Restart
from meshcore.launch import Local, torch_env
from meshcore.testing import current_simulation
from tests.hosts.support import host_processes, hosts_of, settled, variable
from tests.support import Worker, all_exit_within, rank, until


async def moved_to(mesh, expected):
    async def has_moved():
        return await hosts_of(mesh) == expected

    await settled(has_moved)


@pytest.mark.anyio
async def test_a_lost_hosts_ranks_go_on_from_a_spare_behind_the_same_handles():
    failures = []
    policy = Restart(scope="mesh", on_restart=failures.append)
    async with (
        meshcore.open_hosts(Local(3), spares=1) as hosts,
        meshcore.open_procs(4, launcher=hosts, env=torch_env(), on_failure=policy) as procs,
        meshcore.open_procs(1, launcher=hosts[1]) as others,
    ):
        mesh, other = await procs.spawn(Worker), await others.spawn(Worker)
        await other.call_one("note", mesh)
        ports = await variable(mesh, "MASTER_PORT")
        os.kill((doomed := await host_processes(mesh[0]))[0], signal.SIGKILL)
        await until(lambda: failures)
        assert await hosts_of(mesh) == [2, 2, 1, 1] and hosts[0].name.endswith("/2")
        assert len(set(new := await variable(mesh, "MASTER_PORT"))) == 1 and new != ports
        assert list(await other.call_one("run", lambda it: it.log[0].call("echo", 1))) == [1] * 4
        assert all_exit_within(2, doomed)
    assert len(failures) == 1 and "was lost with its host" in failures[0].reason


@pytest.mark.simulate(seeds=10)
@pytest.mark.parametrize("fault", ["kill_host", "partition"])
async def test_all_blocks_on_a_host_follow_it_to_one_spare_and_casts_are_relayed_there(fault):
    config = meshcore.Config(host_timeout=2, fanout=1)
    async with (
        meshcore.open_hosts(Local(5), spares=2, config=config) as hosts,
        meshcore.open_procs(6, launcher=hosts, on_failure=Restart()) as procs,
        meshcore.open_pool(2, launcher=hosts[:2]) as pool,
    ):
        mesh, models = await procs.spawn(Worker), await pool.spawn(Worker)
        for spare in (3, 4):
            getattr(current_simulation(), fault)(hosts[0])
            await moved_to(mesh, [spare, spare, 1, 1, 2, 2])
            await moved_to(models, [spare, 1])
        began = anyio.current_time()
        await mesh.cast("note", "x")
        assert list(await mesh.call("read_log")) == [["x"]] * 6
        assert anyio.current_time() - began < 0.1  # or a relay has been bypassed


@pytest.mark.simulate(seeds=10)
async def test_with_no_spare_left_a_mesh_raises_and_a_pool_shrinks():  # G6
    async with (
        meshcore.open_hosts(Local(3), spares=1) as hosts,
        meshcore.open_pool(2, launcher=hosts) as pool,
    ):
        models = await pool.spawn(Worker)
        with pytest.raises(meshcore.SupervisionError, match=r"simulated/2.*no spare is left"):
            async with meshcore.open_procs(2, launcher=hosts, on_failure=Restart()) as procs:
                mesh = await procs.spawn(Worker)
                current_simulation().kill_host(hosts[1])
                await moved_to(mesh, [0, 2])
                current_simulation().kill_host(hosts[1])
                await anyio.sleep_forever()
        await moved_to(models, [0])
        with pytest.raises(meshcore.MeshError, match="simulated/2 is lost, as its agent was kill"):
            async with meshcore.open_procs(2, launcher=hosts):
                pass
        async with meshcore.open_procs(2, launcher=hosts[0]) as procs:
            assert await hosts_of(await procs.spawn(Worker)) == [0, 0]


@pytest.mark.simulate(seeds=10)
async def test_a_pool_that_loses_two_hosts_at_once_goes_on_with_the_one_spare():
    async with (
        meshcore.open_hosts(Local(3), spares=1) as hosts,
        meshcore.open_pool(2, launcher=hosts) as pool,
    ):
        models = await pool.spawn(Worker)
        current_simulation().kill_host(hosts)
        await moved_to(models, [2])


@pytest.mark.simulate(seeds=5)
async def test_a_spare_that_was_lost_first_is_passed_over():
    config = meshcore.Config(host_timeout=2)
    async with (
        meshcore.open_hosts(Local(3), spares=2, config=config) as hosts,
        meshcore.open_procs(1, launcher=hosts, on_failure=Restart()) as procs,
    ):
        mesh = await procs.spawn(Worker)
        current_simulation().kill_host(hosts)
        await until(lambda: hosts.name == "simulated/1")
        current_simulation().partition(hosts)
        await moved_to(mesh, [2])


@pytest.mark.simulate(seeds=5)
async def test_a_block_that_gives_up_on_a_host_too_soon_goes_back_to_it():
    options = {"on_failure": Restart(), "config": meshcore.Config(host_timeout=1)}
    async with (
        meshcore.open_hosts(Local(3), spares=1) as hosts,
        meshcore.open_procs(2, launcher=hosts, **options) as procs,
    ):
        mesh = await procs.spawn(Worker)
        await mesh.cast("note", "before")
        await mesh.flush()
        current_simulation().partition(hosts[1], 5)
        await anyio.sleep(4)
        assert list(await mesh.call("read_log")) == [["before"], []]
        assert await hosts_of(mesh) == [0, 1]


@pytest.mark.simulate(seeds=5)
async def test_a_restart_on_request_uses_a_spare_too():
    failures = []
    async with (
        meshcore.open_hosts(Local(2), spares=1) as hosts,
        meshcore.open_procs(1, launcher=hosts, on_failure=failures.append) as procs,
    ):
        mesh = await procs.spawn(Worker)
        for losses in (1, 2):
            current_simulation().kill_host(hosts)
            await until(lambda losses=losses: len(failures) == losses)
            if losses == 1:
                await procs.restart()
                assert await hosts_of(mesh) == [1]
        with pytest.raises(meshcore.ActorDied, match=r"cannot restart.*no spare is left"):
            await procs.restart()


@pytest.mark.simulate(seeds=5)
@pytest.mark.parametrize("whose", ["block", "spawn"])
async def test_a_dimension_as_the_scope_restarts_the_ranks_with_that_coordinate(whose):
    policy = Restart(scope="dp")
    shape, options = ({"dp": 3, "tp": 2}, {"on_failure": policy}) if whose == "block" else (6, {})
    async with meshcore.open_procs(shape, **options) as procs:
        spawner = procs.flatten().split(dp=3, tp=2).options(on_failure=policy)
        mesh = await (procs.flatten() if whose == "block" else spawner).spawn(Worker)
        await mesh.call("note", "old")
        current_simulation().kill(mesh[3])
        await anyio.sleep(1)
        assert [len(log) for log in await mesh.call("read_log")] == [1, 1, 0, 0, 1, 1]


@pytest.mark.simulate(seeds=1)
async def test_a_scope_that_is_no_dimension_is_refused():
    with pytest.raises(ValueError, match="one of rank, mesh, dp here, not 'pp'"):
        meshcore.open_procs({"dp": 2}, on_failure=Restart(scope="pp"))
    async with meshcore.open_procs(2) as procs:
        with pytest.raises(ValueError, match="not 'dp'"):
            await procs.options(on_failure=Restart(scope="dp")).spawn(Worker)


@pytest.mark.simulate(seeds=5)
@pytest.mark.parametrize("how", ["a slice's policy", "a slice", "a dimension", "each in turn"])
async def test_running_processes_always_agree_on_their_rendezvous(how):
    told = {}

    def env(placement):
        told[placement.rank] = placement.rendezvous
        return {}

    scope = {"a dimension": "dp"}.get(how, "rank")
    async with meshcore.open_procs({"dp": 3}, env=env, on_failure=Restart(scope=scope)) as procs:
        await procs[0].spawn(Worker)
        policy = Restart(scope="mesh") if how == "a slice's policy" else None
        await procs[1:].options(on_failure=policy).spawn(Worker)
        if how == "a slice":
            await procs[1:].restart()
        else:
            current_simulation().kill(procs if how == "each in turn" else procs[1])
        await anyio.sleep(1)
        assert len(before := set(told.values())) == 1
        await procs.restart()
        assert len(after := set(told.values())) == 1 and after != before


def spin_holding_the_gil():
    import re

    re.match("(a+)+b", "a" * 100)


@pytest.mark.anyio
@pytest.mark.one_case
@pytest.mark.parametrize("how", ["holds the GIL", "awaits", "is stopped"])
async def test_what_is_hung_is_killed_and_its_failure_has_its_stack(how):  # G6
    async def hang_here(worker):
        if rank() == 1:
            if how == "is stopped":
                os.kill(os.getpid(), signal.SIGSTOP)
            spin_holding_the_gil() if how == "holds the GIL" else await anyio.sleep_forever()

    failures = []
    policy = Restart(hung_after=1.5, on_restart=failures.append)
    async with meshcore.open_procs(2, on_failure=policy) as procs:
        mesh = await procs.spawn(Worker)
        before = await mesh.call("pid")
        assert isinstance((await mesh.try_call("run", hang_here))[1], meshcore.ActorDied)
        after = await mesh.call("pid")
    assert after[0] == before[0] and after[1] != before[1] and failures[0].rank == 1
    assert "Restart.hung_after" in failures[0].reason and "hang_here" in failures[0].reason


@pytest.mark.slow
@pytest.mark.anyio
async def test_so_it_has_if_the_kernels_accounts_do_not_show_who_keeps_the_gil():  # G6
    def hang_here(worker):
        threading.Thread(target=hashlib.pbkdf2_hmac, args=("sha1", b"", b"", 1 << 30)).start()
        spin_holding_the_gil()

    failures = []
    policy = Restart(hung_after=1.5, on_restart=failures.append)
    async with meshcore.open_procs(1, on_failure=policy) as procs:
        mesh = await procs.spawn(Worker)
        await mesh.try_call("run", hang_here)
        await mesh.call("pid")
    assert "hang_here" in failures[0].reason


@pytest.mark.simulate(seeds=5)
async def test_only_one_handler_or_one_stop_that_lasts_so_long_counts():  # G8
    failures = []
    policy = Restart(hung_after=10, on_restart=failures.append)
    async with meshcore.open_procs(1) as procs:
        watched = await procs.options(on_failure=policy).spawn(Worker)
        unwatched = await procs.spawn(Worker)
        await unwatched.call_one("run", lambda _: anyio.sleep(50))
        await unwatched.aclose()
        for _ in range(5):
            await watched.call_one("run", lambda _: anyio.sleep(9.9))
            current_simulation().pause(procs, 9.9)
            await anyio.sleep(12)
        assert not failures
        with pytest.raises(meshcore.ActorDied, match=r"had Worker\[0\] in wait for 10 s"):
            await watched.call_one("wait")
        await watched.call_one("echo", 1)
        current_simulation().pause(procs)
        await anyio.sleep(15)
        assert "had been stopped for 10 s" in failures[1].reason
        with pytest.raises(meshcore.UsageError, match="only for workers"):
            await procs.node.options(on_failure=policy).spawn(Worker)


@pytest.mark.simulate(seeds=3)
async def test_a_hung_concurrent_handler_is_seen_behind_a_busy_serial_one():
    async with meshcore.open_procs(1, on_failure=Restart(hung_after=10)) as procs:
        mesh = await procs.spawn(Worker)
        reply = await mesh.start_one("beside", lambda _: anyio.sleep_forever())
        with pytest.raises(meshcore.ActorDied, match="in beside for 10 s"):
            for _ in range(5):
                await mesh.call_one("run", lambda _: anyio.sleep(3))
        reply.cancel()


@pytest.mark.anyio
@pytest.mark.slow
async def test_a_host_that_is_frozen_for_good_is_replaced():  # G6
    config = meshcore.Config(host_timeout=3)
    async with (
        meshcore.open_hosts(Local(2), spares=1, config=config) as hosts,
        meshcore.open_procs(1, launcher=hosts, on_failure=Restart()) as procs,
    ):
        mesh = await procs.spawn(Worker)
        for pid in (frozen := await host_processes(mesh)):
            os.kill(pid, signal.SIGSTOP)
        await moved_to(mesh, [1])
    assert all_exit_within(0, frozen)


@pytest.mark.simulate(seeds=1)
async def test_the_simulator_waits_for_a_long_limit_or_notice_before_it_calls_a_program_stuck():
    async with meshcore.open_procs(1, on_failure=Restart(hung_after=300)) as procs:
        with pytest.raises(meshcore.ActorDied, match="hung_after"):
            await (await procs.spawn(Worker)).call_one("wait")
    with pytest.raises(meshcore.SupervisionError, match="5000 s after SIGTERM"):
        async with meshcore.open_procs(1, config=meshcore.Config(notice=5000)) as procs:
            current_simulation().notice(procs)
            await anyio.sleep_forever()
