"""What a pool's handle is inside: the meshes of one class on its replicas, as they come and go.

- All such handles in a node share one `Balancer`. In the owner's node, the pool updates that.
  Any other subscribes to the owner, for as long as the balancer lasts.
- Requests never go through the owner, so one that is busy delays only news of a resize (G8).
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import anyio

from meshcore._actors.client.balancing import Balancer, Roster
from meshcore._actors.client.pooled import (
    Driver,
    PooledCall,
    PooledDeferredCall,
    PooledStreamCall,
    Routing,
    WatchedCall,
)
from meshcore._actors.client.replies import Reply
from meshcore._actors.client.sending import ClientCall
from meshcore._actors.client.streams import Stream
from meshcore._actors.client.subcalls import SubCall
from meshcore._actors.handles.lockstep import lead, lead_stream
from meshcore._actors.handles.meshes import ActorMesh, whole_mesh
from meshcore._actors.handles.runtime import Runtime, arriving_runtime
from meshcore._actors.handles.sealing import Sealer
from meshcore._actors.handles.views import MeshView, Method
from meshcore._actors.model.messages import STREAM, MeshSpec, Ref
from meshcore._actors.wire.payloads import InboundPayload
from meshcore._base.blocking import LoopToken
from meshcore._base.errors import ActorDied, CallError, summarize
from meshcore._base.shape import Selection, Shape
from meshcore._base.waits import Labelled, Waiting

Args = Sequence[object]
Keywords = Mapping[str, object]

_WHOLE = Selection.whole(Shape({}))


class ReplicaSet:
    """Any thread may read its properties. Its methods are for the loop."""

    def __init__(self, runtime: Runtime | None, spec: MeshSpec, ranks: int, roster: Roster) -> None:
        """`spec` stands for the whole pool, each of whose replicas has that many `ranks`."""
        self.id, self.name, self.ranks = spec.id, spec.name, ranks
        self._view = MeshView(runtime, spec, _WHOLE)
        self._first_roster = roster
        self._balancer: Balancer | None = None
        self.endpoint_name = self._view.endpoint_name

    @property
    def loop(self) -> LoopToken:
        return self._view.loop

    @property
    def meshes(self) -> list[ActorMesh[Any]]:
        return [whole_mesh(self._view.runtime, spec) for spec in self.roster.meshes]

    @property
    def roster(self) -> Roster:
        return self._first_roster if self._balancer is None else self._balancer.roster

    def bind(self) -> Balancer:
        if self._balancer is None:
            runtime, spec = self._view.runtime, self._view.spec
            runtime.guard.check_usable()
            if (balancer := runtime.client.balancers.get(spec.id)) is None:
                balancer = Balancer(runtime.client, spec, self._first_roster)
                _Subscription(runtime, spec, balancer).start()
            elif self._first_roster.version > balancer.roster.version:
                balancer.update(self._first_roster, is_current=False)
            self._balancer = balancer
        return self._balancer

    async def call_one(self, routing: Routing, method: Method, args: Args, kwargs: Keywords) -> Any:
        call = PooledCall(self.bind(), routing, *self._what(method), args, kwargs)
        await call.run()
        return call.only_result()

    async def start_one(
        self, routing: Routing, method: Method, args: Args, kwargs: Keywords
    ) -> Reply[Any]:
        call = PooledDeferredCall(self.bind(), routing, *self._what(method), args, kwargs)
        await call.send()
        return Reply(self._view.runtime.guard, call, None)

    def stream_one(
        self, routing: Routing, method: Method, args: Args, kwargs: Keywords
    ) -> Stream[Any]:
        """Any thread may call this one."""
        what = lead_stream if self.ranks > 1 else None, self.endpoint_name(method, streams=True)
        return Stream(
            lambda: PooledStreamCall(self.bind(), routing, *what, args, kwargs),
            self.loop,
            bare=True,
        )

    async def call_each(
        self, routing: Routing, method: Method, args: Args, kwargs: Keywords
    ) -> list[Any]:
        """A replica that is removed before it has begun is left out."""
        balancer = self.bind()
        pattern = PooledCall(balancer, routing, *self._what(method), args, kwargs)
        await pattern.stage_before_start()
        while True:
            await anyio.lowlevel.checkpoint()
            if reason := balancer.why_empty():
                raise ActorDied(f"the call to {pattern.method} did not run: {reason}")
            roster = balancer.roster if balancer.is_current else Roster(0)
            specs = roster.meshes or roster.starting * pattern.affinity.has_priority
            calls = [(spec, pattern.copy_for(spec.id)) for spec in specs]
            await _run_all([call for _, call in calls])
            if calls := [(spec, call) for spec, call in calls if not call.is_skipped]:
                break
            has_changed = specs and balancer.roster is not roster  # while those were waiting
            if not (has_changed or balancer.why_empty()):
                waiting = Waiting(f"waits for the start of any replica of {self.name}")
                await Labelled(waiting).wait(self.wait_for_change())
        if errors := {at: call.errors[0] for at, (_, call) in enumerate(calls) if call.errors}:
            first, error = next(iter(errors.items()))
            where = calls[first][0].label(0) + f" and {len(errors) - 1} more" * (len(errors) > 1)
            raise CallError(f"{pattern.method} failed on {where}: {summarize(error)}", errors)
        return [call.only_result() for _, call in calls]

    def watch(
        self,
        key: bytes | None,
        driver: Driver,
        method: str,
        args: Args,
        on_end: Callable[[WatchedCall], object],
    ) -> WatchedCall:
        """Make a call that is never retried. Have it `stage_before_start`, and then `start`."""
        call = WatchedCall(self.bind(), Routing(0, key), driver, method, args, {})
        call.on_end = on_end
        return call

    def slots(self, method: str) -> int:
        """How many requests for that endpoint one replica runs at once."""
        return self.bind().lane(method).limit

    async def wait_for_change(self) -> None:
        await self.bind().changed.wait()

    def new_sealer(self) -> Sealer:
        return Sealer(self._view.runtime, self._view.spec.bulk)

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self._view.spec, self.ranks, self.roster)

    def _what(self, method: Method) -> tuple[Driver | None, str]:
        return lead if self.ranks > 1 else None, self.endpoint_name(method)


async def _run_all(calls: list[PooledCall]) -> None:
    for call in calls:
        call.start()
    try:
        for call in calls:
            await call.finish()
    finally:
        for call in calls:
            call.abandon()
            call.report(call.errors)


def _arrive(spec: MeshSpec, ranks: int, roster: Roster) -> ReplicaSet:
    replicas = ReplicaSet(runtime := arriving_runtime(), spec, ranks, roster)
    if runtime is not None:  # so that it is up to date by the time that it is used
        runtime.guard.call_soon(replicas.bind)
    return replicas


class _Subscription(ClientCall):
    """A stream of rosters, each of which takes effect as it arrives."""

    MODE = STREAM

    def __init__(self, runtime: Runtime, spec: MeshSpec, balancer: Balancer) -> None:
        target = runtime.client.target(Ref(spec.seed_node, spec.id), "the pool")
        super().__init__(target, "rosters", (), {})
        self.send_as_the_node()
        self._balancer = weakref.ref(balancer, lambda _: runtime.guard.call_soon(self.withdraw))

    def answered(self, subcall: SubCall, inbound: InboundPayload) -> None:
        if (balancer := self._balancer()) and subcall.association is not None:
            subcall.association.note_taken(self.id)
            balancer.update(self.open(subcall, inbound))

    def closed(self, subcall: SubCall) -> None:
        if balancer := self._balancer():
            balancer.update(balancer.roster.ended())
