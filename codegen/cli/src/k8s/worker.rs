//! The workload of one role.

use plimsoll_dsl::plan::{Processor, Role, Worker};
use plimsoll_dsl::report::beyond_reserve;
use serde_json::{Value, json};

use super::{DRAIN_SECONDS, HANDOFF_PORT, HTTP_PORT, Release, probe};

/// Start-up is given two minutes, and time to read the weights at this many bytes a second.
const SLOWEST_READ: u64 = 100_000_000;

/// What a GPU worker's program and driver are assumed to need of its host.
const HOST_BYTES: u64 = 3 << 30;
const HOST_BYTES_PER_GPU: u64 = 1 << 30;

/// The flags that name a secret file, and its key in the secret. Only the first is for every role.
const SECRETS: [(&str, &str); 5] = [
    ("keys", "keys"),
    ("handoff-ca", "ca.crt"),
    ("handoff-cert", "tls.crt"),
    ("handoff-key", "tls.key"),
    ("ticket-keys", "ticket-keys"),
];

pub(super) fn objects(release: &Release, worker: &Worker) -> Vec<Value> {
    let (options, role) = (release.options, worker.role);
    let secrets = if role == Role::Worker { &SECRETS[..1] } else { &SECRETS[..] };
    let mut args = vec![
        "serve".to_string(),
        format!("--listen=0.0.0.0:{HTTP_PORT}"),
        "--weights=/weights".into(),
        format!("--threads={}", options.cpus),
        format!("--drain-timeout={DRAIN_SECONDS}s"),
    ];
    args.extend(secrets.iter().map(|(flag, key)| format!("--{flag}=/secrets/{key}")));
    let mut ports = vec![json!({ "name": "http", "containerPort": HTTP_PORT })];
    if role != Role::Worker {
        args.push(format!("--role={}", role.name()));
        args.push(format!("--handoff-listen=0.0.0.0:{HANDOFF_PORT}"));
    }
    if role == Role::Prefill {
        args.push("--handoff-advertise=$(POD_IP)".into());
        ports.push(json!({ "name": "handoff", "containerPort": HANDOFF_PORT }));
    }
    let address =
        json!({ "name": "POD_IP", "valueFrom": { "fieldRef": { "fieldPath": "status.podIP" } } });
    let weights: u64 = worker.stages.iter().map(|stage| stage.budget.weights.0).sum();
    let container = json!({
        "image": options.image,
        "args": args,
        "env": (role == Role::Prefill).then_some([address]),
        "ports": ports,
        "resources": resources(worker, options.cpus),
        "startupProbe": probe("/health", 2, (120 + weights / SLOWEST_READ) / 2),
        "readinessProbe": probe("/health", 2, 2),
        "livenessProbe": probe("/live", 10, 3),
        "volumeMounts": [
            { "name": "weights", "mountPath": "/weights", "readOnly": true },
            { "name": "secrets", "mountPath": "/secrets", "readOnly": true },
        ],
    });
    // Naming the items keeps the gateway's admin key out of the pod.
    let items: Vec<_> = secrets.iter().map(|(_, key)| json!({ "key": key, "path": key })).collect();
    let mut pod = json!({
        "automountServiceAccountToken": false,
        "volumes": [
            { "name": "weights", "persistentVolumeClaim": { "claimName": options.weights_pvc, "readOnly": true } },
            { "name": "secrets", "secret": { "secretName": options.keys_secret, "defaultMode": 0o440, "items": items } },
        ],
    });
    if let Processor::Cuda { arch } = worker.target.processor {
        pod["tolerations"] =
            json!([{ "key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule" }]);
        pod["affinity"] = affinity(arch, worker.stages[0].budget.memory.0 >> 20);
    }
    release.workload(role.name(), worker.replicas, pod, container)
}

fn resources(worker: &Worker, cpus: u32) -> Value {
    let mebibytes = |bytes: u64| format!("{}Mi", bytes.div_ceil(1 << 20));
    let (budget, gpus, cpus) = (worker.stages[0].budget, worker.target.devices, cpus.to_string());
    let with_tenants = |own: u64| own.saturating_add(beyond_reserve(worker).0);
    match worker.target.processor {
        Processor::Cpu => {
            let needed = with_tenants(worker.total(0).0);
            json!({
                "requests": { "cpu": cpus, "memory": mebibytes(needed) },
                "limits": { "memory": mebibytes(needed.max(budget.memory.0)) },
            })
        }
        Processor::Cuda { .. } => json!({
            "requests": { "cpu": cpus, "memory": mebibytes(with_tenants(HOST_BYTES + u64::from(gpus) * HOST_BYTES_PER_GPU)) },
            "limits": { "nvidia.com/gpu": gpus.to_string() },
        }),
    }
}

/// Only a preference, since not every cluster has the labels of NVIDIA's feature discovery. The
/// binary refuses a card that will not do.
fn affinity(arch: u32, mebibytes: u64) -> Value {
    let term = |key: &str, operator: &str, value: u64| json!({ "key": format!("nvidia.com/gpu.{key}"), "operator": operator, "values": [value.to_string()] });
    let terms = [
        term("compute.major", "In", (arch / 10).into()),
        term("compute.minor", "In", (arch % 10).into()),
        term("memory", "Gt", mebibytes.saturating_sub(1)),
    ];
    let preferred = json!([{ "weight": 100, "preference": { "matchExpressions": terms } }]);
    json!({ "nodeAffinity": { "preferredDuringSchedulingIgnoredDuringExecution": preferred } })
}
