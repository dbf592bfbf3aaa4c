"""Generate programs and faults from seeds, run them in the simulator, and check the guarantees.

Each seed gives a program of sends, one around a barrier or a split, a graph, a shuffle, a pool,
a job that loses hosts, a pipeline that is left while it is busy, and weights that are pulled.

python -m fuzz.sweep --seeds 300        seeds 0 to 299
python -m fuzz.sweep --seconds 60       random seeds, for a minute
python -m fuzz.sweep --seed 1234        replay one

`--only sends graphs` leaves the other programs out. With `--mix`, a seed runs only one, and more
often a quick one. Several sweeps can share a range by `--first`.
"""

import argparse
import collections
import contextlib
import gc
import io
import itertools
import logging
import random
import sys
import time
import traceback

from fuzz import epochs, exits, graphs, hosts, invariants, pools, programs, shuffles, weights
from meshcore.testing import simulate


def run_seed(seed):
    """Raises if a guarantee is broken. `simulate` checks G1 itself, and raises `Stuck` for G6."""
    plan = programs.Plan.generate(random.Random(seed))
    history = programs.History.begin()
    with contextlib.redirect_stderr(io.StringIO()) as output:
        run = simulate(programs.main, plan, seed=seed, faults=plan.faults, shrink=False)
    assert "Traceback" not in output.getvalue(), f"G9: a process crashed:\n{output.getvalue()}"
    invariants.check(plan, history)
    return run, history


PROGRAMS = {
    "sends": lambda seed: run_seed(seed)[1].tally(),
    "epochs": epochs.run_seed,
    "exits": exits.run_seed,
    "graphs": graphs.run_seed,
    "hosts": hosts.run_seed,
    "pools": pools.run_seed,
    "shuffles": shuffles.run_seed,
    "weights": weights.run_seed,
}


SHARES = {"sends": 25, "epochs": 15, "exits": 25, "graphs": 20}  # for `--mix`
SHARES |= {"hosts": 4, "pools": 6, "shuffles": 4, "weights": 1}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("--seeds", type=int)
    which.add_argument("--seconds", type=float)
    which.add_argument("--seed", type=int)
    parser.add_argument("--first", type=int, default=0, help="where --seeds starts")
    parser.add_argument("--only", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
    parser.add_argument("--mix", action="store_true")
    options = parser.parse_args()

    if options.seed is not None:
        print(programs.Plan.generate(random.Random(options.seed)))
        seeds = [options.seed]
    elif options.seeds is not None:
        seeds = range(options.first, options.first + options.seeds)
    else:
        end = time.monotonic() + options.seconds
        seeds = itertools.count(random.getrandbits(32))
        seeds = itertools.takewhile(lambda _: time.monotonic() < end, seeds)
    if options.seed is None:
        logging.getLogger("meshcore").setLevel(logging.ERROR)

    gc.freeze()  # or each collection between two runs would go through every module
    totals = collections.Counter()
    for seed in seeds:
        names = options.only
        if options.mix:
            names = random.Random(f"mix {seed}").choices(names, [SHARES[name] for name in names])
            totals[f"of {names[0]}"] += 1
        try:
            for name in names:
                totals.update(PROGRAMS[name](seed))
        except Exception:
            traceback.print_exc()
            replay = f"python -m fuzz.sweep --seed {seed} --only {name}"
            print(f"seed {seed} failed; replay it: {replay}", flush=True)
            totals["failed"] += 1
        totals["seeds"] += 1
    print(", ".join(f"{count} {what}" for what, count in sorted(totals.items())))
    sys.exit(totals["failed"] > 0)


if __name__ == "__main__":
    main()
