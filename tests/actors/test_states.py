"""Every pair of an actor's state and an event."""

import itertools

import pytest

from meshcore._actors.model.states import (
    TRANSITIONS,
    Event,
    ExitKind,
    ExitReason,
    Retryability,
    State,
    next_state,
)

# What each event leads to. A dot means that it changes nothing.
TABLE = """
                LAUNCH    ENTERED   DRAIN           ABORT           DRAINED  EXITED    FINISHED
NEW             STARTING  .         ABORTED         ABORTED         .        .         .
STARTING        .         RUNNING   ABORTING_START  ABORTING_START  .        .         .
RUNNING         .         .         DRAINING        ABORTING        .        .         .
DRAINING        .         .         .               ABORTING        EXITING  FLUSHING  .
EXITING         .         .         .               ABORTING        .        FLUSHING  .
FLUSHING        .         .         .               ABORTING        .        .         STOPPED
STOPPED         .         .         .               .               .        .         .
ABORTING_START  .         ABORTING  .               .               .        .         ABORTED
ABORTING        .         .         .               .               .        .         ABORTED
ABORTED         .         .         .               .               .        .         .
"""


def reachable_from(state):
    found = set(TRANSITIONS[state].values())
    return found.union(*map(reachable_from, found))


def test_every_pair_of_state_and_event():
    events, *rows = (line.split() for line in TABLE.strip().splitlines())
    expected = {
        (State[state], Event[event]): State[state if after == "." else after]
        for state, *row in rows
        for event, after in zip(events, row, strict=True)
    }
    assert {pair: next_state(*pair) for pair in itertools.product(State, Event)} == expected


@pytest.mark.parametrize("state", State)
def test_from_any_state_an_abort_leads_to_an_end_and_there_is_no_way_back(state):
    end = next_state(next_state(state, Event.ABORT), Event.FINISHED)
    assert end is (State.STOPPED if state is State.STOPPED else State.ABORTED)
    assert state not in reachable_from(state)
    assert not state.is_aborted or all(later.is_aborted for later in reachable_from(state))


def test_only_a_failure_or_a_restart_is_worth_waiting_out():
    may_return = {
        kind for kind in ExitKind if ExitReason(kind, "").retryability is Retryability.AFTER_RESTART
    }
    assert may_return == {ExitKind.FAILED, ExitKind.RESTARTING}
