//! Runs parsing, rendering, tokenizing and grammar compilation off the threads that serve
//! connections, and off the engine's.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use axum::body::HttpBody;
use axum::extract::Request;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::error::ApiError;
use super::request::{Fields, Job, Model};
use super::{body, limits};
use crate::grammars::Compiled;
use crate::state::{Caller, State};

/// The most requests of one tenant that are prepared at once.
const MAX_AT_ONCE: usize = 8;

/// One tenant's bodies may together take as much memory as this many of the largest.
const LARGEST_BODIES: usize = 32;

/// Gives each tenant its own few turns at preparation. That bounds the memory of requests being
/// tokenized, and one tenant's flood of long prompts never queues another's.
pub(super) struct Preparer {
    at_once: usize,
    tenants: Mutex<HashMap<Arc<str>, Allowance>>,
}

#[derive(Clone)]
struct Allowance {
    turns: Arc<Semaphore>,
    /// Kibibytes of bodies, from their first byte until they have been prepared.
    room: Arc<Semaphore>,
}

fn kibibytes(bytes: usize) -> u32 {
    bytes.div_ceil(1 << 10) as u32
}

impl Default for Preparer {
    fn default() -> Preparer {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Preparer { at_once: cores.clamp(2, MAX_AT_ONCE), tenants: Mutex::default() }
    }
}

impl Preparer {
    fn allowance(&self, tenant: &Arc<str>, body_limit: usize) -> Allowance {
        let mut tenants = self.tenants.lock().unwrap_or_else(PoisonError::into_inner);
        let fresh = || Allowance {
            turns: Arc::new(Semaphore::new(self.at_once)),
            room: Arc::new(Semaphore::new(LARGEST_BODIES * kibibytes(body_limit) as usize)),
        };
        tenants.entry(tenant.clone()).or_insert_with(fresh).clone()
    }
}

/// [`from_body`] for a job, whose grammar is then compiled. That takes none of the tenant's turns
/// here, so its other requests never wait for a schema.
pub(super) async fn job(
    state: &Arc<State>,
    caller: &Caller,
    request: Request,
    read: impl FnOnce(Fields, &Model) -> Result<Job, ApiError> + Send + 'static,
) -> Result<(Job, Option<Arc<Compiled>>), ApiError> {
    let (mut job, _room) = within_room(state, caller, request, read).await?;
    let Some(source) = job.grammar.take() else { return Ok((job, None)) };
    let compiled = state.grammars.compile(&caller.tenant.name, source).await;
    let compiled = compiled.map_err(|refusal| ApiError::of_grammar(refusal, job.schemas))?;
    Ok((job, Some(compiled)))
}

/// Reads the request's JSON body, and gives its fields to `work` on a thread that may block.
pub(super) async fn from_body<T: Send + 'static>(
    state: &Arc<State>,
    caller: &Caller,
    request: Request,
    work: impl FnOnce(Fields, &Model) -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    Ok(within_room(state, caller, request, work).await?.0)
}

/// Also gives the body's part of its tenant's room.
async fn within_room<T: Send + 'static>(
    state: &Arc<State>,
    caller: &Caller,
    request: Request,
    work: impl FnOnce(Fields, &Model) -> Result<T, ApiError> + Send + 'static,
) -> Result<(T, Option<OwnedSemaphorePermit>), ApiError> {
    let limit = limits::body_bytes(Model::of(state).window);
    let preparer = request.extensions().get::<Arc<Preparer>>().expect("`routes` adds the preparer");
    let Allowance { turns, room } = preparer.allowance(&caller.tenant.name, limit);
    let size = match request.body().size_hint().exact() {
        // It is refused unread, so it need not wait.
        Some(declared) if declared > limit as u64 => 0,
        declared => declared.map_or(limit, |declared| declared as usize),
    };
    let room = room.acquire_many_owned(kibibytes(size)).await;
    let bytes = body::read(request, limit).await?;
    // The turn goes with the work, which cannot be stopped if the client leaves.
    let turn = turns.acquire_owned().await;
    let state = state.clone();
    let task = tokio::task::spawn_blocking(move || {
        let (_turn, model) = (turn, Model::of(&state));
        let fields = body::parse(&bytes, model.window)?;
        drop(bytes);
        Ok((work(fields, &model)?, room.ok()))
    });
    task.await.unwrap_or_else(|_| Err(ApiError::internal("the request could not be prepared")))
}
