"""Random programs around a barrier or a split, and what must be true of each run."""

import collections
import math
import random
from unittest import mock

import trio

import meshcore
from meshcore.launch import Local
from meshcore.sync import BarrierBroken, BarrierTimeout, _roll_call, open_barrier, open_split
from meshcore.testing import Faults, current_simulation, simulate


class Record:
    """Simulated processes share it."""

    current = None

    def __init__(self, chance):
        self.size = chance.randint(1, 5)
        self.is_split, self.equal, self.is_troubled = (chance.random() < 0.6 for _ in range(3))
        self.length = chance.randrange(chance.choice([30, 30, 200]))
        self.pauses = chance.choice([2, 2, 30]) * [0] + [0.1]
        self.quitter = chance.choice([None, None, self.size - 1]) if self.size > 1 else None
        self.prefetch = chance.choice([1, 2, 8, None])
        self.bad_epoch = chance.choice([None, 0, 1, 2]) if self.is_troubled else None
        self.waiting = set()
        self.actions = []
        self.passed = collections.defaultdict(list)  # the ranks, by epoch
        self.items = collections.defaultdict(list)  # by epoch and rank
        self.finished = collections.defaultdict(list)
        self.errors = []


def action(epoch):
    record = Record.current
    record.actions.append(epoch)
    assert record.is_troubled or len(record.waiting) == record.size, "the action ran early"
    assert not record.passed[epoch], "a rank was released before the action"
    if epoch == record.bad_epoch and not record.is_split:
        raise KeyError("told to")


def make_source(epoch):
    def items():
        for number in range(Record.current.length):
            if (epoch, number) == (Record.current.bad_epoch, 7):
                raise KeyError("told to")
            yield epoch, number

    action(epoch)
    return items()


class Party(meshcore.Actor):
    @meshcore.endpoint
    async def attend(self, handle, timeout, seed):
        record, rank, chance = Record.current, meshcore.current_actor().rank, random.Random(seed)
        await trio.sleep(chance.choice([0, 0, 1, 20 * record.is_troubled]))
        record.waiting.add(rank)
        began, is_impatient = trio.current_time(), record.is_troubled and chance.random() < 0.1
        try:
            with trio.move_on_after(0.5 if is_impatient else math.inf):
                if record.is_split:
                    await self.consume(handle[rank].epoch(timeout), rank, chance)
                else:
                    record.passed[await handle.wait(rank, timeout)].append(rank)
        except BarrierBroken as error:
            record.errors.append(error)
            if isinstance(error, BarrierTimeout):
                assert trio.current_time() - began <= timeout + 0.05, f"G5: late: {error}"
        except ZeroDivisionError:
            pass
        finally:
            record.waiting.discard(rank)

    async def consume(self, epoch, rank, chance):
        record = Record.current
        async with epoch as batches:
            record.passed[batches.epoch].append(rank)
            async for item in batches:
                record.items[batches.epoch, rank].append(item)
                await trio.sleep(chance.choice(record.pauses))
                if rank == record.quitter and chance.random() < 0.1:
                    return None
                if record.is_troubled and chance.random() < 0.03:
                    return 1 / chance.randrange(2)
            record.finished[batches.epoch].append(batches.dropped)


async def main(chance):
    record, simulation = Record.current, current_simulation()
    launcher, size = Local(chance.randint(1, record.size)), record.size

    async def attend(one, handle, timeout, seed):
        (outcome,) = await one.try_call(Party.attend, handle, timeout, seed)
        if isinstance(outcome, Exception) and not isinstance(outcome, meshcore.ActorDied):
            raise outcome

    async def kill(victim, delay):
        await trio.sleep(delay)
        simulation.kill(victim)

    async def one_round(handle, timeout, victim=None):
        async with trio.open_nursery() as nursery:
            for one in mesh:
                nursery.start_soon(attend, one, handle, timeout, chance.random())
            if victim is not None:
                nursery.start_soon(kill, victim, chance.random() * 2)

    options = {"config": meshcore.Config(fanout=chance.choice([1, 2, 8])), "launcher": launcher}
    async with meshcore.open_procs(size, on_failure=lambda _: None, **options) as procs:
        mesh = await procs.spawn(Party)
        async with (
            open_split(make_source, size, equal=record.equal, prefetch=record.prefetch)
            if record.is_split
            else open_barrier(size, action)
        ) as handle:
            for _ in range(4):
                await one_round(handle, 10 if record.is_troubled else None)

            # G6: once all have met, a death ends every wait, though none has a deadline.
            if not record.is_troubled:
                await one_round(handle, None)
                await kill(mesh[0], 0)
                for one in mesh[1:] if size > 1 else ():
                    await attend(one, handle, None, chance.random())
                assert len(record.errors) == size - 1, f"G6: {record.errors}"
                record.errors.clear()
            else:
                await one_round(handle, 10, mesh[chance.randrange(size)])


def check(record):
    assert record.actions == sorted(set(record.actions)), f"acted twice: {record.actions}"
    for epoch, ranks in record.passed.items():
        assert len(ranks) == len(set(ranks)), f"passed twice: {ranks}"
        assert not ranks or epoch in record.actions, f"epoch {epoch} passed with no action"
        shares = [record.items[epoch, rank] for rank in range(record.size)]
        dealt = sorted(item for share in shares for item in share)
        assert len(dealt) == len(set(dealt)), f"dealt twice: {dealt}"
        assert all(item[0] == epoch for item in dealt), f"dealt in the wrong epoch: {dealt}"
        if len(record.finished[epoch]) == record.size:
            dropped = record.length % record.size if record.equal else 0
            assert record.finished[epoch] == [dropped] * record.size
            assert len(dealt) == record.length - dropped, f"G2: an item was lost: {dealt}"
            assert not record.equal or len(set(map(len, shares))) == 1, f"unequal: {shares}"
        if record.finished[epoch] and not (record.equal or record.is_troubled):
            assert len(dealt) == record.length, f"G2: a quitter's items were lost: {dealt}"
    if not record.is_troubled:
        assert not record.errors, f"it broke for no reason: {record.errors}"
        assert [len(record.passed[epoch]) for epoch in range(5)] == [record.size] * 5


def run_seed(seed):
    chance = random.Random(seed)
    record = Record.current = Record(chance)
    faults = Faults(delay=chance.random() / 2, split_read=0.2, reset=chance.choice([0, 0.01]))
    with mock.patch.object(_roll_call, "FEWEST_PARTIES", chance.choice([1, 65])):
        simulate(main, chance, seed=seed, faults=faults, shrink=False)
    check(record)
    passed = sum(len(ranks) == record.size for ranks in record.passed.values())
    return {"epochs passed": passed, "epochs broken": len(set(map(str, record.errors)))}
