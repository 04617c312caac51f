#!/usr/bin/env python3
"""Measures what the hand-off adds to the time to first token.

It starts `./split`, and streams fresh prompts in turn through the gateway and straight to the
prefill worker, which then answers as a single worker does. Other arguments go to `./split`.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
# Each is one token.
WORDS = [" red", " blue", " green", " stone", " river", " house", " light", " water"]
TARGET = 0.15


def time_to_first_token(url: str, model: str, tokens: int) -> float:
    body = {
        "model": model,
        "prompt": "".join(random.choices(WORDS, k=tokens)),
        "max_tokens": 2,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    headers = {"content-type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)
    began = time.perf_counter()
    with DIRECT.open(request) as reply:
        events = [(time.perf_counter(), json.loads(e[6:])) for e in reply if e[:7] == b"data: {"]
    if (counted := events[-1][1]["usage"]["prompt_tokens"]) != tokens:
        sys.exit(f"the prompt had {counted} tokens, not {tokens}")
    return next(at for at, event in events if any(c["text"] for c in event["choices"])) - began


def measure(urls: dict[str, str], tokens: int, rounds: int) -> None:
    with DIRECT.open(f"{urls['decode']}/v1/models") as reply:
        model = json.load(reply)["data"][0]["id"]
    routes = {"single worker": urls["prefill"], "with hand-off": urls["gateway"]}
    pairs = [[time_to_first_token(url, model, tokens) for url in routes.values()] for _ in range(rounds + 1)][
        1:
    ]  # The first round warms up.
    with DIRECT.open(f"{urls['decode']}/metrics") as reply:
        counter = next(line for line in reply if line.startswith(b"plimsoll_recomputed_tokens"))
    if recomputed := int(counter.split()[-1]):
        sys.exit(f"decode recomputed {recomputed} tokens, so this did not measure the hand-off")

    print(f"time to first token for {tokens} tokens, median of {rounds} (least to most)")
    for name, times in zip(routes, zip(*pairs, strict=True), strict=True):
        print(f"{name}  {statistics.median(times):.3f} s  ({min(times):.3f} to {max(times):.3f})")
    added = statistics.median(split / single - 1 for single, split in pairs)
    print(f"the hand-off and the gateway add {added:.1%}; the target is at most {TARGET:.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4_096)
    parser.add_argument("--rounds", type=int, default=5)
    args, others = parser.parse_known_args()
    command = [sys.executable, str(Path(__file__).with_name("split")), "--port=0", *others]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as split:
        try:
            if not (split.stdout and (line := split.stdout.readline())):
                sys.exit("the deployment did not start")
            measure(json.loads(line), args.tokens, args.rounds)
        finally:
            split.terminate()


if __name__ == "__main__":
    main()
