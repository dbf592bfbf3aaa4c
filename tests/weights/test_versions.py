"""Which versions stay, who waits for whom, and what a death does. All on the virtual clock."""

import contextlib
import gc
import weakref

import numpy as np
import pytest
import trio

import meshcore
from meshcore.launch import Local
from meshcore.testing import current_simulation
from meshcore.weights import WeightsError, WeightsTimeout, open_weights
from meshcore.weights._snapshots import Snapshot
from tests.support import Worker, segments, until
from tests.weights.support import MB, grid, items, publish_rows, pull, statistics

pytestmark = pytest.mark.simulate(seeds=5)


def open_far(hosts=2, **options):
    options.setdefault("on_failure", lambda failure: None)
    return meshcore.open_procs(2 * hosts, launcher=Local(hosts), **options)


async def start_slow_pull(puller, weights, **options):
    """It gives the reply, once some of the arrays have been written, and not all."""
    current_simulation().delay(puller, 0.01)
    reply = await puller.start_one(Worker.beside, lambda it: pull(it, weights, **options))
    while not await puller.call_one(Worker.beside, lambda it: it.log and max(items(it)) > 0):
        await trio.sleep(0.01)
    assert not reply.done()
    return reply


async def test_a_snapshot_is_of_its_moment_and_only_the_newest_stay():
    async with meshcore.open_node(), open_weights(keep=2) as weights:
        assert await weights.latest() is None
        array, mine = np.zeros(3), {"w": np.zeros(3)}
        for version in (1, 2, 4, 8):
            array[:] = version
            await weights.publish({"w": array}, version=version)
        array[:] = -1
        assert (await weights.pull_into(mine), mine["w"][0]) == (8, 8)
        assert (await weights.pull_into(mine, version=4), mine["w"][0]) == (4, 4)
        for gone in (2, 5):
            with pytest.raises(
                WeightsError, match="dropped or skipped; those kept: 4, 8"
            ) as caught:
                await weights.pull_into(mine, version=gone)
            assert not caught.value.mixed


async def test_a_pull_waits_for_every_rank_and_its_timeout_says_for_which():  # G5
    async with open_far() as procs, open_weights(2) as weights:
        trainers, puller = await procs[:2].spawn(Worker), await procs[2].spawn(Worker)
        await trainers[0].call(Worker.run, publish_rows, weights, 1)
        began = trio.current_time()
        with pytest.raises(WeightsTimeout, match=r"within 3 s: .* version 1 lacks rank 1$"):
            await puller.call_one(Worker.run, pull, weights, timeout=3)
        assert trio.current_time() - began == pytest.approx(3, abs=0.05)
        reply = await puller.start_one(Worker.run, pull, weights, version=2)
        await trainers[1].call(Worker.run, publish_rows, weights, 1)
        await trainers.call(Worker.run, publish_rows, weights, 2)
        assert await reply.result() == (2, {2})


@pytest.mark.parametrize("keep", [1, 2])
async def test_a_slow_pull_keeps_its_version_and_delays_no_trainer(keep):
    async with open_far() as procs, open_weights(2, keep) as weights:
        trainers, puller = await procs[:2].spawn(Worker), await procs[2].spawn(Worker)
        await trainers.call(Worker.run, publish_rows, weights, 1)
        reply = await start_slow_pull(puller, weights)
        current_simulation().pause(puller, 10)
        with trio.fail_after(5):
            for version in range(2, 8):
                await trainers.call(Worker.run, publish_rows, weights, version)
        assert await reply.result() == (1, {1})
        held = [it.bytes_held for it in await trainers.call(Worker.run, statistics, weights)]
        assert held == [(keep + 1) * 2 * MB] * 2


async def test_a_rank_that_runs_ahead_waits_and_says_for_whom():  # G7
    async with open_far() as procs, open_weights(2, keep=1) as weights:
        trainers = await procs[:2].spawn(Worker)
        await trainers.call(Worker.run, publish_rows, weights, 1)
        await trainers[0].call(Worker.run, publish_rows, weights, 2)
        with pytest.raises(
            WeightsTimeout, match="room in rank 0's snapshots: version 2 lacks rank 1"
        ):
            await trainers[0].call_one(Worker.run, publish_rows, weights, 3)
        reply = await trainers[0].start(Worker.run, publish_rows, weights, 3)
        await trainers[1].call(Worker.run, publish_rows, weights, 3)  # so 2 will never be whole
        await reply.result()
        assert await weights.latest() == 3


async def test_a_puller_that_is_stopped_holds_its_version_only_until_its_deadline():
    async with open_far(3) as procs, open_weights(2, keep=1) as weights:
        trainers, pullers = await procs[:2].spawn(Worker), await procs[2::2].spawn(Worker)
        replies = []
        for version, puller in enumerate(pullers, 1):
            await trainers.call(Worker.run, publish_rows, weights, version)
            replies.append(await start_slow_pull(puller, weights, timeout=10))
            current_simulation().pause(puller, 20)
        with pytest.raises(WeightsTimeout, match=r"version 1 is being pulled by Worker\[0\]"):
            await trainers[0].call_one(Worker.run, publish_rows, weights, 3, timeout=1)
        with trio.fail_after(11):
            await trainers.call(Worker.run, publish_rows, weights, 3)
        for reply in replies:
            with pytest.raises(WeightsTimeout, match=r"waiting for rank .* now a mix of versions"):
                await reply.result()


async def test_a_publishers_death_fails_a_pull_as_mixed_and_frees_the_others_snapshots():  # G6
    async with open_far() as procs, open_weights(2) as weights:
        trainers, puller = await procs[:2].spawn(Worker), await procs[2].spawn(Worker)
        await trainers.call(Worker.run, publish_rows, weights, 1)
        reply = await start_slow_pull(puller, weights)
        current_simulation().kill(trainers[1])
        with pytest.raises(WeightsError, match=r"SIGKILL.* now a mix of versions") as caught:
            await reply.result()
        assert caught.value.mixed and "rank 1" in str(caught.value)
        assert await weights.latest() is None
        with pytest.raises(WeightsTimeout, match=r"no rank is publishing any; rank 1 .* SIGKILL"):
            await puller.call_one(Worker.run, pull, weights)
        assert (await trainers[0].call_one(Worker.run, statistics, weights)).bytes_held == 0


@pytest.mark.parametrize("how", ["mesh", "rank", "closed"])
async def test_successors_go_back_to_a_checkpoint_and_are_never_joined_with_the_past(how):
    async def publish(_, version, value):
        at = meshcore.current_actor().rank
        await weights.publish({f"k{at}": value}, version=version, rank=at)

    policy = meshcore.Restart(scope="mesh" if how == "mesh" else "rank")
    async with meshcore.open_procs(2, on_failure=policy) as procs, open_weights(2) as weights:
        trainers = await procs.spawn(Worker)
        await trainers.call(Worker.run, publish, 12, 0)
        await trainers[1].call(Worker.run, publish, 13, 0)
        if how != "closed":
            current_simulation().kill(trainers[0])
            await trio.sleep(1)
        else:
            await trainers.aclose()
            assert await weights.pull_into({"k1": 1}) == 12  # its process has the snapshot
            trainers = await procs.spawn(Worker)
        await trainers[0].call(Worker.run, publish, 13, 1)
        assert await weights.latest() != 13
        await trainers.call(Worker.run, publish, 11, 2)
        assert await weights.pull_into(mine := {"k0": 0, "k1": 0}) == 11
        assert mine == {"k0": 2, "k1": 2}


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
async def test_a_step_that_failed_on_one_rank_can_be_published_again_by_all(order):
    async with meshcore.open_procs(2) as procs, open_weights(2) as weights:
        trainers = await procs.spawn(Worker)
        for at in (0, *order):
            await trainers[at].call(Worker.run, publish_rows, weights, 1)
        assert await trainers[0].call_one(Worker.run, pull, weights) == (1, {1})


async def test_a_rank_that_moves_to_another_process_leaves_nothing_in_the_first():
    async with meshcore.open_procs(2) as procs, open_weights() as weights:
        mesh = await procs.spawn(Worker)
        for version in range(6):
            publisher = mesh[version // 3]
            await publisher.call(
                Worker.run, lambda _, n: weights.publish({"n": n}, version=n), version
            )
        await trio.sleep(1)
        assert [it.bytes_held for it in await mesh.call(Worker.run, statistics, weights)] == [
            0,
            768,
        ]


async def test_a_restarted_generator_catches_up_and_its_lease_goes_with_it():
    class Generator(Worker):
        async def __aenter__(self):
            self.first = await pull(self, weights)

        async def __aexit__(self, *_):
            pass

    async with open_far(on_failure=meshcore.Restart()) as procs, open_weights(2, 1) as weights:
        trainers = await procs[:2].spawn(Worker)
        await trainers.call(Worker.run, publish_rows, weights, 0)
        generator = await procs[2].spawn(Generator)
        for version in (1, 2, 3):
            await trainers.call(Worker.run, publish_rows, weights, version, timeout=0.5)
            await generator.call(Worker.run, lambda it: it.log[0].fill(-1))
            reply = await start_slow_pull(generator, weights, timeout=None)
            current_simulation().kill(generator)
            with pytest.raises(meshcore.ActorDied):
                await reply.result()
            assert await generator.call_one(Worker.run, lambda it: it.first) == (version, {version})


async def test_a_cancelled_pull_writes_nothing_afterwards():
    async with open_far() as procs, open_weights(2) as weights:
        trainers, puller = await procs[:2].spawn(Worker), await procs[2].spawn(Worker)
        await trainers.call(Worker.run, publish_rows, weights, 1)
        (await start_slow_pull(puller, weights, timeout=None)).cancel()
        await trio.sleep(0.05)
        await puller.call(Worker.run, lambda it: it.log[0].fill(-2))
        await trio.sleep(60)
        assert await puller.call_one(Worker.run, items) == {-2}


async def test_leaving_waits_for_pulls_fails_those_that_wait_and_frees_everything():  # G1, G6
    async with open_far() as procs:
        trainers, pullers = await procs[:2].spawn(Worker), await procs[2:].spawn(Worker)
        async with open_weights(2) as weights:
            before = segments()
            await trainers.call(Worker.run, publish_rows, weights, 1)
            snapshots = segments() - before
            waiting = await pullers[1].start_one(Worker.run, pull, weights, version=2)
            reply = await start_slow_pull(pullers[0], weights)
        assert await reply.result() == (1, {1})
        with pytest.raises(WeightsError, match="the block of open_weights has ended"):
            await waiting.result()
        await until(lambda: not snapshots & segments())
        assert len(snapshots) == 2
        for late in (
            weights.latest(),
            weights.pull_into({}),
            weights.publish({}, version=2, rank=0),
        ):
            with pytest.raises(WeightsError, match="the block of open_weights has ended"):
                await late


async def test_a_repeat_needs_no_room_and_a_failed_publish_leaves_latest_true():
    async with open_far() as procs, open_weights(2, keep=1) as weights:
        trainers, puller = await procs[:2].spawn(Worker), await procs[2].spawn(Worker)
        await trainers.call(Worker.run, publish_rows, weights, 1, dtype="float16")
        reply = await start_slow_pull(puller, weights)
        current_simulation().pause(puller, 10)
        for mesh in (trainers, trainers[0]):
            await mesh.call(Worker.run, publish_rows, weights, 2, dtype="float16")
        assert await trainers[1].call_one(Worker.run, pull, weights, timeout=1) == (2, {2})
        await trainers[0].call(Worker.run, publish_rows, weights, 3)  # for which 2 has to go
        assert await weights.latest() == 2
        with pytest.raises(meshcore.UsageError, match="version 3 was refused"):
            await trainers[1].call_one(Worker.run, publish_rows, weights, 3, 1)
        assert await weights.latest() is None
        assert await reply.result() == (1, {1})


async def test_a_rank_is_not_held_up_by_a_version_that_another_has_skipped():
    async with meshcore.open_procs(2) as procs, open_weights(2, keep=1) as weights:
        trainers = await procs.spawn(Worker)
        for at, version in [(0, 1), (1, 1), (0, 3), (1, 2), (1, 3)]:
            await trainers[at].call(Worker.run, publish_rows, weights, version)
        assert await weights.latest() == 3


async def test_a_mesh_that_takes_over_is_not_joined_with_the_old_ones_draft():
    async with meshcore.open_procs(4) as procs, open_weights(2) as weights:
        old, new = await procs[:2].spawn(Worker), await procs[2:].spawn(Worker)
        await old.call(Worker.run, publish_rows, weights, 1)
        await old[0].call(Worker.run, publish_rows, weights, 2)
        await new[1].call(Worker.run, publish_rows, weights, 2)
        assert await weights.latest() == 1
        for version in (2, 3):
            await new.call(Worker.run, publish_rows, weights, version)
        await trio.sleep(1)
        assert [it.bytes_held for it in await old.call(Worker.run, statistics, weights)] == [0, 0]


async def test_a_snapshot_that_is_being_taken_as_its_version_is_lost_goes_afterwards(monkeypatch):
    async def slowly(snapshot, arrays):
        await trio.sleep(5)
        await lend(snapshot, arrays)

    lend = Snapshot.lend
    async with open_far() as procs, open_weights(2) as weights:
        trainers = await procs[:2].spawn(Worker)
        await trainers.call(Worker.run, publish_rows, weights, 1)
        monkeypatch.setattr(Snapshot, "lend", slowly)
        reply = await trainers[0].start(Worker.run, publish_rows, weights, 2)
        await trio.sleep(1)
        current_simulation().kill(trainers[1])
        await reply.result()
        assert await weights.latest() is None


@pytest.mark.parametrize("how", ["timeout", "death", "cancellation"])
async def test_a_pull_that_fails_keeps_no_reference_to_its_arrays(how):
    async def fail_it(scope):
        await trio.sleep(0.5)
        if how == "death":
            current_simulation().kill(trainers[1])
        elif how == "cancellation":
            scope.cancel()

    async with open_far(3) as procs, open_weights(2) as weights:
        trainers, arrays = await procs[4:].spawn(Worker), {"w": grid(4)}
        await trainers.call(Worker.run, publish_rows, weights, 1)
        current_simulation().delay(trainers, 0.05)
        gone = weakref.ref(arrays["w"])
        gc.disable()
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(fail_it, scope := trio.CancelScope())
                with scope, contextlib.suppress(WeightsError):
                    await weights.pull_into(arrays, timeout=0.6 if how == "timeout" else 60)
            assert not arrays.pop("w").all()
            await trio.sleep(1)
            assert gone() is None
        finally:
            gc.enable()
