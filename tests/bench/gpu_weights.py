"""The job of weights.py on a GPU, beside two plain copies. See `make bench-gpu`.

The floor is what an update cannot do without: one copy of all the weights, and then another. The
peer hands each shard over by `torch.multiprocessing`'s queue, and a generator copies its part.
That takes no snapshot, so the trainers would have to wait for it.
"""

import statistics
import sys
import time

import torch.multiprocessing

import meshcore
from meshcore.weights import open_weights
from tests.bench import transformer
from tests.bench.gpu import Torch, choose_library
from tests.gpu import arrays

WARM_UP, UPDATES = 4, 7


class Model:
    """One of two ranks. Each byte of a version is that version's number."""

    def __init__(self, library, rank, is_trainer, needs_torch=False):
        is_real = isinstance(library, Torch)
        self.library, self.rank = library, rank
        self.device = "cuda" if is_real else "cpu" if needs_torch else None  # or the tests' arrays
        sizes = {} if is_real else {"layers": 1, "vocabulary": 8, "shrink": 16}
        self.state = transformer.regions(rank, self.make, is_trainer=is_trainer, **sizes)

    def make(self, shape):
        if self.device:
            return torch.zeros(shape, dtype=torch.int16, device=self.device)
        return arrays.empty(shape, "i2").fill(0)

    def train(self, version):
        for region in self.state.values():
            region.array.fill_(257 * version) if self.device else region.array.fill(version)
        self.library.synchronize()

    def check(self, version):
        for key, region in self.state.items():
            items = region.array if self.device else region.array.numpy()
            assert (items == 257 * version).all(), f"{key} is not of version {version}"

    def copy_from(self, shards):
        for key, theirs in shards.items():
            mine, ours, others = self.state[key], [], []
            ends = zip(
                mine.offset, mine.array.shape, theirs.offset, theirs.array.shape, strict=True
            )
            for at, length, their_at, their_length in ends:
                start = max(at, their_at)
                stop = max(start, min(at + length, their_at + their_length))
                ours.append(slice(start - at, stop - at))
                others.append(slice(start - their_at, stop - their_at))
            mine.array[tuple(ours)] = theirs.array[tuple(others)]
        self.library.synchronize()

    def publish(self, weights, version):
        weights.blocking.publish(self.state, version=version, rank=self.rank)

    def pull(self, weights):
        weights.blocking.pull_into(self.state)
        return weights.statistics().bytes_by_path["cuda_ipc"]


class Rank(meshcore.Actor):
    def __init__(self, library, is_trainer):
        self.model = Model(library, meshcore.current_actor().rank, is_trainer)

    @meshcore.endpoint
    def run(self, method, *args):
        return getattr(self.model, method)(*args)


def milliseconds(train, update, check):
    times = []
    for version in range(1, WARM_UP + UPDATES + 1):
        train(version)
        start = time.perf_counter()
        update(version)
        times.append(time.perf_counter() - start)
        check(version)
    return statistics.median(times[WARM_UP:]) * 1e3


def by_meshcore(library):
    def update(version):
        trainers.call("run", "publish", weights, version)
        if not all(generators.call("run", "pull", weights)):
            sys.exit("nothing went by CUDA IPC; try `meshcore doctor`")

    with meshcore.open_procs(4) as procs, open_weights(2) as weights:
        trainers, generators = (
            procs[:2].spawn(Rank, library, True),
            procs[2:].spawn(Rank, library, False),
        )
        return milliseconds(
            lambda version: trainers.call("run", "train", version),
            update,
            lambda version: generators.call("run", "check", version),
        )


def by_plain_copies(library):
    def update(_):
        for trainer, snapshot, generator in ranks:
            snapshot.copy_from(trainer.state)
            generator.copy_from(snapshot.state)

    ranks = [[Model(library, rank, True) for _ in range(3)] for rank in range(2)]
    return milliseconds(
        lambda version: [rank[0].train(version) for rank in ranks],
        update,
        lambda version: [rank[2].check(version) for rank in ranks],
    )


def generate(library, rank, orders, answers):
    model = Model(library, rank, False, needs_torch=True)
    while order := orders.get():
        getattr(model, order[0])(order[1])
        del order
        answers.put(None)


def by_torchs_queue(library):
    def tell(*order):
        for each in queues:
            each.put(order)
        for _ in queues:
            answers.get(timeout=120)

    context = torch.multiprocessing.get_context("spawn")
    queues, answers = [context.Queue(), context.Queue()], context.Queue()
    peers = [
        context.Process(target=generate, args=(library, rank, orders, answers), daemon=True)
        for rank, orders in enumerate(queues)
    ]
    for peer in peers:
        peer.start()
    trainers = [Model(library, rank, True, needs_torch=True) for rank in range(2)]
    result = milliseconds(
        lambda version: [trainer.train(version) for trainer in trainers],
        lambda _: [tell("copy_from", trainer.state) for trainer in trainers],
        lambda version: tell("check", version),
    )
    for peer, orders in zip(peers, queues, strict=True):
        orders.put(None)
        peer.join()
    return result


if __name__ == "__main__":
    library = choose_library()
    print(f"{library.describe()}\nweights from two ranks to two, ms, the median of {UPDATES}")
    ours = by_meshcore(library)
    print(f"  meshcore {ours:,.1f}")
    for name, measure in [
        ("two plain copies", by_plain_copies),
        ("torch's queue", by_torchs_queue),
    ]:
        theirs = measure(library)
        print(f"  {name} {theirs:,.1f}: meshcore has {theirs / ours:.2f}x its speed")
