import sys

import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st

from meshcore import UsageError
from meshcore.graph import Compute, DeadlockError, Read, Write, check


@st.composite
def schedules(draw, balanced=True):
    actors = "ABCD"[: draw(st.integers(1, 4))]
    operations, capacity = {actor: [Compute("c")] for actor in actors}, {}
    for channel in "pqrs"[: draw(st.integers(1, 4))]:
        writes = draw(st.integers(1, 3))
        reads = writes if balanced else draw(st.integers(0, 3))
        operations[draw(st.sampled_from(actors))] += [Write(channel)] * writes
        operations[draw(st.sampled_from(actors))] += [Read(channel)] * reads
        capacity[channel] = draw(st.integers(0, 3))
    return {actor: draw(st.permutations(ops)) for actor, ops in operations.items()}, capacity


def endings(schedule, capacity):
    """For every interleaving, whether it finishes."""
    programs = list(schedule.values())
    start = (0,) * len(programs)
    seen, todo, found = {start}, [start], set()
    while todo:
        state = todo.pop()
        done = [op for program, at in zip(programs, state, strict=True) for op in program[:at]]
        now = {who: programs[who][at] for who, at in enumerate(state) if at < len(programs[who])}
        moves = []
        for who, op in now.items():
            if isinstance(op, Compute):
                moves.append({who})
                continue
            held = done.count(Write(op.channel)) - done.count(Read(op.channel))
            if held > 0 if isinstance(op, Read) else held < capacity[op.channel]:
                moves.append({who})
            if isinstance(op, Write) and not capacity[op.channel]:
                moves += [{who, other} for other in now if now[other] == Read(op.channel)]
        if not moves:
            found.add(not now)
        for move in moves:
            after = tuple(at + (who in move) for who, at in enumerate(state))
            if after not in seen:
                seen.add(after)
                todo.append(after)
    return found


def can_finish(schedule, capacity):
    try:
        check(schedule, capacity)
    except DeadlockError:
        return False
    except ValueError as error:
        assert "unequal" in str(error)
    return True


@pytest.mark.slow
@settings(max_examples=1000)
@given(schedules() | schedules(balanced=False))
def test_the_verdict_is_that_of_every_interleaving(case):
    event(f"finishes: {can_finish(*case)}")
    assert endings(*case) == {can_finish(*case)}


@settings(max_examples=300)
@given(schedules())
def test_each_sentence_of_a_cycle_waits_for_the_next(case):
    try:
        check(*case)
    except DeadlockError as error:
        waiters = [sentence[0] for sentence in error.cycle]
        awaited = [sentence.split("which ")[1].split()[0] for sentence in error.cycle]
        assert len(set(waiters)) == len(waiters)
        assert awaited == (["it"] if len(waiters) == 1 else [*waiters[1:], waiters[0]])
    else:
        assert endings(*case) == {True}


REVERSED = {"A": [Write("p"), Write("q")], "B": [Read("q"), Read("p")]}


def test_reads_in_the_other_order_deadlock_unless_the_first_write_has_room():
    with pytest.raises(DeadlockError) as caught:
        check(REVERSED, capacity={"q": 5})
    assert caught.value.cycle == (
        "A waits to write p, which B reads only after q",
        "B waits to read q, which A writes only after p",
    )
    check(REVERSED, capacity={"p": 1})
    check(REVERSED, capacity={"p": float("inf")})


def test_the_cycle_leaves_out_who_only_waits_for_it_and_says_when_a_channel_is_full():
    schedule = {
        "onlooker": [Read("z")],
        "A": [Write("p"), Write("p"), Write("q"), Write("z")],
        "B": [Read("q"), Read("p"), Read("p")],
    }
    with pytest.raises(
        DeadlockError, match=r"^A waits to write p \(full, at capacity 1\), which B"
    ):
        check(schedule, {"p": 1})


@pytest.mark.parametrize(
    ("schedule", "capacity", "deadlocks", "text"),
    [
        ({"A": [Write(1)], "B": [Read(1)] * 2}, 1, True, "1 write by A, and 2 reads by B"),
        ({"A": [Write(1)] * 2, "B": [Read(1)]}, 0, True, "2 writes by A, and 1 read by B"),
        ({"A": [Write(1)]}, 1, False, "unequal reads and writes: 1 write by A, and 0 reads"),
        ({"A": [Write(1)], "B": [Write(1)], "C": [Read(1)] * 2}, 0, False, "two writers, A and B"),
        ({"A": [Write(1)] * 2, "B": [Read(1)], "C": [Read(1)]}, 0, False, "two readers, B and C"),
        ({"A": [Write(1)], "B": [Read(1)]}, -1, False, "the capacity of 1 must be at least 0"),
    ],
)
def test_a_misused_channel_is_named(schedule, capacity, deadlocks, text):
    with pytest.raises(ValueError, match=text) as caught:
        check(schedule, {1: capacity})
    assert isinstance(caught.value, DeadlockError) == deadlocks


@pytest.mark.parametrize(
    ("args", "text"),
    [
        (([Write("p")],), "maps each actor"),
        (({"A": Write("p")},), "A needs a list"),
        (({"A": ["write p"]},), "no Read, Compute or Write"),
        (({"A": [Write([])]},), "hashable"),
        ((REVERSED, 1), "must map channels"),
        ((REVERSED, {"p": "1"}), "whole number"),
    ],
)
def test_what_is_no_schedule_is_refused(args, text):
    with pytest.raises(UsageError, match=text):
        check(*args)


def lines_run(schedule, capacity):
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        can_finish(schedule, capacity)
    finally:
        sys.settrace(None)
    return count


LARGE = {
    "ping-pong": lambda n: {"A": [Write(0), Read(1)] * n, "B": [Read(0), Write(1)] * n},
    "pipeline, last first": lambda n: (
        {at: [Read(at), Write(at + 1)] for at in range(n)} | {"end": [Read(n)], "start": [Write(0)]}
    ),
    "one long cycle": lambda n: {at: [Read(at), Write((at + 1) % n)] for at in range(n)},
    "fan-in": lambda n: {"hub": [*map(Read, range(n))]} | {at: [Write(at)] for at in range(n)},
}


@pytest.mark.parametrize("shape", LARGE)
@pytest.mark.parametrize("capacity", [0, 1])
def test_the_work_is_linear(shape, capacity):
    small, large = (
        lines_run(LARGE[shape](n), dict.fromkeys(range(n + 1), capacity)) for n in (200, 2000)
    )
    assert 9 * small < large < 11 * small
