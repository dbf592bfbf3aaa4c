"""Finding another program's mesh by its name, and finding it again.

A lookup asks that program's node service, and starts over if the program dies meanwhile. A
reconnecting handle has routes that are suspended while that goes on, so its sends wait as they
would for a restart.
- One deadline covers dialling, asking and waiting for the name (G5).
- A message that was in flight is never sent again (G2).
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import anyio
import msgspec

from meshcore._actors.client.calls import ask
from meshcore._actors.client.client import Client, Target
from meshcore._actors.client.routes import Routes, SendQueue, SendWindow
from meshcore._actors.handles.meshes import ActorMesh, view_of
from meshcore._actors.handles.runtime import Runtime
from meshcore._actors.handles.views import MeshView, arrive
from meshcore._actors.model.messages import MeshSpec
from meshcore._base.address import Address
from meshcore._base.deadline import Deadline
from meshcore._base.errors import ActorDied, ConnectTimeout, MeshError
from meshcore._base.loop import start_protected
from meshcore._base.shape import Selection
from meshcore._delivery.peer import Loopback

NO_NODE_HINT = "Is a meshcore node listening there?"


class Query(msgspec.Struct, frozen=True):
    address: Address
    name: str
    timeout: float | None


async def look_up(client: Client, query: Query) -> ActorMesh[Any]:
    name, deadline = query.name, Deadline.after(query.timeout)
    while True:
        peer = await client.remoting.connect(query.address, deadline, NO_NODE_HINT)
        service = client.node_service(peer.ref)
        found, state = None, "it did not answer"
        with contextlib.suppress(ActorDied), anyio.CancelScope(deadline=deadline.at):
            found = await ask(service, "lookup", name, False)
            if isinstance(found, list):
                state = f"its meshes are: {', '.join(found) or 'none yet'}"
                found = await ask(service, "lookup", name, True)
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

    def __init__(self, client: Client, spec: MeshSpec, query: Query) -> None:
        super().__init__(spec, client.memberships.follow(spec.seed_node), client.association)
        self._client = client
        self._query = query
        self._is_new = True  # its handle may be much older

    def check(self, ranks: Sequence[int]) -> None:
        """Before a send."""
        if self.is_suspended:
            return
        if self._is_new or not self._is_linked() or any(self[rank].down_reason for rank in ranks):
            self._is_new = False
            self.suspend()
            start_protected(self._client.remoting.group, self._look_again)

    def _is_linked(self) -> bool:
        """A broken link is the first sign of a restart, long before any verdict."""
        assert self.spec.supervisor is not None
        owner = self._client.remoting.peer(self.spec.supervisor.home)
        owner.catch_up()  # this loop may have been blocked since it broke
        return isinstance(owner, Loopback) or not all(link.closed for link in owner.links)

    async def _look_again(self) -> None:
        spec, membership = self.spec, self.membership
        down_reason: str | None = "is out of reach, since this node has closed"
        try:
            found = view_of(await look_up(self._client, self._query)).spec
            if found.sizes == spec.sizes:
                spec, membership, down_reason = (
                    found,
                    self._client.memberships.follow(found.seed_node),
                    None,
                )
            else:
                down_reason = f"has come back with the shape {found.sizes}, so look it up afresh"
        except MeshError as error:
            down_reason = f"was not found again: {error}"
        finally:
            self.resume(spec, membership, down_reason)


class _NamedTarget(Target):
    __slots__ = ()

    routes: _NamedRoutes

    def windows(self, queue: SendQueue) -> list[SendWindow]:
        self.routes.check(self.ranks)
        return super().windows(queue)

    def extent(self) -> None:
        """Each send has to `check` its ranks, and they may become another mesh's."""


class _NamedView(MeshView):
    __slots__ = ("_query",)

    def __init__(
        self, runtime: Runtime | None, spec: MeshSpec, selection: Selection, query: Query
    ) -> None:
        super().__init__(runtime, spec, selection)
        self._query = query

    def select(self, selection: Selection) -> MeshView:
        return _NamedView(self._runtime, self.spec, selection, self._query)

    def __reduce__(self) -> tuple[Any, ...]:
        return arrive, (_NamedView, self.spec, self.selection, self._query)

    def _find_target(self, client: Client) -> Target:
        key = self._query, self.spec.id
        routes = client.all_routes.get(key)  # shared, so that order spans handles (G3)
        if routes is None:
            routes = client.all_routes[key] = _NamedRoutes(client, self.spec, self._query)
        return _NamedTarget(client, routes, self.selection.ranks)


def reconnecting(mesh: ActorMesh[Any], query: Query) -> ActorMesh[Any]:
    found = view_of(mesh)
    return ActorMesh(_NamedView(found.runtime, found.spec, found.selection, query))
