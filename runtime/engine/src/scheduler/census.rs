//! What the scheduler holds, in total and for each tenant.

use super::Scheduler;
use crate::gate::TenantId;
use crate::kv::Shelf;
use crate::{Census, Holding};

impl Scheduler {
    /// Brings the gauges in [`Scheduler::stats`] up to date.
    pub fn measure(&mut self) {
        let tenants = self.order.iter().map(|&tenant| &self.tenants[tenant]);
        self.stats.running = tenants.clone().map(|tenant| tenant.running as u64).sum();
        self.stats.waiting = tenants.map(|tenant| tenant.waiting.len() as u64).sum();
        self.stats.waiting += self.postponed.len() as u64;
        self.stats.used_pages = self.kv.total(Shelf::used);
        self.stats.cached_pages = self.kv.total(Shelf::cached);
        self.stats.held = self.holds.len() as u64;
        self.stats.canaries = self.outbox.canary.runs;
    }

    pub fn census(&self) -> Census {
        let mut holdings: Vec<_> = (0..self.tenants.len()).map(|id| self.holding(id)).collect();
        self.postponed.values().for_each(|sequence| holdings[sequence.tenant].waiting += 1);
        let named = self.gate.tenants().into_iter().filter_map(|(name, id)| {
            holdings.get(id).filter(|it| **it != Holding::default()).map(|it| (name, *it))
        });
        Census { tenants: named.collect(), is_scrubbed: !self.kv.needs_scrub() }
    }

    fn holding(&self, tenant: TenantId) -> Holding {
        let pages = |count: fn(&Shelf, TenantId) -> usize| {
            self.kv.shelves.iter().map(|shelf| count(shelf, tenant) as u64).sum()
        };
        Holding {
            running: self.tenants[tenant].running as u64,
            waiting: self.tenants[tenant].waiting.len() as u64,
            used_pages: pages(Shelf::used_by),
            cached_pages: pages(Shelf::cached_by),
        }
    }
}
