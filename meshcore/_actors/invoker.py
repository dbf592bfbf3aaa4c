"""Calling an actor's own code for one message, on the loop or on its thread."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from meshcore._actors.endpoints import Actor, Endpoint
from meshcore._actors.letters import Letter
from meshcore._actors.messages import Loss, Mode
from meshcore._actors.sender import Sender
from meshcore._actors.threads import ActorThread, thread_context
from meshcore._base.errors import SerializationError, TransferError, Undeliverable
from meshcore._base.loop import call_either

_END: Any = object()


class Invoker(msgspec.Struct, frozen=True):
    actor: Actor
    thread: ActorThread | None
    name: str  # of its mesh
    sender: Sender
    endpoints: Mapping[str, Endpoint]
    overlaps: bool  # whether any two of its handlers may run at once
    begin: Callable[[Letter], None]  # lets the next message from a letter's sender start

    async def invoke(self, letter: Letter) -> None:
        """Answers the letter if there is a result. What the endpoint raises comes through."""
        request = letter.request
        endpoint = self.endpoints[request.method]
        on_begin = None
        try:
            args, kwargs = letter.open(self.name)
            method = getattr(self.actor, request.method)
            # The sender's next message may overlap this one, but must not overtake it (G3).
            if self.overlaps and not endpoint.is_async and not endpoint.streams:
                on_begin = functools.partial(self.begin, letter)
        except (SerializationError, TransferError) as error:
            if request.mode is not Mode.CAST:
                raise
            return letter.refuse(f"found that {error}", Loss.NONE)
        finally:
            if on_begin is None:
                self.begin(letter)

        if endpoint.streams:
            return await self._stream(letter, endpoint, functools.partial(method, *args, **kwargs))
        if endpoint.is_async:
            result = await method(*args, **kwargs)
        else:
            assert self.thread is not None
            call = functools.partial(method, *args, **kwargs)
            result = await self.thread.run(call, thread_context(), on_begin)
            if inspect.iscoroutine(result):  # an async method, behind a plain wrapper
                result = await result
        if request.mode is Mode.CALL:
            parcel = letter.pack(result, self.name)
            if parcel.parts:  # before the next handler can change what was returned
                await letter.stage(parcel, self.sender)
            letter.reply(parcel)

    async def give_back(self, message: Undeliverable) -> None:
        handler = self.actor.handle_undeliverable_message
        if self.thread is None or inspect.iscoroutinefunction(handler):
            await call_either(handler, message)
        else:
            await self.thread.run(functools.partial(handler, message), thread_context())

    async def _stream(self, letter: Letter, endpoint: Endpoint, make: Callable[[], Any]) -> None:
        if endpoint.is_async:
            async with contextlib.aclosing(make()) as items:
                async for item in items:
                    await letter.send_item(item, self.sender, self.name)
            return
        assert self.thread is not None
        generator = await self.thread.run(make, context := thread_context())
        step = functools.partial(next, generator, _END)
        try:
            while (item := await self.thread.run(step, context)) is not _END:
                await letter.send_item(item, self.sender, self.name)
        finally:
            await self.thread.run_to_the_end(generator.close, context)
