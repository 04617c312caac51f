#!/usr/bin/env python3
"""Parity at other dimensions than the stored checkpoints', on the CPU and on the GPU simulator.

For each family it draws a checkpoint, and hands it to check_checkpoints.py. Run it after tests/run,
with a Python that has torch and transformers.
"""

import argparse
import sys
from pathlib import Path

import transformers

import make_reference
from check_checkpoints import DEVICES, WORK, check


def draw(family: str, variant: int) -> Path:
    """Writes a checkpoint and its expected answers."""
    folder = WORK / f"{family}_{variant}"
    options = argparse.Namespace(family=family, out_dir=folder, seed=variant, prompt_seed=None, variant=variant)
    make_reference.make_tiny(options)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", type=int, nargs="+", help="any numbers above 0: each selects dimensions")
    variants = parser.parse_args().variants
    transformers.logging.set_verbosity_error()
    folders = [draw(family, variant) for variant in variants for family in make_reference.FAMILIES]
    sys.exit(not check(folders, list(DEVICES), "dev"))


if __name__ == "__main__":
    main()
