import collections
import itertools
import json
import os

import anyio
import pytest

import meshcore
from meshcore import Config, UsageError
from meshcore.launch import Local
from meshcore.testing import current_simulation
from tests.support import Worker, until

pytestmark = pytest.mark.anyio


class Traced(Worker):
    @meshcore.endpoint
    def numbers(self):
        yield from range(3)


def read(path):
    """The slices, each with the names of its process and its track."""
    events = json.loads(path.read_text())["traceEvents"]
    names = {(it["pid"], it.get("tid")): it["args"]["name"] for it in events if it["ph"] == "M"}
    return [
        it | {"process": names[it["pid"], None], "track": names[it["pid"], it["tid"]]}
        for it in events
        if it["ph"] == "X"
    ]


async def nest(self):
    async with meshcore.open_procs(1) as procs:
        await (await procs.spawn(Worker)).call(Worker.pid)


async def test_every_process_is_on_one_timeline_with_arrows_from_sends_to_handlers(tmp_path):
    config = Config(trace=(path := tmp_path / "trace.json"))
    async with meshcore.open_procs(2, launcher=Local(2), config=config) as procs:
        mesh = await procs.options(name='a "name"').spawn(Traced)
        await mesh.call(Traced.run, lambda _: anyio.sleep(0.05))
        await mesh.try_call(Traced.fail)
        await mesh[1].call(Traced.beside, nest)
        async with mesh[0].stream_one(Traced.numbers) as numbers:
            assert [number async for number in numbers] == [0, 1, 2]
        await mesh.cast(Traced.note, 1)
    slices = read(path)
    assert collections.Counter(it["name"].replace('a "name"', "T") for it in slices) == {
        "call T.run": 1,
        "T.run": 2,
        "call T.fail": 1,
        "T.fail": 2,
        "call T.beside": 1,
        "T.beside": 1,
        "call Worker.pid": 1,
        "Worker.pid": 1,
        "stream T.numbers": 1,
        "T.numbers": 1,
        "cast T.note": 1,
        "T.note": 2,
    }
    assert len({it["pid"] for it in slices}) == 4
    sends = {it["bind_id"]: it for it in slices if it.get("flow_out")}
    for handler in (it for it in slices if it["cat"] == "handler"):
        send = sends[handler["bind_id"]]
        assert handler["flow_in"] and send["name"].endswith(handler["name"])
        assert send["ts"] <= handler["ts"] + 1000
        if handler["name"].endswith(".run"):
            assert handler["dur"] >= 50_000 and handler["ts"] + 49_000 < send["ts"] + send["dur"]
            assert f"(pid {os.getpid()})" in send["process"] and "worker" in handler["process"]
            assert (send["track"], handler["track"][:9]) == ("the program sends", 'a "name"[')


async def test_slices_that_overlap_get_tracks_of_their_own(tmp_path):
    async with meshcore.open_node(config=Config(trace=tmp_path / "t")) as node:
        one = await node.spawn(Worker)
        async with anyio.create_task_group() as group:
            for number in range(30):
                await anyio.sleep(0.001)
                group.start_soon(
                    one.call, Worker.beside, lambda _, s: anyio.sleep(s), number % 7 / 200
                )
    tracks = collections.defaultdict(list)
    for each in sorted(read(tmp_path / "t"), key=lambda it: (it["ts"], it["dur"])):
        tracks[each["tid"]].append(each)
    assert sum(map(len, tracks.values())) == 60 and len(tracks) > 2
    for before, after in (pair for track in tracks.values() for pair in itertools.pairwise(track)):
        assert before["ts"] + before["dur"] <= after["ts"]


async def test_the_file_is_whole_while_the_job_runs_and_after_it_fails(tmp_path):
    path = tmp_path / "t"
    async with meshcore.open_node():
        with pytest.raises(meshcore.SupervisionError):
            async with meshcore.open_procs(1, config=Config(trace=path)) as procs:
                mesh = await procs.spawn(Worker)
                await mesh.call(Worker.echo, 1)
                await until(lambda: path.stat().st_size and len(read(path)) == 2)
                with pytest.raises(UsageError, match="already traced to"):
                    await meshcore.open_procs(1, config=Config(trace=tmp_path / "u")).__aenter__()
                await mesh.call(Worker.run, lambda _: os._exit(1))
    assert [it["name"] for it in read(path)][2:] == ["call Worker.run"]


async def test_a_full_disk_ends_the_trace_and_not_the_job(caplog):
    async with meshcore.open_procs(1, config=Config(trace="/dev/full")) as procs:
        mesh = await procs.spawn(Worker)
        await until(lambda: "No space left" in caplog.text)
        assert await mesh.call_one(Worker.echo, 1) == 1
    assert len(caplog.records) == 1


@pytest.mark.simulate(seeds=3)
async def test_a_writer_that_falls_behind_gets_a_gap_and_one_warning(tmp_path, caplog, monkeypatch):
    async def keep_busy(self):
        for _ in range(300):
            await meshcore.current_actor().mesh.call(Worker.echo, 1)
            await anyio.sleep(0.01)

    monkeypatch.setattr("meshcore._actors.wire.lossy._MAX_BACKLOG", 5000)
    config = Config(trace=(path := tmp_path / "t"))
    async with meshcore.open_procs(2, launcher=Local(2), config=config) as procs:
        mesh = await procs[1].spawn(Worker)
        reply = await mesh.start_one(Worker.beside, keep_busy)
        await anyio.sleep(0.1)
        current_simulation().partition(mesh, 3)
        await reply.result()
        await anyio.sleep(3)
        await mesh.call(Worker.pid)
    names = collections.Counter(it["name"] for it in read(path))
    assert 0 < names["Worker.echo"] < 300 and names["Worker.pid"] == 1
    assert caplog.text.count("the trace will have gaps") == 1


@pytest.mark.parametrize("path", [True, "", "a\0b", b"x"])
def test_what_is_no_path_is_refused(path):
    with pytest.raises(UsageError, match=r"Config\.trace must be the path of a file"):
        Config(trace=path)


async def test_blocks_that_overlap_share_their_nodes_trace_and_another_node_is_refused(tmp_path):
    config, opened, left = Config(trace=tmp_path / "t"), anyio.Event(), anyio.Event()

    async def first(task_status):
        async with meshcore.open_procs(1, config=config):
            task_status.started()
            await opened.wait()
        left.set()

    async with meshcore.open_node(), anyio.create_task_group() as group:
        await group.start(first)
        async with meshcore.open_procs(1, config=config) as procs:
            opened.set()
            await left.wait()
            await (await procs.spawn(Worker)).call(Worker.echo, 1)
            with pytest.raises(UsageError, match="another node is tracing to it"):
                await meshcore.open_node(config=config).__aenter__()
    assert sorted(it["name"] for it in read(tmp_path / "t")) == ["Worker.echo", "call Worker.echo"]
