//! Reads any matrix of the graph, row by row.

use std::ops::Range;

use half::bf16;
use plimsoll_ir::{self as ir, Coded, Encoding, Part, tensor_name};

use crate::grid::{Float, Grid, Place, widen};
use crate::quantised::{Codes, Quantised};
use crate::random::Random;
use crate::{Error, Result, Weights};

/// A matrix's sides, and any run of its rows that is turned, are multiples of this.
const SQUARE: usize = 32;

enum Values<'a> {
    Floats(Grid<'a>, Float),
    Random(Random),
    Quantised(Quantised<'a>),
}

/// One layer's and one expert's matrix. Dropping it takes its file pages out of the resident set.
///
/// Its readers panic if there is no such row, or `out` is not one row long.
pub struct Matrix<'a> {
    pub name: String,
    pub rows: usize,
    pub columns: usize,
    /// How it is to be held in memory.
    pub encoding: Encoding,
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
        let values = match (matrix.stored, self.seed) {
            (Some(stored), _) => Values::Quantised(self.quantised(&name, stored, place, shape)?),
            (None, Some(seed)) => Values::Random(Random::new(seed, &name)),
            (None, None) if self.has_quantised(&name) => return Err(Error::Quantised(name)),
            (None, None) => {
                let (grid, dtype) = self.grid(&name, place, shape, place.part.transposed)?;
                Values::Floats(grid, Float::of(&name, dtype)?)
            }
        };
        Ok(Matrix { name, rows, columns, encoding: matrix.encoding, place, values })
    }
}

impl Matrix<'_> {
    /// Writes a row as bf16 bits, rounded to nearest even if it is stored in another format.
    pub fn read_bf16(&self, row: usize, out: &mut [u16]) {
        self.read(row, out, bf16::to_bits, |value| bf16::from_f32(value).to_bits());
    }

    /// Writes a row, exactly if it is stored as floats.
    pub fn read_f32(&self, row: usize, out: &mut [f32]) {
        self.read(row, out, widen, |value| value);
    }

    /// A row, exactly, however it is stored.
    pub fn numbers(&self, row: usize) -> Vec<f64> {
        if let Values::Quantised(quantised) = &self.values {
            return quantised.row(self.place.output(row), self.columns).numbers();
        }
        let mut numbers = vec![0.0; self.columns];
        self.read(row, &mut numbers, |value| widen(value).into(), f64::from);
        numbers
    }

    /// A row of a matrix that is held quantised: as it is stored, or made from its floats. A weight
    /// that is not finite is an error.
    pub fn coded(&self, row: usize) -> Result<Coded> {
        let coded = if let Values::Quantised(quantised) = &self.values {
            quantised.row(self.place.output(row), self.columns)
        } else {
            let mut floats = vec![0.0; self.columns];
            self.read_f32(row, &mut floats);
            Coded::quantise(&floats, self.encoding)
                .ok_or_else(|| Error::NotQuantised(self.name.clone()))?
        };
        if coded.is_finite() { Ok(coded) } else { Err(Error::NotFinite(self.name.clone())) }
    }

    /// The transpose of these rows. It keeps its codes only if each square of them has one scale.
    pub fn turned(&self, rows: Range<usize>) -> Result<Matrix<'static>> {
        let (name, encoding, columns) = (self.name.clone(), self.encoding, rows.len());
        let has_squares = encoding.scales.is_some() && encoding.row_scales().is_none();
        let values = if has_squares {
            let rows = rows.map(|row| self.coded(row)).collect::<Result<Vec<_>>>()?;
            let codes = rows.iter().flat_map(|row| &row.codes).copied().collect();
            let across =
                |column| rows.iter().step_by(SQUARE).map(move |row| row.scales[column / row.group]);
            Values::Quantised(Quantised {
                element: encoding.element,
                codes: Codes::Bytes(Grid::owned(codes, self.columns).transposed(1)),
                group: [SQUARE; 2],
                scales: (0..self.columns).step_by(SQUARE).flat_map(across).collect(),
                zeros: None,
            })
        } else {
            let (mut floats, mut bytes) = (vec![0.0; self.columns], Vec::new());
            for row in rows {
                self.read_f32(row, &mut floats);
                bytes.extend(floats.iter().flat_map(|value| value.to_le_bytes()));
            }
            Values::Floats(Grid::owned(bytes, 4 * self.columns).transposed(4), Float::F32)
        };
        let place = Place { part: Part::whole(self.columns as u64), expert: 0 };
        Ok(Matrix { name, rows: self.columns, columns, encoding, place, values })
    }

    /// A row as little-endian bf16, if it is stored so. The bytes may be unaligned.
    pub fn bf16_bytes(&self, row: usize) -> Option<&[u8]> {
        let Values::Floats(grid, Float::Bf16) = &self.values else { return None };
        Some(grid.row(self.place.output(row)))
    }

    /// Takes rows that have been read out of the resident set. They can still be read again.
    pub fn release(&self, rows: Range<usize>) {
        let rows = rows.start..rows.end.min(self.rows);
        if rows.is_empty() {
            return;
        }
        let outputs = self.place.output(rows.start)..self.place.output(rows.end - 1) + 1;
        match &self.values {
            Values::Floats(grid, _) => grid.release(outputs),
            Values::Quantised(quantised) => quantised.release(outputs),
            Values::Random(_) => {}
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
            Values::Quantised(_) => {
                let numbers = self.numbers(row).into_iter().map(|number| from_f32(number as f32));
                out.iter_mut().zip(numbers).for_each(|(slot, number)| *slot = number);
            }
        }
    }
}
