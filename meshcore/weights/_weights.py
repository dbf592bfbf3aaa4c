"""`open_weights`, and the handle that it gives."""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import Any

import anyio
import attrs

from meshcore import ActorDied, ActorMesh, MeshError, Node, UsageError, blocking
from meshcore._base.blocking import Block, Handle, LoopToken, loop_of
from meshcore._base.config import as_whole
from meshcore._base.deadline import LAST_WORD, Deadline
from meshcore._base.errors import InvalidValue
from meshcore._lowlevel import check_node, loop_for, no_bytes, resolve_node
from meshcore.weights._coordinator import CLOSED, WeightsCoordinator
from meshcore.weights._dtypes import floating_name
from meshcore.weights._errors import WeightsError, WeightsTimeout
from meshcore.weights._member import Member, find_member
from meshcore.weights._publishing import publish
from meshcore.weights._pulling import Pulling
from meshcore.weights._snapshots import Packing
from meshcore.weights._values import Values

MAX_PUBLISHERS, MAX_KEEP, MAX_VERSION = 1 << 20, 1000, (1 << 63) - 1
_GONE = f"{CLOSED}, or its process has"


@attrs.frozen
class WeightsStatistics:
    """One process's.

    `bytes_by_path` has what its pulls have received, under "shm", "cuda_ipc", "ucx" and "link".
    `bytes_served` is what it has sent to other pulls, which leaves out what they mapped or got for
    themselves. `bytes_held` is the size of its snapshots.
    """

    bytes_by_path: dict[str, int]
    bytes_served: int
    bytes_held: int


@attrs.frozen
class Weights(Handle["blocking.Weights"]):
    """A handle on the versions that `publishers` ranks make together. It can be pickled."""

    publishers: int
    _coordinator: ActorMesh[Any] = attrs.field(repr=False)

    @property
    def _loop(self) -> LoopToken:
        return loop_of(self._coordinator)

    async def publish(
        self,
        arrays: Mapping[Any, Any],
        *,
        version: int,
        rank: int | None = None,
        dtype: Any = None,
        timeout: float | None = 60,
    ) -> None:
        """Take a snapshot of this rank's part of a version.

        It does not wait for the other ranks. If it is cancelled, the part has been given whole or
        not at all.

        Args:
            arrays: Each is an array, a number, a `DTensor`, a `Region` or a list of those.
            version: Above this actor's last. Giving that again does nothing, if it is unchanged.
            rank: From 0 to `publishers` - 1. It may be left out if there is only one.
            dtype: A floating type, to which the floating arrays are cast.

        Raises:
            UsageError: The ranks' parts leave a gap or disagree. The last to come is told.
            WeightsTimeout: All `keep` + 1 snapshots were still needed. The text says by whom.
        """
        deadline, version = Deadline.after(timeout), as_whole("version", version, 0, MAX_VERSION)
        if rank is None and self.publishers > 1:
            raise InvalidValue(f"publish needs rank=, since there are {self.publishers} publishers")
        if (rank := as_whole("rank", 0 if rank is None else rank, 0)) >= self.publishers:
            raise InvalidValue(
                f"there is no rank {rank} in open_weights(publishers={self.publishers})"
            )
        values = Values(arrays, to_write=False)
        packing = Packing(values.locals, None if dtype is None else floating_name(dtype))
        member, what = self._member(), f"rank {rank} of version {version} was not published"
        with _bounded(deadline, lambda: (what, "", False)):
            await member.wait_until_joined()
            await publish(member, packing, rank, version, _left(deadline))

    async def pull_into(
        self, arrays: Mapping[Any, Any], *, version: int | None = None, timeout: float | None = 60
    ) -> int:
        """Fill `arrays` from one version, by default the newest, and give its number.

        It waits for that version if need be. If this is cancelled, the arrays may be mixed, and
        are not written afterwards.

        Args:
            arrays: Any of the version's keys, with values as for `publish`, in any layout.
            timeout: It covers the wait and the transfer.

        Raises:
            UsageError: A key, shape or dtype does not fit. Nothing has been written.
            WeightsError: The version is no longer kept, or a publisher has died. See `mixed`.
            WeightsTimeout: The text says what it was waiting for.
        """
        deadline = Deadline.after(timeout)
        version = None if version is None else as_whole("version", version, 0, MAX_VERSION)
        values, member = Values(arrays, to_write=True), self._member()
        pulling = Pulling(values, member)

        def describe() -> tuple[str, str, bool]:
            number = version if pulling.version is None else pulling.version
            which = "no version was" if number is None else f"version {number} was not"
            return f"{which} pulled", pulling.awaited, pulling.has_written

        with _bounded(deadline, describe):
            await member.wait_until_joined()
            return await pulling.run(version, _left(deadline))

    async def latest(self) -> int | None:
        """The newest version. There is none before the first, or once a publisher has died."""
        try:
            number: int | None = await self._coordinator.call_one("latest")
        except ActorDied as error:
            raise WeightsError(f"{_GONE} ({error})") from error
        return number

    def statistics(self) -> WeightsStatistics:
        """What this process has received, served and holds, while the block is open."""
        if (member := find_member(self._coordinator)) is None:
            return WeightsStatistics(dict(no_bytes()), 0, 0)
        held = sum(snapshot.nbytes for snapshot in member.snapshots)
        return WeightsStatistics(dict(member.bytes_by_path), member.bytes_served, held)

    def _member(self) -> Member:
        return find_member(self._coordinator) or Member(self._coordinator)


def _left(deadline: Deadline) -> float:
    return max(deadline.at - anyio.current_time(), 0)


@contextlib.contextmanager
def _bounded(deadline: Deadline, describe: Callable[[], tuple[str, str, bool]]) -> Iterator[None]:
    """`describe` gives what has failed, whom it was waiting for, and whether it had written."""
    try:
        with anyio.fail_after(_left(deadline) + LAST_WORD):
            yield
    except (MeshError, TimeoutError) as error:
        what, awaited, mixed = describe()
        if isinstance(error, UsageError) and not mixed:
            raise
        cls, why = WeightsError, str(error)
        if isinstance(error, TimeoutError):
            cls, what = WeightsTimeout, f"{what} within {deadline.timeout:g} s"
            late = awaited or "the coordinator"
            why = why or f"it was waiting for {late}, which may be busy, stopped or far"
        elif isinstance(error, ActorDied):
            why = f"{_GONE} ({error})"
        state = ". The arrays are now a mix of versions; pull again" if mixed else ""
        # No variable is to hold the cause, whose traceback has this frame, and the user's arrays.
        raise cls(f"{what}: {why}{state}", mixed) from (
            error.__cause__ if isinstance(error, WeightsError | TimeoutError) else error
        )


def open_weights(
    publishers: int = 1, keep: int = 2, *, node: "Node | blocking.Node | None" = None
) -> Block[Weights, "blocking.Weights"]:
    """Versions of some weights, for the length of a block.

    Leaving it waits for the pulls that are under way, unless it is by an exception, and then every
    snapshot is freed.

    Args:
        publishers: How many ranks each give a part of a version.
        keep: How many of the newest versions stay.
        node: The default is that of the enclosing block or actor. The coordinator runs there.
    """
    publishers = as_whole("publishers", publishers, 1, MAX_PUBLISHERS)
    keep, place = as_whole("keep", keep, 1, MAX_KEEP), check_node(node)

    @contextlib.asynccontextmanager
    async def opened() -> AsyncIterator[Weights]:
        node = resolve_node(place, "open_weights()")
        coordinator = await node.spawn(WeightsCoordinator, publishers, keep)
        waits = False
        try:
            yield Weights(publishers, coordinator)
            waits = True
        finally:
            try:
                with contextlib.suppress(ActorDied, UsageError):
                    await coordinator.call_one("close", waits)
            finally:
                await coordinator.aclose()
            if member := find_member(coordinator):
                await member.has_ended.wait()

    return Block(opened(), loop_for(place))
