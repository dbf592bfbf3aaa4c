import asyncio

import jobs
from monarch.actor import Actor, endpoint, this_host


class Echo(Actor):
    @endpoint
    async def echo(self, value):
        return value

    @endpoint
    async def last(self, array):
        return int(array[-1])


class Plain(Actor):
    @endpoint
    def echo(self, value):
        return value


async def main():
    procs = this_host().spawn_procs(per_host={"rank": jobs.PROCS})
    mesh = procs.spawn("echo", Echo)
    one = mesh.slice(rank=0)

    async def call_one():
        return await one.echo.call_one(1)

    async def call_all():
        return list((await mesh.echo.call(1)).values())

    async def plain_call():
        plain = procs.slice(rank=0).spawn("plain", Plain)
        return await jobs.microseconds_each(lambda: plain.echo.call_one(1))

    await jobs.measure(
        call_one,
        call_all,
        jobs.on_asyncio,
        lambda array: one.last.call_one(array),
        **{"plain call": plain_call},
    )
    await procs.stop()


if __name__ == "__main__":
    asyncio.run(main())
