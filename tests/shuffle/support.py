import meshcore
from meshcore.shuffle import open_shuffle
from meshcore.testing import simulate
from tests.support import Worker, rank


async def drain(shuffle):
    await shuffle.finish()
    return {at: [chunk async for chunk in chunks] async for at, chunks in shuffle.extract()}


async def exchange(_, pairs, partitions=4, name="s", **options):
    async with open_shuffle(name, partitions, **options) as shuffle:
        for partition, chunk in pairs:
            await shuffle.insert(partition, chunk)
        return await drain(shuffle)


async def on_ranks(size, fn, *args, **options):
    """What `fn` gives or raises on each of `size` new processes."""
    async with meshcore.open_procs(size, on_failure=lambda _: None, **options) as procs:
        return list(await (await procs.spawn(Worker)).try_call(Worker.run, fn, *args))


def shuffled(shares, key, partitions=3, **options):
    """Each partition's tables, in the simulator. A rank's share is a table, or a list of them."""

    async def take_part(_):
        share = shares[rank()]
        async with open_shuffle("s", partitions, **options) as shuffle:
            for table in share if isinstance(share, list) else [share]:
                await shuffle.insert_table(table, key)
            results.update(await drain(shuffle))

    async def main():
        async with meshcore.open_procs(len(shares)) as procs:
            return await (await procs.spawn(Worker)).try_call(Worker.run, _run_job)

    results = {}
    _jobs.append(take_part)
    try:
        for error in filter(None, simulate(main, seed=0).result):
            raise error
    finally:
        _jobs.pop()
    return [results[at] for at in range(partitions)]


_jobs = []  # simulated processes share this, so that no pickle stands between a test and a table


async def _run_job(worker):
    await _jobs[-1](worker)
