"""What a store holds, and what each request does to it. There is no I/O here.

A client has at most one wait, and may go on sending while it waits. A request that cannot be
honoured raises `ProtocolError`, and changes nothing.
"""

import re
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from meshcore import ProtocolError
from meshcore.store._wire import CANCELLED, DONE, MAX_KEY, Op, Reader, encode

ENTRY_COST = 100  # about what Python spends on a key or a queued value, beyond its bytes
_INTEGER = re.compile(rb"\s*([+-]?)0*(\d{1,19})(?!\d)")  # what C++'s stoll takes


class Client(Protocol):
    def write(self, pieces: Sequence[bytes]) -> None: ...


class Table:
    def __init__(self, max_bytes: int) -> None:
        self.size = 0
        self._max_bytes = max_bytes
        self._values: dict[bytes, bytes] = {}
        self._queues: dict[bytes, deque[bytes]] = {}  # none is empty
        self._waiting: dict[bytes, dict[Client, None]] = {}
        self._awaited: dict[Client, set[bytes]] = {}
        self._handlers: dict[Op, Callable[..., Sequence[bytes] | None]] = {
            op: getattr(self, f"_{op.name.lower()}") for op in Op
        }

    def handle(self, client: Client, op: Op, fields: Sequence[Any]) -> None:
        if reply := self._handlers[op](client, *fields):
            client.write(reply)

    def charge(self, size: int) -> None:
        if size > 0 and self.size + size > self._max_bytes:
            raise ProtocolError(f"the store is full, at {self._max_bytes} bytes")
        self.size += size

    def forget(self, client: Client) -> None:
        """End its wait, saying nothing."""
        for key in self._awaited.pop(client, ()):
            self.size -= len(key) + ENTRY_COST
            del self._waiting[key][client]
            if not self._waiting[key]:
                del self._waiting[key]

    def _validate(self, client: Client, magic: int) -> None:
        pass

    def _ping(self, client: Client, nonce: int) -> list[bytes]:
        return encode("I", nonce)

    def _set(self, client: Client, key: bytes, value: bytes) -> None:
        self._store(key, value)
        self._wake(key)

    def _multi_set(self, client: Client, pairs: list[tuple[bytes, bytes]]) -> None:
        values = dict(pairs)
        self.charge(sum(self._growth(key, value) for key, value in values.items()))
        self._values.update(values)
        for key in values:
            self._wake(key)

    def _compare_set(self, client: Client, key: bytes, expected: bytes, new: bytes) -> list[bytes]:
        if self._values.get(key, b"") == expected:
            self._set(client, key, new)
        return encode("v", self._values.get(key, expected))

    def _append(self, client: Client, key: bytes, value: bytes) -> None:
        self._set(client, key, self._values.get(key, b"") + value)

    def _add(self, client: Client, key: bytes, amount: int) -> list[bytes]:
        total = self._increase(key, amount)
        self._wake(key)
        return encode("q", total)

    def _delete_key(self, client: Client, key: bytes) -> list[bytes]:
        value = self._values.pop(key, None)
        if value is not None:
            self.size -= self._growth(key, value)
        return encode("q", value is not None)

    def _get(self, client: Client, key: bytes) -> list[bytes]:
        return encode("v", self._values.get(key, b""))

    def _multi_get(self, client: Client, keys: list[bytes]) -> list[bytes]:
        return [piece for key in keys for piece in self._get(client, key)]

    def _check(self, client: Client, keys: list[bytes]) -> list[bytes]:
        return encode("B", bool(self._missing(keys)))

    def _num_keys(self, client: Client) -> list[bytes]:
        return encode("q", len(self._values))

    def _list_keys(self, client: Client) -> list[bytes]:
        return encode("K", self._values)

    def _queue_push(self, client: Client, key: bytes, value: bytes) -> None:
        self.charge(len(key) + len(value) + ENTRY_COST)
        self._queues.setdefault(key, deque()).append(value)
        self._wake(key)  # all of them, since the first may never pop

    def _queue_pop(self, client: Client, key: bytes) -> list[bytes]:
        if (queue := self._queues.get(key)) is None:
            return encode("q", 0)
        length, value = len(queue), queue.popleft()
        self.size -= len(key) + len(value) + ENTRY_COST
        if not queue:
            del self._queues[key]
        return encode("qv", length, value)

    def _queue_len(self, client: Client, key: bytes) -> list[bytes]:
        return encode("q", len(self._queues.get(key, ())))

    def _wait(self, client: Client, keys: list[bytes]) -> list[bytes] | None:
        return self._await(client, self._missing(keys))

    def _barrier(self, client: Client, key: bytes, world_size: int) -> list[bytes] | None:
        if self._increase(key, 1) < world_size:
            return self._await(client, {key})
        self._wake(key)
        return encode("B", DONE)

    def _cancel_wait(self, client: Client) -> list[bytes]:
        self.forget(client)
        return encode("B", CANCELLED)

    def _missing(self, keys: list[bytes]) -> set[bytes]:
        return {key for key in keys if key not in self._values and key not in self._queues}

    def _growth(self, key: bytes, value: bytes) -> int:
        old = self._values.get(key)
        return len(value) + (len(key) + ENTRY_COST if old is None else -len(old))

    def _store(self, key: bytes, value: bytes) -> None:
        self.charge(self._growth(key, value))
        self._values[key] = value

    def _increase(self, key: bytes, amount: int) -> int:
        match = _INTEGER.match(self._values.get(key, b"0")[:100])
        if match is None or not -(1 << 63) <= (number := int(match[1] + match[2])) < 1 << 63:
            raise ProtocolError(f"it added to {key!r:.100}, whose value is not a 64-bit integer")
        total = (number + amount + (1 << 63)) % (1 << 64) - (1 << 63)
        self._store(key, b"%d" % total)
        return total

    def _await(self, client: Client, keys: set[bytes]) -> list[bytes] | None:
        self.forget(client)
        if not keys:
            return encode("B", DONE)
        self.charge(sum(len(key) + ENTRY_COST for key in keys))
        self._awaited[client] = keys
        for key in keys:
            self._waiting.setdefault(key, {})[client] = None
        return None

    def _wake(self, key: bytes) -> None:
        for client in self._waiting.pop(key, ()):
            self.size -= len(key) + ENTRY_COST
            self._awaited[client].remove(key)
            if not self._awaited[client]:
                del self._awaited[client]
                client.write(encode("B", DONE))


class Session:
    """One client's stream of requests."""

    def __init__(self, table: Table, client: Client) -> None:
        self.reader = Reader()
        self._table = table
        self._client = client
        self._parser = self.reader.request(is_first=True)
        self._charged = 0

    def step(self) -> bool:
        """Handle the next request, if it is all there."""
        self._charge(0)
        try:
            next(self._parser)
        except StopIteration as done:
            self._parser = self.reader.request(is_first=False)
            self._table.handle(self._client, *done.value)
            return True
        # A little is free, so that a full store can still be read and emptied.
        self._charge(max(self.reader.taken + len(self.reader.buffer) - 2 * MAX_KEY, 0))
        return False

    def close(self) -> None:
        self._charge(0)
        self._table.forget(self._client)

    def _charge(self, size: int) -> None:
        if size != self._charged:
            self._table.charge(size - self._charged)
            self._charged = size
