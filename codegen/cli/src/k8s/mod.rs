//! `plimsoll emit k8s`: manifests for one build of one deployment, behind its own gateway.

mod gateway;
mod network;
mod worker;
mod yaml;

use std::net::IpAddr;

use anyhow::Result;
use clap::{Args, value_parser};
use plimsoll_dsl::plan::Plan;
use serde_json::{Value, json};

use crate::{Choice, print};

const HTTP_PORT: u16 = 8000;
const HANDOFF_PORT: u16 = 9001;
const GATEWAY: &str = "gateway";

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
}

pub fn run(options: &Options) -> Result<()> {
    let plan = options.deployment.checked()?;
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

    /// A Deployment of one locked-down container, and its disruption budget.
    fn workload(&self, role: &str, replicas: u32, pod: Value, container: Value) -> Vec<Value> {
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
        let template =
            json!({ "metadata": { "labels": self.labels(role) }, "spec": merged(common, pod) });
        let workload =
            json!({ "replicas": replicas, "selector": self.selector(role), "template": template });
        let budget = json!({
            "maxUnavailable": 1,
            "unhealthyPodEvictionPolicy": "AlwaysAllow",
            "selector": self.selector(role),
        });
        vec![
            self.object("apps/v1", "Deployment", role, json!({ "spec": workload })),
            self.object("policy/v1", "PodDisruptionBudget", role, json!({ "spec": budget })),
        ]
    }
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
    short_hash(&format!("{digest} {} {}", options.image, options.weights_pvc), 10)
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

fn is_label(text: &str) -> bool {
    let is_part =
        |found: char| found.is_ascii_lowercase() || found.is_ascii_digit() || found == '-';
    !text.is_empty() && text.chars().all(is_part) && text.trim_matches('-') == text
}

fn label(text: &str) -> Result<String, &'static str> {
    let error = "expected at most 63 lower-case letters, digits and inner dashes";
    (is_label(text) && text.len() <= 63).then(|| text.into()).ok_or(error)
}

fn object_name(text: &str) -> Result<String, &'static str> {
    let error = "expected at most 253 lower-case letters, digits, and inner dashes and dots";
    (text.split('.').all(is_label) && text.len() <= 253).then(|| text.into()).ok_or(error)
}

fn image(text: &str) -> Result<String, &'static str> {
    let is_valid = text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text.chars().all(|found| found.is_ascii_alphanumeric() || "._-/:@".contains(found));
    is_valid
        .then(|| text.into())
        .ok_or("expected an image reference such as REGISTRY/NAME@sha256:HEX")
}

fn cidr(text: &str) -> Result<String, &'static str> {
    let error = "expected an address and a prefix length, such as 10.0.0.1/32";
    let (address, prefix) = text.split_once('/').ok_or(error)?;
    let (address, prefix): (IpAddr, u8) =
        address.parse().ok().zip(prefix.parse().ok()).ok_or(error)?;
    let bits = if address.is_ipv4() { 32 } else { 128 };
    (prefix <= bits).then(|| format!("{address}/{prefix}")).ok_or(error)
}
