//! Matmuls whose sums are kept, added to the residual stream, or gated.

use plimsoll_cpu_layout::{Format, PANEL};

use super::input::Left;
use super::{Input, Op};
use crate::kernels::Sides;
use crate::loader::Vector;
use crate::memory::Rows;
use crate::pack::cuts;
use crate::packed::{Packed, sides};
use crate::pass::Pass;
use crate::{Activation, At, Error, Loader, ir};

/// The matrices of one matmul, whose outputs lie side by side.
#[derive(Clone, Copy, Debug)]
pub struct Matrices<'a> {
    pub parts: &'a [ir::Matrix],
    /// All of their biases, or none.
    pub biases: &'a [ir::Vector],
}

impl Matrices<'_> {
    /// Packs them one after the other, as `outputs` outputs in all.
    pub(super) fn load(
        &self,
        loader: &mut Loader,
        inputs: usize,
        outputs: usize,
    ) -> Result<(Packed, Option<Vector>), Error> {
        let packed = loader.stack(self.parts)?;
        if (packed.inputs, packed.count) != (inputs, outputs.div_ceil(PANEL)) {
            return Err(Error::Plan("a matmul's shape"));
        }
        let bias = (!self.biases.is_empty()).then(|| loader.vector(self.biases)).transpose()?;
        Ok((packed, bias))
    }
}

/// Packs a gate and an up projection with their panels alternating.
pub(super) fn load_gated(
    loader: &mut Loader,
    [gate, up]: &[ir::Matrix; 2],
) -> Result<Packed, Error> {
    let format = Format::of(gate);
    let (gate, up) = (loader.source(gate)?, loader.source(up)?);
    let cuts: Vec<_> = cuts(&gate).zip(cuts(&up)).flat_map(<[_; 2]>::from).collect();
    Ok(Packed { group: Some(2), ..loader.pack(&cuts, format)? })
}

/// `INPUTS` values to `OUTPUTS` f32 sums, which replace `out` or, with `ACCUMULATE`, are added to it.
pub struct Linear<const INPUTS: usize, const OUTPUTS: usize, const ACCUMULATE: bool> {
    left: Left,
    matrix: Packed,
    bias: Option<Vector>,
    out: Rows<f32>,
}

impl<const INPUTS: usize, const OUTPUTS: usize, const ACCUMULATE: bool>
    Linear<INPUTS, OUTPUTS, ACCUMULATE>
{
    pub fn load(
        loader: &mut Loader,
        input: Input,
        matrices: Matrices,
        out: At,
    ) -> Result<(), Error> {
        let left = input.load(loader, INPUTS)?;
        let (matrix, bias) = matrices.load(loader, INPUTS, OUTPUTS)?;
        let out = loader.value(out, OUTPUTS.next_multiple_of(PANEL))?;
        let op = Self { left, matrix: loader.in_order(matrix), bias, out };
        loader.push(op);
        Ok(())
    }
}

impl<const INPUTS: usize, const OUTPUTS: usize, const ACCUMULATE: bool> Op
    for Linear<INPUTS, OUTPUTS, ACCUMULATE>
{
    fn run(&self, pass: &Pass) {
        // SAFETY: once in this op.
        let left = self.left.prepare(pass, &mut unsafe { pass.shared() });
        self.matrix.each_unit(pass, pass.rows.clone(), |scratch, unit| {
            let (first, width) = (unit.panels.start * PANEL, unit.panels.len() * PANEL);
            let out = Rows { start: self.out.at(unit.rows.start, first), width, ..self.out };
            let sides = Sides { accumulate: ACCUMULATE, ..sides(left.skip(unit.rows.start), out) };
            // SAFETY: these rows of these columns are this item's.
            unsafe {
                self.matrix.multiply(pass.kernels, scratch, sides, &unit);
                if let Some(bias) = &self.bias {
                    for row in 0..unit.rows.len() {
                        (pass.kernels.add_scaled)(out.write(row), &bias.values()[first..], 1.0);
                    }
                }
            }
        });
    }
}

/// `activation(gate) * up`, from `INPUTS` values to `WIDTH` at the precision.
pub struct Gate<const INPUTS: usize, const WIDTH: usize> {
    left: Left,
    matrix: Packed,
    activation: Activation,
    out: Rows<u32>,
}

impl<const INPUTS: usize, const WIDTH: usize> Gate<INPUTS, WIDTH> {
    pub fn load(
        loader: &mut Loader,
        input: Input,
        matrices: [ir::Matrix; 2],
        activation: Activation,
        out: At,
    ) -> Result<(), Error> {
        let left = input.load(loader, INPUTS)?;
        let matrix = load_gated(loader, &matrices)?;
        let op = Self {
            left,
            matrix: loader.in_order(matrix),
            activation,
            out: loader.words(out, WIDTH)?,
        };
        loader.push(op);
        Ok(())
    }
}

impl<const INPUTS: usize, const WIDTH: usize> Op for Gate<INPUTS, WIDTH> {
    fn run(&self, pass: &Pass) {
        // SAFETY: once in this op.
        let left = self.left.prepare(pass, &mut unsafe { pass.shared() });
        self.matrix.each_unit(pass, pass.rows.clone(), |mut scratch, unit| {
            let sums = scratch.take(unit.rows.len() * 2 * PANEL);
            let sides = sides(left.skip(unit.rows.start), Rows::over(sums, 2 * PANEL));
            let column = pass.kernels.precision.words(unit.panels.start / 2 * PANEL);
            // SAFETY: `sums` holds two panels a row, and these rows of these columns are this item's.
            unsafe {
                self.matrix.multiply(pass.kernels, scratch, sides, &unit);
                (pass.kernels.gate)(
                    self.activation,
                    sums,
                    self.out.at(unit.rows.start, column),
                    self.out.stride,
                );
            }
        });
    }
}
