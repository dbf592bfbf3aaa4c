"""Making, entering and exiting an actor's own object.

- An actor with a thread has its plain `__init__`, `__enter__` and `__exit__` run there.
- What those, or `__aenter__`, set in `contextvars` is the actor's context, whether that code ran
  on the loop or on the thread. Each handler gets a copy.
"""

import contextlib
import functools
import re
from collections.abc import AsyncIterator, Callable
from typing import Any

from meshcore._actors.endpoints import Actor
from meshcore._actors.portals.threads import ActorThread

_NO_LOOP = re.compile("event loop|async context|async library")
_ADVICE = (
    "An actor with a plain def endpoint is made on its own thread, where no event loop runs. "
    "Move what needs the loop into __aenter__."
)


async def construct(make: Callable[[], Actor], thread: ActorThread | None) -> Actor:
    try:
        actor: Actor = await _call(make, thread)
    except RuntimeError as error:
        if thread is not None and _NO_LOOP.search(str(error)):
            error.add_note(_ADVICE)
        raise
    return actor


def entered(actor: Any, thread: ActorThread | None) -> contextlib.AbstractAsyncContextManager[Any]:
    if hasattr(actor, "__aenter__"):
        return actor  # type: ignore[no-any-return]
    return _plainly(actor, thread) if hasattr(actor, "__enter__") else contextlib.nullcontext()


@contextlib.asynccontextmanager
async def _plainly(actor: Any, thread: ActorThread | None) -> AsyncIterator[None]:
    inner = contextlib.ExitStack()

    async def leave(*exc_info: Any) -> bool:
        return bool(await _call(functools.partial(inner.__exit__, *exc_info), thread))

    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_exit(leave)  # first, since a cancelled `__enter__` still runs to its end
        await _call(functools.partial(inner.enter_context, actor), thread)
        yield


async def _call(fn: Callable[[], Any], thread: ActorThread | None) -> Any:
    if thread is None:
        return fn()
    result = await thread.run(fn)
    thread.lend_context()
    return result
