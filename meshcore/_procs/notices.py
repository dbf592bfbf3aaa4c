"""Giving a block's notices to its `on_notice=`.

- Each call has a task of its own, and leaving the block normally waits for them.
- A scheduler signals the owner too. So while a block with `on_notice=` is open, a signal that would
  have killed the owner is a notice for all of that block's hosts. A SIGTERM still ends it, later.
"""

import contextlib
import contextvars
import signal
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar

import anyio
from anyio.abc import TaskGroup

from meshcore._agent import signals
from meshcore._agent.workers import time_to_stop
from meshcore._base.blocking import Block
from meshcore._base.config import Config
from meshcore._base.errors import Failure, SupervisionError, lone
from meshcore._base.loop import Notifier, call_either, logger, start_protected
from meshcore._base.owner_scope import OwnerScope
from meshcore._procs.agents import Agents
from meshcore._procs.placement import Notice
from meshcore._procs.plans import OnNotice
from meshcore._transport.platform import Platform

T = TypeVar("T")
B = TypeVar("B")

_listeners: list[Callable[[int], object]] = []


class Notices:
    def __init__(
        self,
        agents: Agents,
        on_notice: OnNotice,
        config: Config,
        block: OwnerScope[Any],
        group: TaskGroup,
    ) -> None:
        self.ranks_on: Callable[[int], tuple[int, ...]] = lambda host: ()
        self.afterwards: Callable[[int], Awaitable[None]] | None = None  # is given the host
        self.is_logged = True  # if there is no `on_notice`
        self._agents = agents
        self._on_notice = on_notice
        self._config = config
        self._block = block
        self._group = group
        self._context = contextvars.copy_context()
        self._scopes: dict[anyio.CancelScope, None] = {}  # of the calls that are running
        self._changed = Notifier()

    @contextlib.contextmanager
    def given(self, platform: Platform) -> Iterator[None]:
        """Those that came while the block was starting are given first."""

        def listener(number: int) -> None:
            came = (now := platform.threads.now)()
            platform.threads.call_soon(lambda: self._on_own_signal(number, now() - came))

        agents = self._agents
        agents.on_notice = self._give
        for host, agent in enumerate(agents.hosts):
            for number in agent.notices:
                self._give(host, number)
        if self._on_notice is not None and platform.is_real:
            _listeners.append(listener)
        try:
            yield
        finally:
            agents.on_notice = lambda host, number: None
            if listener in _listeners:
                _listeners.remove(listener)
            for scope in self._scopes:
                scope.cancel()

    async def wait_until_handled(self) -> None:
        while self._scopes:
            await self._changed.wait()

    def _on_own_signal(self, number: int, age: float) -> None:
        if not self._block.exited.is_set() and not self._group.cancel_scope.cancel_called:
            self._agents.pass_on_notice(number, age)
            if number == signal.SIGTERM:
                start_protected(self._group, self._end_after_notice)

    async def _end_after_notice(self) -> None:
        """Once its hosts have had time to stop, whatever its policy makes of that."""
        await anyio.sleep(seconds := self._config.notice + time_to_stop(self._config))
        reason = f"the owner had SIGTERM {seconds:g} s ago, and its hosts have stopped"
        self._block.fail(SupervisionError(Failure(0, None, reason)))

    def _give(self, host: int, number: int) -> None:
        name = self._agents.hosts[host].peer.ref.hostname
        notice = Notice(name, signal.Signals(number), self.ranks_on(host))
        if self._on_notice is None and self.is_logged:
            logger.warning("%s has had notice, by %s", name, notice.signal.name)
        self._scopes[scope := anyio.CancelScope()] = None
        self._context.run(start_protected, self._group, self._handle, notice, host, scope)

    async def _handle(self, notice: Notice, host: int, scope: anyio.CancelScope) -> None:
        try:
            try:
                with scope:
                    await anyio.lowlevel.checkpoint()  # so that the body has its handle
                    if self._on_notice is not None:
                        await call_either(self._on_notice, notice)
            finally:
                del self._scopes[scope]
                self._changed.notify()
            if self.afterwards is not None and not scope.cancel_called:
                await self.afterwards(host)
        except Exception as error:
            self._block.fail(lone(error))


def _on_signal(number: int) -> None:
    for listener in list(_listeners) or [signals.die_of]:
        listener(number)


_catcher = signals.Catcher(_on_signal)


class CatchingBlock(Block[T, B]):
    """In a plain `with` the loop is not on the main thread, so both kinds of `with` catch."""

    def __enter__(self) -> B:
        value = super().__enter__()
        _catcher.__enter__()
        return value

    def __exit__(self, *outcome: Any) -> bool | None:
        try:
            return super().__exit__(*outcome)
        finally:
            _catcher.__exit__()

    async def __aenter__(self) -> T:
        value = await super().__aenter__()
        _catcher.__enter__()
        return value

    async def __aexit__(self, *outcome: Any) -> bool | None:
        try:
            return await super().__aexit__(*outcome)
        finally:
            _catcher.__exit__()
