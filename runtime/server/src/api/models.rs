//! `/v1/models`.

use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State as Shared};
use serde_json::{Value, json};

use super::error::ApiError;
use super::request::Model;
use crate::state::State;

pub(super) async fn list(Shared(state): Shared<Arc<State>>) -> Json<Value> {
    let data: Vec<Value> = state.model_names.iter().map(|name| entry(&state, name)).collect();
    Json(json!({"object": "list", "data": data}))
}

pub(super) async fn retrieve(
    Shared(state): Shared<Arc<State>>,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, ApiError> {
    let name = Model::of(&state).named(Some(name.map(|name| name.0).unwrap_or_default()))?;
    Ok(Json(entry(&state, &name)))
}

fn entry(state: &State, name: &str) -> Value {
    json!({
        "id": name,
        "object": "model",
        "created": state.started,
        "owned_by": "plimsoll",
        "max_model_len": Model::of(state).window,
    })
}
