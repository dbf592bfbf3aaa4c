"""The actors that one block owns, and the processes that they run in."""

import enum
import itertools
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Protocol

import anyio
import msgspec

from meshcore._actors.agreement import Agreement
from meshcore._actors.calls import Call
from meshcore._actors.contact import Contact
from meshcore._actors.exchange import Exchange
from meshcore._actors.host import HOST
from meshcore._actors.messages import MeshSpec
from meshcore._actors.policies import Policy, Restart
from meshcore._actors.recipes import Recipe
from meshcore._actors.sending import Target
from meshcore._actors.settings import Settings
from meshcore._base.address import NodeRef
from meshcore._base.config import Config
from meshcore._base.shape import Shape
from meshcore._codec.script.definitions import Definition
from meshcore._delivery.roster import Phase, Standing, Update, publish


class Pool(Protocol):
    """The processes: a block's workers, or a node by itself."""

    anchor: NodeRef
    shape: Shape
    can_replace: bool

    @property
    def running(self) -> Collection[int]:
        """Those that `close` would kill, and whose deaths were not planned."""

    def retire(self, procs: Collection[int]) -> None:
        """From now on, their deaths are no failures."""

    async def replace(self, procs: Collection[int], *, as_a_mesh: bool) -> None:
        """Return once each has a successor that has started, or has died."""

    async def wait_until_started(self, procs: Collection[int]) -> None: ...

    async def dismiss(self, *, drain: bool) -> None:
        """Stop all the actors in them, and wait for that."""

    async def close(self) -> None:
        """Kill what is left. Afterwards, no message to them is still waiting for its outcome."""


class FixedPool:
    """For a pool of processes that are already running, and that it cannot start or end."""

    can_replace = False
    running: Collection[int] = ()

    def retire(self, procs: Collection[int]) -> None:
        pass

    async def replace(self, procs: Collection[int], *, as_a_mesh: bool) -> None:
        pass

    async def wait_until_started(self, procs: Collection[int]) -> None:
        pass


class State(enum.Enum):
    STARTING = enum.auto()
    RUNNING = enum.auto()
    RESTARTING = enum.auto()
    FAILED = enum.auto()
    RETIRED = enum.auto()


class Team(msgspec.Struct, eq=False):
    """One mesh of actors."""

    spec: MeshSpec
    recipe: Recipe
    policy: Policy
    is_named: bool
    agreement: Agreement
    slots: dict[int, "Slot"] = msgspec.field(default_factory=dict)  # by process
    laggards: set[str] = msgspec.field(default_factory=set)  # endpoints that have been logged


class Slot(msgspec.Struct, eq=False):
    """One rank of a team, through all of its incarnations."""

    team: Team
    rank: int
    proc: int
    state: State = State.STARTING
    born: int = 0
    failures: deque[float] = msgspec.field(default_factory=deque)  # when, for `Restart.limit`

    @property
    def label(self) -> str:
        return self.team.spec.name + Shape(self.team.spec.sizes).label(self.rank)

    @property
    def is_live(self) -> bool:
        return self.state not in (State.FAILED, State.RETIRED)

    def forget_old_failures(self) -> None:
        """None ages during a restart, so failures to start all count however slow they are."""
        if isinstance(policy := self.team.policy, Restart) and self.state is not State.RESTARTING:
            forget_older(self.failures, policy.within)


def forget_older(times: deque[float], seconds: float) -> None:
    while times and times[0] <= anyio.current_time() - seconds:
        times.popleft()


def hosts_spec(anchor: NodeRef, shape: Shape, config: Config) -> MeshSpec:
    """The `Host` actors of a pool, as a mesh."""
    procs, window = range(shape.size), (1 << 20, config.window_bytes)
    return MeshSpec(HOST, "worker", anchor, dict(shape), procs, {}, *window, 0, bulk=config.bulk)


class Crew:
    def __init__(self, exchange: Exchange, pool: Pool, config: Config) -> None:
        self.pool = pool
        self.teams: dict[int, Team] = {}  # in the order spawned
        self.hosts = exchange.routes(hosts_spec(pool.anchor, pool.shape, config))
        self.next_serial = itertools.count(1).__next__
        self.settings: Settings | None = None  # the owner's, at the latest spawn
        self.deadlocks = exchange.deadlocks
        self._exchange = exchange

    def note_settings(self) -> None:
        if self.pool.can_replace and self._exchange.post.seams.is_real:  # or they share ours
            self.settings = Settings.here()

    def keep_in_agreement(self, definition: Definition, contacts: list[Contact]) -> None:
        """For when those have been sent `definition`."""
        for team in self.teams.values():
            is_changed = team.agreement.is_changed_by(definition)
            if is_changed and not set(contacts).isdisjoint(self._contacts_of(team)):
                self.update(team, definition)

    def update(self, team: Team, definition: Definition) -> None:
        team.agreement.update(definition)
        self._exchange.sharing.apply(definition, self._contacts_of(team))

    def _contacts_of(self, team: Team) -> list[Contact]:
        live = (self.hosts[proc].contact for proc, slot in team.slots.items() if slot.is_live)
        return [contact for contact in live if contact is not None]

    def slots(self, procs: Iterable[int]) -> Iterator[Slot]:
        for team in self.teams.values():
            yield from (team.slots[proc] for proc in procs if proc in team.slots)

    def place(self, proc: int) -> str:
        member = self.hosts.roster.members.get(proc)
        return f" {member.ref.place}" if member else ""

    def has_only_cancelled_calls(self, proc: int) -> bool:
        """Whether it is still in a handler, and this node has given up on all that it sent."""
        contact = self.hosts[proc].contact
        legs = contact.legs.values() if contact else ()
        sends = [leg.send for leg in legs if leg.send.actor != HOST]
        return bool(sends) and all(send.is_withdrawn for send in sends)

    def order(self, procs: Sequence[int], method: str, *args: object) -> Call:
        """A call to the hosts of some processes, yet to be run."""
        return Call(Target(self._exchange, self.hosts, procs), method, args, {})

    def announce(self, slots: Iterable[Slot], phase: Phase, reason: str = "") -> None:
        """Tell every sender, this node's at once, whether to send, wait or give up."""
        standings = [
            Standing(slot.team.spec.id, slot.proc, self.next_serial(), slot.born, phase, reason)
            for slot in slots
        ]
        if standings:
            publish(self.hosts.roster.anchor, Update(standings=standings))
            self.hosts.roster.apply(Update(standings=standings))
