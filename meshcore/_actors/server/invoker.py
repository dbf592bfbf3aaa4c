"""Calling an actor's own code for one message, on the loop or on its thread.

- Arguments are unpickled only now, so that a message which waits runs none of the user's code.
- The sender's next message is let in only once this one's code has begun (G3).
- A result is pickled and copied before the next handler can change it (G11).
- A generator is closed by whatever stepped it, however the stream ends.
"""

import contextlib
import functools
import inspect
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeAlias

import anyio
import msgspec

from meshcore._actors.endpoints import Actor, Endpoint
from meshcore._actors.model.context import Identity
from meshcore._actors.model.messages import CALL, CAST
from meshcore._actors.model.states import Retryability
from meshcore._actors.model.waits import Waits
from meshcore._actors.portals.threads import ActorThread, thread_context
from meshcore._actors.server.calls import ServerCall
from meshcore._base.errors import SerializationError, TransferError, Undeliverable
from meshcore._base.loop import call_either
from meshcore._transport.reactor import Reactor
from meshcore._transport.turns import Turns

OnItem: TypeAlias = Callable[[object], Awaitable[None]]

_END: Any = object()


class Invoker(msgspec.Struct, frozen=True):
    actor: Actor
    thread: ActorThread | None
    identity: Identity
    waits: Waits
    reactor: Reactor
    turns: Turns  # of its generators
    checkpoint_if_cancelled: Callable[[], Awaitable[None]]
    endpoints: Mapping[str, Endpoint]
    overlaps: bool  # whether any two of its handlers may run at once
    begin: Callable[[ServerCall], None]  # lets the next message from a call's sender start

    async def invoke(self, call: ServerCall) -> None:
        """Settles the call if there is a result. What the endpoint raises comes through."""
        request = call.request
        endpoint = self.endpoints[request.method]
        on_begin = None
        try:
            args, kwargs = call.open()
            method = getattr(self.actor, request.method)
            # The sender's next message may overlap this one, but must not overtake it (G3).
            if self.overlaps and not (endpoint.is_async or endpoint.streams or request.has_driver):
                on_begin = functools.partial(self.begin, call)
        except (SerializationError, TransferError) as error:
            if request.mode is not CAST:
                raise
            return call.refuse(f"found that {error}", Retryability.NOW)  # so it goes back
        finally:
            if on_begin is None:
                self.begin(call)

        if request.trace:  # only now, since its arguments may have imported OpenTelemetry
            call.begin_span(request.trace)
        if request.has_driver:
            result = await args[0](Invocation(self, call, endpoint, method), *args[1:], **kwargs)
        elif endpoint.streams:
            make = functools.partial(method, *args, **kwargs)
            return await self.stream(endpoint, make, functools.partial(self.send_item, call))
        elif endpoint.is_async:
            result = await method(*args, **kwargs)
        else:
            run = functools.partial(method, *args, **kwargs)
            if request.is_collective:
                run = functools.partial(_note_return, call, run)
            result = await self.run_plain(run, on_begin)
        call.has_returned = True
        if request.mode is CALL:
            payload = call.pack(result)
            if payload.parts:
                await call.stage(payload, self.identity)
            call.reply(payload)

    async def give_back(self, message: Undeliverable) -> None:
        handler = self.actor.handle_undeliverable_message
        if self.thread is None or inspect.iscoroutinefunction(handler):
            await call_either(handler, message)
        else:
            await self.thread.run(functools.partial(handler, message), thread_context())

    async def run_plain(
        self, fn: Callable[[], Any], on_begin: Callable[[], object] | None = None
    ) -> Any:
        assert self.thread is not None
        result = await self.thread.run(fn, thread_context(), on_begin)
        # It may be an async method, behind a plain wrapper.
        return await result if inspect.iscoroutine(result) else result

    async def stream(self, endpoint: Endpoint, make: Callable[[], Any], on_item: OnItem) -> None:
        if endpoint.is_async:
            async with contextlib.aclosing(make()) as items:
                async for item in items:
                    await on_item(item)
            return
        assert self.thread is not None
        generator = await self.thread.run(make, context := thread_context())
        step = functools.partial(next, generator, _END)
        try:
            while (item := await self.thread.run(step, context)) is not _END:
                await on_item(item)
        finally:
            await self.thread.run_to_the_end(generator.close, context)

    async def send_item(self, call: ServerCall, item: object) -> None:
        payload = call.pack(item)
        if payload.parts:
            await call.stage(payload, self.identity)
        call.send_item(payload)
        if not call.window.has_room():
            await call.window.wait_for_room(self.identity, self.waits, self.reactor, self.turns)
        await self.checkpoint_if_cancelled()


def _note_return(call: ServerCall, run: Callable[[], object]) -> object:
    """A thread runs on when its call is cancelled, and so may yet take part in every collective."""
    result = run()
    call.has_returned = not inspect.iscoroutine(result)
    return result


class Invocation:
    """What a request's driver is given. It runs in the endpoint's place, and calls that itself."""

    def __init__(
        self, invoker: Invoker, call: ServerCall, endpoint: Endpoint, method: Callable[..., Any]
    ) -> None:
        self.call = call
        self.method = method
        self.is_async = endpoint.is_async
        self.run_plain = invoker.run_plain
        self.send_item = functools.partial(invoker.send_item, call)
        self._invoker = invoker
        self._endpoint = endpoint

    async def run(self, /, *args: object, **kwargs: object) -> Any:
        bound = functools.partial(self.method, *args, **kwargs)
        return await (bound() if self.is_async else self.run_plain(bound))

    async def stream(self, on_item: OnItem, /, *args: object, **kwargs: object) -> None:
        make = functools.partial(self.method, *args, **kwargs)
        await self._invoker.stream(self._endpoint, make, on_item)

    def callers_scope(self) -> anyio.CancelScope:
        """From now on, the caller's cancellation reaches nothing but this, if it is entered."""
        before, self.call.scope = self.call.scope, anyio.CancelScope()
        if before is not None and before.cancel_called:
            self.call.scope.cancel()
        return self.call.scope
