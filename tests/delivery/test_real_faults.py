"""Real processes and sockets under load, since the simulator cannot see the seams' own bugs."""

import contextlib
import itertools
import os
import random
import signal
import socket
import struct

import anyio
import pytest

import meshcore
from meshcore import Config, Restart
from meshcore._transport import connections
from meshcore.launch import Local
from tests.support import Worker, marked_processes

pytestmark = [pytest.mark.anyio, pytest.mark.one_case]


def break_connections(_=None):
    """Abort every connection of this process, with whatever is in its buffers."""
    for sock in list(connections._open_sockets):
        with contextlib.suppress(OSError):
            sock.getpeername()
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            sock.shutdown(socket.SHUT_RDWR)


def note(worker, number, padding):
    worker.log.append(number)


@pytest.mark.slow
@pytest.mark.parametrize(("hosts", "encrypt"), [(1, False), (3, False), (3, True)])
async def test_resets_and_stops_lose_nothing(hosts, encrypt):  # G2, G3
    chance, config = random.Random(0), Config(fanout=1, encrypt=encrypt)
    async with meshcore.open_procs(3, launcher=Local(hosts), config=config) as procs:
        workers = await procs.spawn(Worker)
        pids = [pid for pid, name in marked_processes() if name != "meshcore-templ"]

        async def wreak_havoc():
            # On a busy machine, TLS can take longer to redial than this leaves it.
            for _ in range(30) if encrypt else itertools.count():
                await anyio.sleep(chance.uniform(0, 0.02))
                break_connections()
                await chance.choice(list(workers)).cast(Worker.beside, break_connections)
                os.kill(pid := chance.choice(pids), signal.SIGSTOP)
                try:
                    await anyio.sleep(0.005)
                finally:
                    os.kill(pid, signal.SIGCONT)

        async with anyio.create_task_group() as group:
            group.start_soon(wreak_havoc)
            for number in range(1500):
                send = workers.call if number % 10 == 0 else workers.cast
                await send(Worker.run, note, number, bytes(400_000 * (number % 100 == 1)))
            group.cancel_scope.cancel()
        assert list(await workers.call(Worker.read_log)) == [list(range(1500))] * 3


def record(worker, path, number):
    with open(f"{path}/{meshcore.current_actor().rank}", "a") as file:
        print(number, file=file)


async def test_every_cast_is_handled_once_or_returned_while_workers_are_killed(tmp_path):  # G2
    chance, returned = random.Random(0), []
    async with meshcore.open_procs(
        2, on_failure=Restart(limit=100), on_undeliverable=returned.append
    ) as procs:
        workers = await procs.spawn(Worker)
        for number in range(2000):
            await workers.cast(Worker.run, record, tmp_path, number)
            if number % 400 == 399:
                pids = [pid for pid, name in marked_processes() if name == "meshcore-worker"]
                os.kill(chance.choice(pids), signal.SIGKILL)
        await workers.flush()
    assert returned
    for rank in range(2):
        handled = [int(line) for line in (tmp_path / str(rank)).read_text().split()]
        back = {each.args[2]: each.maybe_ran for each in returned if each.rank == rank}
        assert handled == sorted(set(handled))
        assert {*handled, *back} == set(range(2000))
        assert all(back[number] for number in handled if number in back)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
async def test_ranks_below_a_real_relay_outlive_it(how):
    failures, config = [], Config(fanout=1, host_timeout=2)
    async with meshcore.open_procs(
        3, launcher=Local(3), config=config, on_failure=failures.append, on_undeliverable=id
    ) as procs:
        workers = await procs.spawn(Worker)
        relay = (
            procs.node._core.runtime.client.memberships.follow(workers._view.spec.seed_node)
            .layout.agents[0]
            .pid
        )
        for number in range(600):
            if number == 300:
                os.kill(relay, how)
            await workers.cast(Worker.note, number)
        logs = await workers.try_call(Worker.read_log)
        assert list(logs[1:]) == [list(range(600))] * 2
        with pytest.raises(meshcore.ActorDied, match="lost with its host"):
            await workers[0].call_one(Worker.wait)
    assert [failure.rank for failure in failures] == [0]
