"""Run the quick and slow tests over and over, with more tests at once than there are cores.

It stops at the first run that fails. Other arguments go to pytest, as in `-m heavy`.
"""

import argparse
import os
import pathlib
import subprocess
import sys
import time

ROOT = pathlib.Path(__file__).parents[2]


def idle_and_all_ticks():
    ticks = list(map(int, pathlib.Path("/proc/stat").read_text().split()[1:9]))
    return ticks[3] + ticks[4], sum(ticks)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10)
    options, rest = parser.parse_known_args()
    at_once = 2 * len(os.sched_getaffinity(0))
    command = [sys.executable, "-m", "pytest", "-q", f"-n{at_once}", "--dist=worksteal", *rest]
    for number in range(1, options.runs + 1):
        began, (idle_before, all_before) = time.monotonic(), idle_and_all_ticks()
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{done.stdout}{done.stderr}run {number} of {options.runs} failed")
        idle, every = idle_and_all_ticks()
        busy = 1 - (idle - idle_before) / (every - all_before)
        verdict = done.stdout.splitlines()[-1].partition(" in ")[0]
        seconds = time.monotonic() - began
        print(f"run {number}: {verdict} in {seconds:.0f} s, cores {busy:.0%} busy", flush=True)


if __name__ == "__main__":
    main()
