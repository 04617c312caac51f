//! Each request's sink, and its place in the queue.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use crate::canary::Canary;
use crate::gate::{CANARY, Place, TenantId};
use crate::sequence::{Sequence, SequenceId};
use crate::{Event, Failure, Finish, Rejection, Sink};

/// The sequences that were admitted together.
struct Group {
    sink: Box<dyn Sink>,
    place: Place,
    arrived: Duration,
    len: usize,
    /// Its sequences that have never left the queue, and those that have not ended.
    queued: usize,
    live: usize,
    /// The sink has refused an event, so anything more would leave a gap.
    abandoned: bool,
}

pub(crate) struct Outbox {
    groups: BTreeMap<SequenceId, Group>,
    /// The groups of which no sequence has left the queue.
    unstarted: BTreeSet<SequenceId>,
    /// By tenant, the groups of which some sequence has not.
    queued: Vec<usize>,
    /// Abandoned groups, to be cancelled.
    pub abandoned: Vec<SequenceId>,
    pub canary: Canary,
}

impl Outbox {
    pub fn new(canary: Canary) -> Outbox {
        let (groups, unstarted, queued) = Default::default();
        Outbox { groups, unstarted, queued, abandoned: Vec::new(), canary }
    }

    pub fn open(&mut self, ids: Range<u64>, sink: Box<dyn Sink>, place: Place, arrived: Duration) {
        let len = (ids.end - ids.start) as usize;
        self.queued.resize(self.queued.len().max(place.tenant + 1), 0);
        self.queued[place.tenant] += 1;
        let group = Group { sink, place, arrived, len, queued: len, live: len, abandoned: false };
        self.groups.insert(ids.start, group);
        self.unstarted.insert(ids.start);
    }

    /// A group's tenant and sequences, until the last has ended.
    pub fn members(&self, id: SequenceId) -> Option<(TenantId, Range<SequenceId>)> {
        self.groups.get(&id).map(|group| (group.place.tenant, id..id + group.len as u64))
    }

    pub fn groups(&self) -> Vec<SequenceId> {
        self.groups.keys().copied().collect()
    }

    /// The group that has waited longest to start, and its arrival.
    pub fn longest_waiting(&self) -> Option<(SequenceId, Duration)> {
        self.unstarted.first().map(|id| (*id, self.groups[id].arrived))
    }

    pub fn newest_unstarted(&self, tenant: TenantId) -> Option<SequenceId> {
        self.unstarted.iter().rev().find(|id| self.groups[id].place.tenant == tenant).copied()
    }

    /// The newest group that has not started, of the tenants that have one and most groups waiting.
    pub fn newest_of_longest_queue(&self) -> Option<SequenceId> {
        self.unstarted.iter().copied().max_by_key(|id| self.queued[self.groups[id].place.tenant])
    }

    pub fn queued_by(&self, tenant: TenantId) -> usize {
        self.queued[tenant]
    }

    pub fn queued(&self) -> usize {
        self.queued.iter().sum()
    }

    pub fn reject(&mut self, id: SequenceId, rejection: Rejection) {
        if let Some(group) = self.groups.get_mut(&id) {
            group.sink.rejected(rejection);
        }
    }

    /// A sequence has left the queue for the first time.
    pub fn dequeue(&mut self, sequence: &mut Sequence, now: Duration) {
        sequence.dequeued = Some(now);
        self.unstarted.remove(&sequence.group);
        self.count_down(sequence.group);
    }

    fn count_down(&mut self, id: SequenceId) {
        if let Some(group) = self.groups.get_mut(&id) {
            group.queued -= 1;
            if group.queued == 0 {
                self.queued[group.place.tenant] -= 1;
                group.place.run();
            }
        }
    }

    pub fn send(&mut self, sequence: &Sequence, event: Event) {
        if sequence.tenant == CANARY {
            self.canary.record(event);
        } else if let Some(group) = self.groups.get_mut(&sequence.group)
            && !group.abandoned
            && !group.sink.send((sequence.id - sequence.group) as usize, event)
        {
            group.abandoned = true;
            self.abandoned.push(sequence.group);
        }
    }

    /// Reports a sequence's end, and says whether it finished with nothing lost.
    pub fn end(
        &mut self,
        sequence: &Sequence,
        mut outcome: Result<Finish, Failure>,
        now: Duration,
    ) -> bool {
        if sequence.tenant == CANARY {
            self.canary.record(Event::Ended(sequence.ended(outcome, now)));
            return false;
        }
        if sequence.dequeued.is_none() {
            self.count_down(sequence.group);
        }
        let Some(mut group) = self.groups.remove(&sequence.group) else { return false };
        if group.abandoned {
            outcome = outcome.map(|_| Finish::Cancelled);
        }
        let finished = outcome.as_ref().is_ok_and(|finish| *finish != Finish::Cancelled);
        let index = (sequence.id - sequence.group) as usize;
        let event = Event::Ended(sequence.ended(outcome, now));
        group.live -= 1;
        if group.live == 0 {
            // The place goes first: the client's next request must find it free.
            self.unstarted.remove(&sequence.group);
            drop(group.place);
            return group.sink.send(index, event) && finished;
        }
        if !group.sink.send(index, event) && !group.abandoned {
            group.abandoned = true;
            self.abandoned.push(sequence.group);
        }
        self.groups.insert(sequence.group, group);
        finished
    }
}
