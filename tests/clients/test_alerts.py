"""The rules of `plimsoll emit alerts`, under Prometheus's own `promtool`."""

import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

import pytest
import yaml

from servers import TARGET, TESTS, TEXT, TINY, serve_fixture

needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="tests/programs installs promtool")

# An alert, series with a value for each minute, and the minutes at which it is quiet and firing.
# Every other alert is quiet at all of them.
CASES: list[tuple[str, dict[str, str], list[int], list[int]]] = [
    ("Quarantined", {"plimsoll_quarantined": "0x9 1x9"}, [9], [10]),
    ("StampFailure", {"plimsoll_stamp_failures_total": "0x9 1x19"}, [9, 20], [10]),
    ("StampFailure", {"plimsoll_stamp_failures_total": "_x10 1x19"}, [9, 20], [10]),
    ("BadHandOff", {'plimsoll_handoffs_total{outcome="corrupt"}': "_x10 1x19"}, [9, 20], [10]),
    ("BadHandOff", {'plimsoll_handoffs_total{outcome="transferred"}': "_x5 1+1x19"}, [5, 20], []),
    ("Tripwire", {'plimsoll_tripwire_total{kind="email"}': "0x9 1x19 9x19"}, [10, 29, 45], [30]),
    ("Tripwire", {'plimsoll_tripwire_total{kind="email"}': "0+1x1500 1600x9"}, [1500], [1501]),
    ("AuditFailing", {"plimsoll_audit_failing": "0 1 0"}, [0, 2], [1]),
    ("LogDropped", {"plimsoll_log_lines_dropped_total": "0x9 7x19"}, [9, 20], [10]),
    ("ReloadFailing", {'plimsoll_reload_failing{file="keys"}': "0 1 1 0"}, [1, 3], [2]),
    ("SandboxFailing", {"plimsoll_sandboxed": "0x9", "plimsoll_sandbox_failing": "0x4 1x4"}, [4], [5]),
    ("MixedBuilds", {f'plimsoll_build_info{{fingerprint="{it}"}}': "1x40" for it in "ab"}, [29], [30]),
    ("MixedBuilds", {f'plimsoll_build_info{{fingerprint="a",pod="{it}"}}': "1x40" for it in "ab"}, [35], []),
    ("MixedBuilds", {f'plimsoll_build_info{{fingerprint="{it}",namespace="{it}"}}': "1x40" for it in "ab"}, [35], []),
    ("NotReady", {"plimsoll_ready": "1 0x9"}, [5], [6]),
    ("Unauthorised", {'plimsoll_http_responses_total{status="401"}': "0+30x9 400+120x9"}, [9], [16]),
    ("Unauthorised", {'plimsoll_http_responses_total{status="200"}': "0+600x9"}, [9], []),
    ("Queueing", {"vllm:num_requests_waiting": "0 3x19", "plimsoll_ready": "1x20"}, [10], [11]),
    ("Queueing", {"vllm:num_requests_waiting": "3x19"}, [15], []),
]


def emit(*flags: str) -> str:
    return subprocess.check_output([TARGET / "debug" / "plimsoll", "emit", "alerts", *flags], text=True)


def rules() -> list[Any]:
    return yaml.safe_load(emit())["groups"][0]["rules"]


def case(alert: str, series: dict[str, str], quiet: list[int], firing: list[int]) -> dict[str, Any]:
    """One of promtool's tests."""
    fired = [{"labels": f'{{alertname="Plimsoll{alert}"}}', "value": 1}]
    query = 'count by (alertname) (ALERTS{alertstate="firing"})'
    return {
        "name": f"{alert}: {series}",
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [
            {"expr": query, "eval_time": f"{minute}m", "exp_samples": fired if minute in firing else []}
            for minute in quiet + firing
        ],
    }


def promtool(folder: Path, tests: list[dict[str, Any]]) -> subprocess.CompletedProcess[str]:
    (folder / "rules.yaml").write_text(emit())
    (folder / "tests.yaml").write_text(yaml.safe_dump({"rule_files": ["rules.yaml"], "tests": tests}))
    subprocess.run(["promtool", "check", "rules", "--lint-fatal", "rules.yaml"], cwd=folder, check=True)
    command = ["promtool", "test", "rules", "tests.yaml"]
    return subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)


@needs_promtool
def test_each_alert_fires_on_its_fault_and_only_then(tmp_path: Path) -> None:
    assert {f"Plimsoll{alert}" for alert, _, _, firing in CASES if firing} == {rule["alert"] for rule in rules()}
    tested = promtool(tmp_path, [case(*each) for each in CASES])
    assert tested.returncode == 0, tested.stdout
    assert promtool(tmp_path, [case("NotReady", {"plimsoll_ready": "0x9"}, [9], [])]).returncode != 0


@needs_promtool
def test_a_healthy_server_has_every_metric_and_fires_nothing(tmp_path: Path) -> None:
    with serve_fixture("llama_tight", *TINY) as server:
        server.answer(TEXT, prompt="a", max_tokens=1)
        text = server.send("/metrics").body.decode()
    samples = dict(line.rsplit(" ", 1) for line in text.splitlines() if not line.startswith("#"))
    used = {name for rule in rules() for name in re.findall(r"(?:plimsoll_|vllm:)\w+", rule["expr"])}
    # Only a decode worker has hand-offs.
    assert used - {name.split("{")[0] for name in samples} == {"plimsoll_handoffs_total"}
    series = {name: f"{value}x60" for name, value in samples.items() if name.split("{")[0] in used}
    tested = promtool(tmp_path, [case("", series, [0, 10, 60], [])])
    assert tested.returncode == 0, tested.stdout


def test_the_manual_has_the_same_alerts() -> None:
    section = (TESTS.parent / "docs/isolation.md").read_text().split("## Alerts")[1]
    rows = re.findall(r"^\| `(Plimsoll\w+)`[^|]*\| `(.*?)`(?: for (\w+))?", section, re.MULTILINE)
    assert [(name, lasting or None) for name, _, lasting in rows] == [(it["alert"], it.get("for")) for it in rules()]
    for (_, condition, _), rule in zip(rows, rules(), strict=True):
        assert condition.replace("\\|", "|") in rule["expr"]


def test_the_operators_form_has_the_same_rules() -> None:
    wrapped = yaml.safe_load(emit("--namespace", "123"))
    assert (wrapped["kind"], wrapped["metadata"]["namespace"]) == ("PrometheusRule", "123")
    assert wrapped["spec"] == yaml.safe_load(emit())
