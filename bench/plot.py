#!/usr/bin/env python3
"""Draw the README's table of speeds, so that the picture and the figures cannot differ.

plot.py > docs/speed.svg
"""

import re
from html import escape
from pathlib import Path

README = Path(__file__).resolve().parent.parent / "README.md"
ENGINES = {"llama.cpp": "#9aa3ad", "Stoker": "#d9541e"}
WIDTH, MARGIN, LONGEST_BAR, BAR_HEIGHT, GROUP_HEIGHT = 720, 16, 440, 16, 66
BARS_START = 90


def read_rows() -> list[tuple[str, list[int]]]:
    rows = re.findall(r"^\| (.+) \| ([\d,]+) \| ([\d,]+) \|$", README.read_text(encoding="utf-8"), re.M)
    return [(work, [int(speed.replace(",", "")) for speed in speeds]) for work, *speeds in rows]


def text(x: float, y: float, words: str, weight: str = "normal") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" font-weight="{weight}">{escape(words)}</text>'


def main() -> None:
    rows = read_rows()
    unit = LONGEST_BAR / max(ours / theirs for _, (theirs, ours) in rows)
    height = len(rows) * GROUP_HEIGHT + MARGIN
    print(f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}"')
    print(' font-family="sans-serif" font-size="13" fill="#1f2328">')
    print(f'<rect width="{WIDTH}" height="{height}" fill="white"/>')
    for group, (work, speeds) in enumerate(rows):
        top = MARGIN + group * GROUP_HEIGHT
        print(text(MARGIN, top + 8, work, "bold"))
        for place, ((engine, colour), speed) in enumerate(zip(ENGINES.items(), speeds, strict=True), 1):
            y, ratio = top + place * (BAR_HEIGHT + 2) - 4, speed / speeds[0]
            size = f'width="{ratio * unit:.0f}" height="{BAR_HEIGHT}"'
            print(text(MARGIN, y + 12, engine))
            print(f'<rect x="{BARS_START}" y="{y}" {size} fill="{colour}"/>')
            label = f"{speed:,} tok/s" + (f" ({ratio:.1f} times)" if place > 1 else "")
            print(text(BARS_START + ratio * unit + 6, y + 12, label))
    print("</svg>")


if __name__ == "__main__":
    main()
