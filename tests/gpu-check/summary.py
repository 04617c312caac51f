"""Holds the timings to their targets, and prints them."""

from collections import Counter
from dataclasses import dataclass

from host import Json
from shapes import SHAPES, Sizes

TARGET_MODEL = "llama-8b"


@dataclass(frozen=True)
class Target:
    what: str
    measured: float
    limit: float
    met: bool


def targets(ours: Json, theirs: Json, sizes: Sizes) -> list[Target]:
    """The targets for which this run has the figures."""
    timed, shape = ours.get(TARGET_MODEL), SHAPES[TARGET_MODEL]
    if not timed:
        return []
    ready = timed["seconds_to_ready"] - timed["seconds_loading"]
    found = [Target("seconds to ready, beyond loading the weights", ready, 5, ready < 5)]
    if theirs:
        rates, card, tokens = timed["tokens_per_second"], theirs["card"], sizes.prefill_tokens
        decode = rates["decode"] * shape.decode_bytes / card["copy_bytes_per_second"]
        prefill = rates["prefill"] / tokens * shape.prefill_flops(tokens) / card["matmul_flops_per_second"]
        found.append(Target("batch-1 decode, share of the copy bandwidth", decode, 0.75, decode >= 0.75))
        found.append(Target(f"{tokens}-token prefill, share of the matmul rate", prefill, 0.5, prefill >= 0.5))
    return found


def print_summary(report: Json, ours: Json, theirs: Json, judged: list[Target]) -> None:
    details = [step["detail"] for step in report["steps"] if isinstance(step["detail"], dict)]
    hardware = next((detail["hardware"] for detail in details if "hardware" in detail), "device not named")
    print(f"\n{hardware}; revision {report['revision']}, profile {report['profile']}")
    if report["simulated"]:
        print("REHEARSAL on the simulator, with PyTorch on the CPU: no figure below is a GPU's.")
    if theirs:
        copy, matmul = theirs["card"]["copy_bytes_per_second"], theirs["card"]["matmul_flops_per_second"]
        print(f"copy {copy / 1e12:.3g} TB/s (read and written); bf16 matmul {matmul / 1e12:.3g} TFLOP/s")
    print(f"\n{'tokens a second':28}{'Plimsoll':>12}{'PyTorch':>12}{'ratio':>8}")
    for model, timed in ours.items():
        for row, rate in timed["tokens_per_second"].items() if timed else ():
            other = theirs and theirs["tokens_per_second"][model][row]
            beside = f"{other:12.1f}{rate / other:8.2f}" if other else ""
            print(f"{model + ' ' + row:28}{rate:12.1f}{beside}")
    print(f"\ntargets for {TARGET_MODEL} on an H100: {len(judged)} of 3 judged")
    for target in judged:
        print(f"{'met' if target.met else 'MISSED':7} {target.what}: {target.measured:.3f} against {target.limit}")
    outcomes = Counter(step["outcome"].lower() for step in report["steps"])
    print(f"\n{', '.join(f'{count} {outcome}' for outcome, count in outcomes.items())} in {report['seconds']} s")
