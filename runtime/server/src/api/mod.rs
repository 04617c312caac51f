//! The API's routes: from an authenticated request to the engine, and back.
//!
//! One of the `dialects` makes a job of a body, with the readers in `request`. The job runs on the
//! engine (`run`), and `wire` carries what the dialect writes of its choices.

mod body;
mod dialects;
mod error;
pub(crate) mod limits;
mod models;
mod prepare;
mod request;
mod run;
mod tokens;
mod wire;

#[cfg(test)]
mod growth;

use std::sync::Arc;

use axum::extract::{Request, State as Shared};
use axum::http::StatusCode;
use axum::response::Response;
use axum::routing::{MethodFilter, MethodRouter, get, on, post};
use axum::{Extension, Router};

use crate::state::{Caller, State};
use dialects::Read;
use error::ApiError;
use request::{Fields, Model};

pub use error::{Errors, refusal};
pub use run::Live;

/// The header by which Anthropic's clients are known, on the routes that they share with others.
pub const ANTHROPIC_VERSION: &str = "anthropic-version";

/// The routes that need a caller.
pub fn routes() -> Router<Arc<State>> {
    dialects::routes()
        .route("/v1/models/{*model}", get(models::retrieve))
        .route("/tokenize", answering(tokens::encode))
        .route("/detokenize", answering(tokens::decode))
}

/// The routes that anyone may read. They say nothing about any other tenant.
pub fn open_routes() -> Router<Arc<State>> {
    dialects::open_routes().route("/v1/models", get(models::list))
}

/// A route whose requests `read` makes jobs of.
fn generating(read: fn(Fields, &Model) -> Read) -> MethodRouter<Arc<State>> {
    generating_on(MethodFilter::POST, read)
}

fn generating_on(
    methods: MethodFilter,
    read: fn(Fields, &Model) -> Read,
) -> MethodRouter<Arc<State>> {
    on(methods, move |Shared(state), Extension(caller), request| async move {
        generate(&state, &caller, request, read).await
    })
}

/// A route whose JSON `write` makes without the engine.
fn answering(write: fn(Fields, &Model) -> Result<String, ApiError>) -> MethodRouter<Arc<State>> {
    post(move |Shared(state): Shared<Arc<State>>, Extension(caller), request| async move {
        let work = prepare::reply(&state, &caller, request, write);
        unless_revoked(&state, &caller, work).await.map(wire::json_response)
    })
}

/// The one path of every request that generates, in any dialect.
async fn generate(
    state: &Arc<State>,
    caller: &Caller,
    request: Request,
    read: impl FnOnce(Fields, &Model) -> Read + Send + 'static,
) -> Result<Response, ApiError> {
    let begin = async {
        let (read, grammar, claim) = prepare::job(state, caller, request, read).await?;
        let claim = Arc::new(claim);
        let mut run = run::start(state, caller, &read.0, grammar, claim.clone()).await?;
        // Nothing is sent before the engine's first word, so a refusal always has its own status.
        run.ready().await;
        Ok((read, claim, run))
    };
    let (read, claim, run) = unless_revoked(state, caller, begin).await?;
    wire::respond(state, caller, read, claim, run).await
}

/// Drops `wait`, and so cancels what it waits for, if the caller's key is revoked meanwhile.
async fn unless_revoked<T>(
    state: &State,
    caller: &Caller,
    wait: impl Future<Output = Result<T, ApiError>>,
) -> Result<T, ApiError> {
    let message = "the API key was revoked while this request waited";
    tokio::select! {
        biased;
        () = state.revoked(caller) => {
            Err(ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message))
        }
        outcome = wait => outcome,
    }
}
