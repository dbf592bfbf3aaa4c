"""What a membership keeps and does, which must not grow with a job's age or its other meshes."""

import collections

import numpy as np
import pytest
import trio

import meshcore
from meshcore import Restart
from meshcore._actors.client.routes import Route
from meshcore._delivery import membership, remoting, statuses
from meshcore.launch import Local
from meshcore.testing import current_simulation
from tests.support import Worker, start_to_lend

pytestmark = pytest.mark.simulate(seeds=5)


@pytest.fixture
def stories(monkeypatch):
    """The first update that each subscriber gets."""

    def on_message(self, peer, head, body):
        if head == membership._SO_FAR:
            found.append(membership._decode(body))
        real(self, peer, head, body)

    found, real = [], membership.Memberships._on_message
    monkeypatch.setattr(membership.Memberships, "_on_message", on_message)
    return found


async def lend(worker):
    """A loan is of one process, where a handle on an actor follows its rank."""
    return await start_to_lend(worker, lambda: np.zeros(4))


async def why_not_lent(_, loan):
    with pytest.raises(meshcore.MeshError) as caught:
        await loan.borrow().__aenter__()
    return str(caught.value)


async def why_not(_, mesh):
    with pytest.raises(meshcore.ActorDied) as caught:
        await mesh.call_one(Worker.echo, 1)
    return str(caught.value)


async def kill_and_wait(mesh):
    current_simulation().kill(mesh)
    await trio.sleep(5)
    await mesh.call(Worker.echo, 1)


async def test_a_latecomer_is_told_of_two_processes_a_rank_and_waits_for_no_other(stories):  # G6
    async with meshcore.open_procs(2, launcher=Local(2), on_failure=Restart(limit=99)) as procs:
        workers, stale = await procs.spawn(Worker), []
        for _ in range(6):
            stale.append(await workers[0].call_one(Worker.run, lend))
            await kill_and_wait(workers[0])
        stories.clear()
        reasons = [await workers[1].call_one(Worker.run, why_not_lent, loan) for loan in stale]
        assert [len(story.members) for story in stories] == [3]
    assert all("others have had its rank since" in reason for reason in reasons[:-1])
    assert "SIGKILL" in reasons[-1]


async def test_a_death_that_a_node_has_forgotten_is_not_waited_for(monkeypatch):  # G6
    monkeypatch.setattr(remoting, "_REMEMBERED_DEATHS", 0)
    async with meshcore.open_procs(2, on_failure=lambda failure: True) as procs:
        workers = await procs.spawn(Worker)
        stale = await workers[0].call_one(Worker.run, lend)
        current_simulation().kill(workers[0])
        for _ in range(2):
            await trio.sleep(5)
            assert "SIGKILL" in await workers[1].call_one(Worker.run, why_not_lent, stale)


async def test_ended_meshes_are_forgotten_and_none_is_taken_for_open(monkeypatch, stories):  # G6
    monkeypatch.setattr(statuses, "_ENDED_MESHES", 2)
    monkeypatch.setattr(statuses, "_ENDED_ACTORS", 4)
    async with meshcore.open_procs(2, on_failure=Restart()) as procs:
        workers, ended = await procs.spawn(Worker), []
        await kill_and_wait(workers[0])  # so that the oldest mesh has a status too
        for _ in range(20):
            ended.append(mesh := await procs.spawn(Worker))
            await mesh.call(Worker.echo, 1)
            await mesh.aclose()
        await kill_and_wait(workers[0])
        stories.clear()
        first, last = (
            await workers[1].call_one(Worker.run, why_not, ended[0][0]),
            await workers[1].call_one(Worker.run, why_not, ended[-1][0]),
        )
        assert "too long ago" in first and "was stopped" in last
        assert "was stopped" in await why_not(None, ended[0][0])
        (story,) = stories
        assert len(story.statuses) <= 5 and len(story.forgotten) == 2


@pytest.fixture
def refreshed(monkeypatch):
    """How often each mesh's routes have been looked at again, by its name."""

    def refresh(self):
        counts[self.spec.name] += 1
        real(self)

    counts, real = collections.Counter(), Route.refresh
    monkeypatch.setattr(Route, "refresh", refresh)
    return counts


async def spawn_and_call(procs, name):
    mesh = await procs.options(name=name).spawn(Worker)
    await mesh.call(Worker.echo, 1)
    return mesh


async def test_news_of_one_mesh_costs_the_others_in_its_process_nothing(refreshed):
    async with meshcore.open_procs(1) as procs:
        meshes = [await spawn_and_call(procs, name) for name in ("closed", "other")]
        refreshed.clear()
        await meshes[0].aclose()
        assert refreshed["closed"] and not refreshed["other"]


async def test_a_restart_costs_a_mesh_no_more_for_having_neighbours(refreshed):
    costs = []
    for count in (1, 20):
        async with meshcore.open_procs(1) as procs:
            meshes = [await spawn_and_call(procs, f"mesh {index}") for index in range(count)]
            refreshed.clear()
            await procs.restart()
            costs.append(refreshed["mesh 0"])
            assert await meshes[0].call_one(Worker.echo, 1) == 1
    assert costs[0] == costs[1] > 0
