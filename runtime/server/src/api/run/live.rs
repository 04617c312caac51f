//! The runs in progress, so that a tenant can abort its own by name.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use plimsoll_engine::Submitted;

use crate::api::request::Job;
use crate::state::Caller;

/// By tenant, and then by request id.
type Runs = HashMap<Arc<str>, HashMap<Arc<str>, Arc<Entry>>>;

#[derive(Default)]
pub struct Live(Mutex<Runs>);

struct Entry {
    submitted: Submitted,
    request_id: Arc<str>,
    /// Each prompt's name, and whether it has been aborted.
    prompts: Vec<(String, AtomicBool)>,
    n: usize,
}

/// A run's hold on the engine. Dropping it cancels whatever has not ended.
pub(super) struct Listed {
    live: Arc<Live>,
    tenant: Arc<str>,
    entry: Arc<Entry>,
}

impl Live {
    fn runs(&self) -> MutexGuard<'_, Runs> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn list(
        self: &Arc<Live>,
        caller: &Caller,
        job: &Job,
        submitted: Submitted,
    ) -> Listed {
        let (tenant, request_id) = (caller.tenant.name.clone(), caller.request_id.clone());
        let prompt = |place| (job.name(place, &request_id), AtomicBool::new(false));
        let (prompts, n) = ((0..job.prompts.len()).map(prompt).collect(), job.options.n() as usize);
        let entry = Arc::new(Entry { submitted, request_id: request_id.clone(), prompts, n });
        self.runs().entry(tenant.clone()).or_default().insert(request_id, entry.clone());
        Listed { live: self.clone(), tenant, entry }
    }

    /// Aborts each of this tenant's prompts whose name starts with `name`, and the request whose
    /// reply has `name` as its id.
    pub fn abort(&self, tenant: &str, name: &str) {
        let own = self.runs().get(tenant).map(|own| own.values().cloned().collect::<Vec<_>>());
        for entry in own.unwrap_or_default() {
            let is_whole = name.ends_with(&*entry.request_id);
            for (place, (own, aborted)) in entry.prompts.iter().enumerate() {
                if (is_whole || own.starts_with(name)) && !aborted.swap(true, Ordering::SeqCst) {
                    (0..entry.n)
                        .for_each(|choice| entry.submitted.cancel(place * entry.n + choice));
                }
            }
        }
    }
}

impl Listed {
    pub fn cancel(&self, index: usize) {
        self.entry.submitted.cancel(index);
    }

    pub fn is_aborted(&self, index: usize) -> bool {
        self.entry.prompts[index / self.entry.n].1.load(Ordering::SeqCst)
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        let mut runs = self.live.runs();
        let Some(own) = runs.get_mut(&self.tenant) else { return };
        own.remove(&self.entry.request_id);
        if own.is_empty() {
            runs.remove(&self.tenant);
        }
    }
}
