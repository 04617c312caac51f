//! Each tenant's figures. The metrics and the status page are both written from these rows.

use std::sync::atomic::AtomicU64;

use plimsoll_engine::Census;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use serde::Serialize;

use crate::accounts::Totals;
use crate::state::State;

#[derive(Serialize)]
pub struct Row {
    /// A keys file allows no character in it that a label would have to escape.
    name: String,
    running: u64,
    waiting: u64,
    used_pages: u64,
    cached_pages: u64,
    #[serde(flatten)]
    totals: Totals,
}

type Labels = Vec<(&'static str, String)>;
/// A metric's name, its help and its value.
type Figure<T> = (&'static str, &'static str, fn(&Row) -> T);

const GAUGES: [Figure<u64>; 4] = [
    ("running", "Its sequences in the batch", |row| row.running),
    ("waiting", "Its sequences that wait", |row| row.waiting),
    ("kv_pages_used", "Pages that its requests hold", |row| row.used_pages),
    ("kv_pages_cached", "Pages that only its cache holds", |row| row.cached_pages),
];

const COUNTERS: [Figure<f64>; 5] = [
    ("prompt_tokens", "Of its served requests", |row| row.totals.prompt_tokens as f64),
    ("cached_tokens", "The part of those that was cached", |row| row.totals.cached_tokens as f64),
    ("completion_tokens", "Of its served requests", |row| row.totals.completion_tokens as f64),
    ("queue_seconds", "Its requests' waits to start", |row| row.totals.queue_ms as f64 / 1e3),
    ("tripwire", "Its requests that tripped the wire", |row| row.totals.tripped as f64),
];

/// Every tenant that has shown a key since the start, by name.
pub fn rows(state: &State, census: &Census) -> Vec<Row> {
    let rows = state.accounts.all().into_iter().map(|account| {
        let holding = census.tenants.get(&account.name).copied().unwrap_or_default();
        Row {
            name: account.name.to_string(),
            running: holding.running,
            waiting: holding.waiting,
            used_pages: holding.used_pages,
            cached_pages: holding.cached_pages,
            totals: *account.totals(),
        }
    });
    rows.collect()
}

pub(super) fn register(mut registry: Registry, rows: &[Row]) -> Registry {
    let all = registry.sub_registry_with_prefix("plimsoll_tenant");
    let label = |row: &Row| vec![("tenant", row.name.clone())];
    for (name, help, value) in GAUGES {
        let family = Family::<Labels, Gauge>::default();
        rows.iter().for_each(|row| _ = family.get_or_create(&label(row)).set(value(row) as i64));
        all.register(name, help, family);
    }
    for (name, help, value) in COUNTERS {
        let family = Family::<Labels, Counter<f64, AtomicU64>>::default();
        rows.iter().for_each(|row| _ = family.get_or_create(&label(row)).inc_by(value(row)));
        all.register(name, help, family);
    }
    let requests = Family::<Labels, Counter>::default();
    for row in rows {
        let Totals { served, rejected, failed, cancelled, rate_limited, .. } = row.totals;
        for (outcome, count) in [
            ("served", served),
            ("rejected", rejected),
            ("failed", failed),
            ("cancelled", cancelled),
            ("rate_limited", rate_limited),
        ] {
            let labels = [label(row), vec![("outcome", outcome.into())]].concat();
            requests.get_or_create(&labels).inc_by(count);
        }
    }
    all.register("requests", "Its requests that have ended", requests);
    registry
}
