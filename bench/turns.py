#!/usr/bin/env python3
"""Compares two CPU binaries' speeds over HTTP.

A shared host drifts by more than most differences. So the two take turns on each row, and the figure
is the median ratio of neighbouring turns.
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import quantiles

from rows import ROWS, THREADS, Row, over_http, rate

sys.path[:0] = [str(Path(__file__).parents[1] / "tests" / folder) for folder in ("acceptance", "clients")]
from harness import Client

from servers import serve

FLAGS = ["--threads", str(THREADS)]


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("first", type=Path)
    parser.add_argument("second", type=Path)
    parser.add_argument("--rounds", type=int, default=9)
    return parser


def ratios(first: Path, second: Path, rows: list[Row], rounds: int) -> Iterator[list[float]]:
    """For each row, the quartiles of the second's speed over the first's."""
    with serve(first, FLAGS, {}) as one, serve(second, FLAGS, {}) as other:
        engines = [over_http(Client(server.url, server.key)) for server in (one, other)]
        for row in rows:
            turns = [[rate(engine, row) for engine in engines] for _ in range(rounds)]
            yield quantiles([after / before for before, after in turns], method="inclusive")


def show(row: Row, quartiles: list[float]) -> None:
    low, middle, high = quartiles
    print(f"{row.name:20}{middle:.2f} ({low:.2f} to {high:.2f})", flush=True)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--row", action="append", choices=[row.name for row in ROWS], help="by default, all")
    args = parser.parse_args()
    rows = [row for row in ROWS if not args.row or row.name in args.row]
    print("the second's speed over the first's: median (quartiles)")
    for row, quartiles in zip(rows, ratios(args.first, args.second, rows, args.rounds), strict=True):
        show(row, quartiles)


if __name__ == "__main__":
    main()
