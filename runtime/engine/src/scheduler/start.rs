//! Which waiting sequences start.
//!
//! Tenants take turns, least served first, and each tenant's sequences go in order. A sequence
//! starts only when the next step has rows for it, so that it holds no page idly and finds in the
//! cache whatever was computed just before it.

use super::Scheduler;
use crate::gate::{CANARY, TenantId};
use crate::kv::{Outset, Shortage};
use crate::sequence::{Sequence, State, Work};
use crate::{Event, Finish};

/// The canary sorts before every request.
const CANARY_ID: u64 = 0;

enum Verdict {
    Start,
    /// It waits for its own tenant's limits or a place in the batch, or will be cheaper after the
    /// next step.
    Wait,
    /// It waits for the pool. Only a tenant that would still use fewer pages than its own may
    /// overtake it, or a large prompt would wait for ever.
    NoPages,
}

impl Scheduler {
    pub(super) fn start_waiting(&mut self) {
        if let Some(request) = self.outbox.canary.begin(self.now) {
            self.start(Sequence { id: CANARY_ID, ..Sequence::new(CANARY, request, None, None) });
        }
        let (mut rows, mut allowance) = (0, u64::MAX);
        for rank in 0..self.order.len() {
            let tenant = self.order[rank];
            rows += self.prefill_rows(tenant);
            while rows < self.limits.rows && !self.tenants[tenant].waiting.is_empty() {
                match self.judge(tenant, allowance) {
                    Verdict::Start => {
                        let first = self.tenants[tenant].waiting.pop_first();
                        rows += first.map_or(0, |(_, sequence)| self.start(sequence));
                        continue;
                    }
                    Verdict::Wait => {}
                    Verdict::NoPages => allowance = allowance.min(self.pages_with(tenant, 0)),
                }
                break;
            }
        }
    }

    /// The prompt rows that a tenant's running sequences have yet to submit.
    fn prefill_rows(&self, tenant: TenantId) -> usize {
        if self.tenants[tenant].running == 0 {
            return 0;
        }
        let own = self.running.iter().filter(|sequence| sequence.tenant == tenant);
        own.map(|s| if let Work::Rows(rows @ 2..) = s.work() { rows } else { 0 }).sum()
    }

    /// Decides on the tenant's first waiting sequence, preempting for it where that is fair.
    /// `allowance` is the most pages, weighed, that the tenant may then use.
    fn judge(&mut self, tenant: TenantId, allowance: u64) -> Verdict {
        loop {
            let state = &self.tenants[tenant];
            let Some((_, sequence)) = state.waiting.first_key_value() else { return Verdict::Wait };
            if state.running >= state.limits.running || !self.has_place(tenant) {
                return Verdict::Wait;
            }
            if self.sibling_is_prefilling(sequence) {
                return Verdict::Wait;
            }
            let (wanted, shares) = (self.outset(sequence).wanted, self.shares_for(sequence));
            let shelves = || self.kv.shelves.iter().enumerate();
            let short_of = |cause| {
                shelves()
                    .position(|(at, it)| it.shortage(tenant, shares[at], wanted[at]) == Some(cause))
            };
            if short_of(Shortage::Share).is_some() || self.pages_with(tenant, wanted[0]) > allowance
            {
                return Verdict::Wait;
            }
            // One spare page for each reply that still grows saves most preemptions.
            let growing = |group: usize| {
                let grows = |s: &&Sequence| self.kv.grows(&s.tables, group, s.most_rows());
                self.running.iter().filter(grows).count()
            };
            let short = short_of(Shortage::Pool);
            let tight = || shelves().position(|(at, it)| it.spare() < wanted[at] + growing(at));
            let Some(group) = short.or_else(tight) else { return Verdict::Start };
            let victim = self.richer_victim(tenant, group, wanted[group]);
            if short.is_none() && (victim.is_some() || state.running == 0) {
                return Verdict::Start;
            }
            let freed = match victim {
                None if short.is_some() => self.drop_richer_hold(tenant, group, wanted[group]),
                _ => self.preempt(victim),
            };
            if !freed {
                return Verdict::NoPages;
            }
        }
    }

    /// What it uses and `more`, weighed, of the first group, which has a page for every page of tokens.
    fn pages_with(&self, tenant: TenantId, more: usize) -> u64 {
        self.weigh(tenant, self.kv.shelves[0].used_by(tenant) + more)
    }

    fn outset(&self, sequence: &Sequence) -> Outset {
        let is_handed = sequence.transfer.source.is_some();
        self.kv.outset(sequence.tenant, sequence.reusable(self.page), sequence.known(), is_handed)
    }

    /// A full batch still takes a tenant that has less than its part of it. The most served
    /// tenant's youngest sequences then pause, and keep their pages.
    fn has_place(&self, tenant: TenantId) -> bool {
        let (batch, own) = (self.batch, self.tenants[tenant].running);
        let running = self.running.len() - self.tenants[CANARY].running;
        running < batch || (running < 2 * batch && own < self.fair_places(tenant))
    }

    /// Whether another choice of the same request is about to cache this one's prompt.
    fn sibling_is_prefilling(&self, sequence: &Sequence) -> bool {
        let keys = sequence.reusable(self.page);
        let siblings = self.running.iter().filter(|other| other.group == sequence.group);
        !keys.is_empty()
            && siblings.filter(|other| other.state != State::Ended).any(|other| {
                other.tables[0].sealed() < keys.len()
                    && other.reusable(self.page).get(keys.len() - 1) == keys.last()
            })
    }

    /// Gives a sequence its pages, and returns the rows that it must compute.
    fn start(&mut self, mut sequence: Sequence) -> usize {
        let (tenant, shares) = (sequence.tenant, self.shares_for(&sequence));
        if sequence.dequeued.is_none() {
            sequence.reserve(&self.kv, self.page, self.vocab);
            self.outbox.dequeue(&mut sequence, self.now);
        }
        if !sequence.is_done() {
            let (outset, mut tables) =
                (self.outset(&sequence), std::mem::take(&mut sequence.tables));
            self.kv.begin(&mut tables, (tenant, shares), sequence.reusable(self.page), &outset);
            (sequence.written, sequence.fork) = (outset.hit * self.page, outset.fork);
            (sequence.tables, sequence.scheduled) = (tables, sequence.written);
        }
        sequence.state = State::Active;
        // Its constraint may have answered while it was preempted.
        self.unsettled |= sequence.awaited.is_some();
        self.tenants[tenant].running += 1;
        let index = self.running.partition_point(|other| other.id < sequence.id);
        self.running.insert(index, sequence);

        let sequence = &mut self.running[index];
        if !sequence.announced {
            sequence.cached = sequence.written;
            if sequence.is_done() {
                self.announce(index);
                self.end(index, Ok(Finish::Length));
            } else if !self.begin_import(index) && self.may_recompute(index) {
                self.announce(index);
            }
        }
        if let Work::Rows(rows) = self.running[index].work() { rows } else { 0 }
    }

    /// Tells the caller that the sequence has started.
    pub(super) fn announce(&mut self, index: usize) {
        let sequence = &mut self.running[index];
        sequence.announced = true;
        if sequence.tenant != CANARY {
            self.stats.prompt_tokens += sequence.prompt_len() as u64;
            self.stats.cached_tokens += sequence.cached as u64;
        }
        self.outbox.send(sequence, Event::Started);
    }
}
