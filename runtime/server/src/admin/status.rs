//! What the status page shows. Only the page reads this, so its form may change in any release.

use std::time::SystemTime;

use serde_json::{Map, Value, json};

use super::Admin;
use crate::upkeep;

pub(super) fn of(admin: &Admin) -> Value {
    let (state, past) = (&admin.state, admin.history.past());
    let (stats, metrics) = (state.engine.stats(), &state.metrics);
    let (status, reason) = state.obstacle().unwrap_or(("ready", String::new()));
    let now = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs());
    let trips = |kind: &&'static str| {
        (kind.to_string(), metrics.trips.get_or_create(&[("kind", kind)]).get().into())
    };
    let is_refused = |file: &&'static str| {
        metrics.stale_files.get(&[("file", file)]).is_some_and(|stale| stale.get() > 0)
    };
    json!({
        "model": state.model_names[0],
        "worker": admin.worker,
        "role": state.split.role(),
        "version": crate::VERSION,
        "fingerprint": state.fingerprint,
        "hardware": state.engine.info().description,
        "uptime": now.saturating_sub(state.started),
        "status": status,
        "reason": reason,
        "pages": stats.pool_pages,
        "tenants": admin.tenants(),
        "history": past.samples,
        "canaries": stats.canaries,
        "canary_age": past.canary.elapsed().as_secs(),
        "stamp_failures": stats.stamp_failures,
        "sandbox_gaps": state.guards.sandbox.gaps(),
        "audit_failing": state.guards.audit.as_ref().map(|log| log.is_failing()),
        "keys": state.guards.keys.as_ref().map(|keys| keys.current().count()),
        "refused_files": Vec::from_iter(upkeep::NAMES.into_iter().filter(is_refused)),
        "trips": Map::from_iter(state.deployment.watch().iter().map(trips)),
        "plan": serde_json::from_str::<Value>(state.deployment.plan_json).ok(),
        "plan_table": state.deployment.plan_table,
    })
}
