//! The OpenAI and Workers AI routes: from an authenticated request to the engine, and back.
//!
//! A body becomes a job (`request`), the job runs on the engine (`run`), and its choices are
//! written in the client's dialect (`wire`).

mod body;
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

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Request, State as Shared};
use axum::http::StatusCode;
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Extension, Router};

use crate::state::{Caller, State};
use error::ApiError;
use request::{Fields, Job, Model};

pub use error::refusal;

/// Where Workers AI's routes start.
const ACCOUNT: &str = "/client/v4/accounts/{account}/ai";

/// The routes that need a caller.
pub fn routes() -> Router<Arc<State>> {
    let openai = Router::new()
        .route("/v1/completions", post(completions))
        .route("/v1/chat/completions", post(chat_completions));
    Router::new()
        .merge(openai.clone())
        .route("/v1/models/{*model}", get(models::retrieve))
        .route("/tokenize", post(tokens::tokenize))
        .route("/detokenize", post(tokens::detokenize))
        .nest(ACCOUNT, openai.route("/v1/models", get(models::list)))
        .route(&format!("{ACCOUNT}/run/{{*model}}"), post(workers_ai))
}

/// The routes that anyone may read. They say nothing about any tenant.
pub fn open_routes() -> Router<Arc<State>> {
    Router::new().route("/v1/models", get(models::list))
}

async fn completions(
    Shared(state): Shared<Arc<State>>,
    Extension(caller): Extension<Caller>,
    request: Request,
) -> Result<Response, ApiError> {
    generate(&state, &caller, request, request::completion).await
}

async fn chat_completions(
    Shared(state): Shared<Arc<State>>,
    Extension(caller): Extension<Caller>,
    request: Request,
) -> Result<Response, ApiError> {
    generate(&state, &caller, request, request::chat).await
}

async fn workers_ai(
    Shared(state): Shared<Arc<State>>,
    Extension(caller): Extension<Caller>,
    path: Result<Path<(String, String)>, PathRejection>,
    request: Request,
) -> Response {
    let name = path.map(|Path((_account, name))| name).unwrap_or_default();
    let read = move |fields, model: &Model| request::workers_ai(name, fields, model);
    generate(&state, &caller, request, read).await.unwrap_or_else(ApiError::for_cloudflare)
}

async fn generate(
    state: &Arc<State>,
    caller: &Caller,
    request: Request,
    read: impl FnOnce(Fields, &Model) -> Result<Job, ApiError> + Send + 'static,
) -> Result<Response, ApiError> {
    let begin = async {
        let (job, grammar, claim) = prepare::job(state, caller, request, read).await?;
        let claim = Arc::new(claim);
        let mut run = run::start(state, caller, &job, grammar, claim.clone()).await?;
        // Nothing is sent before the engine's first word, so a refusal always has its own status.
        run.ready().await;
        Ok((job, claim, run))
    };
    let (job, claim, run) = unless_revoked(state, caller, begin).await?;
    wire::respond(state, caller, job, claim, run).await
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
