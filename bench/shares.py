#!/usr/bin/env python3
"""Compares the shares of the machine's limits that two CPU binaries reach.

The two take turns on each row, as in turns.py, so that the drifting limits cancel.
"""

import json
import subprocess
from pathlib import Path
from typing import Any

from rows import ROWS
from turns import FLAGS, arguments, ratios, show

Json = dict[str, Any]


def report(binary: Path) -> Json:
    """What the binary's own `bench` says of the rows."""
    shapes = ",".join(f"{row.batch}x{row.prompt}+{row.output}" for row in ROWS)
    return json.loads(subprocess.check_output([binary, "bench", *FLAGS, "--json", "--rounds", "1", "--row", shapes]))


def least_seconds(row: Json, peak: Json) -> float:
    """A token's time, if the slower of memory and arithmetic ran at its peak."""
    return max(row[kind] / peak[kind] for kind in peak) / row["tokens_per_second"]


def main() -> None:
    args = arguments(__doc__).parse_args()
    reports = [report(args.first), report(args.second)]
    print("the second's share over the first's: median (quartiles)")
    for index, quartiles in enumerate(ratios(args.first, args.second, ROWS, args.rounds)):
        first, second = (least_seconds(one["rows"][index], reports[0]["peak"]) for one in reports)
        show(ROWS[index], [ratio * second / first for ratio in quartiles])


if __name__ == "__main__":
    main()
