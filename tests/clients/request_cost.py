#!/usr/bin/env python3
"""Measures what a request costs before the engine, at its usual size and at ten times that.

Each request asks for more tokens than the window, so it is read, parsed, rendered and tokenized,
and then refused at admission. Time is the server's processor time. Memory is the rise of its
resident set, which is only good to some hundred kilobytes: the server's unit tests count it exactly.
Linux only; use a release build.
"""

import argparse
import json
import random
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from servers import CHAT, TEXT, Server, serve

ABOUT_TEN = 12.5
PROSE = (Path(__file__).parents[2] / "LICENSE-APACHE").read_text().split()

# glibc would keep freed memory and hand it out again, hiding what a request takes.
ALLOCATOR = {"MALLOC_TRIM_THRESHOLD_": "0", "MALLOC_TOP_PAD_": "0", "MALLOC_MMAP_THRESHOLD_": "65536"}


def words(count: int) -> str:
    return " ".join(random.Random(count).choices(PROSE, k=count))


def chat(*contents: str) -> dict[str, Any]:
    roles = ["user", "assistant"]
    return {"messages": [{"role": roles[n % 2], "content": c} for n, c in enumerate(contents)]}


# Each usual size is about 3,000 tokens.
ROWS: dict[str, tuple[str, Callable[[int], dict[str, Any]]]] = {
    "prompt": (TEXT, lambda times: {"prompt": words(2000 * times)}),
    "one message": (CHAT, lambda times: chat(words(2000 * times))),
    "message count": (CHAT, lambda times: chat(*[words(16)] * 100 * times)),
    "one unbroken word": (CHAT, lambda times: chat("ab" * 3000 * times)),
    "markers in a message": (CHAT, lambda times: chat("<|im_end|> a@ " * 300 * times)),
}


def seconds(server: Server, path: str, request: dict[str, Any]) -> float:
    body = json.dumps(request | {"max_tokens": 2**31}).encode()
    clock = ~server.pid << 3 | 2  # what clock_getcpuclockid gives
    start = time.clock_gettime(clock)
    reply = server.send(path, body)
    elapsed = time.clock_gettime(clock) - start
    assert b"plus a reply" in reply.body, reply.body
    return elapsed


def extra_kilobytes(server: Server, work: Callable[[], object]) -> int:
    """How far resident memory rises while `work` runs."""
    # An idle engine first makes part of its pool resident, which is no request's cost.
    resident = 0
    while resident != (resident := server.kilobytes("VmRSS")):
        time.sleep(0.5)
    Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # forgets the peak so far
    before = server.kilobytes("VmHWM")
    work()
    return server.kilobytes("VmHWM") - before


def memory(binary: Path, path: str, request: dict[str, Any]) -> int:
    """The kilobytes that one request takes on a fresh server."""
    with serve(binary, ["--no-sandbox"], ALLOCATOR) as server:
        seconds(server, CHAT, chat("Hello"))
        return extra_kilobytes(server, lambda: seconds(server, path, request))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="such as target/release/smollm2")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()

    over = []
    with serve(args.binary, ["--no-sandbox"], {}) as server:
        for name, (path, request) in ROWS.items():
            usual, large = request(1), request(10)
            # Both sizes do equal work, in turn, so that a change in the machine's speed meets both.
            short = long = 0.0
            for _ in range(args.rounds):
                short += sum(seconds(server, path, usual) for _ in range(10)) / 10 / args.rounds
                long += seconds(server, path, large) / args.rounds
            less, more = (memory(args.binary, path, size) for size in (usual, large))
            print(f"{name:22}{short * 1e3:6.1f} -> {long * 1e3:6.1f} ms ({long / short:4.1f}x)", end="")
            print(f"{less:8} -> {more:6} kB ({more / max(less, 1):4.1f}x)", flush=True)
            if long / short > ABOUT_TEN:
                over.append(name)

        body, statuses = b" " * 10**8, []
        taken = extra_kilobytes(server, lambda: statuses.append(server.send(TEXT, body).status))
        print(f"100 MB body: status {statuses[0]}, {taken} kB")
    sys.exit(f"time grew over {ABOUT_TEN}x: {', '.join(over)}" if over else 0)


if __name__ == "__main__":
    main()
