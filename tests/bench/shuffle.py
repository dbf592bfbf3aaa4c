"""Four processes shuffle a table by its key into 64 partitions, and each adds up the keys it got.

A row is a random int64 key and seven float64s. The table is in the processes' memory beforehand, in
32 pieces, and no contender spills. A shuffle of a tenth of the size warms up, and is timed next.
"""

import sys
import time

import jobs
import numpy
import pyarrow

PARTITIONS, PIECES, ROW_BYTES = 64, 32, 64
SIZES = {"shuffle 205 MiB": (2 << 30) // 10, "shuffle 2 GiB": 2 << 30}
ROUNDS = ["shuffle 205 MiB", *SIZES]


def make_keys(size, piece):
    return numpy.random.default_rng(piece).integers(1 << 30, size=size // ROW_BYTES // PIECES)


def make_piece(size, piece):
    keys = make_keys(size, piece)
    return pyarrow.table({"key": keys, **{f"v{at}": keys * (at + 0.5) for at in range(7)}})


def seconds_since(start, size, total):
    seconds = time.perf_counter() - start
    assert total == sum(int(make_keys(size, piece).sum()) for piece in range(PIECES))
    return seconds


async def with_meshcore():
    import meshcore
    from meshcore.shuffle import open_shuffle

    class Rank(meshcore.Actor):
        @meshcore.endpoint
        async def load(self, size):
            mine = range(meshcore.current_actor().rank, PIECES, jobs.PROCS)
            self.pieces = [make_piece(size, piece) for piece in mine]

        @meshcore.endpoint
        async def shuffle(self):
            async with open_shuffle("bench", PARTITIONS) as shuffle:
                for piece in self.pieces:
                    await shuffle.insert_table(piece, key="key")
                await shuffle.finish()
                total = 0
                async for _, chunks in shuffle.extract():
                    table = pyarrow.concat_tables([chunk async for chunk in chunks])
                    total += int(table["key"].to_numpy().sum())
                return total

    results = {}
    async with meshcore.open_procs(jobs.PROCS) as procs:
        ranks = await procs.spawn(Rank)
        for job in ROUNDS:
            await ranks.call("load", SIZES[job])
            start = time.perf_counter()
            results[job] = seconds_since(start, SIZES[job], sum(await ranks.call("shuffle")))
    jobs.report(results)


def with_dask():
    import dask
    import dask.dataframe
    import distributed

    def make_frame(piece, size):
        return make_piece(size, piece).to_pandas()

    dask.config.set({"distributed.p2p.storage.disk": False})
    options = {"threads_per_worker": 1, "memory_limit": 0, "dashboard_address": None}
    results = {}
    with distributed.Client(n_workers=jobs.PROCS, host="127.0.0.1", **options):
        for job in ROUNDS:
            meta = make_frame(0, 0)
            frame = dask.dataframe.from_map(make_frame, range(PIECES), size=SIZES[job], meta=meta)
            distributed.wait(frame := frame.persist())
            start = time.perf_counter()
            # Persisted, or the optimiser would shuffle the keys alone, or nothing.
            shuffled = frame.shuffle("key", True, PARTITIONS, shuffle_method="p2p").persist()
            results[job] = seconds_since(start, SIZES[job], int(shuffled["key"].sum().compute()))
            del frame, shuffled
    jobs.report(results)


def with_ray():
    import ray

    def make_block(piece, size):
        return make_piece(size, piece)

    ray.init(
        num_cpus=jobs.PROCS,
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
        object_store_memory=9 << 30,
    )
    ray.data.DataContext.get_current().enable_progress_bars = False
    results = {}
    for job in ROUNDS:
        blocks = [ray.remote(make_block).remote(piece, SIZES[job]) for piece in range(PIECES)]
        data = ray.data.from_arrow_refs(blocks).materialize()
        start = time.perf_counter()
        shuffled = data.repartition(PARTITIONS, keys=["key"]).materialize()
        tables = ray.get(shuffled.to_arrow_refs())
        total = sum(int(table["key"].to_numpy().sum()) for table in tables if len(table))
        results[job] = seconds_since(start, SIZES[job], total)
        del blocks, data, shuffled, tables
    jobs.report(results)
    ray.shutdown()


if __name__ == "__main__":
    if sys.argv[1] == "meshcore":
        import trio

        trio.run(with_meshcore)
    else:
        {"dask": with_dask, "ray": with_ray}[sys.argv[1]]()
