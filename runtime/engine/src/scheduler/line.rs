//! One tenant's waiting sequences, in the order in which they start.

use std::collections::{BTreeMap, BTreeSet};

use crate::sequence::{Sequence, SequenceId};

#[derive(Default)]
pub(super) struct Line {
    sequences: BTreeMap<SequenceId, Sequence>,
    order: BTreeSet<Place>,
}

type Place = (Option<i64>, SequenceId);

/// Lowest priority value first, then oldest. One that has run before goes ahead of them all: no
/// time limit covers it any more, so it must not be overtaken for ever.
fn place(sequence: &Sequence) -> Place {
    (sequence.dequeued.is_none().then_some(sequence.priority), sequence.id)
}

impl Line {
    pub fn insert(&mut self, id: SequenceId, sequence: Sequence) {
        self.order.insert(place(&sequence));
        self.sequences.insert(id, sequence);
    }

    pub fn remove(&mut self, id: &SequenceId) -> Option<Sequence> {
        self.sequences.remove(id).inspect(|sequence| _ = self.order.remove(&place(sequence)))
    }

    pub fn first_key_value(&self) -> Option<(&SequenceId, &Sequence)> {
        self.sequences.get_key_value(&self.order.first()?.1)
    }

    pub fn pop_first(&mut self) -> Option<(SequenceId, Sequence)> {
        self.sequences.remove_entry(&self.order.pop_first()?.1)
    }

    /// The one that has waited longest. Priorities play no part between tenants.
    pub fn oldest(&self) -> Option<SequenceId> {
        self.sequences.keys().next().copied()
    }

    pub fn len(&self) -> usize {
        self.sequences.len()
    }

    pub fn is_empty(&self) -> bool {
        self.sequences.is_empty()
    }
}
