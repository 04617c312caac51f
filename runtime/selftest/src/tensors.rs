//! A checkpoint, as the evaluator reads it.

use plimsoll_checkpoint::Weights;
use plimsoll_ir::Encoding;
use plimsoll_ir::plain::{Checkpoint, Reader, Result};

pub struct Tensors<'a>(pub &'a Weights);

fn wide(values: Vec<f32>) -> Vec<f64> {
    values.into_iter().map(f64::from).collect()
}

impl Checkpoint for Tensors<'_> {
    fn vector(&self, name: &str, length: usize) -> Result<Vec<f64>> {
        self.0.vector(name, length).map(wide).map_err(|error| error.to_string())
    }

    fn matrix(
        &self,
        name: &str,
        [rows, columns]: [usize; 2],
        encoding: Option<Encoding>,
    ) -> Result<Reader<'_>> {
        let reader = match encoding {
            None => self.0.matrix(name, rows, columns).map(|matrix| -> Reader {
                Box::new(move |row| {
                    let mut values = vec![0.0; columns];
                    matrix.read_f32(row, &mut values);
                    wide(values)
                })
            }),
            Some(fp8 @ Encoding::FP8) => {
                self.0.fp8_matrix(name, rows, columns).map(|matrix| -> Reader {
                    Box::new(move |row| {
                        fp8.decode(
                            row as u64,
                            &matrix.bytes()[row * columns..][..columns],
                            matrix.scales(),
                        )
                    })
                })
            }
            Some(other) => return Err(format!("no checkpoint holds {name} as {other:?}")),
        };
        reader.map_err(|error| error.to_string())
    }
}
