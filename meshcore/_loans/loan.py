"""`lend`, and the `Loan` that it gives."""

import contextlib
import contextvars
import functools
from collections.abc import AsyncIterator, Iterator
from typing import Any

import anyio

from meshcore import blocking
from meshcore._actors.handles.runtime import (
    Runtime,
    arriving_runtime,
    enclosing_runtime,
    loop_of_runtime,
)
from meshcore._actors.model.context import node_var
from meshcore._actors.model.messages import Ref
from meshcore._actors.model.states import ExitKind, ExitReason
from meshcore._actors.node import Node, check_node, core_of, resolve_node
from meshcore._actors.portals.tokens import loop_for
from meshcore._actors.running.cell import start_system_actor
from meshcore._base.blocking import Block, Handle, LoopToken
from meshcore._base.errors import InvalidType, SerializationError, UsageError
from meshcore._loans import reading, trees, wrappers, writing
from meshcore._loans.borrower import Borrow, Use
from meshcore._loans.lender import ENDED, Lender, lenders
from meshcore._loans.trees import Found, Leaf
from meshcore._memory.copying import failing
from meshcore._memory.gpu import GpuJob
from meshcore._memory.libraries import kind_of


class Loan(Handle["blocking.Loan"]):
    """A handle on arrays that some process has lent. It can be pickled, and holds no data.

    `loan[key]` is the loan of one part of the nest, and iterating gives a dictionary's keys or a
    sequence's parts. Once the lender has left its block, a new use raises `UsageError`. If the
    lender has died, it raises `ActorDied`.
    """

    __slots__ = ("_ref", "_runtime", "_skeleton", "_writable")

    def __init__(self, runtime: Runtime | None, ref: Ref, skeleton: Any, writable: bool) -> None:
        self._runtime = runtime
        self._ref = ref
        self._skeleton = skeleton
        self._writable = writable

    @property
    def shape(self) -> tuple[int, ...]:
        """For the loan of one array."""
        return self._leaf("shape").shape or ()

    @property
    def dtype(self) -> Any:
        """For the loan of one array: a NumPy dtype, or for any other library its name."""
        return self._leaf("dtype").dtype

    def borrow(self) -> Block[Any, Any]:
        """The arrays, in the nest and with the types that were lent.

        Each is the lender's own memory where that can be, and otherwise a copy. For a writable
        loan, what was changed in the copies is written back when the block ends without an
        exception. The arrays stay valid while they are referenced (G11), but after the block the
        lender may change those that are its own memory.
        """
        return Block(self._borrowed(), self._loop)

    async def read_into(self, mine: Any, /) -> None:
        """Copy into `mine`: arrays of the same shapes and dtypes, of any library and device.

        If this is cancelled, `mine` may be partly written, and is not touched afterwards.
        """
        (match := trees.Match(self._skeleton, mine)).check_can_be_read_into()
        borrow = self._borrow(Use.READ_INTO, arrays := match.plain_arrays())
        async with borrow.open():
            for each in match.arrays.values():
                wrappers.note_write(each.value)
            await reading.read_into(borrow, arrays)
        match.copy_settings()

    async def write_from(self, mine: Any, /) -> None:
        """Copy `mine` into a writable loan. If this is cancelled, that may be partly written."""
        if not self._writable:
            raise self._read_only("write_from cannot write to it")
        (match := trees.Match(self._skeleton, mine)).check_settings_agree()
        borrow = self._borrow(Use.WRITE_FROM, arrays := match.plain_arrays())
        async with borrow.open():
            await writing.write_from(borrow, arrays)

    def __getitem__(self, key: Any) -> "Loan":
        return Loan(self._runtime, self._ref, self._tree()[key], self._writable)

    def __iter__(self) -> Iterator[Any]:
        tree = self._tree()
        return iter(tree) if isinstance(tree, dict) else map(self.__getitem__, range(len(tree)))

    def __len__(self) -> int:
        return len(self._tree())

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        count, how = (
            len(trees.leaves_of(self._skeleton)),
            "writable" if self._writable else "read-only",
        )
        return f"<{how} Loan of {count} array{'s' * (count != 1)} {self._ref.home.place}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self._ref, self._skeleton, self._writable)

    def __deepcopy__(self, memo: object) -> "Loan":
        return self

    @property
    def _loop(self) -> LoopToken:
        return loop_of_runtime(self._runtime)

    @contextlib.asynccontextmanager
    async def _borrowed(self) -> AsyncIterator[Any]:
        borrow = self._borrow(Use.WRITE if self._writable else Use.READ, {})
        async with borrow.open():
            values = await reading.read(borrow)
            if self._writable:
                originals = await writing.note_originals(borrow, values)
            else:
                values = {index: _protect(value) for index, value in values.items()}
            given = values | await _wrapped(borrow, values)
            yield (tree := trees.fill(self._skeleton, given))
            if self._writable:  # which may have had an array replaced
                (match := trees.Match(self._skeleton, tree)).check_settings_agree()
                kept = {at: values[at] for at in given if match.arrays[at].value is given[at]}
                await writing.write_back(borrow, originals, match.plain_arrays() | kept)
            elif any(map(_was_written, values.values())):
                raise self._read_only("a borrowed tensor was changed in place")

    def _borrow(self, use: Use, mine: dict[int, Any]) -> Borrow:
        self._runtime = self._runtime or enclosing_runtime("an unpickled loan")
        return Borrow(self._runtime, self._ref, trees.leaves_of(self._skeleton), use, mine)

    def _leaf(self, what: str) -> Leaf:
        if not isinstance(self._skeleton, Leaf) or self._skeleton.shape is None:
            raise InvalidType(f"only the loan of one array has a {what}; pick one with loan[key]")
        return self._skeleton

    def _tree(self) -> Any:
        if not isinstance(self._skeleton, dict | list | tuple):
            raise InvalidType("this loan has no parts; to lend part of an array, lend a slice")
        return self._skeleton

    def _read_only(self, what: str) -> UsageError:
        return UsageError(f"the loan is read-only, and {what}; lend with writable=True")


def borrow_of(loan: Loan, use: Use) -> Borrow:
    return loan._borrow(use, {})


def _arrive(ref: Ref, skeleton: Any, writable: bool) -> Loan:
    if runtime := arriving_runtime():
        runtime.arrivals.homes.add(ref.home.id)
    return Loan(runtime, ref, skeleton, writable)


async def _wrapped(borrow: Borrow, values: dict[int, Any]) -> dict[int, Any]:
    indices = [index for index, leaf in borrow.leaves.items() if leaf.is_wrapped]
    try:
        wraps = await borrow.ask("wraps", indices) if indices else []
    except SerializationError as error:
        raise SerializationError(
            "the class or an attribute of a lent tensor cannot be sent, so it cannot be borrowed; "
            f"read_into needs neither ({error})"
        ) from error
    with failing("a lent array could not be given its type"):
        return {index: wrap(values[index]) for index, wrap in zip(indices, wraps, strict=True)}


def _protect(value: Any) -> Any:
    if (kind := kind_of(value)) is None:
        return value
    array, dress = kind.undress(value)
    return dress(kind.protect(array)) if dress else kind.protect(array)


def _was_written(value: Any) -> bool:
    kind = kind_of(value)
    return kind is not None and kind.was_written(value)


def lend(
    arrays: Any, /, *, writable: bool = False, node: "Node | blocking.Node | None" = None
) -> Block[Loan, "blocking.Loan"]:
    """Let other processes use an array, or a nest of them, for the length of a block.

    Leaving refuses new borrows, and waits for open ones or for their processes' deaths. If it is
    cancelled it does not wait, and the memory stays valid until the borrowers are done (G11).

    Args:
        arrays: NumPy, torch, CuPy or JAX arrays, bytes or Arrow data, in dictionaries, lists and
            tuples. On the same host, GPU arrays and those from `shared_empty` are not copied.
            A `DTensor` stands for this rank's shard.
        writable: Whether borrowers may change them.
        node: The default is that of the enclosing block or actor.
    """
    node = check_node(node)
    if not isinstance(writable, bool):
        raise InvalidType(f"writable must be True or False, not {writable!r}")
    skeleton, found = trees.outline(arrays)
    for each in found if writable else ():
        each.check_writable("the loan is to be writable")
    return Block(_lend(skeleton, found, writable, node), loop_for(node))


@contextlib.asynccontextmanager
async def _lend(
    skeleton: Any, found: list[Found], writable: bool, node: Node | None
) -> AsyncIterator[Loan]:
    core = core_of(resolve_node(node, "lend()"))
    runtime, remoting = core.runtime, core.remoting
    contexts = runtime.client.current_sender().contexts_now
    lender = Lender(runtime, found)
    del found
    await lender.prepare(GpuJob(core.bulk_transport.resources.copier, contexts))
    await anyio.lowlevel.checkpoint()
    runtime.guard.check_usable()
    ref, context = (
        Ref(remoting.ref, remoting.platform.new_id()),
        contextvars.copy_context(),
    )
    lenders[ref] = lender
    context.run(node_var.set, core)
    cell = context.run(start_system_actor, runtime, ref.id, "the loan", lender)
    waits = True
    try:
        yield Loan(runtime, ref, skeleton, writable)
    except BaseException as error:
        waits = isinstance(error, Exception)
        raise
    finally:
        lender.close(functools.partial(cell.stop, ExitReason(ExitKind.CLOSED, ENDED), drain=False))
        try:
            if waits:
                await lender.wait_until_unused()
        finally:
            await lender.end()
