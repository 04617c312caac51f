//! The workload of one role.

use plimsoll_dsl::plan::{Processor, Role, Worker};
use plimsoll_dsl::report::beyond_reserve;
use serde_json::{Map, Value, json};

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
    args.extend(options.weights_digest.iter().map(|digest| format!("--weights-digest={digest}")));
    args.extend((!options.allow_partial_sandbox).then(|| "--require-sandbox".into()));
    let audit_log = if options.audit_pvc.is_some() { "/audit/audit.jsonl" } else { "-" };
    args.push(format!("--audit-log={audit_log}"));
    // A host's name is cut to 63 characters, which can make two pods' the same.
    args.push("--worker-name=$(POD_NAME)".into());
    let mut ports = vec![json!({ "name": "http", "containerPort": HTTP_PORT })];
    if role != Role::Worker {
        args.push(format!("--role={}", role.name()));
        args.push(format!("--handoff-listen=0.0.0.0:{HANDOFF_PORT}"));
    }
    if role == Role::Prefill {
        args.push("--handoff-advertise=$(POD_IP)".into());
        ports.push(json!({ "name": "handoff", "containerPort": HANDOFF_PORT }));
    }
    // Naming the items keeps the gateway's admin key out of the pod.
    let items: Vec<_> = secrets.iter().map(|(_, key)| json!({ "key": key, "path": key })).collect();
    let mut volumes = vec![
        json!({ "name": "weights", "persistentVolumeClaim": { "claimName": options.weights_pvc, "readOnly": true } }),
        json!({ "name": "secrets", "secret": { "secretName": options.keys_secret, "defaultMode": 0o440, "items": items } }),
    ];
    let mut mounts = vec![
        json!({ "name": "weights", "mountPath": "/weights", "readOnly": true }),
        json!({ "name": "secrets", "mountPath": "/secrets", "readOnly": true }),
    ];
    if let Some(claim) = &options.audit_pvc {
        volumes.push(json!({ "name": "audit", "persistentVolumeClaim": { "claimName": claim } }));
        // A folder for each pod, so that none can change another's log.
        mounts
            .push(json!({ "name": "audit", "mountPath": "/audit", "subPathExpr": "$(POD_NAME)" }));
    }
    let variable = |name: &str, field: &str| json!({ "name": name, "valueFrom": { "fieldRef": { "fieldPath": field } } });
    let container = json!({
        "image": options.image,
        "args": args,
        "env": [variable("POD_NAME", "metadata.name"), variable("POD_IP", "status.podIP")],
        "ports": ports,
        "resources": resources(worker, options.cpus),
        "startupProbe": probe("/health", 2, start_up_seconds(worker) / 2),
        "readinessProbe": probe("/health", 2, 2),
        "livenessProbe": probe("/live", 10, 3),
        "volumeMounts": mounts,
    });
    let mut pod = json!({ "automountServiceAccountToken": false, "volumes": volumes });
    let labels = options.node_label.iter().map(|(key, value)| (key.clone(), json!(value)));
    pod["nodeSelector"] = json!((labels.len() > 0).then(|| labels.collect::<Map<_, _>>()));
    if let Processor::Cuda { arch } = worker.target.processor {
        pod["tolerations"] =
            json!([{ "key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule" }]);
        let mebibytes = worker.stages[0].budget.memory.0 >> 20;
        pod["affinity"] = json!(options.node_label.is_empty().then(|| affinity(arch, mebibytes)));
    }
    release.workload(role.name(), worker.replicas, pod, container)
}

pub(super) fn start_up_seconds(worker: &Worker) -> u64 {
    120 + worker.stages.iter().map(|stage| stage.budget.weights.0).sum::<u64>() / SLOWEST_READ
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

/// The labels of NVIDIA's feature discovery. On any other card the binary would refuse to start.
fn affinity(arch: u32, mebibytes: u64) -> Value {
    let term = |key: &str, operator: &str, value: u64| json!({ "key": format!("nvidia.com/gpu.{key}"), "operator": operator, "values": [value.to_string()] });
    let terms = [
        term("compute.major", "In", (arch / 10).into()),
        term("compute.minor", "In", (arch % 10).into()),
        term("memory", "Gt", mebibytes.saturating_sub(1)),
    ];
    let required = json!({ "nodeSelectorTerms": [{ "matchExpressions": terms }] });
    json!({ "nodeAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": required } })
}
