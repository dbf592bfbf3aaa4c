"""Values that go in a message in some other way than by being pickled."""

import os
import weakref
from collections.abc import Sequence
from typing import Any

from meshcore._actors.exchange import Exchange
from meshcore._actors.meshes import arriving_exchange
from meshcore._codec.exceptions import pack_exception, unpack_exception
from meshcore._codec.values import Attached

_MAX_ERROR_SIZE = 200 << 10  # so that it stays in the pickle


class PackedError(Attached):
    """An exception, which arrives as a handler's would: with its traceback, whatever it holds."""

    def __init__(self, exchange: Exchange, body: bytes, classes: Sequence[str]) -> None:
        self._exchange = exchange
        self._body = body
        self._classes = classes

    @classmethod
    def pack(cls, exchange: Exchange, error: BaseException, within: str = "") -> "PackedError":
        where = f"{exchange.current_sender().name} {exchange.post.ref.place}{within}"
        parcel = pack_exception(exchange.codec, error, where, _MAX_ERROR_SIZE)
        return cls(exchange, parcel.body, parcel.classes)

    def unpack(self) -> Exception:
        return unpack_exception(self._exchange.codec, self._body)

    def _reduce_attached(self, classes: list[str], attachments: list[Any]) -> tuple[Any, ...]:
        classes += self._classes
        return _arrive, (self._body, self._classes)


def _arrive(body: bytes, classes: Sequence[str]) -> PackedError:
    exchange = arriving_exchange()
    assert exchange is not None
    return PackedError(exchange, body, classes)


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
