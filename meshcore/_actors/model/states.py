"""An actor's states, and the reasons for which one exits.

    NEW -> STARTING -> RUNNING -> DRAINING -> EXITING -> FLUSHING -> STOPPED
     |        |           `----------+-----------+----------'
     |        v                      v
     |   ABORTING_START  ------>  ABORTING
     |        |                      |
     `--------+----------------------+------------------------------> ABORTED

`TRANSITIONS` is the whole rule, and `running.ActorCell` does what each new state calls for.
- An actor takes messages until the first request to stop, and refuses them from then on.
- No state is entered twice. A restart makes a new cell.
- Code branches on a reason's `kind`, never on its text.
"""

import enum
from collections.abc import Mapping
from typing import Final

import msgspec


class State(enum.Enum):
    NEW = enum.auto()  # it has a mailbox, so a sibling that is ready sooner can write to it
    STARTING = enum.auto()  # in `__init__` or `__aenter__`
    RUNNING = enum.auto()
    DRAINING = enum.auto()  # it handles what is queued
    EXITING = enum.auto()  # in `__aexit__`, with no exception
    FLUSHING = enum.auto()  # it waits for the outcomes of its own casts
    STOPPED = enum.auto()
    ABORTING_START = enum.auto()  # its constructor is cancelled; an error goes to its spawner
    ABORTING = enum.auto()  # its handlers are cancelled; an `__aexit__` to come sees `ActorDied`
    ABORTED = enum.auto()

    @property
    def is_starting(self) -> bool:
        return self in (State.NEW, State.STARTING, State.ABORTING_START)

    @property
    def is_aborted(self) -> bool:
        return self in (State.ABORTING_START, State.ABORTING, State.ABORTED)


class Event(enum.Enum):
    LAUNCH = enum.auto()  # its class and arguments have come
    ENTERED = enum.auto()
    DRAIN = enum.auto()  # a request to stop after what is queued
    ABORT = enum.auto()  # a request to stop at once, a failure, or the end of the grace
    DRAINED = enum.auto()  # only streams and concurrent calls were left, and are cancelled
    EXITED = enum.auto()
    FINISHED = enum.auto()  # its tasks and its thread have ended


TRANSITIONS: Final[Mapping[State, Mapping[Event, State]]] = {
    State.NEW: {
        Event.LAUNCH: State.STARTING,
        Event.DRAIN: State.ABORTED,
        Event.ABORT: State.ABORTED,
    },
    State.STARTING: {
        Event.ENTERED: State.RUNNING,
        Event.DRAIN: State.ABORTING_START,
        Event.ABORT: State.ABORTING_START,
    },
    State.RUNNING: {Event.DRAIN: State.DRAINING, Event.ABORT: State.ABORTING},
    State.DRAINING: {
        Event.DRAINED: State.EXITING,
        Event.EXITED: State.FLUSHING,  # a cancel scope that the actor had entered cut it short
        Event.ABORT: State.ABORTING,
    },
    State.EXITING: {Event.EXITED: State.FLUSHING, Event.ABORT: State.ABORTING},
    State.FLUSHING: {Event.FINISHED: State.STOPPED, Event.ABORT: State.ABORTING},
    State.ABORTING_START: {
        Event.ENTERED: State.ABORTING,  # a constructor with no checkpoint cannot be cancelled
        Event.FINISHED: State.ABORTED,
    },
    State.ABORTING: {Event.FINISHED: State.ABORTED},
    State.STOPPED: {},
    State.ABORTED: {},
}


def next_state(state: State, event: Event) -> State:
    """Several parties may ask an actor to stop, so an event that comes too late changes nothing."""
    return TRANSITIONS[state].get(event, state)


class Retryability(enum.IntEnum):
    """When a later message to an actor that has refused one may succeed."""

    NOW = 0
    AFTER_RESTART = 1
    NEVER = 2


class ExitKind(enum.IntEnum):
    CLOSED = 0  # by `aclose`, or by whatever it served
    BLOCK_ENDED = 1
    RESTARTING = 2
    FAILED = 3


class ExitReason(msgspec.Struct, frozen=True, array_like=True):
    kind: ExitKind
    text: str  # reads on from the actor's name: "was stopped"

    @property
    def retryability(self) -> Retryability:
        may_return = self.kind in (ExitKind.RESTARTING, ExitKind.FAILED)
        return Retryability.AFTER_RESTART if may_return else Retryability.NEVER


BLOCK_ENDED: Final = ExitReason(ExitKind.BLOCK_ENDED, "was stopped at the end of its block")
