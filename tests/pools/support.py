import contextlib
import os

import anyio
import pytest

import meshcore
from meshcore.testing import Faults, current_simulation
from tests.support import Worker

FAULTS = Faults(delay=0.3, longest_delay=0.01)
simulated = pytest.mark.simulate(seeds=5, faults=FAULTS)


class Model(Worker):
    @meshcore.endpoint
    async def where(self, seconds=0):
        await anyio.sleep(seconds)
        return replica()

    @meshcore.endpoint
    def plain(self, item):
        """An item that is a function is called."""
        return item() if callable(item) else item

    @meshcore.endpoint
    async def on_the_loop(self, item):
        result = item() if callable(item) else item
        return await result if hasattr(result, "__await__") else result

    @meshcore.endpoint
    async def items(self, make):
        async with contextlib.aclosing(make()) as items:
            async for item in items:
                yield item


def replica():
    return meshcore.current_actor().replica


def crash(*_):
    os._exit(1)


async def crash_in_simulation(*_):
    actor = meshcore.current_actor()
    current_simulation().kill(actor.mesh[actor.rank])
    await anyio.sleep_forever()


async def outcomes(results):
    """All that is left, with each error in its place."""
    seen = []
    while True:
        try:
            seen.append(await anext(results))
        except StopAsyncIteration:
            return seen
        except Exception as error:
            seen.append(error)
