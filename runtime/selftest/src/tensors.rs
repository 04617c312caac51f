//! A checkpoint, as the evaluator reads it.

use plimsoll_checkpoint::Weights;
use plimsoll_ir::plain::{Checkpoint, Reader, Result};
use plimsoll_ir::{Matrix, Vector};

pub struct Tensors<'a>(pub &'a Weights);

fn wide(values: Vec<f32>) -> Vec<f64> {
    values.into_iter().map(f64::from).collect()
}

impl Checkpoint for Tensors<'_> {
    fn vector(&self, vector: &Vector, layer: usize, expert: usize) -> Result<Vec<f64>> {
        self.0.vector(vector, layer, expert).map(wide).map_err(|error| error.to_string())
    }

    fn matrix(&self, matrix: &Matrix, layer: usize, expert: usize) -> Result<Reader<'_>> {
        let matrix = self.0.matrix(matrix, layer, expert).map_err(|error| error.to_string())?;
        Ok(Box::new(move |row| matrix.numbers(row)))
    }
}
