"""What `procs.statistics()` gives, and how a worker's numbers get to its owner."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import NoReturn

import anyio
import attrs

from meshcore._actors.client.client import Client
from meshcore._actors.client.sending import ClientCall
from meshcore._actors.model import counts
from meshcore._actors.model.counts import Key, Rows
from meshcore._actors.model.messages import RESERVE, MeshSpec
from meshcore._base.loop import start_protected
from meshcore._base.stored import Stored
from meshcore._delivery.bulk.resources import no_bytes

_PERIOD = 1.0


@attrs.frozen(getstate_setstate=False)
class CallStatistics(Stored):
    """Of one endpoint.

    Attributes:
        count: How many have ended, in whatever way.
        errors: How many of those failed. One that was cancelled did not.
        seconds: How long they took, in all.
        within: For each of some times, in seconds, how many took no longer.
    """

    count: int
    errors: int
    seconds: float
    within: dict[float, int]


@attrs.frozen(getstate_setstate=False)
class ProcStatistics(Stored):
    """What `ProcMesh.statistics` and `Pool.statistics` give, for the whole of their block.

    What the owner has done is counted at once, and what workers have within about a second.

    Attributes:
        calls: As their senders saw them, by "Class/method". One to many ranks counts once. A cast
            ends when it has been sent.
        handlers: As the actors saw them, with one for each rank.
        queue_depth: How many of the owner's messages have yet to start, with one for each rank.
        restarts: How many failures have led to one.
        returned_casts: How many `Undeliverable`s there have been.
        bytes_by_path: The large data that the workers have sent and received.
    """

    calls: dict[str, CallStatistics]
    handlers: dict[str, CallStatistics]
    queue_depth: int
    restarts: int
    returned_casts: int
    bytes_by_path: dict[str, int]


def summarize_counts(sums: Mapping[Key, float], queue_depth: int) -> ProcStatistics:
    tallies = defaultdict[tuple[str, str], list[float]](lambda: [0] * (counts.ERRORS + 1))
    for (kind, label, place), value in sorted(sums.items()):
        if kind in (counts.CLIENT, counts.SERVER):
            tallies[kind, label][place] = value
    calls, handlers = (
        {label: _of_one(values) for (kind, label), values in tallies.items() if kind == side}
        for side in (counts.CLIENT, counts.SERVER)
    )
    restarts, returns = (int(sums.get((it, "", 0), 0)) for it in (counts.RESTARTS, counts.RETURNS))
    by_path = {path: int(sums.get((counts.BYTES, path, 0), 0)) for path in no_bytes()}
    return ProcStatistics(calls, handlers, queue_depth, restarts, returns, by_path)


def _of_one(values: list[float]) -> CallStatistics:
    within = list(itertools.accumulate(map(int, values[: counts.SECONDS])))
    by_bound = dict(zip([*counts.BOUNDS, math.inf], within, strict=True))
    return CallStatistics(within[-1], int(values[counts.ERRORS]), values[counts.SECONDS], by_bound)


def queue_depth(client: Client, scope: str | None) -> int:
    """Of one scope, or of all. Any thread may ask, so each table is copied before it is walked."""
    return sum(
        count for spec, count in _queues(client) if spec.supervisor and scope in (None, spec.scope)
    )


def _queues(client: Client) -> Iterator[tuple[MeshSpec, int]]:
    for pending in list(client.pending.values()):
        for subcall in list(pending.values()):
            is_a_message = subcall.call.MODE is not RESERVE
            yield subcall.route.spec, subcall.holds_room and is_a_message
    for together in list(client.responses.group_calls.values()):
        yield together.routes.spec, len(together.queued.copy())
    for line in list(client.program.ordinary.lines.values()):
        for send in list(line.sends):
            assert isinstance(send, ClientCall)
            yield send.target.spec, len(send.target.ranks)
    for reference in client.balancers.valuerefs():
        if balancer := reference():
            yield balancer.queue.spec, sum(count for _, count in balancer.queues())


class Reporter:
    """It collects a node's counts about once a second, while there are new ones."""

    def __init__(self, client: Client, on_period: Callable[[], object]) -> None:
        self.send: Callable[[Rows], object] = lambda rows: None  # a worker's, to its agent
        self._counts = client.counts
        self._on_period = on_period
        if leader := client.remoting.ref.leader:
            self._scope, self._reported = leader.id, Counter[str]()
            self._bytes = client.payloads.bulk_transport.resources.bytes_by_path
            self._bytes.on_change = self._counts.note_change
            self._counts.on_collect = self._new_bytes
        start_protected(client.remoting.group, self._run)

    def flush(self) -> None:
        if rows := self._counts.take_news():
            self.send(rows)

    def _new_bytes(self) -> Rows:
        """It never goes back, though a transfer that changes its path is taken off the first."""
        new = Counter(dict(self._bytes)) - self._reported
        self._reported += new
        return {(self._scope, (counts.BYTES, path, 0)): size for path, size in new.items()}

    async def _run(self) -> NoReturn:
        while True:
            while not self._counts.has_news:
                await self._counts.changed.wait()
            await anyio.sleep(_PERIOD)
            self.flush()
            self._on_period()
