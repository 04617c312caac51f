//! One expert's share of a tensor, as rows of bytes.

use std::ops::Range;

use half::{bf16, f16};
use plimsoll_ir::Part;
use safetensors::Dtype;

use crate::shard::Span;
use crate::weights::Tensor;
use crate::{Error, Result, Weights};

/// The formats that floats may be stored in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Float {
    Bf16,
    F16,
    F32,
}

impl Float {
    pub(crate) fn of(name: &str, dtype: Dtype) -> Result<Float> {
        match dtype {
            Dtype::BF16 => Ok(Float::Bf16),
            Dtype::F16 => Ok(Float::F16),
            Dtype::F32 => Ok(Float::F32),
            _ => Err(Error::format(name, dtype, "BF16, F16 or F32")),
        }
    }

    pub(crate) fn read<T>(
        self,
        bytes: &[u8],
        out: &mut [T],
        from_bf16: impl Fn(bf16) -> T,
        from_f32: impl Fn(f32) -> T,
    ) {
        match self {
            Float::Bf16 => convert(bytes, out, |bytes| from_bf16(bf16::from_le_bytes(bytes))),
            Float::F16 => convert(bytes, out, |bytes| from_f32(f16::from_le_bytes(bytes).into())),
            Float::F32 => convert(bytes, out, |bytes| from_f32(f32::from_le_bytes(bytes))),
        }
    }
}

/// Unlike `bf16::to_f32`, it keeps a NaN's bits, and so vectorises.
pub(crate) fn widen(value: bf16) -> f32 {
    f32::from_bits(u32::from(value.to_bits()) << 16)
}

fn convert<const N: usize, T>(bytes: &[u8], out: &mut [T], decode: impl Fn([u8; N]) -> T) {
    for (slot, bytes) in out.iter_mut().zip(bytes.as_chunks().0) {
        *slot = decode(*bytes);
    }
}

enum Bytes<'a> {
    Mapped(Span<'a>),
    Owned(Vec<u8>),
}

/// Rows of one length. Dropping it takes its file pages out of the resident set.
pub(crate) struct Grid<'a> {
    bytes: Bytes<'a>,
    row_bytes: usize,
}

impl Grid<'_> {
    pub(crate) fn owned(bytes: Vec<u8>, row_bytes: usize) -> Grid<'static> {
        Grid { bytes: Bytes::Owned(bytes), row_bytes }
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        match &self.bytes {
            Bytes::Mapped(span) => span.bytes(),
            Bytes::Owned(bytes) => bytes,
        }
    }

    pub(crate) fn row(&self, row: usize) -> &[u8] {
        &self.bytes()[row * self.row_bytes..][..self.row_bytes]
    }

    pub(crate) fn release(&self, rows: Range<usize>) {
        if let Bytes::Mapped(span) = &self.bytes {
            span.release(rows.start * self.row_bytes..rows.end * self.row_bytes);
        }
    }

    /// With rows for columns, each of which is `size` bytes wide.
    pub(crate) fn transposed(&self, size: usize) -> Grid<'static> {
        let (from, row_bytes) = (self.bytes(), self.row_bytes.max(1));
        let turned = match size {
            2 => transpose::<2>(from, row_bytes),
            4 => transpose::<4>(from, row_bytes),
            _ => transpose::<1>(from, row_bytes),
        };
        Grid::owned(turned, from.len() / row_bytes * size)
    }
}

fn transpose<const N: usize>(from: &[u8], row_bytes: usize) -> Vec<u8> {
    /// A band of rows stays in the cache while its columns are written.
    const BAND: usize = 32;
    let (from, columns) = (from.as_chunks::<N>().0, row_bytes / N);
    let (mut to, rows) = (vec![[0; N]; from.len()], from.len() / columns.max(1));
    for top in (0..rows).step_by(BAND) {
        for column in 0..columns {
            for row in top..rows.min(top + BAND) {
                to[column * rows + row] = from[row * columns + column];
            }
        }
    }
    to.into_flattened()
}

/// Which numbers of which tensor are being read.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub(crate) part: Part,
    /// Zero unless the tensor is a stack of experts.
    pub(crate) expert: usize,
}

impl Place {
    /// Fails unless the tensor can have each of `rows` rows.
    pub(crate) fn new(name: &str, part: Option<Part>, rows: u64, expert: usize) -> Result<Place> {
        let part = part.unwrap_or(Part::whole(rows));
        let is_inside = part.run > 0 && (0..rows).all(|row| part.output(row) < part.outputs);
        if !is_inside || part.experts.is_some_and(|count| expert as u64 >= count) {
            return Err(Error::Part(name.into()));
        }
        Ok(Place { part, expert: part.experts.map_or(0, |_| expert) })
    }

    #[inline]
    pub(crate) fn output(&self, row: usize) -> usize {
        self.part.output(row as u64) as usize
    }

    /// The shape of a tensor that has `each` for each expert.
    pub(crate) fn shape(&self, each: &[usize]) -> Vec<usize> {
        self.part.experts.iter().map(|&count| count as usize).chain(each.to_vec()).collect()
    }
}

impl Weights {
    /// The expert's share of `tensor`, cut into `rows` rows.
    pub(crate) fn share(&self, tensor: &Tensor, place: Place, rows: usize) -> Grid<'_> {
        let each = tensor.bytes.len() / place.part.experts.unwrap_or(1) as usize;
        let start = tensor.bytes.start + place.expert * each;
        let bytes = Bytes::Mapped(self.span(tensor, start..start + each));
        Grid { bytes, row_bytes: each / rows.max(1) }
    }

    /// The expert's `[outputs, width]` of a tensor, which may be stored `transposed`.
    pub(crate) fn grid(
        &self,
        name: &str,
        place: Place,
        [outputs, width]: [usize; 2],
        transposed: bool,
    ) -> Result<(Grid<'_>, Dtype)> {
        let stored = if transposed { [width, outputs] } else { [outputs, width] };
        let tensor = self.find(name, &place.shape(&stored))?;
        let (grid, size) = (self.share(tensor, place, stored[0]), tensor.dtype.bitsize() / 8);
        Ok((if transposed { grid.transposed(size) } else { grid }, tensor.dtype))
    }
}
