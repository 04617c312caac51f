//! The queue's limits, applied on the caller's thread so that a refusal never waits for a step.
//! What gets past them and then cannot start is left to the scheduler's `queue`.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::{Rejection, TenantLimits};

/// A tenant's index, in order of first arrival.
pub(crate) type TenantId = usize;

/// The tenant of the engine's own request. No name leads to it.
pub(crate) const CANARY: TenantId = 0;

/// Counts requests from admission to their end.
#[derive(Clone)]
pub(crate) struct Gate(Arc<Mutex<Counts>>);

struct Counts {
    max_queued: u32,
    /// How many sequences run at once when pages are plentiful.
    batch: u32,
    ids: HashMap<Arc<str>, TenantId>,
    tenants: Vec<Count>,
    queued: u32,
    running: u32,
}

#[derive(Clone, Copy, Default)]
struct Count {
    queued: u32,
    running: u32,
    /// Queued requests that the scheduler has yet to displace.
    displaced: u32,
    /// The scheduler could not start its next request.
    blocked: bool,
}

/// One request's part of the counts.
pub(crate) struct Place {
    gate: Gate,
    pub tenant: TenantId,
    running: bool,
}

impl Gate {
    pub fn new(max_queued: u32, batch: u32) -> Gate {
        let (ids, tenants) = (HashMap::new(), vec![Count::default()]);
        Gate(Arc::new(Mutex::new(Counts {
            max_queued,
            batch,
            ids,
            tenants,
            queued: 0,
            running: 0,
        })))
    }

    fn lock(&self) -> MutexGuard<'_, Counts> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A request that may start at once does not count as waiting, so a limit of zero still
    /// serves. When the queue is full, a tenant with little of it takes a place from the one with
    /// most, which is returned: otherwise a flood would shut everybody else out.
    pub fn enter(
        &self,
        name: &Arc<str>,
        limits: TenantLimits,
    ) -> Result<(Place, Option<TenantId>), Rejection> {
        let counts = &mut *self.lock();
        let tenant = *counts.ids.entry(name.clone()).or_insert_with(|| {
            counts.tenants.push(Count::default());
            counts.tenants.len() - 1
        });
        let own = counts.tenants[tenant];
        let free = match own.blocked {
            true => 0,
            false => (limits.running.unwrap_or(u32::MAX).saturating_sub(own.running))
                .min(counts.batch.saturating_sub(counts.running).max(u32::from(own.running == 0))),
        };
        if let Some(limit) = limits.queued.filter(|limit| own.queued >= limit.saturating_add(free))
        {
            return Err(Rejection::TenantQueueFull { limit });
        }
        let mut displaced = None;
        let starts_now = own.queued < free;
        if !starts_now && counts.queued >= counts.max_queued.saturating_add(free) {
            let waiting = |count: &Count| count.queued.saturating_sub(count.displaced);
            let longest = counts.tenants.iter_mut().enumerate().max_by_key(|(_, c)| waiting(c));
            let Some((id, count)) = longest.filter(|(_, c)| waiting(c) > own.queued + 1) else {
                return Err(Rejection::QueueFull { limit: counts.max_queued });
            };
            count.displaced += 1;
            displaced = Some(id);
        }
        counts.tenants[tenant].queued += 1;
        counts.queued += 1;
        Ok((Place { gate: self.clone(), tenant, running: false }, displaced))
    }

    /// `None` for a tenant that has never sent a request.
    pub fn tenant(&self, name: &str) -> Option<TenantId> {
        self.lock().ids.get(name).copied()
    }

    /// Every tenant that has ever sent one.
    pub fn tenants(&self) -> Vec<(Arc<str>, TenantId)> {
        self.lock().ids.iter().map(|(name, id)| (name.clone(), *id)).collect()
    }

    /// The scheduler has dealt with one displacement.
    pub fn displaced(&self, tenant: TenantId) {
        self.lock().tenants[tenant].displaced -= 1;
    }

    pub fn set_blocked(&self, tenant: TenantId, blocked: bool) {
        self.lock().tenants[tenant].blocked = blocked;
    }
}

impl Place {
    /// Every sequence of the request has left the queue.
    pub fn run(&mut self) {
        let counts = &mut *self.gate.lock();
        let own = &mut counts.tenants[self.tenant];
        (own.queued, counts.queued) = (own.queued - 1, counts.queued - 1);
        (own.running, counts.running) = (own.running + 1, counts.running + 1);
        self.running = true;
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let counts = &mut *self.gate.lock();
        let own = &mut counts.tenants[self.tenant];
        if self.running {
            (own.running, counts.running) = (own.running - 1, counts.running - 1);
        } else {
            (own.queued, counts.queued) = (own.queued - 1, counts.queued - 1);
        }
    }
}
