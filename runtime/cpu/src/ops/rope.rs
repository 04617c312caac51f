//! Rope's cosines and sines, computed once a step for all the layers that share them.

use plimsoll_cpu_layout as layout;

use super::Op;
use crate::memory::Rows;
use crate::pass::Pass;
use crate::{Error, Loader, Pairing};

/// The op that fills a table: for each row, the cosines and then the sines.
#[derive(Clone, Copy)]
pub struct Angles {
    frequencies: &'static [f32],
    amplitude: f32,
    table: Rows<f32>,
}

impl Angles {
    pub fn load(
        loader: &mut Loader,
        frequencies: &'static [f32],
        amplitude: f32,
    ) -> Result<Angles, Error> {
        let bytes = layout::angles(loader.shape.rows, frequencies.len());
        let table = loader.buffer("rope's angles", bytes, 2 * frequencies.len())?;
        let angles = Angles { frequencies, amplitude, table };
        loader.push(angles);
        Ok(angles)
    }
}

impl Op for Angles {
    fn run(&self, pass: &Pass) {
        pass.each_row(pass.rows.clone(), |_, row| {
            // SAFETY: the row is this call's.
            let (cosines, sines) =
                unsafe { self.table.write(row) }.split_at_mut(self.frequencies.len());
            let position = pass.places[row].position as f32;
            for ((cos, sin), frequency) in cosines.iter_mut().zip(sines).zip(self.frequencies) {
                // In f64, so that the last bits in which maths libraries differ are rounded away.
                let (exact_sin, exact_cos) = f64::from(position * frequency).sin_cos();
                (*cos, *sin) =
                    (exact_cos as f32 * self.amplitude, exact_sin as f32 * self.amplitude);
            }
        });
    }
}

/// A table of angles, and which values they turn together.
#[derive(Clone, Copy)]
pub struct Rotation(pub Angles, pub Pairing);

impl Rotation {
    /// Turns the first of `values` to the position of the step's row `row`.
    #[inline]
    pub(super) fn apply(&self, pass: &Pass, row: usize, values: &mut [f32]) {
        assert!(row < pass.places.len());
        // SAFETY: the row exists, and only an earlier op writes the table.
        (pass.kernels.rotate)(values, unsafe { self.0.table.read(row) }, self.1);
    }
}
