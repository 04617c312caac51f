//! Holds the queue to its limits.
//!
//! The gate lets in whatever may start at the next step, and only that step's plan shows whether
//! it does. Requests that are then left waiting beyond a limit are turned away, newest first.

use super::Scheduler;
use crate::gate::TenantId;
use crate::sequence::{Sequence, SequenceId, State};
use crate::{Failure, Rejection};

impl Scheduler {
    /// Ends the tenant's newest request that has not started.
    pub fn displace(&mut self, tenant: TenantId) {
        if let Some(group) = self.outbox.newest_unstarted(tenant) {
            self.end_group(group, None, Err(Failure::Displaced));
        }
        self.gate.displaced(tenant);
    }

    /// Call it once all that can start has started.
    pub(super) fn limit_queue(&mut self) {
        for rank in 0..self.order.len() {
            let tenant = self.order[rank];
            while let Some(limit) = self.tenants[tenant].limits.queued
                && self.is_over(self.outbox.queued_by(tenant), limit, |s| s.tenant == tenant)
                && let Some(group) = self.outbox.newest_unstarted(tenant)
            {
                self.turn_away(group, Rejection::TenantQueueFull { limit });
            }
        }
        let limit = self.max_queued;
        while self.is_over(self.outbox.queued(), limit, |_| true)
            && let Some(group) = self.outbox.newest_of_longest_queue()
        {
            self.turn_away(group, Rejection::QueueFull { limit });
        }
        for &tenant in &self.order {
            let state = &mut self.tenants[tenant];
            let blocked = !state.waiting.is_empty();
            if std::mem::replace(&mut state.blocked, blocked) != blocked {
                self.gate.set_blocked(tenant, blocked);
            }
        }
    }

    /// A sequence that has ended keeps its place until its steps in flight complete. Its client
    /// cannot know that, so the request that follows it does not count as waiting.
    fn is_over(&self, queued: usize, limit: u32, counts: impl Fn(&Sequence) -> bool) -> bool {
        let ended = || self.running.iter().filter(|s| s.state == State::Ended && counts(s)).count();
        queued.checked_sub(limit as usize).is_some_and(|excess| excess > 0 && excess > ended())
    }

    fn turn_away(&mut self, group: SequenceId, rejection: Rejection) {
        self.outbox.reject(group, rejection);
        self.end_group(group, None, Err(Failure::Displaced));
    }
}
