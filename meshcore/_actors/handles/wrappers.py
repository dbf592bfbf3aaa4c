"""Values that go in a message in some other way than by being pickled.

- A wrapper that carries a payload adds that one's definitions and ports to the message's own, so
  that they are sent ahead and counted as any others are.
"""

import os
import weakref
from collections.abc import Sequence
from typing import Any

from meshcore._actors.handles.runtime import Runtime, arriving_runtime
from meshcore._actors.wire.payloads import Payloads
from meshcore._codec.values import (
    Attached,
    BadValue,
    Codec,
    Payload,
    arriving_definitions,
    current_unpacking,
)

_MAX_ERROR_SIZE = 200 << 10  # so that it stays in the pickle


class PackedError(Attached):
    """An exception, which arrives as a handler's would: with its traceback, whatever it holds."""

    def __init__(self, payloads: Payloads, payload: Payload) -> None:
        self._payloads = payloads
        self._payload = payload

    @classmethod
    def pack(cls, runtime: Runtime, error: BaseException, within: str = "") -> "PackedError":
        where = f"{runtime.client.current_sender().name} {runtime.remoting.ref.place}{within}"
        payloads = runtime.payloads
        return cls(payloads, payloads.pack_error(error, where, _MAX_ERROR_SIZE))

    def unpack(self) -> Exception:
        return self._payloads.open_error(self._payload.body)

    def _reduce_attached(self, definitions: list[Any], attachments: list[Any]) -> tuple[Any, ...]:
        definitions += self._payload.definitions
        return _arrive, (self._payload.body, [each.id for each in self._payload.definitions])


def _arrive(body: bytes, ids: Sequence[int]) -> PackedError:
    runtime = arriving_runtime()
    assert runtime is not None
    definitions = [arriving_definitions().alive[id] for id in ids]
    return PackedError(runtime.payloads, Payload(body, definitions))


class Packed(Attached):
    """Arrives as the value that `payload` was made of. Its staged parts are not copied again."""

    __slots__ = ("_payload",)

    def __init__(self, payload: Payload) -> None:
        self._payload = payload

    def _reduce_attached(self, definitions: list[Any], attachments: list[Any]) -> tuple[Any, ...]:
        payload, first = self._payload, len(attachments)
        definitions += payload.definitions
        attachments += payload.attachments
        return _unpack, (payload.body, first, *payload.parts)


def _unpack(body: bytes, first: int, *buffers: Any) -> object:
    unpacking = current_unpacking()
    assert unpacking is not None
    codec: Codec = unpacking.receiver.payloads.codec
    try:
        return codec.unpack(body, 1, unpacking.attachments[first:], buffers)[0]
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
