//! The HTTP server around the API: connections, authentication and the operational routes.

mod body;
mod connection;
mod gate;
mod listener;
mod open;
mod progress;

use std::sync::Arc;

use axum::Router;
use axum::http::{StatusCode, Uri};
use axum::middleware::from_fn_with_state;

pub use listener::{Limits, Listener};

use crate::api;
use crate::state::State;

/// Every request passes the gate, whether or not it has a route.
fn router(state: Arc<State>) -> Router {
    let not_found = async |uri: Uri| {
        api::refusal(uri.path(), StatusCode::NOT_FOUND, "not_found", "there is no such route")
    };
    let wrong_method = async |uri: Uri| {
        let message = "this route does not take that method";
        api::refusal(uri.path(), StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message)
    };
    (api::routes().merge(api::open_routes()).merge(open::routes()))
        .method_not_allowed_fallback(wrong_method)
        .fallback(not_found)
        .layer(from_fn_with_state(state.clone(), gate::pass))
        .with_state(state)
}
