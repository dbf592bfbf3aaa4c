"""Values that go in a message in some other way than by being pickled."""

import os
import weakref
from collections.abc import Sequence
from typing import Any

from meshcore._actors.exchange import Exchange
from meshcore._actors.meshes import arriving_exchange
from meshcore._codec.exceptions import pack_exception, unpack_exception
from meshcore._codec.values import Attached, BadValue, Parcel, current_unpacking

_MAX_ERROR_SIZE = 200 << 10  # so that it stays in the pickle


class PackedError(Attached):
    """An exception, which arrives as a handler's would: with its traceback, whatever it holds."""

    def __init__(self, exchange: Exchange, parcel: Parcel) -> None:
        self._exchange = exchange
        self._parcel = parcel

    @classmethod
    def pack(cls, exchange: Exchange, error: BaseException, within: str = "") -> "PackedError":
        where = f"{exchange.current_sender().name} {exchange.post.ref.place}{within}"
        return cls(exchange, pack_exception(exchange.codec, error, where, _MAX_ERROR_SIZE))

    def unpack(self) -> Exception:
        return unpack_exception(self._exchange.codec, self._parcel.body)

    def _reduce_attached(self, definitions: list[Any], attachments: list[Any]) -> tuple[Any, ...]:
        definitions += self._parcel.definitions
        return _arrive, (self._parcel.body, [each.id for each in self._parcel.definitions])


def _arrive(body: bytes, ids: Sequence[int]) -> PackedError:
    exchange = arriving_exchange()
    assert exchange is not None
    return PackedError(exchange, Parcel(body, [exchange.codec.definitions.alive[id] for id in ids]))


class Packed(Attached):
    """Arrives as the value that `parcel` was made of. Its staged parts are not copied again."""

    __slots__ = ("_parcel",)

    def __init__(self, parcel: Parcel) -> None:
        self._parcel = parcel

    def _reduce_attached(self, definitions: list[Any], attachments: list[Any]) -> tuple[Any, ...]:
        parcel, first = self._parcel, len(attachments)
        definitions += parcel.definitions
        attachments += parcel.attachments
        return _unpack, (parcel.body, first, *parcel.parts)


def _unpack(body: bytes, first: int, *buffers: Any) -> object:
    unpacking = current_unpacking()
    assert unpacking is not None
    try:
        return unpacking.receiver.codec.unpack(body, 1, unpacking.attachments[first:], buffers)[0]
    except BadValue as bad:
        raise (bad.__cause__ or bad) from None


class ByReference:
    """Arrives as `value` itself. It is for a call within one process, and must outlast that."""

    def __init__(self, value: object) -> None:
        self.value = value
        self._key = os.urandom(12)
        _references[self._key] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _look_up, (self._key,)


_references: weakref.WeakValueDictionary[bytes, ByReference] = weakref.WeakValueDictionary()


def _look_up(key: bytes) -> object:
    return _references[key].value
