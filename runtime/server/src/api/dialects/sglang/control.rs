//! Flushing and aborting. In SGLang they reach the whole server, and here the caller's tenant.

use std::sync::Arc;

use axum::extract::{Request, State as Shared};
use axum::routing::{get, post};
use axum::{Extension, Router};

use crate::api::error::ApiError;
use crate::api::request::{Fields, Model};
use crate::api::{prepare, unless_revoked};
use crate::state::{Caller, State};

pub(super) fn routes() -> Router<Arc<State>> {
    Router::new()
        .route("/flush_cache", get(flush_cache).post(flush_cache))
        .route("/abort_request", post(abort_request))
}

async fn flush_cache(
    Shared(state): Shared<Arc<State>>,
    Extension(caller): Extension<Caller>,
) -> &'static str {
    state.engine.flush_cache(&caller.tenant);
    "Cache flushed.\n"
}

async fn abort_request(
    Shared(state): Shared<Arc<State>>,
    Extension(caller): Extension<Caller>,
    request: Request,
) -> Result<(), ApiError> {
    let read = prepare::from_body(&state, &caller, request, name, |name, _| name.len());
    let (name, _claim) = unless_revoked(&state, &caller, read).await?;
    tokio::task::block_in_place(|| state.live.abort(&caller.tenant.name, &name));
    Ok(())
}

/// What the names to be aborted start with.
fn name(mut fields: Fields, _: &Model) -> Result<String, ApiError> {
    let name = fields.take("rid")?.filter(|name: &String| !name.is_empty());
    let name = fields.take("abort_all")?.unwrap_or(false).then(String::new).or(name);
    let name =
        name.ok_or_else(|| fields.invalid("rid", "is required, unless `abort_all` is true"))?;
    fields.finish()?;
    Ok(name)
}
