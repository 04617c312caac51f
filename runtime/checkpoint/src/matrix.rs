//! Reads any matrix of the graph, row by row.

use std::ops::Range;

use half::bf16;
use plimsoll_ir::{self as ir, Element, Encoding, tensor_name};
use safetensors::Dtype;

use crate::grid::{Float, Grid, Place, widen};
use crate::random::Random;
use crate::vector::finite;
use crate::{Error, Result, Weights};

/// The side of the square of FP8 weights that share one scale.
const FP8_BLOCK: usize = 128;

enum Values<'a> {
    Floats(Grid<'a>, Float),
    Random(Random),
    /// With the scales of all the tensor's outputs.
    Fp8(Grid<'a>, Vec<f32>),
}

/// One layer's and one expert's matrix. Dropping it takes its file pages out of the resident set.
///
/// Its readers panic if there is no such row, or `out` is not one row long.
pub struct Matrix<'a> {
    pub name: String,
    pub rows: usize,
    pub columns: usize,
    place: Place,
    values: Values<'a>,
}

impl Weights {
    /// Finds the matrix's tensors, and checks their shapes and formats.
    pub fn matrix(&self, matrix: &ir::Matrix, layer: usize, expert: usize) -> Result<Matrix<'_>> {
        let name = tensor_name(&matrix.name, layer, expert);
        let place = Place::new(&name, matrix.part, matrix.rows, expert)?;
        let (rows, columns) = (matrix.rows as usize, matrix.columns as usize);
        let shape = [place.part.outputs as usize, columns];
        let values = match self.seed {
            _ if matrix.encoding == Encoding::FP8 => self.fp8(&name, place, shape)?,
            Some(seed) => Values::Random(Random::new(seed, &name)),
            None => {
                let (grid, dtype) = self.grid(&name, place, shape)?;
                Values::Floats(grid, Float::of(&name, dtype)?)
            }
        };
        Ok(Matrix { name, rows, columns, place, values })
    }

    fn fp8(&self, name: &str, place: Place, shape: [usize; 2]) -> Result<Values<'_>> {
        let ([rows, columns], blocks) = (shape, shape.map(|size| size.div_ceil(FP8_BLOCK)));
        let (scales_name, count) = (format!("{name}_scale_inv"), blocks[0] * blocks[1]);
        if let Some(seed) = self.seed {
            let (random, mut bytes) = (Random::new(seed, name), vec![0; rows * columns]);
            for (row, out) in bytes.chunks_mut(columns.max(1)).enumerate() {
                random.fill_fp8(place.expert * rows + row, out);
            }
            let scale = 1.6 / (columns as f32).sqrt();
            let scales = self.flat(&scales_name, place, count, (scale, scale / 4.0))?;
            return Ok(Values::Fp8(Grid::owned(bytes, columns), scales));
        }
        let (codes, dtype) = self.grid(name, place, shape)?;
        if dtype != Dtype::F8_E4M3 {
            return Err(Error::format(name, dtype, "F8_E4M3"));
        }
        let ((grid, dtype), mut scales) =
            (self.grid(&scales_name, place, blocks)?, vec![0.0; count]);
        Float::of(&scales_name, dtype)?.read(grid.bytes(), &mut scales, widen, |value| value);
        Ok(Values::Fp8(codes, finite(&scales_name, scales)?))
    }
}

impl Matrix<'_> {
    /// Writes a row as bf16 bits, rounded to nearest even if it is stored in another format.
    pub fn read_bf16(&self, row: usize, out: &mut [u16]) {
        self.read(row, out, bf16::to_bits, |value| bf16::from_f32(value).to_bits());
    }

    /// Writes a row of floats exactly.
    pub fn read_f32(&self, row: usize, out: &mut [f32]) {
        self.read(row, out, widen, |value| value);
    }

    /// A row, exactly, however it is stored.
    pub fn numbers(&self, row: usize) -> Vec<f64> {
        if let Some(codes) = self.codes(row) {
            let scaled =
                |(column, number): (usize, f64)| number * f64::from(self.scale(row, column));
            return Element::E4m3.decode(codes).into_iter().enumerate().map(scaled).collect();
        }
        let mut numbers = vec![0.0; self.columns];
        self.read(row, &mut numbers, |value| widen(value).into(), f64::from);
        numbers
    }

    /// A row's elements, if it is stored quantised.
    pub fn codes(&self, row: usize) -> Option<&[u8]> {
        let Values::Fp8(codes, _) = &self.values else { return None };
        Some(codes.row(self.place.output(row)))
    }

    /// What an element is multiplied by.
    pub fn scale(&self, row: usize, column: usize) -> f32 {
        let Values::Fp8(_, scales) = &self.values else { return 1.0 };
        let across = self.columns.div_ceil(FP8_BLOCK);
        scales[self.place.output(row) / FP8_BLOCK * across + column / FP8_BLOCK]
    }

    /// A row as little-endian bf16, if it is stored so. The bytes may be unaligned.
    pub fn bf16_bytes(&self, row: usize) -> Option<&[u8]> {
        let Values::Floats(grid, Float::Bf16) = &self.values else { return None };
        Some(grid.row(self.place.output(row)))
    }

    /// Takes rows that have been read out of the resident set. They can still be read again.
    pub fn release(&self, rows: Range<usize>) {
        let rows = rows.start..rows.end.min(self.rows);
        if let (Values::Floats(grid, _), false) = (&self.values, rows.is_empty()) {
            grid.release(self.place.output(rows.start)..self.place.output(rows.end - 1) + 1);
        }
    }

    fn read<T>(
        &self,
        row: usize,
        out: &mut [T],
        from_bf16: impl Fn(bf16) -> T,
        from_f32: impl Fn(f32) -> T,
    ) {
        assert!(row < self.rows && out.len() == self.columns, "the row or its buffer does not fit");
        let output = self.place.output(row);
        match &self.values {
            Values::Floats(grid, float) => float.read(grid.row(output), out, from_bf16, from_f32),
            Values::Random(random) => {
                // Uniform in ±sqrt(3 / columns) has the variance 1 / columns, which preserves size.
                let range = (0.0, (3.0 / self.columns as f32).sqrt());
                let output = self.place.expert * self.place.part.outputs as usize + output;
                random.fill(output, range, out, from_bf16)
            }
            Values::Fp8(..) => {
                let numbers = self.numbers(row).into_iter().map(|number| from_f32(number as f32));
                out.iter_mut().zip(numbers).for_each(|(slot, number)| *slot = number);
            }
        }
    }
}
