"""GPU tensors between two processes, beside torch.multiprocessing. See `make bench-gpu`."""

import statistics
import time

import anyio
import torch
import torch.multiprocessing

import meshcore

ROUNDS, REPEATS = 5, 100


class Receiver(meshcore.Actor):
    @meshcore.endpoint
    async def last(self, tensor):
        return tensor[-1].item()

    @meshcore.endpoint
    async def borrow(self, loan):
        async with loan.borrow() as tensor:
            return tensor[-1].item()


def clone_each(tensors, answers):
    while (tensor := tensors.get()) is not None:
        answers.put(tensor.clone()[-1].item())
        del tensor


async def microseconds(tensor, send):
    times = []
    for number in range(REPEATS):
        tensor[-1] = number
        torch.cuda.synchronize()
        start = time.perf_counter()
        assert await send() == number
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


async def main(tensors, answers):
    small, medium, large = (torch.ones(mb << 20, dtype=torch.uint8).cuda() for mb in (1, 64, 1024))

    async def by_queue():
        tensors.put(medium)
        return answers.get()

    async with meshcore.open_procs(1) as procs, meshcore.lend([small, large]) as loans:
        one = await procs.spawn(Receiver)
        jobs = {
            "64 MiB argument": (medium, lambda: one.call_one(Receiver.last, medium)),
            "torch's queue and a clone": (medium, by_queue),
            "a call that borrows 1 MiB": (small, lambda: one.call_one(Receiver.borrow, loans[0])),
            "a call that borrows 1 GiB": (large, lambda: one.call_one(Receiver.borrow, loans[1])),
        }
        rounds = [
            {name: await microseconds(*job) for name, job in jobs.items()} for _ in range(ROUNDS)
        ]
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; µs: median, and range")
    for name in jobs:
        times = [each[name] for each in rounds]
        print(f"  {name:28}{statistics.median(times):8.0f}   {min(times):.0f} to {max(times):.0f}")


if __name__ == "__main__":
    context = torch.multiprocessing.get_context("spawn")
    queues = context.Queue(), context.Queue()
    peer = context.Process(target=clone_each, args=queues, daemon=True)
    peer.start()
    anyio.run(main, *queues, backend="trio")
    queues[0].put(None)
    peer.join()
