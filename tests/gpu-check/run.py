#!/usr/bin/env python3
"""Checks and times the packed binaries on this host's GPU. Needs no network and no Rust.

Exits with 1 if a step failed, or else with 3 if a target was missed.
"""

import argparse
import json
import os
import secrets
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from host import HERE, Command, Failed, Host, Json, Skipped, Step
from shapes import FULL, REHEARSAL, SHAPES, Sizes
from summary import Target, print_summary, targets

FIXTURES = HERE / "bin/fixture-gpu"
# One of each kind of attention and feed-forward block.
KINDS = ["llama", "qwen3_moe", "glm_fp8"]
SANITIZERS = ["memcheck", "racecheck", "synccheck", "initcheck"]
# So that a slow benchmark cannot use up the time of the checks that follow it.
TIMING_SECONDS = 120


def weights(fixture: str) -> list[str]:
    return ["--weights", str(HERE / "reference" / fixture.removesuffix("_f32"))]


def selftest(host: Host, command: Command, fixture: str = "") -> Json:
    result = json.loads(host.output([*command, "--json"], fixture))
    return {"hardware": result["hardware"], "errors": {row["kernel"]: row["error"] for row in result["kernels"]}}


def parity(host: Host, fixture: str) -> str:
    flags = [f"{weights(fixture)[1]}/expected.json", *(["--f32"] if fixture.endswith("_f32") else [])]
    with host.serving([FIXTURES, "serve", *weights(fixture)], fixture) as url:
        return host.output([sys.executable, HERE / "acceptance/parity.py", url, *flags])


def non_interference(host: Host, fixture: str) -> str:
    alice, bob = secrets.token_hex(24), secrets.token_hex(24)
    with tempfile.NamedTemporaryFile("w") as keys:
        print(f"alice {alice}\nbob {bob}", file=keys, flush=True)
        with host.serving([FIXTURES, "serve", *weights(fixture), "--keys", keys.name], fixture) as url:
            script = HERE / "acceptance/isolation.py"
            return host.output([sys.executable, script, url, "--key", alice, "--other-key", bob])


def sanitize(host: Host, tool: str, fixture: str) -> str:
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
    if host.simulator:
        raise Skipped("compute-sanitizer needs a GPU")
    if not sanitizer:
        raise Skipped("compute-sanitizer is not installed")
    command: Command = [sanitizer, "--tool", tool, "--error-exitcode", "1", FIXTURES, "selftest", *weights(fixture)]
    try:
        return host.output(command, fixture).splitlines()[-1]
    except Failed as error:
        if "Device not supported" in str(error):
            raise Skipped("compute-sanitizer does not support this host's device") from None
        raise


def bench(host: Host, model: str, sizes: Sizes) -> Json:
    decode = f"{sizes.decode_prompt}+{sizes.decode_tokens}"
    rows = {
        "decode": f"1x{decode}",
        "batch_decode": f"{sizes.batch}x{decode}",
        "prefill": f"1x{sizes.prefill_tokens}+0",
    }
    command: Command = [HERE / "bin" / model, "bench", "--random-weights", "--json", "--rounds", str(sizes.rounds)]
    flags = [flag for row in rows.values() for flag in ("--row", row)]
    result = json.loads(
        host.output([*command, *flags], most_seconds=float("inf") if host.simulator else TIMING_SECONDS)
    )
    rates = {name: row["tokens_per_second"] for name, row in zip(rows, result["rows"], strict=True)}
    return {
        "tokens_per_second": rates,
        "seconds_to_ready": result["ready_seconds"],
        "seconds_loading": result["load_seconds"],
    }


def baseline(host: Host, models: list[str]) -> Json:
    if not find_spec("torch"):
        raise Skipped("this Python has no PyTorch, so the card is not measured and no target is judged")
    command: Command = [sys.executable, HERE / "baseline.py", *models, *(["--rehearse"] if host.simulator else [])]
    return json.loads(host.output(command, most_seconds=TIMING_SECONDS))


def checks(host: Host, models: list[str]) -> dict[str, Callable[[], Json]]:
    """Everything that is not timed, and so can share the GPU."""
    families = sorted(folder.name for folder in (HERE / "reference").iterdir())
    found: dict[str, Callable[[], Json]] = {}
    for model in reversed(models):
        found[f"selftest {model}"] = partial(selftest, host, [HERE / "bin" / model, "selftest", "--random-weights"])
    for fixture in [family + precision for family in families for precision in ("", "_f32")]:
        found[f"selftest fixture {fixture}"] = partial(
            selftest, host, [FIXTURES, "selftest", *weights(fixture)], fixture
        )
        found[f"parity {fixture}"] = partial(parity, host, fixture)
    found |= {f"non-interference {kind}": partial(non_interference, host, kind) for kind in KINDS}
    return found | {f"{tool} {kind}": partial(sanitize, host, tool, kind) for tool in SANITIZERS for kind in KINDS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-check.json"), help="rewritten after every step")
    parser.add_argument("--seconds", type=float, default=470, help="steps unfinished by then fail")
    parser.add_argument("--only", default="", help="run the steps whose name contains this")
    parser.add_argument("--simulator", type=Path, help="rehearse with the libcuda.so in this folder")
    args = parser.parse_args()
    if not FIXTURES.is_file():
        parser.error("run the copy of this script that is in the archive from pack.py")
    simulator = args.simulator and args.simulator.resolve()
    if simulator and not (simulator / "libcuda.so").is_file():
        parser.error(f"{simulator} has no libcuda.so: run cargo build -p gpu-sim")
    sizes, models = (REHEARSAL, list(SHAPES)[:1]) if simulator else (FULL, list(SHAPES))
    report = json.loads((HERE / "build.json").read_text()) | {"simulated": bool(simulator), "sizes": asdict(sizes)}
    report["steps"] = []
    writing, start = threading.Lock(), time.monotonic()

    def record(step: Step) -> None:
        with writing:
            reason = "" if step.outcome == "passed" else f": {step.detail}"
            print(f"{step.outcome:7} {step.seconds:6.1f} s  {step.name}{reason}", flush=True)
            report["steps"].append(asdict(step))
            args.report.write_text(json.dumps(report, indent=1))

    host = Host(start + args.seconds, simulator, record)

    def attempt(name: str, work: Callable[[], Json]) -> Json:
        return host.step(name, work) if args.only in name else None

    ours = {model: attempt(f"bench {model}", partial(bench, host, model, sizes)) for model in models}
    theirs = attempt("bench PyTorch", partial(baseline, host, models))
    untimed = checks(host, models)
    with ThreadPoolExecutor(min(6, os.cpu_count() or 1)) as pool:
        list(pool.map(attempt, untimed, untimed.values()))
    if not host.steps:
        parser.error(f"no step's name contains {args.only!r}")

    judged: list[Target] = [] if simulator else targets(ours, theirs, sizes)
    report |= {"targets": [asdict(target) for target in judged], "seconds": round(time.monotonic() - start)}
    args.report.write_text(json.dumps(report, indent=1))
    print_summary(report, ours, theirs, judged)
    if any(step.outcome == "FAILED" for step in host.steps):
        sys.exit(1)
    sys.exit(0 if all(target.met for target in judged) else 3)


if __name__ == "__main__":
    main()
