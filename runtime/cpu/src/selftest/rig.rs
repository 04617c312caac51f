//! What the checks share: seeded inputs, conversions and the record of errors.

use half::bf16;
use plimsoll_engine::backend::Check;
use plimsoll_ir::plain::formulas::dot;

use crate::Precision;
use crate::kernels::Kernels;

/// A few f32 roundings, relative to the largest result.
pub const EXACT: f64 = 1e-5;

pub fn wide(values: &[f32]) -> Vec<f64> {
    values.iter().copied().map(f64::from).collect()
}

/// Each row of `left` with each row of `right`.
pub fn products(left: &[f64], right: &[f64], depth: usize) -> Vec<f64> {
    left.chunks(depth).flat_map(|a| right.chunks(depth).map(move |b| dot(a, b))).collect()
}

pub struct Rig<'a> {
    pub kernels: &'a Kernels,
    pub checks: Vec<Check>,
    random: fastrand::Rng,
}

impl<'a> Rig<'a> {
    pub fn new(kernels: &'a Kernels) -> Self {
        Rig { kernels, checks: Vec::new(), random: fastrand::Rng::with_seed(1) }
    }

    pub fn bits(&mut self) -> u32 {
        self.random.u32(..)
    }

    /// Values within `±size`.
    pub fn random(&mut self, count: usize, size: f32) -> Vec<f32> {
        (0..count).map(|_| self.bits().cast_signed() as f32 / i32::MAX as f32 * size).collect()
    }

    /// Random values that the precision holds exactly, and their words.
    pub fn operand(&mut self, count: usize, size: f32) -> (Vec<f32>, Vec<u32>) {
        let values = self.random(count, size);
        let words = self.words(&values);
        (self.values(&words), words)
    }

    /// `values`, rounded to the precision.
    pub fn words(&self, values: &[f32]) -> Vec<u32> {
        let half = |value: f32| u32::from(bf16::from_f32(value).to_bits());
        match self.kernels.precision {
            Precision::Bf16 => {
                values.chunks(2).map(|pair| half(pair[0]) | half(pair[1]) << 16).collect()
            }
            Precision::F32 => values.iter().map(|value| value.to_bits()).collect(),
        }
    }

    pub fn values(&self, words: &[u32]) -> Vec<f32> {
        match self.kernels.precision {
            Precision::Bf16 => words
                .iter()
                .flat_map(|word| [word << 16, word & !0xFFFF])
                .map(f32::from_bits)
                .collect(),
            Precision::F32 => words.iter().copied().map(f32::from_bits).collect(),
        }
    }

    /// The tolerance of a result that passes through up to two roundings to the precision.
    pub fn rounded(&self) -> f64 {
        match self.kernels.precision {
            Precision::Bf16 => 1.0 / 128.0,
            Precision::F32 => EXACT,
        }
    }

    /// Records the largest difference, relative to the largest wanted value.
    pub fn compare(&mut self, kernel: &str, got: &[f32], wanted: &[f64], tolerance: f64) {
        assert_eq!(got.len(), wanted.len(), "{kernel} and its definition differ in size");
        let size = wanted.iter().map(|value| value.abs()).fold(f64::MIN_POSITIVE, f64::max);
        let errors =
            got.iter().zip(wanted).map(|(&got, wanted)| (f64::from(got) - wanted).abs() / size);
        let error = errors
            .map(|error| if error.is_nan() { f64::INFINITY } else { error })
            .fold(0.0, f64::max);
        match self.checks.iter_mut().find(|check| check.kernel == kernel) {
            Some(check) => check.error = check.error.max(error),
            None => self.checks.push(Check { kernel: kernel.to_owned(), error, tolerance }),
        }
    }

    /// Records whether a row's bits are the same in two settings.
    pub fn same(&mut self, kernel: &str, got: &[f32], wanted: &[f32]) {
        self.compare(kernel, got, &wide(wanted), 0.0);
    }
}
