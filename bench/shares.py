#!/usr/bin/env python3
"""Compares the shares of the machine's limits that two CPU binaries reach.

A shared host's limits drift by more than two models differ. So the two take turns on each row, and
the figure is the median ratio of neighbouring turns, in which the limits cancel.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import quantiles

from rows import ROWS, THREADS, over_http, rate

sys.path[:0] = [str(Path(__file__).parents[1] / "tests" / folder) for folder in ("acceptance", "clients")]
from harness import Client, Json

from servers import serve

FLAGS = ["--threads", str(THREADS)]


def report(binary: Path) -> Json:
    """What the binary's own `bench` says of the rows."""
    shapes = ",".join(f"{row.batch}x{row.prompt}+{row.output}" for row in ROWS)
    return json.loads(subprocess.check_output([binary, "bench", *FLAGS, "--json", "--rounds", "1", "--row", shapes]))


def least_seconds(row: Json, peak: Json) -> float:
    """A token's time, if the slower of memory and arithmetic ran at its peak."""
    return max(row[kind] / peak[kind] for kind in peak) / row["tokens_per_second"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=Path)
    parser.add_argument("second", type=Path)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    reports = [report(args.first), report(args.second)]
    with serve(args.first, FLAGS, {}) as first, serve(args.second, FLAGS, {}) as second:
        engines = [over_http(Client(server.url, server.key)) for server in (first, second)]
        print("the second's share over the first's: median (quartiles)")
        for index, row in enumerate(ROWS):
            costs = [least_seconds(one["rows"][index], reports[0]["peak"]) for one in reports]
            ratios = []
            for _ in range(args.rounds):
                shares = [rate(engine, row) * cost for engine, cost in zip(engines, costs, strict=True)]
                ratios.append(shares[1] / shares[0])
            low, middle, high = quantiles(ratios)
            print(f"{row.name:20}{middle:.2f} ({low:.2f} to {high:.2f})", flush=True)


if __name__ == "__main__":
    main()
