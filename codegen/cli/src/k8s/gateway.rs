//! The SMG gateway of one build, and the Service that clients use.

use plimsoll_dsl::plan::Role;
use serde_json::{Value, json};

use super::{DRAIN_SECONDS, GATEWAY, GATEWAY_METRICS_PORT, HTTP_PORT, Release, probe};

const REPLICAS: u32 = 2;
/// The gateway's default of half an hour would cut a long reply short.
const REQUEST_SECONDS: u32 = 24 * 3_600;
const RBAC: &str = "rbac.authorization.k8s.io";

pub(super) fn objects(release: &Release) -> Vec<Value> {
    let (options, name) = (release.options, release.name(GATEWAY));
    let admin_key = json!({ "secretKeyRef": { "name": options.keys_secret, "key": "admin-key" } });
    let container = json!({
        "image": options.gateway_image.as_ref().unwrap_or(&options.image),
        "command": ["python3", "-m", "smg.launch_router"],
        "args": arguments(release),
        "env": [{ "name": "ADMIN_KEY", "valueFrom": admin_key }],
        "ports": [
            { "name": "http", "containerPort": HTTP_PORT },
            { "name": "metrics", "containerPort": GATEWAY_METRICS_PORT },
        ],
        "resources": { "requests": { "cpu": "1", "memory": "1Gi" } },
        "startupProbe": probe("/liveness", 2, 60),
        "readinessProbe": probe("/readiness", 2, 2),
        "livenessProbe": probe("/liveness", 10, 3),
    });
    let rules =
        json!([{ "apiGroups": [""], "resources": ["pods"], "verbs": ["get", "list", "watch"] }]);
    let binding = json!({
        "roleRef": { "apiGroup": RBAC, "kind": "Role", "name": name },
        "subjects": [{ "kind": "ServiceAccount", "name": name, "namespace": options.namespace }],
    });
    let service = json!({
        "spec": {
            "selector": release.labels(GATEWAY),
            "ports": [{ "name": "http", "port": HTTP_PORT, "targetPort": "http" }],
        },
    });
    let own_service = release.object("v1", "Service", GATEWAY, service);
    // The one object that builds share. It has no build label, so that it can be applied last.
    let mut entrance = own_service.clone();
    entrance["metadata"]["name"] = json!(release.slug);
    entrance["metadata"]["labels"] = json!({ "plimsoll/deployment": release.slug });

    let mut objects = vec![
        release.object("v1", "ServiceAccount", GATEWAY, json!({})),
        release.object(&format!("{RBAC}/v1"), "Role", GATEWAY, json!({ "rules": rules })),
        release.object(&format!("{RBAC}/v1"), "RoleBinding", GATEWAY, binding),
    ];
    objects.extend(release.workload(
        GATEWAY,
        REPLICAS,
        json!({ "serviceAccountName": name }),
        container,
    ));
    objects.extend([own_service, entrance]);
    objects
}

fn arguments(release: &Release) -> Vec<String> {
    // The workers' own limit, so that the gateway refuses nothing that they would take.
    let body_bytes = (2 << 20) + 32 * release.plan.workers[0].promise.context.0;
    let mut line = format!(
        "--host=0.0.0.0 --port={HTTP_PORT} --prometheus-host=0.0.0.0 \
         --prometheus-port={GATEWAY_METRICS_PORT} \
         --history-backend=none --disable-tokenizer-autoload --disable-circuit-breaker --log-level=warn \
         --worker-startup-check-interval=1 --health-check-interval-secs=2 --health-failure-threshold=2 \
         --max-payload-size={body_bytes} --shutdown-grace-period-secs={DRAIN_SECONDS} \
         --request-timeout-secs={REQUEST_SECONDS} \
         --control-plane-api-keys=admin:admin:admin:$(ADMIN_KEY) --service-discovery \
         --service-discovery-namespace={} --service-discovery-port={HTTP_PORT}",
        release.options.namespace
    );
    for worker in &release.plan.workers {
        let flags = match worker.role {
            Role::Worker => "--policy=cache_aware --selector",
            Role::Prefill => "--pd-disaggregation --prefill-policy=cache_aware --prefill-selector",
            Role::Decode => "--decode-policy=round_robin --decode-selector",
        };
        let (slug, build, role) = (&release.slug, &release.build, worker.role.name());
        line += &format!(
            " {flags} plimsoll/deployment={slug} plimsoll/build={build} plimsoll/role={role}"
        );
    }
    // No name that reaches this line can hold a space or a `$`.
    line.split(' ').map(String::from).chain(aliases(&release.plan.served_as)).collect()
}

/// The gateway learns only a worker's first name. It has no way to write an alias with `=`.
fn aliases(names: &[String]) -> impl Iterator<Item = String> {
    let others = names.iter().filter(|name| **name != names[0] && !name.contains('='));
    // Kubernetes would expand `$(NAME)`.
    others.map(|name| format!("--model-alias={name}={}", names[0]).replace('$', "$$"))
}
