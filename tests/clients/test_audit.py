"""`plimsoll audit` on real workers' logs, against what their clients saw. No expectation comes from a log."""

import contextlib
import http.client
import json
import os
import random
import re
import runpy
import signal
import subprocess
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import pytest

from servers import CHAT, PATIENCE, TARGET, TESTS, TEXT, TINY, Server

SPLIT = TESTS.parent / "models" / "smollm2" / "split"
SCRIPT = runpy.run_path(str(SPLIT))
WORKER = TARGET / "debug" / "fixture-cpu"
TENANTS = ["acme", "bolt", "cora", "dune", "echo"]
SEED = int(os.environ.get("AUDIT_SEED", "1"))
NEVER = datetime.max.replace(tzinfo=UTC)


def now() -> datetime:
    return datetime.now(UTC)


def key(tenant: str) -> str:
    return f"key-of-{tenant}-0123456789"


def write_keys(folder: Path) -> Path:
    (folder / "keys").write_text("".join(f"{name} {key(name)}\n" for name in [*TENANTS, "silent"]))
    return folder / "keys"


def audit(question: str, logs: list[Path], *flags: str) -> Any:
    return json.loads(subprocess.check_output([TARGET / "debug/plimsoll", "audit", question, *logs, *flags, "--json"]))


def billed(logs: list[Path]) -> Counter[tuple[str, str]]:
    fields = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens")
    return Counter({(row["tenant"], name): row[name] for row in audit("usage", logs)["tenants"] for name in fields})


def counts(tenant: str, usage: Any) -> Counter[tuple[str, str]]:
    told = {name: usage[name] for name in ("prompt_tokens", "completion_tokens")}
    told |= {"requests": 1, "cached_tokens": usage["prompt_tokens_details"]["cached_tokens"]}
    return Counter({(tenant, name): count for name, count in told.items()})


def exposed(logs: list[Path], start: datetime, end: datetime) -> dict[tuple[str, str], Any]:
    """What `exposure` says of each tenant in each worker's pool."""
    report = audit("exposure", logs, f"--from={start.isoformat()}", f"--to={end.isoformat()}")
    found: dict[tuple[str, str], Any] = defaultdict(lambda: {"answered": 0, "reasons": []})
    for row in report["tenants"]:
        for pool in row["pools"]:
            for name in ("answered", "reasons"):
                found[row["tenant"], pool["worker"]][name] += pool[name]
    return dict(found)


@dataclass
class Fact:
    """A tenant had pages in a worker's pool from `start` to `end`; for "answered", at some time between."""

    tenant: str
    worker: str
    start: datetime
    end: datetime
    reason: str


@dataclass
class Worker:
    name: str
    folder: Path
    flags: list[str]
    process: Any = None
    url: str = ""
    # When each tenant's last reply from this process ended.
    replied: dict[str, datetime] = field(default_factory=dict)
    # For each process, the time of each tenant's first request; and as "replaced", when the next was ready.
    lives: list[dict[str, datetime]] = field(default_factory=list)

    def start(self) -> None:
        log, fixture = self.folder / f"{self.name}.stderr", "llama_split" if self.flags else "llama"
        command = [WORKER, "serve", *TINY, "--listen=127.0.0.1:0", "--threads=1", f"--keys={self.folder}/keys"]
        command += [f"--worker-name={self.name}", f"--audit-log={self.folder}/logs/{self.name}", *self.flags]
        with log.open("w") as stderr:
            self.process = subprocess.Popen(command, env={"FIXTURE": fixture}, stderr=stderr)
        while not (ready := re.search(r"listening on (http://[\d.:]+)\D", log.read_text())):
            assert self.process.poll() is None, log.read_text()
            time.sleep(0.01)
        self.url, self.replied = ready[1], {}
        self.lives[-1:] = [life | {"replaced": now()} for life in self.lives[-1:]] + [{}]

    def end(self, how: signal.Signals) -> None:
        self.process.send_signal(how)
        self.process.wait(PATIENCE)

    def client(self, tenant: str) -> Server:
        self.lives[-1].setdefault(tenant, now())
        return Server(self.url, key(tenant), self.process.pid)

    def may_hold(self, tenant: str, moment: datetime) -> bool:
        return any(life.get(tenant, NEVER) <= moment <= life.get("replaced", NEVER) for life in self.lives)


class Site:
    """Two replicas and a split pair, with the test as their gateway."""

    def __init__(self, folder: Path) -> None:
        (folder / "logs").mkdir()
        write_keys(folder)
        split = [*SCRIPT["make_secrets"](folder), f"--handoff-listen=127.0.0.1:{SCRIPT['free_ports']([0])[0]}"]
        flags = {"one": [], "two": [], "decode": [*split, "--role=decode"]}
        flags["prefill"] = [*split, "--role=prefill", "--ticket-lifetime=10m"]
        self.workers = {name: Worker(name, folder, own) for name, own in flags.items()}
        self.folder, self.random = folder, random.Random(SEED)
        self.told: Counter[tuple[str, str]] = Counter()
        self.facts: list[Fact] = []
        self.tickets: list[tuple[str, list[int], Any, datetime]] = []

    def logs(self) -> list[Path]:
        return sorted((self.folder / "logs").iterdir())

    def prompt(self, tenant: str) -> list[int]:
        """The tenant's own two pages, and then up to two new ones."""
        return [10 + TENANTS.index(tenant)] * 33 + self.random.choices(range(20, 200), k=self.random.randint(17, 31))

    def ask(self, worker: Worker, tenant: str, **fields: Any) -> None:
        fields = {"prompt": self.prompt(tenant), "max_tokens": self.random.randint(1, 9)} | fields
        client, start = worker.client(tenant), now()
        if self.random.random() < 0.5:
            usage = client.answer(TEXT, **fields)["usage"]
        else:
            usage = client.post(TEXT, **fields, stream=True, stream_options={"include_usage": True}).events()[-1]["usage"]
        self.told += counts(tenant, usage)
        self.facts.append(Fact(tenant, worker.name, start, now(), "answered"))
        if usage["prompt_tokens_details"]["cached_tokens"] and tenant in worker.replied:
            self.facts.append(Fact(tenant, worker.name, worker.replied[tenant], start, "cached"))
        worker.replied[tenant] = now()

    def ask_for_several(self, worker: Worker, tenant: str) -> None:
        self.ask(worker, tenant, n=3)

    def overflow(self, worker: Worker, tenant: str) -> None:
        assert worker.client(tenant).post(TEXT, prompt=self.prompt(tenant), max_tokens=1_000).status == 400

    def flush(self, worker: Worker, tenant: str) -> None:
        assert worker.client(tenant).post("/flush_cache").status == 200

    @contextlib.contextmanager
    def streaming(self, worker: Worker, tenant: str) -> Iterator[None]:
        """Within this, the first of some 58,000 tokens has arrived."""
        body = {"prompt": self.prompt(tenant), "max_tokens": 900, "n": 64, "ignore_eos": True, "stream": True}
        address = worker.client(tenant).url.removeprefix("http://")
        with contextlib.closing(http.client.HTTPConnection(address, timeout=PATIENCE)) as connection:
            connection.request("POST", TEXT, json.dumps(body), {"Authorization": f"Bearer {key(tenant)}"})
            with connection.getresponse() as reply:
                assert reply.readline().startswith(b"data: {")
                yield
        # Pages that are cached later may be this stream's.
        worker.replied.pop(tenant, None)

    def leave(self, worker: Worker, tenant: str) -> None:
        with self.streaming(worker, tenant):
            pass

    def kill(self, worker: Worker, tenant: str) -> None:
        with self.streaming(worker, tenant):
            self.facts.append(Fact(tenant, worker.name, now(), now(), "never_ended"))
            worker.end(signal.SIGKILL)
        worker.start()

    def restart(self, worker: Worker, _: str) -> None:
        worker.end(signal.SIGTERM)
        worker.start()

    def rotate(self, worker: Worker, _: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            (self.folder / "logs" / worker.name).rename(self.folder / f"logs/{worker.name}.{time.monotonic_ns()}")

    def prefill(self, _: Worker, tenant: str) -> None:
        prompt = self.prompt(tenant)
        reply = self.workers["prefill"].client(tenant).answer(TEXT, prompt=prompt, max_tokens=1)
        self.tickets.append((tenant, prompt, reply["kv_transfer_params"], now()))

    def decode(self, worker: Worker, tenant: str) -> None:
        if not self.tickets:
            self.prefill(worker, tenant)
        (tenant, prompt, ticket, issued), decode = self.tickets.pop(0), self.workers["decode"]
        metrics, start = decode.client(tenant), now()
        imported = metrics.metric("plimsoll_imported_tokens_total")
        self.ask(decode, tenant, prompt=prompt, kv_transfer_params=ticket)
        if metrics.metric("plimsoll_imported_tokens_total") > imported:
            self.facts.append(Fact(tenant, "prefill", issued, start, "held"))

    def play(self) -> None:
        requests = [self.ask] * 40 + [self.ask_for_several, self.overflow, self.flush, self.leave] * 4
        steps = [(step, self.random.choice(["one", "two"])) for step in requests + [self.prefill, self.decode] * 12]
        steps += [(step, name) for step in (self.kill, self.rotate, self.rotate) for name in self.workers]
        steps += [(self.restart, name) for name in ("one", "decode")]
        self.random.shuffle(steps)
        for step, name in steps:
            step(self.workers[name], self.random.choice(TENANTS))

    def windows(self) -> Iterator[tuple[Fact, datetime, datetime]]:
        """For each fact, the narrowest window in which it is sure."""
        for fact in self.facts:
            moment = fact.start + (fact.end - fact.start) * self.random.random()
            yield (fact, fact.start, fact.end) if fact.reason == "answered" else (fact, moment, moment)


@pytest.fixture(scope="module")
def site(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Site]:
    site = Site(tmp_path_factory.mktemp("site"))
    with contextlib.ExitStack() as stack:
        for worker in site.workers.values():
            stack.callback(worker.end, signal.SIGKILL)
            worker.start()
        site.play()
        yield site


def test_usage_is_the_sum_of_what_clients_were_told(site: Site) -> None:
    assert billed(site.logs()) == site.told and len(site.logs()) > len(site.workers)
    copies = [site.folder / f"copy-{log.name}" for log in site.logs()]
    for log, copy in zip(site.logs(), copies, strict=True):
        copy.write_bytes(log.read_bytes())
    assert billed(site.random.sample(site.logs() + copies, 2 * len(copies))) == site.told


def test_exposure_names_whoever_had_a_page_and_nobody_who_could_not_have(site: Site) -> None:
    kinds = Counter(fact.reason for fact in site.facts)
    print(f"seed {SEED}: {dict(kinds)}, {len(site.logs())} files")
    assert set(kinds) == {"answered", "cached", "never_ended", "held"}
    for fact, start, end in site.windows():
        found = exposed(site.random.sample(site.logs(), len(site.logs())), start, end)
        said = found[fact.tenant, fact.worker]
        assert ("in_flight" if fact.reason == "answered" else fact.reason) in said["reasons"], fact
        assert said["answered"] or fact.reason in ("cached", "held"), fact
        if start == end:
            assert all(site.workers[worker].may_hold(tenant, start) for tenant, worker in found), (fact, found)


def test_exposure_still_names_them_when_the_logs_are_cut_short(site: Site) -> None:
    """Each file loses the later part of its last run's records, from the middle of a line."""
    cut = []
    for log in site.logs():
        if lines := log.read_bytes().splitlines(keepends=True):
            runs = [json.loads(line)["run"] for line in lines]
            kept = site.random.randint(runs.index(runs[-1]) + 1, len(lines))
            cut.append(site.folder / f"cut-{log.name}")
            cut[-1].write_bytes(b"".join(lines[:kept]) + b"".join(lines[kept:])[:40])
    assert billed(cut) < site.told and "damaged" in [doubt["kind"] for doubt in audit("usage", cut)["doubts"]]
    for fact, start, end in site.windows():
        assert (fact.tenant, fact.worker) in exposed(cut, start, end), fact


def test_a_tenant_is_named_while_its_pages_are_cached_and_not_after(site: Site) -> None:
    worker, deadline = site.workers["one"], time.monotonic() + PATIENCE
    site.ask(worker, "bolt")
    # Longer than the server takes to notice a tenant that has nothing.
    time.sleep(1.5)
    site.ask(worker, "acme")
    found = exposed(site.logs(), now() - timedelta(seconds=1), now())
    assert worker.client("bolt").metric("plimsoll_kv_pages_cached") and "cached" in found["bolt", "one"]["reasons"]
    site.flush(worker, "bolt")
    while ("bolt", "one") in (found := exposed(site.logs(), now(), now())):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert ("acme", "one") in found


def test_behind_the_real_gateway_a_request_is_billed_once(tmp_path: Path) -> None:
    (tmp_path / "logs").mkdir()
    log, told = tmp_path / "logs/both", Counter[tuple[str, str]]()
    settings = {"FIXTURE": "llama_split", "PLIMSOLL_AUDIT_LOG": str(log), "PLIMSOLL_THREADS": "1"}
    settings["TMPDIR"] = str(tmp_path)
    command = [SPLIT, "--port=0", "--binary", WORKER, "--keys", write_keys(tmp_path), *TINY]
    with subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout
            client = Server(json.loads(process.stdout.readline())["gateway"], key("acme"), process.pid)
            model, text = client.send("/v1/models").json()["data"][0]["id"], "a b c d " * 9
            for path, fields in [
                (CHAT, {"messages": [{"role": "user", "content": text}]}),
                (TEXT, {"prompt": text}),
                (TEXT, {"prompt": text, "max_tokens": 1}),
                (TEXT, {"prompt": text, "n": 2}),
                (TEXT, {"prompt": [text, "e"]}),
                (TEXT, {"prompt": text, "echo": True, "logprobs": 1}),
            ]:
                told += counts("acme", client.answer(path, **{"model": model, "max_tokens": 5} | fields)["usage"])
            for ids, n in [([[5, 6, 7], [8, 9, 10]], 1), ([5, 6, 7], 2)]:
                sampling = {"max_new_tokens": 4, "ignore_eos": True, "n": n}
                assert len(client.answer("/generate", input_ids=ids, sampling_params=sampling)) == 2
                told += {("acme", "requests"): 1, ("acme", "prompt_tokens"): 6 // n, ("acme", "completion_tokens"): 8}
        finally:
            # The gateway takes seconds to stop. The kernel ends all three with their parent.
            process.kill()
    assert billed([log]) == told and '"role":"prefill"' in log.read_text()
