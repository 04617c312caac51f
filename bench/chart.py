#!/usr/bin/env python3
"""Draws docs/performance.svg from the first table of docs/performance.md."""

from html import escape
from itertools import dropwhile, takewhile
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"
COLOURS = ["#1f6feb", "#8c959f", "#d0a215"]
LEFT, LONGEST, BAR, GAP, TOP = 230, 400, 16, 14, 56


def table() -> list[list[str]]:
    """The heading, then the rows, as cells."""
    lines = (DOCS / "performance.md").read_text().splitlines()
    rows = takewhile(lambda line: line.startswith("|"), dropwhile(lambda line: not line.startswith("|"), lines))
    return [[cell.strip(" *") for cell in row.strip("|").split("|")] for row in rows if "---" not in row]


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{BAR - 2}" fill="{colour}"/>'


def main() -> None:
    heading, *rows = table()
    parts = [text(LEFT, 18, "Tokens a second; each group is scaled to its fastest")]
    for index, (name, colour) in enumerate(zip(heading[1:], COLOURS, strict=False)):
        parts += [bar(LEFT + 130 * index, 28, BAR, colour), text(LEFT + 130 * index + 22, 40, name)]
    y = TOP
    for name, *cells in rows:
        speeds = [float(cell.replace(",", "")) for cell in cells[: len(COLOURS)]]
        parts.append(text(LEFT - 10, y + 2 * BAR - 5, name, "end"))
        for speed, colour in zip(speeds, COLOURS, strict=True):
            width = LONGEST * speed / max(speeds)
            parts += [bar(LEFT, y, width, colour), text(LEFT + width + 6, y + 12, f"{speed:,.0f}")]
            y += BAR
        y += GAP
    size = f'width="{LEFT + LONGEST + 60}" height="{y}"'
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    (DOCS / "performance.svg").write_text("\n".join([svg, f'<rect {size} fill="white"/>', *parts, "</svg>\n"]))


if __name__ == "__main__":
    main()
