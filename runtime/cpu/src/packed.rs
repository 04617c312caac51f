//! A packed matrix, and how a product with it is cut into items for the threads.

use std::ops::Range;

use plimsoll_capacity::cpu::{Format, PANEL, ROW_BLOCK};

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

/// The most rows for which decoding panels in registers beats expanding them first.
const COMPACT_ROWS: usize = 24;
const INT8_ROWS: usize = 4;

/// One item of a product.
pub struct Unit {
    pub rows: Range<usize>,
    pub panels: Range<usize>,
    pub ahead: Ahead,
}

/// `rows` cut into the fewest blocks of at most [`ROW_BLOCK`], as equal as can be.
pub fn row_block(rows: &Range<usize>, index: usize) -> Range<usize> {
    let boundary = |index: usize| rows.start + rows.len() * index / rows.len().div_ceil(ROW_BLOCK);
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
        let blocks = rows.len().div_ceil(ROW_BLOCK);
        let balance = if blocks == 1 { threads.count() } else { 1 };
        let units = self.units(balance);
        let matrices = &pass.machine.matrices;
        let next = self.order.map_or(self, |order| &matrices[(order + 1) % matrices.len()]);
        pass.parallel(blocks * units, |lane, item| {
            let ahead = if item + 1 < threads.share(blocks * units, lane.thread).end {
                self.ahead(self.unit(units, (item + 1) % units))
            } else {
                let units = next.units(balance);
                let first = threads.share(blocks * units, lane.thread).start;
                next.ahead(next.unit(units, first % units))
            };
            let (rows, panels) = (row_block(&rows, item / units), self.unit(units, item % units));
            job(lane.scratch, Unit { rows, panels, ahead });
        });
    }

    /// Multiplies the unit's rows, which `sides` starts at, by its panels.
    ///
    /// # Safety
    /// The panels exist. `sides` is valid for that many rows of the inputs and of the outputs, and
    /// nothing else uses those outputs meanwhile.
    #[inline]
    pub unsafe fn multiply(&self, kernels: &Kernels, scratch: Scratch, sides: Sides, unit: &Unit) {
        let (rows, panels, ahead) = (unit.rows.len(), &unit.panels, unit.ahead);
        let right = self.panels.at(panels.start, 0);
        let job = Product { sides, rows, inputs: self.inputs, right, panels: panels.len(), ahead };
        // SAFETY: the caller's contract; each kernel gets panels of its own format.
        unsafe {
            match self.format {
                Format::Plain if !self.compact => (kernels.multiply)(&job),
                Format::Plain if rows <= COMPACT_ROWS => (kernels.multiply_compact)(&job),
                Format::Int8 if rows <= INT8_ROWS => (kernels.multiply_int8)(&job),
                _ => self.expand_and_multiply(kernels, scratch, &job),
            }
        }
    }

    /// # Safety
    /// `job` is valid, and its panels are this matrix's.
    unsafe fn expand_and_multiply(&self, kernels: &Kernels, mut scratch: Scratch, job: &Product) {
        let words = PANEL * kernels.precision.words(self.inputs);
        let plain = scratch.take::<u32>(2 * words);
        for first in (0..job.panels).step_by(2) {
            let panels = (job.panels - first).min(2);
            let sides = Sides { out: job.sides.out.wrapping_add(first * PANEL), ..job.sides };
            // SAFETY: these are some of the job's panels, and the outputs that belong to them.
            unsafe {
                for (panel, plain) in (first..first + panels).zip(plain.chunks_exact_mut(words)) {
                    self.expand(kernels, job.right.add(panel * self.panels.stride), plain);
                }
                (kernels.multiply)(&Product {
                    sides,
                    right: plain.as_ptr().cast(),
                    panels,
                    ..*job
                });
            }
        }
    }

    /// Fills `plain`, which is one plain panel, from a compact or a quantised one.
    ///
    /// # Safety
    /// `panel` is one of this matrix's.
    unsafe fn expand(&self, kernels: &Kernels, panel: *const u8, plain: &mut [u32]) {
        // SAFETY: the caller's contract.
        unsafe {
            if self.compact {
                (kernels.restore)(panel, plain);
            } else {
                (kernels.expand)(
                    self.format,
                    std::slice::from_raw_parts(panel, self.panels.width),
                    plain,
                );
            }
        }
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
                (kernels.restore)(panel.as_ptr(), plain);
                plain.align_to().1
            } else {
                panel
            }
        };
        pack::read_output(panel, self.format, kernels.precision, output % PANEL, out);
    }
}
