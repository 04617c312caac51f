//! The operational routes. Anyone may read them, so they say nothing about any tenant.

use std::sync::Arc;

use axum::extract::State as Shared;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use plimsoll_engine::Health;
use serde_json::{Value, json};

use crate::metrics;
use crate::state::State;

/// The only routes that need no key, and only to be read. A new route is closed until it is here.
pub(super) const PATHS: &[&str] = &[
    "/health",
    "/health_generate",
    "/ready",
    "/live",
    "/version",
    "/metrics",
    "/v1/models",
    "/v1/loads",
    "/model_info",
    "/get_model_info",
    "/server_info",
    "/get_server_info",
];

pub(super) fn routes() -> Router<Arc<State>> {
    Router::new()
        .route("/health", get(health))
        // SGLang's names. The canaries already generate, so a probe need not.
        .route("/health_generate", get(health))
        .route("/ready", get(health))
        .route("/live", get(live))
        .route("/version", get(version))
        .route("/metrics", get(scrape))
}

async fn health(Shared(state): Shared<Arc<State>>) -> (StatusCode, Json<Value>) {
    match state.obstacle() {
        None => (StatusCode::OK, Json(json!({"status": "ready"}))),
        Some((status, reason)) => {
            (StatusCode::SERVICE_UNAVAILABLE, Json(json!({"status": status, "reason": reason})))
        }
    }
}

/// Fails only where a restart is the cure. It would erase a quarantine, which a person must see.
async fn live(Shared(state): Shared<Arc<State>>) -> (StatusCode, Json<Value>) {
    let is_shut_out = state.guards.audit.as_ref().is_some_and(|log| log.needs_restart());
    match state.engine.health() {
        Health::Fault(_) | Health::Stalled => health(Shared(state)).await,
        Health::Ready if is_shut_out || state.grammars.is_lost() => health(Shared(state)).await,
        _ => (StatusCode::OK, Json(json!({"status": "alive"}))),
    }
}

async fn version(Shared(state): Shared<Arc<State>>) -> Json<Value> {
    Json(json!({
        "version": crate::VERSION,
        "deployment": state.deployment.name,
        "fingerprint": state.fingerprint,
        "build": state.deployment.build,
        "processor": state.engine.info().processor,
        "weights_digest": state.weights_digest,
        "sandbox": state.guards.sandbox,
    }))
}

async fn scrape(Shared(state): Shared<Arc<State>>, headers: HeaderMap) -> Response {
    scraped(&state, &[], &headers)
}

pub fn scraped(state: &State, tenants: &[metrics::Row], headers: &HeaderMap) -> Response {
    let accepted = headers.get(header::ACCEPT).and_then(|value| value.to_str().ok());
    match metrics::render(state, tenants, accepted.unwrap_or_default()) {
        Ok((kind, text)) => ([(header::CONTENT_TYPE, kind)], text).into_response(),
        Err(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}
