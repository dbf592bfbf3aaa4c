"""Finding another program's mesh by its name, and finding it again."""

import contextlib
from collections.abc import Sequence
from typing import Any, Self

import anyio
import msgspec

from meshcore._actors.exchange import Exchange
from meshcore._actors.host import HOST
from meshcore._actors.meshes import ActorMesh, arriving_exchange, ask, target_of
from meshcore._actors.messages import MeshSpec, Ref
from meshcore._actors.routes import Channel, Lane, Routes
from meshcore._actors.sending import Target
from meshcore._base.address import Address
from meshcore._base.errors import ActorDied, ConnectTimeout, MeshError
from meshcore._base.loop import start_protected
from meshcore._base.shape import Selection
from meshcore._delivery.peer import Loopback
from meshcore._transport.dial import Deadline

NO_NODE_HINT = "Is a meshcore node listening there?"


class Query(msgspec.Struct, frozen=True):
    address: Address
    name: str
    timeout: float | None


async def look_up(exchange: Exchange, query: Query) -> ActorMesh[Any]:
    name, deadline = query.name, Deadline.after(query.timeout)
    while True:
        peer = await exchange.post.connect(query.address, deadline, NO_NODE_HINT)
        host = target_of(exchange, Ref(peer.ref, HOST), "the node")
        found, state = None, "it did not answer"
        with contextlib.suppress(ActorDied), anyio.CancelScope(deadline=deadline.at):
            found = await ask(host, "lookup", name, False)
            if isinstance(found, list):
                state = f"its meshes are: {', '.join(found) or 'none yet'}"
                found = await ask(host, "lookup", name, True)
        if isinstance(found, ActorMesh):
            return found
        if anyio.current_time() >= deadline.at:
            raise ConnectTimeout(
                f"no mesh named {name!r} at {query.address} within {query.timeout:g} s; {state}"
            )
        # That program has died, and another may take its place.
        await anyio.sleep_until(min(deadline.at, anyio.current_time() + 0.1))


class _NamedRoutes(Routes):
    """They lead to whichever mesh has the name. Sends wait while it is being looked up."""

    def __init__(self, exchange: Exchange, spec: MeshSpec, query: Query) -> None:
        super().__init__(spec, exchange.rosters.follow(spec.anchor), exchange.contact)
        self._exchange = exchange
        self._query = query
        self._is_new = True  # its handle may be much older

    def check(self, ranks: Sequence[int]) -> None:
        """Before a send."""
        if self.is_suspended:
            return
        if self._is_new or not self._is_linked() or any(self[rank].fate for rank in ranks):
            self._is_new = False
            self.suspend()
            start_protected(self._exchange.post.group, self._look_again)

    def _is_linked(self) -> bool:
        """A broken link is the first sign of a restart, long before any verdict."""
        assert self.spec.keeper is not None
        owner = self._exchange.post.peer(self.spec.keeper.home)
        owner.catch_up()  # this loop may have been blocked since it broke
        return isinstance(owner, Loopback) or not all(link.closed for link in owner.links)

    async def _look_again(self) -> None:
        spec, roster = self.spec, self.roster
        loss: str | None = "is out of reach, since this node has closed"
        try:
            found = (await look_up(self._exchange, self._query))._spec
            if found.sizes == spec.sizes:
                spec, roster, loss = found, self._exchange.rosters.follow(found.anchor), None
            else:
                loss = f"has come back with the shape {found.sizes}, so look it up afresh"
        except MeshError as error:
            loss = f"was not found again: {error}"
        finally:
            self.resume(spec, roster, loss)


class _NamedTarget(Target):
    __slots__ = ()

    routes: _NamedRoutes

    def channels(self, lane: Lane) -> list[Channel]:
        self.routes.check(self.ranks)
        return super().channels(lane)


class ReconnectingMesh(ActorMesh[Any]):
    """What `lookup(reconnect=True)` gives."""

    __slots__ = ("_query",)

    def __init__(
        self, exchange: Exchange | None, spec: MeshSpec, selection: Selection, query: Query
    ) -> None:
        super().__init__(exchange, spec, selection)
        self._query = query

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self._spec, self._selection, self._query)

    def _select(self, selection: Selection) -> Self:
        return type(self)(self._exchange, self._spec, selection, self._query)

    @property
    def _target(self) -> Target:
        if self._reach is None:
            exchange, key = self._bound, (self._query, self._spec.id)
            exchange.check_usable()
            routes = exchange.all_routes.get(key)  # shared, so that order spans handles (G3)
            if routes is None:
                routes = exchange.all_routes[key] = _NamedRoutes(exchange, self._spec, self._query)
            self._reach = _NamedTarget(exchange, routes, self._selection.ranks)
        return self._reach


def _arrive(spec: MeshSpec, selection: Selection, query: Query) -> ReconnectingMesh:
    if exchange := arriving_exchange():
        spec = exchange.note_arrival(spec)
    return ReconnectingMesh(exchange, spec, selection, query)
