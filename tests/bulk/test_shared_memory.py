import contextlib
import gc
import os
import resource
import signal

import anyio
import numpy as np
import pytest
import trio

import meshcore
from meshcore._memory import mappings
from tests.bulk.samples import MB, assert_same, noise
from tests.support import Worker, hold_the_gil, moved, program, run_program, segments, until


def keep(worker, array):
    worker.log.append(array)


@pytest.mark.anyio
async def test_a_cast_to_many_ranks_is_one_segment():
    async with meshcore.open_procs(4) as procs:
        mesh = await procs.spawn(Worker)
        before = segments()
        await mesh.cast(Worker.run, keep, noise(8 * MB))
        (made,) = segments() - before
        assert list(await mesh.call(Worker.run, lambda _: segments())) == [{made}] * 4


@pytest.mark.anyio
async def test_a_segment_is_reused_only_once_every_view_of_it_has_gone():  # G11
    async with meshcore.open_procs(1) as procs:
        one, before = await procs.spawn(Worker), segments()
        await one.call_one(
            Worker.run, lambda self, a: keep(self, a[5:9].data), np.full(MB, 7, "u1")
        )
        for number in range(50):
            await one.call_one(Worker.run, lambda self, a: None, np.full(MB, number, "u1"))
        assert await one.call_one(Worker.run, lambda self: bytes(self.log[0])) == b"\7" * 4
        assert 2 <= len(segments() - before) <= 10


@pytest.mark.anyio
async def test_a_busy_sender_does_not_hold_up_what_it_has_cast(tmp_path):  # G8
    async with meshcore.open_procs(1) as procs:
        one, proof = await procs.spawn(Worker), tmp_path / "size"
        await one.cast(Worker.run, lambda _, a: proof.write_text(f"{len(a)}"), noise(30 * MB))
        while not proof.exists() or not proof.read_text():
            hold_the_gil(0.01)
        assert proof.read_text() == f"{30 * MB}"


@contextlib.contextmanager
def no_more_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.anyio
async def test_with_no_descriptor_to_make_or_open_a_segment_the_link_is_used():
    async with meshcore.open_procs(1) as procs:
        one = await procs.spawn(Worker)
        with no_more_descriptors():
            got = await one.call_one(Worker.echo, noise(3 * MB))
            with pytest.raises(meshcore.TransferError, match="Too many open files"):
                meshcore.shared_empty(1)
        assert_same(got, noise(3 * MB))
        assert (
            moved(procs.node)
            == await one.call_one(Worker.run, lambda _: moved())
            == {"link": 6 * MB}
        )


@pytest.mark.anyio
async def test_an_exhausted_pool_copies_and_never_waits():
    async with meshcore.open_procs(1, config=meshcore.Config(window_bytes=1 << 30)) as procs:
        one = await procs.spawn(Worker)
        await one.cast(Worker.wait)
        for number in range(200):  # each is kept until it is handled, in case it comes back
            await one.cast(Worker.note, np.full(300_000, number, "u1"))
        assert set(moved(procs.node)) == {"shm", "link"}
        await (await procs.spawn(Worker)).call_one(
            Worker.run, lambda _: one.call_one(Worker.release)
        )
        got = await one.call_one(Worker.run, lambda self: [np.unique(a).item() for a in self.log])
        assert got == list(range(200))


@pytest.mark.anyio
async def test_a_receiver_at_its_limit_of_mappings_is_sent_copies(monkeypatch):
    monkeypatch.setattr(mappings, "MAX_OPENED", len(mappings._opened) + 4)  # two for each
    async with meshcore.open_procs(1) as procs:
        one = await procs.spawn(Worker)
        kept = [await one.call_one(Worker.run, lambda _, n: noise(MB, n), n) for n in range(5)]
        assert_same(kept, [noise(MB, n) for n in range(5)])
        assert moved(procs.node) == {"shm": 2 * MB, "link": 3 * MB}


@pytest.mark.anyio
async def test_memory_past_pool_bytes_is_given_back_at_both_ends():
    async with meshcore.open_procs(1, config=meshcore.Config(pool_bytes=0)) as procs:
        one, before = await procs.spawn(Worker), segments()
        pid = await one.call_one(Worker.pid)
        await one.call_one(Worker.echo, noise(20 * MB))
        await until(lambda: segments() <= before and not segments(pid))


@pytest.mark.simulate(seeds=1)
async def test_idle_memory_is_given_back_after_a_minute():
    async with meshcore.open_procs(1) as procs:
        one, before = await procs.spawn(Worker), segments()
        await one.call_one(Worker.echo, noise(MB))
        await trio.sleep(59)
        assert len(segments() - before) == 2
        await trio.sleep(2)
        assert segments() <= before


@pytest.mark.anyio
async def test_a_message_past_the_limit_or_too_large_to_copy_fails_alone():
    async with meshcore.open_procs(1, config=meshcore.Config(max_message_size=1 << 40)) as procs:
        one = await procs.spawn(Worker)
        with pytest.raises(meshcore.SerializationError, match="past the limit"):
            await one.call_one(Worker.echo, np.broadcast_to(0, 1 << 40))
        limits = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (1 << 38, limits[1]))
        try:
            with pytest.raises(
                meshcore.TransferError, match=r"Worker\.echo was not sent.*no memory"
            ):
                await one.cast(Worker.echo, np.broadcast_to(0, 1 << 36))
        finally:
            resource.setrlimit(resource.RLIMIT_AS, limits)
        assert await one.call_one(Worker.echo, 1) == 1


@pytest.mark.anyio
async def test_a_send_that_is_cancelled_while_it_is_copied_sends_nothing():
    async with meshcore.open_procs(1) as procs:
        one = await procs.spawn(Worker)
        async with anyio.create_task_group() as group:
            group.start_soon(one.cast, Worker.note, bytes(500 * MB))
            for _ in range(3):
                await anyio.lowlevel.checkpoint()
            group.cancel_scope.cancel()
        assert (await one.call_one(Worker.read_log), moved(procs.node)) == ([], {})


PRELUDE = """
    import os, sys, trio, numpy, meshcore

    class Source(meshcore.Actor):
        @meshcore.endpoint
        async def full(self, number):
            return numpy.full(1 << 20, number, "u1")
"""


@pytest.mark.slow
def test_a_forked_child_keeps_the_arrays_that_its_parent_drops(tmp_path):  # G11
    source = """
    async def main():
        async with meshcore.open_procs(1) as procs:
            source = await procs.spawn(Source)
            array, (wait, go) = await source.call_one(Source.full, 1), os.pipe()
            if (child := os.fork()) == 0:
                os.read(wait, 1)
                print(numpy.unique(array), flush=True)
                os._exit(0)
            del array
            await trio.sleep(0.05)
            later = [await source.call_one(Source.full, 2) for _ in range(5)]
            os.write(go, b"!")
            os.waitpid(child, 0)

    trio.run(main)
    """
    assert run_program(tmp_path, PRELUDE + source)[0] == "[1]\n"


def test_arrays_outlive_the_node_that_received_them_while_their_sender_goes_on(tmp_path):  # G11
    source = """
    async def main():
        async with meshcore.open_node() as server:
            await server.options(name="source").spawn(Source)
            got = []
            for number in range(5):
                async with meshcore.open_node() as client:
                    source = await client.lookup(server.address, "source")
                    got.append(await source.call_one("full", number))
                await trio.sleep(0.01)
        print(*map(numpy.unique, got))

    trio.run(main)
    """
    assert run_program(tmp_path, PRELUDE + source) == ("[0] [1] [2] [3] [4]\n", "")


def shared_kilobytes():
    with open("/proc/meminfo") as info:
        return next(int(line.split()[1]) for line in info if line.startswith("Shmem:"))


@pytest.mark.anyio
async def test_sigkill_leaves_no_memory_and_no_file(tmp_path):  # G1
    source = """
    async def main():
        async with meshcore.open_procs(2) as procs:
            await procs.spawn(type("Keeper", (Source,), {"__init__": keep}), numpy.ones(50 << 20))
            print(flush=True)
            await trio.sleep_forever()

    def keep(self, array):
        self.array = array

    trio.run(main)
    """
    files = set(os.listdir("/dev/shm"))
    with program(tmp_path, PRELUDE + source) as owner:
        owner.stdout.readline()
        during = shared_kilobytes()
        assert set(os.listdir("/dev/shm")) <= files
        owner.send_signal(signal.SIGKILL)
    await until(lambda: shared_kilobytes() < during - 390_000)


def test_no_array_library_is_imported_until_the_user_has(tmp_path):
    source = """
    import sys, trio, meshcore

    class Echo(meshcore.Actor):
        @meshcore.endpoint
        def echo(self, value):
            names = {"numpy", "torch", "pyarrow", "cupy", "cffi", "pycparser"} & set(sys.modules)
            with open("/proc/self/maps") as maps:
                names |= {line for line in maps if "libuc" in line or "cuda" in line}
            return value, list(names)

    async def main():
        async with meshcore.open_procs(1) as procs:
            value, loaded = await (await procs.spawn(Echo)).call_one(Echo.echo, bytes(5 << 20))
            print(len(value), loaded, Echo().echo(0)[1])

    trio.run(main)
    """
    assert run_program(tmp_path, source)[0] == f"{5 * MB} [] []\n"


@pytest.mark.anyio
async def test_a_block_whose_hold_was_collected_in_a_cycle_is_sound_when_used_again():  # G11
    def use_twice(_):
        pool = meshcore.current_actor().node._core.bulk_transport.resources.pool
        for take in (pool.private, pool.shared) * 2:
            cycle = [take(MB)]  # as an exception's traceback may hold one
            cycle[0].region.view()[:] = bytes(MB)
            cycle.append(cycle)
            del cycle
            gc.collect()
        return "alive"

    async with meshcore.open_procs(1) as procs:
        assert await (await procs.spawn(Worker)).call_one(Worker.run, use_twice) == "alive"
