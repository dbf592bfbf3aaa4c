"""How the ranks of `join` tell one another their addresses, through a store.

Rank 0's own store is encrypted, but torch's cannot be, and is trusted with nothing: each rank seals
its card with the key. Each link to an address that was read there still has to prove the key (G10).
"""

import contextlib
import errno
import ipaddress
import os
from collections.abc import AsyncIterator
from typing import TypeVar, cast

import anyio
import attrs
import msgspec

from meshcore import AuthenticationError, Config, ConnectTimeout, MeshError, ProtocolError
from meshcore._actors.platform import current_platform
from meshcore._base.address import TcpAddress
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

    async def find_own_address(self, interface: str | None) -> str:
        """The one that it reached the store from; on the store's machine, the one others used."""
        mine, ends = own_addresses(interface), self._ends
        everyone = await self.swap("ends", ends, _Ends, is_last=False)
        if interface is not None:
            return next(iter(mine))
        others = (each.store for each in everyone if each.store in mine)
        public = next((ip for ip in others if not _is_loopback(ip)), ends.own)
        return public if _is_loopback(ends.own) else ends.own

    async def swap(self, name: str, card: T, kind: type[T], *, is_last: bool) -> list[T]:
        """Give every rank's card. The first to know the outcome writes it down for all (G5)."""
        store, job, deadline = self._store, self._job, self._deadline
        cards = None
        with anyio.CancelScope(deadline=deadline.at + LAST_WORD):
            key = f"meshcore/join/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{name}"
            key += f"/{await store.add(f'{key}/uses/{job.rank}', 1)}"
            line = seal_line(msgspec.json.encode([job.rank, job.size, card]), shared_key()) + b"\n"
            await store.append(f"{key}/cards", line)
            agreed = await store.compare_set(f"{key}/size", b"", str(job.size))
            if await store.add(f"{key}/come", 1) < job.size == int(agreed):
                with anyio.CancelScope(deadline=deadline.at):
                    await store.wait([f"{key}/outcome"])
            if not await store.check([f"{key}/outcome"]):
                await store.compare_set(f"{key}/outcome", b"", await store.get(f"{key}/cards"))
            cards, sizes, strangers = _parse(await store.get(f"{key}/outcome"), kind)
            await store.set(f"{key}/read/{job.rank}", b"")
            has_failed = len(cards) != job.size or len(sizes) > 1
            if job.rank == 0 and (is_last or has_failed):  # it may be about to close the store
                with anyio.move_on_after(_READING):
                    await store.wait([f"{key}/read/{rank}" for rank in cards])
        if cards is None:
            raise ConnectTimeout(f"the store at {job.address} did not answer join() in time")
        if strangers:
            raise AuthenticationError(
                f"{strangers} rank(s) of join() hold a different key, or something else has "
                f"written to the store at {job.address}; give all the same MESHCORE_KEY"
            )
        if len(sizes := sizes | {job.size}) > 1:
            raise InvalidValue(f"the ranks of join() disagree on its size: {sorted(sizes)}")
        if missing := [rank for rank in range(job.size) if rank not in cards]:
            raise barrier_timeout("join()", job.size, missing, deadline.timeout)
        return [cards[rank] for rank in range(job.size)]


def _parse(lines: bytes, kind: type[T]) -> tuple[dict[int, T], set[int], int]:
    """The cards, the sizes that their ranks gave, and how many were not sealed with our key."""
    key = shared_key()
    unsealed = [unseal_line(line, key) for line in lines.splitlines()]
    try:
        rows = [msgspec.json.decode(line) for line in unsealed if line]
        cards = {int(rank): msgspec.convert(card, kind) for rank, _, card in rows}
        return cards, {int(size) for _, size, _ in rows}, unsealed.count(None)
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
