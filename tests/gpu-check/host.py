"""Runs the packed programs against one deadline, and records how each step ended."""

from __future__ import annotations

import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Json = Any
Command = Sequence[str | Path]
HERE = Path(__file__).resolve().parent
SIMULATOR_NOTICE = "using the GPU simulator"


class Failed(Exception):
    """A step went wrong."""


class Skipped(Exception):
    """This host lacks what a step needs."""


@dataclass
class Step:
    name: str
    outcome: str
    seconds: float
    detail: Json


@dataclass
class Process:
    child: subprocess.Popen[bytes]
    folder: Path

    def read(self, stream: str) -> str:
        return (self.folder / stream).read_text(errors="replace")

    def failure(self, reason: str) -> Failed:
        return Failed(f"{reason}\n{self.read('out')[-3000:]}{self.read('err')[-3000:]}")


@dataclass
class Host:
    deadline: float
    simulator: Path | None
    on_step: Callable[[Step], None]
    steps: list[Step] = field(default_factory=list)

    def step(self, name: str, work: Callable[[], Json]) -> Json:
        """What `work` returns, or None if it failed or was skipped."""
        start = time.monotonic()
        try:
            outcome, detail = "passed", work()
        except Skipped as reason:
            outcome, detail = "SKIPPED", str(reason)
        except (Failed, OSError, ValueError, KeyError) as error:
            outcome, detail = "FAILED", f"{type(error).__name__}: {error}"
        step = Step(name, outcome, round(time.monotonic() - start, 1), detail)
        self.steps.append(step)
        self.on_step(step)
        return detail if outcome == "passed" else None

    @contextmanager
    def started(self, command: Command, fixture: str = "") -> Iterator[Process]:
        """The process and all that it starts are killed on leaving."""
        if time.monotonic() > self.deadline:
            raise Failed("no time was left to start")
        # The binaries read every flag from the environment too.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PLIMSOLL_")}
        environment["FIXTURE"] = fixture
        if self.simulator:
            environment["LD_LIBRARY_PATH"] = str(self.simulator)
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            with (folder / "out").open("wb") as out, (folder / "err").open("wb") as err:
                child = subprocess.Popen(command, env=environment, stdout=out, stderr=err, start_new_session=True)
            process = Process(child, folder)
            try:
                yield process
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
                child.wait()
            if not self.simulator and SIMULATOR_NOTICE in process.read("err"):
                raise Failed("the library path selects the simulator, not a GPU")

    def output(self, command: Command, fixture: str = "", most_seconds: float = float("inf")) -> str:
        """What a command that must succeed prints."""
        with self.started(command, fixture) as process:
            try:
                status = process.child.wait(min(most_seconds, self.deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                raise process.failure("out of time") from None
            if status:
                raise process.failure(f"exit status {status}")
            return process.read("out")

    @contextmanager
    def serving(self, command: Command, fixture: str) -> Iterator[str]:
        """The URL of a server on a free loopback port."""
        with self.started([*command, "--listen", "127.0.0.1:0"], fixture) as process:
            while not (found := re.search(r"listening on (http://[\d.:]+)[^\d]", process.read("err"))):
                if process.child.poll() is not None or time.monotonic() > self.deadline:
                    raise process.failure("the server did not start")
                time.sleep(0.05)
            try:
                yield found[1]
            except Failed as error:
                raise process.failure(str(error)) from None
