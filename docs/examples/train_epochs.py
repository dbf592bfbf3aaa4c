"""Data-parallel training in NumPy: four processes fit a line, over several epochs.

A split deals each epoch's shuffled batches equally, so every trainer takes the same number of
steps. At each epoch's end they meet at a barrier, whose action averages their weights.
"""

import numpy

import meshcore
from meshcore.sync import Barrier, Shard, open_barrier, open_split

TRAINERS, EPOCHS, BATCH, RATE = 4, 5, 32, 0.02
TRUTH = numpy.array([2.0, -3.0, 0.5])

Batch = tuple[numpy.ndarray, numpy.ndarray]


class Trainer(meshcore.Actor):
    @meshcore.endpoint
    def train(self, shard: Shard[Batch], barrier: Barrier, table: meshcore.Loan) -> int:
        mine, mean = table["each"][shard.rank].blocking, table["mean"].blocking
        weights, steps = numpy.zeros(len(TRUTH)), 0
        for _ in range(EPOCHS):
            with shard.epoch() as batches:
                for x, y in batches:
                    weights -= RATE * x.T @ (x @ weights - y) / len(y)
                    steps += 1
            mine.write_from(weights)
            barrier.blocking.wait(shard.rank)
            mean.read_into(weights)
        return steps


def main() -> None:
    random = numpy.random.default_rng(0)
    x = random.normal(size=(8_100, len(TRUTH)))
    y = x @ TRUTH + random.normal(scale=0.1, size=len(x))
    each, mean = numpy.zeros((TRAINERS, len(TRUTH))), numpy.zeros(len(TRUTH))

    def shuffled_batches(epoch: int):
        order = numpy.random.default_rng(epoch).permutation(len(x))
        for start in range(0, len(x), BATCH):
            yield x[rows := order[start : start + BATCH]], y[rows]

    def average(epoch: int) -> None:
        mean[:] = each.mean(axis=0)
        print(f"epoch {epoch}: loss {numpy.mean((x @ mean - y) ** 2):.4f}")

    with (
        meshcore.open_procs(TRAINERS) as procs,
        meshcore.lend({"each": list(each), "mean": mean}, writable=True) as table,
        open_split(shuffled_batches, TRAINERS, equal=True) as shards,
        open_barrier(TRAINERS, action=average) as barrier,
    ):
        trainers = procs.spawn(Trainer)
        steps = trainers.scatter(Trainer.train, shards, barrier, table)
    print("steps:", *steps)
    print("weights:", *mean.round(3))


if __name__ == "__main__":
    main()
