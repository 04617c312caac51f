//! The HTTP server around the API: connections, authentication and the operational routes.

mod body;
mod connection;
mod cors;
mod gate;
mod listener;
mod open;
mod progress;
mod seats;
mod trace;

use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::middleware::from_fn_with_state;
use axum::response::Response;

pub use cors::origin;
pub use gate::secret;
pub use listener::{Limits, Listener, Listening};
pub use open::scraped;
pub use trace::Trace;

use crate::api;
use crate::state::State;

/// Every request passes the gate, whether or not it has a route.
fn router(state: Arc<State>) -> Router {
    let not_found = async |request: Request| {
        refuse(request, StatusCode::NOT_FOUND, "not_found", "there is no such route").await
    };
    let wrong_method = async |request: Request| {
        let message = "this route does not take that method";
        refuse(request, StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message).await
    };
    let router = (api::routes().merge(api::open_routes()).merge(open::routes()))
        .method_not_allowed_fallback(wrong_method)
        .fallback(not_found)
        .layer(from_fn_with_state(state.clone(), gate::pass))
        .with_state(state.clone());
    let origins = &state.guards.origins;
    if origins.is_empty() { router } else { router.layer(cors::layer(origins)) }
}

/// Answers a request that no route will read, and leaves its connection fit for the next.
async fn refuse(request: Request, status: StatusCode, code: &'static str, why: &str) -> Response {
    let response = api::refusal(status, code, why);
    body::discard(request).await;
    response
}
