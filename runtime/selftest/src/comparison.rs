//! How far a backend's numbers are from the evaluator's.

/// An op's error is a share of the wanted value's size plus the typical value's. Rounding an output
/// to bf16 alone can cost 0.004; leaving out one chunk of the longest sums costs about 0.05.
pub const BF16_TOLERANCE: f64 = 0.015;
pub const F32_TOLERANCE: f64 = 0.0002;

/// What the backend found, beside what was wanted.
#[derive(Default)]
pub struct Comparison(Vec<(f64, f64)>);

impl Comparison {
    /// What is wanted is NaN where the evaluator left it out.
    pub fn extend(&mut self, found: &[f64], wanted: &[f64]) {
        let pairs = found.iter().copied().zip(wanted.iter().copied());
        self.0.extend(pairs.filter(|(_, wanted)| !wanted.is_nan()));
    }

    fn typical(&self, of: impl Fn(f64, f64) -> f64) -> f64 {
        let squares: f64 = self.0.iter().map(|&(found, wanted)| of(found, wanted).powi(2)).sum();
        (squares / self.0.len() as f64).sqrt()
    }

    /// The largest error. It is infinite for NaN, and if nothing was compared.
    pub fn error(&self) -> f64 {
        let typical = self.typical(|_, wanted| wanted) + f64::MIN_POSITIVE;
        let error = |(found, wanted): &(f64, f64)| {
            finite((found - wanted).abs() / (wanted.abs() + typical))
        };
        self.0.iter().map(error).reduce(f64::max).unwrap_or(f64::INFINITY)
    }

    /// The typical difference, as a share of `size` or else of the typical value. It is infinite in
    /// the same cases.
    pub(crate) fn distance(&self, size: Option<f64>) -> f64 {
        let size = size.unwrap_or_else(|| self.typical(|_, wanted| wanted));
        finite(self.typical(|found, wanted| found - wanted) / (size + f64::MIN_POSITIVE))
    }
}

fn finite(error: f64) -> f64 {
    if error.is_nan() { f64::INFINITY } else { error }
}

/// The error of a result that is either right or not.
pub fn unless(right: bool) -> f64 {
    if right { 0.0 } else { f64::INFINITY }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neither_a_nan_nor_an_empty_comparison_passes() {
        for (found, wanted, is_right) in
            [(1.0, 1.0, true), (f64::NAN, 1.0, false), (1.0, f64::NAN, false)]
        {
            let mut comparison = Comparison::default();
            comparison.extend(&[found, 7.0], &[wanted, f64::NAN]);
            assert_eq!([comparison.error(), comparison.distance(None)], [unless(is_right); 2]);
        }
    }
}
