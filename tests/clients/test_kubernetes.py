"""The manifests of `plimsoll emit k8s`: valid, locked down, and paired within one build."""

import json
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import pytest
import yaml

from servers import KEY, PATIENCE, TARGET, TESTS, TEXT, TINY, Server

ROOT = TESTS.parent
PLIMSOLL = TARGET / "debug" / "plimsoll"
GLM = ROOT / "models/glm-5-3/deployment.plim"
FLAGS = {"image": "example.org/m:1", "namespace": "123", "weights-pvc": "no", "keys-secret": "1e3"}

ROLES = ("prefill", "decode")
DIGEST = "blake3:" + "ab" * 32
OPTIONAL = {"weights-digest": DIGEST, "audit-pvc": "null", "node-label": "a.io/card=80", "scraper-namespace": "on"}

Json = dict[str, Any]


def emit(spec: Path, *switches: str, **changes: str) -> subprocess.CompletedProcess[str]:
    flags = [*switches, *(f"--{name}={value}" for name, value in (FLAGS | changes).items())]
    return subprocess.run([PLIMSOLL, "emit", "k8s", spec, *flags], capture_output=True, text=True, check=False)


def objects(spec: Path, kind: str, *switches: str, **changes: str) -> dict[str, Json]:
    """The objects of one kind, by role. The Service that builds share has none."""
    emitted = emit(spec, *switches, **changes)
    assert emitted.returncode == 0, emitted.stderr
    found = [each for each in yaml.safe_load_all(emitted.stdout) if each["kind"] == kind]
    return {each["metadata"]["labels"].get("plimsoll/role", ""): each for each in found}


def container(workload: Json) -> Any:
    return workload["spec"]["template"]["spec"]["containers"][0]


def cpu_spec(folder: Path, name: str = "chat", replicas: int = 3) -> Path:
    (folder / "model.plim").write_text((ROOT / "models/qwen3/model.plim").read_text())
    spec = folder / "deployment.plim"
    spec.write_text(f"""plimsoll 1 use "model.plim"
        deployment {name} {{
          model = qwen3  context = 783 tokens  served_as = ["a\\": {{$(b)}}", "o/c d", "e=f"]
          worker {{ device = cpu(4 GiB)  kv_pool = 2 windows  replicas = {replicas} }}
        }}""")
    return spec


def validate(manifests: str, folder: Path) -> subprocess.CompletedProcess[str]:
    path = folder / "manifests.yaml"
    path.write_text(manifests)
    validator = Path(sys.executable).with_name("kubernetes-validate")
    return subprocess.run([validator, "--strict", path], capture_output=True, text=True, check=False)


def test_manifests_pass_strict_validation(tmp_path: Path) -> None:
    manifests = emit(GLM).stdout + emit(cpu_spec(tmp_path), **OPTIONAL).stdout
    checked = validate(manifests, tmp_path)
    assert checked.returncode == 0, checked.stdout + checked.stderr
    assert checked.stdout.count("passed") == manifests.count("---\n") > 20


def test_strict_validation_notices_a_misspelt_field(tmp_path: Path) -> None:
    documents = emit(GLM).stdout.split("---\n")
    workload = next(text for text in documents if "enableServiceLinks" in text)
    assert validate(workload.replace("ServiceLinks", "ServiceLink"), tmp_path).returncode != 0


def test_requests_come_from_the_plan(tmp_path: Path) -> None:
    spec = cpu_spec(tmp_path)
    plan = json.loads(subprocess.check_output([PLIMSOLL, "plan", spec, "--json"]))
    host = plan["workers"][0]["host"]
    beyond = host["peak_bytes"] - host["in_reserve_bytes"]
    total = plan["workers"][0]["devices"][0]["total_bytes"] + beyond
    worker = objects(spec, "Deployment")["worker"]
    resources = container(worker)["resources"]
    assert 0 <= int(resources["requests"]["memory"].removesuffix("Mi")) * 2**20 - total < 2**20
    assert (worker["spec"]["replicas"], resources["limits"]) == (3, {"memory": "4096Mi"})
    prefill = container(objects(GLM, "Deployment")["prefill"])
    assert prefill["resources"]["limits"] == {"nvidia.com/gpu": "8"}
    assert int(prefill["resources"]["requests"]["memory"].removesuffix("Mi")) > (3 + 8 + 1) * 1024


def test_the_limit_leaves_room_for_grammars_on_a_small_device(tmp_path: Path) -> None:
    spec = cpu_spec(tmp_path)
    spec.write_text(spec.read_text().replace("4 GiB", "2 GiB"))
    resources = container(objects(spec, "Deployment")["worker"])["resources"]
    assert resources["limits"]["memory"] == resources["requests"]["memory"]
    assert int(resources["limits"]["memory"].removesuffix("Mi")) > 2048


def test_pods_are_locked_down_and_only_the_gateway_has_the_admin_key() -> None:
    workloads = objects(GLM, "Deployment")
    assert set(workloads) == {"prefill", "decode", "gateway"}
    for role, workload in workloads.items():
        pod = workload["spec"]["template"]["spec"]
        assert pod["securityContext"]["runAsNonRoot"] and not pod["enableServiceLinks"]
        assert container(workload)["securityContext"]["readOnlyRootFilesystem"]
        assert ("admin-key" in json.dumps(pod)) == (role == "gateway")
        assert pod.get("automountServiceAccountToken", True) == (role == "gateway")


def test_a_workers_only_egress_is_decode_to_its_own_prefill(tmp_path: Path) -> None:
    policies = objects(GLM, "NetworkPolicy")
    assert all("Egress" in policy["spec"]["policyTypes"] for policy in policies.values())
    prefill = objects(GLM, "Deployment")["prefill"]["spec"]["selector"]
    handoff = {"to": [{"podSelector": prefill}], "ports": [{"protocol": "TCP", "port": 9001}]}
    assert policies["decode"]["spec"]["egress"] == [handoff]
    assert policies["prefill"]["spec"]["egress"] == []
    assert objects(cpu_spec(tmp_path), "NetworkPolicy")["worker"]["spec"]["egress"] == []


def test_the_gateway_takes_its_flags_and_selects_this_builds_workers(tmp_path: Path) -> None:
    parse = """import argparse, json, sys
from smg.router_args import RouterArgs
RouterArgs.add_cli_args(parser := argparse.ArgumentParser())
args = RouterArgs.from_cli_args(parser.parse_args())
print(json.dumps([args.selector, args.prefill_selector, args.decode_selector, args.model_aliases]))"""
    # Kubernetes reads `$$` as `$`, and the gateway cannot take a name with `=`.
    for spec, expected in ((GLM, {}), (cpu_spec(tmp_path), {"o/c d": 'a": {$$(b)}'})):
        workloads = objects(spec, "Deployment")
        flags = container(workloads.pop("gateway"))["args"]
        *selectors, aliases = json.loads(subprocess.check_output([sys.executable, "-c", parse, *flags]))
        labels = [each["spec"]["template"]["metadata"]["labels"] for each in workloads.values()]
        assert [selector for selector in selectors if selector] == labels and aliases == expected


def test_a_real_binary_takes_each_roles_flags() -> None:
    for name in ("llama", "llama_split"):
        workloads = objects(TESTS / "fixtures/specs/cpu.plim", "Deployment", deployment=name)
        del workloads["gateway"]
        for workload in workloads.values():
            flags = [flag.replace("$(POD_IP)", "127.0.0.1") for flag in container(workload)["args"]]
            command = [TARGET / "debug" / "fixture-cpu", *flags]
            started = subprocess.run(command, env={"FIXTURE": name}, capture_output=True, text=True, check=False)
            # The flags are parsed and checked before the first file is opened.
            assert started.returncode == 1 and "/secrets/keys" in started.stderr, started.stderr


@pytest.mark.parametrize("claim", [{}, {"audit-pvc": "audit"}], ids=["output", "claim"])
def test_a_worker_started_as_generated_is_sandboxed_pinned_and_audited(tmp_path: Path, tiny: Server, claim) -> None:
    for folder in ("secrets", "audit"):
        (tmp_path / folder).mkdir()
    (tmp_path / "secrets/keys").write_text(f"acme {KEY}\n")
    output, log = tmp_path / "output", tmp_path / "log"

    def start(digest: str) -> subprocess.Popen[bytes]:
        flags = {"deployment": "llama", "weights-digest": digest, "cpus": "1", **claim}
        line = "\n".join(container(objects(TESTS / "fixtures/specs/cpu.plim", "Deployment", **flags)["worker"])["args"])
        mounted = {f"=/{name}/": f"={tmp_path}/{name}/" for name in ("secrets", "audit")} | {"=/weights": f"={TINY[1]}"}
        for old, new in (mounted | {"0.0.0.0:8000": "127.0.0.1:0", "$(POD_NAME)": "pod-1"}).items():
            line = line.replace(old, new)
        assert "--require-sandbox" in line.split("\n")
        with output.open("w") as stdout, log.open("w") as stderr:
            command = [TARGET / "debug" / "fixture-cpu", *line.split("\n")]
            return subprocess.Popen(command, env={"FIXTURE": "llama"}, stdout=stdout, stderr=stderr)

    assert start(DIGEST).wait(PATIENCE) == 1 and "but --weights-digest is" in log.read_text()
    worker = start(tiny.send("/version").json()["weights_digest"])
    try:
        while not (ready := re.search(r"listening on (http://[\d.:]+)\D", log.read_text())):
            assert worker.poll() is None, log.read_text()
            time.sleep(0.02)
        server = Server(ready[1], KEY, worker.pid)
        server.answer(TEXT, prompt="a", max_tokens=1)
        assert server.metric("plimsoll_sandboxed") == 1
    finally:
        worker.kill()
        worker.wait()
    records = [json.loads(line) for line in (tmp_path / "audit/audit.jsonl" if claim else output).open()]
    assert [(each["tenant"], each["worker"]) for each in records if each["event"] == "end"] == [("acme", "pod-1")]


def test_only_a_flag_lets_a_worker_start_without_the_whole_sandbox() -> None:
    for switches in ([], ["--allow-partial-sandbox"]):
        workloads = objects(GLM, "Deployment", *switches)
        assert all(("--require-sandbox" in container(workloads[role])["args"]) != bool(switches) for role in ROLES)


def test_each_pod_has_its_own_folder_of_the_audit_claim() -> None:
    worker = container(objects(GLM, "Deployment", **OPTIONAL)["decode"])
    assert {"name": "audit", "mountPath": "/audit", "subPathExpr": "$(POD_NAME)"} in worker["volumeMounts"]
    assert {"name": "POD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}} in worker["env"]
    assert "must stay read-only" in emit(GLM, **{"audit-pvc": FLAGS["weights-pvc"]}).stderr


def test_no_roll_out_times_out_while_a_worker_may_still_be_starting() -> None:
    workloads = objects(GLM, "Deployment").values()
    probes = [container(each)["startupProbe"] for each in workloads]
    slowest = max(probe["periodSeconds"] * probe["failureThreshold"] for probe in probes)
    assert all(each["spec"]["progressDeadlineSeconds"] > slowest > 7_000 for each in workloads)


def test_a_gpu_worker_requires_its_card_or_the_operators_label() -> None:
    pod = objects(GLM, "Deployment")["decode"]["spec"]["template"]["spec"]
    [term] = pod["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
    assert [each["values"] for each in term["matchExpressions"]] == [["9"], ["0"], ["143770"]]
    pod = objects(GLM, "Deployment", **OPTIONAL)["decode"]["spec"]["template"]["spec"]
    assert pod["nodeSelector"] == {"a.io/card": "80"} and "affinity" not in pod
    assert "one key twice" in emit(GLM, "--node-label=a=b", "--node-label=a=c").stderr


def test_the_scrapers_namespace_reaches_the_port_that_each_pod_names_and_no_other() -> None:
    policies, monitors = objects(GLM, "NetworkPolicy"), objects(GLM, "PodMonitor", "--pod-monitors")
    scrapers = [{"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}}}]
    for role, workload in objects(GLM, "Deployment").items():
        [allowed] = [rule["ports"] for rule in policies[role]["spec"]["ingress"] if rule.get("from") == scrapers]
        port = int(workload["spec"]["template"]["metadata"]["annotations"]["prometheus.io/port"])
        assert allowed == [{"protocol": "TCP", "port": port}] and port == (8000 if role in ROLES else 29000)
        [endpoint] = monitors[role]["spec"]["podMetricsEndpoints"]
        assert {"name": endpoint["port"], "containerPort": port} in container(workload)["ports"]
        assert monitors[role]["spec"]["selector"] == workload["spec"]["selector"]
    assert not objects(GLM, "PodMonitor")


def test_other_weights_are_a_new_build() -> None:
    builds = [objects(GLM, "Service", **flags)["gateway"] for flags in ({}, {"weights-digest": DIGEST})]
    assert builds[0]["metadata"]["name"] != builds[1]["metadata"]["name"]


def test_a_new_image_is_a_new_build_but_scaling_is_not(tmp_path: Path) -> None:
    def names(replicas: int, image: str) -> list[str]:
        services = objects(cpu_spec(tmp_path, replicas=replicas), "Service", image=image)
        return [services[role]["metadata"]["name"] for role in ("", "gateway")]

    blue, green = names(1, "m:1"), names(1, "m:2")
    assert blue[0] == green[0] == "chat" and blue[1] != green[1]
    assert names(5, "m:1") == blue


def test_any_deployments_name_gives_distinct_valid_names(tmp_path: Path) -> None:
    names = ["no", "chat_1", "Chat_1", "chat.1", "_", "_9", "a-", "x" * 62, "x" * 63]
    services = [objects(cpu_spec(tmp_path, name), "Service") for name in names]
    made = {service["metadata"]["name"] for pair in services for service in pair.values()}
    assert len(made) == 2 * len(names)
    assert all(re.fullmatch("[a-z]([-a-z0-9]{0,61}[a-z0-9])?", name) for name in made)


@pytest.mark.parametrize("flag", [*FLAGS, *OPTIONAL, "gateway-image", "api-server"])
def test_a_flag_that_is_no_valid_name_is_refused(flag: str) -> None:
    refused = emit(GLM, **{flag: "a\nkind: $(Pod)"})
    assert refused.returncode != 0 and f"--{flag}" in refused.stderr and not refused.stdout


def test_a_deployment_that_does_not_fit_gives_no_manifests() -> None:
    refused = emit(GLM.with_name("incident.plim"))
    assert refused.returncode == 1 and "681,280" in refused.stderr and not refused.stdout
