//! A matmul's left side, with the norm that was fused into it.

use std::ops::Range;

use crate::loader::Vector;
use crate::memory::{Rows, Scratch};
use crate::pass::Pass;
use crate::{At, Error, Loader, ir};

/// An RMS norm: its gain, and its epsilon.
#[derive(Clone, Debug)]
pub struct Norm(pub ir::Vector, pub f32);

impl Norm {
    pub(super) fn load(self, loader: &mut Loader) -> Result<Gain, Error> {
        Ok(Gain { gain: loader.vector(&[self.0])?, eps: self.1 })
    }
}

/// A loaded [`Norm`].
#[derive(Clone, Copy)]
pub(super) struct Gain {
    pub gain: Vector,
    pub eps: f32,
}

impl Gain {
    #[inline]
    pub fn apply(&self, pass: &Pass, row: &mut [f32]) {
        (pass.kernels.normalise)(row, self.gain.values(), self.eps);
    }
}

/// Where a matmul's rows come from.
#[derive(Clone, Debug)]
pub enum Input {
    /// A value at the precision.
    Ready(At),
    /// An f32 value that is normalised first.
    Normalised(At, Norm),
}

impl Input {
    pub(super) fn load(self, loader: &mut Loader, width: usize) -> Result<Left, Error> {
        Ok(match self {
            Input::Ready(at) => Left::Ready(loader.words(at, width)?),
            Input::Normalised(at, norm) => {
                Left::Normalised(loader.value(at, width)?, norm.load(loader)?)
            }
        })
    }
}

/// A loaded [`Input`].
pub(super) enum Left {
    Ready(Rows<u32>),
    Normalised(Rows<f32>, Gain),
}

impl Left {
    /// The pass's rows at the precision, under their own numbers.
    #[inline]
    pub fn prepare(&self, pass: &Pass, shared: &mut Scratch) -> Rows<u32> {
        match self {
            Left::Ready(rows) => *rows,
            Left::Normalised(from, gain) => {
                normalise(pass, shared, *from, gain, pass.rows.clone(), &|row| row)
            }
        }
    }
}

/// Row `r` of the result, for each of `rows`, is row `source(r)` of `from`, normalised.
pub(super) fn normalise(
    pass: &Pass,
    shared: &mut Scratch,
    from: Rows<f32>,
    gain: &Gain,
    rows: Range<usize>,
    source: &(dyn Fn(usize) -> usize + Sync),
) -> Rows<u32> {
    let words = pass.kernels.precision.words(from.width);
    let out = Rows::over(shared.take(rows.end * words), words);
    pass.each_row(rows, |mut scratch, row| {
        let values = scratch.take(from.width);
        // SAFETY: the source is a row of the step, and the result's row is this call's.
        let (from, to) = unsafe { (from.read(source(row)), out.write(row)) };
        values.copy_from_slice(from);
        gain.apply(pass, values);
        (pass.kernels.narrow)(values, to);
    });
    out
}
