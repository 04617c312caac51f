"""Requires two servers to give the same bits: the first one request at a time, the second in a crowd.

It imports from the acceptance scripts, which must be on PYTHONPATH.
"""

import argparse
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from harness import TEXT, Client, Json, run

# They cross pages, chunks and attention's segments, and together they overfill a pool of one window.
LENGTHS = [1, 17, 130, 250, 257, 505]


def request(length: int) -> Json:
    prompt = random.Random(length).choices(range(20, 110), k=length)
    sampling = {"temperature": length % 2, "top_p": 0.9, "seed": length}
    return {"prompt": prompt, "max_tokens": 14, "ignore_eos": True, "logprobs": 3, "return_token_ids": True, **sampling}


def answer(api: Client, body: Json) -> Json:
    choice = api.post(TEXT, **body)["choices"][0]
    assert len(choice["logprobs"]["token_logprobs"]) == body["max_tokens"], "log-probabilities are missing"
    return choice["token_ids"], choice["logprobs"]


def compare(first: Client, second: Client, requests: list[Json]) -> None:
    wanted = [answer(first, request(len(body["prompt"]))) for body in requests]
    with ThreadPoolExecutor(len(requests)) as pool:
        found = list(pool.map(partial(answer, second), requests))
    differing = [len(body["prompt"]) for body, a, b in zip(requests, wanted, found, strict=True) if a != b]
    assert not differing, f"the answers to prompts of {differing} tokens differ"


def both_give_the_same_bits(first: Client, second: Client) -> None:
    compare(first, second, [request(length) for length in LENGTHS])


def a_hand_off_changes_no_bit(prefill: Client, decode: Client) -> None:
    requests = [request(length) for length in LENGTHS[2:]]
    for body in requests:
        body["kv_transfer_params"] = prefill.post(TEXT, **body | {"max_tokens": 1})["kv_transfer_params"]
    compare(prefill, decode, requests)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("urls", nargs=2)
    parser.add_argument("--hand-off", action="store_true", help="the first prefills for the second")
    args = parser.parse_args()
    run([a_hand_off_changes_no_bit if args.hand_off else both_give_the_same_bits], *map(Client, args.urls))
