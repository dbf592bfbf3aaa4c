"""An actor's class and arguments, pickled once and kept for restarts.

- Every rank and every restart is made from the same snapshot, taken at the spawn.
- It stays pickled until it reaches the actor's own process, so the supervisor needs no import that
  the actor needs.
- While it is only being kept, it holds no port open.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import msgspec

from meshcore._actors.endpoints import Actor, Endpoint, endpoints_of, is_context_manager
from meshcore._actors.handles.sealing import Envelope
from meshcore._actors.model.messages import name_of_argument
from meshcore._actors.wire.payloads import Payloads
from meshcore._actors.wire.port_refs import PortRef
from meshcore._base.config import Bulk
from meshcore._codec.values import Attached, Payload
from meshcore._memory.parts import Part
from meshcore._memory.streams import Contexts


class Outline(msgspec.Struct, frozen=True):
    """What can be known of a child spec without unpickling it."""

    class_name: str
    endpoints: dict[str, Endpoint]
    is_context_manager: bool
    arity: int
    keywords: tuple[str, ...]

    def name_of(self, index: int | None) -> str:
        if index is None:
            return f"the message to make {self.class_name}"
        if index == 0:
            return f"the class {self.class_name}"
        return f"{name_of_argument(index - 1, self.arity, self.keywords)} of {self.class_name}"


@attrs.frozen(eq=False)
class ChildSpec(Attached):
    """It can be a value in a message, and stays pickled until `open`."""

    outline: Outline
    payload: Payload
    buffers: list[Any] = attrs.Factory(list)  # what its parts became, if it came in a message

    @classmethod
    def write(
        cls,
        payloads: Payloads,
        actor: type,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        *,
        as_owner: bool,
    ) -> "ChildSpec":
        endpoints = endpoints_of(actor)
        outline = Outline(
            actor.__name__, endpoints, is_context_manager(actor), len(args), tuple(kwargs)
        )
        with payloads.codec.definitions.spawning(as_owner=as_owner):
            return cls(outline, payloads.pack([actor, *args, *kwargs.values()], outline.name_of))

    async def stage(self, payloads: Payloads, contexts: Contexts, bulk: Bulk) -> None:
        """Take the copy of its arrays that every rank and every restart will be made from."""
        payload = self.payload
        payload.parts = payload.parts or [Part.of_buffer(buffer) for buffer in self.buffers]
        self.buffers.clear()
        if payload.parts:
            await payloads.stage([payload], contexts, self.outline.name_of, bulk)

    def open(self, payloads: Payloads) -> tuple[type[Actor], list[Any], dict[str, Any]]:
        outline, payload = self.outline, self.payload
        count = 1 + outline.arity + len(outline.keywords)
        try:
            actor, *values = payloads.unpack(
                payload.body, payload.attachments, self.buffers, count, outline.name_of
            )
        finally:
            self.release_ports()
            self.buffers.clear()
        kwargs = dict(zip(outline.keywords, values[outline.arity :], strict=True))
        return actor, values[: outline.arity], kwargs

    def release_ports(self) -> None:
        self.payload.attachments = [PortRef(port_ref.port) for port_ref in self.payload.attachments]

    def _reduce_attached(self, definitions: list[Any], attachments: list[Any]) -> tuple[Any, ...]:
        return _arrive, (self.outline, Envelope(self.payload))


def _arrive(outline: Outline, envelope: Envelope) -> ChildSpec:
    return ChildSpec(outline, envelope.payload, list(envelope.buffers))
