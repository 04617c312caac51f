//! `plimsoll emit k8s`: manifests for one build of one deployment, behind its own gateway.

pub mod alerts;
mod flags;
mod gateway;
mod network;
mod worker;
mod yaml;

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use clap::{Args, value_parser};
use plimsoll_dsl::plan::Plan;
use serde_json::{Value, json};

use self::flags::{cidr, digest, image, label, node_label, object_name};
use crate::{Choice, print};

const HTTP_PORT: u16 = 8000;
const HANDOFF_PORT: u16 = 9001;
const GATEWAY_METRICS_PORT: u16 = 29_000;
const GATEWAY: &str = "gateway";
const MONITORING: &str = "monitoring.coreos.com/v1";

/// What a roll-out is given besides its start-up, to find nodes and pull images: Kubernetes' default.
const PLACING_SECONDS: u64 = 600;

/// The user and group that the `Containerfile` runs as.
const USER: u32 = 65_532;

/// A stopping pod waits to be taken out of routing, lets its requests end, and exits.
const LEAVE_SECONDS: u32 = 5;
const DRAIN_SECONDS: u32 = 120;
const EXIT_SECONDS: u32 = 10;

/// With a digest and a role after it, a name stays within a Service's 63 characters.
const MAX_SLUG: usize = 42;

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    deployment: Choice,
    /// The image with the deployment's binary as its entry point; pin it by digest
    #[arg(long, value_name = "REF", value_parser = image)]
    image: String,
    /// The namespace of every object
    #[arg(long, value_name = "NS", value_parser = label)]
    namespace: String,
    /// A claim that holds the checkpoint folder at its root
    #[arg(long, value_name = "NAME", value_parser = object_name)]
    weights_pvc: String,
    /// A secret with keys and admin-key; if split, also ca.crt, tls.crt, tls.key and ticket-keys
    #[arg(long, value_name = "NAME", value_parser = object_name)]
    keys_secret: String,
    /// An image whose Python has the gateway [default: --image]
    #[arg(long, value_name = "REF", value_parser = image)]
    gateway_image: Option<String>,
    /// The cores of each worker
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = value_parser!(u32).range(1..=1_024))]
    cpus: u32,
    /// Where the gateway may reach the API server
    #[arg(
        long,
        value_name = "CIDR",
        value_delimiter = ',',
        value_parser = cidr,
        default_value = "10.0.0.0/8,172.16.0.0/12,192.168.0.0/16"
    )]
    api_server: Vec<String>,
    /// Workers refuse any other weights; the binary's `fetch` prints it
    #[arg(long, value_name = "DIGEST", value_parser = digest)]
    weights_digest: Option<String>,
    /// A claim on which each worker keeps its audit log [default: its standard output]
    #[arg(long, value_name = "NAME", value_parser = object_name)]
    audit_pvc: Option<String>,
    /// Let workers start on a kernel that cannot enforce the whole sandbox
    #[arg(long)]
    allow_partial_sandbox: bool,
    /// A label that workers' nodes must have, in place of NVIDIA's labels for the card
    #[arg(long, value_name = "KEY=VALUE", value_parser = node_label)]
    node_label: Vec<(String, String)>,
    /// The namespace whose pods may scrape metrics
    #[arg(long, value_name = "NS", value_parser = label, default_value = "monitoring")]
    scraper_namespace: String,
    /// Add a PodMonitor for each role, for the Prometheus Operator
    #[arg(long)]
    pod_monitors: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let plan = options.deployment.checked()?;
    let keys: BTreeSet<_> = options.node_label.iter().map(|(key, _)| key).collect();
    ensure!(keys.len() == options.node_label.len(), "--node-label gives one key twice");
    ensure!(
        options.audit_pvc.as_ref() != Some(&options.weights_pvc),
        "--audit-pvc is the weights' claim, which must stay read-only"
    );
    let release =
        Release { options, plan: &plan, slug: slug(&plan.name), build: build(&plan, options) };
    let workers = plan.workers.iter().flat_map(|worker| worker::objects(&release, worker));
    // Policies come first, so that no pod starts before its own.
    let objects: Vec<_> = network::policies(&release)
        .into_iter()
        .chain(workers)
        .chain(gateway::objects(&release))
        .collect();
    print(&yaml::documents(&objects))
}

/// One build of a deployment. Its pods talk only to one another.
struct Release<'a> {
    options: &'a Options,
    plan: &'a Plan,
    /// The deployment's name, as Kubernetes allows it.
    slug: String,
    build: String,
}

impl Release<'_> {
    fn name(&self, role: &str) -> String {
        format!("{}-{}-{role}", self.slug, self.build)
    }

    fn labels(&self, role: &str) -> Value {
        json!({ "plimsoll/deployment": self.slug, "plimsoll/build": self.build, "plimsoll/role": role })
    }

    fn selector(&self, role: &str) -> Value {
        json!({ "matchLabels": self.labels(role) })
    }

    /// An object named and labelled for `role`, with the keys of `rest` after its metadata.
    fn object(&self, version: &str, kind: &str, role: &str, rest: Value) -> Value {
        let (name, namespace) = (self.name(role), &self.options.namespace);
        let metadata = json!({ "name": name, "namespace": namespace, "labels": self.labels(role) });
        merged(json!({ "apiVersion": version, "kind": kind, "metadata": metadata }), rest)
    }

    /// A Deployment of one locked-down container, its disruption budget, and any monitor.
    fn workload(&self, role: &str, replicas: u32, pod: Value, container: Value) -> Vec<Value> {
        let (metrics_name, metrics_port) = metrics_port(role);
        let container = merged(
            merged(json!({ "name": role }), container),
            json!({
                "lifecycle": { "preStop": { "sleep": { "seconds": LEAVE_SECONDS } } },
                "securityContext": {
                    "allowPrivilegeEscalation": false,
                    "readOnlyRootFilesystem": true,
                    "capabilities": { "drop": ["ALL"] },
                },
            }),
        );
        let common = json!({
            // A Service whose name starts with `plimsoll` would otherwise set the binary's flags.
            "enableServiceLinks": false,
            "terminationGracePeriodSeconds": LEAVE_SECONDS + DRAIN_SECONDS + EXIT_SECONDS,
            "securityContext": {
                "runAsNonRoot": true,
                "runAsUser": USER,
                "runAsGroup": USER,
                "fsGroup": USER,
                "seccompProfile": { "type": "RuntimeDefault" },
            },
            "containers": [container],
        });
        let metadata = json!({
            "labels": self.labels(role),
            "annotations": { "prometheus.io/scrape": "true", "prometheus.io/port": metrics_port.to_string() },
        });
        // The gateway is ready only once workers are, so every role waits for the slowest.
        let start_up = self.plan.workers.iter().map(worker::start_up_seconds).max().unwrap_or(0);
        let workload = json!({
            "replicas": replicas,
            "progressDeadlineSeconds": start_up + PLACING_SECONDS,
            "selector": self.selector(role),
            "template": { "metadata": metadata, "spec": merged(common, pod) },
        });
        let budget = json!({
            "maxUnavailable": 1,
            "unhealthyPodEvictionPolicy": "AlwaysAllow",
            "selector": self.selector(role),
        });
        let monitor = json!({ "selector": self.selector(role), "podMetricsEndpoints": [{ "port": metrics_name }] });
        let mut objects = vec![
            self.object("apps/v1", "Deployment", role, json!({ "spec": workload })),
            self.object("policy/v1", "PodDisruptionBudget", role, json!({ "spec": budget })),
        ];
        if self.options.pod_monitors {
            objects.push(self.object(MONITORING, "PodMonitor", role, json!({ "spec": monitor })));
        }
        objects
    }
}

/// The name and the number of the port that serves a role's `/metrics`.
fn metrics_port(role: &str) -> (&'static str, u16) {
    if role == GATEWAY { ("metrics", GATEWAY_METRICS_PORT) } else { ("http", HTTP_PORT) }
}

fn probe(path: &str, period_seconds: u64, failures: u64) -> Value {
    json!({
        "httpGet": { "path": path, "port": "http" },
        "periodSeconds": period_seconds,
        "timeoutSeconds": period_seconds.min(5),
        "failureThreshold": failures,
    })
}

/// The keys of two objects.
fn merged(mut first: Value, second: Value) -> Value {
    if let (Some(first), Value::Object(second)) = (first.as_object_mut(), second) {
        first.extend(second);
    }
    first
}

/// Tells apart whatever must not be paired in a hand-off. Scaling keeps it.
fn build(plan: &Plan, options: &Options) -> String {
    let mut plan = plan.clone();
    plan.workers.iter_mut().for_each(|worker| worker.replicas = 1);
    let digest = plimsoll_codegen::rust::digest(&plan);
    let parts = [&digest, &options.image, &options.weights_pvc].into_iter();
    let parts: Vec<_> = parts.chain(&options.weights_digest).map(String::as_str).collect();
    short_hash(&parts.join(" "), 10)
}

/// `name` as a DNS label. Where more than `_` had to change, a hash keeps different names apart.
fn slug(name: &str) -> String {
    let dashed = name.replace('_', "-");
    let lower = dashed.to_ascii_lowercase().replace('.', "-");
    let trimmed = lower.trim_start_matches(|first: char| !first.is_ascii_alphabetic());
    if trimmed == dashed && dashed.len() <= MAX_SLUG && !dashed.ends_with('-') {
        return dashed;
    }
    let start = if trimmed.is_empty() { "plimsoll" } else { trimmed };
    format!("{}-{}", &start[..start.len().min(MAX_SLUG - 7)], short_hash(name, 6))
}

fn short_hash(text: &str, digits: usize) -> String {
    blake3::hash(text.as_bytes()).to_hex()[..digits].into()
}
