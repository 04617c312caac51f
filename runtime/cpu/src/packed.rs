//! A packed matrix, and how a product with it is cut into items for the threads.

use std::ops::Range;

use plimsoll_cpu_layout::{Format, PANEL};

use crate::kernels::{Ahead, Kernels, Product, Sides};
use crate::memory::{Rows, Scratch};
use crate::pack;
use crate::pass::Pass;

/// Consecutive panels in the weights' region, which is read-only once it is loaded.
#[derive(Clone, Copy)]
pub struct Packed {
    /// One row is one panel.
    pub panels: Rows<u8>,
    pub count: usize,
    pub inputs: usize,
    pub format: Format,
    /// Its plain panels are kept as [`crate::compact`] ones.
    pub compact: bool,
    /// The panels in an item, if an epilogue needs exactly so many.
    pub group: Option<usize>,
    /// Its index in [`crate::pass::Machine::matrices`], if every step reads all of it.
    pub order: Option<usize>,
}

/// One item of a product.
pub struct Unit {
    pub rows: Range<usize>,
    pub panels: Range<usize>,
    pub ahead: Ahead,
    /// The thread's previous item multiplied the same left side, and left the same scratch to it.
    pub again: bool,
}

/// `rows` cut into `blocks` blocks, as equal as can be.
pub fn row_block(rows: &Range<usize>, blocks: usize, index: usize) -> Range<usize> {
    let boundary = |index: usize| rows.start + rows.len() * index / blocks;
    boundary(index)..boundary(index + 1)
}

/// A product's sides: `left`, and the `out` that its sums replace.
#[inline]
pub fn sides(left: Rows<u32>, out: Rows<f32>) -> Sides {
    Sides {
        left: left.start,
        left_stride: left.stride,
        out: out.start,
        out_stride: out.stride,
        accumulate: false,
    }
}

impl Packed {
    /// The bytes of `panels`, for prefetching.
    #[inline]
    pub fn ahead(&self, panels: Range<usize>) -> Ahead {
        Ahead { start: self.panels.at(panels.start, 0), bytes: panels.len() * self.panels.stride }
    }

    /// The items across one block of rows. Two panels fill the registers best; but with few rows it
    /// matters more that `threads` get the same number of bytes.
    #[inline]
    fn units(&self, threads: usize) -> usize {
        match self.group {
            None => self.count.div_ceil(2).next_multiple_of(threads).min(self.count),
            Some(group) => self.count / group,
        }
    }

    #[inline]
    fn unit(&self, units: usize, index: usize) -> Range<usize> {
        self.count * index / units..self.count * (index + 1) / units
    }

    /// Runs `job` for each item of the product with `rows`.
    #[inline]
    pub fn each_unit(&self, pass: &Pass, rows: Range<usize>, job: impl Fn(Scratch, Unit) + Sync) {
        let threads = &pass.machine.threads;
        let blocks = rows.len().div_ceil(pass.kernels.row_block(self.format, self.inputs));
        let balance = if blocks == 1 { threads.count() } else { 1 };
        let units = self.units(balance);
        let matrices = &pass.machine.matrices;
        let next = self.order.map_or(self, |order| &matrices[(order + 1) % matrices.len()]);
        pass.parallel(blocks * units, |lane, item| {
            let share = threads.share(blocks * units, lane.runner.thread);
            let ahead = if item + 1 < share.end {
                self.ahead(self.unit(units, (item + 1) % units))
            } else {
                let units = next.units(balance);
                let first = threads.share(blocks * units, lane.runner.thread).start;
                next.ahead(next.unit(units, first % units))
            };
            let rows = row_block(&rows, blocks, item / units);
            let again =
                lane.runner.previous.is_some_and(|previous| previous / units == item / units);
            job(lane.scratch, Unit { rows, panels: self.unit(units, item % units), ahead, again });
        });
    }

    /// Multiplies the unit's rows, which `sides` starts at, by its panels.
    ///
    /// # Safety
    /// The panels exist. `sides` is valid for that many rows of the inputs and of the outputs, and
    /// nothing else uses those outputs meanwhile.
    #[inline]
    pub unsafe fn multiply(&self, kernels: &Kernels, scratch: Scratch, sides: Sides, unit: &Unit) {
        let job = Product {
            sides,
            rows: unit.rows.len(),
            inputs: self.inputs,
            format: self.format,
            compact: self.compact,
            right: self.panels.at(unit.panels.start, 0),
            panels: unit.panels.len(),
            ahead: unit.ahead,
            again: unit.again,
        };
        let kernel = match self.format {
            Format::Plain | Format::Fp8 | Format::Fp8Rows | Format::Nibbles(_) => kernels.multiply,
            Format::Int8 => kernels.integers.multiply,
        };
        // SAFETY: the caller's contract; the kernel is the one for these panels.
        unsafe { kernel(&job, scratch.rest()) }
    }

    /// One output's weights. `scratch` has room for a plain panel.
    pub fn read_output(
        &self,
        kernels: &Kernels,
        mut scratch: Scratch,
        output: usize,
        out: &mut [f32],
    ) {
        assert!(output < self.count * PANEL);
        // SAFETY: the panel exists, and any words are bytes.
        let panel = unsafe {
            let panel = self.panels.read(output / PANEL);
            if self.compact {
                let plain = scratch.take::<u32>(PANEL * self.inputs / 2);
                (kernels.restore)(panel.as_ptr(), Format::Plain, plain);
                plain.align_to().1
            } else {
                panel
            }
        };
        pack::read_output(panel, self.format, kernels.precision, output % PANEL, out);
    }
}
