"""Answers that relays merge, and requests that the caller handles for many ranks at once."""

import collections
import dataclasses
import gc

import numpy as np
import pytest
import trio

import meshcore
from meshcore import CallError, Config, SupervisionError
from meshcore._base.address import NodeRef
from meshcore.launch import Local
from meshcore.testing import Faults, current_simulation, simulate
from tests.support import Unloadable, Worker, rank

simulated = pytest.mark.simulate(seeds=5, faults=Faults(delay=0.3, split_read=0.2, reset=0.003))
calm = pytest.mark.simulate(seeds=2)


def tree(hosts=6, per_host=2, config=None, **options):
    """Hosts 0 and 3 are at the top. All the ranks together are enough for a group."""
    options.setdefault("on_failure", lambda failure: None)
    config = Config(fanout=2, **(config or {}))
    return meshcore.open_procs(hosts * per_host, launcher=Local(hosts), config=config, **options)


async def messages_for(node, operation):
    before = node.statistics()
    await operation()
    after = node.statistics()
    return sum(
        getattr(after, it) - getattr(before, it) for it in ("messages_sent", "messages_received")
    )


def own_rank(worker):
    return rank()


async def sleep_on(worker, slow, seconds):
    await trio.sleep(seconds * (rank() in slow))
    return rank()


class Talker(Worker):
    @meshcore.endpoint
    async def count(self, slow):
        await trio.sleep(1000 * (rank() == slow))
        yield rank()


def test_the_callers_messages_and_links_do_not_grow_with_the_ranks():
    async def main(hosts, per_host):
        async def spawn():
            meshes.append(await procs.spawn(Worker))

        async def call():
            assert list(await meshes[0].call(Worker.run, own_rank)) == list(range(len(procs)))

        async def cast():
            await meshes[0].cast(Worker.note, 1)
            await meshes[0].flush()

        meshes = []
        async with tree(hosts, per_host) as procs:
            counts = [await messages_for(procs.node, each) for each in (spawn, call, cast)]
            assert procs.node.statistics().links == hosts + 1  # its agents', and no worker's
            return counts

    small, large = (simulate(main, *size, seed=0).result for size in [(4, 2), (24, 3)])
    assert large[1:] == small[1:] == [4, 4]
    assert large[0] <= small[0] + 4


def test_nor_do_the_leaders_heartbeats():
    async def main(hosts):
        async with tree(hosts, 1) as procs:
            await trio.sleep(5)
            living = current_simulation()._machine.living.values()
            (leader,) = (it for it in living if it.boot and "/" not in it.boot.hostname)
            writes, machine = [], current_simulation()._machine
            machine.fabric.on_write = lambda network: writes.append(network is leader.network)
            await trio.sleep(30)
            assert len(procs) == hosts
            return sum(writes)

    assert simulate(main, 30, seed=0).result <= simulate(main, 4, seed=0).result + 4


@simulated
@pytest.mark.parametrize("mishap", ["kill_host", "partition"])
async def test_no_host_is_lost_for_the_sake_of_one_above_it(mishap):  # G6, G8
    failures = []
    async with tree(14, 1, on_failure=failures.append) as procs:
        mesh = await procs.spawn(Worker)
        began = trio.current_time()
        for victim in (0, 1):  # the second is just below the first
            getattr(current_simulation(), mishap)(mesh[victim])
        await trio.sleep_until(began + 37)
        assert sorted(failure.rank for failure in failures) == [0, 1]
        await trio.sleep(100)
        assert list(await mesh[2:].call(Worker.run, own_rank)) == list(range(2, 14))
    assert len(failures) == 2


@simulated
@pytest.mark.parametrize("mishap", ["kill_host", "partition", "pause"])
@pytest.mark.parametrize("when", [0.5, 1.001])
async def test_a_relays_death_loses_no_reply(mishap, when):  # G2
    async with tree() as procs:
        mesh = await procs.spawn(Worker)
        reply = await mesh[2:].start(Worker.run, sleep_on, range(12), 1)
        whole = await mesh.start(Worker.beside, sleep_on, range(12), 1)
        await trio.sleep(when)
        if mishap == "pause":
            current_simulation().pause(mesh[0], 25, agent=True)
        else:
            getattr(current_simulation(), mishap)(mesh[0])
        with trio.fail_after(20):  # which is before any verdict on a silent host
            assert list(await reply.result()) == list(range(2, 12))
        whole.cancel()
        await trio.sleep(40)


@calm
async def test_a_dead_relay_is_gone_round_with_no_link_to_the_ranks_below_it():
    returned = []
    async with tree(14, on_undeliverable=returned.append) as procs:
        mesh = await procs.spawn(Worker)
        await mesh.cast(Worker.note, "once")
        current_simulation().kill_host(mesh[0])
        await mesh.flush()
        assert sorted(message.rank for message in returned) == [0, 1]
        assert list(await mesh[2:].call(Worker.read_log)) == [["once"]] * 26
        assert procs.node.statistics().links == 14


@calm
async def test_one_slow_rank_delays_no_others_item_reply_or_flush():
    async with tree() as procs:
        mesh, began = await procs.spawn(Talker), trio.current_time()
        async with mesh.stream(Talker.count, 3) as items:
            assert {(await anext(items))[1] for _ in range(11)} == set(range(12)) - {3}
        assert trio.current_time() == began
        await mesh.cast(Worker.run, sleep_on, [3], 1000)
        await mesh[4:].flush()
        assert list(await mesh[4:].call(Worker.run, own_rank)) == list(range(4, 12))
        assert trio.current_time() - began < 0.2


@simulated
async def test_a_window_is_exact_though_groups_and_single_sends_share_a_rank():  # G7
    async with tree(config={"window": 4}) as procs:
        mesh = await procs.spawn(Worker)
        await mesh.cast(Worker.wait)
        await trio.sleep(5)
        await mesh.cast(Worker.note, 0)
        await mesh[5].cast(Worker.note, 1)
        await mesh[1:].cast(Worker.note, 2)
        await mesh.cast(Worker.note, 3)
        for full in (mesh, mesh[5], mesh[1:]):
            with trio.move_on_after(5):
                await full.cast(Worker.note, "one too many")
        await mesh[0].cast(Worker.note, 4)
        releaser = await procs.node.spawn(Worker)
        await releaser.call_one(Worker.run, lambda _: mesh.call(Worker.release))
        logs = await mesh.call(Worker.read_log)
    assert list(logs) == [[0, 3, 4], *[[0, 2, 3]] * 4, [0, 1, 2, 3], *[[0, 2, 3]] * 6]


@calm
async def test_a_group_waits_for_room_and_holds_up_no_other_ranks():  # G7
    async with tree(config={"window": 2}) as procs:
        mesh, began = await procs.spawn(Worker), trio.current_time()
        await mesh[:6].cast(Worker.run, sleep_on, [2], 100)
        for number in range(2):
            await mesh[:6].cast(Worker.note, number)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(mesh[:6].cast, Worker.note, 2)
            await trio.sleep(1)
            assert list(await mesh[6:].call(Worker.echo, 1)) == [1] * 6
            assert await mesh[3].call_one(Worker.read_log) == [0, 1]
            assert trio.current_time() - began < 2
        assert trio.current_time() - began >= 100


@dataclasses.dataclass
class Point:
    x: int


@simulated
async def test_equal_results_are_separate_objects_and_any_size_or_kind_may_be_mixed():
    def result(worker):
        return [[], Point(1), bytes(20_000), np.arange(100_000), ValueError][rank() % 5]

    async with tree() as procs:
        mesh = await procs.spawn(Worker)
        lists = await mesh.call(Worker.read_log)
        assert len({id(each) for each in lists}) == 12
        mixed = await mesh.call(Worker.run, result)
        assert (mixed[5], mixed[6], mixed[7], mixed[9]) == ([], Point(1), bytes(20_000), ValueError)
        assert mixed[8][-1] == 99_999
        for index, error in enumerate(await mesh.try_call(Worker.run, lambda _: Unloadable())):
            assert f"from Worker[{index}]" in str(error)


@simulated
async def test_slices_in_any_order_get_their_own_results():
    async with tree() as procs:
        mesh = await procs[1:].spawn(Worker)
        for part in [slice(None), slice(None, None, 2), slice(None, None, -1), slice(2, 9)]:
            assert list(await mesh[part].call(Worker.run, own_rank)) == list(range(11))[part]


@simulated
async def test_a_reply_does_not_overtake_what_its_handler_sent():  # G3
    async def send_around(worker, log):
        await log.cast(Worker.note, ("before", rank()))

    async with tree() as procs:
        mesh, log = await procs.spawn(Worker), await procs.node.spawn(Worker)
        for round in range(1, 4):
            await mesh.call(Worker.run, send_around, log)
            assert len(await log.call_one(Worker.read_log)) == 12 * round


@simulated
async def test_a_cancellation_reaches_every_rank_of_a_group():
    async with tree() as procs:
        mesh = await procs.spawn(Worker)
        with trio.move_on_after(10):
            await mesh.call(Worker.wait)
        assert list(await mesh.call(Worker.read_log)) == [["cancelled"]] * 12


@simulated
async def test_a_group_waits_for_a_restart_and_its_old_messages_miss_the_successor():  # G2
    returned = []
    async with tree(on_failure=meshcore.Restart(), on_undeliverable=returned.append) as procs:
        mesh = await procs.spawn(Worker)
        await mesh.cast(Worker.run, sleep_on, [7], 100)
        await mesh.cast(Worker.note, "old")
        current_simulation().kill(mesh[7])
        await mesh.flush()
        await mesh.cast(Worker.note, "new")
        logs = await mesh.call(Worker.read_log)
    assert list(logs) == [["old", "new"]] * 7 + [["new"]] + [["old", "new"]] * 4
    assert [message.rank for message in returned] == [7, 7]


@calm
async def test_a_deadlock_through_a_group_is_found():  # G6
    async with tree() as procs:
        mesh, driver = await procs.spawn(Worker), await procs.node.spawn(Worker)

        async def call_back(worker):
            return await driver.call_one(Worker.echo, 1) if rank() == 9 else None

        with pytest.raises((meshcore.DeadlockError, CallError), match=r"waits for Worker\[9\]"):
            await driver.call_one(Worker.run, lambda _: mesh.call(Worker.run, call_back))


@calm
async def test_ranks_that_fail_alike_are_named_once_by_their_ranges():
    def fail(worker):
        if rank() != 5:
            raise (KeyError if rank() == 20 else ValueError)(f"bad rank {rank()}")

    class Broken(meshcore.Actor):
        def __init__(self):
            raise OSError(f"no data for {rank()}")

    with pytest.raises(SupervisionError, match=r"\(ranks 0 to 4, 6 to 19 failed alike\)$"):
        async with tree(12, on_failure=None) as procs:
            mesh = await procs.spawn(Worker)
            with pytest.raises(CallError) as caught:
                await mesh.call(Worker.run, fail)
            text = str(caught.value)
            assert "(ranks 0 to 4, 6 to 19, 21 to 23 failed alike)" in text
            assert "on Worker[20]: KeyError" in text and text.count("ValueError") == 1
            assert len(caught.value.errors) == 23
            with pytest.raises(CallError, match=r"made: OSError.* \(ranks 0 to 23 failed alike\)$"):
                await procs.spawn(Broken)
            await mesh[:20].cast(Worker.run, fail)
            await trio.sleep_forever()


@calm
@pytest.mark.parametrize("make", [lambda: np.arange(3 << 20), lambda: "x" * (24 << 20)])
async def test_a_large_argument_leaves_its_sender_once(make):
    async with meshcore.open_procs(8, launcher=Local(8)) as procs:
        mesh, value = await procs.spawn(Worker), make()
        before = procs.node.statistics().bytes_sent
        assert list(await mesh.call(Worker.run, lambda _, it: len(it), value)) == [len(value)] * 8
        assert 1 <= (procs.node.statistics().bytes_sent - before) / (24 << 20) < 1.01


@pytest.mark.simulate(seeds=3)
@pytest.mark.parametrize("victim", [0, 2])
async def test_a_chain_that_loses_a_host_goes_on_to_the_rest(victim):  # G2
    async with meshcore.open_procs(5, launcher=Local(5), on_failure=lambda _: None) as procs:
        mesh, array = await procs.spawn(Worker), np.arange(2 << 20)
        current_simulation().delay(procs, 0.001)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(kill_host_soon, mesh[victim])
            sums = list(await mesh.try_call(Worker.run, lambda _, it: int(it.sum()), array))
        assert isinstance(sums.pop(victim), meshcore.ActorDied)
        assert sums == [array.sum()] * 4


async def kill_host_soon(mesh):
    await trio.sleep(0.05)
    current_simulation().kill_host(mesh)


def test_a_mesh_past_the_limit_is_refused_at_once():
    meshcore.open_procs({"host": 1 << 17, "gpu": 8}, launcher=Local(1 << 17))
    with pytest.raises(meshcore.UsageError, match="limit of 1048576 processes"):
        meshcore.open_procs((1 << 20) + 1, launcher=Local(1 << 17))


@pytest.mark.slow
@pytest.mark.anyio
async def test_real_hosts_forget_functions_and_answers_that_came_by_relay():
    def held(worker):
        payloads = meshcore.current_actor()._cell.runtime.payloads
        kept = sum(len(answers._kept) for answers in payloads.relays.answers.values())
        return len(payloads.codec.definitions.alive), kept

    async with tree(4) as procs:
        mesh, sizes = await procs.spawn(Worker), collections.deque(maxlen=2)
        for round in range(2):
            for number in range(40):
                scope = {"__name__": "__main__"}
                exec(f"def unique(worker): return {round * 100 + number}", scope)
                await mesh.call(Worker.run, scope.pop("unique"))
            gc.collect()
            await mesh.call(Worker.run, lambda _: gc.collect())
            sizes.append(await mesh.call(Worker.run, held))
        assert all(b[0] <= a[0] + 5 and b[1] <= 8 for a, b in zip(*sizes, strict=True)), sizes


@calm
@pytest.mark.parametrize("size", [1, 3 << 20])
async def test_a_program_that_nobody_can_dial_is_not_given_up_for_dead(monkeypatch, size):  # G8
    monkeypatch.setattr(NodeRef, "shares_machine", lambda ref, host: ref.host == host)
    async with meshcore.open_node("127.0.0.1:0") as owner, tree() as procs:
        await procs.options(name="w").spawn(Worker)
        async with meshcore.open_node() as outsider:
            mesh = await outsider.lookup(owner.address, "w")
            current_simulation().delay(procs, 0.001)
            for _ in range(3):
                with trio.fail_after(2):
                    assert list(await mesh.call(Worker.echo, bytes(size))) == [bytes(size)] * 12


@calm
async def test_a_send_to_one_rank_does_not_wait_for_a_stalled_relay():  # G8
    async with tree() as procs:
        mesh = await procs.spawn(Worker)
        current_simulation().pause(mesh[0], 10, agent=True)
        await mesh.cast(Worker.note, 1)
        with trio.fail_after(0.25):
            assert await mesh[3].call_one(Worker.read_log) == [1]
        await trio.sleep(10)
