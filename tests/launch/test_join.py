import contextlib
import os
import re
import socket
import subprocess
import sys

import anyio
import pytest

import meshcore
from meshcore import SupervisionError, UsageError
from meshcore.launch import join
from meshcore.launch._job import find_job
from meshcore.store import open_store, open_store_server
from tests.launch.clusters import cluster
from tests.launch.daemons import daemon, output_of
from tests.launch.network import network
from tests.store.test_store import CLEAR, command
from tests.support import AMPLE, Worker, program, run_program, until
from tests.transport.relay import relay_to

JOINED = """
import os, sys, trio, meshcore
from meshcore.shuffle import open_shuffle

class Rank(meshcore.Actor):
    @meshcore.endpoint
    async def swap(self, size):
        async with open_shuffle("s", size) as shuffle:
            for partition in range(size):
                await shuffle.insert(partition, bytes(300_000))
            await shuffle.finish()
            return [len(c) async for _, chunks in shuffle.extract() async for c in chunks]

async def main(**given):
    for _ in range(2):
        async with meshcore.launch.join(timeout=100, **given) as procs:
            sizes = await (await procs.spawn(Rank)).call("swap", len(procs))
            assert list(sizes) == [[300_000] * len(procs)] * len(procs)
    return f"rank {procs.rank} of {len(procs)}\\n"

if not sys.argv[1:]:
    os.write(1, trio.run(main).encode())
"""


def check_joined(output, size):
    assert sorted(output.splitlines()) == [f"rank {rank} of {size}" for rank in range(size)]


@pytest.fixture
def address():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return f"127.0.0.1:{sock.getsockname()[1]}"


async def as_ranks(address, size, body, present=None, **options):
    """What each rank, a task of this process, gives or raises."""
    outcomes = {}

    async def run(rank):
        try:
            async with join(rank=rank, world_size=size, address=address, **options) as procs:
                outcomes[rank] = await body(procs)
        except Exception as error:
            outcomes[rank] = error

    async with anyio.create_task_group() as group:
        for rank in present or range(size):
            group.start_soon(run, rank)
    return outcomes


@pytest.mark.anyio
async def test_each_rank_owns_what_it_spawns_and_leaving_waits_for_all(address):
    ended = anyio.Event()

    async def body(procs):
        if procs.rank == 0:
            return ended.set()
        await ended.wait()
        mesh = await procs[::-1].spawn(Worker, procs.rank)
        await mesh.cast(Worker.run, lambda _: anyio.sleep(0.1))
        got = await mesh.call(
            Worker.run, lambda w: (w.args[0], meshcore.current_actor().node.address)
        )
        return [args for args, _ in got], got[2 - procs.rank][1] == procs.node.address

    outcomes = await as_ranks(address, 3, body)
    assert outcomes == {0: None, 1: ([(1,)] * 3, True), 2: ([(2,)] * 3, True)}


@pytest.mark.anyio
async def test_a_rank_that_raises_fails_the_others_by_name_even_as_they_leave(address):  # G6
    async def body(procs):
        await procs.spawn(Worker)
        if procs.rank == 1:
            raise KeyError("k")
        await (anyio.sleep_forever() if procs.rank else anyio.sleep(0))

    outcomes = await as_ranks(address, 3, body)
    assert type(outcomes.pop(1)) is KeyError
    for error in outcomes.values():
        assert isinstance(error, SupervisionError) and error.failure.rank == 1, repr(error)
        assert "raised KeyError: 'k'" in str(error) and isinstance(error.__cause__, KeyError)


@pytest.mark.anyio
async def test_a_rank_that_dies_fails_the_others_by_name(address, tmp_path):  # G6
    source = f"""
        import trio, meshcore

        async def main():
            async with meshcore.launch.join(rank=2, world_size=3, address={address!r}):
                await trio.sleep_forever()

        trio.run(main)
    """
    inside = []

    async def body(procs):
        inside.append(procs.rank)
        await until(lambda: len(inside) == 2)
        other.kill()
        await anyio.sleep_forever()

    with program(tmp_path, source) as other:
        for error in (await as_ranks(address, 3, body, [0, 1])).values():
            assert error.failure.rank == 2 and f"(pid {other.pid}) is gone" in str(error)


@pytest.mark.anyio
async def test_a_timeout_names_who_did_not_come(address, patient_last_word):  # G5
    for error in (await as_ranks(address, 4, None, [0, 2], timeout=AMPLE)).values():
        assert isinstance(error, meshcore.BarrierTimeout) and error.missing == [1, 3], repr(error)
    (error,) = (await as_ranks(address, 2, None, [1], timeout=0.1)).values()
    assert isinstance(error, meshcore.ConnectTimeout) and "Has rank 0" in str(error)


@pytest.mark.anyio
async def test_ranks_that_disagree_on_the_size_are_told(address):
    async def run(rank):
        (error,) = (await as_ranks(address, 2 + rank, None, [rank], timeout=20)).values()
        assert "disagree on its size: [2, 3]" in str(error)

    async with anyio.create_task_group() as group:
        group.start_soon(run, 1)
        group.start_soon(run, 0)


@pytest.mark.parametrize("whose", ["rank 0's", "another's, in clear"])
def test_ranks_with_different_keys_do_not_join(address, tmp_path, whose):  # G10
    host, port = address.split(":")
    env = {"MASTER_ADDR": host, "MASTER_PORT": port, "WORLD_SIZE": "2"}
    with contextlib.ExitStack() as stack:
        if whose != "rank 0's":
            stack.enter_context(command(address, "--no-encrypt"))
        for rank in [
            stack.enter_context(program(tmp_path, JOINED, env=env | {"RANK": n, "MESHCORE_KEY": n}))
            for n in "01"
        ]:
            # Rank 0's own store lets no stranger end its wait, so that is only a warning.
            assert any(re.search("holds? a different key", line) for line in rank.stderr)
        assert rank.wait() == 1 and "rank" not in rank.stdout.read()


@pytest.mark.anyio
async def test_a_store_in_clear_learns_no_address_and_rank_0s_own_takes_no_stranger(
    address, caplog
):  # G10
    async def body(procs):
        return procs.rank

    async with open_store_server(config=CLEAR) as server, relay_to(server.address) as relay:
        assert await as_ranks(relay.address, 2, body) == {0: 0, 1: 1}
    assert relay.shows(b"meshcore/join") and not relay.shows(b"127.0.0.1")

    async with anyio.create_task_group() as group:
        group.start_soon(as_ranks, address, 2, body, [0])
        with pytest.raises(meshcore.ProtocolError, match="encrypts"):
            await open_store(address, config=CLEAR).__aenter__()
        assert await as_ranks(address, 2, body, [1]) == {1: 1}
    assert not caplog.text


def test_what_is_missing_is_named(monkeypatch):
    for name in ("RANK", "SLURM_PROCID", "PMI_RANK", "OMPI_COMM_WORLD_RANK"):
        monkeypatch.delenv(name, raising=False)
    for options, text in [
        ({}, "torchrun, srun or mpirun"),
        ({"rank": 0}, "both rank= and world_size="),
        ({"rank": 2, "world_size": 2}, "from 0 to 1"),
        ({"rank": 0, "world_size": 2, "address": "nowhere"}, "not an address"),
    ]:
        with pytest.raises(UsageError, match=text):
            join(**options)


@pytest.mark.heavy
@pytest.mark.timeout(180)
@pytest.mark.parametrize(
    "starter",
    [
        [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3", "--no-python"],
        ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "3"],
    ],
    ids=["torchrun", "mpirun"],
)
def test_ranks_that_a_real_starter_started_join(tmp_path, starter):
    (tmp_path / "job.py").write_text(JOINED)
    with network(0):
        check_joined(output_of(*starter, sys.executable, tmp_path / "job.py"), 3)


@pytest.mark.heavy
@pytest.mark.timeout(180)
def test_ranks_on_several_hosts_join_when_rank_0s_name_is_loopback_to_itself(tmp_path):
    (tmp_path / "job.py").write_text(JOINED)
    with network(2) as hosts, contextlib.ExitStack() as stack:
        (first, first_address), (second, _) = hosts.items()
        ranks = []
        for rank, host in enumerate([first, first, second]):
            names = tmp_path / f"hosts{rank}"
            names.write_text(f"{'127.0.1.1' if host == first else first_address} master\n")
            env = {"RANK": str(rank), "WORLD_SIZE": "3", "MASTER_ADDR": "master"}
            script = f"mount --bind {names} /etc/hosts && exec {sys.executable} {tmp_path}/job.py"
            command = ["ip", "netns", "exec", host, "unshare", "-m", "sh", "-c", script]
            process = subprocess.Popen(command, env=os.environ | env, stdout=-1, text=True)
            ranks.append(stack.enter_context(process))
        check_joined("".join(each.communicate()[0] for each in ranks), 3)


@pytest.mark.heavy
@pytest.mark.timeout(180)
def test_a_users_ray_actors_join_and_shuffle(tmp_path):
    driver = """
import ray

@ray.remote
class Existing:
    async def join(self, rank):
        return await main(rank=rank, world_size=3, address="127.0.0.1:7100")

ray.init(log_to_driver=False)
actors = [Existing.remote() for _ in range(3)]
print(*ray.get([actor.join.remote(rank) for rank, actor in enumerate(actors)]), sep="", end="")
"""
    with cluster("ray", tmp_path):
        check_joined(run_program(tmp_path, JOINED + driver, "driver")[0], 3)


@pytest.mark.anyio
@pytest.mark.parametrize("died", [[0], [1], [0, 2], [1, 2]], ids=str)
async def test_ranks_join_at_a_store_that_has_the_cards_of_an_attempt_that_died(died):
    async def body(procs):
        return list(await (await procs.spawn(Worker)).call(Worker.echo, procs.rank))

    async with open_store_server(config=CLEAR) as server:
        async with open_store(server.address, config=CLEAR) as store:
            async with anyio.create_task_group() as group:
                group.start_soon(as_ranks, server.address, 3, None, died)
                while await store.add(f"meshcore/join//{int(0 in died)}/ends/come", 0) < len(died):
                    await anyio.sleep(0.01)
                group.cancel_scope.cancel()
        outcomes = await as_ranks(server.address, 3, body, [2, 1, 0])
    assert outcomes == {rank: [rank] * 3 for rank in range(3)}


@pytest.mark.anyio
async def test_two_jobs_that_nothing_tells_apart_are_told_so(address):
    async def come(rank):
        errors.extend((await as_ranks(address, 3, None, [rank], timeout=20)).values())

    errors = []
    async with anyio.create_task_group() as group:
        for rank in (0, 1, 1):
            group.start_soon(come, rank)
    assert len(errors) == 3 and all("two processes have come" in str(it) for it in errors)


@pytest.mark.anyio
async def test_open_mpis_ranks_agree_on_a_port_though_only_some_are_in_a_slurm_step():
    def on_host(rank, job="77", **more):
        ours = {"OMPI_COMM_WORLD_RANK": str(rank), "OMPI_COMM_WORLD_SIZE": "2"}
        return ours | {"PMIX_NAMESPACE": job, "SLURM_JOB_ID": "5", "MASTER_ADDR": "n1"} | more

    first, second = (
        await find_job(0, 2, on_host(0)),
        await find_job(1, 2, on_host(1, SLURM_STEP_ID="0")),
    )
    assert (first.address, first.id) == (second.address, second.id)
    assert (await find_job(0, 2, on_host(0, "78"))).address != first.address


SAY_WHOSE = """
import os, sys, time, trio, meshcore

class Rank(meshcore.Actor):
    @meshcore.endpoint
    async def whose(self):
        return sys.argv[1]

async def main():
    async with meshcore.launch.join(timeout=100) as procs:
        os.write(1, "".join(await (await procs.spawn(Rank)).call("whose")).encode())
"""


@pytest.mark.heavy
@pytest.mark.timeout(180)
def test_two_mpich_jobs_on_one_host_keep_to_their_own_ranks(tmp_path):
    crossed = "time.sleep(3 * (sys.argv[1] + os.environ['PMI_RANK'] in ('a1', 'b0')))\n"
    (tmp_path / "job.py").write_text(f"{SAY_WHOSE}{crossed}trio.run(main)")
    command = ["mpiexec.mpich", "-n", "2", sys.executable, tmp_path / "job.py"]
    with network(0), daemon(*command, "a", stdout=subprocess.PIPE) as first:
        assert output_of(*command, "b") == "bbbb" and first.stdout.read() == b"aaaa"


@pytest.mark.heavy
@pytest.mark.timeout(180)
def test_ranks_join_again_after_a_restart_that_only_one_of_torchruns_nodes_has_counted(tmp_path):
    then = """
trio.run(main)
if not os.path.exists(mark := f"{sys.argv[2]}/{sys.argv[1]}"):
    open(mark, "w").close()
    while not os.path.exists(f"{sys.argv[2]}/a"):
        time.sleep(0.01)
    sys.exit(1) if sys.argv[1] == "b" else time.sleep(600)
os.write(1, b" count " + os.environ["TORCHELASTIC_RESTART_COUNT"].encode())
"""
    (tmp_path / "job.py").write_text(SAY_WHOSE + then)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:7100", "--local-addr=127.0.0.1"]
    with network(0), contextlib.ExitStack() as stack:
        nodes = [
            stack.enter_context(daemon(*torchrun, tmp_path / "job.py", it, tmp_path, stdout=-1))
            for it in "ab"
        ]
        outs = [node.stdout.read().decode() for node in nodes]
    assert re.fullmatch(r"(ab|ba){2} count 0", outs[0]), outs
    assert re.fullmatch(r"(ab|ba){2} count 1", outs[1]), outs


@pytest.mark.slow
@pytest.mark.anyio
async def test_rank_0_names_who_is_missing_though_another_has_died_waiting(
    address, monkeypatch
):  # G5
    monkeypatch.setattr("meshcore.launch._rendezvous.LAST_WORD", 2)

    async def die():
        with anyio.move_on_after(2):
            await as_ranks(address, 3, None, [1])

    async with anyio.create_task_group() as group:
        group.start_soon(die)
        (error,) = (await as_ranks(address, 3, None, [0], timeout=3)).values()
    assert isinstance(error, meshcore.BarrierTimeout) and 2 in error.missing
