"""Finding cycles of tasks that wait for one another (G6).

`model.waits` has the tasks that count. One that has waited a while sends a `Probe` after each
thing that it waits for. A node passes the probe on if that thing really is stuck behind such a
task, and that task is waiting too.
- A probe that gets home has found a cycle of waits, but not yet that they all held at one moment.
  So it goes round again, and counts only if it meets the very same waits.
- Of one cycle, only the least wait raises `DeadlockError`, and that frees the others.
"""

import gc
import sys
from typing import NoReturn

import anyio
import msgspec

from meshcore._actors.client.streams import StreamCall
from meshcore._actors.handles.runtime import Runtime
from meshcore._actors.model.messages import Awaits, Hop, Probe
from meshcore._actors.model.waits import Edge, Wait, WaitKind, Waits
from meshcore._actors.wire.association import Association
from meshcore._base.errors import DeadlockError
from meshcore._base.loop import native, start_protected
from meshcore._protocol.frames import Bytes

_TICK = 0.1
_LONGEST_PAUSE = 256  # in ticks


class Detector:
    def __init__(self, runtime: Runtime, waits: Waits) -> None:
        remoting = runtime.remoting
        self._runtime = runtime
        self._node = remoting.ref.id
        self._new_id = remoting.platform.new_id
        self._waits = waits
        runtime.dispatcher.on(Probe, self._on_probe)
        start_protected(remoting.group, self._probe_long_waits)

    async def _probe_long_waits(self) -> NoReturn:
        while True:
            if not self._waits.by_task:
                await self._waits.added.wait()
            await anyio.sleep(_TICK)
            for wait in list(self._waits.by_task.values()):
                wait.age += 1
                # One probe nearly always does. The rest cover news that was still on its way.
                if wait.age > 1 and (wait.age.bit_count() == 1 or wait.age % _LONGEST_PAUSE == 0):
                    self._spread(wait, self._new_id(), [])

    def _on_probe(self, association: Association, probe: Probe, body: Bytes) -> None:
        if (wait := self._waits.by_task.get(self._blocker(association, probe))) is None:
            return
        me, path = (self._node, wait.id), probe.path
        if probe.checked or _identity(path[0]) == me:
            if _identity(path[probe.checked % len(path)]) == me and not _has_timeout(wait):
                self._go_round(wait, probe)
        elif probe.id not in wait.seen:
            wait.seen[probe.id] = None
            if len(wait.seen) > 4096:
                del wait.seen[next(iter(wait.seen))]
            self._spread(wait, probe.id, path)

    def _blocker(self, association: Association, probe: Probe) -> object:
        """The task that has to move on before what `probe` is about can happen, if there is one."""
        client, server = self._runtime.client, self._runtime.server
        if probe.awaits is Awaits.RESTART:
            return self._waits.restarts.get((probe.actor, probe.count))
        if probe.awaits is Awaits.READER:
            subcall = client.pending.get(association, {}).get(probe.request)
            if subcall is None or not isinstance(stream := subcall.call, StreamCall):
                return None
            # If the counts differ, an item or its ack is on its way.
            unread = sum(each is subcall for each, _ in stream.items)
            return stream.reader if unread == probe.count else None
        call = server.find(association, probe.request)
        if (recipient := server.recipients.get(probe.actor)) is None or (
            probe.request and not call
        ):
            return None
        return recipient.blocker((association, probe.sender), call, probe.count)

    def _spread(self, wait: Wait, id: int, path: list[Hop]) -> None:
        edges, kind = list(wait.what.edges()), wait.what.wait_kind
        if kind is WaitKind.ANY_OF and len(edges) == 1:
            kind = WaitKind.ALL_OF
        for edge in edges:
            hop = Hop(kind, self._node, wait.id, self._say(wait, edge))
            self._send(wait, edge, id, [*path, hop], 0)

    def _go_round(self, wait: Wait, probe: Probe) -> None:
        path, at = probe.path, probe.checked % len(probe.path)
        edges = {self._say(wait, edge): edge for edge in wait.what.edges()}
        if (edge := edges.get(path[at].sentence)) is None:
            return
        if probe.checked < len(path) or path[at] != min(path, key=msgspec.structs.astuple):
            return self._send(wait, edge, probe.id, path, probe.checked + 1)
        # Only a reader itself can tell that all its ranks are stuck, so two prove nothing.
        if sum(hop.kind == WaitKind.ANY_OF for hop in path) > 1:
            return
        wait.stuck.add(path[at].sentence)
        if path[at].kind != WaitKind.ANY_OF or wait.stuck >= edges.keys():
            wait.what.interrupt(DeadlockError([hop.sentence for hop in path[at:] + path[:at]]))

    def _say(self, wait: Wait, edge: Edge) -> str:
        name = "on_restart" if wait.task in self._waits.restarts.values() else wait.waiter.name
        return f"{name} {edge.sentence}"

    def _send(self, wait: Wait, edge: Edge, id: int, path: list[Hop], checked: int) -> None:
        about = edge.awaits, edge.actor, wait.waiter.id, edge.request, edge.count
        self._runtime.dispatcher.association(edge.node).send(Probe(id, *about, path, checked))


def _identity(hop: Hop) -> tuple[str, int]:
    return hop.node, hop.wait


def _has_timeout(wait: Wait) -> bool:
    """Whether the task is inside an `asyncio.timeout`, of which anyio knows nothing.

    Only the timeout knows of its task, hence the search. It is made for a suspected cycle only.
    """
    if wait.has_timeout is None:
        wait.has_timeout = native().name == "asyncio" and any(
            isinstance(holder, sys.modules["asyncio"].Timeout)
            and holder.when() is not None
            and "[active]" in repr(holder)
            for holder in gc.get_referrers(wait.running_task)
        )
    return wait.has_timeout
