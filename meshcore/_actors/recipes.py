"""An actor's class and arguments, pickled once and kept for restarts."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import msgspec

from meshcore._actors.endpoints import Actor, Endpoint, endpoints_of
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
        cls, exchange: Exchange, actor: type, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> "Recipe":
        exchange.check_usable()
        endpoints = endpoints_of(actor)
        outline = Outline(
            actor.__name__, endpoints, hasattr(actor, "__aenter__"), len(args), tuple(kwargs)
        )
        exchange.codec.classes.forget_definition(actor)  # new processes get it as it is now
        try:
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

    def _reduce_attached(self, classes: list[str], attachments: list[Any]) -> tuple[Any, ...]:
        start = len(attachments)
        classes += self.parcel.classes
        attachments += self.parcel.attachments
        span = slice(start, len(attachments))
        return _arrive, (
            self.outline,
            self.parcel.body,
            self.parcel.classes,
            span,
            list(self.parcel.parts),
        )


def _arrive(
    outline: Outline, body: bytes, classes: Sequence[str], span: slice, buffers: list[Any]
) -> Recipe:
    unpacking = current_unpacking()
    assert unpacking is not None
    return Recipe(outline, Parcel(body, classes, unpacking.attachments[span]), buffers)
