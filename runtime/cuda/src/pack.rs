//! Packs a checkpoint's matrices as `kernels/weights.cu` describes.

use plimsoll_checkpoint::{self as checkpoint, Weights};
use plimsoll_cuda_program::{Cut, Element, Matrix, TILE, Vector};

use crate::Error;

/// The kernels multiply a scale by 2^120, which must stay finite as a bf16.
const SCALE_LIMIT: f32 = 128.0;

/// A vector's runs as they lie on the device.
pub fn vector(vector: &Vector, weights: &Weights, layer: Option<usize>) -> Result<Vec<f32>, Error> {
    let mut packed = vec![0.0; (vector.count * vector.length()) as usize];
    for (expert, run) in packed.chunks_mut(vector.length() as usize).enumerate() {
        let mut row = 0;
        for part in &vector.parts {
            for value in weights.vector(part, layer.unwrap_or(0), expert)? {
                run[vector.order.place(row) as usize] = value;
                row += 1;
            }
        }
    }
    Ok(packed)
}

/// Appends a row of `part` to `out`, as `format`.
fn read(part: &checkpoint::Matrix, row: usize, format: Element, out: &mut Vec<u8>) {
    if format == Element::F32 {
        let mut values = vec![0.0; part.columns];
        part.read_f32(row, &mut values);
        out.extend(values.iter().flat_map(|value| value.to_le_bytes()));
    } else if let Some(bytes) = part.codes(row).or(part.bf16_bytes(row)) {
        out.extend(bytes);
    } else {
        let mut values = vec![0; part.columns];
        part.read_bf16(row, &mut values);
        out.extend(values.iter().flat_map(|value| value.to_le_bytes()));
    }
}

/// One of a [`Matrix`]'s `count` matrices, open for packing.
pub struct Source<'a> {
    matrix: &'a Matrix,
    index: u64,
    parts: Vec<checkpoint::Matrix<'a>>,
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
        let expert = if matrix.cut == Cut::Stacked { index as usize } else { 0 };
        let open = |part| weights.matrix(part, layer.unwrap_or(0), expert);
        let parts = matrix.parts.iter().map(open).collect::<Result<Vec<_>, _>>()?;
        for part in parts.iter().filter(|_| matrix.format == Element::E4m3) {
            let columns = || (0..part.columns).step_by(128);
            let fits = |row| columns().all(|column| part.scale(row, column).abs() < SCALE_LIMIT);
            if !(0..part.rows).step_by(TILE as usize).all(fits) {
                let problem = "has a scale that is not a number below 128";
                return Err(Error::Fp8 { name: part.name.clone(), problem });
            }
        }
        let mut untransposed = Vec::new();
        if let Cut::Transposed { period } = matrix.cut {
            for row in index * period..index * period + matrix.columns {
                read(&parts[0], row as usize, matrix.format, &mut untransposed);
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
            let part = &self.parts[part];
            if let Cut::Transposed { .. } = cut {
                let lines = self.untransposed.chunks_exact(rows as usize * size);
                lines.for_each(|line| out.extend(&line[row as usize * size..][..size]));
            } else {
                read(part, stored_row, format, out);
            }
            // It need not show later: the indexer drops a NaN, and kernels read e4m3's as 480.
            if !all_finite(format, &out[start..]) {
                return Err(plimsoll_checkpoint::Error::NotFinite(part.name.clone()).into());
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
            (matrix.format == Element::E4m3).then(|| self.parts[part].scale(row, column))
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
    use plimsoll_ir::{self as ir, Encoding};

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

    fn stored(weights: &Weights, part: &ir::Matrix, row: u64) -> Vec<f32> {
        let numbers = weights.matrix(part, 3, 1).unwrap().numbers(row as usize);
        numbers.into_iter().map(|number| number as f32).collect()
    }

    #[test]
    fn every_element_is_found_where_the_layout_says() {
        let weights = Weights::random(7);
        let tensor =
            |name: &str, rows, columns| ir::Matrix::whole(name, [rows, columns], Encoding::FP8);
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
                let (address, mut parts) = (Address::Own(0), parts.clone());
                if format != Element::E4m3 {
                    parts.iter_mut().for_each(|part| part.encoding = Encoding::plain(format));
                }
                let matrix = Matrix { address, count: 2, rows, columns, format, parts, cut, order };
                let source = Source::open(&matrix, 1, &weights, Some(3)).unwrap();
                let mut values = vec![0xff; (matrix.strips() * matrix.strip_bytes()) as usize];
                source.pack(0, &mut values).unwrap();
                let scales: Vec<u8> =
                    source.scales().iter().flat_map(|s| s.to_le_bytes()).collect();
                let all = |part: &ir::Matrix| -> Vec<_> {
                    (0..part.rows).map(|row| stored(&weights, part, row)).collect()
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
