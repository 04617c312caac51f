//! Turns a checkpoint's matrices into panels, at load.

use std::array::from_fn;

use half::bf16;
use plimsoll_checkpoint::Matrix;
use plimsoll_cpu_layout::{Format, Nibbles, PANEL};
use plimsoll_ir::{Coded, Element, Scales};

use crate::kernels::{integer, nibbles};
use crate::{Error, Precision};

/// The 32 rows of a matrix that make one panel. Those past its last row are zero.
#[derive(Clone, Copy)]
pub struct Cut<'a> {
    pub matrix: &'a Matrix<'a>,
    pub first: usize,
}

/// Every panel of `matrix`, in order.
pub fn cuts<'a>(matrix: &'a Matrix) -> impl Iterator<Item = Cut<'a>> {
    (0..matrix.rows).step_by(PANEL).map(move |first| Cut { matrix, first })
}

impl Cut<'_> {
    /// Fills `panel`. A weight that is not finite is an error.
    pub fn pack(self, format: Format, precision: Precision, panel: &mut [u8]) -> Result<(), Error> {
        let matrix = self.matrix;
        let finite = match (format, precision) {
            (Format::Plain, Precision::Bf16) => {
                let values = self.gather(|row, out| matrix.read_bf16(row, out));
                let word = |&[even, odd]: &[u16; 2]| {
                    (u32::from(even) | u32::from(odd) << 16).to_ne_bytes()
                };
                transpose(values.as_chunks().0, panel, word);
                // As integers, the magnitudes of infinities and NaNs are the largest.
                let magnitudes = values.iter().map(|bits| (bits & 0x7FFF).cast_signed());
                bf16::from_bits(magnitudes.fold(0, i16::max).cast_unsigned()).is_finite()
            }
            (Format::Plain, Precision::F32) => {
                let values = self.gather(|row, out| matrix.read_f32(row, out));
                transpose(&values, panel, |value| value.to_ne_bytes());
                values.iter().fold(true, |all, value| all & value.is_finite())
            }
            (Format::Int8 | Format::Fp8 | Format::Fp8Rows | Format::Nibbles(_), _) => {
                let rows = self.rows().map(|row| matrix.coded(row));
                return pack_coded(&rows.collect::<Result<Vec<_>, _>>()?, format, panel);
            }
        };
        if finite {
            Ok(())
        } else {
            Err(plimsoll_checkpoint::Error::NotFinite(matrix.name.clone()).into())
        }
    }

    /// Lets the checkpoint's pages for these rows leave the resident set.
    pub fn release(self) {
        self.matrix.release(self.rows());
    }

    fn rows(self) -> std::ops::Range<usize> {
        self.first..self.matrix.rows.min(self.first + PANEL)
    }

    /// The cut as `[32 outputs][inputs]`.
    fn gather<T: Copy + Default>(self, read: impl Fn(usize, &mut [T])) -> Vec<T> {
        let mut values = vec![T::default(); PANEL * self.matrix.columns];
        let outputs = values.chunks_exact_mut(self.matrix.columns);
        self.rows().zip(outputs).for_each(|(row, out)| read(row, out));
        values
    }
}

/// `[32][depth]` to `[depth][32]` words.
fn transpose<T>(values: &[T], panel: &mut [u8], word: impl Fn(&T) -> [u8; 4]) {
    let depth = values.len() / PANEL;
    for (k, words) in panel.as_chunks_mut::<4>().0.chunks_exact_mut(PANEL).enumerate() {
        for (slot, value) in words.iter_mut().zip(values[k..].iter().step_by(depth)) {
            *slot = word(value);
        }
    }
}

/// Fills a panel from one to 32 quantised rows.
pub fn pack_coded(rows: &[Coded], format: Format, panel: &mut [u8]) -> Result<(), Error> {
    let inputs = rows[0].codes.len();
    let put_scales = |rows: &[Coded], column, held, to: &mut [u8]| {
        let mut bytes = Vec::new();
        rows.iter().for_each(|row| row.put_scale(column, held, &mut bytes));
        to[..bytes.len()].copy_from_slice(&bytes);
    };
    let [half, full] = [Element::Bf16, Element::F32].map(|element| Scales::of([1, 1], element));
    panel.fill(0);
    let (header, blocks) = panel.split_at_mut(format.header(inputs));
    for (index, block) in blocks.chunks_exact_mut(format.block(0)).enumerate() {
        let column = index * PANEL;
        match format {
            Format::Plain => return Err(Error::Plan("the form of a matrix")),
            Format::Int8 => {
                put_scales(rows, column, half, block);
                put_codes(rows, column, block, integer::byte_at);
            }
            Format::Fp8 => {
                let scale = |row: &Coded| row.scales[column / row.group];
                if rows.iter().any(|row| scale(row) != scale(&rows[0])) {
                    return Err(Error::Plan("the blocks of an fp8 matrix"));
                }
                put_scales(&rows[..1], column, full, block);
                put_codes(rows, column, block, |input, output| input * PANEL + output);
            }
            Format::Fp8Rows => {
                put_scales(rows, 0, full, header);
                put_codes(rows, column, block, |input, output| input * PANEL + output);
            }
            Format::Nibbles(Nibbles { scales, .. }) => {
                let group =
                    column / scales.columns as usize * PANEL * scales.element.bytes() as usize;
                put_scales(rows, column, scales, &mut header[group..]);
                for (output, row) in rows.iter().enumerate() {
                    let eights = row.codes[column..][..PANEL].as_chunks().0;
                    for (line, codes) in eights.iter().enumerate() {
                        block.as_chunks_mut().0[line * PANEL + output] = nibbles::word(codes);
                    }
                }
            }
        }
    }
    Ok(())
}

/// Puts the 32 codes from `column` of each row at `at(input, output)`, among the last of `block`.
fn put_codes(rows: &[Coded], column: usize, block: &mut [u8], at: impl Fn(usize, usize) -> usize) {
    let start = block.len() - PANEL * PANEL;
    for (output, row) in rows.iter().enumerate() {
        for (input, &code) in row.codes[column..][..PANEL].iter().enumerate() {
            block[start + at(input, output)] = code;
        }
    }
}

/// Whether [`read_output`] can read this format.
pub fn is_readable(format: Format) -> bool {
    matches!(format, Format::Plain | Format::Int8)
}

/// One output's weights.
pub fn read_output(
    panel: &[u8],
    format: Format,
    precision: Precision,
    output: usize,
    out: &mut [f32],
) {
    let half = |bytes: &[u8], at: usize| bf16::from_ne_bytes(bytes.as_chunks().0[at]).to_f32();
    let full = |bytes: &[u8], at: usize| f32::from_ne_bytes(bytes.as_chunks().0[at]);
    let blocks = panel.chunks_exact(format.block(precision.bytes()));
    for (block, out) in blocks.zip(out.as_chunks_mut::<PANEL>().0) {
        let byte = |at: usize| block[block.len() - PANEL * PANEL + at];
        *out = match (format, precision) {
            (Format::Plain, Precision::Bf16) => {
                from_fn(|i| half(block, (i / 2 * PANEL + output) * 2 + i % 2))
            }
            (Format::Plain, Precision::F32) => from_fn(|i| full(block, i * PANEL + output)),
            (Format::Int8, _) => from_fn(|i| {
                f32::from(byte(integer::byte_at(i, output)).cast_signed()) * half(block, output)
            }),
            (Format::Fp8 | Format::Fp8Rows | Format::Nibbles(_), _) => {
                unreachable!("the embedding is checked at load")
            }
        };
    }
}
