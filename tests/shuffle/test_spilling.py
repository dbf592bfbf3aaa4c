import os
import pathlib
import re
import resource
import signal
import tempfile

import anyio
import numpy as np
import pyarrow as pa
import pytest

import meshcore
from meshcore.shuffle import ShuffleBroken, open_shuffle
from tests.bulk.conftest import PATHS
from tests.bulk.conftest import path as path
from tests.bulk.samples import MB, noise
from tests.shuffle.support import exchange, on_ranks
from tests.support import Worker, rank, run_program

pytestmark = pytest.mark.anyio

LIMIT = 32 * MB


def resident(what):
    return (
        int(re.search(rf"{what}:\s*(\d+)", pathlib.Path("/proc/self/status").read_text())[1]) << 10
    )


@pytest.mark.slow
@pytest.mark.timeout(120)
@pytest.mark.parametrize("anyio_backend", ["trio"])
@pytest.mark.parametrize(
    ("path", "kind"),
    [*((path, 8 * MB) for path in PATHS), ("shm", 2000), ("shm", "table"), ("link", MB)],
    indirect=["path"],
)
async def test_ten_times_the_limit_in_one_partition_grows_memory_by_under_twice_it(path, kind):
    async def flood(_, limit, each):
        pathlib.Path("/proc/self/clear_refs").write_text("5")  # the peak starts again
        before, size = resident("VmRSS"), 0
        async with open_shuffle("s", 4, memory_limit=limit) as shuffle:
            for _ in range(-(-each // chunk.nbytes)):
                await (
                    shuffle.insert_table(chunk, "k")
                    if kind == "table"
                    else shuffle.insert(0, chunk)
                )
            await shuffle.finish()
            async for _, chunks in shuffle.extract():
                async for got in chunks:
                    size += got.nbytes
                    del got
        return resident("VmHWM") - before, size

    chunk = pa.table({"k": np.zeros(MB, "i8")}) if kind == "table" else noise(kind)
    async with path.open(4) as procs:
        ranks = await procs.spawn(Worker)
        await ranks.call(Worker.run, flood, LIMIT, 1)  # which loads the libraries' code
        growths, sizes = zip(
            *await ranks.call(Worker.run, flood, LIMIT, 10 * LIMIT // 4), strict=True
        )
    assert max(sizes) == sum(sizes) >= 10 * LIMIT
    assert 0.5 * LIMIT < max(growths) < 2 * LIMIT


def awkward_table(shape):
    rows = np.arange(500_000)
    if shape == "a dictionary key":
        words = [f"{n:0200}" for n in range(100)]
        return pa.table({"k": pa.DictionaryArray.from_arrays((rows % 100).astype("i1"), words)})
    if shape == "a large dictionary":
        words = pa.array([b"%01000d" % n for n in range(130_000)])
        return pa.table({"k": pa.DictionaryArray.from_arrays(rows[:130_000], words)})
    if shape == "narrow rows":
        return pa.table({"k": np.resize(rows.astype("i1"), 16 * MB)})
    values = pa.array([b"x" * 2 * MB] * 64 + [b"y"] * 100_000, pa.large_binary())
    if shape == "uneven keys":
        return pa.table({"k": values.cast(pa.binary_view())})
    if shape == "uneven lists":
        values = pa.LargeListArray.from_arrays(rows[: len(values) + 1], values)
    return pa.table({"k": rows[: len(values)], "v": values})


@pytest.mark.heavy
@pytest.mark.timeout(120)
@pytest.mark.parametrize("anyio_backend", ["trio"])
@pytest.mark.parametrize(
    "shape",
    [
        *("a dictionary key", "a large dictionary", "narrow rows"),
        *("uneven rows", "uneven keys", "uneven lists"),
    ],
)
async def test_any_shape_of_table_grows_memory_by_under_three_times_the_limit(shape):  # G7
    async def take_part(_):
        table = awkward_table(shape)
        for rows in (table[-10:], table):  # the first loads the libraries' code
            pa.default_memory_pool().release_unused()
            pathlib.Path("/proc/self/clear_refs").write_text("5")
            before, count = resident("VmRSS"), 0
            async with open_shuffle("s", 16, memory_limit=LIMIT) as shuffle:
                await shuffle.insert_table(rows, "k")
                await shuffle.finish()
                async for _, chunks in shuffle.extract():
                    count += sum([len(chunk) async for chunk in chunks])
        return resident("VmHWM") - before, count - len(table)

    growths, surpluses = zip(*await on_ranks(2, take_part), strict=True)
    print(f"{shape}: {max(growths) / MB:.0f} MiB")  # for `pytest -s`
    assert max(growths) < 3 * LIMIT and sum(surpluses) == 0


@pytest.mark.slow
@pytest.mark.parametrize("anyio_backend", ["trio"])
@pytest.mark.parametrize("when", ["entering", "spilling", "copying"])
async def test_too_few_descriptors_is_reported_as_that(when):
    def use_up_descriptors(now):
        if now and rank() == 1:
            tempfile.tempdir = None
            lowest_free = os.dup(0)
            os.close(lowest_free)
            resource.setrlimit(resource.RLIMIT_NOFILE, (lowest_free, lowest_free))

    async def take_part(_):
        chunk = noise(3 * MB) if when == "copying" else b"x"
        use_up_descriptors(when == "entering")
        async with open_shuffle("s", 2, memory_limit=0, timeout=30) as shuffle:
            use_up_descriptors(when != "entering")
            if rank() == 1:  # a chunk from rank 0 could have the file opened while it still can be
                await shuffle.insert(1, chunk)
            await shuffle.finish()

    async with meshcore.open_procs(2) as procs:
        with pytest.raises(meshcore.MeshError, match=r"too few file descriptors: .* `ulimit -n`"):
            await (await procs.spawn(Worker)).call(Worker.run, take_part)


async def test_a_spill_file_has_no_name_and_so_goes_with_a_killed_process(tmp_path):  # G1
    async def spill_and_die(_, report):
        async with open_shuffle("s", 1, memory_limit=0, spill_dir=tmp_path) as shuffle:
            await shuffle.insert(0, bytes(MB))
            await shuffle.finish()
            fds = [fd for fd in pathlib.Path("/proc/self/fd").iterdir() if fd.exists()]
            (spill,) = [fd.stat() for fd in fds if os.readlink(fd).startswith(f"{tmp_path}/")]
            await report.send((spill.st_nlink, spill.st_size > MB))
            os.kill(os.getpid(), signal.SIGKILL)

    async with meshcore.open_node(), meshcore.open_port(1) as (send, receive):
        (outcome,) = await on_ranks(1, spill_and_die, send)
        assert isinstance(outcome, meshcore.ActorDied) and await receive.receive() == (0, True)
    assert list(tmp_path.iterdir()) == []


async def test_a_write_that_fails_at_the_very_end_is_an_error_on_every_rank(tmp_path):  # G9
    async def take_part(_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        return await exchange(_, [(1, bytes(400))], memory_limit=0, spill_dir=tmp_path)

    for error in await on_ranks(3, take_part):
        assert isinstance(error, ShuffleBroken) and error.rank == 1
        assert f"could not spill to '{tmp_path}': File too large" in str(error)
        assert isinstance(error.__cause__, OSError)


async def test_a_folder_that_one_rank_lacks_is_an_error_on_every_rank_before_any_data(tmp_path):
    async def take_part(_):
        async with open_shuffle("s", spill_dir=tmp_path / ("absent" if rank() else "")):
            await anyio.sleep_forever()

    for error in await on_ranks(2, take_part):
        assert error.rank == 1 and "absent': No such file or directory" in str(error)


@pytest.mark.heavy
def test_a_full_disk_is_an_error_on_every_rank(tmp_path):
    program = """
        import ctypes, subprocess, sys
        assert ctypes.CDLL(None).unshare(0x20000) == 0  # mounts of our own
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "none", sys.argv[1]], check=True)
        import trio, meshcore
        from meshcore.shuffle import open_shuffle

        class Rank(meshcore.Actor):
            @meshcore.endpoint
            async def flood(self, folder):
                async with open_shuffle("s", memory_limit=2**20, spill_dir=folder) as shuffle:
                    while True:
                        await shuffle.insert(2, bytes(100_000))

        async def main():
            async with meshcore.open_procs(3) as procs:
                print(*await (await procs.spawn(Rank)).try_call("flood", sys.argv[1]), sep="\\n")

        trio.run(main)
    """
    (tmp_path / "small").mkdir()
    out, _ = run_program(tmp_path, program, tmp_path / "small")
    assert len(re.findall(r"rank 2, .* could not spill to .*small': No space left", out)) == 3
