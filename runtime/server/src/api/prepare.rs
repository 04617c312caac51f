//! Runs parsing, rendering, tokenizing and grammar compilation off the threads that serve
//! connections, and off the engine's.

use std::sync::Arc;

use axum::body::{Bytes, HttpBody};
use axum::extract::Request;

use super::dialects::{Read, Task};
use super::error::ApiError;
use super::request::{Fields, Model};
use super::{body, limits};
use crate::grammars::{Compiled, Refusal};
use crate::room::{Claim, charged};
use crate::state::{Caller, State};

/// A job, its grammar, and the claim that covers it. Compiling takes none of the tenant's turns
/// here, so its other requests never wait for a schema.
pub(super) async fn job(
    state: &Arc<State>,
    caller: &Caller,
    request: Request,
    read: impl FnOnce(Fields, &Model) -> Read + Send + 'static,
) -> Result<(Task, Option<Arc<Compiled>>, Claim), ApiError> {
    let (mut task, claim) = from_body(state, caller, request, read, held_bytes).await?;
    let mut compiled = None;
    for source in std::mem::take(&mut task.0.grammars) {
        compiled = Some(state.grammars.compile(&caller.tenant.name, source).await);
        // Only a refusal that every server would give may change the grammar, and so the answer.
        if !matches!(compiled, Some(Err(Refusal::Schema(_)))) {
            break;
        }
    }
    let compiled = compiled.transpose().map_err(|why| ApiError::of_grammar(why, task.0.schemas))?;
    Ok((task, compiled, claim))
}

pub(super) fn held_bytes((job, dialect): &Task, model: &Model) -> usize {
    job.held_bytes(model) + dialect.held_bytes()
}

/// A reply that needs no engine.
pub(super) async fn reply(
    state: &Arc<State>,
    caller: &Caller,
    request: Request,
    write: fn(Fields, &Model) -> Result<String, ApiError>,
) -> Result<Bytes, ApiError> {
    let (text, claim) = from_body(state, caller, request, write, |text, _| text.capacity()).await?;
    Ok(charged(text, claim))
}

/// Reads the request's JSON body, and gives its fields to `work` on a thread that may block. The
/// claim that covered the body then covers the result, which takes `held` bytes.
pub(super) async fn from_body<T: Send + 'static>(
    state: &Arc<State>,
    caller: &Caller,
    request: Request,
    work: impl FnOnce(Fields, &Model) -> Result<T, ApiError> + Send + 'static,
    held: fn(&T, &Model) -> usize,
) -> Result<(T, Claim), ApiError> {
    let (room, tenant) = (&state.room, &caller.tenant.name);
    let limit = limits::body_bytes(Model::of(state, None).window);
    let size = match request.body().size_hint().exact() {
        // It is refused unread, so it need not wait.
        Some(declared) if declared > limit as u64 => 0,
        declared => declared.map_or(limit, |declared| declared as usize),
    };
    let body_turn = room.workspace.body_turn(tenant, size).await;
    let (coding, mut claim) = (body::coding(request.headers()), room.memory.claim(tenant));
    let bytes = body::read(request, limit, &mut claim).await?;
    let turn = room.workspace.turn(tenant, limits::preparation_bytes(bytes.len())).await;
    let (state, tenant) = (state.clone(), caller.tenant.clone());
    // The turns and the claim go with the work, which cannot be stopped if the client leaves.
    let task = tokio::task::spawn_blocking(move || {
        let (_turns, model) = ((turn, body_turn), Model::of(&state, Some(&tenant)));
        let fields = body::parse(&bytes, coding, model.window)?;
        drop(bytes);
        let result = work(fields, &model)?;
        claim.admit(held(&result, &model))?;
        Ok((result, claim))
    });
    task.await.unwrap_or_else(|_| Err(ApiError::internal("the request could not be prepared")))
}
