import meshcore
from meshcore.shuffle import open_shuffle
from tests.support import Worker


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
