//! Watches a request's body at a decode worker, so that any refusal frees prefill's pages.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use axum::body::Body;
use axum::extract::Request;
use http_body_util::BodyExt;
use plimsoll_handoff::Sightings;

/// The tickets in as much of a body as has been read, or thrown away. When the body and the last
/// clone have gone, their pages are freed, unless the request was admitted.
#[derive(Clone)]
pub struct Tickets(Arc<Mutex<Sightings>>);

impl Tickets {
    pub(super) fn watch(request: &mut Request, sightings: Sightings) -> Tickets {
        let tickets = Tickets(Arc::new(Mutex::new(sightings)));
        let watcher = tickets.clone();
        let body = std::mem::take(request.body_mut()).inspect_frame(move |frame| {
            frame.data_ref().inspect(|bytes| watcher.sightings().scan(bytes));
        });
        *request.body_mut() = Body::new(body);
        tickets
    }

    pub(super) fn sightings(&self) -> MutexGuard<'_, Sightings> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
