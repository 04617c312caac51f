//! Views of one tensor, row by row.

use std::ops::Range;

use half::{bf16, f16};

use crate::random::Random;
use crate::shard::Span;

/// The side of the square of FP8 weights that share one scale.
pub const FP8_BLOCK: usize = 128;

/// The formats that a [`Matrix`] may be stored in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Format {
    Bf16,
    F16,
    F32,
}

impl Format {
    fn bytes(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }
}

pub(crate) enum Values<'a> {
    Stored(Span<'a>, Format),
    /// With the centre and the spread of its values.
    Random(Random, (f32, f32)),
}

/// A row-major matrix. Dropping it takes its file pages out of the resident set.
pub struct Matrix<'a> {
    pub(crate) values: Values<'a>,
    pub(crate) rows: usize,
    pub(crate) cols: usize,
}

impl Matrix<'_> {
    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn cols(&self) -> usize {
        self.cols
    }

    /// Writes a row as bf16 bits, rounded to nearest even if it is stored in another format.
    ///
    /// # Panics
    /// If there is no such row, or `out` is not one row long.
    pub fn read_bf16(&self, row: usize, out: &mut [u16]) {
        self.read(row, out, bf16::to_bits, |value| bf16::from_f32(value).to_bits());
    }

    /// Writes a row exactly.
    ///
    /// # Panics
    /// If there is no such row, or `out` is not one row long.
    pub fn read_f32(&self, row: usize, out: &mut [f32]) {
        self.read(
            row,
            out,
            |value| f32::from_bits(u32::from(value.to_bits()) << 16),
            |value| value,
        );
    }

    /// The whole matrix as little-endian bf16, if it is stored so. The bytes may be unaligned.
    pub fn bf16_bytes(&self) -> Option<&[u8]> {
        match &self.values {
            Values::Stored(span, Format::Bf16) => Some(span.bytes()),
            _ => None,
        }
    }

    /// Takes rows that have been read out of the resident set. They can still be read again.
    pub fn release(&self, rows: Range<usize>) {
        if let Values::Stored(span, format) = &self.values {
            let row_bytes = self.cols * format.bytes();
            span.release(rows.start * row_bytes..rows.end * row_bytes);
        }
    }

    fn read<T>(
        &self,
        row: usize,
        out: &mut [T],
        from_bf16: impl Fn(bf16) -> T,
        from_f32: impl Fn(f32) -> T,
    ) {
        assert!(row < self.rows && out.len() == self.cols, "the row or its buffer does not fit");
        let (span, format) = match &self.values {
            Values::Stored(span, format) => (span, *format),
            Values::Random(random, range) => return random.fill(row, *range, out, from_bf16),
        };
        let row_bytes = self.cols * format.bytes();
        let bytes = &span.bytes()[row * row_bytes..][..row_bytes];
        match format {
            Format::Bf16 => convert(bytes, out, |bytes| from_bf16(bf16::from_le_bytes(bytes))),
            Format::F16 => convert(bytes, out, |bytes| from_f32(f16::from_le_bytes(bytes).into())),
            Format::F32 => convert(bytes, out, |bytes| from_f32(f32::from_le_bytes(bytes))),
        }
    }
}

fn convert<const N: usize, T>(bytes: &[u8], out: &mut [T], decode: impl Fn([u8; N]) -> T) {
    for (slot, bytes) in out.iter_mut().zip(bytes.as_chunks().0) {
        *slot = decode(*bytes);
    }
}

pub(crate) enum Fp8Values<'a> {
    Stored(Span<'a>),
    Random(Vec<u8>),
}

/// A row-major e4m3 matrix with a scale for each square of [`FP8_BLOCK`] rows and columns.
pub struct Fp8Matrix<'a> {
    pub(crate) values: Fp8Values<'a>,
    pub(crate) scales: Vec<f32>,
}

impl Fp8Matrix<'_> {
    /// `[rows, cols]`.
    pub fn bytes(&self) -> &[u8] {
        match &self.values {
            Fp8Values::Stored(span) => span.bytes(),
            Fp8Values::Random(bytes) => bytes,
        }
    }

    /// `[ceil(rows / 128), ceil(cols / 128)]`. A weight is its byte's value times its scale.
    pub fn scales(&self) -> &[f32] {
        &self.scales
    }
}
