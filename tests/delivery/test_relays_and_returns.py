import math

import pytest
import trio

import meshcore
from meshcore import Config, SupervisionError
from meshcore.launch import Local
from meshcore.testing import Faults, current_simulation, simulate
from tests.support import Unloadable, Worker, rank

simulated = pytest.mark.simulate(seeds=5, faults=Faults(delay=0.3, split_read=0.2, reset=0.005))


def chain(hosts=4, **options):
    """With a fan-out of 1, the last host is behind all the others."""
    options.setdefault("on_failure", lambda failure: None)
    return meshcore.open_procs(hosts, launcher=Local(hosts), config=Config(fanout=1), **options)


class Attentive(Worker):
    async def handle_undeliverable_message(self, message):
        await trio.sleep(1)
        self.log.append(message)


class PlainlyAttentive(Worker):
    def handle_undeliverable_message(self, message):
        self.log.append(message)

    @meshcore.endpoint
    def something_plain(self):
        pass


class OnlyHere:
    """It cannot be unpickled at rank 3."""

    def __reduce__(self):
        return _load_unless_rank_3, ()


def _load_unless_rank_3():
    if rank() == 3:
        raise ImportError("no such module here")
    return "loaded"


async def stop(mesh):
    await mesh.aclose()


async def kill(mesh):
    current_simulation().kill(mesh)


async def kill_host(mesh):
    current_simulation().kill_host(mesh)


async def cut_off(mesh):
    current_simulation().partition(mesh)


async def nothing(mesh):
    pass


@simulated
@pytest.mark.parametrize("sender_class", [Attentive, PlainlyAttentive])
@pytest.mark.parametrize(
    ("cause", "reason"),
    [
        (stop, "was stopped"),
        (kill, "was killed by SIGKILL"),
        (kill_host, "was lost with its host, simulated/3"),
        (cut_off, "was lost with its host, simulated/3"),
        (nothing, "argument 'extra' of dest.run cannot be unpickled: ImportError"),
    ],
)
async def test_a_cast_returns_to_its_sender_not_the_relay(sender_class, cause, reason):  # G4
    async def cast(worker, mesh):
        await mesh.cast(Worker.run, take_note, 7, extra=OnlyHere())
        await mesh.flush()

    async with chain() as procs:
        mesh, sender = (
            await procs.options(name="dest").spawn(Worker),
            await procs[0].spawn(sender_class),
        )
        await cause(mesh[3])
        await sender.call_one(Worker.run, cast, mesh[1:])
        (message,) = await sender.call_one(Worker.read_log)  # the return went before this
        assert (message.destination, message.rank, message.method) == ("dest", 3, "run")
        assert (message.args, message.kwargs) == (
            (take_note, 7),
            {"extra": "loaded"},
        ) or not message.args
        assert message.sender.startswith(f"{sender_class.__name__}[0] on simulated/0")
        assert reason in message.reason
        if cause is nothing:
            assert not message.maybe_ran
            assert [hop.split()[3] for hop in message.via] == [
                f"simulated/{at}" for at in (1, 2, 3)
            ]
        assert list(await mesh[:3].call(Worker.read_log)) == [[], [7], [7]]


def take_note(worker, value, extra):
    worker.log.append(value)


@simulated
async def test_each_destination_that_missed_a_cast_gives_one_return_before_flush_ends():
    returned = []

    async def on_undeliverable(message):
        await trio.sleep(1)
        returned.append((message.rank, message.args, message.kwargs, message.maybe_ran))

    async with chain(on_undeliverable=on_undeliverable) as procs:
        mesh = await procs.spawn(Worker)
        await mesh[1::2].aclose()
        await mesh.cast(Worker.note, value=2)
        await mesh.flush()
        assert returned == [(1, (), {"value": 2}, False), (3, (), {"value": 2}, False)]


@simulated
@pytest.mark.parametrize("from_actor", [False, True])
async def test_by_default_a_return_fails_the_block_whatever_on_failure_says(from_actor):
    sender = r"Worker\[0\]" if from_actor else "the program"
    text = rf"the cast of note from {sender} on .* to Worker, rank 2, was not handled: .*no loading"
    with pytest.raises(SupervisionError, match=text):
        async with chain() as procs:
            mesh = await procs.spawn(Worker)
            if from_actor:
                await mesh[0].cast(Worker.run, lambda _: mesh[2].cast(Worker.note, Unloadable()))
            else:
                await mesh[2].cast(Worker.note, Unloadable())


@simulated
async def test_a_return_whose_sender_has_stopped_is_logged_and_counted(caplog):
    async with meshcore.open_procs(1, on_failure=lambda failure: None) as procs:
        busy, sender = await procs.spawn(Worker), await procs.node.spawn(Worker)
        await sender.call_one(Worker.run, lambda _: busy.cast(Worker.wait))
        await sender.aclose()
        await kill(busy)
        await trio.sleep(5)
        assert procs.node.statistics().casts_dropped == 1
    assert "the cast of wait from Worker[0]" in caplog.text


async def stall(mesh):
    current_simulation().pause(mesh, 20, agent=True)


@simulated
@pytest.mark.parametrize("mishap", [kill_host, cut_off, stall])
@pytest.mark.parametrize("relay", [0, 1])
async def test_ranks_below_a_failed_relay_get_each_message_once_and_in_order(
    mishap, relay
):  # G2, G3
    async with chain(on_undeliverable=lambda message: None) as procs:
        mesh = await procs.spawn(Worker)
        for number in range(30):
            if number == 10:
                await mishap(mesh[relay])
            if number % 7 == 6:
                await mesh[2].cast(Worker.note, number)  # by the direct route
                await mesh[3].cast(Worker.note, number)
            else:
                await mesh.cast(Worker.run, take_note, number, bytes(300_000 * (number == 12)))
        assert list(await mesh[2:].call(Worker.read_log)) == [list(range(30))] * 2
        await trio.sleep(20)  # only its agent can say that a worker has exited


@simulated
async def test_a_partition_loses_nothing_until_it_outlasts_the_host_timeout():
    failures = []
    async with chain(2, on_failure=failures.append) as procs:
        mesh = await procs.spawn(Worker)
        current_simulation().partition(mesh[1], 29)
        assert list(await mesh.call(Worker.echo, 1)) == [1, 1]
        await trio.sleep(60)
        assert failures == []

        began = trio.current_time()
        current_simulation().partition(mesh[1], 45)
        with pytest.raises(meshcore.ActorDied, match="simulated/1"):
            await mesh[1].call_one(Worker.echo, 1)
        assert 30 <= trio.current_time() - began <= 36
        await trio.sleep(60)  # the verdict is final, and the agent has ended its worker
        assert isinstance((await mesh.try_call(Worker.echo, 1))[1], meshcore.ActorDied)
        assert current_simulation()._processes(mesh[1]) == []
    assert [failure.rank for failure in failures] == [1]


@simulated
async def test_a_slow_rank_holds_back_no_other_ranks_reply():
    async with chain() as procs:
        mesh = await procs.spawn(Worker)
        with pytest.raises(meshcore.CallError), trio.fail_after(20):
            await mesh.call(Worker.run, lambda it: it.fail() if rank() == 3 else it.wait())


@pytest.mark.parametrize(("hosts", "fanout"), [(4, 2), (16, 2), (16, 4)])
def test_the_senders_bytes_grow_with_the_fan_out_not_the_mesh(hosts, fanout):
    async def main():
        config = Config(fanout=fanout)
        async with meshcore.open_procs(hosts * 2, launcher=Local(hosts), config=config) as procs:
            mesh = await procs.spawn(Worker)
            before = procs.node.statistics().bytes_sent
            await mesh.cast(Worker.note, bytes(10_000))
            assert list(await mesh.call(Worker.run, _log_size)) == [1] * len(mesh)
            return procs.node.statistics().bytes_sent - before

    assert math.floor(simulate(main, seed=0).result / 10_000) == fanout


def _log_size(worker):
    return len(worker.log)


@simulated
@pytest.mark.parametrize("seconds", [31, 32, 33, 34, 35])
async def test_a_partition_near_the_timeout_either_loses_nothing_or_is_a_failure(seconds):
    failures = []
    async with chain(3, on_failure=failures.append) as procs:
        mesh = await procs.spawn(Worker)
        await mesh[1].call_one(Worker.run, lambda _: mesh[0].call_one(Worker.pid))
        current_simulation().partition(mesh[1], seconds)
        current_simulation().reset(mesh[1])
        await trio.sleep(100)
        (outcome,) = await mesh[1].try_call(Worker.run, lambda _: mesh[0].call_one("echo", 1))
        assert (outcome == 1) == (not failures)


@simulated
async def test_a_blocks_host_timeout_holds_inside_a_node_that_has_a_shorter_one():
    config = Config(host_timeout=300)
    async with (
        meshcore.open_node(),
        meshcore.open_procs(2, launcher=Local(2), config=config) as procs,
    ):
        mesh = await procs.spawn(Worker)
        current_simulation().partition(mesh[1], 100)
        assert list(await mesh.call(Worker.echo, 1)) == [1, 1]


@pytest.mark.simulate(seeds=60, faults=Faults(delay=0.1, longest_delay=2))
async def test_a_mesh_starts_whichever_of_its_agents_hears_first():
    async with meshcore.open_procs(2, launcher=Local(2)) as procs:
        assert list(await (await procs.spawn(Worker)).call(Worker.echo, 1)) == [1, 1]
