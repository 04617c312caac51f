"""Split workers and plain replicas behind the real SMG gateway, on the small Llama checkpoint."""

import contextlib
import json
import os
import random
import runpy
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from dialects import CONVERSING, GENERATE, MESSAGES, RUN, to_generate
from servers import CHAT, TARGET, TESTS, TEXT, Server

BINARIES = TARGET / "debug"
SPLIT = TESTS.parent / "models" / "smollm2" / "split"
SCRIPT = runpy.run_path(str(SPLIT))
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
TENANTS = {"alice": "", "bob": "", "flood": "running=1 queued=1"}


def environment(deployment: str) -> dict[str, str]:
    return os.environ | {
        "FIXTURE": deployment,
        "PLIMSOLL_WEIGHTS": str(TESTS / "reference" / "llama"),
        "PLIMSOLL_THREADS": "1",
        "PLIMSOLL_SERVED_MODEL_NAME": "llama,owner/llama",
        "PLIMSOLL_TICKET_LIFETIME": "10m",
        # Where Cargo leaves the GPU simulator.
        "LD_LIBRARY_PATH": str(BINARIES / "deps"),
    }


def words(seed: int, count: int) -> str:
    """Text of about two tokens a word."""
    return " ".join(random.Random(seed).choices("abcdefghijklmnopqrstuvwxyz", k=count))


def request(url: str, path: str, tenant: str, body: dict[str, Any]) -> urllib.request.Request:
    headers = {"content-type": "application/json", "authorization": f"Bearer key-of-the-{tenant}"}
    fields = {"model": "llama", "temperature": 0, "max_tokens": 6} | body
    return urllib.request.Request(url + path, json.dumps(fields).encode(), headers)


def post(url: str, path: str, tenant: str = "alice", /, **body: Any) -> tuple[int, str]:
    try:
        with DIRECT.open(request(url, path, tenant, body), timeout=600) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def answer(url: str, path: str, **body: Any) -> dict[str, list[Any]]:
    """Every choice's text and log-probabilities, however a stream happened to be cut."""
    status, text = post(url, path, **body)
    assert status == 200, text
    lines = [line[6:] for line in text.splitlines() if line.startswith("data: {")]
    found: dict[str, list[Any]] = {}
    for reply in map(json.loads, lines if body.get("stream") else [text]):
        assert "kv_transfer_params" not in reply
        for choice in reply["choices"]:
            message = choice.get("message") or choice.get("delta") or {}
            fields = {"text": choice.get("text") or message.get("content")}
            for name, value in (fields | (choice.get("logprobs") or {})).items():
                found.setdefault(f"{choice['index']} {name}", []).extend(value or [])
    assert found["0 text"]
    return found


def metric(url: str, name: str) -> float:
    with DIRECT.open(f"{url}/metrics") as reply:
        lines = reply.read().decode().splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name + "{"))


def eventually(holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + 120
    while not holds():
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.02)


@contextlib.contextmanager
def running(command: list[Any], deployment: str) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(command, env=environment(deployment), stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextlib.contextmanager
def single(binary: Path, keys: Path) -> Iterator[str]:
    (port,) = SCRIPT["free_ports"]([0])
    command = [binary, "serve", f"--listen=127.0.0.1:{port}", "--keys", keys]
    with running(command, "llama") as process:
        url = f"http://127.0.0.1:{port}"
        SCRIPT["wait"]({"server": process}, lambda: SCRIPT["fetch"](f"{url}/health"))
        yield url


@dataclass
class Site:
    binary: Path
    gateway: str
    prefill: str
    decode: str
    single: str

    def supplied(self) -> tuple[float, float]:
        """The prompt tokens that decode has imported, and that it has recomputed."""
        name = "plimsoll_{}_tokens_total".format
        return metric(self.decode, name("imported")), metric(self.decode, name("recomputed"))

    def every_page_returns(self) -> None:
        workers = (self.prefill, self.decode)
        eventually(lambda: not any(metric(url, "plimsoll_kv_pages_used") for url in workers))


@contextlib.contextmanager
def split_site(binary: Path, keys: Path) -> Iterator[Site]:
    command = [sys.executable, SPLIT, "--port=0", "--keys", keys, "--binary", binary]
    # One after the other, so that they cannot choose the same free port.
    with single(binary, keys) as alone, running(command, "llama_split") as process:
        assert process.stdout
        urls = json.loads(process.stdout.readline())
        yield Site(binary, single=alone, **urls)
    assert process.returncode == 0
    for url in urls.values():
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", urllib.parse.urlsplit(url).port))


@pytest.fixture(scope="module")
def tenants(tmp_path_factory: pytest.TempPathFactory) -> Path:
    path = tmp_path_factory.mktemp("gateway") / "keys"
    path.write_text("".join(f"{name} key-of-the-{name} {more}\n" for name, more in TENANTS.items()))
    return path


@pytest.fixture(scope="module")
def site(tenants: Path) -> Iterator[Site]:
    with split_site(BINARIES / "fixture-cpu", tenants) as site:
        yield site


def hands_off_bit_for_bit(site: Site, seed: int, count: int, stream: bool) -> None:
    options = {"stream": stream} | ({"stream_options": {"include_usage": True}} if stream else {})
    messages = [{"role": "user", "content": words(seed, count)}]
    requests: list[tuple[str, dict[str, Any]]] = [
        (TEXT, {"prompt": words(seed + 1, count), "logprobs": 3}),
        (CHAT, {"messages": messages, "logprobs": True, "top_logprobs": 3}),
    ]
    for path, body in requests:
        body |= options | {"temperature": 0.8, "seed": seed}
        imported, recomputed = site.supplied()
        assert answer(site.gateway, path, **body) == answer(site.single, path, **body)
        site.every_page_returns()
        assert site.supplied()[0] >= imported + count and site.supplied()[1] == recomputed


@pytest.mark.parametrize("stream", [False, True])
def test_a_handed_off_answer_equals_the_single_workers(site: Site, stream: bool) -> None:
    hands_off_bit_for_bit(site, 10 + 10 * stream, 400, stream)


def test_the_same_holds_between_two_simulated_gpus(tenants: Path) -> None:
    if not (BINARIES / "fixture-gpu").exists():
        pytest.skip("SKIPPED: fixture-gpu is not built; it needs NVRTC and the gpu feature")
    with split_site(BINARIES / "fixture-gpu", tenants) as site:
        for stream in (False, True):
            hands_off_bit_for_bit(site, 30 + 10 * stream, 25, stream)


@pytest.mark.parametrize("stream", [False, True])
def test_the_other_dialects_are_handed_off_too(site: Site, stream: bool) -> None:
    gateway, alone = (Server(url, "key-of-the-alice", 0) for url in (site.gateway, site.single))
    imported, recomputed = site.supplied()
    for seed, name in enumerate(("responses", "messages"), 70 + 10 * stream):
        messages = [{"role": "user", "content": words(seed, 40)}]
        chat = {"model": "owner/llama", "messages": messages, "temperature": 0, "max_tokens": 16}
        dialect = CONVERSING[name]
        reply = dialect.post(gateway, chat, stream=stream, tool_choice=None)
        assert reply.status == 200 and dialect.read(reply, stream) == dialect.ask(alone, chat), reply.body

    completion = {"prompt": words(90 + stream, 40), "seed": 1, "max_tokens": 6, "min_tokens": 6}
    reply = gateway.post(GENERATE, **to_generate(completion), stream=stream)
    last = reply.events()[-1] if stream else reply.json()
    assert last["output_ids"] == alone.answer(GENERATE, **to_generate(completion))["output_ids"]
    site.every_page_returns()
    assert site.supplied()[0] >= imported + 120 and site.supplied()[1] == recomputed


def test_the_gateway_leaves_out_just_what_the_manual_says(site: Site) -> None:
    gateway = Server(site.gateway, "key-of-the-alice", 0)
    chat = {"model": "llama", "messages": [{"role": "user", "content": "a"}]}
    assert gateway.answer(f"{MESSAGES}/count_tokens", **chat)["input_tokens"] > 1
    assert [gateway.send(path).status for path in ("/get_model_info", "/get_server_info")] == [200, 200]
    for path in (RUN, "/tokenize", "/detokenize", "/abort_request", "/model_info", "/server_info"):
        assert gateway.post(path, **chat).status == 404, path
    message = json.dumps(chat | {"max_tokens": 1}).encode()
    assert gateway.send(MESSAGES, message, {"x-api-key": gateway.key}).status == 401
    assert gateway.post("/flush_cache").status != 200
    assert gateway.post(GENERATE, text=["a", "b"]).status == 422
    assert gateway.post("/v1/responses", model="llama", input="a", client_metadata={}).status == 400


def test_each_prompt_of_a_list_is_handed_off(site: Site) -> None:
    body = {"prompt": [words(seed, 30) for seed in (1, 2, 3)], "logprobs": 1}
    imported, recomputed = site.supplied()
    assert answer(site.gateway, TEXT, **body) == answer(site.single, TEXT, **body)
    assert site.supplied()[0] >= imported + 90 and site.supplied()[1] == recomputed


def test_a_minimum_length_survives_prefills_limit_of_one_token(site: Site) -> None:
    for path, body in [(TEXT, {"prompt": "a"}), (CHAT, {"messages": [{"role": "user", "content": "a"}]})]:
        options: dict[str, Any] = {"min_tokens": 6, "ignore_eos": True, **body}
        assert answer(site.gateway, path, **options) == answer(site.single, path, **options)


@pytest.mark.parametrize("more", [{"n": 2, "temperature": 1, "seed": 1}, {"echo": True}])
def test_what_cannot_be_handed_off_is_computed_by_decode(site: Site, more: dict[str, Any]) -> None:
    body = {"prompt": words(len(more) + 50, 40), "logprobs": 1} | more
    body["kv_transfer_params"] = {"plimsoll_tickets": ["00" * 91], "remote_host": "localhost"}
    imported, recomputed = site.supplied()
    assert answer(site.gateway, TEXT, **body) == answer(site.single, TEXT, **body)
    assert site.supplied()[0] == imported and site.supplied()[1] >= recomputed + 40
    site.every_page_returns()


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_over_the_window_is_refused_by_either_worker(site: Site, stream: bool) -> None:
    # Prefill is asked for one token, so only decode sees that the second does not fit.
    for count, max_tokens in [(1_100, 1), (100, 1_000)]:
        body = {"prompt": words(4, count), "max_tokens": max_tokens, "stream": stream}
        status, text = post(site.gateway, TEXT, **body)
        assert status == 400 and "1024" in text, text
        site.every_page_returns()


def test_clients_that_leave_leak_no_page(site: Site) -> None:
    for seed in range(60, 68):
        body = {"prompt": words(seed, 100), "max_tokens": 700, "stream": True, "ignore_eos": True}
        with DIRECT.open(request(site.gateway, TEXT, "alice", body)) as reply:
            assert reply.readline().startswith(b"data: {")
    site.every_page_returns()


def test_one_tenants_refusals_never_reach_another(site: Site) -> None:
    def status(tenant: str) -> int:
        body = {"prompt": words(5, 300), "max_tokens": 300, "ignore_eos": True, "stream": True}
        return post(site.gateway, TEXT, tenant, **body)[0]

    with ThreadPoolExecutor(48) as pool:
        statuses = list(pool.map(status, ["flood", "flood", "nobody", "bob"] * 12))
    assert set(statuses[0::4] + statuses[1::4]) == {200, 429}
    assert (set(statuses[2::4]), set(statuses[3::4])) == ({401}, {200})
    for _ in range(5):
        assert post(site.gateway, TEXT, "bob", prompt="a")[0] == 200
    site.every_page_returns()


def test_verify_passes_through_the_gateway(site: Site, tenants: Path) -> None:
    command: list[Any] = [site.binary, "verify", site.gateway, "--keys", tenants]
    imported, recomputed = site.supplied()
    subprocess.run(command, env=environment("llama_split"), check=True)
    assert site.supplied()[0] > imported + 1_000 and site.supplied()[1] == recomputed


def test_plain_replicas_share_the_load_and_agree(site: Site, tenants: Path) -> None:
    with single(site.binary, tenants) as first, single(site.binary, tenants) as second:
        port, metrics_port = SCRIPT["free_ports"]([0, 0])
        gateway = f"http://127.0.0.1:{port}"
        command = [sys.executable, "-m", "smg.launch_router"]
        command += SCRIPT["gateway_flags"](port, metrics_port)
        command += ["--policy", "round_robin", "--worker-urls", first, second]
        with running(command, "llama") as process:
            SCRIPT["wait"]({"gateway": process}, lambda: SCRIPT["fetch"](f"{gateway}/readiness"))
            body = {"prompt": words(6, 50), "logprobs": 3}
            expected = answer(site.single, TEXT, **body)

            def both_have_answered() -> bool:
                assert answer(gateway, TEXT, **body) == expected
                return all(metric(url, "vllm:generation_tokens_total") for url in (first, second))

            eventually(both_have_answered)
            process.kill()
