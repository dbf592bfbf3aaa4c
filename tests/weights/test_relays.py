"""A box crosses to a host once, and hosts that have it serve those that come later."""

import contextlib
import weakref

import numpy as np
import pytest
import trio

import meshcore
from meshcore.launch import Local
from meshcore.testing import current_simulation
from meshcore.weights import Region, open_weights
from tests.support import Worker, rank
from tests.weights.support import MB, grid, half, items, publish_rows, pull, received, statistics

pytestmark = pytest.mark.simulate(seeds=3)


@contextlib.asynccontextmanager
async def published(hosts):
    """Version 1 on the first host, and two pullers on each of so many others."""
    size, launcher = {"host": hosts + 1, "tp": 2}, Local(hosts + 1)
    async with (
        meshcore.open_procs(size, launcher=launcher, on_failure=lambda failure: None) as procs,
        open_weights(2) as weights,
    ):
        trainers = await procs[:2].spawn(Worker)
        await trainers.call(Worker.run, publish_rows, weights, 1)
        yield weights, trainers, await procs[2:].spawn(Worker)


async def served(mesh, weights):
    return [it.bytes_served / MB for it in await mesh.call(Worker.run, statistics, weights)]


async def test_replicas_that_pull_at_once_form_a_chain():
    async with published(5) as (weights, trainers, pullers):
        results = await pullers.call(Worker.run, lambda it: pull(it, weights, columns=rank() % 2))
        assert list(results) == [(1, {1})] * 10
        assert await served(trainers, weights) == [2, 2]
        assert sorted(await served(pullers, weights)) == [0] * 2 + [2] * 8


async def test_small_arrays_that_every_rank_has_do_not_hold_up_a_chain():
    def model(fill):
        whole = {f"{layer}.norm": np.full(8, fill, "f4") for layer in range(24)}
        return whole | {f"{layer}.w": half(grid(2, fill), 1, rank() % 2) for layer in range(24)}

    async def publish(_, version):  # from one rank, since a simulated link has a speed of its own
        whole = {key: np.ones(value.shape, "f4") for key, value in model(0).items()}
        await weights.publish({} if rank() else whole, version=version, rank=rank())

    async def seconds(mesh, version):
        began = trio.current_time()
        await trainers.call(Worker.run, publish, version)
        await mesh.call(Worker.run, lambda _: weights.pull_into(model(0), timeout=None))
        return trio.current_time() - began

    async with published(4) as (weights, trainers, pullers):
        for mesh in (trainers, pullers):
            current_simulation().delay(mesh, 0.002)
        assert await seconds(pullers, 2) < 1.3 * await seconds(pullers[:2], 3)


@pytest.mark.parametrize("at_once", [True, False])
async def test_a_box_crosses_to_a_host_once_whatever_the_layouts(at_once):
    async with published(1) as (weights, trainers, pullers):
        for some in [pullers] if at_once else pullers:
            await some.call(Worker.run, lambda it: pull(it, weights, columns=[None, 1][rank()]))
        paths = await pullers.call(Worker.run, received, weights)
        assert sum(each.get("link", 0) for each in paths) == 4 * MB
        assert sum(each.get("shm", 0) for each in paths) == 2 * MB
        assert sum(await served(trainers, weights)) == 4


async def test_a_host_that_has_finished_serves_a_later_one():
    async with published(2) as (weights, trainers, pullers):
        for puller in pullers[::2]:
            assert await puller.call_one(Worker.run, pull, weights) == (1, {1})
        assert sum(await served(trainers, weights)) == 4 == (await served(pullers, weights))[0]


async def test_what_the_user_has_since_changed_is_never_served():
    async with published(2) as (weights, trainers, pullers):
        await pullers[0].call(Worker.run, pull, weights)
        await pullers[0].call(Worker.run, lambda it: it.log[0].__setitem__((300, 7), 1.5))
        assert await pullers[2].call_one(Worker.run, pull, weights) == (1, {1})
        assert sum(await served(trainers, weights)) == 4 + 1 / 4  # one batch


async def test_a_relay_does_not_keep_the_users_arrays():
    async def pull_and_drop(worker):
        await pull(worker, weights)
        return weakref.ref(worker.log.pop())() is None

    async with published(2) as (weights, trainers, pullers):
        assert await pullers[0].call_one(Worker.run, pull_and_drop)
        assert await pullers[2].call_one(Worker.run, pull, weights) == (1, {1})
        assert sum(await served(trainers, weights)) == 4 + 4


async def test_a_relay_that_has_rounded_serves_only_those_who_would_round_alike():
    async def fill(worker, dtype):
        worker.log.append(np.zeros(5, dtype))
        await weights.pull_into({"w": worker.log[-1]})
        return worker.log[-1].tobytes() == exact.astype(dtype).tobytes()

    exact = np.random.default_rng(0).random(5)
    async with meshcore.open_procs(4, launcher=Local(4)) as procs, open_weights() as weights:
        mesh = await procs.spawn(Worker)
        await mesh[0].call(Worker.run, lambda _: weights.publish({"w": exact}, version=0))
        for puller, dtype in zip(mesh[1:], ["f2", "f4", "f2"], strict=True):
            assert await puller.call_one(Worker.run, fill, dtype)
        assert [size * MB for size in await served(mesh, weights)] == [80, 10, 0, 0]


@pytest.mark.parametrize("fault", ["kill", "kill_host", "pause", "partition"])
async def test_the_loss_of_a_relay_half_way_costs_its_readers_at_most_a_moment(fault):  # G8
    async with published(3) as (weights, _, pullers):
        await pullers[0].call(Worker.run, pull, weights)
        current_simulation().delay(pullers[0], 0.002)
        reply = await pullers[2::2].start(Worker.beside, pull, weights)
        while not await pullers[2].call_one(Worker.run, lambda it: it.log and max(items(it)) > 0):
            await trio.sleep(0.001)
        assert not reply.done()
        getattr(current_simulation(), fault)(pullers[0], *[20] * fault.startswith("pa"))
        with trio.fail_after(2.5):
            assert list(await reply.result()) == [(1, {1})] * 2
        with trio.fail_after(0.5):  # it is no longer offered
            assert await pullers[3].call_one(Worker.run, pull, weights) == (1, {1})
        await trio.sleep(20)


async def test_a_relay_that_only_waits_for_a_slow_publisher_is_not_given_up():
    async with published(2) as (weights, trainers, pullers):
        current_simulation().pause(trainers, 10)
        assert list(await pullers[::2].call(Worker.run, pull, weights)) == [(1, {1})] * 2
        assert sum(await served(trainers, weights)) == 4


async def test_a_strided_destination_is_served_during_its_pull():
    async def fill(_):
        wide = np.zeros((1024, 1024), "f4")
        await weights.pull_into({"w": Region(wide[:, ::2], (0, 0), wide.shape)})
        return set(wide[:, ::2].ravel()), set(wide[:, 1::2].ravel())

    async with published(2) as (weights, trainers, pullers):
        current_simulation().delay(trainers, 0.001)
        assert list(await pullers[::2].call(Worker.run, fill)) == [({1}, {0})] * 2
        assert sum(await served(trainers, weights)) == 2


async def test_one_pullers_overlapping_arrays_never_reach_another():
    async def fill(worker, is_tangled):
        worker.log = a, b = np.zeros((4, 4)), np.zeros((4, 4))
        await weights.pull_into({"a": a, "b": a[::-1] if is_tangled else b})
        return set(a.ravel()), set(b.ravel())

    values = {"a": np.ones((4, 4)), "b": np.full((4, 4), 2.0)}
    async with meshcore.open_procs(3, launcher=Local(3)) as procs, open_weights() as weights:
        mesh = await procs.spawn(Worker)
        await mesh[0].call(Worker.run, lambda _: weights.publish(values, version=0))
        await mesh[1].call(Worker.run, fill, True)
        assert await mesh[2].call_one(Worker.run, fill, False) == ({1}, {2})
