"""The actors that one block owns, and the processes that they run in.

This is the supervisor's own record, and senders learn of it only by `announce`.
- A `Child` is a rank through all its incarnations. Its `generation` tells a late report about an
  earlier one from news.
- Processes are known only as a `Pool`, so the same code supervises workers, a node's own actors
  and the ranks of `join`.
"""

import enum
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Protocol

import anyio
import msgspec

from meshcore._actors.client.calls import Call
from meshcore._actors.client.client import Client, Target
from meshcore._actors.model.counts import RESTARTS
from meshcore._actors.model.messages import NODE_SERVICE, MeshSpec
from meshcore._actors.policies import Policy, Restart
from meshcore._actors.running.child_specs import ChildSpec
from meshcore._actors.running.settings import Settings
from meshcore._actors.supervision.agreement import Agreement
from meshcore._actors.wire.association import Association
from meshcore._base.address import NodeRef
from meshcore._base.config import Config
from meshcore._base.errors import Failure
from meshcore._base.shape import Shape, in_block
from meshcore._codec.script.definitions import Definition
from meshcore._delivery.membership import Update, publish
from meshcore._delivery.statuses import ActorStatus, Phase


class Death(msgspec.Struct, frozen=True):
    """That of a process."""

    reason: str  # reads on from its name
    is_clean: bool = False
    is_final: bool = False  # its host is lost, and no other can be had
    error: Exception | None = None


class Pool(Protocol):
    """The processes: a block's workers, or a node by itself."""

    seed_node: NodeRef
    shape: Shape
    can_replace: bool
    replica: int | None
    name: str

    @property
    def has_collectives(self) -> bool:
        """Whether they have been told where torch's ranks meet."""

    @property
    def procs(self) -> Sequence[int]:
        """Their ranks under the seed node, which may have other blocks' processes too."""

    @property
    def services(self) -> Shape:
        """That of all the ranks under the seed node."""

    @property
    def running(self) -> Collection[int]:
        """Those that `close` would kill, and whose deaths were not planned."""

    def retire(self, procs: Collection[int]) -> None:
        """From now on, their deaths are no failures."""

    async def find_hosts(self, procs: Collection[int]) -> Mapping[int, str]:
        """Replace any of theirs that are lost. It gives those that have none, and why."""

    async def replace(self, procs: Collection[int], why: str) -> None:
        """Return once each has a successor that has started, or has died.

        `why` reads on from the names of the actors that it stops.
        """

    async def wait_until_started(self, procs: Collection[int]) -> None: ...

    async def terminate_children(self, *, drain: bool) -> None:
        """Stop all the actors in them, and wait for that."""

    async def close(self) -> None:
        """Kill what is left. Afterwards, no message to them is still waiting for its outcome."""


class FixedPool:
    """For a pool of processes that are already running, and that it cannot start or end."""

    shape: Shape
    can_replace = False
    replica: int | None = None
    running: Collection[int] = ()
    name = ""
    has_collectives = False

    @property
    def procs(self) -> Sequence[int]:
        return range(self.shape.size)

    @property
    def services(self) -> Shape:
        return self.shape

    def retire(self, procs: Collection[int]) -> None:
        pass

    async def find_hosts(self, procs: Collection[int]) -> Mapping[int, str]:
        return {}

    async def replace(self, procs: Collection[int], why: str) -> None:
        pass

    async def wait_until_started(self, procs: Collection[int]) -> None:
        pass


class ChildState(enum.Enum):
    STARTING = enum.auto()
    RUNNING = enum.auto()
    RESTARTING = enum.auto()
    FAILED = enum.auto()
    RETIRED = enum.auto()


class ChildGroup(msgspec.Struct, eq=False):
    """One mesh of actors."""

    spec: MeshSpec
    child_spec: ChildSpec
    policy: Policy
    is_named: bool
    agreement: Agreement
    members: dict[int, "Child"] = msgspec.field(default_factory=dict)  # by process
    slow_handlers: set[str] = msgspec.field(default_factory=set)  # endpoints that have been logged

    @property
    def is_retired(self) -> bool:
        return all(child.state is ChildState.RETIRED for child in self.members.values())


class Child(msgspec.Struct, eq=False):
    """One rank of a group, through all of its incarnations."""

    group: ChildGroup
    rank: int
    proc: int
    state: ChildState = ChildState.STARTING
    generation: int = 0
    failures: deque[float] = msgspec.field(default_factory=deque)  # when, for `Restart.limit`
    last_failed: int | None = None  # a generation
    drained: dict[str, int] | None = None  # as in its status

    @property
    def label(self) -> str:
        return self.group.spec.label(self.rank)

    @property
    def is_live(self) -> bool:
        return self.state not in (ChildState.FAILED, ChildState.RETIRED)

    def failure(self, reason: str, error: Exception | None = None) -> Failure:
        spec = self.group.spec
        return Failure(self.rank, spec.name, reason, error, spec.replica)

    def forget_old_failures(self) -> None:
        """None ages during a restart, so failures to start all count however slow they are."""
        if (
            isinstance(policy := self.group.policy, Restart)
            and self.state is not ChildState.RESTARTING
        ):
            forget_older(self.failures, policy.within)


def forget_older(times: deque[float], seconds: float) -> None:
    while times and times[0] <= anyio.current_time() - seconds:
        times.popleft()


def node_services_spec(seed_node: NodeRef, shape: Shape, config: Config) -> MeshSpec:
    """The `NodeService` actors of a pool, as a mesh."""
    procs, window = range(shape.size), (1 << 20, config.window_bytes)
    return MeshSpec(
        NODE_SERVICE, "worker", seed_node, dict(shape), procs, {}, *window, 0, bulk=config.bulk
    )


class Children:
    def __init__(self, client: Client, pool: Pool, config: Config) -> None:
        self.pool = pool
        self.procs = pool.procs
        self.groups: dict[int, ChildGroup] = {}  # in the order spawned
        self.services = client.routes(node_services_spec(pool.seed_node, pool.services, config))
        self.membership = self.services.membership
        self.next_serial = self.membership.next_serial
        self.settings: Settings | None = None  # the owner's, at the latest spawn
        self.waits = client.waits
        self._client = client
        self._sharing = client.payloads.sharing
        self._is_real = client.remoting.platform.is_real

    def note_settings(self) -> None:
        if self.pool.can_replace and self._is_real:  # or they share ours
            self.settings = Settings.here()

    def keep_in_agreement(self, definition: Definition, associations: list[Association]) -> None:
        """For when those have been sent `definition`."""
        for group in self.groups.values():
            is_changed = group.agreement.is_changed_by(definition)
            if is_changed and not set(associations).isdisjoint(self._associations_of(group)):
                self.update(group, definition)

    def update(self, group: ChildGroup, definition: Definition) -> None:
        group.agreement.update(definition)
        self._sharing.apply(definition, self._associations_of(group))

    def _associations_of(self, group: ChildGroup) -> list[Association]:
        live = (
            self.services[proc].association
            for proc, child in group.members.items()
            if child.is_live
        )
        return [association for association in live if association is not None]

    def in_procs(self, procs: Iterable[int]) -> Iterator[Child]:
        for group in self.groups.values():
            yield from (group.members[proc] for proc in procs if proc in group.members)

    def count_restart(self) -> None:
        self._client.counts.count(self.pool.seed_node.id, RESTARTS)

    def place(self, proc: int) -> str:
        member = self.membership.members.get(proc)
        return f" {member.ref.place}" if member else ""

    def describe_worker(self, proc: int) -> str:
        pool = self.pool
        who = f"worker{pool.shape.label(self.procs.index(proc), pool.replica)}{self.place(proc)}"
        return in_block(pool.name, who)

    def failure_of(self, proc: int, reason: str, error: Exception | None = None) -> Failure:
        """For a process as a whole."""
        return Failure(self.procs.index(proc), None, reason, error, self.pool.replica)

    def has_only_cancelled_calls(self, proc: int) -> bool:
        """Whether it is still in a handler, and this node has given up on all that it sent."""
        association = self.services[proc].association
        subcalls = self._client.responses.subcalls_at(association) if association else ()
        calls = [subcall.call for subcall in subcalls if subcall.call.actor != NODE_SERVICE]
        return bool(calls) and all(call.is_withdrawn for call in calls)

    def order(self, procs: Sequence[int], method: str, *args: object) -> Call:
        """A call to the node services of some processes, yet to be run."""
        return Call(Target(self._client, self.services, procs), method, args, {})

    def announce(self, members: Iterable[Child], phase: Phase, reason: str = "") -> None:
        """Tell every sender, this node's at once, whether to send, wait or give up."""
        statuses = [
            ActorStatus(
                child.group.spec.number,
                child.proc,
                self.next_serial(),
                child.generation,
                phase,
                reason,
                child.drained,
            )
            for child in members
        ]
        if statuses:
            self._publish(Update(statuses=statuses))

    def note_end(self, group: ChildGroup) -> None:
        """Once the end of each of its actors has been announced."""
        if meshes := self.membership.statuses.note_end(group.spec.number):
            self._publish(Update(forgotten=meshes.bounds))

    def _publish(self, update: Update) -> None:
        publish(self.membership.seed_node, update)
        self.membership.apply(update)
