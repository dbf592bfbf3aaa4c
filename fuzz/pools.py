"""Random callers on a pool that is resized, restarted and killed under them.

No result is lost or doubled, and a request fails only if its replica has died under it.
"""

import collections
import contextlib
import itertools
import math
import random

import numpy
import trio

import meshcore
from meshcore import ActorDied, CallError, current_actor, endpoint
from meshcore.launch import Local
from meshcore.testing import Faults, current_simulation, simulate

METHODS = ["plain", "on_the_loop", "overlapping"]


class Ledger:
    """Simulated processes share it."""

    current = None

    def __init__(self, seed):
        chance = self.chance = random.Random(seed)
        self.trouble = chance.choice(["none", "churn", "churn", "poison", "kills", "kills"])
        self.ranks = chance.choice([1, 1, 2])
        self.next_id = itertools.count().__next__
        self.runs = collections.Counter()  # on rank 0
        self.orders = collections.defaultdict(list)  # by replica's incarnation, and rank
        self.poison = set()
        self.homes = {}
        self.faults = []  # that handlers have found
        self.tally = collections.Counter(results=0, deaths=0, changes=0)


class Model(meshcore.Actor):
    incarnation = None

    @endpoint
    async def load(self, incarnation):
        self.incarnation = incarnation

    @endpoint
    def plain(self, item):
        self.begin(item)
        if item[1] or item[0] in Ledger.current.poison:
            current_actor().portal.run(self.work, item)
        return self.answer(item)

    @endpoint
    async def on_the_loop(self, item):
        self.begin(item)
        await self.work(item)
        return self.answer(item)

    @endpoint(concurrent=2)
    async def overlapping(self, item):
        await self.work(item, counts=True)
        return self.answer(item)

    @endpoint
    async def count(self, item):
        self.begin(item)
        for number in range(5):
            await self.work(item)
            yield number

    def begin(self, item):
        ledger, rank = Ledger.current, current_actor().rank
        ledger.runs[item[0]] += rank == 0
        ledger.orders[self.incarnation, rank].append(item[0])
        if self.incarnation is None:
            ledger.faults.append(f"{item[0]} ran before on_restart")

    async def work(self, item, counts=False):
        actor = current_actor()
        Ledger.current.runs[item[0]] += counts and actor.rank == 0
        await trio.sleep(item[1])
        if item[0] in Ledger.current.poison and actor.rank == item[0] % len(actor.mesh):
            current_simulation().kill(actor.mesh[actor.rank])
            await trio.sleep_forever()

    def answer(self, item):
        if item[0] % 17 == 3:
            raise ValueError(item[0])
        return item[0], current_actor().replica, item[2]


class Caller(meshcore.Actor):
    @endpoint
    async def run(self, models, seed):
        await use(models, seed)


class Requests:
    """One task's, with one set of options."""

    def __init__(self, models, chance):
        self.ledger, self.chance = Ledger.current, chance
        # A request may be sent to a replica that is dead, and not yet known to be.
        self.retries = chance.choice([1, 2] if self.ledger.trouble == "poison" else [0, 0, 2])
        self.key = chance.choice([None, None, "a", "b"])
        self.models = models.options(retries=self.retries, key=self.key)
        self.method = chance.choice(METHODS[: 2 if self.ledger.trouble == "poison" else 3])

    def new_item(self, may_kill=True):
        id, chance = self.ledger.next_id(), self.chance
        if may_kill and self.ledger.trouble == "poison" and chance.random() < 0.03:
            self.ledger.poison.add(id)
        load = numpy.full(40_000, id) if chance.random() < 0.03 else None
        return id, chance.choice([0] * 6 + [0.001, 0.3]), load

    def check(self, item, outcome):
        ledger, id = self.ledger, item[0]
        assert ledger.runs[id] <= self.retries + 1, f"G2: {id} ran {ledger.runs[id]} times"
        if isinstance(outcome, ActorDied):
            assert ledger.trouble == "kills" or id in ledger.poison, f"{id} failed: {outcome}"
            ledger.tally["deaths"] += 1
            return
        assert ledger.trouble in ("kills", "poison") or ledger.runs[id] == 1, f"G2: {id} ran twice"
        if isinstance(outcome, ValueError):
            assert outcome.args == (id,), f"the wrong error for {id}: {outcome}"
            return
        assert outcome[0] == id and id % 17 != 3, f"the wrong result for {id}: {outcome}"
        assert item[2] is None or (outcome[2] == id).all(), f"G11: {id} has changed"
        if self.key and ledger.trouble == "none":
            assert ledger.homes.setdefault(self.key, outcome[1]) == outcome[1], "a key has moved"
        ledger.tally["results"] += 1

    async def call_one(self):
        item = self.new_item()
        self.check(item, await outcome_of(self.models.call_one(self.method, item)))

    async def start_some(self):
        items = [self.new_item() for _ in range(4)]
        replies = []
        try:
            for item in items:
                replies.append(await self.models.start_one(self.method, item))  # noqa: PERF401
            for item, reply in zip(items, replies, strict=True):
                self.check(item, await outcome_of(reply.result()))
        finally:
            for reply in replies:
                reply.cancel()

    async def stream(self):
        wanted, got = self.chance.choice([2, 5]), []
        try:
            async with self.models.stream_one(Model.count, self.new_item(may_kill=False)) as items:
                while len(got) < wanted:
                    got.append(await anext(items))
        except ActorDied as error:
            assert self.ledger.trouble in ("kills", "poison"), f"a stream failed: {error}"
        assert got == list(range(len(got))), f"a stream gave {got}"

    async def call_all(self):
        item = self.new_item(may_kill=False)
        try:
            replicas = [each[1] for each in await self.models.call(self.method, item)]
            assert replicas == sorted(set(replicas)) != [], f"a call reached {replicas}"
        except CallError as error:
            assert self.ledger.trouble in ("kills", "poison") or item[0] % 17 == 3, error

    async def map(self):
        items = [self.new_item() for _ in range(self.chance.choice([0, 3, 25]))]
        source = self.chance.choice([list, iter, in_their_own_time])(items)
        ordered, seen = self.chance.random() < 0.6, []
        async with self.models.map(self.method, source, ordered=ordered) as results:
            for _ in items:
                outcome = await outcome_of(anext(results))
                if ordered or isinstance(outcome, Exception):
                    before = set(range(results.index))
                    assert before <= set(seen), f"{results.index} came after only {seen}"
                seen.append(results.index)
                self.check(items[results.index], outcome)
            assert await anext(results, None) is None, "a result was doubled"
        assert sorted(seen) == list(range(len(items))), f"results were lost or doubled: {seen}"


async def in_their_own_time(items):
    for item in items:
        await trio.sleep(item[1] / 3)
        yield item


async def outcome_of(awaitable):
    try:
        return await awaitable
    except (ActorDied, ValueError) as error:
        return error


async def use(models, seed):
    async def task(chance):
        for _ in range(chance.randint(1, 4)):
            requests = Requests(models, chance)
            kinds = [requests.call_one, requests.start_some, requests.stream, requests.call_all]
            with trio.move_on_after(chance.choice([0.01, 0.2, *[math.inf] * 10])):
                await chance.choice([*kinds, requests.map, requests.map])()

    async with trio.open_nursery() as nursery:
        for number in range(1 + seed % 2):
            nursery.start_soon(task, random.Random(seed + number))


async def change(pool, models, chance):
    for _ in range(chance.randint(0, 3)):
        await trio.sleep(chance.choice([0, 0.02, 0.4]))
        if chance.random() < 0.4:
            await pool.restart()
        else:
            await pool.resize(size := chance.randint(1, 3))
            assert len(models) == size, f"a pool of {size} has {len(models)} replicas"
        Ledger.current.tally["changes"] += 1


async def kill(models, chance):
    """Those that are being drained or removed, too."""
    known = []
    for _ in range(chance.randint(1, 4)):
        known += models
        await trio.sleep(chance.choice([0, 0.02, 0.4]))
        replica = chance.choice(known)
        current_simulation().kill(replica[chance.randrange(len(replica))])


async def main():
    async def load(failure):
        await models[failure.replica].call(Model.load, ledger.next_id())

    ledger, chance = Ledger.current, Ledger.current.chance
    policy = meshcore.Restart(limit=3 if ledger.trouble == "poison" else 100, on_restart=load)
    options = {"shape": ledger.ranks, "launcher": Local(chance.randint(1, 2)), "on_failure": policy}
    config = meshcore.Config(window=chance.choice([2, 256]), grace=60)
    async with contextlib.AsyncExitStack() as stack:
        block = meshcore.open_pool(chance.randint(1, 3), config=config, **options)
        pool = await stack.enter_async_context(block)
        models = await pool.spawn(Model)
        for replica in models:
            await replica.call(Model.load, ledger.next_id())
        callers = []
        if count := chance.choice([0, 1, 2]):
            procs = await stack.enter_async_context(meshcore.open_procs(count))
            callers = await procs.spawn(Caller)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(use, models, chance.getrandbits(32))
            if ledger.trouble != "none":
                nursery.start_soon(change, pool, models, random.Random(chance.random()))
            if ledger.trouble == "kills":
                nursery.start_soon(kill, models, random.Random(chance.random()))
            for caller in callers:
                nursery.start_soon(caller.call_one, Caller.run, models, chance.getrandbits(32))


def run_seed(seed):
    ledger = Ledger.current = Ledger(seed)
    chance = ledger.chance
    faults = Faults(
        delay=chance.choice([0, 0.3]),
        reset=chance.choice([0, 0.005]),
        pause=chance.choice([0, 0, 0.003]),
        longest_outage=1,
    )
    if ledger.trouble == "poison":  # a last try is safe only while its slot's lease lasts
        faults = Faults(delay=faults.delay, longest_delay=0.005)
    simulate(main, seed=seed, faults=faults, shrink=False)
    assert not ledger.faults, ledger.faults
    for (incarnation, rank), order in list(ledger.orders.items()):
        leaders = ledger.orders[incarnation, 0]
        shared = min(len(order), len(leaders)) if ledger.trouble in ("kills", "poison") else None
        assert order[:shared] == leaders[:shared], f"rank {rank} ran {order}, and rank 0 {leaders}"
    return dict(ledger.tally)
