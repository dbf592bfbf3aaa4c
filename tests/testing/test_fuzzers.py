"""The sweep's fixed seeds, proof that it can fail, and the fuzz targets without the fuzzer."""

import itertools
import random
import subprocess
import sys

import msgspec
import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from fuzz import epochs, exits, graphs, hosts, pools, shuffles, targets, weights
from fuzz.sweep import run_seed
from meshcore._actors.client.groups import Group
from meshcore._actors.client.responses import Responses
from meshcore._actors.client.sending import ClientCall
from meshcore._actors.running.cell import ActorCell
from meshcore._actors.server.handlers import Handlers
from meshcore._actors.server.invoker import Invocation
from meshcore._actors.supervision.shutdown import Shutdown
from meshcore._actors.wire.payloads import Payloads
from meshcore._agent.resources import GpuLedger
from meshcore._base.address import NodeRef
from meshcore._delivery.bulk.receiver import BulkReceiver
from meshcore._memory.pipes import PipeWriter
from meshcore._pools.mapping import _Map
from meshcore._procs.allocation import Allocation
from meshcore._procs.replicas import Replica
from meshcore._protocol import multicast
from meshcore._protocol.frames import ACTORS, Frame, encode_front
from meshcore._protocol.session import Session
from meshcore._protocol.window import Window
from meshcore._transport.reactor import Reactor
from meshcore._transport.turns import Turns
from meshcore.graph._part import Need, Part
from meshcore.graph._runs import Runs
from meshcore.shuffle._outbox import Outbox
from meshcore.shuffle._rank_group import RankGroup
from meshcore.store._wire import Op, request
from meshcore.sync._assignment import Assignment
from meshcore.sync._epoch_barrier import EpochBarrier
from tests.support import ROOT

# These are pure computation, and any change to scheduling moves the first seed that finds a bug.
pytestmark = pytest.mark.timeout(300)


def batches(quick, total, step=50):
    """The first `quick` seeds, and then slow batches that end at each multiple of `step`."""
    edges = [0, quick, *range(step, total + 1, step)]
    return [
        pytest.param(range(a, b), id=f"{a} to {b - 1}", marks=[pytest.mark.slow] * (a > 0))
        for a, b in itertools.pairwise(edges)
    ]


@pytest.mark.parametrize("seeds", batches(10, 300))
def test_the_sweep(seeds):  # G1 to G7
    histories = [run_seed(seed)[1] for seed in seeds]
    assert all(sum(each.tally()[what] for each in histories) for what in ("returns", "failures"))


@pytest.mark.parametrize("seeds", batches(10, 100))
def test_the_sweep_of_barriers_and_splits(seeds):  # G5, G6
    tallies = [epochs.run_seed(seed) for seed in seeds]
    assert all(sum(each[what] for each in tallies) for what in ("epochs passed", "epochs broken"))


@pytest.mark.parametrize("seeds", batches(10, 100, step=20))  # a seed of weights takes seconds
@pytest.mark.parametrize(
    "library", [exits, graphs, hosts, pools, shuffles, weights], ids=lambda it: it.__name__
)
def test_the_sweep_of_a_library(library, seeds):  # G2, G3, G5, G6
    tallies = [library.run_seed(seed) for seed in seeds]
    assert all(sum(each[what] for each in tallies) for what in tallies[0])


def test_the_seed_decides_whether_each_fast_path_is_taken(monkeypatch):
    def spy(cls, name, outcome_of):
        def method(self, *args):
            result = real(self, *args)
            seen[cls].add(outcome_of(self, result))
            return result

        real, seen[cls] = getattr(cls, name), set()
        monkeypatch.setattr(cls, name, method)

    seen = {}
    spy(Reactor, "_take_turn", lambda *_: "Reactor.run" in trio.lowlevel.current_task().name)
    spy(Turns, "may_skip", lambda _, skips: skips)
    spy(PipeWriter, "write", lambda _, went: went)
    both_ways = {cls: {False, True} for cls in (Reactor, Turns, PipeWriter)}
    for seed in itertools.takewhile(lambda _: seen != both_ways, range(50)):
        run_seed(seed)
        graphs.run_seed(seed)
    assert seen == both_ways


def claim_that_a_full_pipe_took_it(writer, tag, value, real=PipeWriter.write):
    return real(writer, tag, value) or len(value) < 1000


async def poll_inline_and_lose_callbacks(reactor, is_done, real=Reactor.poll_inline):
    if reactor._awake and reactor._poll:
        await trio.lowlevel.checkpoint()
        reactor._callbacks.clear()
    await real(reactor, is_done)


def never_take_the_permit(part, *, on_thread):
    yield from [Need.THREAD] * (on_thread and not part.is_on_thread)


def deal_twice(deal, rank, most):
    queue = deal._queues[rank]
    return [queue[0], queue.popleft()] if queue else []


@pytest.mark.parametrize(
    ("sweep", "cls", "name", "sabotage", "finding"),
    [
        (epochs, Assignment, "take", deal_twice, "dealt twice"),
        (epochs, EpochBarrier, "_lose", lambda *_: None, "Stuck"),
        (exits, Shutdown, "settle", lambda _: trio.sleep(0), "was making progress"),
        (exits, ActorCell, "_report_overdue", lambda *_: None, "exit was lost"),
        (graphs, Part, "_have_permit", never_take_the_permit, "overlapped"),
        (shuffles, Outbox, "_add", lambda *_: None, "lost"),
        (shuffles, RankGroup, "_on_death", lambda *_: None, "G6"),
        (pools, _Map, "_put_back", lambda *_: None, "Stuck"),
        (pools, Replica, "drain", lambda _: trio.sleep(0), "failed"),
        pytest.param(
            *(pools, Invocation, "callers_scope", lambda _: trio.CancelScope(), "and rank 0"),
            marks=pytest.mark.slow,
        ),
        (graphs, Runs, "_land", lambda *_: None, "Stuck"),
        (graphs, PipeWriter, "write", claim_that_a_full_pipe_took_it, "Stuck"),
        (epochs, Reactor, "poll_inline", poll_inline_and_lose_callbacks, "Stuck"),
    ],
)
def test_those_sweeps_can_fail(monkeypatch, sweep, cls, name, sabotage, finding):
    monkeypatch.setattr(cls, name, sabotage)
    with pytest.raises(Exception) as caught:
        for seed in range(200):
            sweep.run_seed(seed)
    assert finding in repr(caught.value)


@pytest.mark.slow
def test_a_seed_of_the_sweep_replays_exactly():
    assert [run_seed(seed)[0] for seed in range(8)] == [run_seed(seed)[0] for seed in range(8)]


def is_a_cast(frame):
    head = msgspec.msgpack.decode(frame.head) if frame.protocol_id == ACTORS else [None]
    return head[0] == 0 and head[4] == 1


def keep_duplicates(monkeypatch):
    def receive(session, frame):
        return (
            [frame]
            if frame.number <= session.received and is_a_cast(frame)
            else real(session, frame)
        )

    real = Session.receive
    monkeypatch.setattr(Session, "receive", receive)
    # Or the sender would trip over the second acknowledgement, before the sweep had its turn.
    monkeypatch.setattr(Responses, "_on_acks", _forgiving_acks())


def _forgiving_acks():
    def on_acks(responses, association, acks, body):
        pending = responses.pending[association]
        acks.started = [id for id in acks.started if id in pending]
        acks.done = [id for id in dict.fromkeys(acks.done) if id in pending]
        real(responses, association, acks, body)

    real = Responses._on_acks
    return on_acks


def ignore_fences(monkeypatch):
    monkeypatch.setattr(multicast, "fence", lambda number: b"")


def let_groups_ignore_single_ranks(monkeypatch):
    monkeypatch.setattr(Group, "_list", lambda *_: None)


def return_to_a_bystander(monkeypatch):
    def take_dead_letter(handlers, message):
        others = [each for each in born if each is not handlers._owner and each.spec.supervisor]
        real(random.Random(0).choice(others).handlers if others else handlers, message)

    def init(cell, *args):
        real_init(cell, *args)
        born[:] = [*(each for each in born if not each.runtime.guard.is_closed), cell]

    real, real_init, born = Handlers.take_dead_letter, ActorCell.__init__, []
    monkeypatch.setattr(ActorCell, "__init__", init)
    monkeypatch.setattr(Handlers, "take_dead_letter", take_dead_letter)


def ignore_the_window(monkeypatch):
    monkeypatch.setattr(Window, "fits", lambda window, size: not window.shut)


def release_segments_on_arrival(monkeypatch):
    def map_segment(receiver, offer):
        receiver.release(offer.id)
        return real(receiver, offer)

    real = BulkReceiver.map_segment
    monkeypatch.setattr(BulkReceiver, "map_segment", map_segment)


def copy_after_a_checkpoint(monkeypatch):
    async def stage(send):
        await trio.lowlevel.checkpoint()
        await real(send)

    real = ClientCall.stage
    monkeypatch.setattr(Payloads, "stage_at_once", lambda *_: False)
    monkeypatch.setattr(ClientCall, "stage", stage)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("sabotage", "finding"),
    [
        (keep_duplicates, "G2: handled twice"),
        (ignore_fences, "G3"),
        (let_groups_ignore_single_ranks, "G7"),
        (return_to_a_bystander, "G4"),
        (ignore_the_window, "G7"),
        (release_segments_on_arrival, "G11"),
        (copy_after_a_checkpoint, "G11"),
    ],
)
def test_the_sweep_catches_a_broken_guarantee(monkeypatch, sabotage, finding):
    sabotage(monkeypatch)
    for seed in range(300):
        try:
            run_seed(seed)
        except Exception as error:  # the sabotage may also break things more crudely
            if str(error).startswith(finding):
                return
    pytest.fail(f"no seed found {finding}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name", "sabotage", "finding"),
    [
        (GpuLedger, "_free", lambda ledger: dict.fromkeys(ledger.gpus, 1.0), "is held on"),
        (Allocation, "_take_spare", lambda *_: False, "it had a spare"),
    ],
)
def test_the_sweep_catches_broken_hosts(monkeypatch, owner, name, sabotage, finding):
    monkeypatch.setattr(owner, name, sabotage)
    with pytest.raises(AssertionError, match=finding):
        for seed in range(100):
            hosts.run_seed(seed)


@pytest.mark.slow
def test_the_sweep_catches_a_relay_that_serves_what_has_changed(monkeypatch):
    monkeypatch.setattr("meshcore.weights._relay._checksum", lambda items: b"")
    with pytest.raises(AssertionError, match="a mix, as"):
        for seed in range(100):
            weights.run_seed(seed)


@given(st.binary(max_size=200), st.integers(0, 60))
def test_the_fuzz_targets_hold_on_damaged_input(junk, keep):
    frame = Frame(ACTORS, 1, b"head", b"body")
    honest = encode_front(frame, 0) + frame.body
    assert targets.frame_decoder(honest) == [frame]
    targets.frame_decoder(honest[:keep] + junk)

    peer = NodeRef("peer", "host", "host", 2)
    honest = msgspec.msgpack.encode([peer, None])
    assert targets.handshake_(b"\x04" + honest) == peer
    for mode in range(6):
        targets.handshake_(bytes([mode]) + honest[:keep] + junk)

    honest = request(Op.SET, b"k", b"1") + request(Op.WAIT, [b"x"]) + request(Op.ADD, b"k", 2)
    assert targets.store(honest) == ((3).to_bytes(8, sys.byteorder), None)
    targets.store(honest[:keep] + junk)


@pytest.mark.heavy
@pytest.mark.parametrize("name", targets.TARGETS)
def test_the_targets_run_under_atheris(name, tmp_path):
    command = [sys.executable, "-m", "fuzz.targets", name, "-runs=20000", "-seed=1"]
    # A child inherits this process's peak memory, which libFuzzer would take for its own.
    command += ["-rss_limit_mb=0", "-malloc_limit_mb=64"]
    done = subprocess.run(
        [*command, f"-artifact_prefix={tmp_path}/"], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "Done 20000 runs" in done.stderr
