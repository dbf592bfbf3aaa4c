"""Values that are pickled one by one, travel together, and are unpickled one by one.

So each is sent as it was when it was sealed, and one that cannot be opened fails alone.
- A sealed value is the value itself if that is a number or a short string, or else its pickle's
  bytes, or else an `Envelope` if more than those has to travel.
"""

from collections.abc import Sequence
from typing import Any

from meshcore._actors.handles.runtime import Runtime
from meshcore._actors.wire.payloads import Name
from meshcore._base.config import Bulk
from meshcore._codec.extraction import LARGE
from meshcore._codec.values import Attached, Payload, current_unpacking

_AS_THEY_ARE = frozenset({type(None), bool, int, float})
_SHORT = 1024


class Envelope(Attached):
    """A payload that can be a value in a message, and arrives still pickled."""

    __slots__ = ("buffers", "payload")

    def __init__(self, payload: Payload, buffers: Sequence[Any] = ()) -> None:
        self.payload = payload
        self.buffers = buffers  # what its parts became, if it came in a message

    def _reduce_attached(self, definitions: list[Any], attachments: list[Any]) -> tuple[Any, ...]:
        payload, start = self.payload, len(attachments)
        definitions += payload.definitions
        attachments += payload.attachments
        ids, span = [each.id for each in payload.definitions], slice(start, len(attachments))
        return _arrive, (payload.body, ids, span, payload.size, *payload.parts)


def _arrive(body: bytes, ids: Sequence[int], span: slice, size: int, *buffers: Any) -> Envelope:
    unpacking = current_unpacking()
    assert unpacking is not None
    definitions = [unpacking.definitions.alive[id] for id in ids]
    payload = Payload(body, definitions, unpacking.attachments[span])
    payload.size = size
    return Envelope(payload, buffers)


class Sealer:
    """Any one thread at a time may use it, but only the loop may `stage`."""

    def __init__(self, runtime: Runtime, bulk: Bulk = "auto") -> None:
        self.platform = runtime.remoting.platform
        self.call_soon = runtime.guard.call_soon
        self._client = runtime.client
        self._payloads = runtime.payloads
        self._codec = runtime.payloads.codec.clone(LARGE)
        self._bulk = bulk

    def seal(self, value: object, what: Name) -> object:
        """If the result `needs_staging`, that must be done before `value` can change."""
        if type(value) in _AS_THEY_ARE or (type(value) is str and len(value) < _SHORT):
            return value
        payload = self._payloads.pack((value,), what, self._codec)
        is_plain = not (payload.parts or payload.definitions or payload.attachments)
        return payload.body if is_plain else Envelope(payload)

    async def stage(self, sealed: Any, what: Name) -> None:
        contexts = self._client.current_sender().contexts_now
        await self._payloads.stage([sealed.payload], contexts, what, self._bulk)

    def open(self, sealed: object, what: Name) -> Any:
        if type(sealed) is bytes:
            return self._payloads.open(sealed, 1, what, self._codec)[0]
        if type(sealed) is not Envelope:
            return sealed
        body, held = sealed.payload.body, sealed.payload.attachments
        return self._payloads.unpack(body, held, sealed.buffers, 1, what, self._codec)[0]

    def as_bytes(self, sealed: object) -> bytes | None:
        """The same as a sealed value of that type, if the one that sent its class could open it."""
        if type(sealed) is bytes:
            return sealed
        if type(sealed) is not Envelope:
            return self._codec.pack((sealed,)).body
        return None if sealed.payload.parts or sealed.payload.attachments else sealed.payload.body

    @staticmethod
    def needs_staging(sealed: object) -> bool:
        return type(sealed) is Envelope and bool(sealed.payload.parts)

    @staticmethod
    def size_of(sealed: Any) -> int:
        if type(sealed) in _AS_THEY_ARE:
            return 8
        return sealed.payload.size if type(sealed) is Envelope else len(sealed)
