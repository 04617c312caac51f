"""The benchmark's rows, and how a server is timed on one."""

import random
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "acceptance"))
from harness import TEXT, Client, equal

THREADS = 2
Generate = Callable[[list[list[int]], int], None]


@dataclass(frozen=True)
class Row:
    name: str
    prompt: int
    output: int  # 0 measures prefill
    batch: int
    target: float


ROWS = [
    Row("decode, 1 stream", 8, 128, 1, 1.7),
    Row("decode, 16 streams", 128, 64, 16, 1.6),
    Row("decode after 4,096", 4096, 256, 1, 2.0),
    Row("prefill 512", 512, 0, 1, 1.1),
    Row("prefill 4,096", 4096, 0, 1, 1.1),
]


def rate(generate: Generate, row: Row) -> float:
    """Tokens a second, on fresh prompts so that no cache helps."""

    def seconds(tokens: int) -> float:
        prompts = [random.choices(range(100, 40_000), k=row.prompt) for _ in range(row.batch)]
        start = time.perf_counter()
        generate(prompts, tokens)
        return time.perf_counter() - start

    if row.output == 0:
        return row.batch * row.prompt / seconds(1)
    return row.batch * row.output / (seconds(row.output + 1) - seconds(1))


def over_http(api: Client) -> Generate:
    def one(tokens: int, prompt: list[int]) -> None:
        reply = api.post(TEXT, prompt=prompt, max_tokens=tokens, temperature=0, ignore_eos=True)
        equal(reply["usage"]["completion_tokens"], tokens)

    def generate(prompts: list[list[int]], tokens: int) -> None:
        with ThreadPoolExecutor(len(prompts)) as pool:
            list(pool.map(partial(one, tokens), prompts))

    return generate
