"""One pull: getting each piece by the shortest way that there is.

    a publisher's snapshot that is mapped here    copied straight from it
    a run of one that UCX can get                 got into a small buffer, and copied from there
    anything else                                 sent as a result, a few batches at a time

A relay that fails, or is silent for too long, is given up for the publishers (G8).
"""

import contextlib
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import anyio
import msgspec

from meshcore import MeshError
from meshcore._base.errors import leaves
from meshcore._base.waits import Waiting
from meshcore._lowlevel import (
    CUDA_IPC,
    SHM,
    UCX,
    Buffers,
    MeshInfo,
    fetch,
    note_write,
    open_buffers,
)
from meshcore._memory.gpu import region_of
from meshcore._memory.regions import Region as Memory
from meshcore.weights import _relay
from meshcore.weights._copying import Copy, Copying, can_view
from meshcore.weights._errors import WeightsError
from meshcore.weights._layouts import Layout
from meshcore.weights._member import Member
from meshcore.weights._messages import Lease, Source
from meshcore.weights._plans import Piece, Planner
from meshcore.weights._relay import Relay
from meshcore.weights._values import Local, Values

# Batches. More from one source would wait for room on its link, and leave that in any order, which
# puts each relay of a chain a whole window behind the last.
_IN_FLIGHT, _FROM_ONE = 8, 4
_MAPPED_PIECE = 16 << 20  # so that a relay's readers do not wait for the whole of a large array


class Pulling:
    _planner: Planner  # these two once it has a lease
    _sources: list[Source]

    def __init__(self, values: Values, member: Member) -> None:
        self.version: int | None = None
        self.has_written = False
        self._values = values
        self._member = member
        self._locals = _to_fill(values.locals)
        self._copying = Copying(member.node.copier, member.node.contexts)
        self._relay = Relay(
            Layout.of([it.shard for it in self._locals]), self._locals, self._copying
        )
        self._buffers: dict[int, Buffers] = {}  # by source, as are the next two
        self._given_up: set[int] = set()
        self._requests: dict[anyio.CancelScope, int] = {}  # that are under way
        self._silent: list[str] = []
        self._batches: deque[list[Piece]] = deque()
        self._asked = Counter[int]()
        self._windows = defaultdict[int, anyio.Semaphore](lambda: anyio.Semaphore(_FROM_ONE))

    @property
    def awaited(self) -> str:
        """Whom it was last waiting for."""
        return ", ".join(map(str, self._awaited()))

    def _awaited(self) -> list[Source]:
        return [self._sources[at] for at in +self._asked if at not in self._given_up]

    def _describe_wait(self) -> Waiting | None:
        if not (sources := self._awaited()):
            return None
        on = [MeshInfo(it.address.member).awaited_at(it.address.node) for it in sources]
        return Waiting(f"waits for version {self.version} of the weights from {self.awaited}", on)

    async def run(self, number: int | None, seconds: float) -> int:
        """It gives the version. A bare `TimeoutError` means that its lease ran out."""
        member, known = self._member, self._member.layouts
        node, coordinator = member.node.ref.id, member.coordinator
        with member.relaying(self._relay) as id:
            asked = node, id, number, self._relay.layout, set(known), seconds
            async with coordinator.stream_one("lease", *asked) as leases:
                lease: Lease = await anext(leases)
                known = known | {layout.digest: layout for layout in lease.layouts}
                member.layouts = {source.digest: known[source.digest] for source in lease.sources}
                self.version, self._sources = lease.version, lease.sources
                self._planner = Planner(self._locals, lease.sources, member.layouts)
                self._planner.check(self._values.locals, lease.version)
                await self._transfer(lease.is_relay)
                if not await coordinator.call_one("confirm", node, id, self._silent):
                    raise TimeoutError
        self._values.store_numbers()
        return lease.version

    async def _transfer(self, is_relay: bool) -> None:
        planner = self._planner
        pieces = list(planner.plan())
        async with contextlib.AsyncExitStack() as stack:
            used = dict.fromkeys(piece.source for piece in pieces)
            await _all_of((self._borrow, stack, source) for source in used)
            on_host, on_gpus, to_fetch = await self._sort_by_path(pieces)
            if is_relay:
                self._relay.begin((it.local, it.box) for it in (*on_host, *on_gpus, *to_fetch))
            self._batches += planner.batch(to_fetch)
            fetchers = [(self._fetch_batches,)] * min(_IN_FLIGHT, len(self._batches))
            await _all_of([*fetchers, (self._copy_mapped, on_host, on_gpus)])

    async def _borrow(self, stack: contextlib.AsyncExitStack, index: int) -> None:
        if (loan := self._sources[index].loan) is not None:
            with self._asking(index):
                self._buffers[index] = await stack.enter_async_context(open_buffers(loan))

    async def _sort_by_path(
        self, pieces: list[Piece]
    ) -> tuple[dict[Piece, Memory], dict[Piece, Memory], list[Piece]]:
        """Those that are mapped in host memory, those mapped on a GPU, and the rest."""
        planner = self._planner
        on_host, on_gpus, rest = dict[Piece, Memory](), dict[Piece, Memory](), []
        mapped: dict[Hashable, Memory | None] = {}
        for piece in pieces:
            local, shard = self._locals[piece.local], planner.shard_of(piece)
            device = region_of(local.kind, local.array).device if can_view(local, shard) else None
            if (key := (piece.source, shard.buffer, device)) not in mapped:
                buffers = self._buffers.get(piece.source)
                with self._asking(piece.source):
                    mapped[key] = await buffers.map(shard.buffer, device) if buffers else None
            if (buffer := mapped[key]) is None:
                rest.append(piece)
            elif (memory := buffer.part(shard.start, shard.nbytes)).device is None:
                on_host |= dict.fromkeys(planner.split([piece], _MAPPED_PIECE), memory)
            else:
                on_gpus[piece] = memory
        return on_host, on_gpus, planner.split(rest)

    async def _copy_mapped(
        self, on_host: dict[Piece, Memory], on_gpus: dict[Piece, Memory]
    ) -> None:
        await self._load(on_gpus.items(), CUDA_IPC, is_whole_shard=True)
        for source in {piece.source for piece in on_gpus}:
            with self._asking(source):
                self._buffers[source].check_lender_lives()
        self._relay.land((piece.local, piece.box) for piece in on_gpus)
        for piece, memory in on_host.items():
            await self._load([(piece, memory)], SHM, is_whole_shard=True)
            self._relay.land([(piece.local, piece.box)])

    async def _fetch_batches(self) -> None:
        planner = self._planner
        while self._batches:
            batch = self._batches.popleft()
            if self._sources[batch[0].source].rank is not None:
                await self._from_publisher(batch)
            elif lacking := await self._from_relay(batch):
                again = [new for piece in lacking for new in planner.from_publishers(piece)]
                for other in planner.batch(planner.split(again)):
                    await self._from_publisher(other)
            self._relay.land((piece.local, piece.box) for piece in batch)

    async def _from_publisher(self, batch: list[Piece]) -> None:
        buffers, rest = self._buffers.get(batch[0].source), []
        for piece in batch:
            shard = self._planner.shard_of(piece)
            span, memory = piece.box.span(shard.box), None
            if buffers and len(span) == piece.box.size:
                start = shard.start + span.start * shard.itemsize
                with self._asking(piece.source):
                    memory = await buffers.get(shard.buffer, start, len(span) * shard.itemsize)
            if memory is None:
                rest.append(piece)
            else:
                await self._load([(piece, memory)], UCX)
        if rest:
            async with self._windows[rest[0].source]:
                items, path = await self._ask("read_snapshot", rest)
            await self._load(zip(rest, map(Memory.of, items), strict=True), path)

    async def _from_relay(self, batch: list[Piece]) -> list[Piece]:
        """It gives those that the relay did not."""
        async with self._windows[batch[0].source]:
            items, path = await self._ask_relay(batch)
        got = {
            it: Memory.of(each) for it, each in zip(batch, items, strict=False) if each is not None
        }
        await self._load(got.items(), path)
        return [piece for piece in batch if piece not in got]

    async def _ask_relay(self, batch: list[Piece]) -> tuple[list[Any], str]:
        """It gives no items if the relay has been given up."""
        index = batch[0].source
        with anyio.move_on_after(_relay.PATIENCE) as scope, contextlib.suppress(MeshError):
            self._requests[scope] = index
            try:
                while index not in self._given_up:
                    items, path = await self._ask("read_relay", batch)
                    for other in [it for it, to in self._requests.items() if to == index]:
                        other.deadline = anyio.current_time() + _relay.PATIENCE
                    if items is not None:
                        return items, path
            finally:
                del self._requests[scope]
        if scope.cancelled_caught:
            self._silent.append(self._sources[index].address.node)
        self._given_up.add(index)
        return [], SHM

    async def _ask(self, method: str, batch: list[Piece]) -> tuple[Any, str]:
        source, wanted = self._sources[batch[0].source], [(it.shard, it.box) for it in batch]
        with self._asking(batch[0].source):
            return await fetch(source.address.member, method, source.id, wanted)

    @contextlib.contextmanager
    def _asking(self, source: int) -> Iterator[None]:
        """If the wait is cut short it stays on record, for the error."""
        self._asked[source] += 1
        try:
            yield
        except MeshError as error:
            raise WeightsError(f"{self._sources[source]} did not give its part: {error}") from error
        self._asked[source] -= 1

    async def _load(
        self, arrivals: Iterable[tuple[Piece, Memory]], path: str, *, is_whole_shard: bool = False
    ) -> None:
        """Each memory has that piece's items, or else all of its source's shard."""
        copies = []
        for piece, memory in arrivals:
            shard = self._planner.shard_of(piece)
            shard = shard if is_whole_shard else msgspec.structs.replace(shard, box=piece.box)
            copies.append(Copy(self._locals[piece.local], piece.box, shard, memory))
        if copies and not self.has_written:
            self.has_written = True
            for local in self._values.locals:
                local.kind.note_write(local.array)
                note_write(local.origin)
        await self._copying.load(copies)
        self._member.bytes_by_path[path] += sum(it.box.size * it.shard.itemsize for it in copies)


def _to_fill(locals: list[Local]) -> list[Local]:
    """In the order of their keys. Of tied arrays the last wins, as in `load_state_dict`."""
    distinct = {local.identity: local for local in locals if local.shard.nbytes}
    return sorted(distinct.values(), key=lambda local: (local.shard.key, local.shard.box.start))


async def _all_of(calls: Iterable[tuple[Any, ...]]) -> None:
    """Run them side by side, and raise the first error as it is (G6)."""
    try:
        async with anyio.create_task_group() as group:
            for call in calls:
                group.start_soon(*call)
    except ExceptionGroup as errors:
        found = leaves(errors)[:1]
    else:
        return
    raise found.pop()  # so that this frame, which is in its traceback, does not hold it
