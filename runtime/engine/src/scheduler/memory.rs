//! Who gives way when pages run out.
//!
//! A sequence starts with pages for every token it has, so only replies grow. The oldest running
//! sequence is never preempted, and admission has checked that it fits the pool and its tenant's
//! share alone. It therefore ends, and so, in turn, does every other.

use super::Scheduler;
use crate::gate::{CANARY, TenantId};
use crate::kv::Shortage;
use crate::sequence::{Sequence, SequenceId, State, Work, pages};

impl Scheduler {
    /// The pages that a sequence's tenant may hold. A share that was lowered after admission
    /// still lets the sequence finish.
    pub(super) fn share_for(&self, sequence: &Sequence) -> usize {
        self.tenants[sequence.tenant].limits.pages.max(sequence.most_pages(self.page))
    }

    /// Whether the sequence has a page for its next row.
    pub(super) fn has_room(&self, sequence: &Sequence) -> bool {
        pages(sequence.scheduled + 1, self.page) <= sequence.table.len()
    }

    /// Gives a page to each sequence that needs one, oldest first.
    pub(super) fn grow_running(&mut self) {
        let mut from = 0;
        loop {
            let start = self.running.partition_point(|sequence| sequence.id < from);
            let needy =
                |sequence: &&Sequence| sequence.work() != Work::None && !self.has_room(sequence);
            let Some(id) = self.running[start..].iter().find(needy).map(|s| s.id) else { return };
            self.grow(id);
            from = id + 1;
        }
    }

    fn grow(&mut self, id: SequenceId) {
        while let Some(index) = self.find(id) {
            let (tenant, share) =
                (self.running[index].tenant, self.share_for(&self.running[index]));
            let victim = match self.kv.shortage(tenant, share, 1) {
                None => {
                    let table = &mut self.running[index].table;
                    return self.kv.grow(table, tenant, share, table.len() + 1);
                }
                Some(Shortage::Share) => self.victim(|other| other.tenant == tenant),
                Some(Shortage::Pool) => self.victim(|_| true),
            };
            if !self.preempt(victim) {
                return;
            }
        }
    }

    /// The youngest eligible sequence of the tenant that uses the most pages.
    fn victim(&self, eligible: impl Fn(&Sequence) -> bool) -> Option<usize> {
        let requests = self.running.iter().enumerate().filter(|(_, s)| s.tenant != CANARY);
        let goes_on = |s: &Sequence| s.state == State::Active && !s.is_done();
        let others = requests.skip(1).filter(|(_, s)| goes_on(s) && eligible(s));
        others.max_by_key(|(_, s)| (self.kv.used_by(s.tenant), s.id)).map(|(index, _)| index)
    }

    /// A sequence that should make way for `wanted` more pages of `tenant`'s: one whose own tenant
    /// would still have at least as many afterwards, so that the two cannot take turns for ever.
    pub(super) fn richer_victim(&self, tenant: TenantId, wanted: usize) -> Option<usize> {
        let after = self.kv.used_by(tenant) + wanted;
        self.victim(|other| self.kv.used_by(other.tenant) >= after + other.table.len())
    }

    /// Says whether pages were freed. While some are on their way back, nobody else is preempted.
    pub(super) fn preempt(&mut self, victim: Option<usize>) -> bool {
        let leaving =
            |sequence: &Sequence| matches!(sequence.state, State::Ended | State::Preempted);
        let Some(index) = victim.filter(|_| !self.running.iter().any(leaving)) else {
            return false;
        };
        self.running[index].state = State::Preempted;
        self.stats.preemptions += 1;
        let at_rest = self.running[index].in_flight == 0;
        self.sweep();
        at_rest
    }
}
