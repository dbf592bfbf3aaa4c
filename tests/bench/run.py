"""Run meshcore, its peers and a bare floor side by side, and print the ratios. See `make bench`.

The contenders take turns, round after round, so that a noisy minute falls on them all alike,
and in a new order each time, since whichever follows a 2 GiB shuffle is slower for it. Each runs
in a network namespace that has only loopback, since Ray probes an outside address.
"""

import argparse
import importlib.metadata
import json
import os
import pathlib
import random
import statistics
import subprocess
import sys
import time

HERE = pathlib.Path(__file__).parent
CONTENDERS = {
    "meshcore": ["with_meshcore.py", "trio"],
    "meshcore/asyncio": ["with_meshcore.py", "asyncio"],
    "floor": ["with_floor.py"],
    "xoscar": ["with_xoscar.py"],
    "monarch": ["with_monarch.py"],
    "ray": ["with_ray.py"],
    "meshcore/hosts": ["long_jobs.py", "meshcore"],
    "monarch/hosts": ["long_jobs.py", "monarch"],
    "meshcore/sizes": ["sizes.py", "meshcore"],
    "Pipe": ["sizes.py", "pipe"],
    "ray/sizes": ["sizes.py", "ray"],
    "plain TCP": ["with_tcp.py"],
    "meshcore/shm": ["large_data.py", "shm"],
    "meshcore/link": ["large_data.py", "link"],
    "meshcore/ucx": ["large_data.py", "ucx"],
    "meshcore/store": ["store.py", "meshcore"],
    "torch": ["store.py", "torch"],
    "meshcore/split": ["split.py", "meshcore"],
    "ray/data": ["split.py", "ray"],
    "meshcore/pool": ["pools.py", "meshcore"],
    "multiprocessing": ["pools.py", "multiprocessing"],
    "ray/pool": ["pools.py", "ray"],
    "meshcore/graph": ["graph.py", "plain"],
    "meshcore/async graph": ["graph.py", "on_the_loop"],
    "ray/graph": ["graph.py", "ray"],
    "meshcore/shuffle": ["shuffle.py", "meshcore"],
    "dask/shuffle": ["shuffle.py", "dask"],
    "ray/shuffle": ["shuffle.py", "ray"],
    "meshcore/weights": ["weights.py", "meshcore"],
    "torchstore": ["weights.py", "torchstore"],
    "gloo": ["weights.py", "gloo"],
    "checkpoint": ["weights.py", "dcp"],
}
PEERS = {"xoscar": "xoscar", "monarch": "torchmonarch", "ray": "ray"}
JOBS = {  # the unit, and how many times better than the best peer meshcore is meant to be
    "one call": ("µs", 2.5),
    "plain call": ("µs", 3),
    "casts": ("casts/s", None),
    "start 64": ("ms", None),
    "64 tasks": ("calls/s", 2.5),
    "call on 4": ("µs", 2),
    "start": ("ms", 2),
    "block on live hosts": ("ms", None),
    **{
        f"torch {where}{how}": ("ms", None)
        for where in ("on live hosts", "in 4", "in 16")
        for how in ("", ", preloaded")
    },
    "first step": ("ms", None),
    "first step on live hosts": ("ms", None),
    "next step after a loss": ("ms", None),
    "memory": ("MB idle", None),
    "cpu": ("% idle", None),
    "kill": ("ms", None),
    "4 KiB array": ("µs", None),
    "64 KiB array": ("µs", None),
    "512 KiB array": ("µs", None),
    "4 KiB tensor": ("µs", None),
    "batch": ("µs", None),
    "batch of frames": ("µs", None),
    "state dict": ("µs", None),
    "stream item": ("µs", None),
    "awaited call": ("µs", None),
    "blocking call": ("µs", None),
    "array": ("GB/s", None),
    "array, summed": ("GB/s", None),
    "array between hosts": ("GB/s", None),
    "longest turn during 1 GiB": ("ms", None),
    "longest nap beside that turn": ("ms", None),
    "longest call during 1 GiB": ("ms", None),
    "longest nap beside that call": ("ms", None),
    "borrow 1 MiB": ("µs", None),
    "borrow 1 GiB": ("µs", None),
    "store add": ("µs", None),
    "store get": ("µs", None),
    "1,000 clients, early": ("ms", None),
    "1,000 clients, late": ("ms", None),
    "past a deadline": ("ms", None),
    "split": ("batches/s", None),
    "split, unequal": ("batches/s", None),
    "split, unequal, one slow": ("batches/s", None),
    "epoch turn-over": ("ms", None),
    "map": ("items/s", None),
    "map, 10 ms items": ("% busy", None),
    "direct call": ("µs", None),
    "pooled call": ("µs", None),
    "balance, one caller": ("% of the sum", None),
    "balance, 8 callers": ("% of the sum", None),
    "balance, map": ("% of the sum", None),
    "graph of 1": ("µs", None),
    "graph of 3": ("µs", None),
    "graph of 3, 32 KiB": ("µs", None),
    "graph of 3, 512 KiB": ("µs", None),
    "graph of 3, 4 MiB": ("µs", None),
    "graph cpu": ("% idle", None),
    "check 100,000 operations": ("ms", None),
    "shuffle 205 MiB": ("s", None),
    "shuffle 2 GiB": ("s", None),
    "weights": ("ms", None),
    "weights, the first": ("ms", None),
    "weights received": ("% of a rank's own", None),
}
SHARES = [  # for a job, the share of another's speed that a contender is meant to reach
    ("one call", "meshcore", "floor", 1 / 1.5),
    ("one call", "meshcore", "ray", 10),
    ("one call", "meshcore", "monarch", 10),
    ("block on live hosts", "meshcore/hosts", "monarch/hosts", 4),
    ("4 KiB array", "meshcore/sizes", "Pipe", 0.75),
    ("64 KiB array", "meshcore/sizes", "Pipe", 0.9),
    ("512 KiB array", "meshcore/sizes", "Pipe", 1.2),
    ("4 KiB tensor", "meshcore/sizes", "Pipe", 3),
    ("batch", "meshcore/sizes", "Pipe", 2),
    ("batch of frames", "meshcore/sizes", "Pipe", 2),
    ("state dict", "meshcore/sizes", "Pipe", 10),
    ("stream item", "meshcore/sizes", "Pipe", 0.5),
    ("array", "meshcore", "floor", 0.8),
    ("array between hosts", "meshcore/link", "plain TCP", 0.75),
    ("array between hosts", "meshcore/ucx", "plain TCP", 0.75),
    ("array", "meshcore", "ray", 1.5),
    ("store add", "meshcore/store", "torch", 0.5),
    ("1,000 clients, early", "meshcore/store", "torch", 1),
    ("split", "meshcore/split", "ray/data", 5),
    ("map", "meshcore/pool", "multiprocessing", 3),
    ("map", "meshcore/pool", "ray/pool", 10),
    ("graph of 1", "meshcore/graph", "ray/graph", 1),
    ("graph of 1", "meshcore/async graph", "ray/graph", 1),
    ("graph of 3", "meshcore/graph", "ray/graph", 2),
    ("graph of 3", "meshcore/async graph", "ray/graph", 2),
    *(
        (f"graph of 3, {size}", name, "ray/graph", 1)
        for size in ("32 KiB", "512 KiB", "4 MiB")
        for name in ("meshcore/graph", "meshcore/async graph")
    ),
    ("shuffle 2 GiB", "meshcore/shuffle", "dask/shuffle", 2),
    ("shuffle 2 GiB", "meshcore/shuffle", "ray/shuffle", 2),
    *(("weights", "meshcore/weights", peer, 2) for peer in ("torchstore", "gloo", "checkpoint")),
]
AGAINST_ITSELF = [  # the share of its own speed at another job that a contender is meant to reach
    ("blocking call", "meshcore/sizes", "awaited call", 1 / 2.5),
    *(
        (f"torch {where}, preloaded", "meshcore/hosts", f"torch {where}", 5)
        for where in ("on live hosts", "in 4", "in 16")
    ),
    ("next step after a loss", "meshcore/hosts", "first step", 1 / 2),
    ("next step after a loss", "meshcore/hosts", "first step on live hosts", 1 / 2),
    ("casts", "meshcore", "64 tasks", 3),
    ("split, unequal", "meshcore/split", "split", 1 / 2),
    ("split, unequal, one slow", "meshcore/split", "split", 1 / 2),
    ("pooled call", "meshcore/pool", "direct call", 1 / 1.3),
]
AT_LEAST = [  # for a job that is measured as a percentage
    ("map, 10 ms items", "meshcore/pool", 95),
    *((f"balance, {by}", "meshcore/pool", 90) for by in ("one caller", "8 callers", "map")),
]


def run_once(name):
    script, *args = CONTENDERS[name]
    alone = ["unshare", "-n" if os.geteuid() == 0 else "-rn"]
    alone += ["sh", "-c", 'ip link set lo up; exec "$@"', "_"]
    env = {**os.environ, "RAY_USAGE_STATS_ENABLED": "0", "PYTHONPATH": str(HERE)}
    began = time.time()
    done = subprocess.run(
        [*alone, sys.executable, HERE / script, *args],
        env=env,
        capture_output=True,
        text=True,
        timeout=300,
    )
    lines = [line for line in done.stdout.splitlines() if line.startswith("RESULTS")]
    if not lines:
        sys.exit(f"{name} gave no results:\n{done.stdout}{done.stderr}")
    results = json.loads(lines[0].removeprefix("RESULTS"))
    if "first reply at" in results:
        results["start"] = (results.pop("first reply at") - began) * 1e3
    return results


def show(number):
    return f"{number:,.0f}" if number >= 10 else f"{number:.2f}"


def report(rounds):
    for job, (unit, target) in JOBS.items():
        if not any(job in runs[0] for runs in rounds.values()):
            continue
        print(f"\n{job} ({unit}): median, and range")
        medians = {}
        for name, runs in rounds.items():
            if values := [run[job] for run in runs if job in run]:
                medians[name] = statistics.median(values)
                spread = f"{show(min(values))} to {show(max(values))}"
                print(f"  {name:22}{show(medians[name]):>8}   {spread}")
        peers = {name: value for name, value in medians.items() if name in PEERS}
        if target and peers and "meshcore" in medians:
            more_is_better = unit.endswith("/s")
            best = (max if more_is_better else min)(peers, key=peers.get)
            ratio = (medians["meshcore"] / peers[best]) ** (1 if more_is_better else -1)
            verdict = "met" if ratio >= target else "MISSED"
            print(f"  {ratio:.2f}x the best peer, {best}; the target of {target}x is {verdict}")
        for name, floor, share in (rest for of, *rest in SHARES if of == job):
            if name in medians and floor in medians:
                report_share(name, floor, medians[name] / medians[floor], unit, share)
        for name, other, share in (rest for of, *rest in AGAINST_ITSELF if of == job):
            if name in medians:
                ratio = statistics.median(run[job] / run[other] for run in rounds[name])
                report_share(name, f"its own {other!r}", ratio, unit, share)
        for name, least in (rest for of, *rest in AT_LEAST if of == job):
            if name in medians:
                verdict = "met" if medians[name] >= least else "MISSED"
                print(f"  {name} has {medians[name]:.1f}%; the target of {least}% is {verdict}")


def report_share(name, other, ratio, unit, share):
    ratio **= 1 if unit.endswith("/s") else -1
    verdict = "met" if ratio >= share else "MISSED"
    print(f"  {name} has {ratio:.0%} of {other}; the target of {share:.0%} is {verdict}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--save", type=pathlib.Path, help="write every round there, as JSON")
    options = parser.parse_args()
    packages = ["trio", "anyio", *(PEERS[name] for name in options.only if name in PEERS)]
    versions = ", ".join(f"{each} {importlib.metadata.version(each)}" for each in packages)
    print(f"Python {sys.version.split()[0]}, {os.cpu_count()} cores, {versions}")
    rounds = {name: [] for name in options.only}
    for number in range(options.rounds):
        print(f"round {number + 1} of {options.rounds}", file=sys.stderr)
        for name in random.Random(number).sample(options.only, len(options.only)):
            rounds[name].append(run_once(name))
    report(rounds)
    if options.save:
        options.save.write_text(json.dumps(rounds))


if __name__ == "__main__":
    main()
