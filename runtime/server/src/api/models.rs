//! `/v1/models`.

use std::sync::Arc;

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State as Shared};
use axum::http::HeaderMap;
use axum::{Extension, Json};
use plimsoll_engine::Tenant;
use serde_json::{Value, json};

use super::ANTHROPIC_VERSION;
use super::error::ApiError;
use super::request::Model;
use crate::state::State;

/// Anyone may read it. A caller with a key is given its own tenant's window.
pub(super) async fn list(
    Shared(state): Shared<Arc<State>>,
    tenant: Option<Extension<Tenant>>,
    headers: HeaderMap,
) -> Json<Value> {
    let (model, names) = (Model::of(&state, tenant.as_deref()), &state.model_names);
    let data: Vec<Value> = names.iter().map(|name| entry(&state, &model, name, &headers)).collect();
    Json(match headers.contains_key(ANTHROPIC_VERSION) {
        true => {
            json!({"data": data, "has_more": false, "first_id": names[0], "last_id": names.last()})
        }
        false => json!({"object": "list", "data": data}),
    })
}

pub(super) async fn retrieve(
    Shared(state): Shared<Arc<State>>,
    Extension(tenant): Extension<Tenant>,
    name: Result<Path<String>, PathRejection>,
    headers: HeaderMap,
) -> Result<Json<Value>, ApiError> {
    let model = Model::of(&state, Some(&tenant));
    let name = model.named(Some(name.map(|name| name.0).unwrap_or_default()))?;
    Ok(Json(entry(&state, &model, &name, &headers)))
}

fn entry(state: &State, model: &Model, name: &str, headers: &HeaderMap) -> Value {
    if headers.contains_key(ANTHROPIC_VERSION) {
        // The epoch is Anthropic's date for a model whose release is unknown.
        return json!({
            "id": name,
            "type": "model",
            "display_name": name,
            "created_at": "1970-01-01T00:00:00Z",
            "lifecycle": "active",
            "max_input_tokens": model.room,
        });
    }
    json!({
        "id": name,
        "object": "model",
        "created": state.started,
        "owned_by": "plimsoll",
        "max_model_len": model.room,
    })
}
