import os

import anyio
import pytest

import meshcore
from meshcore.launch import Local, torch_env
from meshcore.testing import current_simulation
from tests.hosts.support import hosts_of, settled, variable
from tests.support import Worker


@pytest.fixture(autouse=True)
def four_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")


def noting(seen):
    def env(placement):
        seen[placement.replica, placement.rank] = ",".join(placement.gpus)
        return {}

    return env


@pytest.mark.anyio
async def test_a_process_is_told_its_own_and_keeps_them_through_a_kill():
    policy, seen = meshcore.Restart(), {}

    def env(placement):
        return noting(seen)(placement) | torch_env()(placement)

    async with meshcore.open_procs(2, gpus=2, env=env, on_failure=policy) as procs:
        mesh = await procs.spawn(Worker)
        await mesh[0].try_call("run", lambda _: os._exit(1))
        assert await variable(mesh, "CUDA_VISIBLE_DEVICES") == ["4,5", "6,7"] == [*seen.values()]
        assert await variable(mesh, "LOCAL_RANK") == ["0", "0"]


@pytest.mark.simulate(seeds=3)
async def test_each_is_handed_out_once_lowest_first_and_taken_back():
    first, second, third = {}, {}, {}
    async with meshcore.open_hosts(Local(2)) as hosts:
        async with meshcore.open_procs(2, launcher=hosts, gpus=1, env=noting(first), name="train"):
            with pytest.raises(meshcore.SupervisionError):
                options = {"gpus": 1, "env": noting(second), "launcher": hosts[1]}
                async with meshcore.open_procs(2, **options) as procs:
                    with pytest.raises(meshcore.UsageError) as refusal:
                        async with meshcore.open_procs(2, launcher=hosts, gpus=2, name="eval"):
                            pass
                    current_simulation().kill(procs[0])
                    await (await procs.spawn(Worker)).call("wait")
            async with meshcore.open_procs(2, launcher=hosts, gpus=3, env=noting(third)):
                pass
    assert [[*it.values()] for it in (first, second, third)] == [
        ["4", "4"],
        ["5", "6"],
        ["5,6,7", "5,6,7"],
    ]
    assert str(refusal.value) == (
        "'eval' needs 2 GPU(s) for each of 1 process(es) on simulated/1, which has 4: "
        "'train' holds GPU 4; a block of shape {'rank': 2} holds GPU 5, GPU 6"
    )


@pytest.mark.simulate(seeds=3)
@pytest.mark.parametrize("size", [2, 4])
async def test_two_blocks_of_halves_have_each_rank_on_the_same_gpu(size):
    first, second = {}, {}
    async with (
        meshcore.open_hosts() as hosts,
        meshcore.open_procs(size, launcher=hosts, gpus=0.5, env=noting(first), name="a"),
        meshcore.open_procs(size, launcher=hosts, gpus=0.5, env=noting(second)),
    ):
        assert first == second and [*first.values()] == ["4", "5", "6", "7"][:size]
        with pytest.raises(meshcore.UsageError, match=r"'a' holds 0.5 of GPU 4, 0.5 of GPU 5"):
            async with meshcore.open_procs(3, launcher=hosts, gpus=1):
                pass


@pytest.mark.simulate(seeds=1)
async def test_tenths_fill_a_gpu_exactly(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    async with meshcore.open_procs(10, gpus=0.1):
        pass
    with pytest.raises(meshcore.UsageError, match="nobody holds any"):
        async with meshcore.open_procs(11, gpus=0.1):
            pass


@pytest.mark.simulate(seeds=5)
async def test_a_pool_grows_where_there_are_gpus_and_gives_them_back_as_it_shrinks():
    async with (
        meshcore.open_hosts(Local(2)) as hosts,
        meshcore.open_procs(3, launcher=hosts[0], gpus=1, name="train"),
        meshcore.open_pool(4, launcher=hosts, gpus=1, name="serve") as pool,
    ):
        models = await pool.spawn(Worker)
        await pool.resize(5)
        assert sorted(await hosts_of(models)) == [0, 1, 1, 1, 1]
        with pytest.raises(meshcore.UsageError, match=r"'serve' needs.*it already holds"):
            await pool.resize(6)
        await pool.resize(0)
        async with meshcore.open_procs(4, launcher=hosts[1], gpus=1):
            await pool.resize(1)
            assert await hosts_of(models) == [0]


@pytest.mark.simulate(seeds=5)
async def test_ranks_get_the_gpus_of_the_spare_that_they_move_to():
    options = {"gpus": 2, "on_failure": meshcore.Restart(), "name": "train"}
    async with (
        meshcore.open_hosts(Local(2), spares=1) as hosts,
        meshcore.open_procs(2, launcher=hosts, **options) as procs,
    ):
        mesh = await procs.spawn(Worker)
        current_simulation().kill_host(hosts)

        async def has_moved():
            return await hosts_of(mesh) == [1, 1]

        await settled(has_moved)
        with pytest.raises(meshcore.UsageError, match="simulated/1, which has 4: 'train' holds"):
            async with meshcore.open_procs(1, launcher=hosts, gpus=0.1):
                pass


@pytest.mark.anyio
@pytest.mark.slow
async def test_none_hides_them_all():
    async with meshcore.open_procs(1, gpus=0) as procs:
        assert await variable(await procs.spawn(Worker), "CUDA_VISIBLE_DEVICES") == [""]


@pytest.mark.simulate(seeds=1)
async def test_what_cannot_be_given_is_refused(monkeypatch):
    for gpus in (1.5, -1, True, "1", float("nan")):
        with pytest.raises(meshcore.UsageError, match="gpus"):
            meshcore.open_procs(1, gpus=gpus)
    with pytest.raises(meshcore.UsageError, match="env= must leave it out"):
        async with meshcore.open_procs(1, gpus=1, env=torch_env(range(8))):
            pass
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(meshcore.UsageError, match="on simulated, which has none"):
        async with meshcore.open_pool(1, gpus=1):
            pass


@pytest.mark.simulate(seeds=8)
async def test_what_fitted_on_a_host_has_the_same_gpus_on_its_spare_whoever_comes_first():
    seen = {name: {} for name in "abc"}

    def block(name, size, gpus, backoff):
        options = {"env": noting(seen[name]), "on_failure": meshcore.Restart(backoff=backoff)}
        return meshcore.open_procs(size, launcher=hosts, gpus=gpus, **options)

    async with meshcore.open_hosts(Local(2), spares=1) as hosts:
        async with block("a", 1, 2, 1), block("b", 2, 0.5, 0), block("c", 2, 0.5, 0.5):
            before = {name: dict(each) for name, each in seen.items()}
            for each in seen.values():
                each.clear()
            current_simulation().kill_host(hosts)
            await anyio.sleep(5)
    assert seen == before and seen["b"] == seen["c"] == {(None, 0): "6", (None, 1): "7"}
