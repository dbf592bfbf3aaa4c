"""Random rounds of shuffles, some with a rank that fails, and what must be true of each."""

import collections
import math
import random

import trio

import meshcore
from meshcore.launch import Local
from meshcore.shuffle import ShuffleBroken, ShuffleTimeout, open_shuffle
from meshcore.testing import Faults, current_simulation, simulate

TIMEOUT = 30


class Round:
    """One use of a name. A `culprit` rank does `mischief`, `when` seconds after it starts."""

    def __init__(self, chance, size):
        self.seed = chance.random()
        self.size = size
        self.partitions = chance.randint(1, 7)
        self.limit = chance.choice([0, 20_000, 10**6, math.inf])
        self.mischief = chance.choice([None, None, None, "raise", "leave", "cancel", "die", "late"])
        self.culprit = chance.randrange(size) if self.mischief else None
        self.when = chance.choice([0, 0.001, 0.1, 1, 3]) * chance.random()

    def chunks_of(self, rank):
        chance = random.Random(self.seed + rank)
        sizes = [chance.choice([0, 1, 30, 5000, 5000, 70_000]) for _ in range(chance.randrange(12))]
        return [(chance.randrange(self.partitions), chance.randbytes(size)) for size in sizes]

    def wanted_at(self, rank):
        everything = [pair for sender in range(self.size) for pair in self.chunks_of(sender)]
        mine = range(rank, self.partitions, self.size)
        return [(at, [chunk for to, chunk in everything if to == at]) for at in mine]


class Rank(meshcore.Actor):
    @meshcore.endpoint(concurrent=True)
    async def take_part(self, name, round):
        rank = meshcore.current_actor().rank
        chance, mischief = (
            random.Random(round.seed - rank),
            rank == round.culprit and round.mischief,
        )
        if mischief == "late":
            return None
        await trio.sleep(chance.choice([0, 0, 1]))
        began, options = trio.current_time(), {"memory_limit": round.limit, "timeout": TIMEOUT}
        try:
            with trio.move_on_after(round.when if mischief == "cancel" else math.inf):
                async with open_shuffle(name, round.partitions, **options) as shuffle:
                    with trio.move_on_after(round.when if mischief in ("raise", "leave") else 1e6):
                        for partition, chunk in round.chunks_of(rank):
                            await trio.sleep(chance.choice([0, 0, 0.1]))
                            await shuffle.insert(partition, chunk)
                        await shuffle.finish()
                        return [(at, [c async for c in got]) async for at, got in shuffle.extract()]
                    if mischief == "raise":
                        raise KeyError("told to")
        except ShuffleTimeout:
            assert trio.current_time() - began <= TIMEOUT + 0.05, "G5: a timeout came late"
            raise


def judge(round, outcomes):
    verdicts = {type(each) is list for rank, each in enumerate(outcomes) if rank != round.culprit}
    assert len(verdicts) < 2 or round.mischief == "die", f"the ranks disagree: {outcomes}"
    for rank, outcome in enumerate(outcomes):
        if isinstance(outcome, list):
            assert outcome == round.wanted_at(rank), f"G2: rank {rank} lost or gained a chunk"
        elif rank != round.culprit:
            assert isinstance(outcome, ShuffleBroken), f"rank {rank} had {outcome!r}"
            blamed = getattr(outcome, "missing", [outcome.rank])  # some may have come and gone
            assert round.culprit in blamed, f"G6: {round.culprit} is at fault: {outcome}"
            if isinstance(outcome, ShuffleTimeout):
                assert round.mischief in ("late", "cancel"), f"G6: a long wait: {outcome}"
            else:
                cause = {"raise": "told to", "die": "SIGKILL"}.get(round.mischief, "")
                assert cause in str(outcome), f"G6: not the first cause: {outcome}"
        elif isinstance(outcome, Exception):
            assert isinstance(outcome, KeyError | meshcore.ActorDied), f"it had {outcome!r}"


async def main(chance, tally):
    size = chance.randint(1, 5)

    async def kill(round):
        await trio.sleep(round.when)
        current_simulation().kill(ranks[round.culprit])

    async def play(name, round):
        with trio.move_on_after(1e5) as scope:
            outcomes = await ranks.try_call(Rank.take_part, name, round)
        assert not scope.cancelled_caught, "G6: a rank never heard"
        judge(round, outcomes)
        is_whole = all(isinstance(outcome, list) for outcome in outcomes)
        tally["shuffles passed" if is_whole else "shuffles broken"] += 1

    launcher = Local(chance.randint(1, size))
    async with meshcore.open_procs(size, launcher=launcher, on_failure=lambda _: None) as procs:
        ranks = await procs.spawn(Rank)
        for _ in range(3):
            round, beside = Round(chance, size), Round(chance, size)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(play, "again", round)
                if round.mischief == "die":
                    return await kill(round)
                if beside.mischief != "die":
                    nursery.start_soon(play, "beside", beside)


def run_seed(seed):
    chance, tally = random.Random(seed), collections.Counter()
    faults = Faults(delay=chance.random() / 2, split_read=0.2, reset=chance.choice([0, 0.01]))
    simulate(main, chance, tally, seed=seed, faults=faults, shrink=False)
    return {what: tally[what] for what in ("shuffles passed", "shuffles broken")}
