import asyncio

import jobs
import xoscar
from xoscar.backends.allocate_strategy import ProcessIndex


class Echo(xoscar.Actor):
    async def echo(self, value):
        return value

    async def last(self, array):
        return int(array[-1])


async def main():
    pool = await xoscar.create_actor_pool("127.0.0.1", n_process=jobs.PROCS)
    async with pool:
        actors = [
            await xoscar.create_actor(
                Echo, address=pool.external_address, allocate_strategy=ProcessIndex(index + 1)
            )
            for index in range(jobs.PROCS)
        ]

        async def call_one():
            return await actors[0].echo(1)

        async def call_all():
            return await asyncio.gather(*(actor.echo(1) for actor in actors))

        await jobs.measure(call_one, call_all, jobs.on_asyncio, lambda array: actors[0].last(array))


if __name__ == "__main__":
    asyncio.run(main())
