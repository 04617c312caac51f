//! The two ends of a pass: tokens to rows, and sampled rows to logits.

use plimsoll_cpu_layout::{self as layout, PANEL};

use super::input::{Gain, normalise};
use super::{Norm, Op};
use crate::memory::Rows;
use crate::packed::{Packed, sides};
use crate::pass::Pass;
use crate::{At, Error, Loader, ir, pack};

/// Starts the residual stream. The table is packed like any matrix, so that a tied head shares it.
#[derive(Clone, Copy)]
pub struct Embed {
    table: Packed,
    scale: f32,
    residual: Rows<f32>,
}

impl Embed {
    pub fn load(
        loader: &mut Loader,
        table: ir::Matrix,
        scale: f32,
        residual: At,
    ) -> Result<Embed, Error> {
        let table = loader.stack(&[table])?;
        if !pack::is_readable(table.format) {
            return Err(Error::Plan("the form of the embedding"));
        }
        let embed = Embed { table, scale, residual: loader.value(residual, table.inputs)? };
        loader.push(embed);
        Ok(embed)
    }
}

impl Op for Embed {
    fn run(&self, pass: &Pass) {
        pass.each_row(pass.rows.clone(), |scratch, row| {
            // SAFETY: the row is this call's.
            let out = unsafe { self.residual.write(row) };
            self.table.read_output(pass.kernels, scratch, pass.step.tokens[row] as usize, out);
            out.iter_mut().for_each(|value| *value *= self.scale);
        });
    }
}

/// The final norm and the product with the vocabulary, for the sampled rows alone.
pub struct Head {
    residual: Rows<f32>,
    gain: Gain,
    matrix: Packed,
    cap: Option<f32>,
    /// One row a sample, padded to whole panels.
    pub(crate) logits: Rows<f32>,
}

impl Head {
    /// `own` is the head's matrix, unless it is the embedding's.
    pub fn load(
        loader: &mut Loader,
        embed: Embed,
        norm: Norm,
        own: Option<ir::Matrix>,
        cap: Option<f32>,
    ) -> Result<Head, Error> {
        let gain = norm.load(loader)?;
        let matrix = own.map_or(Ok(embed.table), |own| loader.stack(&[own]))?;
        let logits = loader.buffer(
            "logits",
            layout::logits(loader.shape.batch, loader.shape.vocab),
            matrix.count * PANEL,
        )?;
        Ok(Head { residual: embed.residual, gain, matrix: loader.in_order(matrix), cap, logits })
    }
}

impl Op for Head {
    fn run(&self, pass: &Pass) {
        let samples = &pass.step.samples;
        let source = |sample: usize| samples[sample].row as usize;
        // SAFETY: once in this op.
        let mut shared = unsafe { pass.shared() };
        let left =
            normalise(pass, &mut shared, self.residual, &self.gain, 0..samples.len(), &source);
        self.matrix.each_unit(pass, 0..samples.len(), |scratch, unit| {
            let out = Rows {
                start: self.logits.at(unit.rows.start, unit.panels.start * PANEL),
                width: unit.panels.len() * PANEL,
                ..self.logits
            };
            let sides = sides(left.skip(unit.rows.start), out);
            // SAFETY: these rows of these columns are this item's.
            unsafe {
                self.matrix.multiply(pass.kernels, scratch, sides, &unit);
                if let Some(cap) = self.cap {
                    (0..unit.rows.len())
                        .for_each(|row| (pass.kernels.cap)(out.write(row), 1.0, cap));
                }
            }
        });
    }
}
