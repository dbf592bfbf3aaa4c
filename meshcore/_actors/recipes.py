"""An actor's class and arguments, pickled once and kept for restarts."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import msgspec

from meshcore._actors.endpoints import Actor, Endpoint, endpoints_of, is_context_manager
from meshcore._actors.exchange import Exchange
from meshcore._actors.leases import Lease
from meshcore._actors.messages import name_of_argument
from meshcore._base.config import Bulk
from meshcore._base.errors import SerializationError, TransferError
from meshcore._codec.values import Attached, BadValue, Parcel, current_unpacking
from meshcore._memory.parts import Part


class Outline(msgspec.Struct, frozen=True):
    """What can be known of a recipe without unpickling it."""

    class_name: str
    endpoints: dict[str, Endpoint]
    is_context_manager: bool
    arity: int
    keywords: tuple[str, ...]

    def name_of(self, index: int) -> str:
        if index == 0:
            return f"the class {self.class_name}"
        return f"{name_of_argument(index - 1, self.arity, self.keywords)} of {self.class_name}"


@attrs.frozen(eq=False)
class Recipe(Attached):
    """It can be a value in a message, and stays pickled until `open`."""

    outline: Outline
    parcel: Parcel
    buffers: list[Any] = attrs.Factory(list)  # what its parts became, if it came in a message

    @classmethod
    def write(
        cls,
        exchange: Exchange,
        actor: type,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        *,
        as_owner: bool,
    ) -> "Recipe":
        exchange.check_usable()
        endpoints = endpoints_of(actor)
        outline = Outline(
            actor.__name__, endpoints, is_context_manager(actor), len(args), tuple(kwargs)
        )
        try:
            with exchange.codec.definitions.spawning(as_owner=as_owner):
                return cls(outline, exchange.pack([actor, *args, *kwargs.values()]))
        except BadValue as bad:
            raise SerializationError(f"{outline.name_of(bad.index)} {bad.why}") from bad.__cause__

    async def stage(self, exchange: Exchange, bulk: Bulk) -> None:
        """Take the copy of its arrays that every rank and every restart will be made from."""
        if parts := self.parcel.parts or [Part.of_buffer(buffer) for buffer in self.buffers]:
            self.buffers.clear()
            contexts = exchange.current_sender().contexts_now
            try:
                self.parcel.parts = await exchange.freight.stage(parts, bulk, contexts)
            except TransferError as error:
                raise TransferError(f"{self.outline.class_name} was not made: {error}") from error

    def open(self, exchange: Exchange) -> tuple[type[Actor], list[Any], dict[str, Any]]:
        outline, parcel = self.outline, self.parcel
        count = 1 + outline.arity + len(outline.keywords)
        try:
            actor, *values = exchange.codec.unpack(
                parcel.body, count, parcel.attachments, self.buffers
            )
        except BadValue as bad:
            raise SerializationError(
                f"{outline.name_of(bad.index)} cannot be unpickled: {bad.why}"
            ) from bad.__cause__
        finally:
            self.release_ports()
            self.buffers.clear()
        kwargs = dict(zip(outline.keywords, values[outline.arity :], strict=True))
        return actor, values[: outline.arity], kwargs

    def release_ports(self) -> None:
        """A recipe that is only being kept must not hold a port open."""
        self.parcel.attachments = [Lease(lease.port) for lease in self.parcel.attachments]

    def _reduce_attached(self, definitions: list[Any], attachments: list[Any]) -> tuple[Any, ...]:
        start = len(attachments)
        definitions += self.parcel.definitions
        attachments += self.parcel.attachments
        span = slice(start, len(attachments))
        return _arrive, (
            self.outline,
            self.parcel.body,
            [each.id for each in self.parcel.definitions],
            span,
            list(self.parcel.parts),
        )


def _arrive(
    outline: Outline, body: bytes, ids: Sequence[int], span: slice, buffers: list[Any]
) -> Recipe:
    unpacking = current_unpacking()
    assert unpacking is not None
    definitions = [unpacking.definitions.alive[id] for id in ids]
    return Recipe(outline, Parcel(body, definitions, unpacking.attachments[span]), buffers)
