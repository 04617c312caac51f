//! A checkpoint's matrices as a backend should hold them, and products with them.

use std::ops::Range;

use super::formulas::{dot, quantise_inputs, quantise_weights};
use super::{Evaluator, Result, Table};
use crate::{Element, Encoding, Matrix, Precision, Vector, tensor_name};

/// Gives a row of a matrix.
pub type Reader<'a> = Box<dyn Fn(usize) -> Vec<f64> + 'a>;

/// Tensors by name, with the numbers that their files hold.
pub trait Checkpoint {
    fn vector(&self, name: &str, length: usize) -> Result<Vec<f64>>;

    /// A matrix of floats, or one that the checkpoint holds in `encoding`.
    fn matrix(
        &self,
        name: &str,
        shape: [usize; 2],
        encoding: Option<Encoding>,
    ) -> Result<Reader<'_>>;
}

/// One layer's or one expert's matrix.
pub(super) struct Weights<'a> {
    stored: Reader<'a>,
    encoding: Encoding,
    precision: Precision,
    wanted: &'a dyn Fn(usize) -> bool,
}

impl<'a> Evaluator<'a> {
    pub(super) fn vector(&self, vector: &Vector) -> Result<Vec<f64>> {
        self.checkpoint.vector(&tensor_name(&vector.name, self.layer, 0), vector.length as usize)
    }

    pub(super) fn weights(&self, matrix: &Matrix, expert: usize) -> Result<Weights<'a>> {
        let Matrix { ref name, rows, columns, encoding } = *matrix;
        let held = match encoding.element {
            Element::E4m3 => Some(encoding),
            Element::F32 | Element::Bf16 | Element::I8 | Element::U32 => None,
        };
        let (name, shape) = (tensor_name(name, self.layer, expert), [rows, columns]);
        let stored = self.checkpoint.matrix(&name, shape.map(|size| size as usize), held)?;
        Ok(Weights { stored, encoding, precision: self.graph.precision, wanted: self.wanted })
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
        match self.encoding {
            Encoding { element: Element::I8, scales: Some(scales) } => {
                quantise_weights(&mut weights, scales)
            }
            Encoding { .. } => self.round(&mut weights),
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
            if let Encoding { element: Element::I8, scales: Some(scales) } = self.encoding {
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
