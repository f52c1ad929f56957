"""Draws a stock checkpoint's timeline above one of runsnap's, as SVG on standard output.

Usage: draw_timelines.py TITLE STOCK.json RUNSNAP.json. `scripts/bench --timelines` writes both files.
"""

import json
import sys
from html import escape
from pathlib import Path

WIDTH, LEFT, RIGHT, ROW = 880, 170, 70, 22
# Each row's label, its colour, and the slices that it shows: by the start of their track, and by name.
ROWS = [
    ("GPU checkpoint", "#5b9a1b", [("CUDA", "checkpoint")]),
    ("hashing", "#7d5bbe", [("hashing", "read and hash"), ("GPU memory", "hash and store")]),
    ("writing and syncing", "#2f7ed8", [("storage", "write"), ("sync", "sync")]),
]

Slice = tuple[str, str, float, float]


def read_slices(path: str) -> list[Slice]:
    events = json.loads(Path(path).read_text())["traceEvents"]
    return [(e["cat"], e["name"], e["ts"] / 1e6, (e["ts"] + e["dur"]) / 1e6) for e in events if e["ph"] == "X"]


def merged(spans: list[tuple[float, float]], gap: float) -> list[tuple[float, float]]:
    result: list[tuple[float, float]] = []
    for start, end in sorted(spans):
        if result and start <= result[-1][1] + gap:
            result[-1] = (result[-1][0], max(end, result[-1][1]))
        else:
            result.append((start, end))
    return result


def text(x: float, y: float, content: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(content)}</text>'


def main() -> None:
    title, stock, ours = sys.argv[1:]
    sides = [("stock runsc", read_slices(stock)), ("runsnap", read_slices(ours))]
    longest = max(end for _, slices in sides for *_, end in slices)
    scale = (WIDTH - LEFT - RIGHT) / longest
    shapes, y = [text(12, 22, title, 'font-weight="bold"')], 36
    for name, slices in sides:
        total = max(end for *_, end in slices)
        shapes.append(text(12, y + 16, f"{name}: {total:.1f} s", 'font-weight="bold"'))
        y += ROW
        for label, colour, kinds in ROWS:
            spans = [(a, b) for track, step, a, b in slices if any(track.startswith(t) and step == s for t, s in kinds)]
            shapes += [text(24, y + 14, label)] if spans else []
            for start, end in merged(spans, gap=1 / scale):
                place = f'x="{LEFT + start * scale:.1f}" y="{y + 2}" width="{(end - start) * scale:.1f}" height="16"'
                shapes.append(f'<rect {place} fill="{colour}"/>')
            y += ROW if spans else 0
        y += 8
    for second in range(0, int(longest) + 1, max(1, int(longest) // 10)):
        x = LEFT + second * scale
        shapes.insert(0, f'<path d="M{x:.0f} 56V{y}" stroke="#ddd"/>')
        shapes.append(text(x, y + 16, f"{second} s", 'text-anchor="middle" fill="#666"'))
    size = f'width="{WIDTH}" height="{y + 28}"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">')
    print('<rect width="100%" height="100%" fill="#fff"/>', *shapes, "</svg>", sep="\n")


if __name__ == "__main__":
    main()
