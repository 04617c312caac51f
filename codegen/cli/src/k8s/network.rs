//! Who may connect to whom: client → gateway → worker, and decode → prefill, within one build.
//! A scraper may reach each pod's metrics.

use plimsoll_dsl::plan::Role;
use serde_json::{Value, json};

use super::{GATEWAY, HANDOFF_PORT, HTTP_PORT, Release, metrics_port};

const API_SERVER_PORTS: [u16; 2] = [443, 6443];

/// One policy for each role. No pod needs DNS: discovery and tickets carry addresses.
pub(super) fn policies(release: &Release) -> Vec<Value> {
    let port = |number: u16| json!({ "protocol": "TCP", "port": number });
    let rule = |direction: &str, peer: &str, number: u16| json!({ direction: [{ "podSelector": release.selector(peer) }], "ports": [port(number)] });
    let namespace = json!({ "kubernetes.io/metadata.name": release.options.scraper_namespace });
    let scrapers = json!([{ "namespaceSelector": { "matchLabels": namespace } }]);
    let policy = |role: &str, mut ingress: Vec<Value>, egress: Vec<Value>| {
        ingress.push(json!({ "from": scrapers, "ports": [port(metrics_port(role).1)] }));
        let spec = json!({
            "podSelector": release.selector(role),
            "policyTypes": ["Ingress", "Egress"],
            "ingress": ingress,
            "egress": egress,
        });
        release.object("networking.k8s.io/v1", "NetworkPolicy", role, json!({ "spec": spec }))
    };

    let blocks =
        release.options.api_server.iter().map(|cidr| json!({ "ipBlock": { "cidr": cidr } }));
    let mut gateway_egress =
        vec![json!({ "to": blocks.collect::<Value>(), "ports": API_SERVER_PORTS.map(port) })];
    let mut policies = Vec::new();
    for role in release.plan.workers.iter().map(|worker| worker.role) {
        let (mut ingress, mut egress) = (vec![rule("from", GATEWAY, HTTP_PORT)], Vec::new());
        match role {
            Role::Worker => {}
            Role::Prefill => ingress.push(rule("from", Role::Decode.name(), HANDOFF_PORT)),
            Role::Decode => egress.push(rule("to", Role::Prefill.name(), HANDOFF_PORT)),
        }
        policies.push(policy(role.name(), ingress, egress));
        gateway_egress.push(rule("to", role.name(), HTTP_PORT));
    }
    policies.push(policy(GATEWAY, vec![json!({ "ports": [port(HTTP_PORT)] })], gateway_egress));
    policies
}
