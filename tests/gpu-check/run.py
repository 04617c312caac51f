#!/usr/bin/env python3
"""Checks and times the packed binaries on this host's GPU. Needs no network and no Rust.

Exits with 1 if a step failed or was unfinished, or if none passed; or else with 3 if a target was missed.
"""

import argparse
import json
import math
import os
import signal
import sys
import time
from dataclasses import asdict
from pathlib import Path

from host import SWITCHES, Host
from schedule import Schedule
from shapes import FULL, REHEARSAL
from steps import Step, add_selection, catalogue, listing, select
from summary import Report

HERE = Path(__file__).resolve().parent
SIMULATOR_PATIENCE = 20


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError("expected a number above zero")
    return float(text)


def arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add_selection(parser)
    parser.add_argument("--report", type=Path, default=Path("gpu-check.json"), help="rewritten after every step")
    parser.add_argument("--seconds", type=positive, default=470, help="the whole run's limit")
    parser.add_argument(
        "--patience", type=positive, help=f"multiplies each step's limit ({SIMULATOR_PATIENCE} in a rehearsal)"
    )
    parser.add_argument("--without", nargs="+", action="extend", default=[], choices=SWITCHES, help="in every step")
    parser.add_argument("--checkout", type=Path, help="has the small checkpoints, if the archive does not")
    parser.add_argument("--smollm2", type=Path, help="SmolLM2-135M-Instruct's checkpoint, for a step on real weights")
    parser.add_argument("--simulator", type=Path, help="rehearse with the libcuda.so in this folder")
    return parser


def find_checkpoints(steps: list[Step], checkout: Path | None) -> Path:
    """In the archive, or in a checkout: the one given, or one around the working folder or this script."""
    needed = sorted({step.checkpoint for step in steps if step.checkpoint})
    roots = [checkout] if checkout else [Path.cwd(), *Path.cwd().parents, *HERE.parents]
    for folder in [HERE / "reference", *(root / "tests/reference" for root in roots)]:
        if all((folder / name / "expected.json").is_file() for name in needed):
            return folder.resolve()
    raise ValueError(f"the archive has no checkpoints: name in --checkout a checkout that has {', '.join(needed)}")


def prepare(args: argparse.Namespace, steps: list[Step]) -> Host:
    """Whatever is wrong with the command line shows before the card's time is spent."""
    simulator, smollm2 = (folder and folder.resolve() for folder in (args.simulator, args.smollm2))
    if simulator and not (simulator / "libcuda.so").is_file():
        raise ValueError(f"{simulator} has no libcuda.so: run cargo build -p gpu-sim")
    if smollm2 and not (smollm2 / "config.json").is_file():
        raise ValueError(f"{smollm2} has no config.json")
    patience = args.patience or (SIMULATOR_PATIENCE if simulator else 1)
    deadline = time.monotonic() + args.seconds
    return Host(HERE, find_checkpoints(steps, args.checkout), deadline, patience, simulator, smollm2)


def main() -> None:
    parser = arguments()
    args = parser.parse_args()
    if not (HERE / "build.json").is_file():
        parser.error("run the copy of this script that is in the archive from pack.py")
    try:
        build = json.loads((HERE / "build.json").read_text())
        packed = [step for step in catalogue(build["families"]) if step.name in build["packed"]]
        steps = select(packed, args.only, args.skip)
        if args.list:
            return print(listing(steps))
        host = prepare(args, steps)
        sizes = asdict(REHEARSAL if host.simulator else FULL)
        report = Report(args.report, bool(host.simulator), build | {"sizes": sizes})
        args.report.parent.mkdir(parents=True, exist_ok=True)
        report.save()
    except (ValueError, OSError) as error:
        parser.error(str(error))

    # The programs are in sessions of their own, and would go on holding the card.
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, lambda *_: setattr(host, "deadline", -math.inf))
    workers = min(8, len(os.sched_getaffinity(0)))
    Schedule(host, workers, report.add_result, report.add_bisection).run(steps, frozenset(args.without))
    report.print_summary()
    sys.exit(report.status())


if __name__ == "__main__":
    main()
