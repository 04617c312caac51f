#!/usr/bin/env python3
"""Builds the H100 binaries and packs them, stripped, with the small checkpoints and the scripts."""

import argparse
import json
import lzma
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from shapes import SHAPES

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
FEATURES = {"plimsoll-e2e": "gpu", "smollm2": "cuda", "llama": "cuda"}
LIMIT_BYTES = 40 << 20
# The binaries are mostly the same code, so the dictionary must reach back over a whole one.
COMPRESSION = [{"id": lzma.FILTER_X86}, {"id": lzma.FILTER_LZMA2, "preset": 2, "dict_size": 64 << 20}]


def build(profile: str) -> list[Path]:
    command = [os.environ.get("CARGO", "cargo"), "build", "--profile", profile]
    command += ["--message-format", "json-render-diagnostics"]
    for package, feature in FEATURES.items():
        command += ["--package", package, "--features", f"{package}/{feature}"]
    for binary in ["fixture-gpu", *SHAPES]:
        command += ["--bin", binary]
    built = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=False)
    if built.returncode:
        sys.exit("the build failed")
    messages = map(json.loads, built.stdout.splitlines())
    return [Path(message["executable"]) for message in messages if message.get("executable")]


def gather(binaries: list[Path], folder: Path) -> None:
    (folder / "bin").mkdir(parents=True)
    for binary in binaries:
        subprocess.run(["strip", "-o", folder / "bin" / binary.name, binary], check=True)
    for script in HERE.glob("*.py"):
        if script.name != "pack.py":
            shutil.copy(script, folder)
    shutil.copytree(HERE.parent / "acceptance", folder / "acceptance", ignore=shutil.ignore_patterns("__pycache__"))
    for weights in HERE.parent.glob("reference/*/model.safetensors"):
        shutil.copytree(weights.parent, folder / "reference" / weights.parent.name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", default="release", help="cargo's profile; use dev only to rehearse")
    parser.add_argument("--out", type=Path, default=ROOT / "target/gpu-check.tar.xz")
    args = parser.parse_args()
    binaries = build(args.profile)
    describe = ["git", "describe", "--always", "--dirty"]
    revision = subprocess.run(describe, cwd=ROOT, capture_output=True, text=True, check=False).stdout
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary) / "gpu-check"
        gather(binaries, folder)
        (folder / "build.json").write_text(json.dumps({"profile": args.profile, "revision": revision.strip()}))
        with lzma.open(args.out, "wb", filters=COMPRESSION) as xz, tarfile.open(fileobj=xz, mode="w|") as tar:
            tar.add(folder, folder.name)
    size = args.out.stat().st_size
    print(f"{args.out}: {size / 2**20:.1f} MiB")
    if size > LIMIT_BYTES:
        sys.exit(f"that is over the limit of {LIMIT_BYTES >> 20} MiB")


if __name__ == "__main__":
    main()
