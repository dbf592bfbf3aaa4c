"""Where the time goes between starting a program and its first reply from four processes."""

import itertools
import subprocess
import sys
import time
from statistics import median

PROGRAM = """
import time
marks = [time.time()]
import trio
marks.append(time.time())
import meshcore
marks.append(time.time())

class Echo(meshcore.Actor):
    @meshcore.endpoint
    async def echo(self):
        pass

def env(placement):  # called once the agent is up, just before the workers are asked for
    if placement.rank == 0:
        marks.append(time.time())
    return {}

async def main():
    async with meshcore.open_procs(4, env=env) as procs:
        marks.append(time.time())
        await (await procs.spawn(Echo)).call(Echo.echo)
        print(*marks, time.time())

trio.run(main)
"""
STEPS = [
    "start Python",
    "import trio",
    "import meshcore",
    "start the template and the agent",
    "fork 4 workers and open their nodes",
    "spawn and call",
]

runs = []
for _ in range(15):
    marks = [
        time.time(),
        *map(float, subprocess.check_output([sys.executable, "-Ic", PROGRAM]).split()),
    ]
    runs.append([after - before for before, after in itertools.pairwise(marks)])
for step, times in zip(STEPS, zip(*runs, strict=True), strict=True):
    print(f"{median(times) * 1e3:5.0f} ms  {step}")
