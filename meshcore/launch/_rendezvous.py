"""How the ranks of `join` tell one another their addresses, through a store.

Rank 0's own store is encrypted, but torch's cannot be, and is trusted with nothing: each rank seals
its card with the key. Each link to an address that was read there still has to prove the key (G10).

torchrun's store outlives the ranks, and after a restart its nodes have no count in common. So they
meet in numbered *rounds*:

- A rank puts its card in the current round, and in the next if that one ends without it.
- Rank 0 ends the round that it finds, since its cards may be those of the dead, and opens another.
- Only rank 0 says that a round is complete. Any rank may say that it has failed, at its deadline.
- The first to write an outcome has decided it for all (G5).
"""

import contextlib
import errno
import ipaddress
from collections import Counter
from collections.abc import AsyncIterator
from typing import TypeVar, cast

import anyio
import attrs
import msgspec

from meshcore import AuthenticationError, Config, ConnectTimeout, MeshError, ProtocolError
from meshcore._actors.platform import current_platform
from meshcore._base.address import NodeRef, TcpAddress
from meshcore._base.deadline import LAST_WORD, Deadline
from meshcore._base.errors import InvalidValue, barrier_timeout
from meshcore._transport.connections import SocketConnection
from meshcore._transport.dial import Dialler
from meshcore._transport.interfaces import own_addresses
from meshcore._transport.keys import shared_key
from meshcore.abc import Connection
from meshcore.launch._job import Job
from meshcore.launch._sealing import seal_line, unseal_line
from meshcore.store import Store, StoreError, open_store
from meshcore.store._pool import ping
from meshcore.store._server import open_server

T = TypeVar("T")

_READING = 10.0  # a rank that has not read the outcome by then has most likely died
_COMPLETE, _FAILED, _GIVEN_UP = b"complete", b"failed", b"given up"  # an outcome's first line


class _Ends(msgspec.Struct, frozen=True):
    """Of a rank's connection to the store."""

    own: str
    store: str


class Rendezvous:
    def __init__(self, job: Job, store: Store, ends: _Ends, deadline: Deadline) -> None:
        self._job = job
        self._store = store
        self._ends = ends
        self._deadline = deadline
        self._prefix = f"meshcore/join/{job.id}"
        self._round = 0

    async def find_own_address(self, interface: str | None) -> str:
        """The one that it reached the store from; on the store's machine, the one others used."""
        mine, ends = own_addresses(interface), self._ends
        everyone = await self._swap("ends", ends, _Ends, is_first=True)
        if interface is not None:
            return next(iter(mine))
        others = (each.store for each in everyone if each.store in mine)
        public = next((ip for ip in others if not _is_loopback(ip)), ends.own)
        return public if _is_loopback(ends.own) else ends.own

    async def swap_nodes(self, mine: NodeRef) -> list[NodeRef]:
        return await self._swap("nodes", mine, NodeRef, is_first=False)

    async def _swap(self, name: str, card: T, kind: type[T], *, is_first: bool) -> list[T]:
        """Give every rank's card."""
        job, store, verdict = self._job, self._store, None
        line = seal_line(msgspec.json.encode([job.rank, job.size, card]), shared_key())
        with anyio.CancelScope(deadline=self._deadline.at + LAST_WORD):
            if is_first:
                await self._find_round(name)
            outcome = await self._take_part(name, line)
            while is_first and job.rank != 0 and line not in outcome:
                await self._next_round()
                outcome = await self._take_part(name, line)
            verdict, rows = outcome[0], _parse(outcome[1:], kind)
            error = self._find_fault(verdict, rows, strangers=len(outcome) - 1 - len(rows))
            await store.set(f"{self._key(name)}/read/{job.rank}", b"")
            if job.rank == 0 and (error or not is_first):  # it may be about to close the store
                with anyio.move_on_after(_READING):
                    await store.wait(f"{self._key(name)}/read/{row[0]}" for row in rows)
        if verdict is None:
            raise ConnectTimeout(f"the store at {job.address} did not answer join() in time")
        if error:
            raise error
        return [card for *_, card in sorted(rows, key=lambda row: row[0])]

    def _key(self, name: str) -> str:
        return f"{self._prefix}/{self._round}/{name}"

    async def _find_round(self, name: str) -> None:
        self._round = await self._store.add(f"{self._prefix}/round", 0)
        if self._job.rank == 0:
            await self._decide(name, _GIVEN_UP)
            await self._next_round()

    async def _next_round(self) -> None:
        numbers = str(self._round), str(self._round + 1)
        self._round = int(await self._store.compare_set(f"{self._prefix}/round", *numbers))

    async def _take_part(self, name: str, line: bytes) -> list[bytes]:
        """It gives the outcome's lines."""
        store, job, key = self._store, self._job, self._key(name)
        await store.append(f"{key}/cards", b"\n" + line)
        agreed = await store.compare_set(f"{key}/size", b"", str(job.size))
        if await store.add(f"{key}/come", 1) >= job.size or job.size != int(agreed):
            await store.set(f"{key}/ready", b"")
        with anyio.CancelScope(deadline=self._deadline.at):
            await store.wait([f"{key}/outcome" if job.rank else f"{key}/ready"])
        if not await store.check([f"{key}/outcome"]):
            verdict = _FAILED if job.rank else _COMPLETE
            await self._decide(name, verdict + await store.get(f"{key}/cards"))
        return (await store.get(f"{key}/outcome")).splitlines()

    async def _decide(self, name: str, outcome: bytes) -> None:
        """On the server of an older torch, `compare_set` wakes nobody."""
        key = self._key(name)
        outcome = await self._store.compare_set(f"{key}/outcome", b"", outcome)
        await self._store.multi_set({f"{key}/outcome": outcome, f"{key}/ready": b""})

    def _find_fault(
        self, verdict: bytes, rows: list[tuple[int, int, T]], strangers: int
    ) -> MeshError | None:
        job, ranks = self._job, Counter(rank for rank, *_ in rows)
        if strangers:
            return AuthenticationError(
                f"{strangers} rank(s) of join() hold a different key, or something else has "
                f"written to the store at {job.address}; give all the same MESHCORE_KEY"
            )
        if len(sizes := {job.size, *(size for _, size, _ in rows)}) > 1:
            return InvalidValue(f"the ranks of join() disagree on its size: {sorted(sizes)}")
        twice = [rank for rank in ranks if ranks[rank] > 1 and verdict == _COMPLETE]
        if twice or verdict == _GIVEN_UP:
            return InvalidValue(
                f"two processes have come to join() at {job.address} as rank "
                f"{min(twice, default=0)}; give each job a MASTER_PORT or an address= of its own"
            )
        missing = [rank for rank in range(job.size) if rank not in ranks]
        if missing or verdict != _COMPLETE:
            return barrier_timeout("join()", job.size, missing or [0], self._deadline.timeout)
        return None


def _parse(lines: list[bytes], kind: type[T]) -> list[tuple[int, int, T]]:
    """The rank, the size and the card in each that was sealed with our key."""
    key = shared_key()
    try:
        rows = [msgspec.json.decode(row) for line in lines if (row := unseal_line(line, key))]
        return [(int(rank), int(size), msgspec.convert(card, kind)) for rank, size, card in rows]
    except (msgspec.MsgspecError, TypeError, ValueError) as error:
        raise ProtocolError(f"something else has written to join()'s keys: {error}") from None


def _is_loopback(ip: str) -> bool:
    return ipaddress.ip_address(ip).is_loopback


@contextlib.asynccontextmanager
async def open_rendezvous(
    job: Job, deadline: Deadline, config: Config
) -> AsyncIterator[Rendezvous]:
    async def look(connection: Connection) -> tuple[_Ends, bool]:
        """And whether the store is in clear."""
        sock = cast(SocketConnection, connection).socket
        ends = _Ends(sock.getsockname()[0], sock.getpeername()[0])
        return ends, job.has_store or await ping(connection) is None

    platform = current_platform(in_clear := attrs.evolve(config, encrypt=False, tls=None))
    async with contextlib.AsyncExitStack() as stack:
        if job.rank == 0 and not job.has_store:
            await _serve_unless_served(job.address, config, stack)
        dialler = Dialler(platform.network, platform.random, job.address, look)
        connection, (ends, is_clear) = await dialler.dial(
            deadline, "Has rank 0 of join() started there?"
        )
        connection.close()
        address, left = TcpAddress(ends.store, job.address.port), deadline.at - anyio.current_time()
        try:
            store = await stack.enter_async_context(
                open_store(
                    str(address), max(left, LAST_WORD), config=in_clear if is_clear else config
                )
            )
            yield Rendezvous(job, store, ends, deadline)
        except StoreError as error:
            host = "torchrun" if job.has_store else "rank 0"
            raise MeshError(f"{host} has died or given up during join(): {error}") from error


async def _serve_unless_served(
    address: TcpAddress, config: Config, stack: contextlib.AsyncExitStack
) -> None:
    """A name may mean loopback here and something else elsewhere, so it gets every interface."""
    if address.ip is None and address.host != "localhost":
        has_ipv6 = any(":" in ip for ip in own_addresses())
        address = TcpAddress("::" if has_ipv6 else "0.0.0.0", address.port)
    try:
        # Each rank first tries it in clear, so only a wrong key is news.
        await stack.enter_async_context(open_server(address, config, (AuthenticationError,)))
    except MeshError as error:  # torch.distributed's own store will do as well
        if getattr(error.__cause__, "errno", None) != errno.EADDRINUSE:
            raise
