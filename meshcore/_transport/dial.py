"""The one dialler, for everything that connects (G5)."""

import errno
from collections.abc import Awaitable, Callable
from random import Random
from typing import Generic, TypeVar

import anyio
from anyio.abc import TaskGroup

from meshcore._base.address import Address, TcpAddress
from meshcore._base.deadline import Deadline
from meshcore._base.errors import ConnectTimeout
from meshcore._base.loop import logger, start_protected
from meshcore.abc import Connection, Network

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.5
_RESOLVE_EVERY = 5.0
_CONNECT_PATIENCE = 3.5  # past this the kernel retries too rarely to notice a network that heals
_OUT_OF_RESOURCES = {errno.EMFILE, errno.ENFILE, errno.ENOMEM}


class Dialler(Generic[T]):
    """Connects to `address` and runs `greet` on the connection, until that succeeds once.

    Every address of the name is tried side by side, each with its own jittered back-off, so one
    that swallows packets hides none that answers. An `OSError`, from the connect or from
    `greet`, means try again, unless `is_final` says otherwise. Any other error ends it at once.
    """

    def __init__(
        self,
        network: Network,
        random: Random,
        address: Address,
        greet: Callable[[Connection], Awaitable[T]],
        is_final: Callable[[OSError], bool] = lambda error: False,
    ) -> None:
        self._network = network
        self._random = random
        self._address = address
        self._greet = greet
        self._is_final = is_final
        self._attempts = 0
        self._last = "no answer"
        self._won: tuple[Connection, T] | None = None
        self._error: Exception | None = None
        self.is_starved = False  # the last attempt failed for want of something on our side
        self.greeting = 0  # connections that were accepted, and are waiting for an answer

    @property
    def history(self) -> str:
        last = "connected, but the peer said nothing" if self.greeting else self._last
        return f"{self._attempts} attempt{'' if self._attempts == 1 else 's'}, last: {last}"

    @property
    def has_connected(self) -> bool:
        return bool(self.greeting) or self._won is not None

    async def dial(self, deadline: Deadline, hint: str = "") -> tuple[Connection, T]:
        """The connection and what `greet` gave. When cancelled it leaves nothing open."""
        try:
            async with anyio.create_task_group() as group:
                start_protected(group, self._try_every_address, group)
                await anyio.sleep_until(deadline.at)
                history = self.history
                group.cancel_scope.cancel()
        except BaseException:
            if self._won is not None:
                self._won[0].close()
            raise
        if self._won is not None:
            return self._won
        if self._error is not None:
            raise self._error
        await anyio.lowlevel.checkpoint_if_cancelled()
        raise ConnectTimeout(
            f"no connection to {self._address} within {deadline.timeout:g} s ({history}). {hint}"
        )

    async def _try_every_address(self, group: TaskGroup) -> None:
        if not isinstance(self._address, TcpAddress) or self._address.ip:
            return await self._keep_trying(self._address, group)
        tried: set[TcpAddress] = set()
        while True:  # a name may come into being, or move, while we wait
            try:
                found = await self._network.resolve(self._address)
            except OSError as error:
                found = []
                if not tried:
                    self._note(error)
            for address in found:
                if address not in tried:
                    tried.add(address)
                    start_protected(group, self._keep_trying, address, group)
            await self._pause(_RESOLVE_EVERY if tried else _LONGEST_PAUSE)

    async def _keep_trying(self, address: Address, group: TaskGroup) -> None:
        pause = _FIRST_PAUSE
        while True:
            try:
                await self._attempt(address)
                break
            except OSError as error:
                self._last = _phrase(error)
                if error.errno in _OUT_OF_RESOURCES and not self.is_starved:
                    logger.warning("cannot connect to %s yet: %s (see ulimit)", address, self._last)
                self.is_starved = error.errno in _OUT_OF_RESOURCES
                if self._is_final(error):
                    self._error = error
                    break
            except Exception as error:
                self._error = error
                break
            await self._pause(pause)
            pause = min(pause * 2, _LONGEST_PAUSE)
        group.cancel_scope.cancel()

    async def _attempt(self, address: Address) -> None:
        self._attempts += 1
        with anyio.move_on_after(_CONNECT_PATIENCE) as scope:
            connection = await self._network.connect(address)
        if scope.cancelled_caught:
            raise TimeoutError(errno.ETIMEDOUT, "no answer")
        self.greeting += 1
        try:
            greeted = await self._greet(connection)
            self._won = self._won or (connection, greeted)
        finally:
            self.greeting -= 1
            if self._won is None or self._won[0] is not connection:
                connection.close()

    async def _pause(self, longest: float) -> None:
        await anyio.sleep(self._random.uniform(longest / 2, longest))

    def _note(self, error: OSError) -> None:
        self._attempts += 1
        self._last = _phrase(error)


def _phrase(error: OSError) -> str:
    return (error.strerror or str(error)).lower()
