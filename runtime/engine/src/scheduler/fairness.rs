//! The order in which tenants are served. Rows, places and pages are compared between tenants after
//! division by their weights.

use super::{Scheduler, TenantState};
use crate::gate::{CANARY, TenantId};

/// How many steps' rows a tenant can save up by being served less than the others.
const CREDIT_STEPS: usize = 4;
/// What one of anything weighs for a tenant of weight one.
const UNIT: u64 = 1 << 16;

impl TenantState {
    fn weigh(&self, count: usize) -> u64 {
        count as u64 * (UNIT / u64::from(self.limits.weight.get()))
    }
}

impl Scheduler {
    pub(super) fn weigh(&self, tenant: TenantId, count: usize) -> u64 {
        self.tenants[tenant].weigh(count)
    }

    /// Counts rows of the step that is being planned.
    pub(super) fn serve(&mut self, tenant: TenantId, rows: usize) {
        if tenant != CANARY {
            let state = &mut self.tenants[tenant];
            state.served += state.weigh(rows);
            self.most_served = self.most_served.max(state.served);
        }
    }

    /// A tenant's part of the batch, rounded up, among those that have sequences.
    pub(super) fn fair_places(&self, tenant: TenantId) -> usize {
        let weight = |tenant: &TenantId| usize::from(self.tenants[*tenant].limits.weight.get());
        (self.batch * weight(&tenant)).div_ceil(self.order.iter().map(weight).sum())
    }

    /// Drops idle tenants from the order, limits the credit of the rest, and sorts them. Between
    /// equals, the one whose request has waited longest goes first.
    pub(super) fn rank_tenants(&mut self) {
        // The lightest tenant's steps, or one of those would cost a heavy tenant all that it is owed.
        let credits = self.order.iter().map(|&it| self.weigh(it, CREDIT_STEPS * self.limits.rows));
        let Some(credit) = credits.max() else { return };
        let floor = self.most_served.saturating_sub(credit);
        let tenants = &mut self.tenants;
        self.order.retain(|&tenant| {
            let state = &mut tenants[tenant];
            state.served = state.served.max(floor);
            state.rank = None;
            if state.waiting.is_empty() && std::mem::take(&mut state.blocked) {
                self.gate.set_blocked(tenant, false);
            }
            state.running > 0 || !state.waiting.is_empty()
        });
        self.order.sort_unstable_by_key(|&tenant| {
            let state = &tenants[tenant];
            (state.served, state.waiting.oldest(), tenant)
        });
        for (rank, &tenant) in self.order.iter().enumerate() {
            tenants[tenant].rank = Some(rank);
        }
    }
}
