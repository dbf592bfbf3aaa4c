"""Draw docs/performance.svg from the first table of docs/performance.md."""

import math
import pathlib
import re

PAGE = pathlib.Path(__file__).parents[2] / "docs/performance.md"
PICTURE = PAGE.with_suffix(".svg")
EVEN, DOUBLING, PITCH = 370, 65, 24  # in pixels


def draw():
    rows = re.findall(r"(?m)^\| \[(.*?)\]\(#.*\) \| ([\d.]+)x \| (.*) \|$", PAGE.read_text())
    bottom = PITCH * (len(rows) + 1)
    yield f'<svg xmlns="http://www.w3.org/2000/svg" width="720" height="{bottom + 30}" '
    yield 'font-family="sans-serif" font-size="13">\n'
    yield '<rect width="100%" height="100%" fill="#fff"/>\n'
    yield f'<text x="{EVEN}" y="16" text-anchor="middle">speed, against the fastest peer</text>\n'
    for doublings in range(-2, 4):
        x, colour = EVEN + doublings * DOUBLING, "#ddd" if doublings else "#333"
        yield f'<path d="M{x} {PITCH}V{bottom}" stroke="{colour}"/>'
        yield f'<text x="{x}" y="{bottom + 18}" text-anchor="middle">{2**doublings:g}x</text>\n'
    for row, (title, figure, peer) in enumerate(rows, 1):
        ratio = float(figure)
        end, y = round(EVEN + math.log2(ratio) * DOUBLING), row * PITCH
        colour = "#2b7bb9" if ratio >= 1 else "#d9622b"
        yield f'<text x="8" y="{y + 16}">{title}</text>'
        yield f'<path d="M{EVEN} {y + 12}H{end}" stroke="{colour}" stroke-width="16"/>'
        yield f'<text x="{max(end, EVEN) + 6}" y="{y + 16}">{figure}x {peer}</text>\n'
    yield "</svg>\n"


if __name__ == "__main__":
    PICTURE.write_text("".join(draw()))
