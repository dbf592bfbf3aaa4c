"""The longest pause between two calls while a command looks at 10,000 running handlers.

`--help` looks at nothing, so its pause is the machine's own.
"""

import os
import subprocess
import sys
import time

import anyio

import meshcore

HANDLERS = 10_000


class Waiter(meshcore.Actor):
    started = 0

    @meshcore.endpoint(concurrent=True)
    async def wait(self):
        self.started += 1
        await anyio.sleep_forever()

    @meshcore.endpoint
    async def count(self):
        return self.started


async def longest_pause(waiter, *words):
    longest, command = 0, [sys.executable, "-m", "meshcore", *words]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as looker:
        while looker.poll() is None:
            began = time.monotonic()
            await waiter.call_one(Waiter.count)
            await anyio.sleep(0.001)
            longest = max(longest, time.monotonic() - began)
    return longest


async def main():
    async with meshcore.open_procs(1) as procs, anyio.create_task_group() as group:
        waiter = await procs.spawn(Waiter)
        for _ in range(HANDLERS):
            group.start_soon(waiter.call_one, Waiter.wait)
        while await waiter.call_one(Waiter.count) < HANDLERS:
            await anyio.sleep(0.1)
        for word in ("--help", "ps", "why"):
            pause = await longest_pause(waiter, word, str(os.getpid()))
            print(f"meshcore {word}: {pause * 1e3:.0f} ms")
        group.cancel_scope.cancel()


if __name__ == "__main__":
    anyio.run(main, backend="trio")
