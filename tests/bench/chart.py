"""Draw docs/performance.svg from what `make bench` saved: meshcore's speed over the best peer's."""

import json
import math
import pathlib
import statistics
import sys

from run import JOBS

ROWS = {  # a job, its title, and which of the contenders is meshcore's
    "one call": ("one call", "meshcore"),
    "plain call": ("one call, plain def", "meshcore"),
    "64 tasks": ("calls from 64 tasks", "meshcore"),
    "call on 4": ("call on 4 processes", "meshcore"),
    "start": ("start", "meshcore"),
    "array": ("64 MiB array", "meshcore"),
    "store add": ("store add", "meshcore/store"),
    "store get": ("store get", "meshcore/store"),
    "split": ("streaming split", "meshcore/split"),
    "graph of 1": ("graph of 1 stage", "meshcore/graph"),
    "graph of 3": ("graph of 3 stages", "meshcore/graph"),
    "graph of 3, 4 MiB": ("the same, with 4 MiB", "meshcore/graph"),
    "shuffle 2 GiB": ("2 GiB shuffle", "meshcore/shuffle"),
}
EVEN, DOUBLING, PITCH = 330, 80, 24  # in pixels


def ratio_to_best_peer(rounds, job, ours):
    power = 1 if JOBS[job][0].endswith("/s") else -1
    speeds = {
        name: statistics.median(run[job] for run in runs) ** power
        for name, runs in rounds.items()
        if job in runs[0]
    }
    peer = max(
        (name for name in speeds if not name.startswith(("meshcore", "floor"))), key=speeds.get
    )
    return speeds[ours] / speeds[peer], peer.partition("/")[0]


def draw(rounds):
    bottom = PITCH * (len(ROWS) + 1)
    yield f'<svg xmlns="http://www.w3.org/2000/svg" width="720" height="{bottom + 30}" '
    yield 'font-family="sans-serif" font-size="13">\n'
    yield '<rect width="100%" height="100%" fill="#fff"/>\n'
    yield f'<text x="{EVEN}" y="16" text-anchor="middle">speed, against the best peer</text>\n'
    for doublings in range(-2, 4):
        x, colour = EVEN + doublings * DOUBLING, "#ddd" if doublings else "#333"
        yield f'<path d="M{x} {PITCH}V{bottom}" stroke="{colour}"/>'
        yield f'<text x="{x}" y="{bottom + 18}" text-anchor="middle">{2**doublings:g}x</text>\n'
    for row, (job, (title, ours)) in enumerate(ROWS.items(), 1):
        ratio, peer = ratio_to_best_peer(rounds, job, ours)
        end, y = round(EVEN + math.log2(ratio) * DOUBLING), row * PITCH
        colour = "#2b7bb9" if ratio >= 1 else "#d9622b"
        yield f'<text x="8" y="{y + 16}">{title}</text>'
        yield f'<path d="M{EVEN} {y + 12}H{end}" stroke="{colour}" stroke-width="16"/>'
        yield f'<text x="{max(end, EVEN) + 6}" y="{y + 16}">{ratio:.1f}x {peer}</text>\n'
    yield "</svg>\n"


if __name__ == "__main__":
    picture = "".join(draw(json.loads(pathlib.Path(sys.argv[1]).read_text())))
    (pathlib.Path(__file__).parents[2] / "docs/performance.svg").write_text(picture)
