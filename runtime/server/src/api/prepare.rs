//! Runs parsing, rendering, tokenizing and grammar compilation off the threads that serve
//! connections, and off the engine's.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use axum::extract::Request;
use tokio::sync::Semaphore;

use super::error::ApiError;
use super::request::{Fields, Model};
use super::{body, limits};
use crate::state::{Caller, State};

/// The most requests of one tenant that are prepared at once.
const MAX_AT_ONCE: usize = 8;

/// Gives each tenant its own few turns at preparation. That bounds the memory of requests being
/// tokenized, and one tenant's flood of long prompts never queues another's.
pub(super) struct Preparer {
    at_once: usize,
    tenants: Mutex<HashMap<Arc<str>, Arc<Semaphore>>>,
}

impl Default for Preparer {
    fn default() -> Preparer {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Preparer { at_once: cores.clamp(2, MAX_AT_ONCE), tenants: Mutex::default() }
    }
}

impl Preparer {
    fn turns(&self, tenant: &Arc<str>) -> Arc<Semaphore> {
        let mut tenants = self.tenants.lock().unwrap_or_else(PoisonError::into_inner);
        let fresh = || Arc::new(Semaphore::new(self.at_once));
        tenants.entry(tenant.clone()).or_insert_with(fresh).clone()
    }
}

/// Reads the request's JSON body, and gives its fields to `work` on a thread that may block.
pub(super) async fn from_body<T: Send + 'static>(
    state: &Arc<State>,
    caller: &Caller,
    request: Request,
    work: impl FnOnce(Fields, &Model) -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    let preparer = request.extensions().get::<Arc<Preparer>>();
    let turns = preparer.expect("`routes` adds the preparer").turns(&caller.tenant.name);
    let bytes = body::read(request, limits::body_bytes(Model::of(state).window)).await?;
    // The turn goes with the work, which cannot be stopped if the client leaves.
    let turn = turns.acquire_owned().await;
    let state = state.clone();
    let task = tokio::task::spawn_blocking(move || {
        let (_turn, model) = (turn, Model::of(&state));
        let fields = body::parse(&bytes, model.window)?;
        drop(bytes);
        work(fields, &model)
    });
    task.await.unwrap_or_else(|_| Err(ApiError::internal("the request could not be prepared")))
}
