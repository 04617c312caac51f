//! Packs a checkpoint's matrices as `kernels/weights.cu` describes.

use plimsoll_checkpoint::Weights;
use plimsoll_cuda_program::{Cut, Element, Matrix, TILE, Tensor, Vector};

use crate::Error;

/// The side of the checkpoint's squares of fp8 weights that share a scale.
const FP8_BLOCK: usize = plimsoll_checkpoint::FP8_BLOCK;

/// The kernels multiply a scale by 2^120, which must stay finite as a bf16.
const SCALE_LIMIT: f32 = 128.0;

fn name(tensor: &Tensor, layer: Option<usize>, expert: u64) -> String {
    plimsoll_ir::tensor_name(&tensor.name, layer.unwrap_or(0), expert as usize)
}

/// A vector as it lies on the device.
pub fn vector(vector: &Vector, weights: &Weights, layer: Option<usize>) -> Result<Vec<f32>, Error> {
    let mut packed = vec![0.0; vector.length() as usize];
    let mut row = 0;
    for part in &vector.parts {
        for value in weights.vector(&name(part, layer, 0), part.rows as usize)? {
            packed[vector.order.place(row) as usize] = value;
            row += 1;
        }
    }
    Ok(packed)
}

enum Part<'a> {
    Float(plimsoll_checkpoint::Matrix<'a>),
    Fp8(plimsoll_checkpoint::Fp8Matrix<'a>),
}

impl<'a> Part<'a> {
    fn open(
        weights: &'a Weights,
        name: String,
        tensor: &Tensor,
        format: Element,
    ) -> Result<Self, Error> {
        let (rows, columns) = (tensor.rows as usize, tensor.columns as usize);
        if format != Element::E4m3 {
            return Ok(Part::Float(weights.matrix(&name, rows, columns)?));
        }
        let matrix = weights.fp8_matrix(&name, rows, columns)?;
        if !matrix.scales().iter().all(|scale| scale.abs() < SCALE_LIMIT) {
            return Err(Error::Fp8 { name, problem: "has a scale that is not a number below 128" });
        }
        Ok(Part::Fp8(matrix))
    }

    /// Appends a row of `columns` numbers to `out`, as `format`.
    fn read(&self, row: usize, columns: usize, format: Element, out: &mut Vec<u8>) {
        match self {
            Part::Fp8(matrix) => out.extend(&matrix.bytes()[row * columns..][..columns]),
            Part::Float(matrix) if format == Element::F32 => {
                let mut values = vec![0.0; columns];
                matrix.read_f32(row, &mut values);
                out.extend(values.iter().flat_map(|value| value.to_le_bytes()));
            }
            Part::Float(matrix) => match matrix.bf16_bytes() {
                Some(bytes) => out.extend(&bytes[2 * row * columns..][..2 * columns]),
                None => {
                    let mut values = vec![0; columns];
                    matrix.read_bf16(row, &mut values);
                    out.extend(values.iter().flat_map(|value| value.to_le_bytes()));
                }
            },
        }
    }
}

/// One of a [`Matrix`]'s `count` matrices, open for packing.
pub struct Source<'a> {
    matrix: &'a Matrix,
    index: u64,
    parts: Vec<(String, Part<'a>)>,
    /// The rows that are to become columns, if it is transposed.
    untransposed: Vec<u8>,
}

impl<'a> Source<'a> {
    pub fn open(
        matrix: &'a Matrix,
        index: u64,
        weights: &'a Weights,
        layer: Option<usize>,
    ) -> Result<Source<'a>, Error> {
        let open = |tensor| {
            let name = name(tensor, layer, index);
            Ok((name.clone(), Part::open(weights, name, tensor, matrix.format)?))
        };
        let parts = matrix.parts.iter().map(open).collect::<Result<Vec<_>, Error>>()?;
        let mut untransposed = Vec::new();
        if let Cut::Transposed { period } = matrix.cut {
            for row in index * period..index * period + matrix.columns {
                parts[0].1.read(
                    row as usize,
                    matrix.rows as usize,
                    matrix.format,
                    &mut untransposed,
                );
            }
        }
        Ok(Source { matrix, index, parts, untransposed })
    }

    /// The part, and the row and column in it, of an element.
    fn locate(&self, mut row: u64, column: u64) -> (usize, usize, usize) {
        let (part, row, column) = match self.matrix.cut {
            Cut::Rows { first, period } => (0, self.index * period + first + row, column),
            Cut::Transposed { period } => (0, self.index * period + column, row),
            Cut::Stacked => {
                let mut part = 0;
                while row >= self.matrix.parts[part].rows {
                    row -= self.matrix.parts[part].rows;
                    part += 1;
                }
                (part, row, column)
            }
        };
        (part, row as usize, column as usize)
    }

    /// Replaces `out` with the 16 rows from `first`, row-major.
    fn read_tile(&self, first: u64, out: &mut Vec<u8>) -> Result<(), Error> {
        let Matrix { rows, columns, format, cut, .. } = *self.matrix;
        let size = format.bytes() as usize;
        out.clear();
        for row in first..rows.min(first + TILE) {
            let (start, (part, stored_row, _)) = (out.len(), self.locate(row, 0));
            let (name, part) = &self.parts[part];
            if let Cut::Transposed { .. } = cut {
                let lines = self.untransposed.chunks_exact(rows as usize * size);
                lines.for_each(|line| out.extend(&line[row as usize * size..][..size]));
            } else {
                part.read(stored_row, columns as usize, format, out);
            }
            // It need not show later: the indexer drops a NaN, and kernels read e4m3's as 480.
            if !all_finite(format, &out[start..]) {
                return Err(plimsoll_checkpoint::Error::NotFinite(name.clone()).into());
            }
        }
        out.resize((TILE * columns) as usize * size, 0);
        Ok(())
    }

    /// Fills `out` with the values of whole strips, from `first`.
    pub fn pack(&self, first: u64, out: &mut [u8]) -> Result<(), Error> {
        let mut rows = Vec::new();
        for (strip, out) in (first..).zip(out.chunks_exact_mut(self.matrix.strip_bytes() as usize))
        {
            for tile in 0..2 {
                self.read_tile(self.matrix.order.first_row(2 * strip + tile as u64), &mut rows)?;
                match self.matrix.format {
                    Element::E4m3 | Element::I8 => pack_tile::<1, 1>(&rows, tile, out),
                    Element::Bf16 => pack_tile::<2, 4>(&rows, tile, out),
                    Element::F32 | Element::U32 => pack_tile::<4, 8>(&rows, tile, out),
                }
            }
        }
        Ok(())
    }

    /// Every strip's scales; none unless the matrix is fp8.
    pub fn scales(&self) -> Vec<f32> {
        let matrix = self.matrix;
        let scale = |tile: u64, column: u64| {
            let row = matrix.order.first_row(tile).min(matrix.rows - 1);
            let (part, row, column) = self.locate(row, column);
            let Part::Fp8(source) = &self.parts[part].1 else { return None };
            let across = (matrix.parts[part].columns as usize).div_ceil(FP8_BLOCK);
            Some(source.scales()[row / FP8_BLOCK * across + column / FP8_BLOCK])
        };
        let columns = || (0..matrix.columns).step_by(matrix.scale_columns() as usize);
        let of_strip = |strip: u64| {
            columns().flat_map(move |column| [0, 1].map(|tile| scale(2 * strip + tile, column)))
        };
        (0..matrix.strips()).flat_map(of_strip).map_while(|scale| scale).collect()
    }
}

/// Whether no number in `row`, which is whole 8-byte words, is NaN or infinite.
fn all_finite(format: Element, row: &[u8]) -> bool {
    // Such a number has all of `bits` set, so adding the lowest of them carries into its sign.
    let (bits, signs): (u64, u64) = match format {
        Element::E4m3 => (0x7f7f_7f7f_7f7f_7f7f, 0x8080_8080_8080_8080),
        Element::Bf16 => (0x7f80_7f80_7f80_7f80, 0x8000_8000_8000_8000),
        Element::F32 => (0x7f80_0000_7f80_0000, 0x8000_0000_8000_0000),
        Element::I8 | Element::U32 => return true,
    };
    let carried = |word: &[u8; 8]| (u64::from_le_bytes(*word) & bits) + (signs - bits);
    row.as_chunks().0.iter().fold(0, |all, word| all | carried(word)) & signs == 0
}

/// Writes 16 row-major rows of `SIZE`-byte numbers into their places in a strip. Each 16-byte
/// vector is 8 bytes of two neighbouring rows, alternating by `UNIT`.
fn pack_tile<const SIZE: usize, const UNIT: usize>(rows: &[u8], tile: usize, strip: &mut [u8]) {
    let (pieces, _) = rows.as_chunks::<8>();
    let (vectors, _) = strip.as_chunks_mut::<16>();
    let row_pieces = pieces.len() / TILE as usize;
    for (chunk, out) in vectors.chunks_exact_mut(64 * SIZE).enumerate() {
        for (at, vector) in out[tile * 32 * SIZE..][..32 * SIZE].iter_mut().enumerate() {
            let (g, t, part) = (at % 32 / 4, at % 4, at / 32);
            let piece = 2 * g * row_pieces + (4 * chunk + t) * SIZE + part;
            let (even, odd) = (&pieces[piece], &pieces[piece + row_pieces]);
            for unit in (0..8).step_by(UNIT) {
                vector[2 * unit..][..UNIT].copy_from_slice(&even[unit..][..UNIT]);
                vector[2 * unit + UNIT..][..UNIT].copy_from_slice(&odd[unit..][..UNIT]);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use half::bf16;
    use plimsoll_cuda_program::{Address, Order, STRIP};

    use super::*;

    fn number(format: Element, bytes: &[u8]) -> f32 {
        format.number(bytes) as f32
    }

    /// Row `row` of a packed strip, given the strip's values and its scales.
    fn unpack_row(matrix: &Matrix, values: &[u8], scales: &[u8], row: u64) -> Vec<f32> {
        let size = matrix.format.bytes();
        let run = if matrix.format == Element::E4m3 { 1 } else { 2 };
        let element = |column: u64| {
            let (tile, lane) = (row / TILE, row % TILE / 2 * 4 + column % STRIP / 8);
            let within = ((column % 8 / run * 2 + row % 2) * run + column % run) * size;
            let vector = (column / STRIP * 2 + tile) * size + within / 16;
            let value =
                number(matrix.format, &values[(512 * vector + 16 * lane + within % 16) as usize..]);
            if matrix.format != Element::E4m3 {
                return value;
            }
            value
                * number(
                    Element::F32,
                    &scales[(column / matrix.scale_columns() * 8 + tile * 4) as usize..],
                )
        };
        (0..matrix.columns).map(element).collect()
    }

    fn stored(weights: &Weights, tensor: &Tensor, format: Element, row: u64) -> Vec<f32> {
        let (row, rows, columns) = (row as usize, tensor.rows as usize, tensor.columns as usize);
        let name = name(tensor, Some(3), 1);
        let mut values = vec![0.0; columns];
        if format == Element::E4m3 {
            let matrix = weights.fp8_matrix(&name, rows, columns).unwrap();
            for (column, value) in values.iter_mut().enumerate() {
                let scale = matrix.scales()[row / 128 * columns.div_ceil(128) + column / 128];
                *value = number(format, &matrix.bytes()[row * columns + column..]) * scale;
            }
            return values;
        }
        weights.matrix(&name, rows, columns).unwrap().read_f32(row, &mut values);
        if format == Element::Bf16 {
            values.iter_mut().for_each(|value| *value = bf16::from_f32(*value).to_f32());
        }
        values
    }

    #[test]
    fn every_element_is_found_where_the_layout_says() {
        let weights = Weights::random(7);
        let tensor = |name: &str, rows, columns| Tensor { name: name.to_owned(), rows, columns };
        let two = |a, b| vec![tensor("{layer}.{expert}.a", a, 160), tensor("b", b, 160)];
        let per_head = vec![tensor("kv", 2 * 160, 288)];
        let cases = [
            (two(160, 17), Cut::Stacked, Order::Plain, 177, 160),
            (two(160, 160), Cut::Stacked, Order::Halves(320), 320, 160),
            (two(192, 96), Cut::Stacked, Order::Halves(96), 288, 160),
            (per_head.clone(), Cut::Rows { first: 96, period: 160 }, Order::Plain, 64, 288),
            (per_head, Cut::Transposed { period: 160 }, Order::Plain, 288, 128),
        ];
        for (parts, cut, order, rows, columns) in cases {
            for format in [Element::Bf16, Element::F32, Element::E4m3] {
                let (address, parts) = (Address::Own(0), parts.clone());
                let matrix = Matrix { address, count: 2, rows, columns, format, parts, cut, order };
                let source = Source::open(&matrix, 1, &weights, Some(3)).unwrap();
                let mut values = vec![0xff; (matrix.strips() * matrix.strip_bytes()) as usize];
                source.pack(0, &mut values).unwrap();
                let scales: Vec<u8> =
                    source.scales().iter().flat_map(|s| s.to_le_bytes()).collect();
                let all = |part: &Tensor| -> Vec<_> {
                    (0..part.rows).map(|row| stored(&weights, part, format, row)).collect()
                };
                let stacked: Vec<Vec<f32>> = matrix.parts.iter().flat_map(all).collect();
                for row in 0..rows as usize {
                    let wanted = match cut {
                        Cut::Stacked => stacked[row].clone(),
                        Cut::Rows { .. } => stacked[160 + 96 + row].clone(),
                        Cut::Transposed { .. } => {
                            stacked[160..288].iter().map(|r| r[row]).collect()
                        }
                    };
                    let place = order.place(row as u64);
                    let values = &values[(place / STRIP * matrix.strip_bytes()) as usize..];
                    let scales = &scales[(place / STRIP * matrix.strip_scale_bytes()) as usize..];
                    let found = unpack_row(&matrix, values, scales, place % STRIP);
                    assert_eq!(found, wanted, "row {row} of {cut:?}, {order:?}, {format:?}");
                }
            }
        }
    }

    #[test]
    fn a_number_that_is_not_finite_is_noticed_at_any_place_in_a_row() {
        let holds = |format, number: &[u8], finite| {
            (0..16).step_by(number.len()).all(|at| {
                let mut row = [0; 16];
                row[at..][..number.len()].copy_from_slice(number);
                all_finite(format, &row) == finite
            })
        };
        for byte in 0..=u8::MAX {
            assert!(holds(Element::E4m3, &[byte], byte & 0x7f != 0x7f), "{byte:#x}");
        }
        for value in (0..=u16::MAX).map(bf16::from_bits) {
            assert!(holds(Element::Bf16, &value.to_le_bytes(), value.is_finite()), "{value}");
            assert!(
                holds(Element::F32, &value.to_f32().to_le_bytes(), value.is_finite()),
                "{value}"
            );
        }
    }
}
