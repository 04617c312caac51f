//! The static scratch layout: values whose lives do not overlap share memory.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};

use crate::{Graph, ValueId};

/// Every value starts at a multiple of this many bytes.
pub const ALIGNMENT: u64 = 256;

/// Where each value lies in one buffer. A value's rows are consecutive.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    offsets: BTreeMap<ValueId, u64>,
    /// The buffer's size: a multiple of [`ALIGNMENT`].
    pub bytes: u64,
}

impl Layout {
    /// Lays out the values of steps of at most `rows` rows.
    pub fn new(graph: &Graph, rows: u64) -> Layout {
        let size = |id: ValueId| {
            let value = &graph.values[id.0];
            (rows * value.width * value.element.bytes()).next_multiple_of(ALIGNMENT)
        };
        let mut layout = Layout { offsets: BTreeMap::new(), bytes: 0 };
        for id in graph.carried() {
            layout.offsets.insert(id, layout.bytes);
            layout.bytes += size(id);
        }
        let floor = layout.bytes;
        for block in &graph.blocks {
            let mut lives: BTreeMap<ValueId, RangeInclusive<usize>> = BTreeMap::new();
            for (time, op) in block.ops.iter().enumerate() {
                for id in op.values().into_iter().filter(|id| !layout.offsets.contains_key(id)) {
                    let life = lives.entry(id).or_insert(time..=time);
                    *life = *life.start()..=time;
                }
            }
            let mut largest_first: Vec<_> = lives.into_iter().collect();
            largest_first.sort_by_key(|(id, _)| std::cmp::Reverse(size(*id)));
            let mut placed: Vec<(RangeInclusive<usize>, Range<u64>)> = Vec::new();
            for (id, life) in largest_first {
                let taken = placed
                    .iter()
                    .filter(|(other, _)| other.start() <= life.end() && life.start() <= other.end())
                    .map(|(_, bytes)| bytes.clone());
                let offset = lowest_gap(taken.collect(), floor, size(id));
                placed.push((life, offset..offset + size(id)));
                layout.offsets.insert(id, offset);
                layout.bytes = layout.bytes.max(offset + size(id));
            }
        }
        layout
    }

    /// The values that some op of the graph uses.
    pub fn values(&self) -> impl Iterator<Item = ValueId> {
        self.offsets.keys().copied()
    }

    /// The offset in bytes of a value that some op of the graph uses.
    pub fn offset(&self, value: ValueId) -> u64 {
        self.offsets[&value]
    }
}

fn lowest_gap(mut taken: Vec<Range<u64>>, floor: u64, size: u64) -> u64 {
    taken.sort_by_key(|bytes| bytes.start);
    taken
        .iter()
        .fold(floor, |at, bytes| if at + size <= bytes.start { at } else { at.max(bytes.end) })
}
