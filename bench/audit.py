#!/usr/bin/env python3
"""Times `plimsoll audit` on generated logs: four workers, 1,000 tenants, 64 requests in flight on each."""

import argparse
import collections
import json
import os
import random
import subprocess
import tempfile
import time
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path

WORKERS, TENANTS, IN_FLIGHT, FILE_RECORDS = 4, 1_000, 64, 125_000
START, STEP = datetime(2026, 12, 25, tzinfo=UTC), timedelta(milliseconds=10)


def records(worker: int, count: int) -> Iterator[str]:
    generator = random.Random(worker)
    flying: collections.deque[tuple[str, str]] = collections.deque()
    for seq in range(1, count + 1):
        moment = (START + seq * STEP).isoformat(timespec="microseconds").replace("+00:00", "Z")
        if len(flying) < min(IN_FLIGHT, count - seq):
            subject = (
                f'"id":"{generator.getrandbits(128):032x}","tenant":"tenant-{generator.randrange(TENANTS)}",'
                f'"key_id":"prod","fingerprint":"{"f7" * 16}","prompt_tokens":400,"model":"smollm2"'
            )
            flying.append((subject, moment))
            event = f'"admit",{subject}'
        elif flying:
            subject, admitted = flying.popleft()
            event = (
                f'"end",{subject},"admitted":"{admitted}","cached_tokens":32,"completion_tokens":50,'
                '"outcome":"length","queue_ms":2,"first_token_ms":19,"total_ms":440,"cache_seconds":300'
            )
        else:
            event = '"canary","passed":1'
        yield f'{{"v":1,"time":"{moment}","event":{event},"worker":"node-{worker}","run":"{worker:016x}","seq":{seq}}}\n'


def write_logs(folder: Path, count: int) -> list[Path]:
    """The newest file comes first, as with logrotate's names."""
    logs = []
    for worker in range(WORKERS):
        lines = records(worker, count // WORKERS)
        for first in range(0, count // WORKERS, FILE_RECORDS):
            logs.append(folder / f"{worker}-{first}")
            with logs[-1].open("w") as log:
                log.writelines(line for _, line in zip(range(FILE_RECORDS), lines, strict=False))
    return logs[::-1]


def measure(command: list[str | Path], count: int) -> str:
    """The kernel's peak for a child is never below this script's own memory, so the child's is read as it runs."""
    began, peak = time.monotonic(), 0
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(command, stdout=output)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            status = Path(f"/proc/{process.pid}/status").read_text().splitlines()
            peak = max([peak, *(int(line.split()[1]) for line in status if line.startswith("VmHWM"))])
            time.sleep(0.005)
        elapsed, process.returncode = time.monotonic() - began, os.waitstatus_to_exitcode(ended[1])
        output.seek(0)
        assert process.returncode == 0 and json.load(output)["records"] == count // WORKERS * WORKERS
    used = ended[2]
    memory = f"{peak * 1024 / 1e6:.1f} MB (the kernel's bound: {used.ru_maxrss * 1024 / 1e6:.1f})"
    return f"{used.ru_utime:.2f} s user + {used.ru_stime:.2f} s system, {elapsed:.2f} s elapsed, {memory}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plimsoll", type=Path, help="a release build of the command")
    parser.add_argument("--records", type=int, nargs="+", default=[1_000_000, 10_000_000])
    args = parser.parse_args()
    for count in args.records:
        with tempfile.TemporaryDirectory() as folder:
            logs = write_logs(Path(folder), count)
            print(f"{count:,} records, {sum(log.stat().st_size for log in logs) / 1e6:,.0f} MB in {len(logs)} files")
            period = [f"--from={START.isoformat()}", f"--to={(START + count * STEP).isoformat()}", "--json"]
            for question in ("usage", "exposure"):
                print(f"  {question}: {measure([args.plimsoll, 'audit', question, *logs, *period], count)}", flush=True)


if __name__ == "__main__":
    main()
