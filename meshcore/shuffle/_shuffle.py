"""A shuffle, as one rank sees it."""

import contextlib
import math
import os
from collections.abc import AsyncIterator, Sequence
from typing import TYPE_CHECKING, Any

import anyio
import attrs

from meshcore import UsageError, blocking, current_actor
from meshcore._base.blocking import Block, Handle, LoopToken, loop_of
from meshcore._base.config import as_whole, check_number
from meshcore._base.deadline import Deadline
from meshcore._base.errors import InvalidType, leaves
from meshcore._base.owner_scope import OwnerScope
from meshcore._base.paths import absolute
from meshcore._lowlevel import loop_for
from meshcore._memory.flat import is_on_gpu
from meshcore.shuffle._extraction import Partitions
from meshcore.shuffle._faults import ShuffleBroken
from meshcore.shuffle._member import Member
from meshcore.shuffle._rank_group import RankGroup
from meshcore.shuffle._records import encode
from meshcore.shuffle._snapshots import Snapshot

if TYPE_CHECKING:
    from meshcore.shuffle._tables.keys import Kinds
    from meshcore.shuffle._tables.splitting import Split

MAX_PARTITIONS = 1 << 20
_WORTH_THE_GPUS_PATH = 256 << 10
_LEAST_FOR_DICTIONARIES = 256 << 10


@attrs.frozen
class ShuffleStatistics:
    """One rank's. Sent and received are the bytes of the chunks, its own to itself included.

    `seconds_waiting` is how long it has waited for other ranks: to enter, for room, and to finish.
    """

    bytes_sent: int
    bytes_received: int
    bytes_spilled: int
    seconds_waiting: float


class Shuffle(Handle["blocking.Shuffle"]):
    """What `open_shuffle` gives. Any of the actor's tasks may use it, until the block ends."""

    def __init__(self, member: Member) -> None:
        self._member = member
        self._waits = member.waits
        rank_group = member.rank_group
        self._count = rank_group.address.partitions
        self._kinds: Kinds = {}  # of the keys that it has told the others of
        self._mine = Partitions(
            range(rank_group.rank, self._count, rank_group.size),
            member.store,
            member.receiver,
            rank_group.inbox,
            self._before_reading,
            read_size=member.step // 4,
            loop=loop_of(current_actor().node),
        )

    @property
    def _loop(self) -> LoopToken:
        return loop_of(self._mine)

    async def insert(self, partition: int, chunk: Any) -> None:
        """Send a copy of `chunk` to the rank that owns `partition`, waiting for room (G7).

        A chunk is bytes, an array or tensor on the host or a GPU, or Arrow data. The copy is
        taken before any wait. If this is cancelled, the chunk was not inserted.
        """
        if type(partition) is not int or not 0 <= partition < self._count:
            partition = as_whole("partition", partition, 0, self._count - 1)
        snapshot = await self._begin_insert()
        try:
            outbox = self._member.outboxes[partition % self._member.rank_group.size]
            if (
                type(chunk) is not bytes
                and is_on_gpu(chunk)
                and chunk.nbytes > _WORTH_THE_GPUS_PATH
            ):
                return await outbox.insert_from_gpu(partition, chunk)
            record = await encode(chunk, self._member.rank_group.inbox, snapshot)
            await self._waits.take_a_breath()
            await outbox.insert(partition, record, snapshot)
        finally:
            self._end_insert(snapshot)

    async def insert_table(self, table: Any, key: str | Sequence[str]) -> None:
        """Insert the rows of an Arrow table, each in the partition that its key hashes to.

        `key` names one column or several. Rows with equal keys meet, whichever rank inserts them.
        The table is copied before any wait. If this is cancelled halfway, the shuffle cannot be
        finished.
        """
        from meshcore.shuffle._tables.splitting import Split

        outboxes, split = self._member.outboxes, Split(table, key)
        snapshot = await self._begin_insert()
        has_begun = False
        try:
            self._sort(split, snapshot)
            while records := await split.next_slice(snapshot):
                for partition, record in records:
                    await self._waits.take_a_breath()
                    await outboxes[partition % len(outboxes)].insert(partition, record, snapshot)
                    has_begun = True
        except BaseException:
            if has_begun and not (self._member.rank_group.fault or self._waits.refusal):
                self._waits.refusal = (
                    "an insert_table() was cut short, so the shuffle lacks some rows"
                )
            raise
        finally:
            self._end_insert(snapshot)

    async def finish(self) -> None:
        """Insert no more, and wait until every rank has all its chunks.

        After this no other rank's fate matters. If it is cancelled, it may be called again.
        """
        await anyio.lowlevel.checkpoint()
        await self._member.finish()

    def extract(self) -> AsyncIterator[tuple[int, AsyncIterator[Any]]]:
        """After `finish`, each of this rank's partitions and its chunks, once, empty ones too.

        Chunks come in the order of their senders' ranks, and then as they were inserted. The rows
        of `insert_table` come in one schema, and as an empty table where there are none.
        """
        return self._mine

    def statistics(self) -> ShuffleStatistics:
        member = self._member
        return ShuffleStatistics(
            sum(outbox.bytes_sent for outbox in list(member.outboxes.values())),
            member.receiver.bytes_received,
            member.store.bytes_spilled,
            self._waits.seconds,
        )

    def _sort(self, split: "Split", snapshot: Snapshot) -> None:
        from meshcore.shuffle._tables.keys import find_clash
        from meshcore.shuffle._tables.survey import Survey

        member, rank_group = self._member, self._member.rank_group
        if clash := find_clash(split.kinds, self._kinds):
            raise InvalidType(
                f"the key {clash[0]} cannot be compared with the key {clash[1]}, which rank "
                f"{rank_group.rank} has inserted already; cast one of them"
            )
        # Every rank holds what all send, and that comes to an eighth of the lowest limit.
        share = min(address.memory_limit for address in rank_group.addresses.values()) / (
            8 * rank_group.size
        )
        member.survey = member.survey or Survey(max(share, _LEAST_FOR_DICTIONARIES))
        split.sort(self._count, member.step, member.survey, snapshot)
        if not split.kinds.keys() <= self._kinds.keys():
            self._kinds = split.kinds | self._kinds
            payload = rank_group.inbox.pack(self._kinds, "the kinds of some keys")
            for outbox in member.outboxes.values():
                outbox.send_news(payload)

    async def _begin_insert(self) -> Snapshot:
        await anyio.lowlevel.checkpoint_if_cancelled()
        self._waits.check()
        if self._member.is_finishing:
            raise UsageError("nothing can be inserted after finish()")
        self._waits.inserts += 1
        return Snapshot(self._member.snapshots)

    def _end_insert(self, snapshot: Snapshot) -> None:
        snapshot.close()
        self._waits.inserts -= 1
        self._waits.see_that_it_is_told()
        if self._member.is_finishing:
            self._member.rank_group.changed.notify()

    async def _before_reading(self) -> None:
        await anyio.lowlevel.checkpoint_if_cancelled()
        if not self._member.is_finishing:
            raise UsageError("extract() comes after finish()")
        if len(self._member.rank_group.done) < self._member.rank_group.size:
            await self._member.finish()
        self._waits.check()
        await self._waits.take_a_breath()


def open_shuffle(
    name: str,
    partitions: int = 64,
    *,
    memory_limit: float = 2**30,
    spill_dir: str | os.PathLike[str] | None = None,
    timeout: float | None = 60,
) -> Block[Shuffle, "blocking.Shuffle"]:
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
    folder = None if spill_dir is None else absolute(spill_dir)
    return Block(_open(name, partitions, memory_limit, folder, timeout), loop_for())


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
    block: OwnerScope[Member] = OwnerScope()
    deadline = Deadline.after(timeout)

    async def serve() -> None:
        await Member(RankGroup(name, partitions, memory_limit), folder, block).serve(deadline)

    async with block.open(serve) as member:
        try:
            with member.waits.body as body:
                yield Shuffle(member)
            if body.cancelled_caught and member.rank_group.fault:
                raise member.rank_group.fault.to_error()
        except Exception as error:
            member.leave(error)
            first, *others = leaves(error)  # each task that was waiting raised it; once is enough
            is_ours = isinstance(first, ShuffleBroken) and first is not error
            if is_ours and all(repr(each) == repr(first) for each in others):
                raise first from first.__cause__
            raise
        except BaseException:
            member.leave(None, was_cancelled=True)
            raise
        member.leave(None)
