//! A checkpoint's matrices as a backend should hold them, and products with them.

use std::ops::Range;

use super::formulas::{dot, quantise_inputs};
use super::{Evaluator, Result, Table};
use crate::{Coded, Encoding, Matrix, Precision, Vector};

/// Gives a row of a matrix.
pub type Reader<'a> = Box<dyn Fn(usize) -> Vec<f64> + 'a>;

/// One layer's and one expert's weights, with the numbers that their files hold.
pub trait Checkpoint {
    fn vector(&self, vector: &Vector, layer: usize, expert: usize) -> Result<Vec<f64>>;

    fn matrix(&self, matrix: &Matrix, layer: usize, expert: usize) -> Result<Reader<'_>>;
}

/// One layer's or one expert's matrix.
pub(super) struct Weights<'a> {
    stored: Reader<'a>,
    encoding: Encoding,
    is_made_at_load: bool,
    precision: Precision,
    wanted: &'a dyn Fn(usize) -> bool,
}

impl<'a> Evaluator<'a> {
    pub(super) fn vector(&self, vector: &Vector) -> Result<Vec<f64>> {
        self.expert_vector(vector, 0)
    }

    pub(super) fn expert_vector(&self, vector: &Vector, expert: usize) -> Result<Vec<f64>> {
        self.checkpoint.vector(vector, self.layer, expert)
    }

    pub(super) fn weights(&self, matrix: &Matrix, expert: usize) -> Result<Weights<'a>> {
        let (stored, encoding) =
            (self.checkpoint.matrix(matrix, self.layer, expert)?, matrix.encoding);
        let (is_made_at_load, precision) = (matrix.stored.is_none(), self.graph.precision);
        Ok(Weights { stored, encoding, is_made_at_load, precision, wanted: self.wanted })
    }
}

impl Weights<'_> {
    pub fn row(&self, index: usize) -> Vec<f64> {
        self.encoded((self.stored)(index))
    }

    /// Each input times these rows.
    pub fn multiply(&self, inputs: &Table, rows: Range<usize>) -> Table {
        self.products(inputs, rows.len(), |output| self.row(rows.start + output))
    }

    /// Each input times the transpose of these rows.
    pub fn multiply_transposed(&self, inputs: &Table, rows: Range<usize>) -> Table {
        let rows: Table = rows.map(&self.stored).collect();
        let column = |index: usize| self.encoded(rows.iter().map(|row| row[index]).collect());
        self.products(inputs, rows[0].len(), column)
    }

    /// One output's weights, as they are multiplied.
    fn encoded(&self, mut weights: Vec<f64>) -> Vec<f64> {
        if self.encoding.is_rounded() {
            self.round(&mut weights);
        } else if self.is_made_at_load {
            let floats: Vec<f32> = weights.iter().map(|&weight| weight as f32).collect();
            weights = Coded::quantise(&floats, self.encoding).map_or(weights, |row| row.numbers());
        }
        weights
    }

    fn round(&self, numbers: &mut [f64]) {
        let element = self.precision.element();
        numbers.iter_mut().for_each(|number| *number = element.round(*number));
    }

    fn products(&self, inputs: &Table, outputs: usize, of: impl Fn(usize) -> Vec<f64>) -> Table {
        let mut inputs = inputs.clone();
        for input in &mut inputs {
            self.round(input);
            if let Some(scales) = self.encoding.scales.filter(|scales| scales.inputs) {
                quantise_inputs(input, scales);
            }
        }
        let mut sums = vec![vec![f64::NAN; outputs]; inputs.len()];
        for output in (0..outputs).filter(|&output| (self.wanted)(output)) {
            let weights = of(output);
            sums.iter_mut().zip(&inputs).for_each(|(sums, row)| sums[output] = dot(row, &weights));
        }
        sums
    }
}
