"""Runs steps stage by stage, and tries a failed check again with each switch."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from host import SWITCHES, Attempt, Host, Json, Skipped, Unfinished
from steps import Stage, Step

PASSED, FAILED, SKIPPED, UNFINISHED = "passed", "FAILED", "SKIPPED", "UNFINISHED"


@dataclass(frozen=True)
class Result:
    name: str
    outcome: str
    seconds: float
    detail: Json
    without: list[str]


@dataclass(frozen=True)
class Bisection:
    """What the retries of a failed step showed."""

    name: str
    verdict: str
    helps: list[str]
    retries: list[Result]


def try_step(host: Host, step: Step, without: frozenset[str]) -> Result:
    attempt = Attempt(host, step.limit * host.patience, without)
    try:
        attempt.check_time()
        outcome, detail = PASSED, step.work(attempt)
    except Skipped as reason:
        outcome, detail = SKIPPED, str(reason)
    except Unfinished as reason:
        outcome, detail = UNFINISHED, str(reason)
    except Exception as error:  # noqa: BLE001 - no step's surprise may cost the others their turn
        outcome, detail = FAILED, f"{type(error).__name__}: {error}"
    return Result(step.name, outcome, round(time.monotonic() - attempt.began, 1), detail, sorted(without))


def judge(name: str, unchanged: Result, switched: dict[str, Result]) -> Bisection:
    retries = [unchanged, *switched.values()]
    helps = [switch for switch, result in switched.items() if result.outcome == PASSED]
    if unchanged.outcome == PASSED:
        return Bisection(name, "passes when tried again unchanged, so the fault comes and goes", [], retries)
    if helps and unchanged.outcome == FAILED:
        return Bisection(name, "passes without " + ", or without ".join(helps), helps, retries)
    if all(result.outcome == FAILED for result in retries):
        return Bisection(name, "no switch helps", [], retries)
    return Bisection(name, "not every retry could run", [], retries)


@dataclass
class Schedule:
    host: Host
    workers: int
    # Both are called from several threads.
    on_result: Callable[[Result], None]
    on_bisection: Callable[[Bisection], None]

    def run(self, steps: list[Step], without: frozenset[str]) -> None:
        checks, sanitizers, timings = ([step for step in steps if step.stage == stage] for stage in Stage)
        # One step goes ahead. A fault that would stop them all is bisected at once, and if a switch
        # avoids it, the rest of the card's time shows what else is wrong.
        for bisection in self.check(checks[:1], without):
            without = without.union(bisection.helps[:1])
        self.check(checks[1:], without)
        self.check(sanitizers, without)
        for step in timings:
            self.on_result(try_step(self.host, step, without))

    def check(self, steps: list[Step], without: frozenset[str]) -> list[Bisection]:
        """Every step has had its turn before any is tried again."""
        results = self.together([(step, without) for step in steps], self.on_result)
        failed = [step for step, result in zip(steps, results, strict=True) if result.outcome == FAILED]
        return [self.bisect(step, without) for step in failed]

    def bisect(self, step: Step, without: frozenset[str]) -> Bisection:
        switches = [switch for switch in SWITCHES if switch not in without]
        settings = [without, *(without | {switch} for switch in switches)]
        unchanged, *switched = self.together([(step, setting) for setting in settings], lambda _: None)
        bisection = judge(step.name, unchanged, dict(zip(switches, switched, strict=True)))
        self.on_bisection(bisection)
        return bisection

    def together(self, jobs: list[tuple[Step, frozenset[str]]], report: Callable[[Result], None]) -> list[Result]:
        """The small steps share the card with one large step at a time."""

        def work(step: Step, without: frozenset[str]) -> Result:
            result = try_step(self.host, step, without)
            report(result)
            return result

        with ThreadPoolExecutor(1) as large, ThreadPoolExecutor(self.workers) as small:
            running = [(large if step.large else small).submit(work, step, without) for step, without in jobs]
            return [job.result() for job in running]
