"""What a request waits for before it commits, for the deadlock detector and for `meshcore why`."""

from collections.abc import Iterable, Iterator
from typing import TypeAlias

from meshcore._actors.client.groups import Group
from meshcore._actors.client.routes import Route, SendWindow
from meshcore._actors.model.messages import Awaits
from meshcore._actors.model.waits import Edge
from meshcore._base.waits import Awaited, Waiting
from meshcore._protocol.window import Window

Ahead: TypeAlias = Iterator[tuple[Route, Window]]


def ranks_ahead(windows: Iterable[Window], group: Group | None) -> Ahead:
    """A group's window stands for those of its ranks that are behind."""
    for window in windows:
        if isinstance(window, SendWindow):
            yield window.route, window
        elif group is not None:
            yield from ((route, window) for route in group.laggards())


def edges_for_room(ahead: Ahead, method: str, size: int) -> Iterator[Edge]:
    for route, window in ahead:
        spec = route.spec
        if window.shut and route.held and spec.supervisor:
            sentence = f"waits for the restart of {route.label}, to send it {method}"
            yield Edge(spec.supervisor.home, Awaits.RESTART, spec.id, 0, route.proc, sentence)
        elif route.association is not None and not (window.shut or window.fits(size)):
            sentence = f"waits for room to send {method} to {route.label}"
            yield Edge(route.association.ref, Awaits.HANDLER, spec.id, 0, window.count, sentence)


def describe_wait_for_room(ahead: Ahead, method: str) -> Waiting | None:
    if (first := next(ahead, None)) is None:
        return None
    route, _ = first
    what = "room at" if route.association and not route.held else "the start of"
    on = [Awaited(route.spec.id, route.association.ref.id)] if route.association else []
    return Waiting(f"waits for {what} {route.label}, to send it {method}", on)
