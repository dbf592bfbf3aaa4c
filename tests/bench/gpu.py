"""GPU tensors between two processes, beside torch.multiprocessing and a plain copy.

See `make bench-gpu`. Each time runs from a value that is ready at the sender until the receiver has
its own copy, ready, and has said so. So torch's queue, which only maps, is followed by a clone.

On the stand-in driver it is a rehearsal, with the tests' arrays and smaller sizes.
"""

import statistics
import sys
import time

import anyio
import numpy as np
import torch
import torch.multiprocessing

import meshcore
from tests.gpu import arrays

KB, MB = 1 << 10, 1 << 20
ROUNDS, SECONDS, WARM_UP = 5, 0.3, 3
STATE_DICT = "300 tensors"
# Those of a transformer's 25 layers, 0.6 GiB in all. Half are biases and scales.
LAYER = [2 * MB, 2 * KB] * 4 + [8 * MB, 8 * KB, 8 * MB, 2 * KB]
VALUES = {
    "4 KiB": [4 * KB],
    "1 MiB": [MB],
    "16 MiB": [16 * MB],
    "256 MiB": [256 * MB],
    "1 GiB": [1024 * MB],
    STATE_DICT: LAYER * 25,
}
COPY, QUEUE, ARGUMENT, READ_INTO, BORROW = WAYS = [
    "plain copy",
    "torch's queue",
    "argument",
    "read_into",
    "borrow",
]


class Torch:
    scale, seconds = 1, SECONDS

    def describe(self):
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"

    def full(self, size, number):
        return torch.full([size], number, dtype=torch.uint8, device="cuda")

    def for_the_queue(self, size, number):
        return self.full(size, number)

    def last(self, tensor):
        return tensor[-1].item()

    def synchronize(self):
        torch.cuda.synchronize()


class Rehearsal:
    scale, seconds = 1024, 0

    def describe(self):
        return "the stand-in driver, so these figures say nothing of a GPU"

    def full(self, size, number):
        return arrays.empty(size).fill(number)

    def for_the_queue(self, size, number):
        return torch.full([size], number, dtype=torch.uint8)

    def last(self, array):
        return array[-1].item() if torch.is_tensor(array) else array[-1:].numpy().item()

    def synchronize(self):
        with arrays.on(0):
            arrays.call("cuCtxSynchronize")


def make(sizes, number, full):
    return {f"w{at}": full(size, number) for at, size in enumerate(sizes)}


def last(library, value):
    """It waits for the current stream, as any use of the value would."""
    return library.last(next(reversed(value.values())))


class Receiver(meshcore.Actor):
    def __init__(self, library):
        self.library, self.mine = library, None

    @meshcore.endpoint
    async def make_room(self, sizes):
        self.mine = None
        self.mine = make(sizes, 0, self.library.full)

    @meshcore.endpoint
    async def take(self, value):
        return last(self.library, value)

    @meshcore.endpoint
    async def read_into(self, loan):
        await loan.read_into(self.mine)
        return last(self.library, self.mine)

    @meshcore.endpoint
    async def borrow(self, loan):
        async with loan.borrow() as value:
            return last(self.library, value)


def clone_each(library, values, answers):
    while (value := values.get()) is not None:
        answers.put(last(library, {key: each.clone() for key, each in value.items()}))
        del value


async def microseconds(library, send, number):
    times, until = [], time.perf_counter() + library.seconds
    while len(times) < WARM_UP + 3 or time.perf_counter() < until:
        start = time.perf_counter()
        answer = await send()
        times.append(time.perf_counter() - start)
        if answer != number:
            sys.exit(f"{number} was sent, and {answer} arrived")
    return statistics.median(times[WARM_UP:]) * 1e6


async def measure(library, receiver, queues, sizes, number):
    async def copy():
        for key, source in value.items():
            spare[key][...] = source
        return last(library, spare)

    async def by_queue():
        queues[0].put(queued)
        return queues[1].get(timeout=120)

    value, spare = make(sizes, number, library.full), make(sizes, 0, library.full)
    queued = make(sizes, number, library.for_the_queue)
    await receiver.call_one(Receiver.make_room, sizes)
    library.synchronize()
    async with meshcore.lend(value) as loan:
        ways = {
            COPY: copy,
            QUEUE: by_queue,
            ARGUMENT: lambda: receiver.call_one(Receiver.take, value),
            READ_INTO: lambda: receiver.call_one(Receiver.read_into, loan),
            BORROW: lambda: receiver.call_one(Receiver.borrow, loan),
        }
        rounds = [
            [await microseconds(library, ways[way], number) for way in WAYS] for _ in range(ROUNDS)
        ]
    return dict(zip(WAYS, np.median(rounds, axis=0), strict=True))


def report_targets(library, times):
    targets = [("256 MiB", COPY, 0.8), (STATE_DICT, QUEUE, 2)]
    for name, rival, target in targets:
        for way in (ARGUMENT, READ_INTO):
            ratio = times[name][rival] / times[name][way]
            verdict = "met" if ratio >= target else "MISSED"
            verdict = verdict if isinstance(library, Torch) else "not judged"
            print(f"{name}, {way}: {ratio:.2f}x the speed of {rival}; {target}x is {verdict}")


async def main(library, queues):
    print(f"{library.describe()}\nµs, the median of {ROUNDS} rounds")
    print(" " * 12 + "".join(f"{way:>15}" for way in WAYS), flush=True)
    times = {}
    async with meshcore.open_procs(1) as procs:
        receiver = await procs.spawn(Receiver, library)
        for number, (name, sizes) in enumerate(VALUES.items(), 1):
            scaled = [size // library.scale for size in sizes]
            row = times[name] = await measure(library, receiver, queues, scaled, number)
            print(f"{name:12}" + "".join(f"{row[way]:15,.0f}" for way in WAYS), flush=True)
        if not procs.node.statistics().bytes_by_path["cuda_ipc"]:
            sys.exit("nothing went by CUDA IPC; try `meshcore doctor`")
    report_targets(library, times)


def choose_library():
    if torch.cuda.is_available():
        return Torch()
    try:
        if arrays.is_standin():
            return Rehearsal()
    except (OSError, RuntimeError) as error:
        sys.exit(f"no GPU benchmark ran: {error}")
    sys.exit(f"no GPU benchmark ran: torch {torch.__version__} cannot use this machine's GPU")


if __name__ == "__main__":
    library, context = choose_library(), torch.multiprocessing.get_context("spawn")
    queues = context.Queue(), context.Queue()
    peer = context.Process(target=clone_each, args=(library, *queues), daemon=True)
    peer.start()
    anyio.run(main, library, queues, backend="trio")
    queues[0].put(None)
    peer.join()
