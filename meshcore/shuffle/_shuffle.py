"""A shuffle, as one rank sees it."""

import contextlib
import math
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

import attrs

from meshcore import UsageError, current_actor
from meshcore._lowlevel import (
    Block,
    Deadline,
    InvalidType,
    as_whole,
    check_number,
    is_on_gpu,
)
from meshcore.shuffle._circle import Circle
from meshcore.shuffle._extraction import Partitions
from meshcore.shuffle._member import Member
from meshcore.shuffle._records import encode, encode_table

MAX_PARTITIONS = 1 << 20
_WORTH_THE_GPUS_PATH = 256 << 10


@attrs.frozen
class ShuffleStatistics:
    """One rank's. Sent and received are the bytes of the chunks, its own to itself included.

    `seconds_waiting` is how long it has waited for other ranks: to enter, for room, and to finish.
    """

    bytes_sent: int
    bytes_received: int
    bytes_spilled: int
    seconds_waiting: float


class Shuffle:
    """What `open_shuffle` gives. Any of the actor's tasks may use it, until the block ends."""

    def __init__(self, member: Member) -> None:
        self._member = member
        circle = member.circle
        self._count = circle.seat.partitions
        self._step = int(min(max(circle.seat.memory_limit / 32, 1 << 20), 8 << 20))
        self._mine = Partitions(
            range(circle.rank, self._count, circle.size),
            member.store,
            circle.tray,
            member.wait_until_finished,
            read_size=self._step // 4,
        )

    async def insert(self, partition: int, chunk: Any) -> None:
        """Send a copy of `chunk` to the rank that owns `partition`, waiting for room (G7).

        A chunk is bytes, an array or tensor on the host or a GPU, or Arrow data. If this is
        cancelled, the chunk was not inserted.
        """
        member = self._member
        if type(partition) is not int or not 0 <= partition < self._count:
            partition = as_whole("partition", partition, 0, self._count - 1)
        with member.inserting:
            if (
                type(chunk) is not bytes
                and is_on_gpu(chunk)
                and chunk.nbytes > _WORTH_THE_GPUS_PATH
            ):
                return await member.send_from_gpu(partition, chunk)
            await member.take_a_breath()
            await member.send(partition, await encode(chunk, member.circle.tray))

    async def insert_table(self, table: Any, key: str | Sequence[str]) -> None:
        """Insert the rows of an Arrow table, each in the partition that its key hashes to.

        `key` names one column or several. Rows with equal keys meet, whichever rank inserts them.
        If this is cancelled halfway, the shuffle cannot be finished.
        """
        from meshcore.shuffle._tables import check_table, split

        member, (table, names) = self._member, check_table(table, key)
        with member.inserting:
            await member.take_a_breath()
            has_begun = False
            try:
                for partition, rows in split(table, names, self._count, self._step):
                    await member.send(partition, encode_table(rows))
                    has_begun = True
                    await member.take_a_breath(can_cancel=False)
            except BaseException:
                member.is_torn |= has_begun
                raise

    async def finish(self) -> None:
        """Insert no more, and wait until every rank has all its chunks.

        After this no other rank's fate matters. If it is cancelled, it may be called again.
        """
        await self._member.finish()

    def extract(self) -> AsyncIterator[tuple[int, AsyncIterator[Any]]]:
        """After `finish`, each of this rank's partitions and its chunks, once, empty ones too.

        Chunks come in the order of their senders' ranks, and then as they were inserted.
        """
        return self._mine

    def statistics(self) -> ShuffleStatistics:
        member = self._member
        return ShuffleStatistics(
            member.bytes_sent,
            member.intake.bytes_received,
            member.store.bytes_spilled,
            member.seconds_waiting,
        )


def open_shuffle(
    name: str,
    partitions: int = 64,
    *,
    memory_limit: float = 2**30,
    spill_dir: str | os.PathLike[str] | None = None,
    timeout: float | None = 60,
) -> AbstractAsyncContextManager[Shuffle]:
    """Enter a shuffle with every other rank of the current actor's mesh.

    If another rank dies, raises or leaves before the shuffle is finished, whoever is waiting in
    one of its methods gets `ShuffleBroken`. If nobody is, the block is cancelled and raises that.

    Args:
        name: It tells this from other shuffles that are open at the same time.
        partitions: How many there are. Rank `p % len(mesh)` owns partition `p`.
        memory_limit: How many bytes of chunks this rank holds before it spills the rest.
        spill_dir: A folder for those. The default is the system's temporary one.
        timeout: For all ranks to come, and for every connection between them to be made (G5).

    Raises:
        ShuffleTimeout: Its `missing` has the ranks that did not come.
        ShuffleBroken: It names the rank, and the first cause (G6).
    """
    if not isinstance(name, str):
        raise InvalidType(f"a shuffle's name must be a string, not {name!r:.80}")
    partitions = as_whole("partitions", partitions, 1, MAX_PARTITIONS)
    if not isinstance(memory_limit, float):
        memory_limit = as_whole("memory_limit", memory_limit, 0)
    check_number("memory_limit", memory_limit, 0)
    check_number("timeout", math.inf if timeout is None else timeout, 0)
    if not isinstance(spill_dir, str | os.PathLike | None):
        raise InvalidType(f"spill_dir must be the path of a folder, not {spill_dir!r:.80}")
    folder = None if spill_dir is None else os.path.abspath(os.path.expanduser(spill_dir))
    return _open(name, partitions, memory_limit, folder, timeout)


@contextlib.asynccontextmanager
async def _open(
    name: str, partitions: int, memory_limit: float, folder: str | None, timeout: float | None
) -> AsyncIterator[Shuffle]:
    try:
        current_actor()
    except UsageError:
        raise UsageError(
            "open_shuffle() is entered in an endpoint, by every rank of a mesh"
        ) from None
    block: Block[Member] = Block()
    deadline = Deadline.after(timeout)

    async def serve() -> None:
        await Member(Circle(name, partitions, memory_limit), folder, block).serve(deadline)

    async with block.open(serve) as member:
        try:
            with member.body:
                yield Shuffle(member)
            if member.body.cancelled_caught:
                member.check_usable()
        except BaseException as error:
            member.leave(error)
            errors = _leaves(error)  # each task that was waiting raised it, and once is enough
            if errors[0] is not error and all(map(member.is_own_error, errors)):
                raise errors[0] from errors[0].__cause__
            raise
        member.leave(None)


def _leaves(error: BaseException) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return [leaf for each in error.exceptions for leaf in _leaves(each)]
    return [error]
