"""The store's client."""

import contextlib
import functools
import itertools
from collections import deque
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Any, TypeAlias

import anyio

from meshcore import BarrierTimeout, Config, UsageError, blocking
from meshcore._base.address import TcpAddress, parse_tcp_address
from meshcore._base.blocking import Block, Handle, LoopToken
from meshcore._base.config import as_whole, check_number, config_or
from meshcore._base.deadline import LAST_WORD, Deadline
from meshcore._base.errors import InvalidType, InvalidValue, barrier_timeout
from meshcore._base.loop import logger
from meshcore._lowlevel import RunningLoop, loop_for
from meshcore.store._connection import StoreError
from meshcore.store._pool import ConnectionPool, Parse, Pending
from meshcore.store._wire import (
    MAX_COUNT,
    MAX_KEY,
    MAX_REQUEST,
    MAX_VALUE,
    Op,
    Parser,
    Reader,
    request,
)

Value: TypeAlias = bytes | bytearray | memoryview | str

_PREFIX = b"/"  # which torch puts before a user's keys, and so keeps its own out of their way
_MAX_REPLY = 1 << 40  # `append` can take a value past what one request may hold
_LINGER = 1.0
_MAX_WORLD = 1 << 20


class Store(Handle["blocking.Store"]):
    """A client, which any number of tasks may share. A task that waits holds up no other.

    Keys are strings. Values are bytes, or strings, which are stored as UTF-8. A change has been
    made when its method returns; if that is cancelled, it may have been. Any method raises
    `StoreError` once the server is lost.
    """

    def __init__(self, pool: ConnectionPool, loop: LoopToken) -> None:
        self._pool = pool
        self._token = loop
        self._pops: dict[bytes, deque[Pending]] = {}  # whose callers were cancelled

    async def set(self, key: str, value: Value) -> None:
        await self._tell(Op.SET, _key(key), _value(value))

    async def get(self, key: str) -> bytes:
        """Waits until the key exists."""
        return (await self.multi_get([key]))[0]

    async def add(self, key: str, amount: int) -> int:
        """Add to an integer, which starts at 0 and is stored as decimal text. Gives the sum."""
        amount = as_whole("amount", amount, -(1 << 63), (1 << 63) - 1)
        return int(await self._ask(_integer, Op.ADD, _key(key), amount))

    async def compare_set(self, key: str, expected: Value, desired: Value) -> bytes:
        """Set the key if it holds `expected`, or if it is missing and that is empty.

        Gives its value afterwards. As in torch, a key that is still missing gives `expected`.
        """
        fields = _key(key), _value(expected), _value(desired)
        return bytes(await self._ask(_string, Op.COMPARE_SET, *fields))

    async def append(self, key: str, value: Value) -> None:
        await self._tell(Op.APPEND, _key(key), _value(value))

    async def delete_key(self, key: str) -> bool:
        """Says whether it existed."""
        return bool(await self._ask(_integer, Op.DELETE_KEY, _key(key)))

    async def check(self, keys: Iterable[str]) -> bool:
        """Whether all of them exist."""
        return await self._exist(_keys(keys))

    async def wait(self, keys: Iterable[str]) -> None:
        """Wait until all of them exist."""
        await self._wait(_keys(keys))

    async def multi_get(self, keys: Iterable[str]) -> list[bytes]:
        """Waits until all of them exist."""
        encoded = _keys(keys)
        parse = functools.partial(_strings, count=len(encoded))
        while encoded:
            await self._wait(encoded)
            values: list[bytes] = await self._ask(parse, Op.MULTI_GET, encoded)
            if all(values) or await self._exist(encoded):  # one that was deleted reads as empty
                return values
        await anyio.lowlevel.checkpoint()
        return []

    async def multi_set(self, values: Mapping[str, Value]) -> None:
        if not isinstance(values, Mapping):
            raise InvalidType(f"multi_set takes a mapping, not a {type(values).__name__}")
        await self._tell(
            Op.MULTI_SET, list(zip(_keys(values), map(_value, values.values()), strict=True))
        )

    async def num_keys(self) -> int:
        """It counts the keys that torch and `barrier` keep for themselves, too."""
        return int(await self._ask(_integer, Op.NUM_KEYS))

    async def list_keys(self) -> list[str]:
        await self._require(Op.LIST_KEYS, "list_keys")
        keys = [key for key in await self._ask(_strings, Op.LIST_KEYS) if key.startswith(_PREFIX)]
        return sorted(key[1:].decode(errors="surrogateescape") for key in keys)

    async def queue_push(self, key: str, value: Value) -> None:
        await self._require(Op.QUEUE_LEN, "queues")
        await self._tell(Op.QUEUE_PUSH, _key(key), _value(value))

    async def queue_pop(self, key: str) -> bytes:
        """The oldest value, once there is one.

        Cancelling this loses none. A value that was on its way goes to this client's next pop, or
        to the back of the queue when the block ends.
        """
        encoded, misses = _key(key), 0
        await self._require(Op.QUEUE_LEN, "queues")
        while True:
            if self._pops.get(encoded):
                pop = self._pops[encoded].popleft()
            else:
                await self._wait([encoded])
                pop = await self._pool.start(request(Op.QUEUE_POP, encoded), _popped)
            try:
                if (value := await self._pool.finish("queue_pop", pop)) is not None:
                    return bytes(value)
            except anyio.get_cancelled_exc_class():
                self._pops.setdefault(encoded, deque()).appendleft(pop)
                raise
            can_tell = (misses := misses + 1) % 100 == 0 and await self._pool.knows(Op.LIST_KEYS)
            if can_tell and key in await self.list_keys():
                raise InvalidValue(f"{key!r} has been set as a key, so it cannot be a queue")

    async def queue_len(self, key: str) -> int:
        await self._require(Op.QUEUE_LEN, "queues")
        return int(await self._ask(_integer, Op.QUEUE_LEN, _key(key)))

    async def barrier(
        self, name: str, rank: int, world_size: int, timeout: float | None = 60
    ) -> None:
        """Wait until each of `world_size` ranks has called this as often as this one has.

        At the deadline it raises `BarrierTimeout`, which names the missing ranks (G5). The arrival
        still counts then, as it may if this is cancelled, so calling again is not a retry.
        """
        world_size = as_whole("world_size", world_size, 1, _MAX_WORLD)
        rank = as_whole("rank", rank, 0, world_size - 1)
        if len(key := _key(name)) > MAX_KEY - 100:
            raise InvalidValue(f"a barrier's name is past the limit of {MAX_KEY - 101} bytes")
        deadline, roll, what = Deadline.after(timeout), None, f"barrier {name!r}"
        with anyio.CancelScope(deadline=deadline.at):
            is_built_in = await self._pool.knows(Op.BARRIER)
            count = b"meshcore/rounds/%d%b" % (rank, key)
            round = await self._rounds_so_far(count, key, world_size) + 1
            what += f", at use {round}," * (round > 1)
            roll = b"meshcore/arrived/%d%b" % (round, key)
            counter = key if round == 1 else b"meshcore/count/%d%b" % (round, key)
            arrival = [  # in one write, so that a cancellation leaves all of it or none
                request(Op.SET, count, b"%d" % round),
                request(Op.APPEND, roll, b"%d " % rank),
                request(Op.BARRIER, counter, world_size)
                if is_built_in
                else _by_keys(roll, rank, world_size),
            ]
            return await self._pool.wait("a barrier", b"".join(arrival), writes=True)
        with anyio.CancelScope(deadline=anyio.current_time() + LAST_WORD):
            if roll is not None:
                arrived = set(map(int, (await self._ask(_string, Op.GET, roll)).split()))
                if missing := [each for each in range(world_size) if each not in arrived]:
                    raise barrier_timeout(what, world_size, missing, deadline.timeout)
                return  # the last one came just in time
        await anyio.lowlevel.checkpoint_if_cancelled()
        raise BarrierTimeout(
            f"the store did not answer about barrier {name!r} within {deadline.timeout:g} s, "
            "so its outcome is unknown"
        )

    async def _rounds_so_far(self, count: bytes, key: bytes, world_size: int) -> int:
        def parse(reader: Reader) -> Parser[tuple[bytes, int]]:
            return (yield from _string(reader)), (yield from _integer(reader))

        size = b"%d" % world_size
        agree = request(Op.COMPARE_SET, b"meshcore/size" + key, b"", size)
        agreed, round = await self._pool.ask("a barrier", agree + request(Op.ADD, count, 0), parse)
        if agreed != size:
            raise InvalidValue(
                f"barrier {key[1:].decode()!r} has world_size {int(agreed)}, not {world_size}"
            )
        return int(round)

    async def _require(self, op: Op, what: str) -> None:
        if not await self._pool.knows(op):
            raise UsageError(f"this store's server is of a torch from before {what}")

    async def _exist(self, keys: list[bytes]) -> bool:
        return not await self._ask(_byte, Op.CHECK, keys)

    async def _wait(self, keys: list[bytes]) -> None:
        if not await self._exist(keys):  # which needs no connection of its own
            await self._pool.wait("a wait", request(Op.WAIT, keys))

    async def _ask(self, parse: Parse, op: Op, *fields: object) -> Any:
        return await self._pool.ask(_NAMES[op], request(op, *fields), parse)

    async def _tell(self, op: Op, *fields: object) -> None:
        """These have no reply, so another request's says that they are done."""
        if len(data := request(op, *fields)) > MAX_REQUEST:
            raise InvalidValue(f"{len(data)} bytes at once is past the limit of {MAX_REQUEST}")
        await self._pool.ask(_NAMES[op], data + _NUM_KEYS, _integer)

    async def _push_back(self) -> None:
        with anyio.move_on_after(_LINGER, shield=True), contextlib.suppress(StoreError):
            for key, pops in list(self._pops.items()):
                while pops:
                    if (value := await self._pool.finish("queue_pop", pops[0])) is not None:
                        await self._tell(Op.QUEUE_PUSH, key, value)
                    pops.popleft()
        if any(self._pops.values()):
            logger.warning("a cancelled queue_pop may have lost a value: the store did not answer")

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a store's client cannot leave its process; send the address")


_NUM_KEYS = request(Op.NUM_KEYS)
# The only way in which a server can refuse a request is to close the connection.
_NAMES = (
    {op: op.name.lower() for op in Op}
    | {
        op: f"{op.name.lower()} (which a full store refuses)"
        for op in (Op.SET, Op.COMPARE_SET, Op.APPEND, Op.MULTI_SET, Op.QUEUE_PUSH)
    }
    | {Op.ADD: "add (which is refused if the value is no integer, or the store is full)"}
)


def _by_keys(roll: bytes, rank: int, world_size: int) -> bytes:
    """A barrier for a server that has none: each rank sets a key, and waits for them all."""
    keys = [b"%d/%b" % (each, roll) for each in range(world_size)]
    return request(Op.SET, keys[rank], b"") + request(Op.WAIT, keys)


def _byte(reader: Reader) -> Parser[int]:
    return reader.number("B")


def _integer(reader: Reader) -> Parser[int]:
    return reader.number("q")


def _string(reader: Reader) -> Parser[bytes]:
    return reader.string(_MAX_REPLY, "a reply")


def _strings(reader: Reader, count: int | None = None) -> Parser[list[bytes]]:
    strings = []
    for _ in range((yield from _integer(reader)) if count is None else count):
        strings.append((yield from _string(reader)))  # noqa: PERF401 - it cannot yield in there
    return strings


def _popped(reader: Reader) -> Parser[bytes | None]:
    return (yield from _string(reader)) if (yield from _integer(reader)) else None


def _encode(text: str, what: str) -> bytes:
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError as error:
        raise InvalidValue(f"{what} is not valid text: {error}") from None


def _key(key: object) -> bytes:
    if not isinstance(key, str):
        raise InvalidType(f"a key is a string, not {key!r:.100}")
    if len(encoded := _PREFIX + _encode(key, "a key")) > MAX_KEY:
        raise InvalidValue(f"a key of {len(encoded) - 1} bytes is past the limit of {MAX_KEY - 1}")
    return encoded


def _keys(keys: Iterable[str]) -> list[bytes]:
    if isinstance(keys, str | bytes) or not isinstance(keys, Iterable):
        raise InvalidType(f"expected a list of keys, not {keys!r:.100}")
    encoded = [_key(key) for key in itertools.islice(keys, MAX_COUNT + 1)]
    if len(encoded) > MAX_COUNT or sum(map(len, encoded)) + 8 * MAX_COUNT > MAX_REQUEST:
        raise InvalidValue(f"a request may have {MAX_COUNT} keys, and {MAX_REQUEST} bytes")
    return encoded


def _value(value: object) -> bytes:
    if not isinstance(value, Value):
        raise InvalidType(f"a value is bytes or a string, not {type(value).__name__}")
    encoded = _encode(value, "a value") if isinstance(value, str) else bytes(value)
    if len(encoded) > MAX_VALUE:
        raise InvalidValue(f"a value of {len(encoded)} bytes is past the limit of {MAX_VALUE}")
    return encoded


def open_store(
    address: str, timeout: float | None = 60, *, worker: bool = False, config: Config | None = None
) -> Block[Store, "blocking.Store"]:
    """Connect to a store: meshcore's or torch's. It needs no node.

    The server may start later. `timeout` covers every attempt, and ends in `ConnectTimeout` (G5).
    With `worker=True` this client is counted by a torch master that waits for its `world_size`.
    `config` has `encrypt` and `tls`, as the server does. torch's needs `Config(encrypt=False)`.
    """
    check_number("timeout", 0 if timeout is None else timeout, 0)
    opened = _open_store(parse_tcp_address(address), timeout, worker, config_or(config, Config()))
    return Block(opened, loop_for())


@contextlib.asynccontextmanager
async def _open_store(
    address: TcpAddress, timeout: float | None, worker: bool, config: Config
) -> AsyncIterator[Store]:
    with (
        contextlib.closing(RunningLoop()) as loop,
        contextlib.closing(ConnectionPool(address, timeout, config)) as pool,
    ):
        await pool.open(Deadline.after(timeout))
        if worker:
            await pool.ask("add", request(Op.ADD, b"init/", 1), _integer)
        store = Store(pool, loop)
        try:
            yield store
        finally:
            await store._push_back()
