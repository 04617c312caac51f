//! Turns a checkpoint's matrices into panels, at load.

use std::array::from_fn;

use half::bf16;
use plimsoll_checkpoint::Matrix;
use plimsoll_cpu_layout::{Format, PANEL};
use plimsoll_ir::Element;

use crate::kernels::integer;
use crate::{Error, Precision};

/// A matrix in the checkpoint.
pub struct Source<'a>(pub Matrix<'a>);

/// The part of a source that makes one panel.
#[derive(Clone, Copy)]
pub enum Cut {
    /// The 32 outputs are the rows from `first`; those past the last row are zero.
    Rows { first: usize },
    /// The 32 outputs are the columns from `first`, and the inputs the rows from `top`.
    Columns { first: usize, top: usize },
}

impl Source<'_> {
    pub fn panels(&self) -> usize {
        self.0.rows.div_ceil(PANEL)
    }

    /// Fills `panel`, which has `inputs` inputs. A weight that is not finite is an error.
    pub fn pack(
        &self,
        cut: Cut,
        inputs: usize,
        format: Format,
        precision: Precision,
        panel: &mut [u8],
    ) -> Result<(), Error> {
        let matrix = &self.0;
        let finite = match (format, precision) {
            (Format::Fp8, _) => self.pack_fp8(cut, inputs, panel),
            (Format::Int8, _) => {
                quantise(&self.gather(cut, inputs, |row, out| matrix.read_f32(row, out)), panel)
            }
            (Format::Plain, Precision::Bf16) => {
                let values = self.gather(cut, inputs, |row, out| matrix.read_bf16(row, out));
                let word = |&[even, odd]: &[u16; 2]| {
                    (u32::from(even) | u32::from(odd) << 16).to_ne_bytes()
                };
                transpose(values.as_chunks().0, panel, word);
                // As integers, the magnitudes of infinities and NaNs are the largest.
                let magnitudes = values.iter().map(|bits| (bits & 0x7FFF).cast_signed());
                bf16::from_bits(magnitudes.fold(0, i16::max).cast_unsigned()).is_finite()
            }
            (Format::Plain, Precision::F32) => {
                let values = self.gather(cut, inputs, |row, out| matrix.read_f32(row, out));
                transpose(&values, panel, |value| value.to_ne_bytes());
                values.iter().fold(true, |all, value| all & value.is_finite())
            }
        };
        if finite {
            Ok(())
        } else {
            Err(plimsoll_checkpoint::Error::NotFinite(matrix.name.clone()).into())
        }
    }

    /// Lets the checkpoint's pages for these rows leave the resident set.
    pub fn release(&self, rows: std::ops::Range<usize>) {
        self.0.release(rows);
    }

    /// The cut as `[32 outputs][inputs]`.
    fn gather<T: Copy + Default>(
        &self,
        cut: Cut,
        inputs: usize,
        read: impl Fn(usize, &mut [T]),
    ) -> Vec<T> {
        let mut values = vec![T::default(); PANEL * inputs];
        match cut {
            Cut::Rows { first } => {
                for (row, out) in (first..self.0.rows).zip(values.chunks_exact_mut(inputs)) {
                    read(row, out);
                }
            }
            Cut::Columns { first, top } => {
                let mut row = vec![T::default(); self.0.columns];
                for input in 0..inputs {
                    read(top + input, &mut row);
                    for (output, &value) in row[first..first + PANEL].iter().enumerate() {
                        values[output * inputs + input] = value;
                    }
                }
            }
        }
        values
    }

    /// A block of a panel lies inside one of the checkpoint's, since 32 divides 128.
    fn pack_fp8(&self, cut: Cut, inputs: usize, panel: &mut [u8]) -> bool {
        let read =
            |row: usize, out: &mut [u8]| out.copy_from_slice(self.0.codes(row).unwrap_or_default());
        let values = self.gather(cut, inputs, read);
        for (index, block) in panel.chunks_exact_mut(Format::Fp8.block(0)).enumerate() {
            let (row, column) = match cut {
                Cut::Rows { first } => (first, index * PANEL),
                Cut::Columns { first, top } => (top + index * PANEL, first),
            };
            let scale = self.0.scale(row, column);
            let (header, bytes) = block.split_at_mut(size_of::<f32>());
            header.copy_from_slice(&scale.to_ne_bytes());
            for (at, byte) in bytes.iter_mut().enumerate() {
                *byte = values[at % PANEL * inputs + index * PANEL + at / PANEL];
            }
        }
        // The kernels would read e4m3's NaN as 480.
        !values.iter().any(|byte| byte & 0x7F == 0x7F)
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

/// Gives each output's 32 inputs in a block one scale, their largest magnitude over 127. Returns
/// whether all of `values`, `[32 outputs][inputs]`, are finite.
pub fn quantise(values: &[f32], panel: &mut [u8]) -> bool {
    /// Adding this leaves the nearest integer in an f32's lowest bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    let inputs = values.len() / PANEL;
    let mut finite = true;
    for (index, block) in panel.chunks_exact_mut(Format::Int8.block(0)).enumerate() {
        let (scales, bytes) = block.split_at_mut(2 * PANEL);
        for (output, slot) in scales.as_chunks_mut::<2>().0.iter_mut().enumerate() {
            let group = &values[output * inputs + index * PANEL..][..PANEL];
            // As integers, the magnitudes of infinities and NaNs are the largest.
            let largest =
                f32::from_bits(group.iter().map(|value| value.abs().to_bits()).fold(0, u32::max));
            finite &= largest.is_finite();
            let scale = bf16::from_f32(largest / 127.0);
            *slot = scale.to_ne_bytes();
            let inverse = if scale.is_normal() { scale.to_f32().recip() } else { 0.0 };
            for (input, value) in group.iter().enumerate() {
                bytes[integer::byte_at(input, output)] =
                    ((value * inverse).clamp(-127.0, 127.0) + ROUNDER).to_bits() as u8;
            }
        }
    }
    finite
}

/// One output's weights, as the kernels see them but for the rounding of fp8 ones.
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
            (Format::Fp8, _) => from_fn(|i| {
                Element::E4m3.number(&[byte(i * PANEL + output)]) as f32 * full(block, 0)
            }),
        };
    }
}
