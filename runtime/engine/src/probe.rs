//! A backend's ops one at a time, for the self-test.

use std::ops::Range;

use plimsoll_ir::ValueId;

use crate::backend::{Depth, Fault};
use crate::step::Step;

/// One op of a pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Site {
    Embed,
    /// An index into the ops of that layer's block.
    Op {
        layer: usize,
        index: usize,
    },
    Head,
}

/// Every call has ended on the device when it returns. Rows are whole rows of a value, at its
/// element, one after another.
pub trait Probe {
    /// The page that a test should use as its `index`th of a group.
    fn page(&self, group: usize, index: u32) -> u32;

    /// The index of the device that runs the op.
    fn device(&self, site: Site) -> usize;

    /// The numbers of rows, or for the head of samples, that between them reach all the op's kernels.
    fn sizes(&self, site: Site, depth: Depth) -> Vec<usize>;

    /// Checks a step and puts it in place on `site`'s device, with its angles. It runs no op.
    fn begin(&mut self, site: Site, step: &Step) -> Result<(), Fault>;

    /// The kernels that the op has for that step, if they have names of their own.
    fn kernels(&self, site: Site) -> Vec<String>;

    /// Runs one op of that step. Any indices that it reads must be ones that an op could have made.
    fn run(&mut self, site: Site) -> Result<(), Fault>;

    /// Replaces the first rows of a value.
    fn write(&mut self, value: ValueId, rows: &[u8]) -> Result<(), Fault>;

    fn read(&self, value: ValueId, rows: Range<usize>) -> Result<Vec<u8>, Fault>;

    /// A sample's f32 logits, once the head has run.
    fn logits(&self, sample: usize) -> Result<Vec<u8>, Fault>;
}
