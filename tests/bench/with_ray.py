import asyncio

import jobs
import ray


@ray.remote(num_cpus=0)
class Echo:
    async def echo(self, value):
        return value

    async def last(self, array):
        return int(array[-1])


@ray.remote(num_cpus=0)
class Plain:
    def echo(self, value):
        return value


async def plain_call():
    plain = Plain.remote()
    return await jobs.microseconds_each(lambda: plain.echo.remote(1))


async def main():
    actors = [Echo.remote() for _ in range(jobs.PROCS)]

    async def call_one():
        return await actors[0].echo.remote(1)

    async def call_all():
        return await asyncio.gather(*(actor.echo.remote(1) for actor in actors))

    await jobs.measure(
        call_one,
        call_all,
        jobs.on_asyncio,
        lambda array: actors[0].last.remote(array),
        **{"plain call": plain_call},
    )


# With its default store, arrays keep landing on fresh pages, which is four times as slow.
ray.init(include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=500_000_000)
asyncio.run(main())
ray.shutdown()
