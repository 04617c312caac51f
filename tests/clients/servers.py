"""Starts real server binaries on loopback, and talks to them."""

import json
import os
import re
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from email.message import Message
from pathlib import Path
from typing import Any

TESTS = Path(__file__).resolve().parents[1]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", TESTS.parent / "target"))
KEY = "a-key-for-the-client-tests"
NEIGHBOUR = "the-key-of-another-tenant"  # who runs one sequence at a time, in a tenth of the pool
TINY = ("--weights", str(TESTS / "reference" / "llama"))
PATIENCE = 600  # seconds before a test gives up; no measure of speed

CHAT = "/v1/chat/completions"
TEXT = "/v1/completions"


@dataclass(frozen=True)
class Reply:
    status: int
    body: bytes
    headers: Message = field(default_factory=Message)

    def json(self) -> Any:
        return json.loads(self.body)

    def lines(self) -> list[bytes]:
        """The data of a stream's events, which must end with [DONE]."""
        *lines, last = [line[6:] for line in self.body.split(b"\n") if line.startswith(b"data: ")]
        assert last == b"[DONE]"
        return lines

    def events(self) -> list[Any]:
        return [json.loads(line) for line in self.lines()]


@dataclass(frozen=True)
class Server:
    url: str
    key: str
    pid: int
    admin_url: str = ""

    def send(
        self, path: str, body: bytes | None = None, headers: dict[str, str] | None = None, method: str | None = None
    ) -> Reply:
        """`headers` replace the one with the key."""
        headers = {"Authorization": f"Bearer {self.key}"} if headers is None else headers
        request = urllib.request.Request(
            self.url + path, body, headers | {"Content-Type": "application/json"}, method=method
        )
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(request, timeout=PATIENCE) as response:
                return Reply(response.status, response.read(), response.headers)
        except urllib.error.HTTPError as error:
            return Reply(error.code, error.read(), error.headers)

    def post(self, path: str, **fields: Any) -> Reply:
        return self.send(path, json.dumps(fields).encode())

    def answer(self, path: str, **fields: Any) -> Any:
        """The reply to a request that must succeed."""
        reply = self.post(path, **fields)
        assert reply.status == 200, reply.body
        return reply.json()

    def metric(self, name: str) -> float:
        """The sum of a metric's series whose names and labels start so."""
        lines = self.send("/metrics").body.decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name))

    def kilobytes(self, field: str) -> int:
        """A memory figure of /proc/PID/status."""
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(re.findall(rf"{field}:\s+(\d+)", status)[0])


@contextmanager
def serve(binary: Path, flags: Sequence[str], environment: Mapping[str, str], more_keys: str = "") -> Iterator[Server]:
    """Serves on a free port with two tenants' keys, and fails at the end if anything panicked."""
    with tempfile.TemporaryDirectory() as folder:
        keys, log = Path(folder, "keys"), Path(folder, "log")
        keys.write_text(f"tenant {KEY}\nneighbour {NEIGHBOUR} running=1 kv_share=10%\n{more_keys}")
        command = [str(binary), "serve", "--listen", "127.0.0.1:0", "--keys", str(keys), *flags]
        with log.open("w") as stderr:
            process = subprocess.Popen(command, stderr=stderr, env={**os.environ, **environment})
        try:
            deadline = time.monotonic() + PATIENCE
            while not (ready := re.search(r"listening on (http://[\d.:]+)\D", log.read_text())):
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.02)
            admin = re.search(r"page is at (http://[\d.:]+)", log.read_text())
            yield Server(ready[1], KEY, process.pid, admin[1] if admin else "")
            assert process.poll() is None and "panic" not in log.read_text(), log.read_text()[-2000:]
        finally:
            process.kill()
            process.wait()


@contextmanager
def serve_fixture(deployment: str, *flags: str) -> Iterator[Server]:
    """Serves a deployment of tests/fixtures/specs/cpu.plim."""
    binary = TARGET / "debug" / "fixture-cpu"
    assert binary.exists(), f"{binary} is missing: run `cargo build --workspace`"
    with serve(binary, flags, {"FIXTURE": deployment, "PLIMSOLL_THREADS": "1"}) as server:
        yield server
